"""The cell parser of each input type."""

from collections.abc import Mapping

from evolink_flows.core.vendor import InputType
from evolink_flows.manifest import cells
from evolink_flows.manifest.values import parse_text

PARSERS: Mapping[InputType, cells.CellParser] = {
    "text": parse_text,
    "digits": cells.parse_digits,
    "words": cells.parse_words,
    "ratio": cells.parse_ratio,
    "switch": cells.parse_switch,
    "boolean": cells.parse_boolean,
    "integer": cells.parse_integer,
    "number": cells.parse_number,
    "duration": cells.parse_duration,
    "object": cells.parse_mapping,
    "objects": cells.parse_mappings,
    "file": cells.parse_reference,
    "files": cells.parse_references,
    "file_or_files": cells.parse_masks,
    "file_objects": cells.parse_reference_objects,
    "files_or_ids": cells.parse_references,
    "object_with_files": cells.parse_nested,
}
