"""The probes, in the order in which they run. To add one, register one function."""

import contextlib
import hashlib

from evolink_flows.core.errors import EvolinkFlowsError
from evolink_flows.core.result import Failure
from evolink_flows.core.row import Reference
from evolink_flows.core.text import format_count
from evolink_flows.media import create_noise_png
from evolink_flows.probes.redaction import redact_message
from evolink_flows.probes.registry import (
    ProbeContext,
    ProbeFailedError,
    ProbeRegistry,
    ProbeSkippedError,
    describe_error_responses,
)
from evolink_flows.probes.trial import SETTLEMENT_TIMEOUT_SECONDS, Trial
from evolink_flows.providers.http import Http
from evolink_flows.providers.protocol import Accepted, RetryableRejection, Upload
from evolink_flows.transfer.download import DownloadRequest, DownloadResult, download_files
from evolink_flows.transfer.url_policy import is_loopback

MAX_CLOCK_OFFSET_SECONDS = 300
_MISSING_FILE_CODES = ("link_expired", "link_forbidden")

PROBES = ProbeRegistry()


@PROBES.register(
    "quote",
    assumption="The account and the model's price can be read.",
    consequence="`run` stops before its quote, and buys nothing.",
    requires=None,
)
async def probe_quote(context: ProbeContext) -> str:
    if (quote := context.trial.quote) is None:
        raise ProbeFailedError(_describe_job_error(context.trial))
    reads = [exchange for exchange in context.api_transport.exchanges if "pric" in exchange.path]
    fallbacks = "".join(f" {error}, so a fallback was used." for error in describe_error_responses(reads))
    if quote.price is None:
        return f"The model has no known price.{fallbacks}"
    return f"The price is {quote.currency.format_amount(quote.price)}, from {quote.price_source}.{fallbacks}"


@PROBES.register(
    "clock",
    assumption=f"The service's clock is within {MAX_CLOCK_OFFSET_SECONDS} s of this machine's.",
    consequence="Uploads and quotes may expire earlier than runs expect. Synchronize this machine's clock.",
    requires="quote",
)
async def probe_clock(context: ProbeContext) -> str:
    account = context.trial.account
    if account is None or (offset := account.clock_offset_seconds) is None:
        raise ProbeSkippedError("The service sends no Date header.")
    observation = f"The offset is {round(offset):+} s."
    if abs(offset) > MAX_CLOCK_OFFSET_SECONDS:
        raise ProbeFailedError(observation)
    return observation


@PROBES.register(
    "submission",
    assumption="A paid request returns a task id.",
    consequence="`run` cannot generate. After a lost response, look for the task in the service's dashboard.",
    requires="quote",
)
async def probe_submission(context: ProbeContext) -> str:
    trial, outcome = context.trial, context.trial.recorder.last_outcome
    if trial.accepted_tasks:
        return f"It returned {_get_task_id(trial)}."
    if outcome is None or isinstance(outcome, Accepted):
        raise ProbeFailedError(f"Nothing was sent. {_describe_job_error(trial)}")
    raise ProbeFailedError(_describe_failure(outcome.error))


@PROBES.register(
    "replay",
    assumption="A request that is repeated under its idempotency key returns the first task.",
    consequence="After a lost response or a crash, a row may be paid twice or stay unknown.",
    requires="submission",
)
async def probe_replay(context: ProbeContext) -> str:
    recorder = context.trial.recorder
    first, replay = recorder.billable_outcomes[0], recorder.last_outcome
    if not isinstance(first, Accepted):
        raise ProbeSkippedError(
            f"The first request returned no task id to compare with. {_describe_failure(first.error)}"
        )
    if replay is None or replay is first:
        raise ProbeSkippedError(
            "It was not sent: a second charge might exceed the limit, or `timeout` expired."
        )
    if isinstance(replay, RetryableRejection):
        raise ProbeSkippedError(f"The service did not process the replay. {_describe_failure(replay.error)}")
    if not isinstance(replay, Accepted):
        raise ProbeFailedError(f"The replay returned no task. {_describe_failure(replay.error)}")
    if replay.task_id != first.task_id:
        raise ProbeFailedError(f"The replay started a second task, {replay.task_id}.")
    return "The replay returned the same task."


@PROBES.register(
    "batch polling",
    assumption="One request reads several tasks, and omits an id that does not exist.",
    consequence="If single tasks can be read, large runs work but poll slowly and may be rate limited.",
    requires="submission",
)
async def probe_batch_polling(context: ProbeContext) -> str:
    task_id = _get_task_id(context.trial)
    # A malformed id might be rejected for its format.
    absent_id = task_id[:-4] + ("1111" if task_id.endswith("0000") else "0000")
    with context.capture_api_errors() as errors:
        statuses = await context.provider.get_tasks([absent_id, task_id])
    if task_id not in statuses:
        raise ProbeFailedError(
            f"{'; '.join(errors) or 'The request succeeded'}, and the task was not returned."
        )
    if errors:
        raise ProbeFailedError(f"{errors[0]}, so the tasks were read one by one.")
    return "A request for two ids returned the task."


@PROBES.register(
    "completion",
    assumption="The task completes with a result URL.",
    consequence="Paid rows may fail or never be stored. If the model is only slow, raise `timeout`.",
    requires="submission",
)
async def probe_completion(context: ProbeContext) -> str:
    trial = context.trial
    if (status := trial.recorder.statuses.get(_get_task_id(trial))) is None:
        raise ProbeFailedError("No poll returned the task.")
    if status.error:
        raise ProbeFailedError(_describe_failure(status.error))
    if status.state == "running":
        raise ProbeFailedError("The task was still running when `timeout` expired.")
    if not status.urls:
        raise ProbeFailedError("The task completed without a URL.")
    return f"It completed with {format_count(len(status.urls), 'URL')}."


@PROBES.register(
    "result host",
    assumption="The result is served over public HTTPS, without credentials.",
    consequence="Results are paid for, but cannot be stored from this machine. Check the proxy and the firewall.",
    requires="completion",
)
async def probe_result_host(context: ProbeContext) -> str:
    result = context.trial.result
    responses = ", ".join(
        dict.fromkeys(
            f"HTTP {exchange.status} from {exchange.host}"
            for exchange in context.download_transport.exchanges
        )
    )
    if result and result.status in ("stored", "rejected"):
        return f"{responses}; {format_count(sum(file.bytes for file in result.files), 'byte')} were stored."
    raise ProbeFailedError(f"{responses or 'No host responded'}. {_describe_job_error(context.trial)}")


@PROBES.register(
    "decoding",
    assumption="The result decodes, and passes the built-in checks.",
    consequence="Paid results are stored as rejected, or are not checked.",
    requires="result host",
)
async def probe_decoding(context: ProbeContext) -> str:
    result = context.trial.result
    assert result is not None
    for check in result.checks:
        if check.status == "failed" or (check.name == "decode" and check.status != "passed"):
            raise ProbeFailedError(_describe_failure(Failure(check.name, check.reason or check.status)))
    file = result.files[0]
    size = f"{file.width}x{file.height} " if file.width else ""
    passed_names = ", ".join(check.name for check in result.checks if check.status == "passed")
    return f"The {size}{file.path.rpartition('.')[2]} file passed {passed_names}."


@PROBES.register(
    "charge",
    assumption="The task reports a charge that is no higher than the quote.",
    consequence="Quotes or reported costs are wrong, and a run can exceed its limit by the rows in flight.",
    requires="completion",
)
async def probe_charge(context: ProbeContext) -> str:
    trial, format_amount = context.trial, context.provider.capabilities.currency.format_amount
    task_id = _get_task_id(trial)
    if (charged := trial.get_charge(task_id)) is None:
        raise ProbeFailedError(f"No charge was reported within {SETTLEMENT_TIMEOUT_SECONDS} s.")
    subject = "The provisional charge" if trial.get_final_charge(task_id) is None else "The charge"
    if trial.quote is None or trial.quote.price is None:
        raise ProbeSkippedError(f"{subject} is {format_amount(charged)}, with no price to compare it to.")
    observation = f"{subject} is {format_amount(charged)}, and the quote {format_amount(trial.quote.price)}."
    if charged > trial.quote.price:
        raise ProbeFailedError(observation)
    return observation


@PROBES.register(
    "debit",
    assumption="The balance falls by the reported charges and no more.",
    consequence="Unless other work used the account meanwhile, it pays more than runs report.",
    requires="submission",
)
async def probe_debit(context: ProbeContext) -> str:
    before, after = context.trial.account, await context.provider.get_account()
    if before is None or before.balance is None or after.balance is None:
        raise ProbeSkippedError("The service does not report the balance.")
    if (spend := context.trial.compute_spend()).unsettled_count:
        raise ProbeSkippedError("The charges are not all known.")
    format_amount, debit = (
        context.provider.capabilities.currency.format_amount,
        before.balance - after.balance,
    )
    if debit < 0:
        raise ProbeSkippedError("The balance rose during the test.")
    observation = f"It fell by {format_amount(debit)}, and the charges are {format_amount(spend.charged)}."
    if debit > spend.charged:
        raise ProbeFailedError(observation)
    return observation


@PROBES.register(
    "history",
    assumption="The account's history lists the task.",
    consequence="`status` cannot suggest the task of an unknown row, and duplicate tasks go unnoticed.",
    requires="submission",
)
async def probe_history(context: ProbeContext) -> str:
    trial = context.trial
    offset = (trial.account.clock_offset_seconds if trial.account else None) or 0
    tasks = await context.provider.list_tasks(trial.started_at + offset - 60)
    task = next((task for task in tasks if task.task_id == _get_task_id(trial)), None)
    if task is None:
        raise ProbeFailedError("The task is not among the recent ones.")
    return f"It is listed {'without' if task.created_at is None else 'with'} its creation time."


@PROBES.register(
    "upload",
    assumption="A reference file can be uploaded, and its URL serves the same bytes.",
    consequence="Rows with reference files, and steps that take a parent's file, cannot be generated.",
    requires="quote",
)
async def probe_upload(context: ProbeContext) -> str:
    upload, sha256 = await _upload_image(context)
    try:
        if "://" not in upload.handle:
            return "It returned an asset id, which has no URL to read."
        download = await _download_upload(context, upload)
    finally:
        if upload.file_id and context.provider.capabilities.can_delete_uploads:
            with contextlib.suppress(EvolinkFlowsError):  # The next probe reports that.
                await context.provider.delete_upload(upload.file_id)
    if download.error:
        raise ProbeFailedError(f"The uploaded file cannot be read. {_describe_failure(download.error)}")
    if download.files[0].sha256 != sha256:
        raise ProbeFailedError("The URL serves other bytes than were uploaded.")
    return f"{context.download_transport.exchanges[-1].host} serves the same bytes."


@PROBES.register(
    "deletion",
    assumption="An upload can be deleted.",
    consequence="Uploads stay public and fill the file quota until they expire. Give references as URLs.",
    requires="upload",
)
async def probe_deletion(context: ProbeContext) -> str:
    if not context.provider.capabilities.can_delete_uploads:
        raise ProbeSkippedError("This provider never deletes uploads.")
    # A new file, because a cache may keep serving one that has been read.
    upload, _ = await _upload_image(context)
    if upload.file_id is None:
        raise ProbeFailedError("The upload returned no file id.")
    with context.capture_api_errors() as errors:
        await context.provider.delete_upload(upload.file_id)
    error = (await _download_upload(context, upload)).error
    if error is None:
        raise ProbeFailedError(
            f"{'; '.join(errors) or 'The request succeeded'}, and the file is still served."
        )
    if error.code not in _MISSING_FILE_CODES:
        raise ProbeFailedError(f"The deletion cannot be confirmed. {_describe_failure(error)}")
    return "The file is no longer served."


def _get_task_id(trial: Trial) -> str:
    return next(iter(trial.accepted_tasks))


def _describe_failure(failure: Failure) -> str:
    return redact_message(f"{failure.code}: {failure.message}")


def _describe_job_error(trial: Trial) -> str:
    if trial.result and trial.result.error:
        return _describe_failure(trial.result.error)
    return redact_message(trial.error_message or "The job ended without an error.")


async def _upload_image(context: ProbeContext) -> tuple[Upload, str]:
    """Upload random pixels, so that the service has no earlier copy. Return the upload and its SHA-256."""
    content = create_noise_png(64)
    file = Reference("probe.png", hashlib.sha256(content).hexdigest(), len(content), "image/png", "png")
    return await context.provider.upload_file(file, content), file.sha256


async def _download_upload(context: ProbeContext, upload: Upload) -> DownloadResult:
    request = DownloadRequest(
        context.store, "upload", [upload.handle], allow_loopback=is_loopback(context.provider.service_url)
    )
    return await download_files(request, Http(context.download_transport))
