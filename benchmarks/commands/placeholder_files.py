"""The rows and media files of a fabricated destination. Both releases import this module."""

import csv
import hashlib
import itertools
from collections.abc import Iterator
from pathlib import Path

from evolink_flows.core.result import StoredFile
from evolink_flows.core.row import Row

PRICE_UC = 2600
ROWS_PER_SEGMENT = 2000


def create_placeholders(
    manifest: str, directory: str, row_count: int
) -> Iterator[tuple[Row, str, StoredFile]]:
    """Yield each row with an idempotency key and a new file. Hard links are faster to create than files."""
    Path(directory, "media").mkdir(parents=True)
    with Path(manifest).open(newline="") as file:
        for index, cells in enumerate(itertools.islice(csv.DictReader(file), row_count)):
            digest = hashlib.sha256(cells["id"].encode()).hexdigest()
            stored_file = StoredFile(f"media/{cells['id']}-{digest[:8]}.png", 1, digest)
            path = Path(directory, stored_file.path)
            if index % ROWS_PER_SEGMENT == 0:
                (link_target := path).write_bytes(b"0")
            else:
                path.hardlink_to(link_target)
            yield (
                Row(cells["id"], cells["model"], {"prompt": cells["prompt"]}),
                f"ef-{digest[:32]}",
                stored_file,
            )
