import shlex
from typing import get_args

import pytest

from evolink_flows.core.money import Currency
from evolink_flows.core.result import Failure, Result, Status
from evolink_flows.engine.outcome import build_summary
from evolink_flows.engine.queries.status import UnknownOutcome
from evolink_flows.engine.queries.totals import compute_totals
from evolink_flows.ledger.state import LedgerState
from evolink_flows.report.document import Document
from evolink_flows.report.status import describe_unknown_outcomes
from evolink_flows.report.summary import build_command, render_summary


def make_result(status, code=None, **fields):
    error = code and Failure(code, "A message.")
    return Result("a", status, "model", {}, {}, Currency.UC, error=error, **{"task_id": "task"} | fields)


def render_text(*results):
    summary = build_summary("out", compute_totals(results, None), LedgerState(), 0, Currency.UC, None)
    return render_summary(summary).to_plain_text()


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (make_result("failed", "content_policy_violation"), "Change their input"),
        (make_result("failed", "invalid_parameters"), "Change their input"),
        (make_result("failed", "bad_request", task_id=None), "Change their input"),
        (make_result("failed", "service_error", has_pending_work=True), "the next run quotes again"),
        (make_result("rejected", "blank", has_pending_work=True), "with attempts left"),
        (make_result("rejected", "review", has_usable_candidate=True), "1 rejected"),
        (make_result("undelivered", "not_downloaded"), "evolink-flows collect out"),
        (make_result("unknown", "reply_lost"), "evolink-flows status out"),
    ],
)
def test_redo_is_not_advised_where_it_cannot_help_or_pays_twice(result, expected):
    text = render_text(result)

    assert expected in text
    assert "redo" not in text


def test_redo_by_status_is_advised_only_if_it_selects_no_input_error():
    redoable = make_result("failed", "unknown_error")

    assert "redo out --status failed" in render_text(redoable)
    text = render_text(redoable, make_result("failed", "content_policy_violation"))
    assert "redo out --status failed --error=unknown_error\n" in text


def test_losing_candidate_gets_no_advice():
    text = render_text(
        make_result("stored"), make_result("failed", "unknown_error", has_usable_candidate=True)
    )

    assert not any(word in text for word in ("redo", "Change their input", "Not complete"))


def test_each_example_has_its_own_message():
    results = [
        Result(
            f"r{index}", "rejected", "model", {}, {}, Currency.UC, error=Failure("size", f"It is {index} px.")
        )
        for index in range(25)
    ]
    summary = build_summary("out", compute_totals(results, None), LedgerState(), 0, Currency.UC, None)

    markdown = render_summary(summary).to_markdown()

    assert all(f"` It is {index} px. ` | ` r{index} `" in markdown for index in range(3))
    assert "22 more in results.csv" in markdown


@pytest.mark.parametrize("status", sorted(set(get_args(Status)) - {"stored"}))
def test_failed_outcome_has_a_cause(status):
    assert "Not complete, because 1 row " in render_text(make_result("stored"), make_result(status, "code"))


def test_command_survives_the_shell():
    command = build_command("/my out/it's", "redo", ids=["-a b"])

    assert shlex.split(str(command)) == ["evolink-flows", "redo", "/my out/it's", "--", "-a b"]


def test_remaining_rows_show_their_price_only_if_all_have_one():
    priced = make_result("pending", estimated=680_000)

    assert "Not bought yet: 2 rows, quoted at $2.00." in render_text(priced, priced)
    assert "Not bought yet: 2 rows." in render_text(priced, make_result("pending"))


@pytest.mark.parametrize(("task_ids", "is_redo_advised"), [(None, False), (["task"], False), ([], True)])
def test_redo_of_an_unknown_row_is_advised_only_if_the_account_has_no_candidate(task_ids, is_redo_advised):
    lines = describe_unknown_outcomes([UnknownOutcome("a", "model", 0, task_ids)], "out")

    assert ("redo" in Document("", list(lines)).to_plain_text()) == is_redo_advised


def test_plain_text_separates_a_command_from_the_next_sentence():
    text = render_text(make_result("undelivered", "not_downloaded"), make_result("pending"))

    assert text.endswith("evolink-flows collect out\nNot bought yet: 1 row. The next run quotes it.")
