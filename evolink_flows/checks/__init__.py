"""Output checks and thumbnails. Pillow and PyAV are imported only when a file is inspected."""

from evolink_flows.checks.inspection import Inspection, inspect_file
from evolink_flows.checks.outcomes import BUILT_IN_CHECKS, merge_outcomes
from evolink_flows.checks.request import CheckRequest, build_check_request, get_duration_bound
from evolink_flows.checks.thumbnails import build_thumbnail_key, create_thumbnail, needs_thumbnail
from evolink_flows.checks.user_checks import CheckResult, Generation, run_user_checks

__all__ = [
    "BUILT_IN_CHECKS",
    "CheckRequest",
    "CheckResult",
    "Generation",
    "Inspection",
    "build_check_request",
    "build_thumbnail_key",
    "create_thumbnail",
    "get_duration_bound",
    "inspect_file",
    "merge_outcomes",
    "needs_thumbnail",
    "run_user_checks",
]
