"""Substitute `{column}` in `prompt` and `defaults`. Attribute access and format specifications are not supported."""

import re
from collections.abc import Callable, Iterator
from typing import Any

_PLACEHOLDER = re.compile(r'\{\{|\}\}|\{([^{}"]+)\}')


def find_placeholders(template: Any) -> Iterator[str]:
    if isinstance(template, str):
        yield from (name.strip() for name in _PLACEHOLDER.findall(template) if name)
    elif isinstance(template, list | dict):
        for item in template.values() if isinstance(template, dict) else template:
            yield from find_placeholders(item)


def render_template(template: Any, get_cell_text: Callable[[str], str]) -> Any:
    """Render lists and dicts item by item, so that quotes in a cell cannot change their structure."""
    if isinstance(template, str):
        return _PLACEHOLDER.sub(
            lambda match: get_cell_text(match[1].strip()) if match[1] else match[0][0], template
        )
    if isinstance(template, list):
        return [render_template(item, get_cell_text) for item in template]
    if isinstance(template, dict):
        return {key: render_template(item, get_cell_text) for key, item in template.items()}
    return template
