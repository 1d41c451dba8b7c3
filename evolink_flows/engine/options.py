"""The options of a job, declared and validated once. The flows and the CLI derive their parameters from them."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Annotated, Any

from evolink_flows.core.clock import HOUR
from evolink_flows.core.errors import InputError
from evolink_flows.core.money import Currency
from evolink_flows.core.option import Command, Option, select_values
from evolink_flows.core.plan import QUOTE_TTL_SECONDS
from evolink_flows.engine.check_names import validate_recheck_names
from evolink_flows.manifest import ManifestOptions
from evolink_flows.pipeline import (
    FunctionRegistry,
    JobInput,
    StepOptions,
    load_functions,
    load_job_input,
    parse_matrix,
)
from evolink_flows.providers import get_vendor
from evolink_flows.storage import AwsSettings

MAX_IN_FLIGHT = 10_000
_PLAN_AND_RUN: tuple[Command, ...] = ("plan", "run")
_RUN_AND_COLLECT: tuple[Command, ...] = ("run", "collect")

type Amount = float | str | None


@dataclass(frozen=True)
class Limits:
    max_cost: int | None
    auto_approve: int | None
    monthly_allowance: int | None


@dataclass(frozen=True)
class Options:
    """Amounts are in dollars, or in credits for Morphic."""

    manifest: ManifestOptions = field(default_factory=ManifestOptions)
    max_cost: Annotated[
        Amount,
        Option(
            "Max cost (USD)",
            "Refuse a quote above this amount: dollars, or credits for Morphic.",
            commands=_PLAN_AND_RUN,
            flow_name="max_cost_usd",
            form_type=float | None,
            metavar="USD",
        ),
    ] = None
    yes: Annotated[
        bool,
        Option(
            "Approve without asking",
            "Approve without asking. The limit is `max_cost` if given, else the quote's maximum.",
            short_flag="-y",
        ),
    ] = False
    auto_approve: Annotated[
        Amount,
        Option(
            "Approve automatically up to (USD)",
            "Approve quotes up to this amount, unless they replace many rows.",
            flow_name="auto_approve_usd",
            form_type=float | None,
            metavar="USD",
        ),
    ] = None
    monthly_allowance: Annotated[
        Amount,
        Option(
            "Monthly allowance (USD)",
            "The most that automatic approvals may spend at this destination in a month.",
            flow_name="monthly_allowance_usd",
            form_type=float | None,
            metavar="USD",
        ),
    ] = None
    approval_hours: Annotated[
        float,
        Option("Hours to wait for approval", "The quote expires after this; at most 24.", is_flow_only=True),
    ] = QUOTE_TTL_SECONDS / HOUR
    pilot: Annotated[
        int | None,
        Option(
            "Pilot rows",
            "Generate this many sample rows, show them, then ask again for the rest.",
            commands=_PLAN_AND_RUN,
            metavar="N",
        ),
    ] = None
    only: Annotated[
        Sequence[str],
        Option(
            "Only these rows",
            "Run the rows whose id matches a glob, and leave the destination's other rows as they are.",
            commands=_PLAN_AND_RUN,
            flag="--only",
            metavar="PATTERN",
        ),
    ] = ()
    max_in_flight: Annotated[
        int,
        Option("Max in flight", "The most generations that are paid for and not yet stored.", metavar="N"),
    ] = 100
    max_failed: Annotated[
        int | str,
        Option(
            "Max failed",
            "Unpaid failures that still count as success: 20, or 2%.",
            commands=_RUN_AND_COLLECT,
            metavar="N",
        ),
    ] = 0
    timeout: Annotated[
        float | None,
        Option(
            "Timeout (seconds)",
            "Stop and report after this long. Otherwise each generation gets two hours.",
            commands=_RUN_AND_COLLECT,
            metavar="SECONDS",
        ),
    ] = None
    prices: Annotated[
        str | Mapping[str, float] | None,
        Option(
            "Own prices",
            "Your own price per model, for what the service cannot price.",
            commands=_PLAN_AND_RUN,
            metavar="FILE",
        ),
    ] = None
    presign: Annotated[
        bool, Option("Presign references", "Send s3:// references as signed URLs instead of uploading them.")
    ] = False
    aws: AwsSettings | None = None
    pipeline: Annotated[
        Any,
        Option(
            "Pipeline",
            "The steps to run for each row: a YAML or JSON file, local or s3://.",
            commands=_PLAN_AND_RUN,
            form_type=str | dict[str, Any] | None,
            metavar="FILE",
        ),
    ] = None
    """A path, an `s3://` URL, a dict or a `Pipeline`."""
    matrix: Annotated[
        Mapping[str, Sequence[Any]],
        Option(
            "Matrix",
            "Generate each row with each of these values of an input, or of the model.",
            commands=_PLAN_AND_RUN,
            metavar="NAME=A,B",
            parse_flags=parse_matrix,
        ),
    ] = field(default_factory=dict)
    candidates: Annotated[
        int,
        Option(
            "Candidates",
            "The number of results to generate for each row.",
            commands=_PLAN_AND_RUN,
            metavar="N",
        ),
    ] = 1
    max_attempts: Annotated[
        int,
        Option(
            "Max attempts",
            "The most paid attempts for a generation whose results fail their checks.",
            commands=_PLAN_AND_RUN,
            metavar="N",
        ),
    ] = 1
    fallback_models: Annotated[
        Sequence[str],
        Option(
            "Fallback models",
            "Models to use, in order, when a row's own model fails.",
            commands=_PLAN_AND_RUN,
            flag="--fallback-model",
            metavar="MODEL",
        ),
    ] = ()
    checks: Annotated[
        Sequence[str | Callable[..., Any]],
        Option(
            "Checks",
            "Your own checks of each result, as module:function.",
            commands=_PLAN_AND_RUN,
            form_type=list[str] | None,
            flag="--check",
            metavar="FUNCTION",
        ),
    ] = ()
    skip_checks: Annotated[
        Sequence[str],
        Option(
            "Skipped checks",
            "Built-in checks to turn off, such as blank, or input.NAME for the limits on that input.",
            commands=_PLAN_AND_RUN,
            flag="--skip-check",
            metavar="NAME",
        ),
    ] = ()
    recheck: Annotated[
        Sequence[str],
        Option(
            "Checks to run again",
            "Run a check again on the stored results, before the quote: a built-in one, or your own.",
            flag="--recheck",
            metavar="NAME",
        ),
    ] = ()

    def __post_init__(self) -> None:
        if not 1 <= self.max_in_flight <= MAX_IN_FLIGHT:
            raise InputError(
                f"`max_in_flight` must be from 1 to {MAX_IN_FLIGHT:,}, got {self.max_in_flight}."
            )
        if self.pilot is not None and self.pilot < 1:
            raise InputError(f"`pilot` must be 1 or more, got {self.pilot}.")
        if self.timeout is not None and not self.timeout > 0:
            raise InputError(f"`timeout` must be a number of seconds above 0, got {self.timeout}.")
        if not 0 < self.approval_hours * HOUR <= QUOTE_TTL_SECONDS:
            raise InputError(f"`approval_hours` must be above 0 and at most 24, got {self.approval_hours}.")
        self.compute_max_failures(0)
        self.parse_limits(Currency.UC)

    def parse_limits(self, currency: Currency) -> Limits:
        amounts = {name: getattr(self, name) for name in ("max_cost", "auto_approve", "monthly_allowance")}
        return Limits(
            *(
                None if value is None else currency.parse_amount(value, label=f"`{name}`")
                for name, value in amounts.items()
            )
        )

    def compute_max_failures(self, generation_count: int) -> int:
        text = str(self.max_failed).replace(" ", "")
        if text.isdecimal():
            return int(text)
        if re.fullmatch(r"\d+(\.\d+)?%", text) and (percent := Fraction(text[:-1])) <= 100:
            return math.floor(generation_count * percent / 100)
        raise InputError(f"`max_failed` must be a number of rows or a share, such as 20 or 2%, got {text!r}.")

    def load_input(self, source: Any, vendor: str) -> JobInput:
        """Blocks."""
        if isinstance(source, JobInput):
            return source
        job_input = load_job_input(
            source, self.pipeline, self.manifest, self._step_options, vendor=get_vendor(vendor), aws=self.aws
        )
        validate_recheck_names(job_input.spec, self.recheck_names)
        only = [self.only] if isinstance(self.only, str) else self.only
        return replace(job_input, only=only, is_partial=True) if only else job_input

    @property
    def recheck_names(self) -> Sequence[str]:
        return [self.recheck] if isinstance(self.recheck, str) else self.recheck

    def load_functions(self) -> FunctionRegistry:
        """Import the user's checks and scoring functions without reading the table. Blocks."""
        return load_functions(self.pipeline, self._step_options, self.aws)

    @property
    def _step_options(self) -> StepOptions:
        return StepOptions(
            self.matrix,
            self.candidates,
            self.max_attempts,
            self.fallback_models,
            self.checks,
            self.skip_checks,
        )


def build_options(values: Mapping[str, Any]) -> Options:
    """Build `Options` from one flat mapping by option name. Other keys are ignored."""
    return Options(
        ManifestOptions(**select_values(ManifestOptions, values)), **select_values(Options, values)
    )
