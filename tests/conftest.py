import logging
import os
import signal
import uuid

import boto3
import pytest
from moto.server import ThreadedMotoServer

from tests.support.environment import isolate_environment

isolate_environment(os.environ)
# A background job starts with SIGINT or SIGHUP ignored, and its child processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

pytest_plugins = ["pytester", "tests.support.services"]


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def s3_endpoint():
    """moto's server, unless TEST_S3_ENDPOINT names another S3 server such as SeaweedFS."""
    if endpoint := os.getenv("TEST_S3_ENDPOINT"):
        yield endpoint
        return
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def bucket(s3_endpoint, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
    name = f"test-{uuid.uuid4().hex[:12]}"
    boto3.client("s3", endpoint_url=s3_endpoint).create_bucket(Bucket=name)
    return f"s3://{name}"
