"""Resolve a column name to a row field, a model input or a metadata key."""

import difflib
import functools
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from evolink_flows.core.text import sanitize_line, strip_url_credentials
from evolink_flows.core.vendor import Vendor
from evolink_flows.manifest import cells
from evolink_flows.manifest.inputs import PARSERS
from evolink_flows.manifest.options import KEEP_ALL
from evolink_flows.manifest.table import MAX_COLUMNS, MAX_NESTING, normalize_header, quote_value, quote_values
from evolink_flows.manifest.values import infer_value, parse_text

_ROW_FIELDS: frozendict[str, cells.CellParser] = frozendict(
    id=cells.parse_identifier, model=parse_text, media_seconds=cells.parse_seconds
)
_GROUPS = frozendict(modelparams="model_params", meta="meta", input="input")
_PREFIXED_NAME = re.compile(r"\s*(meta|input)\s*\.\s*(\S.*)", re.IGNORECASE | re.DOTALL)
_MAX_SUGGESTIONS = 5


@dataclass(frozen=True)
class Column:
    target: Literal["row", "input", "meta", "group", "template"]
    """Where the value is stored. A `group` contains other columns, and `template` only fills templates."""
    name: str
    parse: cells.CellParser
    meta_name: str | None = None
    """The metadata key to which an input is also copied."""

    @functools.cached_property
    def keeps_text(self) -> bool:
        """True if a string cell is stored as it is, and only under `name`."""
        return self.parse in (parse_text, _keep_value) and self.meta_name is None

    @property
    def is_untyped_input(self) -> bool:
        return self.target == "input" and self.parse in (_keep_value, infer_value)

    @property
    def is_text(self) -> bool:
        """True if a formatted workbook cell gives its displayed text, and False if it gives its value."""
        if self.target in ("input", "row"):
            return self.parse in (parse_text, cells.parse_identifier)
        return True


def _keep_value(value: Any) -> Any:
    return value


class ColumnResolver:
    def __init__(
        self,
        vendor: Vendor,
        keep: Iterable[str] = (),
        template_columns: Iterable[str] = (),
        *,
        is_typed: bool = False,
        has_decimal_comma: bool = False,
        template_only_columns: Iterable[str] = (),
    ) -> None:
        self._vendor = vendor
        self._parsers = dict(_ROW_FIELDS) | {
            name: PARSERS[type_name] for name, type_name in vendor.input_types.items()
        }
        self._known_names = {normalize_header(name): name for name in self._parsers}
        self._kept_names = {normalize_header(name): name for name in keep}
        self._keeps_all = self._kept_names.pop(KEEP_ALL, None) is not None
        self._template_names = {normalize_header(name): name for name in template_columns}
        self._parse_unknown_input = _keep_value if is_typed else infer_value
        self._has_decimal_comma = has_decimal_comma
        self._template_only_columns = frozenset(template_only_columns)
        self.get_member_name = functools.lru_cache(MAX_COLUMNS)(self._get_member_name)

    def is_known_header(self, column_name: str) -> bool:
        return len(column_name) < 200 and self._resolve_stable(column_name) is not None

    def resolve(self, column_name: str) -> Column | None:
        """Return None for a name that is neither known nor listed in `keep` or a template."""
        return self._resolve_stable(column_name) or self._resolve_known(column_name, is_recent=True)

    def resolve_unknown(self, column_name: str) -> Column | None:
        """Return a metadata column if only a `keep` of `*` covers `column_name`, and no prefix marks an input."""
        is_grouped = normalize_header(column_name.partition(".")[0]) in _GROUPS
        if self._keeps_all and not is_grouped and self._resolve_stable(column_name) is None:
            return Column("meta", column_name, _keep_value)
        return None

    def suggest_inputs(self, column_names: Iterable[str], min_similarity: float) -> list[str]:
        """Return a question for each of the first few `column_names` that resemble an input name."""
        suggestions = [
            f"For {quote_value(name)}, did you mean {self._format_column_name(similar)!r}?"
            for name in column_names
            if (similar := self._find_similar_name(name, min_similarity))
        ]
        return suggestions[:_MAX_SUGGESTIONS]

    def describe_unknown_columns(self, column_names: Sequence[str], *, can_keep: bool = True) -> str:
        """Return one message for all of `column_names`, with each possible fix."""
        is_single = len(column_names) == 1
        sentences = [
            f"{quote_values(column_names)} {'is not a known input' if is_single else 'are not known inputs'}."
        ]
        for other in self._vendor.list_other_vendors():
            if other_names := list(filter(ColumnResolver(other).resolve, column_names)):
                sentences.append(f"Only {other.title} accepts {quote_values(other_names)}.")
        sentences += self.suggest_inputs(column_names, 0.7 if len(column_names) <= _MAX_SUGGESTIONS else 0.85)
        if can_keep:
            joined = strip_url_credentials(sanitize_line(",".join(column_names)))
            value = f"{shlex.quote(joined)} or '*'" if len(joined) <= 200 else "'*'"
            sentences.append(
                f"To copy {'it' if is_single else 'them'} to the results, set `keep` to {value}."
            )
        sentences.append("To send a column unvalidated, name it input.NAME.")
        return " ".join(sentences)

    def _format_column_name(self, name: str) -> str:
        return f"input.{name}" if self._keeps_all and name in self._vendor.recent_inputs else name

    def _get_member_name(self, group: str, key: str) -> str:
        """Return the column name of `key` in a nested `model_params`, `meta` or `input` object."""
        name = f"{group}.{key}"
        if group == "model_params" and not self._resolve_stable(name):
            similar_name = self._find_similar_name(name, 0.92)
            if similar_name is None or similar_name in self._vendor.recent_inputs:
                return f"input.{name}"  # Explicitly nested and not a likely misspelling, so it is sent.
        return name

    def _find_similar_name(self, column_name: str, min_similarity: float) -> str | None:
        key = normalize_header(column_name)[:100]
        if model_parameter := self._known_names.get("modelparams" + key):
            return model_parameter
        matches = difflib.get_close_matches(key, self._known_names, 1, min_similarity)
        return self._known_names[matches[0]] if matches else None

    def _resolve_stable(self, column_name: str) -> Column | None:
        key = normalize_header(column_name)
        if column_name in self._template_only_columns:
            return Column("template", column_name, _keep_value)
        if match := _PREFIXED_NAME.match(column_name):
            prefix, name = match[1], match[2].strip()
            if not prefix.islower():  # Data warehouses change the case of the whole name.
                name = "_".join(name.lower().split())
            return (
                Column("meta", name, _keep_value) if prefix.lower() == "meta" else self._resolve_input(name)
            )
        known = self._resolve_known(column_name)
        if known and known.target == "row":
            return known
        if key in self._kept_names:
            return Column("meta", self._kept_names[key], _keep_value)
        if key in self._template_names and key != "prompt":
            if known and known.name not in self._vendor.ambiguous_inputs:
                return Column("input", known.name, known.parse, meta_name=known.name)
            return Column("meta", self._template_names[key], _keep_value)
        if key in _GROUPS:
            return Column("group", _GROUPS[key], cells.parse_mapping)
        return known

    def _resolve_input(self, name: str) -> Column | None:
        if normalize_header(name) == "modelparams":
            return Column("group", "input.model_params", cells.parse_mapping)
        if known := self._resolve_known(name):
            return known
        if name.count(".") >= MAX_NESTING or "" in name.split("."):
            return None
        return Column("input", name, self._parse_unknown_input)

    def _resolve_known(self, column_name: str, *, is_recent: bool = False) -> Column | None:
        if (name := self._known_names.get(normalize_header(column_name))) is None:
            name = "_".join(column_name.lower().split())
            suffix = self._vendor.words_suffix
            return Column("input", name, cells.parse_words) if suffix and name.endswith(suffix) else None
        if (name in self._vendor.recent_inputs) != is_recent:
            return None
        parse = self._parsers[name]
        if parse in cells.DECIMAL_PARSERS:
            parse = functools.partial(parse, has_decimal_comma=self._has_decimal_comma)  # type: ignore[call-arg]
        return Column("row" if name in _ROW_FIELDS else "input", name, parse)
