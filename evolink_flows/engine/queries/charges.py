"""Read the charges of one or more ledgers, count each task once, and group them in constant memory."""

import difflib
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Literal, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from evolink_flows.core.clock import format_timestamp
from evolink_flows.core.database import TemporaryDatabase
from evolink_flows.core.errors import InputError
from evolink_flows.core.money import Currency
from evolink_flows.core.plan import Approval
from evolink_flows.core.text import strip_url_credentials
from evolink_flows.ledger.attempts import Attempt
from evolink_flows.ledger.reader import LedgerReader

ChargeStatus = Literal["spent", "provisional", "unsettled", "unknown"]
CHARGE_STATUSES: tuple[ChargeStatus, ...] = get_args(ChargeStatus)
"""From the most to the least certain."""
_MAX_KEPT_COLUMNS = 10_000


class Charge(Struct, frozen=True, array_like=True):
    """One task that cost money, or may have. It keeps the values that its row had when it was submitted."""

    destination: str
    id: str
    step: str
    model: str
    meta: dict[str, str]
    submitted_at: float
    task_id: str | None
    status: str
    """The attempt's status, or `duplicate` for a second task that a replay started."""
    charge_status: ChargeStatus
    amount: int | None
    """None if the task has no charge, no reservation and no price."""
    currency: Currency
    row_count: int
    """1 for an attempt's first task, and 0 for its other tasks."""
    approval: Approval


GROUP_COLUMNS: frozendict[str, Callable[[Charge], str | None]] = frozendict(
    destination=lambda charge: charge.destination,
    id=lambda charge: charge.id,
    step=lambda charge: charge.step,
    model=lambda charge: charge.model,
    day=lambda charge: format_timestamp(charge.submitted_at)[:10],
    month=lambda charge: format_timestamp(charge.submitted_at)[:7],
    run=lambda charge: charge.approval.run,
    approval=lambda charge: charge.approval.plan_id,
    approver=lambda charge: charge.approval.approver,
)


@dataclass
class ChargeGroup:
    keys: tuple[str | None, ...] = ()
    row_count: int = 0
    unpriced_count: int = 0
    """The tasks that `amounts` omits, because their amount is unknown."""
    amounts: Counter[tuple[ChargeStatus, Currency]] = field(default_factory=Counter)
    """`spent` includes `provisional`."""

    def add_amount(
        self, status: ChargeStatus, currency: Currency, amount: int, row_count: int, unpriced_count: int
    ) -> None:
        self.row_count += row_count
        self.unpriced_count += unpriced_count
        self.amounts["spent", currency] += amount if status in ("spent", "provisional") else 0
        if status != "spent":
            self.amounts[status, currency] += amount


@dataclass(frozen=True)
class DateRange:
    """Both days are included, in UTC."""

    since: date | None = None
    until: date | None = None

    def __post_init__(self) -> None:
        if self.since and self.until and self.since > self.until:
            raise InputError(f"`since` is {self.since}, which is after `until`, {self.until}. Swap them.")

    def __contains__(self, timestamp: float) -> bool:
        if not (self.since or self.until):
            return True
        return str(self.since or date.min) <= format_timestamp(timestamp)[:10] <= str(self.until or date.max)


class ChargeTable:
    """Charges in a temporary database. Every method blocks."""

    def __init__(self, dates: DateRange | None = None) -> None:
        self._dates = dates or DateRange()
        self._kept_columns: set[str] = set()
        self._database = TemporaryDatabase(
            "CREATE TABLE charges (attempt_id, task_id, uncertainty, submitted_at, charge, "
            "UNIQUE (attempt_id, task_id))"
        )

    def add_ledger(self, destination: str, ledger: LedgerReader) -> None:
        """A task that an earlier ledger has too, as a copy does, counts in the one with the more certain charge."""
        self._database.execute_many(
            """INSERT INTO charges VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE
            SET uncertainty = excluded.uncertainty, charge = excluded.charge
            WHERE excluded.uncertainty < uncertainty""",
            self._iter_table_rows(destination, ledger),
        )

    def __iter__(self) -> Iterator[Charge]:
        """Yield the charges, oldest first."""
        # A copy that was made before the response arrived has the same attempt without its task id.
        statement = """SELECT charge FROM charges AS this WHERE charge IS NOT NULL AND (task_id != '' OR NOT EXISTS
            (SELECT 1 FROM charges WHERE attempt_id = this.attempt_id AND task_id != ''))
            ORDER BY submitted_at, rowid"""
        decoder = msgspec.msgpack.Decoder(Charge)
        return (decoder.decode(charge) for (charge,) in self._database.iter_rows(statement))

    def group_by(self, columns: Sequence[str]) -> ChargeGroups:
        return ChargeGroups(self, list(map(self._get_key_function, columns)))

    def _iter_table_rows(self, destination: str, ledger: LedgerReader) -> Iterator[tuple[object, ...]]:
        for attempt in ledger.iter_attempts():
            if attempt.created_at not in self._dates:
                continue
            charge = _build_charge(destination, attempt, ledger.state.approvals[attempt.approval_id])
            if len(self._kept_columns) < _MAX_KEPT_COLUMNS:
                self._kept_columns.update(attempt.item.row.meta)
            # A free attempt is recorded without a charge, because it overrides a copy's reservation.
            uncertainty = 0 if attempt.is_free else CHARGE_STATUSES.index(charge.charge_status)
            encoded = None if attempt.is_free else msgspec.msgpack.encode(charge)
            yield attempt.id, attempt.task_id or "", uncertainty, attempt.created_at, encoded
            for task in attempt.duplicate_tasks:
                duplicate = replace(
                    charge,
                    task_id=task.task_id,
                    status="duplicate",
                    charge_status="spent",
                    amount=task.cost,
                    row_count=0,
                )
                if task.cost:
                    yield attempt.id, task.task_id, 0, attempt.created_at, msgspec.msgpack.encode(duplicate)

    def _get_key_function(self, column: str) -> Callable[[Charge], str | None]:
        if column in GROUP_COLUMNS:
            return GROUP_COLUMNS[column]
        name = column.removeprefix("meta.")
        if name not in self._kept_columns and self._database.execute("SELECT 1 FROM charges LIMIT 1"):
            choices = [*GROUP_COLUMNS, *(f"meta.{each}" for each in sorted(self._kept_columns))]
            matches = difflib.get_close_matches(column, choices, n=1)
            hint = f"Did you mean {matches[0]}?" if matches else f"Choose from {', '.join(choices)}."
            raise InputError(f"No charge has a column {column!r}. {hint}")
        return lambda charge: charge.meta.get(name)


class ChargeGroups:
    """The sums of charges by key, in a temporary database. Iteration is in key order, with None last."""

    def __init__(self, charges: ChargeTable, key_functions: Sequence[Callable[[Charge], str | None]]) -> None:
        self.total = ChargeGroup()
        self._key_names = [f"key_{index}" for index in range(len(key_functions))]
        self._database = TemporaryDatabase(
            f"CREATE TABLE amounts ({', '.join(self._key_names)}, status, currency, amount, row_count, unpriced_count)"
        )

        def build_table_row(charge: Charge) -> tuple[object, ...]:
            values = (
                charge.charge_status,
                charge.currency,
                charge.amount or 0,
                charge.row_count,
                charge.amount is None,
            )
            self.total.add_amount(*values)
            return (*(get_key(charge) for get_key in key_functions), *values)

        placeholders = ", ".join("?" * (len(key_functions) + 5))
        self._database.execute_many(
            f"INSERT INTO amounts VALUES ({placeholders})", map(build_table_row, charges)
        )

    def __iter__(self) -> Iterator[ChargeGroup]:
        key_count, keys = len(self._key_names), ", ".join(self._key_names)
        rows = self._database.iter_rows(
            f"SELECT {keys}, status, currency, sum(amount), sum(row_count), sum(unpriced_count) FROM amounts "
            f"GROUP BY {keys}, status, currency ORDER BY {', '.join(f'{name} NULLS LAST' for name in self._key_names)}"
        )
        for group_keys, group_rows in itertools.groupby(rows, operator.itemgetter(slice(key_count))):
            group = ChargeGroup(group_keys)
            for row in group_rows:
                status, currency, *sums = row[key_count:]
                group.add_amount(status, Currency(currency), *sums)
            yield group


def _build_charge(destination: str, attempt: Attempt, approval: Approval) -> Charge:
    row = attempt.item.row
    meta = {
        name: strip_url_credentials(str(value)) for name, value in row.meta.items() if value not in (None, "")
    }
    return Charge(
        destination=destination,
        id=row.id,
        step=attempt.item.step,
        model=attempt.model,
        meta=meta,
        submitted_at=attempt.created_at,
        task_id=attempt.task_id,
        status=attempt.get_status(None),
        charge_status=_get_charge_status(attempt),
        amount=attempt.cost or attempt.charged,
        currency=attempt.currency,
        row_count=int(attempt.item.task_index == 0),
        approval=approval,
    )


def _get_charge_status(attempt: Attempt) -> ChargeStatus:
    if attempt.phase == "submitting":
        return "unknown"
    if attempt.charged is None:
        return "unsettled"
    return "provisional" if attempt.is_provisional else "spent"
