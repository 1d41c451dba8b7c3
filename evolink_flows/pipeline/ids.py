"""Generation ids, such as `mug/clip@photo+size=1:1#2`.

A suffix has no `/` after its first character, so distinct row ids give distinct generation ids. Matrix names
and ancestors are sorted, so that reordering a definition changes no id.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from evolink_flows.core.text import strip_url_credentials, strip_url_signatures
from evolink_flows.manifest.values import map_strings

_READABLE_TEXT = re.compile(r"[\w.:-]{1,40}")


def format_matrix_value(value: Any) -> str:
    """`value` if it is short and has no separator, or else an excerpt and a hash."""
    value = map_strings(strip_url_signatures, value)
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
    if _READABLE_TEXT.fullmatch(text):
        return text
    excerpt = re.sub(r"\W+", "-", strip_url_credentials(text))[:24].strip("-")
    return f"{excerpt}~{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def format_label(matrix: Mapping[str, Any], candidate: int, candidate_count: int) -> str:
    """What distinguishes a generation from those of the same step and parents. Empty if there are none."""
    values = "".join(
        f"+{format_matrix_value(name)}={format_matrix_value(matrix[name])}" for name in sorted(matrix)
    )
    return f"{values}#{candidate}" if candidate_count > 1 else values


def format_id_suffix(step: str, label: str, ancestor_labels: Iterable[tuple[str, str]]) -> str:
    return f"/{step}{label}" + "".join(f"@{name}{text}" for name, text in sorted(ancestor_labels) if text)


def format_plain_id_suffix(label: str) -> str:
    return f"/{label[1:]}" if label.startswith("+") else label
