"""Extraction of URLs and inline outputs from EvoLink's tasks."""

import json

from evolink_flows.providers.evolink.outputs import MAX_SEGMENTS, MAX_TEXT_LENGTH
from evolink_flows.providers.evolink.responses import parse_rest_task

HOST = "https://media.example"


def parse_task(**fields):
    return parse_rest_task({"status": "completed", **fields})


def test_every_url_but_a_stream_or_text_is_a_result_and_media_comes_first():
    record = {
        "source_subtitles": [{"format": "vtt", "url": f"{HOST}/a.vtt?sig=1"}],
        "stream_audio_url": f"{HOST}/stream",
        "title": f"{HOST}/title",
        "video_url": f"{HOST}/a.mp4",
    }
    status = parse_task(results=[f"{HOST}/a.mp3"], result_data=[record])
    assert (status.urls, status.outputs) == (
        [f"{HOST}/{name}" for name in ("a.mp3", "a.mp4", "a.vtt?sig=1")],
        [],
    )


def test_text_has_no_url_query_or_password():
    text = "See https://ada:secret@media.example/a?x=secret and sing"
    status = parse_task(model="music-lyrics", result_data={"lyrics": text, "words": [{"text": text}]})
    assert (status.urls, status.is_final_without_files) == ([], True)
    assert status.outputs[0]["lyrics"] == f"See {HOST}/a and sing"
    assert "secret" not in json.dumps(status.outputs)


def test_text_is_bounded_across_records_and_marked():
    (first, second) = parse_task(result_data=[{"words": [{"text": "x" * 50}] * 5_000}] * 2).outputs
    assert (len(first["words"]), first["truncated"], second) == (
        MAX_SEGMENTS,
        True,
        {"words": [], "truncated": True},
    )
    assert sum(len(word["text"]) for word in first["words"]) == MAX_TEXT_LENGTH


def test_only_a_text_task_is_final_with_text_alone():
    status = parse_task(type="text", results=["A red kite."])
    assert (status.urls, status.outputs, status.is_final_without_files) == (
        [],
        [{"text": "A red kite."}],
        True,
    )
    assert not parse_task(
        type="audio", model="tts", result_data={"text": "A red kite."}
    ).is_final_without_files
