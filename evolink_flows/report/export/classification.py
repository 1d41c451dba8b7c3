"""Decide what an exported file has become, by finding its row in the current plan."""

import enum
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from evolink_flows.core.database import TemporaryDatabase
from evolink_flows.core.pipeline import StepSpec
from evolink_flows.core.plan import Plan, PlannedRow
from evolink_flows.core.result import Result
from evolink_flows.core.spool import Spool
from evolink_flows.ledger.attempts import Attempt
from evolink_flows.ledger.reader import LedgerReader
from evolink_flows.media import get_extension
from evolink_flows.report.export.names import NameTemplate
from evolink_flows.report.export.state import ExportedFile, ExportState

_encode = msgspec.json.Encoder(order="sorted").encode


class FileStatus(enum.StrEnum):
    """Of an exported file that is not the current result under its current name."""

    WAITING = enum.auto()
    """Its replacement is pending, held, not chosen, blocked, failed or rejected."""
    SUPERSEDED = enum.auto()
    """It has another name now, or its replacement is ready."""
    REJECTED = enum.auto()
    DEPARTED = enum.auto()
    """Its row has left the current plan, or its step, candidate or matrix value has."""


class Slot(NamedTuple):
    """What a name stands for: one generation, or whichever result a step selects for a row."""

    key: str
    row_id: str
    step: str
    is_ready: bool


class Classification(NamedTuple):
    status: FileStatus
    slot: Slot | None = None
    is_inferred: bool = False
    """The row has an edited input and no id, or another one, so it may be a new row."""


class FileClassifier:
    """Call `add_row` for every row of the plan before any other method. Methods block."""

    def __init__(
        self, plan: Plan | None, template: NameTemplate, state: ExportState, ledger: LedgerReader
    ) -> None:
        self._ledger = ledger
        self.steps: dict[str, StepSpec] = {}
        for spec in reversed(plan.specs if plan else ()):
            self.steps |= spec.steps
        self._has_plan, self._template, self._state = plan is not None, template, state
        self._generations = Spool(tuple[str, str, str, bool, str, str | None, bool, bytes])
        self._tables = TemporaryDatabase(
            "CREATE TABLE generations (key, row_id, step, is_ready, id, attempt_id, has_default_id, meta);"
            "CREATE TABLE future_names (key, name, extension, file_index, is_positional);"
            "CREATE TABLE exported (attempt_id, row_id)"
        )

    def add_row(self, row: PlannedRow, results: Sequence[Result], ready_ids: set[str]) -> None:
        if self._state.is_new:
            return
        keys = [self._template.get_slot_key(result) for result in results]
        ready_keys = {key for key, result in zip(keys, results, strict=True) if result.id in ready_ids}
        meta = _encode(results[0].meta) if results else b""
        for key, result in zip(keys, results, strict=True):
            is_ready = key in ready_keys
            self._generations.extend(
                (key, row.id, result.step, is_ready, result.id, attempt_id, row.has_default_id, meta)
                for attempt_id in (result.attempt_id, *(each.attempt_id for each in result.earlier_attempts))
            )
            if not is_ready:
                is_positional = row.has_default_id and self._template.has_id
                for extension, index in self._file_shapes:
                    if name := self._template.find_future_name(result, index, extension):
                        values = (key, name, extension, index, is_positional)
                        self._tables.execute("INSERT INTO future_names VALUES (?, ?, ?, ?, ?)", *values)

    def get_step(self, file: ExportedFile) -> str:
        """Return the name that the step of `file` has now."""
        slot = self._find_slot("attempt_id = ?", file.attempt_id, preferred_id=file.id)
        return slot.step if slot else file.step

    def classify_file(
        self, file: ExportedFile, attempt: Attempt, successor_key: str | None
    ) -> Classification:
        """`successor_key` is the key of the ready slot that needs the name of `file`, if any does."""
        step = self.steps.get(self.get_step(file))
        if attempt.verdict == "reject" or (step and attempt.get_rejection(step)):
            return Classification(FileStatus.REJECTED)
        if not self._has_plan:
            return Classification(FileStatus.WAITING)
        row_id = file.row_id or attempt.item.get_row_id()
        suffix = file.id.removeprefix(row_id)
        own = self._find_slot("attempt_id = ?", file.attempt_id, preferred_id=file.id)
        row = (
            self._find_slot("row_id = ? AND NOT has_default_id", row_id)
            or own
            or self._find_slot("attempt_id = ?", file.row_attempt_id)
        )
        slot = own if own and row and own.row_id == row.row_id else None
        slot = slot or (row and self._find_row_slot(row.row_id, file.step, suffix)) or own
        if slot and not slot.is_ready:
            return Classification(FileStatus.WAITING, slot)
        claim = "key IN (SELECT key FROM future_names WHERE name = ? AND NOT is_positional)"
        if claimant := self._find_slot(claim, file.name):
            return Classification(FileStatus.WAITING, claimant)
        if slot:
            return Classification(FileStatus.SUPERSEDED, slot)

        # Without ids, an edited row cannot be told from a new one, so the file waits for any that may be it.
        def find_waiting(edited_ids: Iterator[str]) -> Classification | None:
            for edited_id in () if row else edited_ids:
                if (slot := self._find_row_slot(edited_id, file.step, suffix)) and not slot.is_ready:
                    return Classification(FileStatus.WAITING, slot, is_inferred=True)
            return None

        if waiting := find_waiting(self._iter_row_ids_by_distinctive_cell(attempt)):
            return waiting
        successor = self._find_slot("key = ?", successor_key) if successor_key else None
        if successor and not self._has_other_files(successor.row_id, row_id):
            return Classification(FileStatus.SUPERSEDED, successor)
        waiting = find_waiting(self._iter_unexported_row_ids(row_id, attempt))
        return waiting or Classification(FileStatus.DEPARTED)

    def find_future_name(self, file: ExportedFile, slot: Slot) -> str | None:
        """Return the name that `file` would have as the result of `slot`."""
        rows = self._database.execute(
            "SELECT name FROM future_names WHERE key = ? AND extension = ? AND file_index = ? LIMIT 1",
            *(slot.key, get_extension(file.source_path), file.file_index),
        )
        return rows[0][0] if rows else None

    def _find_slot(self, condition: str, *parameters: object, preferred_id: str = "") -> Slot | None:
        order = "ORDER BY id != ?" if preferred_id else ""
        statement = f"SELECT key, row_id, step, is_ready FROM generations WHERE {condition} {order} LIMIT 1"
        rows = self._database.execute(statement, *parameters, *filter(None, [preferred_id]))
        return Slot(*rows[0]) if rows else None

    def _find_row_slot(self, row_id: str, step: str, id_suffix: str) -> Slot | None:
        """If the generation is gone, as after a changed matrix value, any that is not ready may replace it."""
        is_step_missing = self._find_slot("row_id = ? AND step = ?", row_id, step) is None
        return (
            self._find_slot("row_id = ? AND id = ?", row_id, row_id + id_suffix)
            or self._find_slot("row_id = ? AND step = ? AND key != id", row_id, step)
            or self._find_slot(
                "row_id = ? AND NOT is_ready AND (step = ? OR ?)", row_id, step, is_step_missing
            )
        )

    def _has_other_files(self, row_id: str, former_row_id: str) -> bool:
        """Return True if a result of the row was exported under another row id than `former_row_id`."""
        statement = """SELECT 1 FROM generations JOIN exported USING (attempt_id)
            WHERE generations.row_id = ? AND exported.row_id != ? LIMIT 1"""
        return bool(self._database.execute(statement, row_id, former_row_id))

    def _iter_unexported_row_ids(self, row_id: str, attempt: Attempt) -> Iterator[str]:
        if not self._has_other_files(row_id, row_id):
            yield row_id
        statement = "SELECT row_id FROM unexported WHERE meta = ? AND has_default_id LIMIT 1"
        yield from (row[0] for row in self._database.execute(statement, _encode(attempt.item.row.meta)))

    def _iter_row_ids_by_distinctive_cell(self, attempt: Attempt) -> Iterator[str]:
        for cell in attempt.item.row.meta.items():
            statement = "SELECT new_id FROM distinctive WHERE cell = ?"
            yield from (row[0] for row in self._distinctive_cells.execute(statement, _encode(cell)))

    @functools.cached_property
    def _distinctive_cells(self) -> TemporaryDatabase:
        """The cells, such as a SKU, that exactly one exported row and one row of the plan have."""
        database = TemporaryDatabase("CREATE TABLE new (cell, row_id); CREATE TABLE old (cell, row_id)")
        statement = "SELECT DISTINCT row_id, meta FROM generations"
        database.execute_many(
            "INSERT INTO new VALUES (?, ?)",
            (
                (_encode(cell), row_id)
                for row_id, meta in self._database.iter_rows(statement)
                for cell in msgspec.json.decode(meta).items()
            ),
        )
        has_waiting_rows = self._find_slot("NOT is_ready")
        for file in self._state.iter_files() if has_waiting_rows else ():
            if attempt := self._ledger.find_attempt(file.attempt_id):
                cells = [(_encode(cell), file.row_id) for cell in attempt.item.row.meta.items()]
                database.execute_many("INSERT INTO old VALUES (?, ?)", cells)
        database.execute(
            """CREATE TABLE distinctive AS SELECT cell, min(row_id) AS new_id FROM new
            WHERE cell IN (SELECT cell FROM old GROUP BY cell HAVING count(DISTINCT row_id) = 1)
            GROUP BY cell HAVING count(DISTINCT row_id) = 1"""
        )
        database.execute("CREATE INDEX distinctive_cell ON distinctive (cell)")
        return database

    @functools.cached_property
    def _file_shapes(self) -> Iterable[tuple[str, int]]:
        return {(get_extension(file.source_path), file.file_index) for file in self._state.iter_files()}

    @functools.cached_property
    def _database(self) -> TemporaryDatabase:
        """Indexed on first use, because most exports have no file to classify."""
        database = self._tables
        database.execute_many("INSERT INTO generations VALUES (?, ?, ?, ?, ?, ?, ?, ?)", self._generations)
        exported = ((file.attempt_id, file.row_id) for file in self._state.iter_files())
        database.execute_many("INSERT INTO exported VALUES (?, ?)", exported)
        database.execute(
            """CREATE TABLE unexported AS SELECT DISTINCT row_id, meta, has_default_id FROM generations
            WHERE NOT is_ready
            AND row_id NOT IN (SELECT row_id FROM generations WHERE attempt_id IN (SELECT attempt_id FROM exported))"""
        )
        for table, columns in {
            "generations": ("key", "row_id", "attempt_id"),
            "future_names": ("key", "name"),
            "exported": ("attempt_id",),
            "unexported": ("meta",),
        }.items():
            for column in columns:
                database.execute(f"CREATE INDEX {table}_{column} ON {table} ({column})")
        return database
