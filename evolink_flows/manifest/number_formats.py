"""Render a workbook cell with its number format (ECMA-376 part 1, 18.8.30 and 18.8.31), in US English.

The text becomes part of row identity, so it must not change between releases or depend on the locale.
"""

import datetime
import functools
import operator
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from typing import Any, NamedTuple

BUILT_IN_FORMATS = frozendict({
    1: "0", 2: "0.00", 3: "#,##0", 4: "#,##0.00", 9: "0%", 10: "0.00%", 11: "0.00E+00",
    5: "$#,##0;($#,##0)", 6: "$#,##0;($#,##0)", 7: "$#,##0.00;($#,##0.00)", 8: "$#,##0.00;($#,##0.00)",
    12: "# ?/?", 13: "# ??/??", 15: "d-mmm-yy", 16: "d-mmm", 17: "mmm-yy",
    14: "yyyy-mm-dd",  # The display of 14 and 22 depends on the viewer's locale, so they give ISO 8601.
    18: "h:mm AM/PM", 19: "h:mm:ss AM/PM", 20: "h:mm", 21: "h:mm:ss", 45: "mm:ss", 46: "[h]:mm:ss",
    37: "#,##0;(#,##0)", 38: "#,##0;(#,##0)", 39: "#,##0.00;(#,##0.00)", 40: "#,##0.00;(#,##0.00)",
    41: '#,##0;(#,##0);"-"', 42: '$#,##0;$(#,##0);$"-"',
    43: '#,##0.00;(#,##0.00);"-"', 44: '$#,##0.00;$(#,##0.00);$"-"', 48: "##0.0E+0",
})  # fmt: skip

_TOKEN = re.compile(
    r'"[^"]*"|\[[^\]]*\]|[\\_*].|general|am/pm|e[+-]|y+|m+|d+|h+|s+|.', re.IGNORECASE | re.DOTALL
)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)(-?\d+(?:\.\d+)?)\]")
_COMPARISONS = frozendict(
    {
        "<=": operator.le,
        ">=": operator.ge,
        "<>": operator.ne,
        "<": operator.lt,
        ">": operator.gt,
        "=": operator.eq,
    }
)
_NON_ENGLISH_LOCALE = re.compile(r"\[\$[^\]-]*-(?!en|F800|F400|x-sys|[0-9a-f]*09\])", re.IGNORECASE)
_DEFAULT_TIMESTAMP = re.compile(r"yyyy\\?-mm\\?-dd\\? hh?:mm:ss", re.IGNORECASE)
"""pandas and openpyxl apply this to every timestamp. Such a cell is read like a timestamp in a data frame."""
_PADDING = frozendict({"0": "0", "#": "", "?": ""})
"""By digit placeholder. `?` pads with spaces, which only align the column."""
_MONTHS = "January February March April May June July August September October November December"
_WEEKDAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_DECIMAL_CONTEXT = Context(prec=1000, rounding=ROUND_HALF_UP)


class _Section(NamedTuple):
    tokens: list[str]
    condition: tuple[str, float] | None


def format_cell(value: Any, format_code: str) -> str | None:
    """Return the displayed text of `value`, or None if `format_code` does not apply or is unsupported."""
    if isinstance(value, str | bool) or len(format_code) > 255:
        return None
    sections = _parse_sections(format_code)
    if isinstance(value, int | float):
        text = _format_number(value, sections)
    elif _DEFAULT_TIMESTAMP.fullmatch(format_code):
        return None
    else:
        text = _format_temporal(value, sections[0].tokens, not _NON_ENGLISH_LOCALE.search(format_code))
    return text and " ".join(filter(None, text.split(" ")))


@functools.lru_cache(maxsize=256)
def _parse_sections(format_code: str) -> list[_Section]:
    sections = [_Section([], None)]
    for token in _TOKEN.findall(format_code):
        if token == ";":
            sections.append(_Section([], None))
        elif condition := _CONDITION.fullmatch(token):
            sections[-1] = _Section(sections[-1].tokens, (condition[1], float(condition[2])))
        else:
            sections[-1].tokens.append(token)
    return [section for section in sections[:3] if "@" not in section.tokens] or [_Section(["General"], None)]


def _render_literal(token: str) -> str:
    match token[0]:
        case '"':
            return token[1:-1]
        case "\\":
            return token[1:]
        case "[":  # A currency such as [$€-407], or a colour.
            return token[2:-1].partition("-")[0] if token.startswith("[$") else ""
        case "_" | "*":  # Alignment.
            return ""
    return token


def _format_number(value: float, sections: list[_Section]) -> str | None:
    if any(section.condition for section in sections):
        matching = (
            tokens
            for tokens, condition in sections
            if condition is None or _COMPARISONS[condition[0]](value, condition[1])
        )
        tokens, needs_sign = next(matching, ["General"]), value < 0
    else:
        index = 1 if value < 0 else 2 if value == 0 else 0
        tokens, needs_sign = (
            sections[index if index < len(sections) else 0].tokens,
            value < 0 and len(sections) < 2,
        )
    number = Decimal(f"{abs(value):.15g}").scaleb(2 * tokens.count("%"))
    lowercase = [token.lower() for token in tokens]
    text: str | None
    if "general" in lowercase:
        digits = f"{number.normalize():f}"
        text = "".join(digits if token.lower() == "general" else _render_literal(token) for token in tokens)
    elif "/" in tokens and "?" in tokens:
        text = _format_fraction(number, tokens)
    elif marker := next((token for token in tokens if token.lower() in ("e+", "e-")), None):
        text = _format_scientific(number, tokens, marker)
    elif any(token[0] in "ymdhs" for token in lowercase):
        return None  # A number outside the range of dates.
    else:
        text = _format_decimal(number, tokens)
    return "-" + text if text and needs_sign and re.search("[1-9]", text) else text


def _format_decimal(number: Decimal, tokens: list[str]) -> str:
    indexes = [index for index, token in enumerate(tokens) if token in _PADDING]
    output = [_render_literal(token) for token in tokens]
    if not indexes:
        return "".join(output)
    point_index = tokens.index(".") if "." in tokens else len(tokens)
    integer_indexes = [index for index in indexes if index < point_index]
    fraction_indexes = indexes[len(integer_indexes) :]
    is_grouped = False
    for index, token in enumerate(tokens):
        if token == "," and index > indexes[0] and (tokens[index - 1] in _PADDING or not output[index - 1]):
            output[index] = ""
            if integer_indexes and index < integer_indexes[-1]:
                is_grouped = True
            else:
                number = number.scaleb(-3)
    rounded = number.quantize(Decimal(1).scaleb(-len(fraction_indexes)), context=_DECIMAL_CONTEXT)
    integer, _, fraction = f"{rounded:f}".partition(".")
    integer, fraction = integer.lstrip("0"), fraction.rstrip("0")
    for position, index in enumerate(fraction_indexes):
        output[index] = fraction[position : position + 1] or _PADDING[tokens[index]]
    if not integer_indexes:
        output[point_index] = integer + "."
    for index in reversed(integer_indexes):
        digit_count = len(integer) if index == integer_indexes[0] else 1
        output[index], integer = integer[-digit_count:] or _PADDING[tokens[index]], integer[:-digit_count]
    if is_grouped:
        start, end = integer_indexes[0], integer_indexes[-1] + 1
        output[start:end] = [re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", "".join(output[start:end]))]
    return "".join(output)


def _format_scientific(number: Decimal, tokens: list[str], marker: str) -> str:
    index = tokens.index(marker)
    mantissa_tokens = tokens[:index]
    integer_pattern, _, fraction_pattern = "".join(
        t for t in mantissa_tokens if t in (*_PADDING, ".")
    ).partition(".")
    step = len(integer_pattern) or 1
    exponent = number.adjusted() // step * step if number else 0
    if round(number.scaleb(-exponent), len(fraction_pattern)) >= 10**step:
        exponent += step
    sign = "-" if exponent < 0 else marker[1].strip("-")
    mantissa = _format_decimal(number.scaleb(-exponent), mantissa_tokens)
    return f"{mantissa}{marker[0]}{sign}{_format_decimal(Decimal(abs(exponent)), tokens[index + 1 :])}"


def _format_fraction(number: Decimal, tokens: list[str]) -> str | None:
    # One character for each token, so that match positions are token indexes.
    shape = "".join(token if len(token) == 1 else " " for token in tokens)
    match = re.search(r"(?:([#0]) +)?[#0?]+/([1-9]\d*|[#0?]+)", shape)
    if match is None:
        return None
    if match[2][0] in _PADDING:
        numerator, denominator = (
            Fraction(number).limit_denominator(10 ** len(match[2]) - 1).as_integer_ratio()
        )
    else:
        denominator = int(match[2])
        numerator = int(number * denominator + Decimal("0.5"))
    text = f"{numerator}/{denominator}"
    if match[1]:
        whole, numerator = divmod(numerator, denominator)
        text = f"{whole or ''} {numerator}/{denominator}".lstrip() if numerator else str(whole)
    prefix = [token for token in tokens[: match.start()] if token not in (*_PADDING, ",")]
    return "".join([*map(_render_literal, prefix), text, *map(_render_literal, tokens[match.end() :])])


def _format_temporal(value: Any, tokens: list[str], is_english: bool) -> str | None:
    elapsed_seconds = round(value.total_seconds()) if isinstance(value, datetime.timedelta) else 0
    if isinstance(value, datetime.timedelta):
        value = datetime.time(elapsed_seconds // 3600 % 24, elapsed_seconds // 60 % 60, elapsed_seconds % 60)
    elif type(value) is datetime.date:
        value = datetime.datetime.combine(value, datetime.time())
    codes = [token.lower() for token in tokens]
    fields = {"s": value.second, "h": (value.hour % 12 or 12) if "am/pm" in codes else value.hour}
    elapsed_fields = {"h": elapsed_seconds // 3600, "m": elapsed_seconds // 60, "s": elapsed_seconds}
    field_letters = [
        code.lstrip("[")[:1] if re.fullmatch(r"\[?([ymdhs])\1*\]?", code) else "" for code in codes
    ]
    output = []
    for index, (token, code, letter) in enumerate(zip(tokens, codes, field_letters, strict=True)):
        is_next_to_time = "".join(field_letters[:index]).endswith("h") or "".join(
            field_letters[index + 1 :]
        ).startswith("s")
        if code in _PADDING or elapsed_seconds < 0:
            return None  # Fractions of a second, or a negative duration.
        if code == "am/pm":
            output.append("AM" if value.hour < 12 else "PM")
        elif not letter:
            output.append(_render_literal(token))
        elif code[0] == "[":
            output.append(str(elapsed_fields.get(letter, "")).zfill(len(code) - 2))
        elif letter in fields or (code in ("m", "mm") and is_next_to_time):
            output.append(str(fields.get(letter, value.minute)).zfill(len(code)))
        elif isinstance(value, datetime.time) or (len(code) > 2 and letter != "y" and not is_english):
            return None
        else:
            output.append(_format_date_field(value, code))
    return "".join(output)


def _format_date_field(date: datetime.date, code: str) -> str:
    if code[0] == "y":
        return str(date.year)[-2:] if len(code) <= 2 else str(date.year)
    if len(code) <= 2:
        return str(date.month if code[0] == "m" else date.day).zfill(len(code))
    name = _MONTHS.split()[date.month - 1] if code[0] == "m" else _WEEKDAYS.split()[date.weekday()]
    return name[:3] if len(code) == 3 else name[0] if code == "mmmmm" else name
