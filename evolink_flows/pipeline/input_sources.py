"""Find where the user wrote each input of a step, so that a validation issue names that column or key."""

from collections import defaultdict
from collections.abc import Iterable

from evolink_flows.core.validation import InputSource, InputSources
from evolink_flows.pipeline.inputs import InputTemplate
from evolink_flows.pipeline.origin import KeyPath, Origin
from evolink_flows.pipeline.steps import CompiledStep


def build_input_sources(steps: Iterable[CompiledStep], origin: Origin) -> InputSources:
    sources: dict[tuple[str | None, str | None], InputSource] = {}
    for step in steps:
        name, templates = step.spec.name, defaultdict[str, list[InputTemplate]](list)
        for template in step.templates:
            templates[template.column.name].append(template)
        if origin.name:
            sources[name, None] = InputSource(None, _format_key(("steps", name), origin))
        sources[name, "fallback_models"] = InputSource(
            None, _format_key(("steps", name, "fallback_models"), origin)
        )
        for input_name, group in templates.items():
            columns = {field.name for template in group for field in template.cell_fields}
            path = group[0].path[:-1] if group[0].path[2] == "matrix" else group[0].path
            source = InputSource(columns.pop() if len(columns) == 1 else None, _format_key(path, origin))
            sources[name, input_name] = source
            if not all(template.parent_fields for template in group):
                other = sources.get((None, input_name))
                sources[None, input_name] = _merge_sources(other, source) if other else source
    return InputSources(sources)


def _merge_sources(first: InputSource, second: InputSource) -> InputSource:
    return InputSource(
        first.column if first.column == second.column else None, f"{first.key} or {second.key}"
    )


def _format_key(path: KeyPath, origin: Origin) -> str:
    if origin.name is None:
        return " ".join([f"`{path[2]}`", *map(str, path[3:])])
    line = origin.get_line(path)
    return f"{'.'.join(map(str, path))} in {origin.name}{f', line {line}' if line else ''}"
