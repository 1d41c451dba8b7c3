"""Seeded user histories keep the properties, and violate each when the code that upholds it is broken."""

import pytest

from evolink_flows.engine.planning import row_keys
from evolink_flows.engine.queries import generations, results
from evolink_flows.engine.queries.totals import TotalsBuilder
from evolink_flows.report.export.classification import Classification, FileStatus
from evolink_flows.report.export.exporter import _Exporter
from tests.simulation.user_histories import properties
from tests.simulation.user_histories.history import run_history

SEEDS_PER_TEST = 20


def run_histories(seeds, assertions):
    for seed in seeds:
        try:
            run_history(seed, assertions)
        except AssertionError as error:
            error.add_note(f"Repeat it with: python -m tests.simulation user 1 {seed}")
            raise


@pytest.mark.parametrize("first_seed", range(0, 40, SEEDS_PER_TEST))
def test_histories_keep_the_properties(first_seed):
    run_histories(range(first_seed, first_seed + SEEDS_PER_TEST), properties.PROPERTIES)


def forget_spare_results(monkeypatch):
    assign_keys = row_keys.assign_keys

    def assign_current_keys(claimants, owners, *keys):
        assign_keys(claimants, [owner for owner in owners if owner.is_current], *keys)

    monkeypatch.setattr(row_keys, "assign_keys", assign_current_keys)


def match_rows_by_position(monkeypatch):
    monkeypatch.setattr(row_keys, "_parse_cells", lambda encoded: {})


def omit_rejected_results_from_totals(monkeypatch):
    add_result = TotalsBuilder._add_result

    def add_unless_rejected(builder, result):
        if result.status != "rejected":
            add_result(builder, result)

    monkeypatch.setattr(TotalsBuilder, "_add_result", add_unless_rejected)


def delete_waiting_files(monkeypatch):
    classify_file = _Exporter._classify_file

    def classify_without_waiting(exporter, file):
        classification = classify_file(exporter, file)
        is_waiting = classification.status is FileStatus.WAITING
        return Classification(FileStatus.DEPARTED) if is_waiting else classification

    monkeypatch.setattr(_Exporter, "_classify_file", classify_without_waiting)


def ignore_usable_candidates(monkeypatch):
    for module in (generations, results):
        monkeypatch.setattr(module, "has_usable_candidate", lambda row, index: False)


@pytest.mark.parametrize(
    ("inject_bug", "assert_property", "message"),
    [
        (forget_spare_results, properties.assert_only_changes_are_bought, "was bought needlessly"),
        (match_rows_by_position, properties.assert_nothing_moves, "lost its result"),
        (omit_rejected_results_from_totals, properties.assert_amounts_match_books, "the books have"),
        (delete_waiting_files, properties.assert_exports_are_safe, "was removed"),
        (ignore_usable_candidates, properties.assert_advice_is_sound, "its row has a result"),
    ],
)
def test_seeded_bug_violates_its_property(inject_bug, assert_property, message, monkeypatch):
    inject_bug(monkeypatch)
    with pytest.raises(AssertionError, match=message):
        run_histories(range(300), [assert_property])
