"""Mappers for the models whose billed duration differs from the row's `duration` and `media_seconds`."""

import functools
import math
import operator
from collections.abc import Callable
from fractions import Fraction

from evolink_flows.providers.evolink.pricing.errors import UnpricedError
from evolink_flows.providers.evolink.pricing.request import Mapper, Missing, Provided, Request, Source

OUTPUT_DURATIONS = ("duration", "duration_seconds", "output_seconds")
MISSING_MEDIA_SECONDS = Missing("The price depends on the duration of the input media. Set media_seconds.")

type Rounder = Callable[[float], float]


def map_media_seconds(names: tuple[str, ...], convert: Rounder = float) -> Mapper:
    """Return a mapper that sets the parameters in `names` to `convert(media_seconds)`."""

    def map_parameters(request: Request) -> dict[str, Source]:
        seconds = request.durations.total
        source = MISSING_MEDIA_SECONDS if seconds is None else Provided(convert(seconds), "media_seconds")
        return dict.fromkeys(names, source)

    return map_parameters


OUTPUT_FOLLOWS_INPUT = map_media_seconds(OUTPUT_DURATIONS)


def map_input_videos(max_seconds: int, round_video: Rounder = float, round_total: Rounder = float) -> Mapper:
    """Return a mapper for a model that reserves `max_seconds` for several videos unless each is measured."""

    def map_parameters(request: Request) -> dict[str, Source]:
        if videos := _list_video_durations(request):
            total, first = _add_in_order([round_video(video) for video in videos]), videos[0]
        elif request.video_count > 1:
            # A stated total above `max_seconds` is kept, so that the rule rejects it.
            total = first = max(max_seconds, request.durations.total or 0)
        else:
            return {}
        return {
            "input_seconds": Provided(round_total(total), "media_seconds"),
            "first_input_video_seconds": Provided(round_total(first), "media_seconds"),
        }

    return map_parameters


def round_to_milliseconds(seconds: float) -> float:
    return round(seconds, 3)


def round_up_to_seconds(seconds: float) -> float:
    return math.ceil(round(seconds, 6))


def round_muse_video(seconds: float) -> float:
    """Up to 0.1 s above a whole second is not billed."""
    return round_up_to_seconds(seconds - 0.1)


def add_omnihuman_margin(seconds: float) -> float:
    """The video may be one second longer than the audio."""
    return (round_up_to_seconds(seconds * 10) + 10) / 10


def map_seedance_sum(request: Request, *, is_edit: bool) -> dict[str, Source]:
    """EvoLink rounds a sum of floats up to 0.1 s, so videos of 4.4 s and 2.4 s can be billed as 6.9 s."""
    videos = request.durations.videos
    if len(videos) < 2:
        return {}
    output_seconds = videos[0] if is_edit else request.values.get("duration", 5)
    input_seconds = _add_in_order(list(videos))
    if type(output_seconds) not in (int, float) or not 0 < output_seconds < input_seconds:
        return {}
    billed = Fraction(math.ceil((output_seconds + input_seconds) * 10), 10) - Fraction(str(output_seconds))
    return {"input_seconds": Provided(float(billed), "media_seconds")}


def map_kling_edit_videos(request: Request) -> dict[str, Source]:
    """The edited video and the reference videos have separate parameters."""
    if not request.count_files("reference_video_urls"):
        return {"reference_video_seconds": Provided(0, "reference_video_urls")}
    if not (videos := request.durations.videos):
        raise UnpricedError(
            "The price depends on the duration of each video. Use your own files, which are measured."
        )
    reference_seconds = round_to_milliseconds(sum(videos[1:]))
    return {
        "input_seconds": Provided(videos[0], "media_seconds"),
        "reference_video_seconds": Provided(reference_seconds, "reference_video_urls", is_surcharge=True),
    }


def _list_video_durations(request: Request) -> tuple[float, ...]:
    """Return the duration of each input video, or nothing if any is unknown."""
    durations = request.durations
    return (durations.total,) if request.video_count == 1 and durations.total else durations.videos


def _add_in_order(values: list[float]) -> float:
    """Unlike `sum`, keep the rounding error of each addition, as EvoLink does."""
    return functools.reduce(operator.add, values)
