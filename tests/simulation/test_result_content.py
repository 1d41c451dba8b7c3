"""Placeholders among equal results, and results that are damaged in transit."""

import io
from dataclasses import replace

import pytest
from PIL import Image, ImageDraw, PngImagePlugin

from evolink_flows.core.clock import DAY, HOUR
from evolink_flows.sandbox.messages import Response
from evolink_flows.transfer import download
from tests.simulation.helpers import assert_stored_once, for_each_provider, make_rows, override_responses
from tests.simulation.simulation import Simulation
from tests.support.jobs import make_image_rows

EDIT_MODEL = "nano-banana-2-lite-beta"


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def encode_card(text="Content blocked", comment=""):
    card, metadata = Image.new("RGB", (160, 160), "grey"), PngImagePlugin.PngInfo()
    ImageDraw.Draw(card).text((20, 70), text, "white")
    metadata.add_text("request", comment)
    card.save(buffer := io.BytesIO(), "PNG", pnginfo=metadata)
    return buffer.getvalue()


def is_download(request):
    return "/media/" in request.url or "/m/" in request.url


def serve_cards(simulation):
    """Give every task the same pixels, with its own metadata."""
    override_responses(
        simulation,
        lambda request: (
            is_download(request)
            and Response(200, {"Content-Type": "image/png"}, encode_card(comment=request.url))
        ),
    )


def damage_downloads(simulation, count):
    """Zero part of the pixel data in the next `count[0]` downloads. The length and the structure stay."""
    handle = simulation.sandbox.handle

    def handle_request(request):
        response = handle(request)
        if is_download(request) and response.status == 200 and count[0]:
            count[0] -= 1
            start = response.body.index(b"IDAT") + 4
            response.body = response.body[:start] + bytes(20) + response.body[start + 20 :]
        return response

    simulation.sandbox.handle = handle_request


def build_edit(row_id, source, prompt="Remove the background"):
    return {"id": row_id, "model": EDIT_MODEL, "prompt": prompt, "image_urls": str(source)}


def write_photo(directory, name):
    (path := directory / f"{name}.png").write_bytes(encode_card(name))
    return path


def test_equal_pixels_for_different_prompts_are_rejected():
    simulation = Simulation()
    serve_cards(simulation)

    assert simulation.run(make_rows(simulation, 3)).counts == {"rejected": 3}
    lines = simulation.read_results().values()
    assert {line["error"]["code"] for line in lines} == {"duplicate"}
    assert len({line["files"][0]["sha256"] for line in lines}) == 3


def test_equal_results_for_different_files_are_rejected(tmp_path):
    simulation = Simulation()
    serve_cards(simulation)
    rows = [build_edit(name, write_photo(tmp_path, name)) for name in ("mug", "kettle")]

    assert simulation.run(rows).counts == {"rejected": 2}


@pytest.mark.parametrize(
    "build_rows",
    [
        lambda _: [build_edit(name, f"https://shop.example/{name}.png") for name in "ab"],
        lambda photo: [build_edit("a", photo), build_edit("b", "https://shop.example/b.png")],
        lambda photo: [build_edit("a", photo), build_edit("b", photo, "Cut out the mug")],
        lambda _: [build_edit(name, "https://shop.example/a.png", f"Cut out {name}") for name in "ab"],
        lambda _: [
            {"model": "z-image-turbo", "prompt": prompt, "seed": 1} for prompt in ("A mug.", "a  mug")
        ],
    ],
    ids=["two URLs", "a file and a URL", "one file", "one URL", "one prompt typed twice"],
)
def test_equal_results_of_one_source_are_stored(build_rows, tmp_path):
    simulation = Simulation()
    serve_cards(simulation)

    assert simulation.run(build_rows(write_photo(tmp_path, "mug"))).counts == {"stored": 2}


def test_row_whose_url_moved_is_no_copy_of_itself():
    simulation = Simulation()
    serve_cards(simulation)

    for host in ("old", "new", "old"):
        assert simulation.run([build_edit("mug", f"https://{host}.example/mug.png")]).counts == {"stored": 1}
    assert len(simulation.books.tasks) == 2


@for_each_provider
@pytest.mark.parametrize("damaged_count", [1, 5])
def test_damaged_download_is_repeated_before_another_attempt_is_bought(provider, damaged_count):
    simulation = Simulation(provider=provider)
    damage_downloads(simulation, [damaged_count])

    assert simulation.run(make_rows(simulation, 1), max_attempts=2).counts == {"stored": 1}
    assert_stored_once(simulation, 1)


def test_only_the_damaged_file_of_a_task_is_downloaded_again():
    simulation = Simulation()
    damage_downloads(simulation, [1])

    assert simulation.run(make_image_rows(1, "mj-v8.2")).counts == {"stored": 1}
    assert sum(count for route, count in simulation.books.requests.items() if route.startswith("GET /m")) == 5


@pytest.mark.parametrize("max_attempts", [1, 2])
def test_next_run_downloads_an_undecodable_result_again(max_attempts):
    simulation, damaged_count = Simulation(), [-1]
    rows = make_rows(simulation, 1)
    damage_downloads(simulation, damaged_count)
    assert simulation.run(rows).counts == {"rejected": 1}
    damaged_count[0] = 0
    simulation.wait(HOUR)

    assert simulation.run(rows, max_attempts=max_attempts).counts == {"stored": 1}
    assert simulation.observer.approval_requests == []
    assert_stored_once(simulation, 1)


@pytest.mark.parametrize("age", [2 * DAY, 9 * DAY])
def test_undecodable_result_is_kept_and_replaced_once_its_url_has_expired(age):
    simulation, damaged_count = Simulation(), [-1]
    rows = make_rows(simulation, 1)
    damage_downloads(simulation, damaged_count)
    simulation.run(rows)
    (file,) = simulation.read_results()["r0"]["files"]
    damaged_count[0] = 0
    simulation.wait(age)

    assert simulation.run(rows).counts == {"rejected": 1}
    assert simulation.run(rows, max_attempts=2).counts == {"stored": 1}
    assert len(simulation.books.tasks) == 2
    assert file["path"] in simulation.objects


def test_restored_file_keeps_its_measurements_and_outcomes(monkeypatch):
    """A later release may measure or judge the same bytes differently."""
    simulation, rows = (
        Simulation(),
        [{"id": "clip", "model": "wan3.0-text-to-video", "prompt": "a", "duration": 3}],
    )
    simulation.run(rows)
    before = simulation.read_results()["clip"]
    del simulation.objects[before["files"][0]["path"]]
    read_media = download.read_media
    monkeypatch.setattr(
        download,
        "read_media",
        lambda *args, **kwargs: replace(read_media(*args, **kwargs), duration_seconds=9),
    )

    assert simulation.run(rows).counts == {"stored": 1}
    assert simulation.read_results()["clip"] == before
    assert_stored_once(simulation, 1)


def test_miniature_is_a_valid_reference_for_a_simulated_service(tmp_path):
    row = {"model": "wan3.0-reference-video", "image_urls": str(write_photo(tmp_path, "mug")), "duration": 3}

    assert Simulation().run([row]).counts == {"stored": 1}
