"""Hash stored objects in constant memory."""

import hashlib

from evolink_flows.core.errors import StorageError
from evolink_flows.storage.protocol import Store


def compute_object_hash(store: Store, key: str) -> str | None:
    """Return the object's SHA-256 in hexadecimal, or None if it does not exist. Blocks."""
    digest = hashlib.sha256()
    try:
        for chunk in store.stream(key):
            digest.update(chunk)
    except StorageError as error:
        if error.is_transient or store.get_size(key) is not None:
            raise
        return None
    return digest.hexdigest()
