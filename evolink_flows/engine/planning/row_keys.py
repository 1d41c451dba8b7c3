"""Give each generation that has no parents its row key: its identity hash and an occurrence.

Rows with equal input are separate generations. `row_matching` decides which of them has which key.
"""

import functools
import itertools
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from evolink_flows.core.database import TemporaryDatabase
from evolink_flows.core.plan import Plan, PlannedGeneration
from evolink_flows.core.row import Row
from evolink_flows.core.text import strip_url_signatures
from evolink_flows.engine.planning.row_matching import Cells, Claimant, Owner, assign_keys
from evolink_flows.engine.planning.row_replacement import RowReplacements
from evolink_flows.ledger.reader import LedgerReader, get_row_hash
from evolink_flows.manifest.run_reports import ERROR_CODE

_encode = msgspec.json.Encoder(order="sorted").encode
_decode_cells = msgspec.json.Decoder(tuple[dict[str, msgspec.Raw], dict[str, msgspec.Raw]]).decode


class ListedGeneration(NamedTuple):
    row_hash: str
    former_hashes: str
    """Other identities whose results satisfy it, separated by spaces."""
    id: str
    row_id: str
    has_default_id: bool
    cells: bytes
    """From `encode_cells`."""


class KeyMatch(NamedTuple):
    row_key: str
    reused_from: str | None = None
    identical_to: str | None = None
    """The id of an earlier row of the table that has equal input."""
    is_spare: bool = False
    """Another row no longer needs the key."""


def encode_cells(row: Row) -> bytes:
    """Inputs count too, because files with equal content may have different names."""
    return _encode((row.meta, row.input))


class RowKeyTable:
    def __init__(
        self,
        ledger: LedgerReader,
        current: Plan | None,
        generations: Iterable[ListedGeneration],
        replacements: RowReplacements | None,
    ) -> None:
        """`replacements` is None in a full run. Blocks."""
        self._replacements = replacements
        self._ledger = ledger
        self._current = current
        self._database = database = TemporaryDatabase(
            f"CREATE TABLE listed ({', '.join(ListedGeneration._fields)});"
            "CREATE TABLE matches (position INTEGER PRIMARY KEY, row_key, reused_from, identical_to, is_spare);"
            "CREATE TABLE adopted (row_hash PRIMARY KEY)"
        )
        database.execute_many("INSERT INTO listed VALUES (?, ?, ?, ?, ?, ?)", generations)
        database.execute("CREATE INDEX listed_row_hash ON listed (row_hash)")
        for (row_hash,) in database.iter_rows("SELECT row_hash FROM listed GROUP BY 1 HAVING count(*) > 1"):
            rows = database.execute("SELECT rowid, * FROM listed WHERE row_hash = ? ORDER BY 1", row_hash)
            group = [ListedGeneration(*row[1:]) for row in rows]
            matches = self._match_group(group, self._list_known_keys(group[0]))
            values = [(row[0], *match) for row, match in zip(rows, matches, strict=True)]
            database.execute_many("INSERT INTO matches VALUES (?, ?, ?, ?, ?)", values)

    def iter_matches(self) -> Iterator[KeyMatch]:
        """Yield a match for each generation, in the order they were given."""
        statement = """SELECT row_key, reused_from, identical_to, is_spare, listed.* FROM listed
            LEFT JOIN matches ON position = listed.rowid ORDER BY listed.rowid"""
        for row in self._database.iter_rows(statement):
            if row[0] is not None:
                yield KeyMatch(*row[:4])
            elif len(keys := self._list_known_keys(generation := ListedGeneration(*row[4:]))) <= 1:
                yield KeyMatch(keys[0] if keys else next(self._iter_unused_keys(generation.row_hash, ())))
            else:
                yield from self._match_group([generation], keys)

    def lapse_choices(self, candidates: Sequence[tuple[PlannedGeneration, KeyMatch]]) -> None:
        """Keep a result that joins a row from displacing its choice, if it was selected or accepted before.

        It joins as another row's spare, or as a matrix value or a candidate that returns to the plan.
        """
        contenders = [(generation, match) for generation, match in candidates if self._was_chosen(generation)]
        if len(contenders) < 2:
            return
        joining = []
        for generation, match in contenders:
            statement = "SELECT selection_count, verdict_count FROM planned WHERE row_key = ?"
            if not match.is_spare and (found := self._planned_keys.execute(statement, generation.row_key)):
                generation.lapsed_counts = found[0]
            else:
                joining.append(generation)
        if len(joining) < len(contenders):
            for generation in joining:
                generation.lapsed_counts = (
                    self._ledger.state.selection_count,
                    self._ledger.state.verdict_count,
                )

    def has_row_hash(self, row_hash: str) -> bool:
        """Return True if the table lists this identity, or a generation matched so far may have its results."""
        statement = "SELECT 1 FROM adopted WHERE row_hash = ?"
        return self._is_listed(row_hash) or bool(self._database.execute(statement, row_hash))

    def add_row_ids(self, row_ids: Iterable[str]) -> None:
        """Count rows without generations as listed. Call this after `iter_matches`."""
        self._database.execute_many("INSERT INTO listed (row_id) VALUES (?)", zip(row_ids))

    def has_row_id(self, row_id: str) -> bool:
        self._database.execute("CREATE INDEX IF NOT EXISTS listed_row_id ON listed (row_id)")
        return bool(self._database.execute("SELECT 1 FROM listed WHERE row_id = ? LIMIT 1", row_id))

    def _is_listed(self, row_hash: str) -> bool:
        return bool(self._database.execute("SELECT 1 FROM listed WHERE row_hash = ? LIMIT 1", row_hash))

    def _was_chosen(self, generation: PlannedGeneration) -> bool:
        attempts = self._ledger.get_history(generation.row_key or "").list_current_attempts()
        return any(attempt.selection or attempt.verdict == "accept" for attempt in attempts)

    def _restore_row_id(self, generation: ListedGeneration) -> ListedGeneration:
        """`failed.csv` lists each generation as a row, and makes a default id look explicit."""
        if self._replacements is None or generation.has_default_id:
            return generation
        found = self._replacements.find_current_row(generation.row_id)
        return generation._replace(row_id=found[0], has_default_id=found[1]) if found else generation

    def _is_reserved(self, row_key: str) -> bool:
        return self._replacements is not None and self._replacements.is_key_reserved(row_key)

    def _iter_unused_keys(self, row_hash: str, known_keys: Container[str]) -> Iterator[str]:
        for number in itertools.count():
            if (key := f"{row_hash}-{number}") not in known_keys and not self._is_reserved(key):
                yield key

    def _list_known_keys(self, generation: ListedGeneration) -> list[str]:
        """A key of another identity is available only if the table does not list that identity itself."""
        keys = []
        for key in self._ledger.list_row_keys(generation.row_hash, *generation.former_hashes.split()):
            if self._is_reserved(key):
                continue
            if (row_hash := get_row_hash(key)) == generation.row_hash:
                keys.append(key)
            elif not self._is_listed(row_hash):
                keys.append(key)
                self._database.execute("INSERT OR IGNORE INTO adopted VALUES (?)", row_hash)
        return keys

    def _match_group(self, group: Sequence[ListedGeneration], known_keys: list[str]) -> list[KeyMatch]:
        group = list(map(self._restore_row_id, group))
        claimants: dict[str, Claimant] = {}
        for generation in group:
            if generation.row_id not in claimants:
                explicit_id = None if generation.has_default_id else generation.row_id
                claimants[generation.row_id] = Claimant(
                    explicit_id, _parse_cells(generation.cells) if known_keys else {}
                )
            claimants[generation.row_id].suffixes.append(generation.id.removeprefix(generation.row_id))
        paid_keys = {
            key
            for key in known_keys
            if not all(attempt.is_free for attempt in self._ledger.get_history(key).list_current_attempts())
        }
        owners = self._list_owners(known_keys)
        former_ids = {key: (owner.row_id, suffix) for owner in owners for key, suffix in owner.keys.items()}
        redo_keys = {key for key in known_keys if self._ledger.get_history(key).redo_count}
        assign_keys(list(claimants.values()), owners, paid_keys, redo_keys)

        first = group[0]
        unused = self._iter_unused_keys(first.row_hash, former_ids)
        matches = []
        for generation in group:
            claimant = claimants[generation.row_id]
            key = claimant.keys.get(generation.id.removeprefix(generation.row_id)) or next(unused)
            is_reused = key in paid_keys and claimant.explicit_id not in (None, former_ids[key][0])
            identical_to = first.id if generation.row_id != first.row_id else None
            reused_from = "".join(former_ids[key]) if is_reused else None
            matches.append(KeyMatch(key, reused_from, identical_to, key in claimant.spare_keys))
        return matches

    def _list_owners(self, keys: list[str]) -> list[Owner]:
        """Return the rows that had `keys`: those of the current plan in its order, and then older ones."""
        entries: list[Any] = []
        for key in keys:
            last = self._ledger.get_history(key).attempts[-1]
            item = last.item
            # After a partial run two rows may share a key. It belongs to the one that it was bought for.
            statement = (
                "SELECT rowid, row_id, id, cells FROM planned WHERE row_key = ? ORDER BY id != ?, 1 LIMIT 1"
            )
            planned = self._planned_keys.execute(statement, key, item.row.id)
            row_id = item.get_row_id()
            if ERROR_CODE.removeprefix("meta.") in item.row.meta:  # `failed.csv` lists a candidate as a row.
                row_id = re.sub(r"#\d+$", "", row_id)
            entry = planned[0] if planned else (last.sequence, row_id, item.row.id, encode_cells(item.row))
            entries.append((not planned, *entry, key))
        owners: dict[tuple[bool, str, bytes], Owner] = {}
        for is_older, _, row_id, generation_id, cells, key in sorted(entries):
            if (owner := owners.get((is_older, row_id, cells))) is None:
                owner = owners[is_older, row_id, cells] = Owner(row_id, _parse_cells(cells), not is_older)
            owner.keys[key] = generation_id.removeprefix(row_id)
        return list(owners.values())

    @functools.cached_property
    def _planned_keys(self) -> TemporaryDatabase:
        """Built on first use, because most tables have no equal rows."""
        database = TemporaryDatabase(
            "CREATE TABLE planned (row_key, row_id, id, cells, selection_count, verdict_count)"
        )
        rows = self._ledger.plans.iter_rows(self._current) if self._current else ()
        database.execute_many(
            "INSERT INTO planned VALUES (?, ?, ?, ?, ?, ?)",
            (
                (
                    generation.row_key,
                    row.id,
                    generation.row.id,
                    encode_cells(generation.row),
                    *generation.lapsed_counts,
                )
                for _, row in rows
                for generation in row.generations
                if generation.row_key
            ),
        )
        database.execute("CREATE INDEX planned_row_key ON planned (row_key)")
        return database


def _parse_cells(encoded: bytes) -> Cells:
    meta, inputs = _decode_cells(encoded)
    cells = meta | {f"input.{name}": value for name, value in inputs.items()}
    return {column: strip_url_signatures(bytes(value).decode()) for column, value in cells.items()}
