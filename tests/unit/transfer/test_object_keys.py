import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evolink_flows.transfer.object_keys import (
    build_media_key,
    build_media_stem,
    parse_file_index,
    parse_media_stems,
)


@settings(derandomize=True, max_examples=200, database=None, deadline=None)
@given(st.text(max_size=300) | st.sampled_from(["..", "../../x", "a/b", "CON", "图" * 500, "-rf", " "]))
def test_any_id_gives_a_safe_key_that_parses_back(generation_id):
    stem = build_media_stem(generation_id, "key/0")
    name = stem.removeprefix("media/")
    assert len(name.encode()) <= 120
    assert all(character.isalnum() or character in "_-" for character in name)
    assert stem.casefold() != build_media_stem(generation_id.swapcase(), "key/1").casefold()
    for file_index in 0, 1, 2, 11:
        key = build_media_key(stem, file_index, "png")
        assert parse_file_index(stem, key) == file_index
        assert stem in parse_media_stems(key)


@pytest.mark.parametrize(
    "key",
    [
        "media/photo-20270101.png",
        "media/photo-20270101-2.png",
        "media/photo.png",
        "media/photo-0123abcd",
        "media/photo-0123abcd-1.png",
        "media/my photo-0123abcd.png",
        "media/old/photo-0123abcd.png",
        "photo-0123abcd.png",
    ],
)
def test_key_outside_the_naming_pattern_has_no_stem(key):
    assert parse_media_stems(key) == ()
