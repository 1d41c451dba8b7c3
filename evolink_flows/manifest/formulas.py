"""Reversibly escape CSV cells that a spreadsheet would evaluate as formulas."""

import re

# Text that already looks escaped is escaped again, so that unescaping is exact.
_FORMULA = re.compile(r"''|'?(?:[\t\r]|\s*[=+\-@＝＋－＠])")


def escape_formula(text: str) -> str:
    return "'" + text if _FORMULA.match(text) else text


def unescape_formula(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text
