"""Give reference files to the provider when they are first needed, within its quota of stored files."""

import asyncio
import contextlib
import hashlib
import logging
from collections import Counter
from collections.abc import AsyncIterator, Collection, Sequence

from evolink_flows.core.clock import DAY
from evolink_flows.core.errors import CannotSubmitError, EvolinkFlowsError, StorageError, UploadQuotaError
from evolink_flows.core.row import Reference
from evolink_flows.engine.execution.admission import PendingSubmission
from evolink_flows.engine.execution.run import Run
from evolink_flows.engine.execution.upload_permits import UploadPermits
from evolink_flows.ledger.events import ReferenceUploaded, UploadDeleted
from evolink_flows.storage import Store, StorePool
from evolink_flows.transfer.object_keys import MEDIA_PREFIX

MAX_UPLOADS_KEPT = 20
"""The quota belongs to the account, so a finished run leaves most of it free for other destinations."""
_EVICTION_BATCH_SIZE = 16
_MAX_CONCURRENT_UPLOADS = 8
_QUOTA_POLL_SECONDS = 0.1
_PRESIGNED_URL_TTL_SECONDS = int(2 * DAY)


class QuotaFullError(CannotSubmitError):
    def __init__(self) -> None:
        super().__init__(
            "The account's quota of stored reference files is full. Delete some or let them expire, "
            "or give the references as public URLs."
        )


class Uploader:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._ledger = run.ledger
        self._provider = run.provider
        self._credential = run.account.credential
        self._clock = run.clock
        self._should_presign = run.options.presign and run.provider.capabilities.accepts_urls
        self._stores = StorePool(run.options.aws)
        self._handles_by_sha256: dict[str, str] = {
            upload.sha256: upload.handle for upload in self._list_active_uploads()
        }
        self._upload_tasks: dict[str, asyncio.Task[None]] = {}
        self._lease_counts = Counter[str]()
        self._capacity: int | None = None
        """How many files this destination can store, once the provider has reported a full quota."""
        self._forgotten_count = self._deleted_count = 0
        """Uploads that have been removed from the ledger, and from the provider as well."""
        self._has_reported_presign_fallback = False
        self._permits = UploadPermits(run.admission)
        self._eviction_lock = asyncio.Lock()
        self._upload_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_UPLOADS)

    @contextlib.asynccontextmanager
    async def lease_handles(
        self, files: Sequence[Reference], submission: PendingSubmission
    ) -> AsyncIterator[dict[str, str]]:
        """Yield each file's URL or asset id, by SHA-256.

        The uploads are kept until the block ends, and after that while an unfinished attempt names them.
        """
        if not files:
            yield {}
            return
        async with self._permits.acquire(submission):
            handles = {file.sha256: url for file in files if (url := await self._presign_file(file))}
            uploaded = {file.sha256: file for file in files if file.sha256 not in handles}
            await self._lease_uploads(uploaded.values())
            try:
                yield handles | {sha256: self._handles_by_sha256[sha256] for sha256 in uploaded}
            finally:
                self._release_uploads(uploaded)

    async def delete_unused_uploads(self) -> None:
        try:
            await self._delete_uploads(self._list_unused_uploads()[:-MAX_UPLOADS_KEPT])
        except EvolinkFlowsError as error:
            self._run.log_message(f"Uploaded references are left to expire: {error}", logging.WARNING)

    async def _presign_file(self, file: Reference) -> str | None:
        if not (self._should_presign and file.location.startswith("s3://")):
            return None
        store, key = self._resolve_file(file)
        # Such a URL would put the session token in the ledger, and stop working when the session ends.
        if await asyncio.to_thread(store.get_signing_expiry) is not None:
            if not self._has_reported_presign_fallback:
                self._has_reported_presign_fallback = True
                message = (
                    "The AWS credentials are temporary, so references are uploaded in spite of `presign`."
                )
                self._run.log_message(message, logging.WARNING)
            return None
        async with self._upload_semaphore:
            await asyncio.to_thread(self._read_verified_file, file)
        return await asyncio.to_thread(store.presign_get, key, _PRESIGNED_URL_TTL_SECONDS)

    async def _lease_uploads(self, files: Collection[Reference]) -> None:
        hashes = [file.sha256 for file in files]
        while files:
            # Room is made for one generation at a time, so that two never each hold half of what they need.
            async with self._eviction_lock:
                self._lease_counts.update(hashes)
                try:
                    await self._evict_uploads(files)
                except BaseException:
                    self._release_uploads(hashes)
                    raise
                for file in self._list_absent_files(files):
                    self._upload_tasks[file.sha256] = asyncio.create_task(self._upload_file(file))
                tasks = [self._upload_tasks[sha256] for sha256 in hashes if sha256 in self._upload_tasks]
            try:
                for result in await asyncio.gather(*tasks, return_exceptions=True):
                    if isinstance(result, BaseException):
                        raise result
                return
            except BaseException as error:
                self._release_uploads(hashes)
                if not isinstance(error, UploadQuotaError):
                    raise

    def _release_uploads(self, hashes: Collection[str]) -> None:
        self._lease_counts -= Counter(list(hashes))

    def _list_absent_files(self, files: Collection[Reference]) -> list[Reference]:
        return [
            file
            for file in files
            if file.sha256 not in self._upload_tasks and not self._is_usable(file.sha256)
        ]

    def _is_usable(self, sha256: str) -> bool:
        """Return whether the file is uploaded, and will outlast a replay of a request that names it."""
        upload = self._ledger.state.uploads.get(self._handles_by_sha256.get(sha256, ""))
        if upload is None or upload.expires_at is None:
            return upload is not None
        return upload.expires_at - self._clock() > min(DAY, (upload.expires_at - upload.created_at) / 3)

    async def _evict_uploads(self, files: Collection[Reference]) -> None:
        if self._run.stop_reason:
            raise CannotSubmitError(self._run.stop_reason.message)
        while (
            self._capacity is not None
            and (absent_count := len(self._list_absent_files(files)))
            and len(self._list_active_uploads()) + len(self._upload_tasks) + absent_count > self._capacity
        ):
            if unused := self._list_unused_uploads():
                await self._delete_uploads(unused[:_EVICTION_BATCH_SIZE])
            elif absent_count <= self._capacity and self._will_uploads_be_freed(len(files)):
                await asyncio.sleep(_QUOTA_POLL_SECONDS)
            else:
                raise QuotaFullError

    def _will_uploads_be_freed(self, own_lease_count: int) -> bool:
        if self._run.stop_reason or not self._provider.capabilities.can_delete_uploads:
            return False
        return bool(
            self._run.activity.is_busy or self._upload_tasks or self._lease_counts.total() > own_lease_count
        )

    async def _upload_file(self, file: Reference) -> None:
        try:
            async with self._upload_semaphore:
                content = await asyncio.to_thread(self._read_verified_file, file)
                deleted_count = self._deleted_count
                upload = await self._ledger.retry.call(lambda: self._provider.upload_file(file, content))
        except UploadQuotaError:
            # Files that were deleted during the request may have counted towards the quota.
            other_count = len(self._list_active_uploads()) + len(self._upload_tasks) - 1
            other_count += self._forgotten_count - deleted_count
            self._capacity = other_count if self._capacity is None else min(other_count, self._capacity)
            raise
        finally:
            del self._upload_tasks[file.sha256]
        uploads = self._ledger.state.uploads
        self._ledger.append(
            ReferenceUploaded(
                upload.handle, file.sha256, self._credential, self._clock(), upload.file_id, upload.expires_at
            )
        )
        if len(self._handles_by_sha256) > 2 * len(uploads):
            self._handles_by_sha256 = {
                key: value for key, value in self._handles_by_sha256.items() if value in uploads
            }
        self._handles_by_sha256[file.sha256] = upload.handle

    def _list_active_uploads(self) -> list[ReferenceUploaded]:
        now = self._clock()
        return [
            upload
            for upload in self._ledger.state.uploads.values()
            if upload.credential == self._credential
            and (upload.expires_at is None or upload.expires_at > now)
        ]

    def _list_unused_uploads(self) -> list[ReferenceUploaded]:
        """Return the deletable uploads that no submission needs, oldest first."""
        attempts = self._ledger.state.active_attempts.values()
        needed = {
            file.sha256 for each in attempts if each.phase != "completed" for file in each.item.row.files
        }
        needed.update(self._lease_counts)
        return [
            upload for upload in self._list_active_uploads() if upload.file_id and upload.sha256 not in needed
        ]

    async def _delete_uploads(self, uploads: Sequence[ReferenceUploaded]) -> None:
        async def delete_upload(file_id: str) -> None:
            await self._ledger.retry.call(lambda: self._provider.delete_upload(file_id))

        if uploads:
            # Journal first: a crash then leaves a spare file, where the other order would leave a broken URL.
            self._ledger.append(*(UploadDeleted(upload.handle) for upload in uploads))
            self._forgotten_count += len(uploads)
            try:
                await self._ledger.commit(self._run.activity.retry_timeout_seconds)
                await asyncio.gather(*(delete_upload(upload.file_id) for upload in uploads if upload.file_id))
            finally:
                self._deleted_count += len(uploads)

    def _resolve_file(self, file: Reference) -> tuple[Store, str]:
        """A parent's result is read over the destination's own connection."""
        store, prefix = self._ledger.store, f"{self._ledger.store.location}/"
        if file.location.startswith(prefix):
            return store, file.location.removeprefix(prefix)
        return self._stores.resolve_object_url(file.location)

    def _read_verified_file(self, file: Reference) -> bytes:
        store, key = self._resolve_file(file)
        try:
            content = store.read(key)
        except StorageError as error:
            raise CannotSubmitError(str(error)) from error
        if content is None or hashlib.sha256(content).hexdigest() != file.sha256:
            # A run compares only the sizes of stored results, so it does not notice every edit.
            is_result = store is self._ledger.store and key.startswith(MEDIA_PREFIX)
            advice = (
                "Run `verify --repair`, and then run again." if is_result else "Run again for a new quote."
            )
            raise CannotSubmitError(f"{file.location} is gone or has changed since the quote. {advice}")
        return content
