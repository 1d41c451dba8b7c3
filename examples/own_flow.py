"""A flow of your own, made of the four tasks. It buys ten rows at a time, and stores them before the next ten.

Usage: python examples/own_flow.py rows.csv s3://bucket/prefix
"""

import asyncio
import sys

from prefect import flow

from evolink_flows import Options, download, estimate, final_state, generate, open_job, poll, request_approval


@flow
async def in_batches(
    manifest: str, destination: str, rows_per_batch: int = 10, credentials: str | None = None
):
    async with open_job(destination, Options(max_cost=25), credentials=credentials) as job:
        plan = await estimate(job, manifest)
        approved = await request_approval(job, plan)
        async with job.batches(approved, rows_per_batch) as batches:
            for batch in batches:
                await generate(batch)
                await poll(batch)
                await download(batch)
    return final_state(job.outcome)


if __name__ == "__main__":
    asyncio.run(in_batches(*sys.argv[1:3]))
