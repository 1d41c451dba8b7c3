"""A compiled pipeline, as plans store it. Field names are part of the ledger format."""

from typing import Any

from msgspec import Struct


class StepSpec(Struct, frozen=True, omit_defaults=True):
    name: str
    select: str = "all"
    """`all`, `first`, `manual`, or the `module:function` name of a scoring function."""
    max_attempts: int = 1
    fallback_models: tuple[str, ...] = ()
    checks: tuple[str, ...] = ()
    """The `module:function` names of the user's checks. A stored name is never imported."""
    skip_checks: tuple[str, ...] = ()

    @property
    def has_scoring_function(self) -> bool:
        return self.select not in ("all", "first", "manual")


class GenerationSpec(Struct, frozen=True, omit_defaults=True):
    """One of the generations that every row of the table expands to."""

    step: str
    matrix: dict[str, Any] = {}
    """The step's own matrix values, after those of its ancestors that select `all`."""
    candidate: int = 1
    parents: dict[str, tuple[int, ...]] = {}
    """For each step that it uses, indexes into `PipelineSpec.generations`: one index if that step selects
    `all`, and otherwise every generation that the step selects from."""


class PipelineSpec(Struct, frozen=True):
    steps: dict[str, StepSpec]
    generations: tuple[GenerationSpec, ...]
    """In topological order: a parent's index is below its child's."""
