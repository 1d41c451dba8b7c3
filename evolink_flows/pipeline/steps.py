"""Compiles a step into one variant for each matrix combination."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from evolink_flows.core.pipeline import StepSpec
from evolink_flows.core.row import Binding, Row
from evolink_flows.core.text import strip_url_credentials
from evolink_flows.manifest.table import quote_value
from evolink_flows.manifest.values import CellError, map_strings
from evolink_flows.pipeline.functions import FunctionRegistry
from evolink_flows.pipeline.ids import format_matrix_value
from evolink_flows.pipeline.inputs import InputCompiler, InputTemplate
from evolink_flows.pipeline.limits import MAX_GENERATIONS_PER_ROW
from evolink_flows.pipeline.origin import KeyPath, Origin
from evolink_flows.pipeline.paths import replace_nested
from evolink_flows.pipeline.templates import Cells, ColumnError
lazy from evolink_flows.pipeline.model import Step

FIXED_SEED_MESSAGE = (
    "With a fixed seed, all candidates are the same result. Remove the seed, or vary it in a matrix."
)


class Variant:
    """One matrix combination of a step."""

    def __init__(self, step: str, shared: Sequence[InputTemplate], matrix: Sequence[InputTemplate]) -> None:
        self.step = step
        self.matrix = {template.column.name: template.source for template in matrix}
        self._templates = [template for template in (*shared, *matrix) if not template.is_constant]
        # A template's source reserves its position, so the input keeps the order of the definition.
        self._values = {template.column.name: template.source for template in (*shared, *matrix)}
        self._former_templates = [template.former for template in (*shared, *matrix) if template.former]
        self._is_nested = any("." in name for name in self._values)

    def build_row(self, row_id: str, line: int, cells: Cells) -> Row:
        """Raises `CellError`."""
        values = self._values.copy()
        bindings: list[Binding] = []
        for template in self._templates:
            try:
                value = values[template.column.name] = template.render(cells, bindings)
            except ColumnError:
                raise
            except CellError as error:
                message = f"{template.column.name} of the step {self.step!r}: {error}"
                raise ColumnError(template.cell_fields[0].name, message) from None
            if not value and value != 0:
                del values[template.column.name]
        model, seconds = values.pop("model", ""), values.pop("media_seconds", None)
        if self._is_nested:
            values = nest_inputs({}, values)
        seconds = None if isinstance(seconds, str) else seconds
        row = Row(row_id, model, values, line=line, media_seconds=seconds, bindings=tuple(bindings))
        if self._former_templates:
            row.former_input = self.render_former_input(cells)
        return row

    def render_former_input(self, cells: Cells) -> dict[str, Any]:
        """See `Row.former_input`."""
        values = {}
        for template in self._former_templates:
            with contextlib.suppress(CellError):  # Then it was never bought.
                value = template.source if template.is_constant else template.render(cells, [])
                values[template.column.name] = None if template.parent_fields else value
        return values


@dataclass(frozen=True)
class CompiledStep:
    spec: StepSpec
    candidate_count: int
    variants: tuple[Variant, ...]
    templates: tuple[InputTemplate, ...]
    """The model, the inputs and every matrix value."""

    @property
    def parent_paths(self) -> dict[str, KeyPath]:
        """Each step that this one uses, and the definition that names it."""
        return {field.step: template.path for template in self.templates for field in template.parent_fields}


def compile_step(
    name: str, step: Step, origin: Origin, compiler: InputCompiler, registry: FunctionRegistry
) -> CompiledStep:
    path: KeyPath = ("steps", name)
    generation_count = math.prod(map(len, step.matrix.values())) * step.candidates
    if generation_count > MAX_GENERATIONS_PER_ROW:
        raise origin.build_error((*path, "matrix"), describe_generation_limit(f"{generation_count:,}"))
    shared = list(compiler.compile_inputs(step.input, (*path, "input")))
    if step.model is not None:
        shared.append(compiler.compile_input("model", step.model, (*path, "model")))
    axes = [
        _compile_axis(key, values, (*path, "matrix", key), origin, compiler)
        for key, values in step.matrix.items()
    ]
    _validate_distinct_names([*shared, *(axis[0] for axis in axes)], origin)
    templates = (*shared, *itertools.chain.from_iterable(axes))
    for template in templates:
        if template.column.name == "seed" and step.candidates > 1 and is_fixed_seed(template.source):
            raise origin.build_error(template.path, FIXED_SEED_MESSAGE)
    spec = StepSpec(
        name,
        register_select(step.select, (*path, "select"), origin, registry),
        step.max_attempts,
        tuple(dict.fromkeys(map(str, step.fallback_models))),
        register_checks(step.checks, (*path, "checks"), origin, registry),
        tuple(dict.fromkeys(step.skip_checks)),
    )
    variants = tuple(Variant(name, shared, combination) for combination in itertools.product(*axes))
    return CompiledStep(registry.add_identities(spec), step.candidates, variants, templates)


def register_checks(
    checks: Iterable[Any], path: KeyPath, origin: Origin, registry: FunctionRegistry
) -> tuple[str, ...]:
    return tuple(
        dict.fromkeys(registry.register(check, (*path, index), origin) for index, check in enumerate(checks))
    )


def is_fixed_seed(seed: Any) -> bool:
    """A negative seed asks the model for a random one."""
    return seed is not None and not (isinstance(seed, int) and seed < 0)


def nest_inputs(nested: dict[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `nested` with `values`, whose names are dotted, added to it."""
    for name, value in values.items():
        nested = replace_nested(nested, name.split("."), value)
    return nested


def describe_generation_limit(count_text: str) -> str:
    return (
        f"Each row expands to {count_text} generations, and the limit is {MAX_GENERATIONS_PER_ROW:,}. "
        "Use fewer matrix values or candidates, or select one result of an earlier step."
    )


def _compile_axis(
    name: str, values: Sequence[Any], path: KeyPath, origin: Origin, compiler: InputCompiler
) -> list[InputTemplate]:
    templates: dict[str, InputTemplate] = {}
    for index, value in enumerate(values):
        template = compiler.compile_input(name, value, (*path, index))
        if templates.setdefault(format_matrix_value(template.source), template) is not template:
            shown_value = map_strings(strip_url_credentials, template.source)
            message = f"{quote_value(shown_value)} is listed twice. For repeats, set candidates."
            raise origin.build_error((*path, index), message)
    return list(templates.values())


def _validate_distinct_names(templates: Sequence[InputTemplate], origin: Origin) -> None:
    by_name = {template.column.name: template for template in reversed(templates)}
    for template in templates:
        keys = template.column.name.split(".")
        for length in range(1, len(keys) + 1):
            other = by_name.get(".".join(keys[:length]), template)
            if other is not template:
                message = f"The step's {other.path[2]} sets {quote_value(other.column.name)} too. Keep one."
                raise origin.build_error(template.path, message)


def register_select(select: Any, path: KeyPath, origin: Origin, registry: FunctionRegistry) -> str:
    if select in ("all", "first", "manual"):
        return str(select)
    if isinstance(select, str) and ":" not in select:
        message = f"It must be all, first, manual or module:function, not {quote_value(select)}."
        raise origin.build_error(path, message)
    return registry.register(select, path, origin)
