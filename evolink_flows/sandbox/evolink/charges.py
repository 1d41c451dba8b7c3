"""Price components of the catalogue's models. Each has a billing function and a published rule."""

from collections.abc import Callable
from fractions import Fraction

from ..messages import Json
from .model import Component, InputIssue
from .rules import build_constant, build_lookup, build_operation, build_variable

BANANA_QUALITY = {"1K": "1", "2K": "1.5", "4K": "2.25"}
MIDJOURNEY_QUALITY = {"standard": "1", "hd": "1.5"}
MIDJOURNEY_SPEED = {"draft": "1", "fast": "1"}
WAN_QUALITY = {"480p": "1", "720p": "2", "1080p": "4"}
SEEDANCE_QUALITY = {"480p": "0.465", "720p": "1", "1080p": "2.5"}
SEEDANCE_2_0_QUALITY = SEEDANCE_QUALITY | {"4k": "5.1"}
SORA_SECONDS = {"4": "4", "8": "8", "12": "12"}


def build_flat_components(uc: int) -> list[Component]:
    return [Component("request", "request", uc, lambda *_: 1, build_constant(1), uc)]


def build_quality_components(uc: int, multipliers: dict[str, str], default: str) -> list[Component]:
    def compute_quantity(inputs: Json, _media_seconds: Fraction) -> Fraction:
        return Fraction(multipliers[inputs.get("quality", default)])

    return [
        Component("output_image", "request", uc, compute_quantity, build_lookup("quality", multipliers), uc)
    ]


def build_optional_component(
    name: str, unit: str, uc: int, parameter: str, count: Callable[[Json], int]
) -> Component:
    rule = build_variable(parameter)
    return Component(
        name, unit, uc, lambda inputs, _: count(inputs), rule, condition=build_operation("gt", rule, 0)
    )


def build_token_component(name: str, unit: str, uc: int, count: Callable[[Json], int]) -> Component:
    token_count = build_variable(f"{name}_tokens")
    rule, condition = build_operation("divide", token_count, 1000), build_operation("gt", token_count, 0)
    return Component(name, unit, uc, lambda inputs, _: Fraction(count(inputs), 1000), rule, 0, condition)


def build_video_component(
    uc: int, minimum: int, compute_quantity: Callable[[Json, Fraction], Fraction | int], rule: Json
) -> Component:
    return Component("video_output", "output_second", uc, compute_quantity, rule, minimum)


def _get_billed_seconds(inputs: Json) -> int:
    duration: int = inputs.get("duration", 5)
    return 30 if duration == -1 else duration


def build_duration_rule(name: str, automatic_seconds: Json | int = 30) -> Json:
    return build_operation(
        "if", build_operation("eq", build_variable(name), -1), automatic_seconds, build_variable(name)
    )


def build_wan_components(seconds_rule: Json) -> list[Component]:
    def compute_quantity(inputs: Json, media_seconds: Fraction) -> Fraction:
        seconds = _get_billed_seconds(inputs) + (
            min(media_seconds, Fraction(15)) if inputs.get("video_urls") else 0
        )
        return seconds * Fraction(WAN_QUALITY[inputs.get("quality", "720p")])

    return [
        build_video_component(
            25_500,
            51_000,
            compute_quantity,
            build_operation("multiply", seconds_rule, build_lookup("quality", WAN_QUALITY)),
        )
    ]


def list_wan_missing_usage(inputs: Json, has_media_seconds: bool) -> list[str]:
    return ["input_seconds"] if inputs.get("video_urls") and not has_media_seconds else []


def get_content_filter_factor(inputs: Json) -> Fraction:
    return Fraction(1) if inputs.get("content_filter", True) else Fraction("1.1")


def compute_seedance_2_0_quantity(inputs: Json, _media_seconds: Fraction) -> Fraction:
    return _get_billed_seconds(inputs) * Fraction(SEEDANCE_2_0_QUALITY[inputs.get("quality", "720p")])


def compute_seedance_quantity(inputs: Json, _media_seconds: Fraction) -> Fraction:
    quality = "480p" if inputs.get("draft") else inputs.get("quality", "720p")
    return (
        _get_billed_seconds(inputs) * Fraction(SEEDANCE_QUALITY[quality]) * get_content_filter_factor(inputs)
    )


def find_seedance_conflict(inputs: Json) -> InputIssue | None:
    conflict = inputs.get("draft") and inputs.get("quality", "480p") != "480p"
    return ("quality", "must be 480p for a draft") if conflict else None


def count_searches(inputs: Json) -> int:
    return int(inputs.get("model_params", {}).get("web_search", False))


def list_seedance_missing_usage(inputs: Json, _has_media_seconds: bool) -> list[str]:
    return ["search_count"] * count_searches(inputs)
