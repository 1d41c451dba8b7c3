"""Keep the rows that a partial run does not list, or that a full run skips, in the current plan."""

import fnmatch
import itertools
import uuid
from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from evolink_flows.core.database import TemporaryDatabase
from evolink_flows.core.pipeline import PipelineSpec
from evolink_flows.core.plan import Plan, PlannedRow
from evolink_flows.ledger.plans import PlanChunks

_encode_row = msgspec.json.Encoder().encode
_decode_row = msgspec.json.Decoder(PlannedRow).decode


def matches_any_pattern(row_id: str, patterns: Sequence[str]) -> bool:
    return any(row_id == pattern or fnmatch.fnmatchcase(row_id, pattern) for pattern in patterns)


def merge_plans(current: Plan, plan: Plan, chunks: PlanChunks) -> Plan:
    """Return `plan`, or a new plan that also has the rows of `current` that have not left. Blocks."""
    if not (plan.is_partial or plan.has_skipped_rows):
        return plan
    specs: list[PipelineSpec] = [plan.spec]

    def carry_row(row: PlannedRow) -> PlannedRow:
        if (spec := current.get_spec(row)) not in specs:
            specs.append(spec)
        row.spec_index = specs.index(spec)
        return row

    if plan.is_partial:
        rows = (carry_row(row) if is_old else row for row, is_old in _replace_rows(current, plan, chunks))
    else:
        own_rows = (row for _, row in chunks.iter_rows(plan))
        rows = itertools.chain(own_rows, map(carry_row, _iter_skipped_rows(current, plan, chunks)))  # type: ignore[assignment]
    merged = replace(plan, id=uuid.uuid4().hex[:16], chunks=chunks.store_rows(rows), input_digest="")
    merged.other_specs = specs[1:]
    return merged if plan.is_partial or merged.row_count > plan.row_count else plan


def _replace_rows(current: Plan, plan: Plan, chunks: PlanChunks) -> Iterator[tuple[PlannedRow, bool]]:
    """Yield the rows in the order of `current`, and then the new ones, each with whether it is from `current`."""
    database = TemporaryDatabase("CREATE TABLE listed (id UNIQUE, row)")
    database.execute_many(
        "INSERT INTO listed VALUES (?, ?)", ((row.id, _encode_row(row)) for _, row in chunks.iter_rows(plan))
    )

    def pop_row(row_id: str) -> PlannedRow | None:
        found = database.execute("DELETE FROM listed WHERE id = ? RETURNING row", row_id)
        return _decode_row(found[0][0]) if found else None

    for _, old_row in chunks.iter_rows(current):
        if row := pop_row(old_row.id):
            yield row, False
            continue
        # `failed.csv` lists a candidate or a matrix combination as a row of its own.
        for index, generation in enumerate(old_row.generations if len(plan.spec.generations) == 1 else ()):
            if generation.row_key and generation.row.id != old_row.id and (row := pop_row(generation.row.id)):
                old_row.generations[index] = row.generations[0]
        yield old_row, True
    for (encoded,) in database.iter_rows("SELECT row FROM listed ORDER BY rowid"):
        yield _decode_row(encoded), False


def _iter_skipped_rows(current: Plan, plan: Plan, chunks: PlanChunks) -> Iterator[PlannedRow]:
    """A default id may have been another row's, which is then recognised by its key."""
    database = TemporaryDatabase(
        "CREATE TABLE skipped (id PRIMARY KEY); CREATE TABLE listed (row_key PRIMARY KEY)"
    )
    database.execute_many("INSERT OR IGNORE INTO skipped VALUES (?)", zip(chunks.iter_skipped_ids(plan)))
    for _, row in chunks.iter_rows(plan):
        database.execute("DELETE FROM skipped WHERE id = ?", row.id)
        database.execute("INSERT OR IGNORE INTO listed VALUES (?)", row.generations[0].row_key)
    statement = "SELECT 1 FROM skipped WHERE id = ? AND NOT EXISTS (SELECT 1 FROM listed WHERE row_key = ?)"
    for _, row in chunks.iter_rows(current):
        if database.execute(statement, row.id, row.generations[0].row_key):
            yield row
