"""A temporary file whose failures are reported like a store's."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedRandom

from evolink_flows.core.spool import build_temporary_file_error


@contextmanager
def open_temporary_file() -> Iterator[BufferedRandom]:
    """Raise `StorageError` for any `OSError`, such as that of a full disk."""
    try:
        with tempfile.TemporaryFile() as file:
            yield file
    except OSError as error:
        raise build_temporary_file_error(error) from error
