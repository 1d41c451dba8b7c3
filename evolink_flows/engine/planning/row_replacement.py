"""Decide which rows of the current plan a partial run replaces. The others keep their ids and their row keys."""

from collections.abc import Iterable, Iterator, Sequence

import msgspec

from evolink_flows.core.database import TemporaryDatabase
from evolink_flows.core.plan import PlannedRow
from evolink_flows.core.row import Row, compute_row_hash
from evolink_flows.core.text import strip_url_signatures
from evolink_flows.engine.planning.current_plan import matches_any_pattern
from evolink_flows.engine.planning.row_matching import Cells
from evolink_flows.pipeline import ExpandedRow

_encode = msgspec.json.Encoder().encode
_decode_cells = msgspec.json.Decoder(dict[str, str]).decode
_SCHEMA = """
    CREATE TABLE current (id UNIQUE, has_default_id, row_hash, cells, shared_cells, key_cell, listed_id);
    CREATE TABLE listed (id UNIQUE, has_default_id, row_hash, cells, shared_cells, key_cell);
    CREATE TABLE omitted (id PRIMARY KEY);
    CREATE TABLE allocated (id PRIMARY KEY);
    CREATE TABLE generations (row_key, id, row_id);
    CREATE INDEX current_listed_id ON current (listed_id);
    CREATE INDEX generations_row_key ON generations (row_key);
    CREATE INDEX generations_id ON generations (id);
    CREATE INDEX listed_content ON listed (row_hash, cells)
"""


class RowReplacements:
    """A position in a partial table is not one in the full table, so a row without an id is found by its cells.

    A row that is wrongly replaced loses its exported files. In doubt, a listed row therefore counts as new.
    """

    def __init__(
        self, vendor: str, current: Iterable[PlannedRow], listed: Iterable[ExpandedRow], only: Sequence[str]
    ) -> None:
        """`listed` has all rows of the table, also those that `only` omits. Blocks."""
        self._vendor = vendor
        self._database = database = TemporaryDatabase(_SCHEMA)
        self._columns: dict[str, dict[str, None]] = {"current": {}, "listed": {}}
        self._last_number = 0
        for row in current:
            self._add_row("current", row.id, row.has_default_id, row.generations[0].row)
            values = [(generation.row_key, generation.row.id, row.id) for generation in row.generations]
            database.execute_many("INSERT INTO generations VALUES (?, ?, ?)", values)
            self._last_number = max(self._last_number, int(row.id) if row.id.isdecimal() else 0)
        for row_id, generations, row_keys in listed:
            # The rows of a saved plan have their final ids.
            has_default_id = generations[0].has_default_id and not row_keys
            if is_omitted := bool(only) and not matches_any_pattern(row_id, only):
                database.execute("INSERT OR IGNORE INTO omitted VALUES (?)", row_id)
            # An omitted row without an id is matched too, so that no equal row of the run replaces it.
            if has_default_id or not is_omitted:
                self._add_row("listed", row_id, has_default_id, generations[0])
        database.execute(
            "UPDATE current SET listed_id = id WHERE id IN (SELECT id FROM listed WHERE NOT has_default_id)"
        )

    def match_default_ids(self, *, has_same_row_count: bool) -> None:
        """Find the current row that each listed row without an id stands for. Blocks."""
        database = self._database
        if not database.execute("SELECT 1 FROM listed WHERE has_default_id LIMIT 1"):
            return
        self._index_cells([name for name in self._columns["listed"] if name in self._columns["current"]])
        is_unique = "(SELECT count(*) FROM (SELECT 1 FROM current WHERE shared_cells = ?2 LIMIT 2)) = 1"
        for condition in (
            "shared_cells = ?2 AND row_hash = ?1",
            f"shared_cells = ?2 AND shared_cells != '[]' AND {is_unique}",
            "key_cell = ?3",
        ):
            for id_condition in ("id = ?4", "TRUE"):
                statement = f"""UPDATE current SET listed_id = ?4 WHERE rowid = (
                    SELECT rowid FROM current WHERE {id_condition} AND listed_id IS NULL AND {condition} LIMIT 1)"""
                for row_id, *values, _ in self._iter_unmatched_rows():
                    database.execute(statement, *values, row_id)
        for row_id, *_, cells in self._iter_unmatched_rows() if has_same_row_count else ():
            statement = "SELECT cells FROM current WHERE id = ? AND has_default_id AND listed_id IS NULL"
            for (old_cells,) in database.execute(statement, row_id):
                if _count_changed_cells(_decode_cells(old_cells), _decode_cells(cells)) <= 1:
                    database.execute("UPDATE current SET listed_id = id WHERE id = ?", row_id)
        database.execute("UPDATE current SET listed_id = NULL WHERE listed_id IN omitted")

    def resolve_id(self, row: PlannedRow) -> None:
        """Give `row` the id of the current row that it stands for, or else an unused number, preferably its own."""
        found = self._database.execute("SELECT id, has_default_id FROM current WHERE listed_id = ?", row.id)
        row_id, has_default_id = found[0] if found else (self._allocate_id(row.id), True)
        row.rename(row_id)
        row.has_default_id = bool(has_default_id)

    def find_current_row(self, generation_id: str) -> tuple[str, bool] | None:
        """Return the id of the row that `failed.csv` lists as `generation_id`, and whether that is a default id."""
        statement = """SELECT row_id, has_default_id FROM generations JOIN current ON current.id = row_id
            WHERE generations.id = ? LIMIT 1"""
        found = self._database.execute(statement, generation_id)
        return (found[0][0], bool(found[0][1])) if found else None

    def is_key_reserved(self, row_key: str) -> bool:
        """Return True if a row outside the run has `row_key`, and no listed row is that row under a new id."""
        # `failed.csv` lists a candidate or a matrix combination as a row of its own.
        statement = """SELECT 1 FROM generations JOIN current ON current.id = row_id
            WHERE row_key = ? AND listed_id IS NULL
            AND NOT EXISTS (SELECT 1 FROM listed WHERE id = generations.id AND NOT has_default_id)
            AND NOT EXISTS (
                SELECT 1 FROM listed WHERE (row_hash, cells) = (current.row_hash, current.cells)
                AND NOT has_default_id AND current.id NOT IN omitted
                AND NOT EXISTS (SELECT 1 FROM current AS other WHERE other.id = listed.id)
                AND listed.id NOT IN (SELECT id FROM generations)
            ) LIMIT 1"""
        return bool(self._database.execute(statement, row_key))

    def _allocate_id(self, default_id: str) -> str:
        statement = "SELECT 1 WHERE ?1 IN (SELECT id FROM current) OR ?1 IN allocated"
        row_id = str(self._last_number + 1) if self._database.execute(statement, default_id) else default_id
        self._last_number = max(self._last_number, int(row_id) if row_id.isdecimal() else 0)
        self._database.execute("INSERT INTO allocated VALUES (?)", row_id)
        return row_id

    def _add_row(self, table: str, row_id: str, has_default_id: bool, first: Row) -> None:
        cells = {name: strip_url_signatures(_encode(value).decode()) for name, value in first.meta.items()}
        self._columns[table] |= dict.fromkeys(cells)
        self._database.execute(
            f"INSERT INTO {table} (id, has_default_id, row_hash, cells) VALUES (?, ?, ?, ?)",
            *(row_id, has_default_id, compute_row_hash(self._vendor, first), _encode(cells)),
        )

    def _index_cells(self, shared_columns: list[str]) -> None:
        database = self._database
        key_column = next(filter(self._is_key_column, shared_columns), None)
        for table in self._columns:
            for rowid, encoded in database.iter_rows(f"SELECT rowid, cells FROM {table}"):
                cells = _decode_cells(encoded)
                shared_cells = _encode([cells.get(name) for name in shared_columns]).decode()
                statement = f"UPDATE {table} SET shared_cells = ?, key_cell = ? WHERE rowid = ?"
                database.execute(statement, shared_cells, key_column and cells.get(key_column), rowid)
        database.execute("CREATE INDEX current_shared_cells ON current (shared_cells, row_hash, listed_id)")
        database.execute("CREATE INDEX current_key_cell ON current (key_cell, listed_id)")

    def _is_key_column(self, column: str) -> bool:
        """Return True if `column` tells all current rows apart, as a SKU does."""
        seen = TemporaryDatabase("CREATE TABLE cells (cell PRIMARY KEY NOT NULL)")
        return all(
            seen.execute(
                "INSERT OR IGNORE INTO cells VALUES (?) RETURNING 1", _decode_cells(cells).get(column)
            )
            for (cells,) in self._database.iter_rows("SELECT cells FROM current")
        )

    def _iter_unmatched_rows(self) -> Iterator[tuple[str, str, str, str | None, bytes]]:
        return self._database.iter_rows(
            """SELECT id, row_hash, shared_cells, key_cell, cells FROM listed WHERE has_default_id
            AND NOT EXISTS (SELECT 1 FROM current WHERE listed_id = listed.id)"""
        )


def _count_changed_cells(old: Cells, new: Cells) -> int:
    return sum(old.get(column) != new.get(column) for column in old.keys() | new.keys())
