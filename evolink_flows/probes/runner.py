"""Run the trial job and then each probe, and return a report however they end."""

import asyncio
import contextlib
import tempfile
import time
from dataclasses import dataclass
from typing import Literal

import httpx

from evolink_flows.core.clock import Clock
from evolink_flows.core.errors import EvolinkFlowsError, InputError
from evolink_flows.core.money import Currency
from evolink_flows.engine.interfaces import JobObserver
from evolink_flows.engine.options import Options
from evolink_flows.engine.planning.approval_rules import NotApprovedError
from evolink_flows.probes.assumptions import PROBES
from evolink_flows.probes.instrumentation import RecordingTransport
from evolink_flows.probes.redaction import redact_message
from evolink_flows.probes.registry import Probe, ProbeContext, ProbeFailedError, ProbeSkippedError
from evolink_flows.probes.trial import ApprovalCallback, Spend, Trial
from evolink_flows.providers import Connection
from evolink_flows.providers.http import Http
from evolink_flows.providers.proxies import ProxySettings
from evolink_flows.providers.transport import AiohttpTransport
from evolink_flows.storage import open_store

PROBE_TIMEOUT_SECONDS = 20

type ProbeVerdict = Literal["ok", "skip", "FAIL"]


@dataclass(frozen=True)
class ProbeOutcome:
    probe: Probe
    verdict: ProbeVerdict
    observation: str


@dataclass(frozen=True)
class ProbeReport:
    """It contains no credential, URL path of a file, balance or local path."""

    provider: str
    host: str
    is_sandbox: bool
    model: str
    currency: Currency
    created_at: float
    outcomes: list[ProbeOutcome]
    task_ids: list[str]
    spend: Spend
    is_interrupted: bool


async def run_probes(
    connection: Connection,
    model: str,
    options: Options,
    request_approval: ApprovalCallback,
    observer: JobObserver,
    *,
    clock: Clock = time.time,
    transport: httpx.AsyncBaseTransport | None = None,
) -> ProbeReport:
    """Use `max_cost`, `prices` and `timeout` of `options`. A cancellation returns the report so far.

    Raises `InputError` or `NotApprovedError`, and only if nothing was bought.
    """
    transport = transport or AiohttpTransport(ProxySettings())
    api_transport, download_transport = RecordingTransport(transport), RecordingTransport(transport)
    provider = connection.open(clock, api_transport)
    trial = Trial(provider, model, options, clock)
    outcomes: dict[str, ProbeOutcome] = {}
    is_interrupted = False
    with tempfile.TemporaryDirectory(prefix="evolink-flows-", ignore_cleanup_errors=True) as directory:
        store = open_store(directory)
        context = ProbeContext(provider, trial, store, api_transport, download_transport)
        try:
            async with contextlib.aclosing(transport), contextlib.aclosing(provider):
                await _run_trial(context, observer, request_approval)
                for probe in PROBES:
                    outcomes[probe.name] = await _run_probe(probe, context, outcomes)
        except asyncio.CancelledError:
            is_interrupted = True
    return ProbeReport(
        provider=provider.capabilities.name,
        host=httpx.URL(provider.service_url).host,
        is_sandbox=trial.account is not None and trial.account.sandbox,
        model=trial.quote.model if trial.quote else model,
        currency=provider.capabilities.currency,
        created_at=trial.started_at,
        outcomes=[
            outcomes.get(probe.name) or ProbeOutcome(probe, "skip", "Interrupted.") for probe in PROBES
        ],
        task_ids=list(trial.accepted_tasks),
        spend=trial.compute_spend(),
        is_interrupted=is_interrupted,
    )


async def _run_trial(
    context: ProbeContext, observer: JobObserver, request_approval: ApprovalCallback
) -> None:
    trial = context.trial
    try:
        await trial.run_job(context.store, Http(context.download_transport), observer, request_approval)
        await trial.wait_for_charges()
    except Exception as error:
        if isinstance(error, InputError | NotApprovedError) and not trial.recorder.billable_outcomes:
            raise
        trial.error_message = _describe_exception(error)


async def _run_probe(probe: Probe, context: ProbeContext, earlier: dict[str, ProbeOutcome]) -> ProbeOutcome:
    if probe.requires and earlier[probe.requires].verdict != "ok":
        return ProbeOutcome(probe, "skip", f"It needs the {probe.requires} probe to pass.")
    try:
        async with asyncio.timeout(PROBE_TIMEOUT_SECONDS):
            return ProbeOutcome(probe, "ok", await probe.function(context))
    except ProbeSkippedError as reason:
        return ProbeOutcome(probe, "skip", str(reason))
    except ProbeFailedError as observation:
        return ProbeOutcome(probe, "FAIL", str(observation))
    except TimeoutError:
        return ProbeOutcome(probe, "FAIL", f"There was no response within {PROBE_TIMEOUT_SECONDS} s.")
    except Exception as error:
        return ProbeOutcome(probe, "FAIL", redact_message(_describe_exception(error)))


def _describe_exception(error: Exception) -> str:
    """An unforeseen response may raise any exception, and the report of the spend must survive it."""
    return str(error) if isinstance(error, EvolinkFlowsError) else f"{type(error).__name__}: {error}"
