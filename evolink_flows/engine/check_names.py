"""Match the names that `recheck` gives to the checks of a pipeline."""

from collections.abc import Sequence

from evolink_flows.checks import BUILT_IN_CHECKS
from evolink_flows.core.errors import InputError
from evolink_flows.core.pipeline import PipelineSpec, StepSpec
from evolink_flows.manifest.table import quote_value
from evolink_flows.pipeline.origin import suggest_name


def match_checks(step: StepSpec, names: Sequence[str]) -> list[str]:
    """A name may omit the module of a function, and the suffix that tells lambdas and partials apart."""
    return [check for check in _list_checks(step) if not _list_spellings(check).isdisjoint(names)]


def validate_recheck_names(spec: PipelineSpec, names: Sequence[str]) -> None:
    checks = dict.fromkeys(check for step in spec.steps.values() for check in _list_checks(step))
    spellings = sorted(set().union(*map(_list_spellings, checks)))
    for name in names:
        if name not in spellings:
            is_skipped = any(name in step.skip_checks for step in spec.steps.values())
            advice = "Remove it from `skip_checks`." if is_skipped else suggest_name(name, spellings)
            raise InputError(f"`recheck` names {quote_value(name)}, which is no check of this run. {advice}")


def _list_checks(step: StepSpec) -> list[str]:
    return [name for name in (*BUILT_IN_CHECKS, *step.function_names) if name not in step.skip_checks]


def _list_spellings(check: str) -> set[str]:
    module, _, function = check.rpartition(":")
    function = function.partition("-")[0]
    return {check, f"{module}:{function}", function} if module else {check}
