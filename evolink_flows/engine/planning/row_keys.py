"""Give each generation that has no parents its row key: its identity hash and an occurrence.

Rows with equal input are separate generations. Each takes the key that was last submitted under its id, else
any key of that identity that is left over, else a new one.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from evolink_flows.core.database import TemporaryDatabase
from evolink_flows.ledger.history import RowHistory
from evolink_flows.ledger.reader import LedgerReader


class ListedGeneration(NamedTuple):
    row_hash: str
    id: str
    row_id: str


class KeyMatch(NamedTuple):
    row_key: str
    reused_from: str | None = None
    identical_to: str | None = None
    """The id of an earlier row of the table that has equal input."""


class RowKeyTable:
    def __init__(self, ledger: LedgerReader, generations: Iterable[ListedGeneration]) -> None:
        """Blocks."""
        self._ledger = ledger
        self._database = database = TemporaryDatabase(
            "CREATE TABLE listed (row_hash, id, row_id);"
            "CREATE TABLE matches (position INTEGER PRIMARY KEY, row_key, reused_from, identical_to)"
        )
        database.execute_many("INSERT INTO listed VALUES (?, ?, ?)", generations)
        database.execute("CREATE INDEX listed_row_hash ON listed (row_hash)")
        for (row_hash,) in database.iter_rows("SELECT row_hash FROM listed GROUP BY 1 HAVING count(*) > 1"):
            rows = database.execute("SELECT rowid, * FROM listed WHERE row_hash = ? ORDER BY 1", row_hash)
            matches = self._match_group([ListedGeneration(*row[1:]) for row in rows])
            values = [(row[0], *match) for row, match in zip(rows, matches, strict=True)]
            database.execute_many("INSERT INTO matches VALUES (?, ?, ?, ?)", values)

    def iter_matches(self) -> Iterator[KeyMatch]:
        """Yield a match for each generation, in the order they were given."""
        statement = "SELECT * FROM listed LEFT JOIN matches ON position = listed.rowid ORDER BY listed.rowid"
        for row_hash, generation_id, row_id, position, *match in self._database.iter_rows(statement):
            if position is not None:
                yield KeyMatch(*match)
            elif len(keys := self._ledger.list_row_keys(row_hash)) <= 1:
                yield KeyMatch(keys[0] if keys else f"{row_hash}-0")
            else:
                yield from self._match_group([ListedGeneration(row_hash, generation_id, row_id)])

    def has_row_hash(self, row_hash: str) -> bool:
        return bool(self._database.execute("SELECT 1 FROM listed WHERE row_hash = ? LIMIT 1", row_hash))

    def has_row_id(self, row_id: str) -> bool:
        self._database.execute("CREATE INDEX IF NOT EXISTS listed_row_id ON listed (row_id)")
        return bool(self._database.execute("SELECT 1 FROM listed WHERE row_id = ? LIMIT 1", row_id))

    def _match_group(self, group: Sequence[ListedGeneration]) -> list[KeyMatch]:
        first = group[0]
        known = {
            key: _summarize(self._ledger.get_history(key))
            for key in self._ledger.list_row_keys(first.row_hash)
        }
        key_by_id = {known[key].last_id: key for key in sorted(known, key=lambda key: known[key].preference)}
        assigned_keys = {key_by_id[generation.id] for generation in group if generation.id in key_by_id}
        left_over = iter(
            sorted(known.keys() - assigned_keys, key=lambda key: (not known[key].is_bought, len(key), key))
        )
        unused = (key for number in itertools.count() if (key := f"{first.row_hash}-{number}") not in known)

        matches = []
        for generation in group:
            key = key_by_id.get(generation.id) or next(left_over, None) or next(unused)
            is_reused = (
                key in known and known[key].is_bought and not _is_id_of_row(known[key].last_id, generation)
            )
            identical_to = first.id if generation.row_id != first.row_id else None
            matches.append(KeyMatch(key, known[key].last_id if is_reused else None, identical_to))
        return matches


class _KeySummary(NamedTuple):
    last_id: str
    is_bought: bool
    preference: tuple[bool, int]
    """Among keys with the same `last_id`, the highest is taken. A pending `redo` counts as a purchase."""


def _summarize(history: RowHistory) -> _KeySummary:
    last = history.attempts[-1]
    is_bought = not all(attempt.is_free for attempt in history.list_current_attempts())
    return _KeySummary(last.item.row.id, is_bought, (is_bought or history.redo_count > 0, last.sequence))


def _is_id_of_row(other_id: str, generation: ListedGeneration) -> bool:
    """A generation's id is its row's id, with a suffix if the row has several generations."""
    if generation.id == generation.row_id or other_id == generation.id:
        return other_id == generation.id
    return other_id.startswith(generation.row_id) and not other_id[len(generation.row_id) :][:1].isalnum()
