"""The `AWS_*` variables that obstore reads and botocore does not, as parameters of botocore's requests."""

import base64
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from evolink_flows.core.errors import InputError

_ENCRYPTION = "AWS_SERVER_SIDE_ENCRYPTION"
_KMS_KEY = "AWS_SSE_KMS_KEY_ID"
_BUCKET_KEY = "AWS_SSE_BUCKET_KEY_ENABLED"
_CUSTOMER_KEY = "AWS_SSE_CUSTOMER_KEY_BASE64"
_REQUEST_PAYER = "AWS_REQUEST_PAYER"
_VARIABLES = (_ENCRYPTION, _KMS_KEY, _BUCKET_KEY, _CUSTOMER_KEY, _REQUEST_PAYER, "AWS_CHECKSUM_ALGORITHM")
_KMS_TYPES = ("aws:kms", "aws:kms:dsse")
_ENCRYPTION_TYPES = ("AES256", *_KMS_TYPES, "sse-c")
_TRUE_VALUES, _FALSE_VALUES = ("true", "1", "on", "yes", "y"), ("false", "0", "off", "no", "n")
_CUSTOMER_KEY_BYTES = 32

type RequestVariables = frozendict[str, str]


@dataclass(frozen=True)
class RequestSettings:
    write_parameters: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """For every PUT and copy."""
    customer_key: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The parameters that read an object with SSE-C."""
    is_requester_paying: bool = False


def read_request_variables() -> RequestVariables:
    return frozendict({name: os.environ[name] for name in _VARIABLES if name in os.environ})


def parse_request_settings(variables: RequestVariables) -> RequestSettings:
    """Raise `InputError` for a value that is invalid, or that contradicts another."""
    kms_key, customer_key = variables.get(_KMS_KEY), variables.get(_CUSTOMER_KEY)
    encryption = variables.get(_ENCRYPTION) or ("aws:kms" if kms_key else "sse-c" if customer_key else None)
    if encryption not in (None, *_ENCRYPTION_TYPES):
        raise InputError(f"{_ENCRYPTION} must be one of {', '.join(_ENCRYPTION_TYPES)}, got {encryption!r}.")
    for name, key, types in (_KMS_KEY, kms_key, _KMS_TYPES), (_CUSTOMER_KEY, customer_key, ("sse-c",)):
        if key and encryption not in types:
            raise InputError(f"{name} needs {_ENCRYPTION}={types[0]}, not {encryption}. Unset one of them.")
    is_requester_paying = bool(_parse_flag(variables, _REQUEST_PAYER, "requester"))
    if encryption == "sse-c":
        parameters = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": _decode_key(customer_key or "")}
        return RequestSettings(parameters, parameters, is_requester_paying)
    values = {
        "ServerSideEncryption": encryption,
        "SSEKMSKeyId": kms_key or None,
        "BucketKeyEnabled": _parse_flag(variables, _BUCKET_KEY),
    }
    write_parameters = {name: value for name, value in values.items() if value is not None}
    return RequestSettings(write_parameters, {}, is_requester_paying)


def _parse_flag(variables: RequestVariables, name: str, *other_true_values: str) -> bool | None:
    if not (value := variables.get(name, "").lower()):
        return None
    if value not in (*_TRUE_VALUES, *other_true_values, *_FALSE_VALUES):
        raise InputError(f"{name} must be true or false, got {value!r}.")
    return value not in _FALSE_VALUES


def _decode_key(text: str) -> bytes:
    try:
        key = base64.b64decode(text, validate=True)
    except ValueError:
        key = b""
    if len(key) != _CUSTOMER_KEY_BYTES:
        raise InputError(f"{_CUSTOMER_KEY} must be {_CUSTOMER_KEY_BYTES} bytes in Base64.")
    return key
