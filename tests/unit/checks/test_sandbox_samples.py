"""A run against the sandbox must be judged as a live run would be."""

import pytest

from evolink_flows.checks import CheckRequest
from evolink_flows.sandbox.samples import Sample
from tests.support.media import get_statuses, inspect_bytes


@pytest.mark.parametrize(
    ("kind", "options", "failed_checks"),
    [
        ("image", {}, []),
        ("image", {"photo_format": "png"}, []),
        ("image", {"photo_format": "jpeg"}, []),
        ("video", {}, []),
        ("audio", {}, []),
        ("image", {"is_blank": True}, ["blank"]),
        ("video", {"is_blank": True}, ["blank"]),
        ("audio", {"is_blank": True}, ["blank"]),
        ("image", {"is_undecodable": True}, ["decode"]),
        ("video", {"is_undecodable": True}, ["decode"]),
        ("audio", {"is_undecodable": True}, ["decode"]),
    ],
)
@pytest.mark.parametrize("size_bytes", [0, 200_000])
def test_only_a_defective_sample_fails(kind, options, failed_checks, size_bytes):
    sample = Sample(kind, "a kite", seconds=3, size=size_bytes, dimensions=(192, 108), **options)
    statuses = get_statuses(
        b"".join(sample.build_chunks()), CheckRequest(aspect_ratio=16 / 9, duration_seconds=3)
    )
    assert [name for name, status in statuses.items() if status == "failed"] == failed_checks
    assert failed_checks or set(statuses.values()) == {"passed"}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {"is_blank": is_blank}) for kind in ("image", "video") for is_blank in (False, True)),
        *(("image", {"photo_format": photo_format}) for photo_format in ("png", "jpeg")),
    ],
)
def test_each_sample_has_its_own_pixels(kind, options):
    samples = [Sample(kind, "a kite", label=f"task-{index}", **options) for index in range(20)]
    assert len({inspect_bytes(b"".join(sample.build_chunks())).pixel_hash for sample in samples}) == 20
