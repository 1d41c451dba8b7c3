"""Spools one row per variant, from which the generations are copied on each iteration."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from evolink_flows.core.row import Row
from evolink_flows.core.spool import Spool
from evolink_flows.manifest.table import build_file_error
from evolink_flows.pipeline.graph import GenerationNode
from evolink_flows.pipeline.job_input import ExpandedRow
from evolink_flows.pipeline.limits import MAX_GENERATIONS


class _StoredRow(Struct, array_like=True):
    meta: dict[str, Any]
    variants: list[Row]


class RowStore:
    def __init__(self, nodes: Sequence[GenerationNode]) -> None:
        self.variants = list(dict.fromkeys(node.variant for node in nodes))
        self.step_models: dict[str, set[str]] = defaultdict(set)
        variant_indexes = {variant: index for index, variant in enumerate(self.variants)}
        self._generations = [(variant_indexes[node.variant], node.id_suffix) for node in nodes]
        self._spool = Spool(_StoredRow)

    def __len__(self) -> int:
        return len(self._spool)

    @property
    def digest(self) -> str:
        return self._spool.digest

    def extend(self, rows: Iterable[list[Row]]) -> None:
        """Each item is aligned with `variants`, and its first row has the table row's `meta`."""
        for variant_rows in rows:
            meta = variant_rows[0].meta
            for variant, row in zip(self.variants, variant_rows, strict=True):
                self.step_models[variant.step].add(row.model)
                row.meta = {}
            self._spool.append(_StoredRow(meta, variant_rows))

    def iter_rows(self) -> Iterator[ExpandedRow]:
        for stored in self._spool:
            row_id = stored.variants[0].id
            yield ExpandedRow(
                row_id,
                [
                    replace(stored.variants[index], id=row_id + suffix, meta=stored.meta)
                    for index, suffix in self._generations
                ],
            )


def validate_generation_count(table_name: str, row_count: int, generations_per_row: int) -> None:
    if row_count * generations_per_row > MAX_GENERATIONS:
        raise build_file_error(
            table_name,
            f"Each row expands to {generations_per_row:,} generations, and a job may have {MAX_GENERATIONS:,}. "
            f"Split the table into parts of at most {MAX_GENERATIONS // generations_per_row:,} rows.",
        )
