"""SeaweedFS as the S3 server."""

import asyncio
import contextlib
import hashlib
import os
import random
import shutil
import socket
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp
import boto3
import psutil
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from benchmarks.processes import BenchmarkError, read_tail, wait_until
from evolink_flows.cli.local_prefect import run_in_background

MEDIA_SUFFIXES = (".png", ".jpg", ".mp4")
_MAX_CONCURRENT_READS = 16


class Seaweed:
    def __init__(self, process: psutil.Process, ports: dict[str, int]) -> None:
        self.process = process
        self.url = f"http://127.0.0.1:{ports['s3.port']}"
        self._filer_url = f"http://127.0.0.1:{ports['filer.port']}"
        self._s3 = boto3.client("s3", endpoint_url=self.url, config=Config(retries={"total_max_attempts": 1}))

    @contextlib.contextmanager
    def create_bucket(self) -> Iterator[str]:
        name = f"bench-{uuid.uuid4().hex[:8]}"
        self._s3.create_bucket(Bucket=name)
        # A bucket's first write allocates its volumes, which must not be timed.
        self._s3.put_object(Bucket=name, Key="warm-up", Body=os.urandom(100_000))
        try:
            yield name
        finally:
            self._s3.delete_bucket(Bucket=name)  # SeaweedFS also deletes a bucket that is not empty.

    def read_object(self, bucket: str, key: str) -> bytes:
        return self._s3.get_object(Bucket=bucket, Key=key)["Body"].read()

    def list_objects(self, bucket: str) -> list[Any]:
        pages = self._s3.get_paginator("list_objects_v2").paginate(Bucket=bucket)
        return [item for page in pages for item in page.get("Contents", ())]

    def hash_media(self, bucket: str) -> dict[str, str]:
        """Download every media file in `bucket`, and return its SHA-256 by key."""
        keys = (item["Key"] for item in self.list_objects(bucket) if item["Key"].endswith(MEDIA_SUFFIXES))
        return asyncio.run(self._hash_objects(bucket, keys))

    def copy_bucket(self, source_bucket: str, target_bucket: str) -> None:
        for item in self.list_objects(source_bucket):
            body = self.read_object(source_bucket, item["Key"])
            self._s3.put_object(Bucket=target_bucket, Key=item["Key"], Body=body)

    def is_ready(self) -> bool:
        try:
            with self.create_bucket():
                return True
        except BotoCoreError, ClientError:
            return False

    async def _hash_objects(self, bucket: str, keys: Iterator[str]) -> dict[str, str]:
        hashes = {}

        # Unsigned requests to the filer take a fraction of the CPU time of boto3.
        async def hash_remaining(http: aiohttp.ClientSession) -> None:
            for key in keys:
                digest = hashlib.sha256()
                async with http.get(f"{self._filer_url}/buckets/{bucket}/{key}") as response:
                    async for chunk in response.content.iter_any():
                        digest.update(chunk)
                hashes[key] = digest.hexdigest()

        async with aiohttp.ClientSession(raise_for_status=True) as http:
            await asyncio.gather(*(hash_remaining(http) for _ in range(_MAX_CONCURRENT_READS)))
        return hashes


@contextlib.contextmanager
def start_seaweed(directory: Path) -> Iterator[Seaweed]:
    if not shutil.which("weed"):
        raise BenchmarkError(
            "SeaweedFS is the S3 server, and `weed` is not on PATH. Install it with "
            "`conda install -c conda-forge seaweedfs`, or the same through micromamba."
        )
    directory.mkdir()
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, _iter_free_ports(), strict=False))
    command = [
        *("weed", "server", f"-dir={directory}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=1024", "-volume.max=200"),
        *("-s3", "-s3.port.iceberg=0", *(f"-{name}={port}" for name, port in ports.items())),
    ]
    try:
        with run_in_background(command, {}, log_path := directory / "log") as process:
            server = Seaweed(psutil.Process(process.pid), ports)
            wait_until(lambda: process.poll() is not None or server.is_ready(), "SeaweedFS to start", 0.3)
            if process.poll() is not None:
                raise BenchmarkError(f"SeaweedFS did not start:\n{read_tail(log_path)}")
            yield server
    finally:
        # SeaweedFS creates its Unix sockets in /tmp regardless of TMPDIR.
        for port in ports.values():
            for socket_path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                socket_path.unlink()


def _iter_free_ports() -> Iterator[int]:
    """Yield ports below the ephemeral range, which an outgoing connection cannot take before SeaweedFS binds."""
    for port in range(random.randrange(20_000, 30_000), 32_768):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        yield port
