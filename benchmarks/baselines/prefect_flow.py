"""prefect_flow.py MANIFEST BUCKET THREADS: a hand-written flow with three tasks per row.

It has retries and idempotency keys, but no quote, budget, journal or check of what it downloads.
"""

import csv
import os
import sys
import threading
import time
import uuid
from pathlib import Path
from typing import Any

import boto3
import httpx
from botocore.config import Config
from prefect import flow, task, unmapped
from prefect.cache_policies import NO_CACHE
from prefect.task_runners import ThreadPoolTaskRunner

POLL_INTERVAL_SECONDS = 0.25
BASE_URL = os.environ["EVOLINK_BASE_URL"]
AUTHORIZATION = {"Authorization": f"Bearer {os.environ['EVOLINK_API_KEY']}"}
RUN_ID = uuid.uuid4().hex

Row = dict[str, str]

s3 = boto3.client("s3", config=Config(max_pool_connections=512))
ssl_context = httpx.create_ssl_context()
thread_local = threading.local()
task_with_retries = task(retries=2, retry_delay_seconds=1, cache_policy=NO_CACHE)


def get_client() -> httpx.Client:
    """Return one client per thread, because httpx's pool slows down as it grows."""
    if not hasattr(thread_local, "client"):
        thread_local.client = httpx.Client(verify=ssl_context, timeout=60)
    client: httpx.Client = thread_local.client
    return client


@task_with_retries
def submit_row(row: Row) -> str:
    response = get_client().post(
        f"{BASE_URL}/v1/images/generations",
        json={"model": row["model"], "prompt": row["prompt"]},
        headers=AUTHORIZATION | {"Idempotency-Key": f"{RUN_ID}-{row['id']}"},
    )
    return str(response.raise_for_status().json()["id"])


@task_with_retries
def wait_for_result(task_id: str) -> str:
    while True:
        status = (
            get_client()
            .get(f"{BASE_URL}/v1/tasks/{task_id}", headers=AUTHORIZATION)
            .raise_for_status()
            .json()
        )
        if status["status"] == "completed":
            return str(status["results"][0])
        if status["status"] == "failed":
            raise RuntimeError(status["error"])
        time.sleep(POLL_INTERVAL_SECONDS)


@task_with_retries
def store_result(result_url: str, row: Row, bucket: str) -> None:
    body = get_client().get(result_url).raise_for_status().content
    s3.put_object(Bucket=bucket, Key=f"{row['id']}.png", Body=body, ContentType="image/png")


@flow
def generate_rows(manifest: str, bucket: str) -> None:
    with Path(manifest).open(newline="") as file:
        rows = list(csv.DictReader(file))
    store_result.map(wait_for_result.map(submit_row.map(rows)), rows, unmapped(bucket)).result()


def main(manifest: str, bucket: str, thread_count: str) -> None:
    runner: ThreadPoolTaskRunner[Any] = ThreadPoolTaskRunner(max_workers=int(thread_count))
    generate_rows.with_options(task_runner=runner)(manifest, bucket)


if __name__ == "__main__":
    main(*sys.argv[1:])
