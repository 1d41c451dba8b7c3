"""Totals and filter choices, which the page shows before its shards have loaded."""

import shlex
from collections import Counter
from typing import Any

from evolink_flows.core.money import UC_PER_USD, Currency
from evolink_flows.core.result import Result
from evolink_flows.core.text import format_count
from evolink_flows.report.gallery.records import is_charge_pending
from evolink_flows.report.model_statistics import ModelStatisticsAccumulator

VERDICTS_FILE = "verdicts.csv"
_MAX_LISTED_COLUMNS = 200


class OverviewAccumulator:
    def __init__(self) -> None:
        self._result_count = 0
        self._row_count = 0
        self._last_row_id: str | None = None
        self._pending_charge_count = 0
        self._spent: Counter[Currency] = Counter()
        self._statistics = ModelStatisticsAccumulator()
        self.select_by_step: dict[str, str] = {}
        self._has_candidates = False
        # Dictionaries serve as ordered sets.
        self._models: dict[str, None] = {}
        self._check_names: dict[str, None] = {}
        self._matrix_names: dict[str, Any] = {}
        self._column_names: dict[str, Any] = {}

    def add_result(self, result: Result) -> None:
        row_id = result.row_id or result.id
        self._result_count += 1
        self._row_count += row_id != self._last_row_id
        self._last_row_id = row_id
        self._pending_charge_count += is_charge_pending(result)
        self._spent[result.currency] += result.total_spent
        self._statistics.add_result(result)
        self.select_by_step.setdefault(result.step, result.select)
        self._has_candidates |= result.candidate > 1
        self._models[result.model] = None
        for check in result.checks:
            self._check_names[check.name] = None
        self._matrix_names.update(result.matrix)
        if len(self._column_names) < _MAX_LISTED_COLUMNS:
            self._column_names.update(result.meta)

    def build_overview(self, destination: str) -> dict[str, Any]:
        spent = " + ".join(currency.format_amount(amount) for currency, amount in self._spent.items())
        pending_count = self._pending_charge_count
        argument = shlex.quote(destination)
        return {
            "destination": destination,
            "resultCount": self._result_count,
            "rowCount": self._row_count,
            "spent": spent or "nothing",
            "spentNote": f"not final for {format_count(pending_count, 'result')}" if pending_count else "",
            "steps": list(self.select_by_step.items()),
            "hasCandidates": self._has_candidates,
            "models": sorted(self._models),
            "checkNames": list(self._check_names),
            "matrixNames": list(self._matrix_names),
            "columnNames": list(self._column_names),
            "statistics": self._statistics.build_statistics(),
            "ucPerUsd": UC_PER_USD,
            "verdictsFile": VERDICTS_FILE,
            "commands": {
                "review": f"evolink-flows review {argument} --file {VERDICTS_FILE}",
                "redo": f"evolink-flows redo {argument} --status rejected",
                "costs": f"evolink-flows costs {argument}",
            },
        }
