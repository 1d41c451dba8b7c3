"""Read files, data frames and iterables into validated, typed rows."""

from evolink_flows.manifest.id_lists import IdEntry, VerdictEntry, load_ids, load_verdicts
from evolink_flows.manifest.load import Manifest, load_manifest
from evolink_flows.manifest.options import ManifestOptions, parse_assignments
from evolink_flows.manifest.price_lists import load_prices

__all__ = [
    "IdEntry",
    "Manifest",
    "ManifestOptions",
    "VerdictEntry",
    "load_ids",
    "load_manifest",
    "load_prices",
    "load_verdicts",
    "parse_assignments",
]
