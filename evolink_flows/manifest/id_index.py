"""Detect duplicate row ids in a fixed amount of memory."""

import mmap

from evolink_flows.manifest.table import MAX_ROWS

_SLOT_COUNT = MAX_ROWS * 3 // 2


class IdIndex:
    """An open-addressing table of 64-bit id hashes, for at most `MAX_ROWS` ids, in at most 18 MB.

    A duplicate is never missed. Two distinct ids collide in about one of 30 million loads of `MAX_ROWS`
    rows, and not again in the next process, since Python seeds `hash` randomly.
    """

    def __init__(self) -> None:
        # Anonymous mappings are zero-filled on first access, so a small manifest touches few pages.
        self._hashes = memoryview(mmap.mmap(-1, 8 * _SLOT_COUNT)).cast("q")
        self._lines = memoryview(mmap.mmap(-1, 4 * _SLOT_COUNT)).cast("I")

    def add(self, row_id: str, line: int) -> int | None:
        """Record `row_id`. If it is already present, return the line on which it first appeared."""
        id_hash = hash(row_id) or 1
        slot = id_hash % _SLOT_COUNT
        while stored_hash := self._hashes[slot]:
            if stored_hash == id_hash:
                return self._lines[slot]
            slot = (slot + 1) % _SLOT_COUNT
        self._hashes[slot], self._lines[slot] = id_hash, line
        return None
