"""Find the attempts that produced a file, and their ancestors."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from evolink_flows.core.clock import Clock
from evolink_flows.core.database import TemporaryDatabase
from evolink_flows.core.plan import Approval, Plan
from evolink_flows.core.result import Result
from evolink_flows.engine.queries.results import build_attempt_result, get_steps, iter_results
from evolink_flows.ledger.attempts import Attempt
from evolink_flows.ledger.reader import LedgerReader


@dataclass(frozen=True)
class Lineage:
    result: Result
    """Of this one attempt, as it was submitted."""
    approval: Approval
    is_superseded: bool
    parents: list[Lineage]


class LineageIndex:
    """Maps file hashes, task ids and output ids to attempts. Methods block."""

    def __init__(self, ledger: LedgerReader, plan: Plan | None, clock: Clock) -> None:
        self._ledger, self._steps = ledger, get_steps(plan)
        self._database = TemporaryDatabase(
            "CREATE TABLE products (value, attempt_id, PRIMARY KEY (value, attempt_id)) WITHOUT ROWID;"
            "CREATE TABLE generations (id, attempt_id, parent_id)"
        )
        products = ((value, each.id) for each in ledger.iter_attempts() for value in _iter_products(each))
        self._database.execute_many("INSERT OR IGNORE INTO products VALUES (?, ?)", products)
        if len(self._steps) > 1:
            # A parent that passes on only text or a duration is known from the current plan alone.
            generations = (
                (result.id, result.attempt_id, parent_id)
                for result in iter_results(ledger, plan, clock)
                for parent_id in result.parent_ids or [""]
            )
            self._database.execute_many("INSERT INTO generations VALUES (?, ?, ?)", generations)

    def trace_hash(self, sha256: str) -> list[Lineage]:
        """Return a lineage for each attempt that stored these bytes, oldest first."""
        return [self._build_lineage(attempt) for attempt in self._find_producers(sha256)]

    def _find_producers(self, value: str) -> list[Attempt]:
        rows = self._database.execute("SELECT attempt_id FROM products WHERE value = ?", value)
        return sorted(
            (self._ledger.get_attempt(row[0]) for row in rows), key=lambda attempt: attempt.sequence
        )

    def _build_lineage(self, attempt: Attempt) -> Lineage:
        step, history = self._steps.get(attempt.item.step), self._ledger.get_history(attempt.item.row_key)
        return Lineage(
            build_attempt_result(attempt, step),
            self._ledger.state.approvals[attempt.approval_id],
            attempt not in history.list_effective_attempts(step),
            [self._build_lineage(parent) for parent in self._find_parents(attempt)],
        )

    def _find_parents(self, child: Attempt) -> list[Attempt]:
        parents: list[Attempt] = []
        for reference in child.item.row.files:
            producers = self._find_producers(reference.sha256)
            # Of several attempts with equal bytes, the reference's path names the one that was used.
            named = [
                each for each in producers if any(reference.location.endswith(f.path) for f in each.files)
            ]
            parents += named or producers
        for value in _iter_ids(child.item.row.input):
            parents += self._find_producers(value)
        statement = """SELECT parent.attempt_id FROM generations child JOIN generations parent
            ON parent.id = child.parent_id WHERE child.attempt_id = ? AND parent.attempt_id IS NOT NULL"""
        parents += [self._ledger.get_attempt(row[0]) for row in self._database.execute(statement, child.id)]
        # A parent precedes its child, which also rules out cycles.
        return list({each.id: each for each in parents if each.sequence < child.sequence}.values())


def _iter_products(attempt: Attempt) -> Iterator[str]:
    yield from (file.sha256 for file in (*attempt.files, *attempt.edited_files))
    yield from attempt.task_ids
    inherited_ids = set(_iter_ids(attempt.item.row.input)) if attempt.outputs else ()
    yield from (value for value in _iter_ids(attempt.outputs) if value not in inherited_ids)


def _iter_ids(value: Any, key: str = "") -> Iterator[str]:
    """Yield the strings of a JSON value whose key is an id's, such as `task_id` or `voice_ids`."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _iter_ids(item, name)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iter_ids(item, key)
    elif isinstance(value, str) and value and key.rpartition("_")[2] in ("id", "ids"):
        yield value
