"""One listing of a store, kept on disk."""

from evolink_flows.core.database import TemporaryDatabase
from evolink_flows.storage import Store
from evolink_flows.storage.protocol import ObjectVersion


class Listing:
    def __init__(self, store: Store, prefix: str) -> None:
        """Blocks."""
        self._database = TemporaryDatabase("CREATE TABLE objects (key PRIMARY KEY, size, version)")
        self._database.execute_many(
            "INSERT OR REPLACE INTO objects VALUES (?, ?, ?)", store.list_versions(prefix)
        )

    def find_object(self, key: str) -> ObjectVersion | None:
        rows = self._database.execute("SELECT * FROM objects WHERE key = ?", key)
        return ObjectVersion(*rows[0]) if rows else None

    def remove_object(self, key: str) -> None:
        self._database.execute("DELETE FROM objects WHERE key = ?", key)
