"""The built-in checks that need only a task's files: all but `duplicate`."""

from collections.abc import Iterator, Sequence

from evolink_flows.checks.outcomes import merge_outcomes
from evolink_flows.checks.request import ASPECT_RATIO_TOLERANCE, CheckRequest, get_duration_tolerance
from evolink_flows.core.result import CheckOutcome
from evolink_flows.core.row import Kind
from evolink_flows.media import TEXT_EXTENSIONS, CorruptMediaError, MediaInfo

_ROUNDING_MARGIN = 1e-9
_KIND_NAMES: frozendict[Kind, str] = frozendict({"video": "a video", "audio": "audio", "image": "an image"})
"""In the order in which a task's main result is looked for."""
_BLANK_REASONS = frozendict(
    image="The image is one flat colour.", video="The video is one flat colour.", audio="The audio is silent."
)


def check_files(files: Sequence[MediaInfo], request: CheckRequest) -> tuple[CheckOutcome, ...]:
    """Return one outcome for each check that applies. Covers, last frames and subtitles are not checked."""
    kinds = {info.format.kind for info in files}
    main_kind = request.kind if request.kind and request.kind in kinds else None
    main_kind = main_kind or next((kind for kind in _KIND_NAMES if kind in kinds), None)
    outcomes = merge_outcomes(
        _check_file(info, request)
        for info in files
        if info.format.kind in (main_kind, None) and info.format.extension not in TEXT_EXTENSIONS
    )
    if request.kind and files:
        outcomes += (_check_kind(files, request.kind),)
    return tuple(outcome for outcome in outcomes if outcome.name not in request.skipped)


def _check_file(info: MediaInfo, request: CheckRequest) -> Iterator[CheckOutcome]:
    kind = info.format.kind
    yield _check_decode(info)
    if kind:
        yield _check_blank(info, kind)
    if request.aspect_ratio is not None and kind != "audio":
        may_keep_source_shape = request.is_edit or (request.has_source and kind == "video")
        yield _check_aspect_ratio(info, request.aspect_ratio, may_keep_source_shape)
    if request.duration_seconds is not None and kind != "image":
        yield _check_duration(info, request.duration_seconds, request)
    if info.picture_seconds and info.duration_seconds:
        yield from _check_picture_duration(info.picture_seconds, info.duration_seconds, request)


def _check_kind(files: Sequence[MediaInfo], expected: Kind) -> CheckOutcome:
    if any(info.format.kind == expected or (expected == "audio" and info.has_sound) for info in files):
        return CheckOutcome("kind", "passed")
    if any(not info.format.kind and info.format.extension not in TEXT_EXTENSIONS for info in files):
        return CheckOutcome("kind", "unchecked", reason="A file's format is not a known media format.")
    kind, extension = files[0].format.kind, files[0].format.extension
    actual = _KIND_NAMES[kind] if kind else "text"
    reason = f"The result is {actual} ({extension}), but {_KIND_NAMES[expected]} was requested."
    return CheckOutcome("kind", "failed", reason=reason)


def _check_decode(info: MediaInfo) -> CheckOutcome:
    if isinstance(info.error, CorruptMediaError):
        reason = f"The file does not decode as {info.format.extension}: {info.error}."
        return CheckOutcome("decode", "failed", reason=reason)
    if info.error:
        return CheckOutcome("decode", "unchecked", reason=str(info.error))
    return CheckOutcome("decode", "passed")


def _check_blank(info: MediaInfo, kind: Kind) -> CheckOutcome:
    if info.is_blank is None:
        return CheckOutcome("blank", "unchecked", reason="The content was not fully decoded.")
    if info.is_blank:
        return CheckOutcome("blank", "failed", reason=_BLANK_REASONS[kind])
    return CheckOutcome("blank", "passed")


def _check_aspect_ratio(info: MediaInfo, expected: float, may_keep_source_shape: bool) -> CheckOutcome:
    width, height = info.width, info.height
    if not (width and height):
        return CheckOutcome("aspect_ratio", "unchecked", reason="The dimensions could not be read.")
    if abs(width / height / expected - 1) <= ASPECT_RATIO_TOLERANCE + _ROUNDING_MARGIN:
        return CheckOutcome("aspect_ratio", "passed")
    reason = f"The result is {width}x{height} ({width / height:.2f}:1), but {expected:.2f}:1 was requested."
    if may_keep_source_shape:
        return CheckOutcome("aspect_ratio", "unchecked", reason=f"{reason} It may have its source's shape.")
    return CheckOutcome("aspect_ratio", "failed", reason=reason)


def _check_duration(info: MediaInfo, expected: float, request: CheckRequest) -> CheckOutcome:
    if (actual := info.duration_seconds) is None:
        return CheckOutcome("duration", "unchecked", reason="The duration could not be read.")
    if abs(actual - expected) <= get_duration_tolerance(expected) + _ROUNDING_MARGIN:
        return CheckOutcome("duration", "passed")
    reason = f"The duration is {actual:g} s, but {expected:g} s was requested."
    if request.may_be_longer and (actual > expected or request.is_edit):
        return CheckOutcome(
            "duration", "unchecked", reason=f"{reason} It may depend on the source's duration."
        )
    return CheckOutcome("duration", "failed", reason=reason)


def _check_picture_duration(
    picture_seconds: float, total_seconds: float, request: CheckRequest
) -> Iterator[CheckOutcome]:
    if total_seconds - picture_seconds > get_duration_tolerance(total_seconds) + _ROUNDING_MARGIN:
        reason = f"The picture lasts {picture_seconds:g} s, but the sound lasts {total_seconds:g} s."
        # An edit may keep the streams of its source.
        yield CheckOutcome("duration", "unchecked" if request.is_edit else "failed", reason=reason)
