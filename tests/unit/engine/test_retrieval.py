"""The transitions that take a paid attempt to the store."""

import pytest
from msgspec.structs import replace

from evolink_flows.core.clock import DAY
from evolink_flows.core.errors import ServiceError
from evolink_flows.core.result import Failure
from evolink_flows.engine.execution.retrieval import Retrieval, apply_download, apply_poll, decide_retrieval
from evolink_flows.ledger import events
from evolink_flows.providers.protocol import TaskStatus
from evolink_flows.transfer.download import DownloadResult
from tests.unit.engine.builders import COMPLETED, FILE, NOW, RUNNING, UNKNOWN

NEW = Retrieval(is_own=True, url_expires_at=NOW + DAY, may_be_stored=False)
TIMEOUT = 60


def decide(attempt, retrieval, now=NOW, can_send=False, is_busy=False):
    return decide_retrieval(attempt, retrieval, now, can_send=can_send, is_busy=is_busy)


def test_open_submission_is_replayed_only_while_its_key_can_be_sent():
    assert (decide(UNKNOWN, NEW, can_send=True), decide(UNKNOWN, NEW)) == ("send", "abandon")


def test_completed_task_is_downloaded_and_stored():
    assert decide(RUNNING, NEW) == "poll"
    polled = apply_poll(RUNNING, NEW, TaskStatus("completed", ["https://a"], charged=10), NOW, TIMEOUT)
    assert polled.event == events.TaskCompleted(RUNNING.id, 1, 10)
    assert decide(COMPLETED, polled.retrieval) == "download"

    stored = apply_download(COMPLETED, polled.retrieval, DownloadResult([FILE]), NOW, TIMEOUT)

    assert stored.event == events.FilesStored(RUNNING.id, [FILE])


def test_failing_download_is_abandoned_after_its_timeout_unless_the_run_is_busy():
    result = DownloadResult([], Failure("bad_download", ""))
    retrieval = apply_download(COMPLETED, replace(NEW, has_tried=True), result, NOW, TIMEOUT).retrieval

    assert [decide(COMPLETED, retrieval, NOW + delay) for delay in (0, 1, TIMEOUT)] == [
        "wait",
        "poll",
        "abandon",
    ]
    assert decide(COMPLETED, retrieval, NOW + TIMEOUT, is_busy=True) == "poll"


@pytest.mark.parametrize(("code", "is_expired"), [("bad_download", True), ("storage_failed", False)])
def test_only_a_failure_of_an_old_url_counts_as_its_expiry(code, is_expired):
    transition = apply_download(COMPLETED, NEW, DownloadResult([], Failure(code, "")), NOW + 2 * DAY, TIMEOUT)
    assert (transition.event.is_expired, transition.retrieval.is_abandoned) == (is_expired, is_expired)


def test_outage_of_the_provider_stops_the_run_at_its_timeout():
    error = ServiceError("The service is down.")
    first = apply_poll(RUNNING, NEW, error, NOW, TIMEOUT)
    last = apply_poll(RUNNING, first.retrieval, error, NOW + TIMEOUT, TIMEOUT)

    assert (first.stop, last.stop.code, decide(RUNNING, last.retrieval)) == (None, "service", "abandon")
