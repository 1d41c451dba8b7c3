"""The identities under which an earlier release may have bought a generation."""

from msgspec.structs import replace

from evolink_flows.core.row import Row, compute_row_hash
from evolink_flows.core.text import strip_format_2_signatures
from evolink_flows.core.vendor import Vendor
from evolink_flows.ledger.format_2 import collapse_braces
from evolink_flows.manifest.file_inputs import remove_inferred_references


def list_former_hashes(row: Row, vendor: Vendor) -> list[str]:
    """A result stored under one of these satisfies `row`, so that an upgrade buys nothing again."""
    rows = [row]
    if without_references := remove_inferred_references(row, vendor):
        rows.append(without_references)
    if any(isinstance(value, str) and "}}" in value for value in row.input.values()):
        rows += [replace(each, input=collapse_braces(each.input)) for each in rows]
    hashes = [compute_row_hash(vendor.name, former) for former in rows[1:]]
    # A fallback's result is found only by its row key, which may include a signature that is recognised now.
    if "://" in str(row.input) and row.canonicalize_input(strip_format_2_signatures) != row.canonical_input:
        hashes += [compute_row_hash(vendor.name, former, strip_format_2_signatures) for former in rows]
    return hashes
