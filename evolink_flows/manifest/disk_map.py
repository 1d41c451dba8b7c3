"""A string-keyed map in a temporary SQLite database, for a cache that grows with the row count."""

import sqlite3
from typing import Self

from evolink_flows.core.spool import build_temporary_file_error

_CACHE_KIBIBYTES = 16 * 1024


class DiskMap:
    """A context manager for use on one thread. Exiting it deletes the database."""

    def __enter__(self) -> Self:
        self._connection = sqlite3.connect("")
        self._cursor = self._connection.executescript(
            f"""
            PRAGMA journal_mode = OFF;
            PRAGMA cache_size = -{_CACHE_KIBIBYTES};
            CREATE TABLE entries (key TEXT PRIMARY KEY, value) WITHOUT ROWID;
            """
        )
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._connection.close()

    def get(self, key: str) -> bytes | None:
        found = self._cursor.execute("SELECT value FROM entries WHERE key = ?", (key,)).fetchone()
        return found[0] if found else None

    def put_if_absent(self, key: str, value: bytes) -> None:
        try:
            self._cursor.execute("INSERT OR IGNORE INTO entries VALUES (?, ?)", (key, value))
        except sqlite3.OperationalError as error:
            raise build_temporary_file_error(error) from error
