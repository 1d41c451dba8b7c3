"""The sandbox's HTTP transport. It applies each response's delay, disconnect and truncation."""

import asyncio
import socket
from contextlib import suppress

from aiohttp import web

from .app import Sandbox
from .messages import Request, Response


async def run_listener(sandbox: Sandbox, sock: socket.socket, stop: asyncio.Event) -> None:
    async def handle_request(incoming: web.BaseRequest) -> web.StreamResponse:
        headers = {name.lower(): value for name, value in incoming.headers.items()}
        body = await incoming.content.read()
        response = sandbox.handle(Request(incoming.method, incoming.raw_path, headers, body))
        if response.delay:
            await asyncio.sleep(response.delay)
        return await _send_response(incoming, response)

    server = web.Server(handle_request, access_log=None, handler_cancellation=True)
    runner = web.ServerRunner(server, shutdown_timeout=0.01)
    await runner.setup()
    await web.SockSite(runner, sock, backlog=4096).start()
    await stop.wait()
    await runner.cleanup()


async def _send_response(incoming: web.BaseRequest, response: Response) -> web.StreamResponse:
    body, remaining_bytes = response.body, response.cut_after
    if (
        isinstance(body, bytes)
        and remaining_bytes is None
        and not (response.hang_up or response.byte_interval)
    ):
        return web.Response(status=response.status, headers=response.headers, body=body)

    outgoing = web.StreamResponse(status=response.status, headers=response.headers)
    if not response.hang_up:
        with suppress(ConnectionError):  # The client may abort a download.
            await outgoing.prepare(incoming)
            for chunk in [body] if isinstance(body, bytes) else body:
                await _write_chunk(outgoing, chunk[:remaining_bytes], response.byte_interval)
                if remaining_bytes is not None and (remaining_bytes := remaining_bytes - len(chunk)) <= 0:
                    break
    if response.hang_up or remaining_bytes is not None:
        await asyncio.sleep(response.stall)
        if incoming.transport:
            incoming.transport.close()
    return outgoing


async def _write_chunk(outgoing: web.StreamResponse, chunk: bytes, byte_interval: float) -> None:
    if not byte_interval:
        await outgoing.write(chunk)
        return
    for index in range(len(chunk)):
        await outgoing.write(chunk[index : index + 1])
        await asyncio.sleep(byte_interval)
