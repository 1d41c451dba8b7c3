"""Find what a vendor's model reference excludes, so that it is neither quoted nor sent."""

import itertools
from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from evolink_flows.core.pipeline import StepSpec
from evolink_flows.core.row import Row
from evolink_flows.core.validation import ValidationIssue
from evolink_flows.core.vendor import ExpectedResult, Vendor
from evolink_flows.manifest.file_inputs import list_unread_paths
from evolink_flows.manifest.table import quote_value


def find_own_issue(
    vendor: Vendor,
    step: StepSpec,
    planned: Row,
    row: Row,
    expected: Mapping[str, ExpectedResult],
    *,
    validates_values: bool,
    is_simulated: bool,
) -> ValidationIssue | None:
    """Validate what the table and the pipeline determine. `row` is `planned` with placeholders for its parents."""
    # Tests against a simulated service use miniatures.
    issues = [*_iter_corrupt_file_issues(planned), *vendor.iter_file_issues(row, expected, is_simulated)]
    if validates_values:
        # A placeholder stands in for a parent's number or id, so its value says nothing.
        issues[:0] = [
            issue
            for issue in vendor.iter_value_issues(row)
            if issue.column in vendor.file_inputs
            or all(binding.column != issue.column for binding in planned.bindings)
        ]
    for name, text in list_unread_paths(row, vendor):
        message = (
            f"{quote_value(text)} is not an image, video or audio file in the manifest's directory or in S3."
        )
        issues.append(ValidationIssue(message, column=name))
    return _select_issue(vendor, step, issues) if issues else None


def find_parent_issue(vendor: Vendor, step: StepSpec, planned: Row, row: Row) -> str | None:
    """Return a message if `row`, which is `planned` with its parents' results, has one that its model excludes."""
    bound = {binding.column for binding in planned.bindings}
    # Only a simulated service returns a result below a model's minimum size.
    issues = itertools.chain(vendor.iter_value_issues(row), vendor.iter_file_issues(row, {}, True))
    if issue := _select_issue(vendor, step, (issue for issue in issues if issue.column in bound)):
        return f"{row.model} does not accept the result of its parent in {issue.column}: {issue.message}"
    return None


def _iter_corrupt_file_issues(row: Row) -> Iterator[ValidationIssue]:
    for column, files in (row.references or {}).items():
        for text, file in files.items():
            if file.decode_error:
                message = (
                    f"{quote_value(text)} does not decode as {file.extension}: {file.decode_error}. "
                    "Replace it with a complete copy, or export it again."
                )
                yield ValidationIssue(message, column=column)


def _select_issue(
    vendor: Vendor, step: StepSpec, issues: Iterable[ValidationIssue]
) -> ValidationIssue | None:
    for issue in issues:
        if (check := f"input.{issue.column}") not in step.skip_checks:
            advice = f"If {vendor.title} accepts it now, add {check} to `skip_checks`."
            return replace(issue, message=f"{issue.message} {advice}")
    return None
