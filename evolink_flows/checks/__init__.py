"""Judges results: the built-in checks, and the user's own."""

from evolink_flows.checks.inspection import check_files
from evolink_flows.checks.outcomes import BUILT_IN_CHECKS, merge_outcomes
from evolink_flows.checks.request import CheckRequest, build_check_request, get_duration_bound
from evolink_flows.checks.user_checks import CheckResult, Generation, run_user_checks

__all__ = [
    "BUILT_IN_CHECKS",
    "CheckRequest",
    "CheckResult",
    "Generation",
    "build_check_request",
    "check_files",
    "get_duration_bound",
    "merge_outcomes",
    "run_user_checks",
]
