"""A prefix in an S3-compatible bucket as a store.

Small reads and writes and long listings use obstore, which takes a fraction of botocore's CPU time. botocore
does the rest, and repeats any request that obstore fails, so it alone retries and classifies errors.
"""

import mimetypes
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO, Any

import tenacity
from botocore.exceptions import BotoCoreError, ClientError

from evolink_flows.storage.protocol import (
    CHUNK_BYTES,
    DEFAULT_MEDIA_TYPE,
    Body,
    ObjectInfo,
    ObjectVersion,
    Store,
)
from evolink_flows.storage.s3_clients import OBSTORE_ERRORS, Clients, Connection
from evolink_flows.storage.s3_errors import build_storage_error, get_status, is_transient

_MAX_CONFLICT_ATTEMPTS = 5
_PAGE_SIZE = 1000
_UNSUPPORTED_OBSTORE_KEY = re.compile(r"(^|/)\.{0,2}(/|$)")
"""obstore rejects or rewrites a key that has an empty, `.` or `..` segment."""


@dataclass(frozen=True)
class S3Store:
    bucket: str
    prefix: str
    connection: Connection = field(compare=False, repr=False)
    shared = True

    @property
    def location(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}".rstrip("/")

    def read(self, key: str) -> bytes | None:
        path = self._build_path(key)
        with self._connect("read", key) as clients:
            if clients.obstore and not _UNSUPPORTED_OBSTORE_KEY.search(path):
                try:
                    return bytes(clients.obstore.get(path).buffer())
                except OBSTORE_ERRORS as error:
                    if "<Code>NoSuchKey</Code>" in str(error):
                        return None
            try:
                return self._call_with_customer_key(clients.botocore.get_object, Key=path)["Body"].read()
            except clients.botocore.exceptions.NoSuchKey:
                return None

    def stream(self, key: str) -> Iterator[bytes]:
        with self._connect("read", key) as clients:
            response = self._call_with_customer_key(clients.botocore.get_object, Key=self._build_path(key))
            with closing(response["Body"]) as body:
                yield from body.iter_chunks(CHUNK_BYTES)

    def get_size(self, key: str) -> int | None:
        """A missing bucket also gives None, because a response to HEAD has no error code."""
        with self._connect("read", key) as clients:
            try:
                response = self._call_with_customer_key(
                    clients.botocore.head_object, Key=self._build_path(key)
                )
            except ClientError as error:
                if get_status(error) == 404:
                    return None
                raise
            return response["ContentLength"]

    def write(self, key: str, body: Body, media_type: str = DEFAULT_MEDIA_TYPE) -> None:
        self._put(key, body, media_type, overwrite=True)

    def put_if_absent(self, key: str, body: Body, media_type: str = DEFAULT_MEDIA_TYPE) -> bool:
        return self._put(key, body, media_type, overwrite=False)

    def copy_from(self, source_store: Store, source_key: str, key: str) -> None:
        self._copy(source_store, source_key, key, overwrite=True)

    def copy_if_absent(self, source_store: Store, source_key: str, key: str) -> bool:
        return self._copy(source_store, source_key, key, overwrite=False)

    def delete(self, key: str) -> None:
        with self._connect("delete", key) as clients:
            clients.botocore.delete_object(Bucket=self.bucket, Key=self._build_path(key))

    def list_keys(self, prefix: str, after: str = "") -> Iterator[str]:
        for page in self._list_pages(prefix, after, Delimiter="/"):
            yield from (item.key for item in self._parse_objects(page))

    def list_objects(self, prefix: str) -> Iterator[ObjectInfo]:
        return (ObjectInfo(key, size) for key, size, _ in self.list_versions(prefix))

    def list_versions(self, prefix: str) -> Iterator[ObjectVersion]:
        path, root_length, last_key = self._build_path(prefix), len(self._build_path("")), ""
        with self._connect("list", prefix) as clients, suppress(*OBSTORE_ERRORS):
            # obstore lists only whole directories, and fails at the first key that it does not support.
            is_directory = path.endswith("/") and not _UNSUPPORTED_OBSTORE_KEY.search(path[:-1])
            if clients.obstore and (is_directory or not path):
                for page in clients.obstore.list(path or None, chunk_size=_PAGE_SIZE):
                    for item in page:
                        key = item["path"][root_length:]
                        # obstore strips the `/` from a directory marker, which then looks like an empty object.
                        if item["size"] or (key and self.get_size(key) == 0):
                            last_key = key
                            yield ObjectVersion(key, item["size"], (item["e_tag"] or "").strip('"'))
                return
        for response in self._list_pages(prefix, last_key):
            yield from self._parse_objects(response)

    def list_prefixes(self, prefix: str) -> Iterator[str]:
        for page in self._list_pages(prefix, Delimiter="/"):
            for item in page.get("CommonPrefixes", ()):
                yield item["Prefix"].removeprefix(self._build_path(""))

    def presign_get(self, key: str, seconds: int) -> str:
        with self._connect("sign a URL for", key) as clients:
            parameters = {"Bucket": self.bucket, "Key": self._build_path(key)}
            return clients.botocore.generate_presigned_url("get_object", parameters, seconds)

    def get_signing_expiry(self) -> float | None:
        with self._connect("sign a URL for", "") as clients:
            if not clients.credentials.get_frozen_credentials().token:
                return None
            expiry = getattr(clients.credentials, "_expiry_time", None)  # botocore has no public accessor
            return expiry.timestamp() if expiry else 0.0

    def _copy(self, source_store: Store, source_key: str, key: str, *, overwrite: bool) -> bool:
        with self._connect("copy to", key) as clients:
            if isinstance(source_store, S3Store) and source_store.connection.aws == self.connection.aws:
                source = {"Bucket": source_store.bucket, "Key": source_store._build_path(source_key)}
                return self._copy_on_server(clients, source, self._build_path(key), overwrite)
            with tempfile.SpooledTemporaryFile(CHUNK_BYTES) as spool:
                for chunk in source_store.stream(source_key):
                    spool.write(chunk)
                size = spool.tell()
                spool.seek(0)
                media_type = mimetypes.guess_file_type(key)[0] or DEFAULT_MEDIA_TYPE
                body = spool.read() if size <= CHUNK_BYTES else spool
                return self._put(key, body, media_type, overwrite=overwrite)

    def _copy_on_server(self, clients: Clients, source: Any, path: str, overwrite: bool) -> bool:
        condition: dict[str, Any] = {} if overwrite else {"IfNoneMatch": "*"}
        try:
            self._call_with_customer_key(
                clients.botocore.copy_object,
                key_prefix="CopySource",
                Key=path,
                CopySource=source,
                **condition,
                **self.connection.settings.write_parameters,
            )
        except ClientError as error:
            if overwrite or get_status(error) not in (412, 501):
                raise
            # 501: the server has conditional writes, but no conditional copies.
            return get_status(error) == 501 and self._copy_on_server(clients, source, path, overwrite=True)
        return True

    def _put(self, key: str, body: Body, media_type: str, *, overwrite: bool) -> bool:
        """Send one PUT at any size, so that a killed process leaves no multipart upload open."""
        path, media_type = self._build_path(key), media_type or DEFAULT_MEDIA_TYPE
        with self._connect("write", key) as clients:
            # obstore would read a file into memory, so botocore streams it.
            if isinstance(body, bytes) and clients.obstore and not _UNSUPPORTED_OBSTORE_KEY.search(path):
                try:
                    clients.obstore.put(
                        path,
                        body,
                        attributes={"Content-Type": media_type},
                        mode="overwrite" if overwrite else "create",
                        use_multipart=False,
                    )
                except OBSTORE_ERRORS as error:
                    # obstore raises AlreadyExistsError for status 409 too, when the object may not exist.
                    if "<Code>PreconditionFailed</Code>" in str(error) and not overwrite:
                        return False
                else:
                    return True
            return self._put_with_botocore(clients, path, body, media_type, overwrite)

    def _put_with_botocore(
        self, clients: Clients, path: str, body: bytes | IO[bytes], media_type: str, overwrite: bool
    ) -> bool:
        condition: dict[str, Any] = {} if overwrite else {"IfNoneMatch": "*"}
        offset = 0 if isinstance(body, bytes) else body.tell()
        # S3 returns 409 while another write of the key is in progress, and that write can still fail.
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda e: isinstance(e, ClientError) and get_status(e) == 409),
            stop=tenacity.stop_after_attempt(_MAX_CONFLICT_ATTEMPTS),
            wait=tenacity.wait_random_exponential(multiplier=0.05),
            before=lambda _: None if isinstance(body, bytes) else body.seek(offset),  # type: ignore[arg-type]
            reraise=True,
        )
        try:
            retrying(
                clients.botocore.put_object,
                Bucket=self.bucket,
                Key=path,
                Body=body,
                ContentType=media_type,
                **condition,
                **self.connection.settings.write_parameters,
            )
        except ClientError as error:
            if overwrite or get_status(error) != 412:
                raise
            return False
        return True

    def _call_with_customer_key[T](
        self, operation: Callable[..., T], key_prefix: str = "", **parameters: Any
    ) -> T:
        """Call an operation that reads an object. S3 refuses an SSE-C key for an object that has none."""
        if customer_key := self.connection.settings.customer_key:
            key_parameters = {key_prefix + name: value for name, value in customer_key.items()}
            try:
                return operation(Bucket=self.bucket, **parameters, **key_parameters)
            except ClientError as error:
                if get_status(error) != 400 or is_transient(error):
                    raise
        return operation(Bucket=self.bucket, **parameters)

    def _list_pages(self, prefix: str, after: str = "", **parameters: Any) -> Iterator[Any]:
        with self._connect("list", prefix) as clients:
            yield from clients.botocore.get_paginator("list_objects_v2").paginate(
                Bucket=self.bucket,
                Prefix=self._build_path(prefix),
                StartAfter=self._build_path(after) if after else "",
                **parameters,
            )

    def _parse_objects(self, page: Any) -> Iterator[ObjectVersion]:
        for item in page.get("Contents", ()):
            if not item["Key"].endswith("/"):
                key = item["Key"].removeprefix(self._build_path(""))
                yield ObjectVersion(key, item["Size"], item.get("ETag", "").strip('"'))

    def _build_path(self, key: str) -> str:
        return f"{self.prefix}/{key}" if self.prefix else key

    @contextmanager
    def _connect(self, action: str, key: str) -> Iterator[Clients]:
        try:
            yield self.connection.get_clients()
        except (BotoCoreError, ClientError, OSError, RuntimeError, ValueError) as error:
            raise build_storage_error(action, f"{self.location}/{key}", error) from error
