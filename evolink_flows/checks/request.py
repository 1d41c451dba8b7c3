"""Derive what the built-in checks expect from a row's input."""

from collections.abc import Iterable
from dataclasses import dataclass

from evolink_flows.core.row import Kind, Row
from evolink_flows.core.vendor import ExpectedResult, Vendor

ASPECT_RATIO_TOLERANCE = 0.05
DURATION_TOLERANCE = 0.1
MIN_DURATION_TOLERANCE_SECONDS = 1.0


@dataclass(frozen=True)
class CheckRequest:
    """What the built-in checks expect of the files of one task."""

    kind: Kind | None = None
    """The media kind of the task's main result. None if it is not known, or if the result is text."""
    raw_format: str | None = None
    """The extension of a requested format that has no header, such as `pcm`."""
    aspect_ratio: float | None = None
    """Width divided by height."""
    duration_seconds: float | None = None
    skipped: frozenset[str] = frozenset()
    """Names of the checks that do not run."""
    has_source: bool = False
    """The input includes an image or a video, whose shape a video result may keep."""
    is_edit: bool = False
    """The result may keep the shape and the duration of its source."""
    may_be_longer: bool = False
    """The result may include a source video, as an extension does."""

    @property
    def has_expectations(self) -> bool:
        return self.aspect_ratio is not None or self.duration_seconds is not None


def build_check_request(
    vendor: Vendor, row: Row, kind: Kind | None = None, skipped: Iterable[str] = ()
) -> CheckRequest:
    """Return the expectations for `row`, whose model makes `kind`. A check named in `skipped` has none."""
    expected, skipped = vendor.describe_result(row, kind), frozenset(skipped)
    if expected.may_be_blank:
        skipped |= {"blank"}
    if expected.is_raw:
        skipped |= {"decode", "blank", "duration"}  # Raw samples can start with any format's signature.
    return CheckRequest(
        kind=expected.kind,
        raw_format=expected.extension if expected.is_raw else None,
        aspect_ratio=None if "aspect_ratio" in skipped else expected.aspect_ratio,
        duration_seconds=None if "duration" in skipped else expected.duration_seconds,
        skipped=skipped,
        has_source=expected.has_source,
        is_edit=expected.is_edit,
        may_be_longer=expected.may_be_longer,
    )


def get_duration_bound(expected: ExpectedResult) -> float | None:
    """Return the longest duration in seconds that the `duration` check accepts, or None without a limit."""
    if expected.duration_seconds is None or expected.may_be_longer:
        return None
    return expected.duration_seconds + get_duration_tolerance(expected.duration_seconds)


def get_duration_tolerance(duration_seconds: float) -> float:
    return max(MIN_DURATION_TOLERANCE_SECONDS, duration_seconds * DURATION_TOLERANCE)
