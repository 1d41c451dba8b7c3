"""The quote and the report of `doctor --live`."""

import platform
import sys
from collections import Counter
from typing import Any

from evolink_flows.core import VERSION
from evolink_flows.core.clock import format_timestamp
from evolink_flows.core.text import format_count
from evolink_flows.probes.runner import ProbeReport
from evolink_flows.probes.trial import TrialQuote
from evolink_flows.report.document import Document, UntrustedText


def render_trial_quote(quote: TrialQuote) -> Document:
    format_amount = quote.currency.format_amount
    if quote.price is None or quote.max_amount is None:
        document = Document("Test the service for an unknown price.")
        price = "Its price is unknown, so it needs a limit. The first charge may exceed that limit."
    else:
        document = Document(
            f"Test the service for {format_amount(quote.price)}, or {format_amount(quote.max_amount)} at worst."
        )
        price = f"The price is from {quote.price_source}."
    document.add_paragraph("This buys one generation of ", UntrustedText(quote.model), f". {price}")
    document.add_paragraph(
        "Its request is then sent again. That should be free; at worst it is billed as a second generation."
    )
    document.add_paragraph(
        "Up to two 4 KB images are uploaded for free, and deleted if the service allows it."
    )
    return document


def format_report_header(report: ProbeReport) -> str:
    versions = _get_versions()
    return (
        f"evolink-flows {versions['evolink_flows']}, Python {versions['python']} on {versions['platform']}, "
        f"{format_timestamp(report.created_at)}\n"
        f"Provider {report.provider} at {report.host}{' (the sandbox)' if report.is_sandbox else ''}, "
        f"model {report.model}"
    )


def format_report_footer(report: ProbeReport) -> str:
    counts = Counter(outcome.verdict for outcome in report.outcomes)
    spend, format_amount = report.spend, report.currency.format_amount
    lines = [
        f"{'Interrupted. ' if report.is_interrupted else ''}"
        f"{counts['ok']} passed, {counts['FAIL']} failed, {counts['skip']} skipped."
    ]
    if spend.charged or not spend.unsettled_count:
        lines.append(f"Charged: {format_amount(spend.charged)}.")
    if spend.unsettled_count:
        amount = "an unknown amount" if spend.unsettled is None else format_amount(spend.unsettled)
        lines.append(
            f"May {'also ' if spend.charged else ''}have been charged: {amount}, for "
            f"{format_count(spend.unsettled_count, 'request')} with no reported charge. See the service's dashboard."
        )
    if report.task_ids:
        lines.append(f"Tasks: {', '.join(report.task_ids)}")
    return "\n".join(lines)


def build_report_json(report: ProbeReport) -> dict[str, Any]:
    return {
        "versions": _get_versions(),
        "created_at": format_timestamp(report.created_at),
        "provider": report.provider,
        "host": report.host,
        "sandbox": report.is_sandbox,
        "model": report.model,
        "checks": [
            {
                "check": outcome.probe.name,
                "verdict": outcome.verdict,
                "assumption": outcome.probe.assumption,
                "detail": outcome.observation,
            }
            | ({"consequence": outcome.probe.consequence} if outcome.verdict == "FAIL" else {})
            for outcome in report.outcomes
        ],
        "task_ids": report.task_ids,
        f"charged_{report.currency}": report.spend.charged,
        f"unsettled_{report.currency}": report.spend.unsettled,
        "unsettled_count": report.spend.unsettled_count,
        "interrupted": report.is_interrupted,
    }


def _get_versions() -> dict[str, str]:
    return {
        "evolink_flows": VERSION,
        "python": platform.python_version(),
        "platform": f"{sys.platform} {platform.machine()}",
    }
