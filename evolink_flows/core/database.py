"""A temporary SQLite database, for data that grows with the row count."""

import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from evolink_flows.core.spool import build_temporary_file_error

_FETCH_SIZE = 1000


class TemporaryDatabase:
    """Thread-safe. It stays in a small cache until it outgrows that, and is deleted when garbage-collected."""

    def __init__(self, schema: str) -> None:
        self._lock = threading.Lock()
        self._error: sqlite3.OperationalError | None = None
        """A failed statement may have lost rows, so every later one fails too."""
        self._connection = sqlite3.connect("", check_same_thread=False, autocommit=True)
        weakref.finalize(self, self._connection.close)
        # Nothing here needs to survive a crash, so one transaction stays open and nothing is journalled.
        self._connection.executescript(f"PRAGMA journal_mode=OFF; PRAGMA cache_size=-4000; BEGIN; {schema}")

    def execute(self, statement: str, *parameters: Any) -> list[Any]:
        return self._call(lambda: self._connection.execute(statement, parameters).fetchall())

    def execute_many(self, statement: str, rows: Iterable[Sequence[Any]]) -> None:
        """`rows` must not use this database."""
        self._call(lambda: self._connection.executemany(statement, rows))

    def iter_rows(self, statement: str, *parameters: Any) -> Iterator[Any]:
        cursor = self._call(lambda: self._connection.execute(statement, parameters))
        while rows := self._call(lambda: cursor.fetchmany(_FETCH_SIZE)):
            yield from rows

    def _call[T](self, operation: Callable[[], T]) -> T:
        with self._lock:
            if self._error is None:
                try:
                    return operation()
                except sqlite3.OperationalError as error:
                    self._error = error
            raise build_temporary_file_error(self._error) from self._error
