"""`doctor --live`, over sockets to the sandbox."""

import io
import os
import signal
import sys

import pytest

from tests.support.jobs import IMAGE_UC


class TerminalInput(io.StringIO):
    def isatty(self):
        return True


def test_approval_at_the_prompt_prints_only_the_report_on_standard_output(cli, service, monkeypatch):
    monkeypatch.setattr(sys, "stdin", TerminalInput("y\n"))

    result = cli("doctor", "--live")

    assert (result.status, service.books.spent_uc) == (0, IMAGE_UC)
    assert "for $0.00383, or $0.00765 at worst" in result.err
    assert result.out.startswith("evolink-flows ")
    assert "0 failed, 0 skipped.\nCharged: $0.00383." in result.out
    assert os.environ["EVOLINK_API_KEY"] not in result.out


def test_failed_probe_exits_2_with_its_consequence(cli, service):
    service.faults.batch_polling_missing = True

    result = cli("doctor", "--live", "--yes", "--max-cost", "0.01", "--json")

    (failure,) = [check for check in result.json["checks"] if check["verdict"] == "FAIL"]
    assert (result.status, failure["check"]) == (2, "batch polling")
    assert "rate limited" in failure["consequence"]
    assert result.json["charged_uc"] == service.books.spent_uc


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--live"], 3, "Add --yes"),
        (["--live", "--yes", "--max-cost", "0.005"], 3, "--max-cost allows"),
        (["--live", "--yes", "--provider", "morphic"], 3, "Set --max-cost"),
        (["--live", "--yes", "--model", "no-such-model"], 2, "--model"),
        (["--live", "--yes", "out"], 2, "Check DEST"),
        (["--yes"], 2, "need --live"),
    ],
)
def test_refusal_buys_nothing(cli, service, arguments, status, message):
    result = cli("doctor", *arguments)

    assert (result.status, result.out, service.books.paid_calls) == (status, "", 0)
    assert message in result.err


def test_sigint_reports_what_may_have_been_charged(spawn, service):
    service.options.min_seconds = service.options.max_seconds = 3600
    process = spawn("doctor", "--live", "--yes")
    process.wait_until(lambda: service.books.requests["POST /v1/tasks/batch"])

    process.send_signal(signal.SIGINT)

    result, (task,) = process.wait(), service.books.tasks
    assert result.status == 1
    assert "May have been charged: $0.00383" in result.out
    assert task.id in result.out


def test_missing_key_is_reported_before_any_request(cli, service, monkeypatch):
    monkeypatch.delenv("EVOLINK_API_KEY")

    result = cli("doctor", "--live", "--yes")

    assert (result.status, service.books.requests.total()) == (2, 0)
    assert "Set EVOLINK_API_KEY" in result.err
