import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from prefect.testing.standard_test_suites import BlockStandardTestSuite
from prefect_aws import AwsCredentials, S3Bucket

from evolink_flows import EvoLinkMcpCredentials, MorphicCredentials, bulk_generate, collect_results
from evolink_flows.blocks import BLOCK_CLASSES
from evolink_flows.storage import AwsSettings, open_store
from tests.support.environment import UNREACHABLE_URL
from tests.support.jobs import make_image_rows

pytestmark = pytest.mark.xdist_group("flows")

# It finds the block's class through the entry point, because it does not import evolink_flows.
BALANCE_READER = """
import asyncio, sys
from prefect.blocks.core import Block

async def main():
    async with (await Block.aload("evolink-mcp-credentials/shared")).get_client() as client:
        print("ready", flush=True)
        sys.stdin.readline()
        await client.check_balance()

asyncio.run(main())
"""


class TestStandards(BlockStandardTestSuite):
    test_has_a_valid_image = None

    @pytest.fixture(params=BLOCK_CLASSES.values())
    def block(self, request):
        return request.param


def test_processes_share_rotating_tokens_of_mcp_block(server, service, bucket, monkeypatch):
    first = Path(os.environ["EVOLINK_MCP_TOKEN_FILE"]).read_text()
    monkeypatch.delenv("EVOLINK_MCP_TOKEN_FILE")
    EvoLinkMcpCredentials(url=os.environ["EVOLINK_MCP_URL"], tokens=first).save("shared")
    command = [sys.executable, "-c", BALANCE_READER]
    readers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(2)]
    assert [reader.stdout.readline() for reader in readers] == [b"ready\n"] * 2
    for reader in readers:
        reader.stdin.close()
    assert [reader.wait() for reader in readers] == [0, 0]
    assert (service.books.requests["POST /oauth/token"], service.books.tool_calls["check_balance"]) == (1, 2)

    saved = json.loads(EvoLinkMcpCredentials.load("shared").tokens.get_secret_value())
    assert saved["refresh_token"] != json.loads(first)["refresh_token"]
    due = json.dumps(saved | {"renew_at": 0})
    EvoLinkMcpCredentials(url=saved["resource"], tokens=due).save("shared", overwrite=True)
    summary = bulk_generate(
        make_image_rows(2), bucket, provider="evolink-mcp", credentials="shared", yes=True
    )
    assert (summary.counts, service.books.requests["POST /oauth/token"]) == ({"stored": 2}, 2)
    assert saved["refresh_token"] not in EvoLinkMcpCredentials.load("shared").tokens.get_secret_value()


def test_morphic_block_authenticates_run(account):
    MorphicCredentials(api_key="morphic-key", base_url=account.sandbox.base_url).save("studio")
    where = {"destination": account.destination, "credentials": "morphic-credentials/studio"}
    bulk_generate(
        make_image_rows(2, model="image"), provider="morphic", prices={"image": 8}, yes=True, **where
    )
    assert (account.books.spent_credits, collect_results(**where).counts) == (16, {"stored": 2})


def test_aws_blocks_configure_store(account, bucket, s3_endpoint, monkeypatch):
    manifest = account.write_manifest(2)
    monkeypatch.setenv("AWS_ENDPOINT_URL", UNREACHABLE_URL)
    keys = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing"}
    aws = AwsCredentials(**keys, aws_client_parameters={"endpoint_url": s3_endpoint})
    aws.save("team")
    S3Bucket(bucket_name=bucket.removeprefix("s3://"), bucket_folder="art", credentials=aws).save("art")

    bulk_generate(manifest, aws_block="team", yes=True, **account.flow_parameters)
    bulk_generate(manifest, "spring", aws_block="s3-bucket/art", credentials=account.block, yes=True)
    for location in (account.destination, f"{bucket}/art/spring"):
        assert len(list(open_store(location, AwsSettings(endpoint_url=s3_endpoint)).list_keys("media/"))) == 2
