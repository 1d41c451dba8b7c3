"""Prompt markers, such as `[slow=30]`, that select the behaviour of a single task."""

import re

from .messages import Json

DEFECT_KINDS = {
    "blank": ("image", "video", "audio"),
    "wrong-ratio": ("image", "video"),
    "wrong-duration": ("video", "audio"),
    "undecodable": ("image", "video", "audio"),
    "placeholder": ("image", "video", "audio"),
}
"""The marker of each result defect, and the media kinds that can have it."""

_NAMES = ("moderate", "reject", "no-link", "odd-status", "vanish", "stuck", "slow", *DEFECT_KINDS)
_MARKER = re.compile(rf"\[({'|'.join(_NAMES)})(?:=(\d+(?:\.\d+)?))?\]")


def parse_markers(inputs: Json) -> dict[str, str]:
    """Return the value of each marker in the prompt, which is empty if the marker has none."""
    return dict(_MARKER.findall(str(inputs.get("prompt", ""))))
