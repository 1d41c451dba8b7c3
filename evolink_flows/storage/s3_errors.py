"""Translate botocore's exceptions to `StorageError`."""

import re

from botocore import exceptions

from evolink_flows.core.errors import StorageError
from evolink_flows.core.text import redact_secrets

_MESSAGES = {
    "NoSuchBucket": "the bucket does not exist. Check its name, or create it",
    "NoSuchKey": "there is no such object",
    "NotImplemented": "this store has no conditional writes (If-None-Match), which keep rows from being "
    "bought twice. Use a store that has them, or a directory",
}
_S3_DENIAL = "access is denied. These credentials need s3:GetObject, s3:PutObject and s3:ListBucket"
_KMS_DENIAL = (
    "access to the KMS key is denied. These credentials need kms:GenerateDataKey and kms:Decrypt on it, "
    "and the key's policy must allow them"
)
_KMS_MESSAGE = re.compile(r"\bkms:|customer master key|KMS key")
"""S3 reports a KMS denial as `AccessDenied` too, so only the message tells them apart."""
_TRANSIENT_STATUSES = frozenset([408, 409, 429])
_TRANSIENT_CODES = frozenset(
    [
        "BadDigest",
        "ExpiredToken",
        "IncompleteBody",
        "InternalError",
        "KMS.ThrottlingException",
        "RequestTimeout",
        "SlowDown",
        "ThrottlingException",
        "TokenRefreshRequired",
    ]
)
_TRANSIENT_ERRORS = (
    exceptions.ConnectionError,
    exceptions.CredentialRetrievalError,
    exceptions.FlexibleChecksumError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    RuntimeError,  # credentials that are still expired after a refresh
)


def get_status(error: exceptions.ClientError) -> int:
    return error.response["ResponseMetadata"]["HTTPStatusCode"]


def get_code(error: exceptions.ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")


def is_transient(error: Exception) -> bool:
    if isinstance(error, exceptions.ClientError):
        status = get_status(error)
        is_server_error = status >= 500 and status != 501
        return is_server_error or status in _TRANSIENT_STATUSES or get_code(error) in _TRANSIENT_CODES
    return isinstance(error, _TRANSIENT_ERRORS)


def build_storage_error(action: str, url: str, error: Exception) -> StorageError:
    cause = redact_secrets(str(error)).rstrip(".")
    if isinstance(error, exceptions.NoCredentialsError):
        cause = "no AWS credentials were found. Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and its secret"
    elif isinstance(error, exceptions.ClientError):
        cause = _describe_client_error(error) or cause
    return StorageError(f"Cannot {action} {url}: {cause}.", is_transient=is_transient(error))


def _describe_client_error(error: exceptions.ClientError) -> str | None:
    code = get_code(error)
    message = redact_secrets(error.response.get("Error", {}).get("Message") or "").rstrip(".")
    if code in ("AccessDenied", "KMS.AccessDeniedException"):
        cause = _KMS_DENIAL if code.startswith("KMS.") or _KMS_MESSAGE.search(message) else _S3_DENIAL
    elif code.startswith("KMS."):
        cause = f"the KMS key cannot be used ({code})"
    else:
        return _MESSAGES.get(code)
    return cause if message in ("", "Access Denied") else f"{cause}. S3 reports: {message}"
