"""Loads settings from blocks by name, so that no secret is a flow parameter."""

import importlib
from typing import Any

from prefect.blocks.abstract import NotificationBlock
from prefect.blocks.core import Block

from evolink_flows.blocks import BLOCK_CLASSES
from evolink_flows.core.errors import InputError
from evolink_flows.providers import Connection, ProviderName
from evolink_flows.storage import AwsSettings


async def load_connection(provider: ProviderName, name: str | None) -> Connection:
    if not name:
        return Connection(provider)
    block_class = BLOCK_CLASSES[provider]
    block = await _load_block(block_class, name.removeprefix(f"{block_class.get_block_type_slug()}/"))
    return block.build_connection()


async def load_notifier(slug: str | None) -> NotificationBlock | None:
    if not slug:
        return None
    block = await _load_block(Block, _validate_typed_slug(slug, "slack-webhook"))
    if not isinstance(block, NotificationBlock):
        raise InputError(f"{slug} is not a notification block.")
    return block


async def load_storage(destination: str, slug: str | None) -> tuple[str, AwsSettings | None]:
    """With a bucket block, a destination that is no s3:// URL is a directory in that bucket."""
    if not slug:
        return destination, None
    try:
        importlib.import_module("prefect_aws")
    except ImportError as error:
        raise InputError("AWS blocks need the `aws` extra of evolink-flows.") from error
    block: Any = await _load_block(Block, slug if "/" in slug else f"aws-credentials/{slug}")
    if hasattr(block, "bucket_name"):
        if not destination.startswith("s3://"):
            parts = (block.bucket_name, block.bucket_folder, destination)
            destination = "s3://" + "/".join(part.strip("/") for part in parts if part.strip("/"))
        block = block.credentials
    if not hasattr(block, "get_boto3_session"):
        raise InputError(f"{slug} is neither AWS or MinIO credentials nor an S3 bucket.")
    return destination, _build_aws_settings(block)


def _build_aws_settings(block: Any) -> AwsSettings:
    session, parameters = block.get_boto3_session(), block.aws_client_parameters.get_params_override()
    credentials = session.get_credentials()
    # Credentials that boto3 finds by itself may refresh, so only the block's own are copied.
    keys = credentials.get_frozen_credentials() if credentials and credentials.method == "explicit" else None
    return AwsSettings(
        profile_name=getattr(block, "profile_name", None),
        region_name=session.region_name,
        endpoint_url=parameters.get("endpoint_url"),
        verify=parameters.get("verify"),
        aws_access_key_id=keys and keys.access_key,
        aws_secret_access_key=keys and keys.secret_key,
        aws_session_token=keys and keys.token,
    )


def _validate_typed_slug(slug: str, example: str) -> str:
    if slug.count("/") != 1:
        raise InputError(f"Give the block with its type, such as {example}/NAME.")
    return slug


async def _load_block[B: Block](block_class: type[B], name: str) -> B:
    try:
        return await block_class.aload(name)
    except (ValueError, KeyError) as error:
        # `name` is omitted, because it may be an API key that was pasted by mistake.
        label = name.partition("/")[0] if block_class is Block else block_class.get_block_type_slug()
        raise InputError(f"No {label} block of that name is saved. `prefect block ls` lists them.") from error
