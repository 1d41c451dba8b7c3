"""Buckets and directories behind one protocol."""

import re
from pathlib import Path

from evolink_flows.core.errors import InputError
from evolink_flows.storage.local import LocalStore
from evolink_flows.storage.protocol import AwsSettings, ObjectInfo, Store
from evolink_flows.storage.s3_variables import (
    RequestVariables,
    parse_request_settings,
    read_request_variables,
)
lazy from evolink_flows.storage.s3 import S3Store
lazy from evolink_flows.storage.s3_clients import Connection

__all__ = ["AwsSettings", "ObjectInfo", "Store", "StorePool", "open_store", "resolve_object_url"]


class StorePool:
    """Open stores that share one connection per bucket. A new connection costs about 0.1 s and one request."""

    def __init__(self, aws: AwsSettings | None = None, variables: RequestVariables | None = None) -> None:
        """`variables` are another process's `read_request_variables()`, to use in place of this one's."""
        self._aws = aws or AwsSettings()
        self._variables = read_request_variables() if variables is None else variables
        self._connections: dict[str, Connection] = {}

    def open_store(self, location: str) -> Store:
        """Return the store at `s3://bucket/prefix` or in a directory. Makes no request."""
        if location.lower().startswith("s3://"):
            bucket, _, prefix = location[len("s3://") :].partition("/")
            if not bucket:
                raise InputError(f"{location!r} names no bucket. Write s3://bucket/prefix.")
            settings = parse_request_settings(self._variables)
            connection = self._connections.setdefault(bucket, Connection(bucket, self._aws, settings))
            return S3Store(bucket, prefix.strip("/"), connection)
        if not location.strip() or re.match(r"s3:|[a-z][a-z0-9+]+:/", location, re.IGNORECASE):
            raise InputError(f"{location!r} is neither s3://bucket/prefix nor a directory.")
        directory = Path(location).expanduser().absolute()
        if directory.is_file():
            raise InputError(f"{location} is a file. Give a directory or s3://bucket/prefix.")
        return LocalStore(directory)

    def resolve_object_url(self, url: str) -> tuple[Store, str]:
        """Return the store that holds the object or file at `url`, and its key in that store."""
        if url.lower().startswith("s3://"):
            location, _, name = url.rpartition("/")
            return self.open_store(location), name
        path = Path(url)
        return self.open_store(str(path.parent)), path.name


def open_store(location: str, aws: AwsSettings | None = None) -> Store:
    """Open one store. Use a `StorePool` for many."""
    return StorePool(aws).open_store(location)


def resolve_object_url(url: str, aws: AwsSettings | None = None) -> tuple[Store, str]:
    """Resolve one URL. Use a `StorePool` for many."""
    return StorePool(aws).resolve_object_url(url)
