"""Among rows of equal identity, decide which row keeps which stored result.

Rows are matched with the earlier owners of the keys by explicit id, then by their cells, and then by position.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

type Cells = dict[str, str]
"""The non-empty cells of a row, each as JSON."""


@dataclass(eq=False)
class Owner:
    """A row of an earlier table."""

    row_id: str
    cells: Cells
    is_current: bool
    """It is in the current plan. Otherwise it is known from its attempts."""
    keys: dict[str, str] = field(default_factory=dict)
    """The suffix of each generation's id, by row key."""


@dataclass(eq=False)
class Claimant:
    """A row of the new table."""

    explicit_id: str | None
    cells: Cells
    suffixes: list[str] = field(default_factory=list)
    """Of the ids of its generations with this identity."""
    keys: dict[str, str] = field(default_factory=dict)
    """The row keys assigned so far, by suffix."""
    spare_keys: set[str] = field(default_factory=set)
    """Those of `keys` that another row no longer needs."""

    @property
    def open_suffixes(self) -> list[str]:
        return [suffix for suffix in self.suffixes if suffix not in self.keys]


def assign_keys(
    claimants: Sequence[Claimant], owners: Sequence[Owner], paid_keys: set[str], redo_keys: set[str]
) -> None:
    """Move keys from `owners` to `claimants`, both in table order, until either has none left.

    `redo_keys` are marked for redo, so their rows want no other result.
    """
    unmatched = list(owners)
    for is_current in (True, False):
        _match_rows(claimants, unmatched, is_current, lambda row: row.explicit_id, lambda row: row.row_id)
    # Older plans may have other columns than the current one, and repeat its rows.
    passes = [
        (index > 0, is_current, _build_cell_getter(columns))
        for is_current in (True, False)
        for index, columns in enumerate(
            _iter_column_sets(claimants, [owner for owner in unmatched if owner.is_current == is_current])
        )
    ]
    # Only an older row with all cells equal comes before a current one that has some.
    for _, is_current, get_cells in sorted(passes, key=lambda each: each[0]):
        _match_rows(claimants, unmatched, is_current, get_cells, get_cells)

    own_redo_keys = {key for claimant in claimants for key in claimant.keys.values()} & redo_keys

    # With more earlier rows than new ones, those that were paid for are kept.
    new_rows = [claimant for claimant in claimants if not claimant.keys]
    kept = set(sorted(unmatched, key=lambda owner: paid_keys.isdisjoint(owner.keys))[: len(new_rows)])
    for claimant, owner in zip(new_rows, filter(kept.__contains__, unmatched), strict=False):
        _transfer_keys(owner, claimant)

    # Identity alone decides what is bought, so a key that its row no longer needs goes to another.
    departed = set(unmatched)
    spare_keys = [key for owner in sorted(owners, key=lambda row: row not in departed) for key in owner.keys]
    # One that waits for a redo has no result to give, and its spend belongs to its row.
    spare_keys = [key for key in spare_keys if key in paid_keys or key not in redo_keys]
    open_slots = [(claimant, suffix) for claimant in claimants for suffix in claimant.open_suffixes]
    # A paid key also replaces one whose attempts all failed for free.
    unpaid_slots = [
        (claimant, suffix)
        for claimant in claimants
        for suffix, key in claimant.keys.items()
        if key not in paid_keys and key not in own_redo_keys
    ]
    for key, (claimant, suffix) in zip(
        sorted(spare_keys, key=lambda key: key not in paid_keys), open_slots + unpaid_slots, strict=False
    ):
        if key in paid_keys or suffix not in claimant.keys:
            claimant.keys[suffix] = key
            claimant.spare_keys.add(key)


def _match_rows(
    claimants: Sequence[Claimant],
    unmatched: list[Owner],
    is_current: bool,
    describe_claimant: Callable[[Claimant], Hashable],
    describe_owner: Callable[[Owner], Hashable],
) -> None:
    """Pair rows with equal descriptions in order, and remove the paired owners from `unmatched`.

    A row has one owner in the current plan, and may also take keys that it had in an older one.
    """
    waiting: dict[Hashable, deque[Claimant]] = defaultdict(deque)
    for claimant in claimants:
        is_open = not claimant.keys if is_current else len(claimant.keys) < len(claimant.suffixes)
        if is_open and (description := describe_claimant(claimant)) is not None:
            waiting[description].append(claimant)
    remaining = []
    for owner in unmatched:
        if owner.is_current == is_current and (queue := waiting.get(describe_owner(owner))):
            _transfer_keys(owner, queue.popleft())
        else:
            remaining.append(owner)
    unmatched[:] = remaining


def _iter_column_sets(claimants: Sequence[Claimant], owners: Sequence[Owner]) -> Iterator[list[str]]:
    """Yield all columns, then those of both tables, and then each that tells rows apart, such as a SKU."""
    if not owners:
        return
    new_counts = Counter(cell for claimant in claimants for cell in claimant.cells.items())
    # A row is several owners if it was edited between older plans.
    old_cells = {(owner.row_id, cell) for owner in owners for cell in owner.cells.items()}
    old_counts = Counter(cell for _, cell in old_cells)
    new_columns, old_columns = ({column for column, _ in counts} for counts in (new_counts, old_counts))
    yield sorted(new_columns | old_columns)
    yield sorted(new_columns & old_columns)
    unique_counts = Counter(cell[0] for cell, count in new_counts.items() if count == old_counts[cell] == 1)
    for column, _ in unique_counts.most_common():
        if len(claimants) > 1 or not _is_part_of_input(column, claimants[0].cells):
            yield [column]


def _is_part_of_input(column: str, cells: Cells) -> bool:
    """Such a cell is equal in all rows of one identity, so it is no evidence that two are the same row."""
    text = cells[column].strip('"')
    return any(text in value for name, value in cells.items() if name.startswith("input."))


def _build_cell_getter(columns: list[str]) -> Callable[[Claimant | Owner], Hashable]:
    def get_cells(row: Claimant | Owner) -> Hashable:
        cells = tuple(map(row.cells.get, columns))
        return cells if any(cells) else None

    return get_cells


def _transfer_keys(owner: Owner, claimant: Claimant) -> None:
    """A generation keeps the key that had its suffix, or else its candidate number. The others take theirs in order."""
    for describe_suffix in (str, _get_candidate_number, lambda suffix: ""):
        waiting: dict[str, deque[str]] = defaultdict(deque)
        for suffix in claimant.open_suffixes:
            waiting[describe_suffix(suffix)].append(suffix)
        for key, suffix in list(owner.keys.items()):
            if queue := waiting.get(describe_suffix(suffix)):
                claimant.keys[queue.popleft()] = key
                del owner.keys[key]


def _get_candidate_number(suffix: str) -> str:
    return suffix.rpartition("#")[2] if "#" in suffix else "1"
