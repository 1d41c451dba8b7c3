"""The identities under which an earlier release may have bought a generation."""

import functools
import operator

from msgspec.structs import replace

from evolink_flows.core.row import Row, compute_row_hash
from evolink_flows.core.text import format_count, strip_format_2_signatures
from evolink_flows.core.vendor import Vendor
from evolink_flows.engine.planning.generation_state import GenerationState
from evolink_flows.ledger.reader import LedgerReader
from evolink_flows.manifest.file_inputs import remove_inferred_references
from evolink_flows.manifest.values import map_strings
from evolink_flows.pipeline.paths import replace_nested


def list_former_hashes(row: Row, vendor: Vendor, ledger: LedgerReader) -> list[str]:
    """A result stored under one of these satisfies `row`, so that an upgrade buys nothing again."""
    rows = [row]
    if without_references := remove_inferred_references(row, vendor):
        rows.append(without_references)
    if row.former_input:
        damaged_rows = [_apply_former_input(current) for current in rows]
        rows += [damaged for damaged in damaged_rows if _was_bought_in_format_2(damaged, vendor, ledger)]
    hashes = [compute_row_hash(vendor.name, former) for former in rows[1:]]
    # A fallback's result is found only by its row key, which may include a signature that is recognised now.
    if "://" in str(row.input) and row.canonicalize_input(strip_format_2_signatures) != row.canonical_input:
        hashes += [compute_row_hash(vendor.name, former, strip_format_2_signatures) for former in rows]
    return hashes


class DamagedInputs:
    """Counts the results that release 0.2.0 generated from JSON without one of its closing braces."""

    def __init__(self) -> None:
        self._count = 0
        self._first_id = ""

    def count_generation(self, state: GenerationState) -> None:
        if state.row.former_input and any(
            attempt.item.is_before_format_3
            and not attempt.is_free
            and attempt.item.row.input != state.row.input
            for attempt in state.attempts
        ):
            self._count += 1
            self._first_id = self._first_id or state.row.id

    def list_notes(self) -> list[str]:
        note = (
            f"Release 0.2.0 dropped a closing brace from the JSON input of {format_count(self._count, 'result')}, "
            f"such as {self._first_id!r}. Such a result is kept until `redo` replaces it."
        )
        return [note] if self._count else []


def _apply_former_input(row: Row) -> Row:
    inputs = row.input
    for name, value in (row.former_input or {}).items():
        keys = name.split(".")
        if value is None:
            bound = functools.reduce(operator.getitem, keys, inputs)
            value = map_strings(lambda text: text.replace("}}", "}"), bound)
        inputs = replace_nested(inputs, keys, value)
    return replace(row, input=inputs)


def _was_bought_in_format_2(row: Row, vendor: Vendor, ledger: LedgerReader) -> bool:
    """What a later release bought with this input was written that way, and so is another row's."""
    row_hashes = (
        compute_row_hash(vendor.name, row),
        compute_row_hash(vendor.name, row, strip_format_2_signatures),
    )
    return any(
        attempt.item.is_before_format_3 and not attempt.is_free
        for key in ledger.list_row_keys(*row_hashes)
        for attempt in ledger.get_history(key).attempts
    )
