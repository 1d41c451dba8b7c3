"""Sort a stream that may not fit in memory."""

import pickle
from collections.abc import Callable, Iterable, Iterator

from evolink_flows.core.database import TemporaryDatabase


class DiskSortedItems[T]:
    """`items` in stable order of `get_key`, in a temporary database. It can be iterated repeatedly."""

    def __init__(self, items: Iterable[T], get_key: Callable[[T], float]) -> None:
        self._database = TemporaryDatabase(
            "CREATE TABLE items (key, item); CREATE INDEX by_key ON items (key)"
        )
        self._database.execute_many(
            "INSERT INTO items VALUES (?, ?)", ((get_key(item), pickle.dumps(item)) for item in items)
        )

    def __iter__(self) -> Iterator[T]:
        for (item,) in self._database.iter_rows("SELECT item FROM items ORDER BY key, rowid"):
            yield pickle.loads(item)
