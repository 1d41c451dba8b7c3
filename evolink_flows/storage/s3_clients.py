"""Create the two clients of a bucket. botocore resolves every setting, and obstore is given the result."""

import functools
import os
import re
import threading
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qs, urlsplit

import botocore.session
import obstore.store
from botocore.config import Config
from botocore.credentials import Credentials, RefreshableCredentials
from botocore.exceptions import ClientError, NoCredentialsError
from botocore.httpsession import ProxyConfiguration
from botocore.utils import get_environ_proxies
from obstore.exceptions import BaseError

from evolink_flows.storage.protocol import AwsSettings
from evolink_flows.storage.s3_errors import is_transient
from evolink_flows.storage.s3_variables import RequestSettings, read_request_variables

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from obstore.store import ClientConfig, S3Credential

OBSTORE_ERRORS = (BaseError, OSError, ValueError)

_CONNECT_TIMEOUT_SECONDS = 5
_AWS_HOST = re.compile(r".+\.amazonaws\.com(\.cn)?")
_AWS_REGION = re.compile(r"[a-z]+(-[a-z]+)+-\d+")
_CREDENTIAL_TTL = timedelta(minutes=6)
"""botocore refreshes credentials at least 10 minutes before they expire, so obstore may reuse them this long."""


@dataclass(frozen=True)
class Clients:
    botocore: S3Client
    obstore: obstore.store.S3Store | None
    """None if obstore does not support the configuration."""
    credentials: Credentials


class Connection:
    """Create the clients of `bucket` on first use. An unpickled copy creates its own, with equal `settings`."""

    def __init__(self, bucket: str, aws: AwsSettings, settings: RequestSettings) -> None:
        self.bucket = bucket
        self.aws = aws
        self.settings = settings
        self._lock = threading.Lock()
        self._clients: Clients | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (self.bucket, self.aws, self.settings)

    def get_clients(self) -> Clients:
        with self._lock:
            self._clients = self._clients or _create_clients(self.bucket, self.aws, self.settings)
            return self._clients


def _create_clients(bucket: str, aws: AwsSettings, settings: RequestSettings) -> Clients:
    session = botocore.session.Session(profile=aws.profile_name)
    if aws.region_name:
        session.set_config_variable("region", aws.region_name)
    if aws.aws_access_key_id and aws.aws_secret_access_key:
        session.set_credentials(aws.aws_access_key_id, aws.aws_secret_access_key, aws.aws_session_token)
    if (credentials := session.get_credentials()) is None:
        raise NoCredentialsError
    if settings.is_requester_paying:
        session.register("before-sign.s3", _accept_requester_charge)
    client = _create_botocore_client(session, aws)
    if (region := _get_bucket_region(client, bucket)) != client.meta.region_name:
        client = _create_botocore_client(session, aws, region)
    if settings != RequestSettings() or read_request_variables():
        # obstore cannot be told to ignore these variables. With one client, all objects are written alike.
        return Clients(client, None, credentials)
    verify = aws.verify
    if verify is None:
        verify = session.get_config_variable("ca_bundle") or os.getenv("REQUESTS_CA_BUNDLE", True)
    with suppress(*OBSTORE_ERRORS):
        return Clients(client, _create_obstore_client(client, bucket, credentials, verify), credentials)
    return Clients(client, None, credentials)


def _accept_requester_charge(**event: Any) -> None:
    request = event["request"]
    if request.context.get("is_presign_request"):
        request.params["x-amz-request-payer"] = "requester"  # A browser or a provider sends no such header.
    elif "x-amz-request-payer" not in request.headers:
        request.headers["x-amz-request-payer"] = "requester"


def _create_botocore_client(
    session: botocore.session.Session, aws: AwsSettings, region: str | None = None
) -> S3Client:
    config = Config(
        signature_version="s3v4",
        parameter_validation=False,
        max_pool_connections=64,
        connect_timeout=_CONNECT_TIMEOUT_SECONDS,
        read_timeout=30,
        retries={"mode": "standard", "total_max_attempts": 2},
    )
    arguments: dict[str, Any] = {
        "region_name": region,
        "endpoint_url": aws.endpoint_url,
        "verify": aws.verify,
    }
    client: Any = session.create_client("s3", config=config, **arguments)
    is_aws = _AWS_HOST.fullmatch(urlsplit(client.meta.endpoint_url).hostname or "")
    if is_aws and (client.meta.config.s3 or {}).get("addressing_style", "auto") == "auto":
        # By default botocore signs URLs for the global endpoint, which new and opt-in buckets do not serve.
        config = config.merge(Config(s3={"addressing_style": "virtual"}))
        client = session.create_client("s3", config=config, **arguments)
    return client  # type: ignore[no-any-return]


def _get_bucket_region(client: S3Client, bucket: str) -> str:
    """Return the region to sign for. S3 names it even when it denies the request."""
    signing_regions = [client.meta.region_name]
    client.meta.events.register(
        "before-sign.s3.HeadBucket", lambda region_name, **_: signing_regions.append(region_name)
    )
    try:
        metadata: Any = client.head_bucket(Bucket=bucket)["ResponseMetadata"]
    except ClientError as error:
        if is_transient(error):
            raise
        metadata = error.response["ResponseMetadata"]
    region = metadata["HTTPHeaders"].get("x-amz-bucket-region", "")
    # Other S3 servers can report a location that is no signing region. botocore follows their redirects.
    return region if _AWS_REGION.fullmatch(region) else signing_regions[-1]


def _create_obstore_client(
    client: S3Client, bucket: str, credentials: Credentials, verify: bool | str
) -> obstore.store.S3Store | None:
    # A signed URL shows the endpoint that botocore resolved, with FIPS, dual-stack and addressing style applied.
    url, _, query = client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": "k"}).partition("?")
    *_, region, service, _ = parse_qs(query).get("X-Amz-Credential", ["//"])[0].split("/")
    if service != "s3":
        return None
    endpoint = url.removesuffix("/k")
    # obstore reads whatever is not passed from environment variables that boto3 ignores.
    config: Any = {
        "aws_endpoint_url_s3": endpoint,
        "virtual_hosted_style_request": True,  # `endpoint` already includes the bucket
        "region": region,
        "conditional_put": "etag",
        "skip_signature": False,
    }
    if client.meta.config.request_checksum_calculation == "when_supported":  # type: ignore[attr-defined]
        # S3 verifies the body by this checksum, which takes far less CPU time than signing the body does.
        config |= {"checksum_algorithm": "CRC64NVME", "unsigned_payload": True}
    return obstore.store.S3Store(
        bucket,
        config=config,
        client_options=_build_client_options(endpoint, verify),
        retry_config={"max_retries": 0},
        credential_provider=functools.partial(_get_credential, credentials),
    )


def _build_client_options(endpoint: str, verify: bool | str) -> ClientConfig:
    options: ClientConfig = {
        "allow_http": endpoint.startswith("http://"),
        "allow_invalid_certificates": verify is False,
        "connect_timeout": timedelta(seconds=_CONNECT_TIMEOUT_SECONDS),
        "read_timeout": timedelta(seconds=20),
        "timeout": timedelta(minutes=10),
    }
    if isinstance(verify, str):
        options["root_certificate"] = Path(verify).read_bytes()
    if proxy_url := ProxyConfiguration(get_environ_proxies(endpoint)).proxy_url_for(endpoint):
        options["proxy_url"] = proxy_url
    else:
        # Only an explicit proxy stops obstore from applying the proxy variables by its own rules.
        options["proxy_url"] = endpoint
        options["proxy_excludes"] = urlsplit(endpoint).hostname or ""
    return options


def _get_credential(credentials: Credentials) -> S3Credential:
    frozen = credentials.get_frozen_credentials()
    is_refreshable = isinstance(credentials, RefreshableCredentials)
    return {
        "access_key_id": frozen.access_key or "",
        "secret_access_key": frozen.secret_key or "",
        "token": frozen.token,
        "expires_at": datetime.now(UTC) + _CREDENTIAL_TTL if is_refreshable else None,
    }
