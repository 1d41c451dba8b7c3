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
    identities: dict[str, str] = {}
    """The identity of the code of each check and of the scoring function, by name."""
    former_names: dict[str, str] = {}
    """The current names of lambdas and other unnamed callables, by their names in ledger format 2."""
    holds_results: bool = True
    """A result waits for the outcome of each check."""

    def resolve_name(self, name: str, identity: str | None) -> str | None:
        """Return the current name for a stored outcome or selection, or None if it is of other code."""
        if identity is None:  # Ledger format 2 has no identities, so a missing one matches any.
            return self.former_names.get(name, name)
        if self.identities.get(name) == identity:
            return name
        renamed = (current for current, digest in self.identities.items() if digest == identity)
        return next(renamed, None if name in self.identities else name)

    @property
    def function_names(self) -> tuple[str, ...]:
        return (*self.checks, self.select) if self.has_scoring_function else self.checks

    @property
    def is_selected_by_rule(self) -> bool:
        return self.select not in ("all", "manual")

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

    @property
    def result_noun(self) -> str:
        """What messages call a generation: `row` only if each row of the table has one."""
        return "row" if len(self.generations) == 1 else "result"

    def list_selection_groups(self) -> dict[str, tuple[int, ...]]:
        """Return the indexes of the generations of each step that passes on one result, in topological order."""
        names = dict.fromkeys(spec.step for spec in self.generations if self.steps[spec.step].select != "all")
        return {
            name: tuple(index for index, spec in enumerate(self.generations) if spec.step == name)
            for name in names
        }
