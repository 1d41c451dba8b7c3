"""A run against the sandbox must be judged as a live run would be."""

import pytest

from evolink_flows.checks import CheckRequest
from evolink_flows.sandbox.samples import Sample
from tests.unit.checks.media import get_statuses


@pytest.mark.parametrize(
    ("kind", "options", "failed_checks"),
    [
        ("image", {}, []),
        ("image", {"photo_format": "png"}, []),
        ("image", {"photo_format": "jpeg"}, []),
        ("video", {}, []),
        ("audio", {}, []),
        ("image", {"is_blank": True}, ["blank"]),
        ("audio", {"is_blank": True}, ["blank"]),
        ("image", {"is_undecodable": True}, ["decode"]),
        ("video", {"is_undecodable": True}, ["decode"]),
        ("audio", {"is_undecodable": True}, ["decode"]),
    ],
)
@pytest.mark.parametrize("size_bytes", [0, 200_000])
def test_only_a_defective_sample_fails(kind, options, failed_checks, size_bytes):
    sample = Sample(kind, "a kite", seconds=3, size=size_bytes, dimensions=(192, 108), **options)
    statuses = get_statuses(b"".join(sample.build_chunks()), sample.extension, CheckRequest(16 / 9, 3))
    assert [name for name, status in statuses.items() if status == "failed"] == failed_checks
    assert failed_checks or set(statuses.values()) == {"passed"}
