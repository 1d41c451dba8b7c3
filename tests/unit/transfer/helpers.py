"""A fake resolver and transport, so that these tests connect to nothing."""

import asyncio
import io
import random
import socket

import httpx
from PIL import Image

from evolink_flows.providers.http import Http
from evolink_flows.storage import open_store
from evolink_flows.transfer.download import DownloadRequest, download_files

URL = "https://cdn.example/a"
STEM = "media/a-0123abcd"
PUBLIC_ADDRESS = "93.184.216.34"
ADDRESSES = frozendict(
    {
        "cdn.example": [PUBLIC_ADDRESS],
        "example.com": [PUBLIC_ADDRESS],
        "private.example": ["10.0.0.8"],
        "mixed.example": [PUBLIC_ADDRESS, "::1"],
        "benchmark.example": ["198.18.0.8"],
    }
)


def encode_image(image_format="PNG", size=(32, 16), **options):
    image = Image.frombytes("RGB", size, random.Random(0).randbytes(3 * size[0] * size[1]))
    output = io.BytesIO()
    image.save(output, image_format, **options)
    return output.getvalue()


PNG = encode_image()


async def resolve_known_host(host):
    if host not in ADDRESSES:
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
    return ADDRESSES[host]


class DownloadHarness:
    """`response` is a body, a status, a function of the request, or a dict of those by URL."""

    def __init__(self, directory):
        self.store = open_store(str(directory))
        self.resolver = resolve_known_host
        self.requests = []

    def download(self, response=PNG, urls=(URL,), **arguments):
        return asyncio.run(self.download_async(response, urls, **arguments))

    async def download_async(self, response=PNG, urls=(URL,), stem=STEM, **arguments):
        def handle_request(request):
            self.requests.append(request)
            value = response[str(request.url)] if isinstance(response, dict) else response
            if callable(value):
                return value(request)
            return httpx.Response(value) if isinstance(value, int) else httpx.Response(200, content=value)

        request = DownloadRequest(self.store, stem, urls, **arguments)
        return await download_files(request, Http(httpx.MockTransport(handle_request)), self.resolver)

    def list_keys(self):
        return sorted(key for key, _ in self.store.list_objects(""))
