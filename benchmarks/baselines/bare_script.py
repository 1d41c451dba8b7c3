"""bare_script.py MANIFEST BUCKET MAX_IN_FLIGHT THREADS [decode]: aiohttp and boto3, with no journal or retries.

With `decode`, it also decodes each image with Pillow before the upload.
"""

import asyncio
import csv
import io
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import aiohttp
import boto3
from botocore.config import Config
lazy from PIL import Image

POLL_INTERVAL_SECONDS = 0.2
MAX_IDS_PER_POLL = 50
BASE_URL = os.environ["EVOLINK_BASE_URL"]
AUTHORIZATION = {"Authorization": f"Bearer {os.environ['EVOLINK_API_KEY']}"}


class Client:
    def __init__(
        self,
        http: aiohttp.ClientSession,
        bucket: str,
        max_in_flight: int,
        thread_count: int,
        should_decode: bool,
    ) -> None:
        self._should_decode = should_decode
        self._http = http
        self._bucket = bucket
        self._s3 = boto3.client("s3", config=Config(max_pool_connections=thread_count))
        self._semaphore = asyncio.Semaphore(max_in_flight)
        self._result_urls: dict[str, asyncio.Future[str]] = {}

    async def generate_row(self, row: dict[str, str]) -> None:
        async with self._semaphore:
            task = await self._post_json("/v1/images/generations", model=row["model"], prompt=row["prompt"])
            result_url = self._result_urls[task["id"]] = asyncio.Future()
            async with self._http.get(await result_url) as response:
                body = await response.read()
            await asyncio.to_thread(self._store_image, f"{row['id']}.png", body)

    def _store_image(self, key: str, body: bytes) -> None:
        if self._should_decode:
            Image.open(io.BytesIO(body)).load()
        self._s3.put_object(Bucket=self._bucket, Key=key, Body=body)

    async def poll_forever(self) -> None:
        while True:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            ids = list(self._result_urls)
            await asyncio.gather(
                *(
                    self._poll_tasks(ids[n : n + MAX_IDS_PER_POLL])
                    for n in range(0, len(ids), MAX_IDS_PER_POLL)
                )
            )

    async def _poll_tasks(self, ids: list[str]) -> None:
        for task in (await self._post_json("/v1/tasks/batch", task_ids=ids))["data"]:
            if task["status"] in ("completed", "failed"):
                self._result_urls.pop(task["id"]).set_result(task["results"][0])

    async def _post_json(self, path: str, **body: object) -> Any:
        async with self._http.post(BASE_URL + path, json=body, headers=AUTHORIZATION) as response:
            return await response.json()


async def main(manifest: str, bucket: str, max_in_flight: str, thread_count: str, mode: str = "") -> None:
    with Path(manifest).open(newline="") as file:
        rows = list(csv.DictReader(file))
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(int(thread_count)))
    async with aiohttp.ClientSession(raise_for_status=True) as http, asyncio.TaskGroup() as tasks:
        client = Client(http, bucket, int(max_in_flight), int(thread_count), mode == "decode")
        poller = tasks.create_task(client.poll_forever())
        await asyncio.gather(*map(client.generate_row, rows))
        poller.cancel()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
