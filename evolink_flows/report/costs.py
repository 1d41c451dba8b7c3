"""Present charges as a document, as JSON and as records."""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

from evolink_flows.core.clock import format_timestamp
from evolink_flows.core.money import Currency
from evolink_flows.core.text import format_count
from evolink_flows.engine.queries.charges import CHARGE_STATUSES, GROUP_COLUMNS, Charge, ChargeTable
from evolink_flows.report.document import (
    Cells,
    Displayable,
    Document,
    Line,
    Table,
    UntrustedText,
    format_duration,
)
from evolink_flows.report.model_statistics import ModelStatistics

CHARGE_COLUMNS = (
    *("destination", "id", "model", "submitted_at", "task_id", "status", "standing", "amount", "unit"),
    *("run", "approval", "approver", "approved_at", "approved_limit", "approval_note", "step"),
)
_STATUS_DESCRIPTIONS = frozendict(
    provisional="Provisional: the part of what was spent that the provider may still adjust.",
    unsettled="Unsettled: reserved for tasks whose charge is not known yet.",
    unknown="Unknown: the quoted price of submissions that may or may not have been charged.",
)


class CostReport(Displayable):
    """What was spent, grouped by the columns in `by`. The `iter_` methods use constant memory."""

    def __init__(
        self, charges: ChargeTable, by: Sequence[str], models: list[ModelStatistics] | None = None
    ) -> None:
        self.by = list(by)
        self.models = models
        """With `compare_models=True`, the statistics of each step and model."""
        self._charges = charges
        self._groups = charges.group_by(by)
        self._amount_columns = [
            (status, currency)
            for currency in Currency
            for status in CHARGE_STATUSES
            if (status, currency) in self._groups.total.amounts
        ]

    @property
    def spent(self) -> dict[Currency, int]:
        """The total in each currency, in UC or credits."""
        amounts = self._groups.total.amounts
        return {
            currency: amounts[status, currency]
            for status, currency in self._amount_columns
            if status == "spent"
        }

    @property
    def csv_columns(self) -> list[str]:
        """The keys of a record, without the amounts in UC."""
        amounts = [f"{status}_{currency.display_unit}" for status, currency in self._amount_columns]
        return [*self.by, "rows", *amounts, *(["unpriced"] if self._groups.total.unpriced_count else [])]

    def iter_records(self) -> Iterator[dict[str, Any]]:
        """Yield a flat record for each group, with each amount in exact UC and in `Decimal` dollars, or in credits."""
        for group in self._groups:
            record: dict[str, Any] = dict(zip(self.by, group.keys, strict=True))
            record["rows"] = group.row_count
            for status, currency in self._amount_columns:
                amount = group.amounts[status, currency]
                record[f"{status}_{currency.display_unit}"] = currency.to_display_units(amount)
                record[f"{status}_{currency}"] = amount
            yield record | ({"unpriced": group.unpriced_count} if self._groups.total.unpriced_count else {})

    def to_records(self) -> list[dict[str, Any]]:
        """Return `iter_records` as a list, which pandas, polars and pyarrow accept."""
        return list(self.iter_records())

    def iter_json_groups(self) -> Iterator[dict[str, Any]]:
        for group in self._groups:
            line: dict[str, Any] = (
                {"key": group.keys[0]}
                if len(self.by) == 1
                else {"keys": dict(zip(self.by, group.keys, strict=True))}
            )
            line["rows"] = group.row_count
            line |= {f"{status}_{currency}": amount for (status, currency), amount in group.amounts.items()}
            yield line | ({"unpriced": group.unpriced_count} if group.unpriced_count else {})

    def iter_charges(self, *, in_dollars: bool = False) -> Iterator[dict[str, Any]]:
        """Yield each charge with its task and approval, oldest first. Amounts are in UC unless `in_dollars`."""
        return (_build_charge_record(charge, in_dollars) for charge in self._charges)

    def list_model_records(self) -> list[dict[str, Any]]:
        return list(map(_build_model_record, self.models or ()))

    def as_json(self) -> dict[str, Any]:
        """Return the document that `costs --json` prints."""
        models = {} if self.models is None else {"models": self.list_model_records()}
        return models | {"groups": list(self.iter_json_groups())}

    def render_document(self) -> Document:
        total, columns = self._groups.total, self._amount_columns
        comparison = _render_models(self.models) if self.models else []
        if not columns:
            return Document("Nothing was spent.", comparison)
        rows: list[Cells] = [
            [
                *("(none)" if key is None else UntrustedText(key, 80) for key in group.keys),
                f"{group.row_count:,}",
                *(currency.format_amount(group.amounts[status, currency]) for status, currency in columns),
            ]
            for group in self._groups
        ]
        statuses = [status for status, _ in columns]
        header: Cells = [
            name.capitalize() if name in GROUP_COLUMNS else UntrustedText(name, 60) for name in self.by
        ]
        header += ["Results", *map(str.capitalize, statuses)]
        spent = " and ".join(currency.format_amount(amount) for currency, amount in self.spent.items())
        document = Document(
            f"Spent {spent} on {format_count(total.row_count, 'result')}, superseded ones included.",
            [Table(header, rows, numeric_columns=range(len(self.by), len(header)))],
        )
        document.blocks += [[text] for status, text in _STATUS_DESCRIPTIONS.items() if status in statuses]
        if "unsettled" in statuses:
            committed = " and ".join(
                currency.format_amount(amount + total.amounts["unsettled", currency])
                for currency, amount in self.spent.items()
            )
            document.add_paragraph(f"Spent and unsettled together, as `status` counts them: {committed}.")
        if total.unpriced_count:
            document.add_paragraph(
                f"These amounts omit {format_count(total.unpriced_count, 'task')} of unknown price."
            )
        document.blocks += comparison
        return document


def _build_charge_record(charge: Charge, in_dollars: bool) -> dict[str, Any]:
    approval, currency = charge.approval, charge.currency

    def convert_amount(amount: int | None) -> Decimal | int | None:
        return currency.to_display_units(amount) if in_dollars and amount is not None else amount

    return {
        "destination": charge.destination,
        "id": charge.id,
        "model": charge.model,
        "submitted_at": format_timestamp(charge.submitted_at),
        "task_id": charge.task_id,
        "status": charge.status,
        "standing": charge.charge_status,
        "amount": convert_amount(charge.amount),
        "unit": currency.display_unit if in_dollars else currency.value,
        "run": approval.run,
        "approval": approval.plan_id,
        "approver": approval.approver,
        "approved_at": format_timestamp(approval.created_at),
        "approved_limit": convert_amount(approval.limit),
        "approval_note": approval.note,
        "step": charge.step,
    }


def _build_model_record(statistics: ModelStatistics) -> dict[str, Any]:
    return {
        "step": statistics.step,
        "model": statistics.model,
        "attempts": statistics.attempt_count,
        "kept": statistics.kept_count,
        f"cost_{statistics.currency}": statistics.cost,
        f"cost_per_kept_{statistics.currency}": statistics.cost_per_kept_result,
        "unpriced": statistics.unknown_cost_count,
        "failure_rate": statistics.failure_rate,
        "rejection_rate": statistics.rejection_rate,
        "median_generation_seconds": statistics.median_generation_seconds,
    }


def _render_models(models: Sequence[ModelStatistics]) -> list[Line | Table]:
    def format_cost(statistics: ModelStatistics) -> str:
        if (cost := statistics.cost_per_kept_result) is None:
            return "unknown" if statistics.kept_count else "none kept"
        return statistics.currency.format_amount(cost) + (" or more" if statistics.unknown_cost_count else "")

    rows: list[Cells] = [
        [
            UntrustedText(each.step, 60),
            UntrustedText(each.model, 60),
            f"{each.kept_count:,} of {each.attempt_count:,}",
            format_cost(each),
            f"{each.failure_rate:.0%}",
            "" if each.rejection_rate is None else f"{each.rejection_rate:.0%}",
            "" if each.median_generation_seconds is None else format_duration(each.median_generation_seconds),
        ]
        for each in models
    ]
    header = ["Step", "Model", "Kept", "Per kept", "Failed", "Rejected", "Time"]
    first_index = 0 if len({each.step for each in models}) > 1 else 1
    return [
        [
            "Cost per kept result and median generation time, over the finished attempts of the latest manifest:"
        ],
        Table(
            header[first_index:],
            [row[first_index:] for row in rows],
            numeric_columns=range(2 - first_index, len(header)),
        ),
    ]
