"""Runs the built-in checks `decode`, `blank`, `aspect_ratio` and `duration` on one file."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO

from evolink_flows.checks.decoding import measure_file
from evolink_flows.checks.formats import get_media_kind
from evolink_flows.checks.measurement import (
    CorruptMediaError,
    Measurement,
    UnsupportedMediaError,
    describe_exception,
)
from evolink_flows.checks.request import ASPECT_RATIO_TOLERANCE, CheckRequest, get_duration_tolerance
from evolink_flows.checks.thumbnails import is_thumbnail_required
from evolink_flows.core.result import CheckOutcome
from evolink_flows.core.row import Kind
from evolink_flows.core.text import redact_secrets

_ROUNDING_MARGIN = 1e-9


@dataclass(frozen=True)
class Inspection:
    width: int | None = None
    """As displayed, after rotation."""
    height: int | None = None
    duration_seconds: float | None = None
    outcomes: tuple[CheckOutcome, ...] = ()
    """Only the checks that apply to the file."""
    thumbnail: bytes | None = field(default=None, repr=False)


def inspect_file(file: IO[bytes], extension: str, request: CheckRequest) -> Inspection:
    """Measure and check the seekable `file`, and rewind it. Blocks, and never raises for any content."""
    kind = get_media_kind(extension)
    is_ignored = kind == "image" and request.ignores_images
    measurement, error = measure_file(
        file,
        extension,
        decode=not is_ignored and not request.skipped >= {"decode", "blank"},
        thumbnail=is_thumbnail_required(extension, file.seek(0, os.SEEK_END)),
    )
    if measurement.duration_seconds is not None:
        measurement.duration_seconds = round(measurement.duration_seconds, 3)
    if kind == "video" and measurement.is_decoded and measurement.width is None:
        kind = "audio"  # An MP4 or WebM container with no video stream.
    outcomes = () if is_ignored else _run_checks(kind, extension, measurement, error, request)
    return Inspection(
        measurement.width,
        measurement.height,
        measurement.duration_seconds,
        tuple(outcome for outcome in outcomes if outcome.name not in request.skipped),
        measurement.thumbnail,
    )


def _run_checks(
    kind: Kind | None,
    extension: str,
    measurement: Measurement,
    error: Exception | None,
    request: CheckRequest,
) -> Iterator[CheckOutcome]:
    yield _check_decode(extension, measurement, error)
    if kind in ("image", "audio"):
        yield _check_blank(kind, measurement)
    if request.aspect_ratio is not None and kind != "audio":
        may_keep_source_shape = request.is_edit or (request.has_source and kind == "video")
        yield _check_aspect_ratio(measurement, request.aspect_ratio, may_keep_source_shape)
    if request.duration_seconds is not None and kind != "image":
        yield _check_duration(measurement, request.duration_seconds, request)


def _check_decode(extension: str, measurement: Measurement, error: Exception | None) -> CheckOutcome:
    if isinstance(error, CorruptMediaError):
        reason = redact_secrets(f"The file does not decode as {extension}: {error}.")
        return CheckOutcome("decode", "failed", reason=reason)
    if measurement.is_decoded:
        return CheckOutcome("decode", "passed")
    if error is None or isinstance(error, UnsupportedMediaError):
        return CheckOutcome("decode", "unchecked", reason=str(error) if error else None)
    return CheckOutcome("decode", "unchecked", reason=describe_exception(error))


def _check_blank(kind: Kind, measurement: Measurement) -> CheckOutcome:
    if measurement.is_blank is None:
        return CheckOutcome("blank", "unchecked", reason="The content was not fully decoded.")
    if measurement.is_blank:
        reason = "The image is one flat colour." if kind == "image" else "The audio is silent."
        return CheckOutcome("blank", "failed", reason=reason)
    return CheckOutcome("blank", "passed")


def _check_aspect_ratio(
    measurement: Measurement, expected: float, may_keep_source_shape: bool
) -> CheckOutcome:
    width, height = measurement.width, measurement.height
    if not (width and height):
        return CheckOutcome("aspect_ratio", "unchecked", reason="The dimensions could not be read.")
    if abs(width / height / expected - 1) <= ASPECT_RATIO_TOLERANCE + _ROUNDING_MARGIN:
        return CheckOutcome("aspect_ratio", "passed")
    reason = f"The result is {width}x{height} ({width / height:.2f}:1), but {expected:.2f}:1 was requested."
    if may_keep_source_shape:
        return CheckOutcome("aspect_ratio", "unchecked", reason=f"{reason} It may have its source's shape.")
    return CheckOutcome("aspect_ratio", "failed", reason=reason)


def _check_duration(measurement: Measurement, expected: float, request: CheckRequest) -> CheckOutcome:
    if (actual := measurement.duration_seconds) is None:
        return CheckOutcome("duration", "unchecked", reason="The duration could not be read.")
    if abs(actual - expected) <= get_duration_tolerance(expected) + _ROUNDING_MARGIN:
        return CheckOutcome("duration", "passed")
    reason = f"The duration is {actual:g} s, but {expected:g} s was requested."
    if request.may_be_longer and (actual > expected or request.is_edit):
        return CheckOutcome(
            "duration", "unchecked", reason=f"{reason} It may depend on the source's duration."
        )
    return CheckOutcome("duration", "failed", reason=reason)
