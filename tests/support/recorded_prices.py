"""The requests in ../shared/data whose price is known."""

import json
from pathlib import Path

import pytest

DATA = Path(__file__).resolve().parents[3] / "shared" / "data"
# The cases were recorded as `needs_input`. EvoLink's evaluator at 48a3746 gives them these amounts.
_CURRENT_AMOUNTS = {
    ("seedance-2.5-text-to-video", -1, None): "6027000",
    ("wan3.0-reference-video", None, 7): "612000",
}
"""By model, `duration` and `media_seconds`."""


def load_recorded_cases():
    """Skip the calling test or module where the data is absent."""
    if not (path := DATA / "pricing-cases.json").exists():
        pytest.skip("../shared/data is absent", allow_module_level=True)
    cases = json.loads(path.read_bytes())
    for case in cases:
        key = case["model"], case["input"].get("duration"), case.get("media_seconds")
        if key in _CURRENT_AMOUNTS:
            case.update(status="estimated", uc=_CURRENT_AMOUNTS[key])
    return cases
