"""Token-billed models, under rules that charge 1 UC a token so that the amount is the count."""

import pytest

from evolink_flows.providers.evolink.pricing import MediaDurations
from tests.unit.pricing.rules import (
    build_component,
    build_enum,
    build_lookup,
    build_number,
    build_operation,
    build_rule,
    estimate_price,
)

IMAGE_TOKENS = ("image_output_tokens", "image_input_tokens", "text_input_tokens", "text_cached_input_tokens")
VIDEO_TOKENS = ("video_output_tokens", "other_output_tokens", "input_tokens")
TEXT_TOKENS = ("input_tokens", "output_tokens")
SQUARE = {"size": "1024x1024"}
GIF = {"output_format": "gif", "size": "640x368"}
VIDEO = {"video_urls": ["a"], "media_seconds": 4.2}


def price_tokens(model, names, input):
    parameters = [build_number(name, 0, "integer") for name in names]
    return estimate_price(
        build_rule(*(build_component(name, 1) for name in names), parameters=parameters, model=model), **input
    )


@pytest.mark.parametrize(
    ("model", "names", "input", "count"),
    [
        ("gpt-image-2.5-flare", IMAGE_TOKENS, SQUARE | {"quality": "max"}, 7024),
        ("gpt-image-2.5-flare", IMAGE_TOKENS, SQUARE | {"quality": "xhigh", "n": 2}, 2 * 3122),
        # 16 × 1040/1280 is 13 exactly; 16 × 800/1024 is 12.5, which goes to the even 12.
        ("gpt-image-2.5-flare", IMAGE_TOKENS, {"size": "1280x1040", "quality": "low"}, 174),
        ("gpt-image-2.5-flare", IMAGE_TOKENS, {"size": "1024x800", "quality": "low"}, 136),
        ("gpt-image-2.6-flare", IMAGE_TOKENS, {"size": "1:1", "image_urls": ["a.png"]}, 1449 + 1536),
        ("gpt-image-2.6-flare", IMAGE_TOKENS, SQUARE | {"prompt": "abcd12,.风筝é😀"}, 1449 + 10),
        ("gpt-image-2.6-flare", IMAGE_TOKENS, SQUARE | {"prompt": "a\n\tb"}, 1449 + 1),
        ("gpt-image-2.6-flare", IMAGE_TOKENS, {}, 2944),
        ("gpt-image-2", IMAGE_TOKENS, {"size": "4:3", "resolution": "4K", "quality": "low"}, 491),
        ("gpt-image-2.6-flare", IMAGE_TOKENS, {"size": "16:9"}, 845),
        ("gpt-image-2.6-flare", IMAGE_TOKENS, {"size": "1:1", "resolution": "2K", "quality": "low"}, 1668),
        ("gpt-image-2.6-flare", IMAGE_TOKENS, {"size": "3840x2160", "quality": "max"}, 13_342),
        ("gpt-image-2.6-flare", IMAGE_TOKENS, {"output_format": "gif"}, 2073),
        ("gpt-image-2.6-flare", IMAGE_TOKENS, GIF | {"model_params": {"frame_count": 4}}, 1617),
        ("gpt-image-2.6-flare", IMAGE_TOKENS, GIF | {"model_params": {"frame_count": 10}}, 1723),
        ("gemini-omni-flash-video-edit", VIDEO_TOKENS, VIDEO, 10 * 5792 + 1000 + 5 * 5760),
        ("gemini-omni-flash-text-to-video", VIDEO_TOKENS, {"duration": "auto"}, 10 * 5792 + 1000),
        ("gemini-omni-1.1-flash-video-edit", VIDEO_TOKENS, VIDEO, 1000 + 2 * 5 * 17_376),
        (
            "gemini-omni-1.2-flash-video-edit",
            VIDEO_TOKENS,
            VIDEO | {"quality": "360p"},
            1000 + 5 * (1931 + 17_376),
        ),
        ("gemini-omni-1.2-flash-video-extend", VIDEO_TOKENS, VIDEO, 1000 + (3 + 5) * 17_376),
        ("gemini-omni-1.2-flash-video-upscale", VIDEO_TOKENS, VIDEO | {"quality": "4k"}, 5 * 11_584),
        ("gemini-omni-1.1-flash-text-to-video", VIDEO_TOKENS, {"prompt": "a kite, 风筝é😀"}, 18_376 + 11),
        ("qwen-audio-3.1-tts-flash", TEXT_TOKENS, {"prompt": "a/b々"}, 8 + 42),
        (
            "qwen-audio-3.1-tts-flash",
            TEXT_TOKENS,
            {"prompt": "hi", "hot_fix": {"replace": [{"hi": "hello&"}]}},
            112 + 48,
        ),
        ("gpt-image-1.5", IMAGE_TOKENS, {"size": "1024x1536"}, 6240),
        ("gpt-image-1.5", IMAGE_TOKENS, {}, 4160),
        ("gpt-image-1.5", IMAGE_TOKENS, {"image_url": "a.png", "image_urls": ["b.png"]}, 4160 + 2 * 1536),
        ("gemini-3-pro-image-preview", TEXT_TOKENS, {"prompt": "kite"}, 1 + 1000),
        ("gemini-3.1-flash-image-preview", TEXT_TOKENS, {"prompt": "kite"}, 1 + 1000),
        ("gemini-3.1-flash-lite-image", TEXT_TOKENS, {"prompt": "kite"}, 1 + 1000),
        ("gemini-nano-banana-2.1", TEXT_TOKENS, {"prompt": "kite"}, 1 + 1000),
        ("gemini-omni-flash-text-to-video", VIDEO_TOKENS, {"quality": "360p"}, 10 * 5792 + 1000),
        (
            "gemini-omni-1.1-flash-reference-to-video",
            VIDEO_TOKENS,
            {"video_urls": ["a", "b"], "durations": MediaDurations(6.5, (2, 4.5))},
            3 * 5792 + 1000 + 2 * 5 * 17_376,
        ),
        ("gpt-image-1.5", IMAGE_TOKENS, {"size": "3:2", "quality": "low"}, 400),
        ("minimax-h3-image", IMAGE_TOKENS, {"prompt": "kite"}, 4200 + 4001),
        ("minimax-h3-image", TEXT_TOKENS, {"size": "4096x2048", "prompt_extend": False}, 128 * 64),
        (
            "minimax-h3-image-highspeed",
            IMAGE_TOKENS,
            {"quality": "4K", "image_urls": ["a"]},
            16_800 + 10_300 + 4000,
        ),
        ("gemini-omni-1.1-flash-text-to-video", VIDEO_TOKENS, {"prompt": "kite"}, 3 * 5792 + 1000 + 1),
        ("gemini-omni-flash-image-to-video", VIDEO_TOKENS, {"image_urls": ["a"]}, 10 * 5792 + 1000 + 2020),
        (
            "gemini-omni-1.1-flash-reference-to-video",
            VIDEO_TOKENS,
            {"duration": 4, "quality": "360p", "video_urls": ["a"], "media_seconds": 1.2},
            4 * 1931 + 1000 + 2 * 17_376,
        ),
        ("qwen-audio-3.1-tts-flash", TEXT_TOKENS, {"prompt": "hello"}, 7 + 33),
        ("qwen-audio-3.1-tts-flash", TEXT_TOKENS, {"input": "Hi, 风あ", "instruction": "calm"}, 10 + 64),
        ("qwen-audio-3.1-tts-flash", TEXT_TOKENS, {"prompt": "hello", "hot_fix": {"a": 1}}, 7 + 21 + 33),
    ],
)
def test_reserved_tokens(model, names, input, count):
    result = price_tokens(model, names, input)

    assert (result.status, result.amount) == ("token_billed", count)


@pytest.mark.parametrize(
    ("model", "names", "input"),
    [
        ("gpt-image-2.6-flare", IMAGE_TOKENS, SQUARE | {"output_format": "svg"}),
        ("gpt-image-2.5-flare", IMAGE_TOKENS, {"quality": "auto"}),
        ("gpt-image-2.5-flare", ("pixel_tokens",), {}),
        ("gpt-image-1.5", IMAGE_TOKENS, {"size": "auto"}),
        ("gpt-image-3", IMAGE_TOKENS, SQUARE),
        ("gemini-omni-flash-video-edit", VIDEO_TOKENS, {"video_urls": ["a"]}),
        ("gemini-omni-1.2-flash-text-to-video", VIDEO_TOKENS, {"duration": "auto"}),
        ("gemini-omni-flash-reference-to-video", VIDEO_TOKENS, {"video_urls": ["a"]}),
    ],
)
def test_undocumented_token_counts_give_no_price(model, names, input):
    assert price_tokens(model, names, input).status == "needs_input"


@pytest.mark.parametrize(
    ("input", "svg_uc"),
    [
        ({}, 0),
        ({"output_format": "svg"}, 10_000),
        ({"output_format": "svg", "model_params": {"svg_model": "gpt-6-astra"}}, 30_000),
    ],
)
def test_svg_adds_tokens_of_its_text_model(input, svg_uc):
    rates = {"none": 0, "gpt-6.1-terra": 1, "gpt-6-astra": 3}
    svg_tokens = build_operation("add", "svg_input_tokens", "svg_output_tokens")
    names = ("image_output_tokens", "svg_input_tokens", "svg_output_tokens")
    rule = build_rule(
        build_component("image_output_tokens", 1),
        build_component(build_operation("multiply", svg_tokens, build_lookup("svg_model", rates)), 1),
        parameters=[build_enum("svg_model", *rates), *(build_number(name, 0) for name in names)],
        model="gpt-image-2.6-flare",
    )

    price = estimate_price(rule, **SQUARE, **input)

    assert (price.amount, price.assumed) == (1449 + svg_uc, {"quality": "medium", "n": 1})


@pytest.mark.parametrize(
    ("input", "column"),
    [
        ({"size": "16:9"}, "size"),
        ({"size": "2048x2048"}, "size"),
        ({"model_params": {"frame_count": 17}}, "model_params.frame_count"),
    ],
)
def test_gif_frames_must_fit_in_one_image(input, column):
    assert price_tokens("gpt-image-2.6-flare", IMAGE_TOKENS, GIF | input).column == column


def test_model_matching_token_pattern_but_billed_per_call_has_full_price():
    result = estimate_price(build_rule(build_component(1), model="gpt-image-2.5-beta"), size="1000x1000")

    assert (result.status, result.amount, result.assumed) == ("estimated", 1000, None)
