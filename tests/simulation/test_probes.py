"""The probes of `doctor --live` on a virtual clock, judged by the sandbox's books."""

import json
from pathlib import Path

import pytest

from evolink_flows.core.errors import InputError
from evolink_flows.core.plan import ApprovalDecision
from evolink_flows.engine.options import Options
from evolink_flows.engine.planning.approval_rules import NotApprovedError
from evolink_flows.probes import trial
from evolink_flows.probes.assumptions import PROBES
from evolink_flows.probes.redaction import redact_message
from evolink_flows.probes.runner import run_probes
from evolink_flows.probes.trial import Spend
from evolink_flows.providers import Connection
from evolink_flows.providers.evolink_mcp import MemoryTokenStore, Tokens
from evolink_flows.report.probes import build_report_json, render_trial_quote
from evolink_flows.sandbox.messages import Response, build_json_response
from tests.simulation.scheduler import SimulatedEventLoop
from tests.simulation.simulation import URL, Simulation, _SandboxTransport
from tests.support.jobs import APPROVE, IMAGE_UC, REJECT, RecordingObserver, convert_uc_to_usd

PROVIDERS = ["evolink", "evolink-mcp", "morphic"]
TIMEOUT_SECONDS = 90


class ProbeSimulation(Simulation):
    def __init__(self, provider="evolink", **faults):
        super().__init__(provider=provider)
        self.quotes = []
        for name, value in faults.items():
            setattr(self.faults, name, value)

    def start_probes(self, decision=APPROVE, model=None, **options):
        async def request_approval(quote):
            assert (self.books.paid_calls, self.books.uploads) == (0, [])
            self.quotes.append(quote)
            return decision() if callable(decision) else decision

        settings = {"api_key": self.api_key, "base_url": URL}
        if self.provider == "evolink-mcp":
            grant = self.sandbox.sign_in()
            tokens = Tokens(
                resource=f"{URL}/mcp",
                token_endpoint=f"{URL}/oauth/token",
                client_id=grant["client_id"],
                refresh_token=grant["refresh_token"],
            )
            settings = {"url": f"{URL}/mcp", "tokens": MemoryTokenStore(tokens), "files_base_url": URL}
        elif self.provider == "morphic":
            model, options = "image", {"prices": {"image": 8}} | options
        process = SimulatedEventLoop(self.scheduler)
        return process.start(
            run_probes(
                Connection(self.provider, settings),
                model or "z-image-turbo",
                Options(timeout=TIMEOUT_SECONDS, **options),
                request_approval,
                RecordingObserver(),
                clock=self.get_time,
                transport=_SandboxTransport(self, process),
            )
        )

    def run_probes(self, *arguments, **options):
        return self.finish(self.start_probes(*arguments, **options))

    def replace_responses(self, url_part, response):
        """Respond with `response` to the requests whose URL contains `url_part`."""
        handle = self.sandbox.handle
        self.sandbox.handle = lambda request: response if url_part in request.url else handle(request)

    @property
    def spent(self):
        return self.books.spent_uc + self.books.spent_credits


def list_observations(report, verdict):
    return {
        outcome.probe.name: outcome.observation for outcome in report.outcomes if outcome.verdict == verdict
    }


@pytest.mark.parametrize(
    ("provider", "skipped_names"),
    [("evolink", set()), ("evolink-mcp", {"deletion"}), ("morphic", {"debit", "deletion"})],
)
def test_healthy_service_passes_and_bills_one_task(provider, skipped_names):
    simulation = ProbeSimulation(provider)

    report = simulation.run_probes()

    assert list_observations(report, "FAIL") == {}
    assert list_observations(report, "skip").keys() == skipped_names
    (task,), (first_send, replay) = simulation.books.tasks, simulation.books.sends
    assert first_send.key == replay.key
    assert (report.task_ids, report.spend) == ([task.id], Spend(task.charged, 0, 0))
    assert simulation.quotes[0].max_amount == 2 * task.charged
    assert [upload.deleted for upload in simulation.books.uploads] == (
        [True, True] if provider == "evolink" else [False]
    )
    text = json.dumps(build_report_json(report))
    assert not [secret for secret in (simulation.api_key, task.results[0].path, "://") if secret in text]


@pytest.mark.parametrize(
    ("provider", "faults", "name", "expected_text", "task_count"),
    [
        ("evolink", {"price_list_error": -1}, "quote", "pricing-rules failed", 0),
        ("evolink", {"clock_offset_seconds": 900}, "clock", "The offset is +", 1),
        ("evolink", {"out_of_balance_after": 0}, "submission", "Top up", 0),
        ("evolink", {"ignore_idempotency": -1}, "replay", "a second task", 2),
        ("morphic", {"ignore_idempotency": -1}, "replay", "a second task", 2),
        ("evolink", {"batch_polling_missing": True}, "batch polling", "/v1/tasks/batch returned HTTP 404", 1),
        *((provider, {"task_failure": -1}, "completion", "had an error", 1) for provider in PROVIDERS),
        ("evolink", {"media_forbidden": -1}, "result host", "HTTP 403 from 127.0.0.1", 1),
        ("evolink", {"media_html": -1}, "result host", "bad_download", 1),
        ("evolink", {"result_url": "http://cdn.test/secret?sig=secret"}, "result host", "is not HTTPS", 1),
        ("evolink", {"redirect_url": "https://10.0.0.1/secret"}, "result host", "private address", 1),
        ("evolink", {"result_undecodable": 1}, "decoding", "decode: ", 1),
        ("evolink", {"final_charge_factor": 2}, "charge", "The charge is $0.00765", 1),
        ("evolink-mcp", {"final_charge_factor": 2}, "charge", "The charge is $0.00765", 1),
        ("morphic", {"reservation_factor": 2}, "charge", "16 credits, and the quote 8", 1),
        ("evolink", {"file_deletion_missing": True}, "deletion", "HTTP 404, and the file is still served", 1),
    ],
)
def test_fault_fails_only_its_probe(provider, faults, name, expected_text, task_count):
    simulation = ProbeSimulation(provider, **faults)

    report = simulation.run_probes()

    failures = list_observations(report, "FAIL")
    assert list(failures) == [name]
    assert expected_text in failures[name]
    assert "secret" not in failures[name]
    assert len(simulation.books.tasks) == task_count
    assert report.task_ids == [task.id for task in simulation.books.tasks]
    assert report.spend == Spend(simulation.spent, 0, 0)
    assert simulation.scheduler.time < TIMEOUT_SECONDS + 30


@pytest.mark.parametrize(
    ("url_part", "response", "name", "expected_text"),
    [
        ("/v1/tasks?", build_json_response({"data": []}), "history", "not among"),
        ("/upload/stream", Response(502), "upload", "HTTP 502"),
        (f"{URL}/files/", Response(403), "upload", "cannot be read"),
    ],
)
def test_broken_route_fails_only_its_probe(url_part, response, name, expected_text):
    simulation = ProbeSimulation()
    simulation.replace_responses(url_part, response)

    failures = list_observations(simulation.run_probes(), "FAIL")

    assert list(failures) == [name]
    assert expected_text in failures[name]
    assert all(upload.deleted for upload in simulation.books.uploads)


def test_unreported_debit_fails_without_showing_the_balance():
    simulation = ProbeSimulation()

    def debit_after_replay(_process, _step):
        if simulation.books.paid_calls == 2:
            simulation.sandbox.balance_uc -= IMAGE_UC
            simulation.on_step = lambda _process, _step: None

    simulation.on_step = debit_after_replay

    assert list_observations(simulation.run_probes(), "FAIL") == {
        "debit": "It fell by $0.00765, and the charges are $0.00383."
    }


def test_pricing_fallback_is_reported():
    simulation = ProbeSimulation()
    simulation.sandbox.options.account_pricing = False

    assert (
        "GET /v1/pricing-rules returned HTTP 404" in list_observations(simulation.run_probes(), "ok")["quote"]
    )


@pytest.mark.parametrize(
    ("provider", "faults"),
    [
        *((name, {"hang_up_after_billing": -1, "ignore_idempotency": -1}) for name in PROVIDERS),
        *((name, {"outcome_unknown": 1}) for name in PROVIDERS),
        ("evolink", {"hang_up_after_billing": 1}),
        ("evolink", {"hang_up_before_billing": -1}),
        ("evolink", {"poll_error": -1}),
        ("evolink", {"late_charge": 1}),
        ("evolink", {"rate_limit_seconds": 3600}),
        ("evolink", {"submit_latency_seconds": 3600}),
        ("morphic", {"error_after_launch": -1}),
    ],
    ids=str,
)
def test_time_and_spend_are_bounded_and_reported(provider, faults):
    simulation = ProbeSimulation(provider)

    def inject_faults():
        for name, value in faults.items():
            setattr(
                simulation.faults if hasattr(simulation.faults, name) else simulation.sandbox.options,
                name,
                value,
            )
        return APPROVE

    spend = simulation.run_probes(inject_faults).spend

    assert (
        spend.charged
        <= simulation.spent
        <= spend.charged + spend.unsettled
        <= simulation.quotes[0].max_amount
    )
    assert len(simulation.books.tasks) <= 2
    assert simulation.scheduler.time < TIMEOUT_SECONDS + 90


def test_task_that_never_ends_is_reported_as_unsettled(monkeypatch):
    monkeypatch.setattr(trial, "PROMPT", "[stuck]")
    simulation = ProbeSimulation()

    report = simulation.run_probes()

    assert "still running" in list_observations(report, "FAIL")["completion"]
    assert (report.task_ids, report.spend) == ([simulation.books.tasks[0].id], Spend(0, 1, IMAGE_UC))


def test_replay_of_unknown_outcome_fails_and_counts_as_billable():
    simulation = ProbeSimulation("morphic", morphic_in_progress=-1)

    report = simulation.run_probes()

    assert "idempotency_in_progress" in list_observations(report, "FAIL")["replay"]
    assert (report.spend, simulation.books.paid_calls) == (Spend(8, 1, 8), 2)


@pytest.mark.parametrize(
    ("route", "request_count", "send_count"),
    [
        ("GET /v1/credits", 1, 0),
        ("POST /v1/images/generations", 1, 1),
        ("POST /v1/images/generations", 2, 2),
        ("POST /v1/tasks/batch", 1, 2),
        ("POST /api/v1/files/upload/stream", 1, 2),
    ],
)
def test_interrupt_reports_the_spend_and_starts_no_send(route, request_count, send_count):
    simulation = ProbeSimulation(ignore_idempotency=-1)

    def interrupt_once(process, _step):
        if simulation.books.requests[route] == request_count:
            simulation.on_step = lambda _process, _step: None
            process.interrupt()

    simulation.on_step = interrupt_once
    report = simulation.run_probes()

    assert (report.is_interrupted, simulation.books.paid_calls) == (True, send_count)
    assert report.spend.charged + report.spend.unsettled == simulation.spent == send_count * IMAGE_UC
    assert len(report.outcomes) == len(PROBES)


@pytest.mark.parametrize(
    ("provider", "decision", "options", "message"),
    [
        ("evolink", REJECT, {}, "was not approved"),
        ("evolink", APPROVE, {"max_cost": convert_uc_to_usd(2 * IMAGE_UC - 1)}, "`max_cost` allows"),
        ("evolink", ApprovalDecision(True, limit=IMAGE_UC - 1), {}, "does not cover one generation"),
        ("morphic", APPROVE, {"prices": None}, "needs a limit"),
        ("morphic", APPROVE, {"prices": None, "max_cost": 0}, "does not cover one generation"),
    ],
)
def test_nothing_is_bought_or_uploaded_without_a_sufficient_approval(provider, decision, options, message):
    simulation = ProbeSimulation(provider)

    with pytest.raises(NotApprovedError, match=message):
        simulation.run_probes(decision, **options)

    assert (simulation.books.paid_calls, simulation.books.uploads) == (0, [])


def test_price_rise_during_the_approval_buys_nothing():
    simulation = ProbeSimulation()

    def raise_price():
        simulation.faults.price_factor = 1.5
        return APPROVE

    with pytest.raises(NotApprovedError, match="the price rose"):
        simulation.run_probes(raise_price)
    assert simulation.books.paid_calls == 0


@pytest.mark.parametrize(
    ("provider", "faults", "decision", "options"),
    [
        ("evolink", {}, ApprovalDecision(True, limit=IMAGE_UC), {}),
        ("evolink", {"reservation_factor": 1.5}, APPROVE, {}),
        ("morphic", {}, APPROVE, {"prices": None, "max_cost": 15}),
    ],
)
def test_replay_is_skipped_if_a_second_charge_would_exceed_the_limit(provider, faults, decision, options):
    simulation = ProbeSimulation(provider, ignore_idempotency=-1, **faults)

    report = simulation.run_probes(decision, **options)

    assert "exceed the limit" in list_observations(report, "skip")["replay"]
    assert "result host" in list_observations(report, "ok")
    assert (simulation.books.paid_calls, report.spend.charged) == (1, simulation.spent)


def test_unknown_price_is_never_shown_as_zero():
    simulation = ProbeSimulation("morphic", hang_up_after_billing=-1)

    document = build_report_json(simulation.run_probes(prices=None, max_cost=20))

    quote_text = render_trial_quote(simulation.quotes[0]).to_plain_text()
    assert ("unknown price" in quote_text, "credits" in quote_text) == (True, False)
    assert (document["unsettled_credits"], document["unsettled_count"], simulation.spent) == (None, 1, 8)


def test_unknown_model_is_bad_input():
    with pytest.raises(InputError, match="z-image-turbo"):
        ProbeSimulation().run_probes(model="z-image-trubo")


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Cannot read https://a.test/m/Zx81?sig=1 now", "Cannot read https://a.test/… now"),
        ("The key sk-ab***yz has expired", "The key [secret] has expired"),
        ("Insufficient balance: $1,234.56 left, HTTP 402", "Insufficient balance: $[number] left, HTTP 402"),
        ("剩余额度340", "剩余额度[number]"),
        ("/v1/credits failed: HTTP 503 after 2 s", "/v1/credits failed: HTTP 503 after 2 s"),
        (f"Cannot write {Path.home()}/.config/a.json: denied", "Cannot write [path]: denied"),
    ],
)
def test_messages_are_redacted(message, expected):
    assert redact_message(message) == expected
