from datetime import UTC, date, datetime
from decimal import Decimal
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from evolink_flows.core.errors import InputError
from evolink_flows.core.money import Currency
from evolink_flows.core.plan import Approval
from evolink_flows.core.row import Row
from evolink_flows.engine.queries.charges import ChargeTable, DateRange
from evolink_flows.ledger.attempts import Attempt, DuplicateTask, SubmissionItem
from evolink_flows.report.costs import CostReport

APPROVAL = Approval("plan-1", "run-1", 10_000, Currency.UC, False, False, "finance", "", 0)


def make_attempt(
    time="2027-01-31T12:00:00",
    *,
    currency=Currency.UC,
    task_index=0,
    meta=None,
    estimated=1,
    step="generate",
    phase="stored",
    **fields,
):
    item = SubmissionItem(
        "key", Row("a", "model", {}, meta or {}), "estimated", estimated, task_index, step=step
    )
    timestamp = datetime.fromisoformat(time).replace(tzinfo=UTC).timestamp()
    return Attempt(
        "", 0, item, "plan-1", "run-1", "evolink", "evolink", currency, timestamp, phase=phase, **fields
    )


def build_report(*ledgers, by=("model",), **dates):
    """Each ledger is a list of attempts. Attempts at the same index have the same id, as in a copy."""
    charges = ChargeTable(DateRange(**dates))
    for number, attempts in enumerate(ledgers):
        numbered = [replace(attempt, id=f"key/{index}") for index, attempt in enumerate(attempts)]
        state = SimpleNamespace(approvals={"plan-1": APPROVAL})
        charges.add_ledger(f"out-{number}", SimpleNamespace(iter_attempts=numbered.copy, state=state))
    return CostReport(charges, by)


def list_keys(report):
    return [group["key"] for group in report.as_json()["groups"]]


def test_unsettled_and_unknown_charges_are_separate_and_free_attempts_are_omitted():
    report = build_report(
        [
            make_attempt(charged=1000),
            make_attempt(phase="failed", charged=700),
            make_attempt(phase="running", reserved=10),
            make_attempt(phase="submitting"),
            make_attempt(phase="failed", charged=0, reserved=5000),
            make_attempt(phase="aborted"),
        ]
    )

    assert report.as_json() == {
        "groups": [{"key": "model", "rows": 4, "spent_uc": 1700, "unsettled_uc": 10, "unknown_uc": 1}]
    }
    text = report.render_document().to_plain_text()
    assert all(expected in text for expected in ("Spent $0.00250 on 4 results", "Unsettled: ", "Unknown: "))


def test_credits_are_not_added_to_dollars_and_variations_are_one_row():
    credits = {"currency": Currency.CREDITS, "charged": 8, "is_provisional": True}
    attempts = [make_attempt(charged=340_000), make_attempt(**credits), make_attempt(**credits, task_index=1)]

    report = build_report(attempts, by=["approver"])

    assert (
        report.render_document().headline
        == "Spent $0.5000 and 16 credits on 2 results, superseded ones included."
    )
    assert report.to_records() == [
        {"approver": "finance", "rows": 2, "spent_usd": Decimal("0.5"), "spent_uc": 340_000}
        | {"spent_credits": 16, "provisional_credits": 16}
    ]


def test_days_and_months_are_in_utc_and_the_range_is_inclusive():
    times = ["2027-01-30T23:59:59", "2027-01-31T00:00:00", "2027-02-01T23:59:59", "2027-02-02T00:00:00"]
    attempts = [make_attempt(time, charged=1) for time in times]
    dates = {"since": date(2027, 1, 31), "until": date(2027, 2, 1)}

    assert list_keys(build_report(attempts, by=["day"], **dates)) == ["2027-01-31", "2027-02-01"]
    assert list_keys(build_report(attempts, by=["month"], **dates)) == ["2027-01", "2027-02"]


def test_kept_column_groups_blanks_together_and_unknown_column_lists_the_choices():
    attempts = [make_attempt(charged=1, meta=meta) for meta in ({"team": 0}, {"team": "0"}, {"team": ""}, {})]

    groups = build_report(attempts, by=["meta.team"]).as_json()["groups"]

    assert [(group["key"], group["rows"]) for group in groups] == [("0", 2), (None, 2)]
    with pytest.raises(InputError, match=r"Choose from .*approver, meta\.team"):
        build_report(attempts, by=["zzz"])


def test_several_columns_give_one_group_for_each_combination():
    cases = [("photo", "b", 1), ("clip", "a", 2), ("photo", "a", 4), ("photo", "b", 8)]
    attempts = [make_attempt(step=step, meta={"team": team}, charged=amount) for step, team, amount in cases]

    assert build_report(attempts, by=["step", "meta.team"]).as_json()["groups"] == [
        {"keys": {"step": "clip", "meta.team": "a"}, "rows": 1, "spent_uc": 2},
        {"keys": {"step": "photo", "meta.team": "a"}, "rows": 1, "spent_uc": 4},
        {"keys": {"step": "photo", "meta.team": "b"}, "rows": 2, "spent_uc": 9},
    ]


@pytest.mark.parametrize("direction", [1, -1])
def test_copied_task_counts_once_with_its_most_certain_charge(direction):
    older = [
        make_attempt(task_id="a", charged=1),
        make_attempt(phase="submitting"),
        make_attempt(task_id="c", phase="running", reserved=500),
        make_attempt(task_id="d", phase="running", reserved=500),
    ]
    newer = [
        make_attempt(task_id="a", charged=1),
        make_attempt(task_id="b", charged=10),
        make_attempt(task_id="c", charged=100),
        make_attempt(task_id="d", phase="failed", charged=0),
    ]

    assert build_report(*[older, newer][::direction]).as_json()["groups"] == [
        {"key": "model", "rows": 3, "spent_uc": 111}
    ]


def test_duplicate_task_is_a_charge_but_not_a_row():
    report = build_report([make_attempt(task_id="a", charged=10, duplicate_tasks=(DuplicateTask("b", 7),))])

    assert report.as_json()["groups"] == [{"key": "model", "rows": 1, "spent_uc": 17}]
    assert [(each["task_id"], each["status"], each["amount"]) for each in report.iter_charges()] == [
        ("a", "stored", 10),
        ("b", "duplicate", 7),
    ]


def test_unknown_price_is_counted_and_not_reported_as_zero():
    report = build_report([make_attempt(phase="running", estimated=None)])

    assert [charge["amount"] for charge in report.iter_charges()] == [None]
    assert report.as_json()["groups"][0]["unpriced"] == 1
    assert "omit 1 task of unknown price" in report.render_document().to_plain_text()


@pytest.mark.parametrize(
    ("amount", "expected"),
    [
        (0, "$0.00"),
        (1, "$0.00000148"),
        (2600, "$0.00383"),
        (15_600, "$0.0230"),
        (680_000, "$1.00"),
        (680_001, "$1.01"),
    ],
)
def test_displayed_amount_is_sufficient_as_a_limit(amount, expected):
    assert Currency.UC.format_amount(amount) == expected
    assert Currency.UC.parse_amount(expected, label="A limit") >= amount
