"""Orders the steps, and lists the generations that each row expands to."""

import graphlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from evolink_flows.core.pipeline import GenerationSpec
from evolink_flows.core.text import strip_url_credentials
from evolink_flows.manifest.table import quote_value
from evolink_flows.manifest.values import map_strings
from evolink_flows.pipeline.ids import format_id_suffix, format_label
from evolink_flows.pipeline.limits import MAX_GENERATIONS_PER_ROW
from evolink_flows.pipeline.origin import Origin, suggest_name
from evolink_flows.pipeline.steps import CompiledStep, Variant, describe_generation_limit

type Lineage = dict[str, int]
"""By step, the index of each generation that is reached through parents that select `all`."""


@dataclass(frozen=True)
class GenerationNode:
    spec: GenerationSpec
    variant: Variant
    label: str
    id_suffix: str
    lineage: Lineage
    """Includes the generation itself."""


def sort_steps(steps: Mapping[str, CompiledStep], origin: Origin) -> list[CompiledStep]:
    """Parents first, and otherwise in the order of the definition."""
    parent_paths = {name: step.parent_paths for name, step in steps.items()}
    for paths in parent_paths.values():
        for parent, path in paths.items():
            if parent not in steps:
                message = f"There is no step {quote_value(parent)}. {suggest_name(parent, steps)}"
                raise origin.build_error(path, message)
    sorter = graphlib.TopologicalSorter(parent_paths)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        message = f"The steps form a cycle: {' uses '.join(cycle)}. Remove one of these placeholders."
        raise origin.build_error(parent_paths[cycle[0]][cycle[1]], message) from None
    ordered: list[CompiledStep] = []
    while ready := sorter.get_ready():
        ordered += (step for name, step in steps.items() if name in ready)
        sorter.done(*ready)
    return ordered


def build_generations(steps: Sequence[CompiledStep], origin: Origin) -> list[GenerationNode]:
    """`steps` are in topological order."""
    nodes: list[GenerationNode] = []
    indexes: dict[str, tuple[int, ...]] = {}
    selects_all = {step.spec.name: step.spec.select == "all" for step in steps}
    for step in steps:
        name, start = step.spec.name, len(nodes)
        parents = [parent for parent in indexes if parent in step.parent_paths]
        joined = [
            [nodes[index].lineage for index in indexes[parent]] for parent in parents if selects_all[parent]
        ]
        for lineage in _join_lineages(joined):
            parent_indexes = {
                parent: (lineage[parent],) if selects_all[parent] else indexes[parent] for parent in parents
            }
            ancestors = [nodes[index] for index in sorted(lineage.values())]
            for variant, candidate in itertools.product(step.variants, range(1, step.candidate_count + 1)):
                if len(nodes) == MAX_GENERATIONS_PER_ROW:
                    message = describe_generation_limit(f"more than {MAX_GENERATIONS_PER_ROW:,}")
                    raise origin.build_error(("steps", name), message)
                matrix = _merge_matrices([*(ancestor.variant for ancestor in ancestors), variant])
                label = format_label(variant.matrix, candidate, step.candidate_count)
                suffix = format_id_suffix(name, label, ((node.spec.step, node.label) for node in ancestors))
                spec = GenerationSpec(name, matrix, candidate, parent_indexes)
                nodes.append(GenerationNode(spec, variant, label, suffix, lineage | {name: len(nodes)}))
        indexes[name] = tuple(range(start, len(nodes)))
    return nodes


def _join_lineages(parents: Sequence[Sequence[Lineage]]) -> Iterator[Lineage]:
    """Each combination of one lineage per parent in which the shared ancestors are the same generations."""
    if not parents:
        yield {}
        return
    for joined in _join_lineages(parents[:-1]):
        for lineage in parents[-1]:
            if all(joined.get(step, index) == index for step, index in lineage.items()):
                yield joined | lineage


def _merge_matrices(variants: Sequence[Variant]) -> dict[str, Any]:
    """Where two steps vary the same name, the earlier one's is qualified: `photo.model`."""
    last_steps = {name: variant.step for variant in variants for name in variant.matrix}
    return {
        name if last_steps[name] == variant.step else f"{variant.step}.{name}": map_strings(
            strip_url_credentials, value
        )
        for variant in variants
        for name, value in variant.matrix.items()
    }
