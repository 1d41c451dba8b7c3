import hashlib

import pytest

from evolink_flows.core.errors import InputError
from evolink_flows.core.row import Reference, compute_row_hash
from evolink_flows.manifest import media, references
from evolink_flows.storage import open_store
from tests.unit.manifest.helpers import (
    list_issue_messages,
    load_rows,
    load_source,
    make_mp4,
    make_png,
    make_wav,
    write_file,
)

URL = "https://example.com/a.png?signature=s"


def test_row_identity_uses_file_content(tmp_path):
    photo = write_file(tmp_path, make_png(), "photos/a.jpg")
    write_file(tmp_path, make_png(), "moved.png")
    write_file(tmp_path, make_png("blue"), "other.png")
    first, moved, other = load_rows(
        write_file(tmp_path, f"image_urls\nphotos\\a.jpg|{URL}\nmoved.png|{URL}\nother.png|{URL}")
    )
    file = Reference(
        str(photo),
        hashlib.sha256(make_png()).hexdigest(),
        len(make_png()),
        "image/png",
        "png",
        width=4,
        height=4,
        has_transparency=False,
    )
    assert first.input == {"image_urls": ["photos\\a.jpg", URL]}
    assert first.references == {"image_urls": {"photos\\a.jpg": file}}
    assert (
        compute_row_hash("evolink", first)
        == compute_row_hash("evolink", moved)
        != compute_row_hash("evolink", other)
    )


def test_file_is_read_once_for_equivalent_paths(tmp_path, monkeypatch):
    photo, read_locations = write_file(tmp_path, make_png(), "a.png"), []
    monkeypatch.setattr(
        references,
        "inspect_media",
        lambda location, stores: read_locations.append(location) or media.inspect_media(location, stores),
    )
    assert len(load_rows(write_file(tmp_path, f"image_urls\na.png\n./a.png\n{photo}\na.png"))) == 4
    assert read_locations == [str(photo)]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("../outside.png", "outside the manifest's directory"),
        ("..\\outside.png", "outside the manifest's directory"),
        ("link.png", "outside the manifest's directory"),
        ("missing.png", "is not a file"),
        (".", "is not a file"),
        ("notes.png", "not an image, video or audio file"),
        ("empty.png", "empty file"),
        ("large.png", "larger than"),
        ("file:///a.png", "not an https:// URL"),
        ("x" * 5000, "not a usable path"),
    ],
    ids=lambda value: value[:20],
)
def test_only_media_inside_the_directory_is_accepted(tmp_path, monkeypatch, cell, message):
    monkeypatch.setattr(media, "MAX_REFERENCE_BYTES", 1000)
    directory = tmp_path / "job"
    for name, content in {
        "notes.png": "BMW sales, private",
        "empty.png": "",
        "large.png": make_png() * 50,
    }.items():
        write_file(directory, content, name)
    (directory / "link.png").symlink_to(write_file(tmp_path, make_png(), "outside.png"))
    manifest = load_source(write_file(directory, f"id,image_start\nbad,{cell}\ngood,{URL}"))
    (issue,) = manifest.issues
    assert (issue.line, issue.id, issue.column) == (2, "bad", "image_start")
    assert message in issue.message
    assert [row.id for row in manifest.rows] == ["good"]


def test_references_resolve_in_mixed_lists_and_objects(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_file(tmp_path, make_png(), "a.png")
    write_file(tmp_path, make_wav(1), "a.wav")
    source = {"audio_references": "voice-1|a.wav", "model_params.mask": {"url": "a.png", "mode": "add"}}
    assert load_rows([source])[0].replace_references(lambda file: file.media_type) == {
        "audio_references": ["voice-1", "audio/x-wav"],
        "model_params": {"mask": {"url": "image/png", "mode": "add"}},
    }


@pytest.mark.parametrize(
    ("cells", "seconds"),
    [
        ({"audio_url": "a.wav", "image_urls": URL}, 1.5),
        ({"video_urls": "a.mp4|b.mp4", "audio_url": "a.wav"}, 6.5),
        ({"video_url": "a.mp4", "media_seconds": "9"}, 9),
        ({"video_urls": "a.mp4|https://example.com/b.mp4"}, None),
        ({"audio_url": "a.aac"}, None),
    ],
)
def test_media_seconds_is_measured(tmp_path, monkeypatch, cells, seconds):
    monkeypatch.chdir(tmp_path)
    files = {
        "a.wav": make_wav(1.5),
        "a.mp4": make_mp4(2.5),
        "b.mp4": make_mp4(4),
        "a.aac": b"\xff\xf1\x50\x40" + bytes(900),
    }
    for name, content in files.items():
        write_file(tmp_path, content, name)
    assert load_rows([cells])[0].media_seconds == seconds


def test_s3_manifest_resolves_references_under_its_prefix(bucket):
    store = open_store(bucket)
    store.write("job/clips/a.mp4", make_mp4(3))
    store.write("elsewhere.png", make_png())
    cells = ["clips\\a.mp4", f"{bucket}/elsewhere.png", "../elsewhere.png", "missing.png"]
    store.write("job/rows.csv", "\n".join(["video_url", *cells]).encode())
    manifest = load_source(f"{bucket}/job/rows.csv")
    assert [(row.files[0].location, row.media_seconds) for row in manifest.rows] == [
        (f"{bucket}/job/clips/a.mp4", 3),
        (f"{bucket}/elsewhere.png", None),
    ]
    outside, missing = manifest.issues
    assert "outside the manifest's directory" in outside.message
    assert "no such object" in missing.message
    assert "not a usable path" in list_issue_messages([{"video_url": bucket}])[0]


def test_unreachable_store_raises_one_error(monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "no-such-profile")
    with pytest.raises(InputError, match="no-such-profile"):
        load_source([{"image_urls": f"s3://photos/{number}.png"} for number in range(40)])
