"""The result of `trace`, for programs and for people."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal

import msgspec

from evolink_flows.core.clock import format_timestamp
from evolink_flows.core.money import Currency
from evolink_flows.core.text import sanitize_line
from evolink_flows.engine.queries.trace import Lineage
from evolink_flows.report.frames import format_text
from evolink_flows.report.results import build_result_cells, build_result_line


@dataclass(frozen=True)
class Provenance:
    """One attempt at a generation. Fields that `results.jsonl` has too mean the same here."""

    id: str
    attempt_id: str
    step: str
    status: str
    model: str
    prompt: str | None
    input: dict[str, Any]
    meta: dict[str, Any]
    task_id: str | None
    submitted_at: str
    files: list[dict[str, Any]]
    checks: list[dict[str, Any]]
    verdict: str | None
    is_superseded: bool
    """A redo or a later attempt has replaced it."""
    references: list[dict[str, str]]
    """The `location` and `sha256` of each file that it took as input."""
    approver: str
    approved_at: str
    approval_note: str
    cost: int
    """The whole task's charge in `currency`, or its reservation unless `is_cost_final`."""
    is_cost_final: bool
    currency: Currency
    parents: list[Provenance]


@dataclass(frozen=True)
class TraceReport:
    sha256: str
    """Of the file that was given."""
    match: Literal["exact", "iptc", "edited"] | None
    """`iptc`: an unchanged copy from `export(iptc=True)`. `edited`: it only has the tag of such a copy."""
    generations: list[Provenance]
    """Every attempt that stored this content. Empty if none did."""

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        heading = {
            None: "No stored file has this content.",
            "exact": "The file equals a stored result.",
            "iptc": "The file is an exported copy of a stored result, with an IPTC tag.",
            "edited": "The file has the tag of an exported copy, but its content has changed since.",
        }[self.match]
        return "\n".join([heading, *(line for each in self.generations for line in _format_lines(each, ""))])


def build_provenance(lineage: Lineage) -> Provenance:
    result, approval = lineage.result, lineage.approval
    cells = build_result_cells(msgspec.json.decode(msgspec.json.encode(build_result_line(result))))
    names = "id attempt_id step status model input meta task_id submitted_at files checks verdict"
    return Provenance(
        **{name: cells[name] for name in names.split()},
        prompt=format_text(cells["prompt"]),
        is_superseded=lineage.is_superseded,
        references=[{"location": each.location, "sha256": each.sha256} for each in result.references],
        approver=approval.approver,
        approved_at=format_timestamp(approval.created_at),
        approval_note=approval.note,
        cost=result.spent,
        is_cost_final=result.charged is not None and not result.provisional,
        currency=result.currency,
        parents=[build_provenance(parent) for parent in lineage.parents],
    )


def _format_lines(provenance: Provenance, indent: str) -> Iterator[str]:
    cost = (
        provenance.currency.format_amount(provenance.cost)
        if provenance.cost or provenance.is_cost_final
        else None
    )
    fields = {
        "Parent" if indent else "Generation": provenance.id,
        "Status": provenance.status + (", superseded" if provenance.is_superseded else ""),
        "Model": provenance.model,
        "Prompt": provenance.prompt,
        "References": ", ".join(each["location"] for each in provenance.references),
        "Submitted": f"{provenance.submitted_at}, task {provenance.task_id}",
        "Approved": f"{provenance.approved_at} by {provenance.approver or 'an unnamed approver'}",
        "Cost": cost if provenance.is_cost_final else f"{cost or 'unknown'} (not final)",
        "Checks": ", ".join(f"{check['name']} {check['status']}" for check in provenance.checks),
        "Verdict": provenance.verdict,
    }
    yield ""
    yield from (f"{indent}{name:<12}{sanitize_line(value)}" for name, value in fields.items() if value)
    for parent in provenance.parents:
        yield from _format_lines(parent, f"{indent}    ")
