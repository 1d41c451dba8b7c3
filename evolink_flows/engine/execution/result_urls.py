"""Keep a parent's result URL out of the journal, when a child's request contains it.

A replay must repeat the request exactly, and a later poll may return another signature. So the journal has the URL
encrypted, with a key derived from the file that it leads to: whoever can decrypt it has that file already.
"""

import base64
import hashlib
import re
from collections.abc import Mapping

lazy from cryptography.fernet import Fernet, InvalidToken

from evolink_flows.core.errors import CannotSubmitError, StorageError
from evolink_flows.storage import Store

_PREFIX = "encrypted-result-url:"
_ENCRYPTED_URL = re.compile(_PREFIX + r"(?P<path>[0-9a-f]+):(?P<token>gAAAAA[\w=-]+)")


def encrypt_url(url: str, store: Store, path: str) -> str:
    """Return the text to journal for `url`, whose content is stored at `path`. Blocks."""
    return f"{_PREFIX}{path.encode().hex()}:{_create_cipher(store, path).encrypt(url.encode()).decode()}"


def replace_urls(request: str, encrypted_urls: Mapping[str, str]) -> str:
    for url in sorted(encrypted_urls, key=len, reverse=True):  # One URL may be a prefix of another.
        request = request.replace(url, encrypted_urls[url])
    return request


def decrypt_urls(request: str, store: Store) -> str:
    """Return a journalled request as it was sent, or raise `CannotSubmitError`. Blocks."""

    def decrypt_url(match: re.Match[str]) -> str:
        path = bytes.fromhex(match["path"]).decode()
        try:
            return _create_cipher(store, path).decrypt(match["token"]).decode()
        except InvalidToken:
            raise CannotSubmitError(f"The parent's file {path} has changed.") from None

    return _ENCRYPTED_URL.sub(decrypt_url, request)


def _create_cipher(store: Store, path: str) -> Fernet:
    digest = hashlib.sha256(_PREFIX.encode())  # The ledger has the file's plain SHA-256.
    try:
        for chunk in store.stream(path):
            digest.update(chunk)
    except StorageError as error:
        raise CannotSubmitError(str(error)) from error
    return Fernet(base64.urlsafe_b64encode(digest.digest()))
