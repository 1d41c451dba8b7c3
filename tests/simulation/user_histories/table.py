"""The user's table and options, and the edits that a history makes to them."""

import hashlib
import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple

from evolink_flows.manifest import ManifestOptions
from tests.simulation.workload import FALLBACK_MODEL

PHOTO_MODEL = "nano-banana-2-lite-beta"
CLIP_MODEL = "nano-banana-2-beta"
MODERATED_MARKER = " [moderate]"
PRIVATE_PREFIX = "private-"
SIZES = ("1:1", "16:9", "9:16")


def score_file(file, generation):
    return hashlib.sha256(file.read_bytes()).digest()[0]


def check_file(file, generation):
    return passes_check(hashlib.sha256(file.read_bytes()).hexdigest())


def passes_check(sha256):
    return sha256[-1] >= "4"


SELECT_RULES = ("all", "first", "manual", score_file)


class Slot(NamedTuple):
    """A generation in the user's terms. Renaming or reordering does not change it."""

    sku: str
    step: str
    size: str | None
    candidate: int


class Request(NamedTuple):
    prompt: str
    size: str | None = None
    parent_sha256: str | None = None


@dataclass(frozen=True)
class Row:
    sku: str
    subject: str
    """Rows with one subject have equal input."""
    id: str | None


@dataclass(frozen=True)
class Settings:
    is_pipeline: bool
    select: object
    sizes: tuple[str, ...]
    candidate_count: int
    has_check: bool
    has_fallback: bool
    name_suffix: str = ""
    """Of the names of both steps."""
    clip_version: int = 0

    def list_photo_requests(self, row):
        """Return the request of each photo of `row`, by slot."""
        return {
            Slot(row.sku, "photo", size, candidate): Request(f"photo of {row.subject}", size)
            for size in self.sizes or [None]
            for candidate in range(1, self.candidate_count + 1)
        }

    def get_clip_prompt(self, subject):
        return f"clip {self.clip_version} of {subject}"


class Table:
    def __init__(self, random):
        self._random, self._numbers = random, itertools.count()
        self.has_ids, self._has_references = random.random() < 0.6, random.random() < 0.4
        is_pipeline = random.random() < 0.6
        sizes, candidate_count = random.choice([((), 1), ((), 2), ((), 2), (SIZES[:2], 1)])
        self.settings = Settings(
            is_pipeline,
            random.choice(SELECT_RULES) if is_pipeline else "all",
            sizes,
            candidate_count,
            has_check=random.random() < 0.3,
            has_fallback=random.random() < 0.3,
        )
        self.rows, self._removed_rows = [], []
        self._private_columns, self._signature = ["cost_price"], 0
        for _ in range(random.choice([2, 2, 3])):
            self.add_row()

    def build_cells(self, rows):
        return [self._build_row_cells(row) for row in rows]

    def build_options(self, *, for_failed_csv=False):
        settings = self.settings
        options = {
            "checks": [check_file] * settings.has_check,
            "fallback_models": [FALLBACK_MODEL] * settings.has_fallback,
        }
        if for_failed_csv:
            return options
        options["candidates"] = settings.candidate_count
        if settings.sizes:
            options["matrix"] = {"size": list(settings.sizes)}
        if not settings.is_pipeline:
            manifest = ManifestOptions(model=PHOTO_MODEL, prompt="photo of {subject}", keep=["*"])
            return options | {"manifest": manifest}
        photo_name, clip_name = f"photo{settings.name_suffix}", f"clip{settings.name_suffix}"
        photo_input = {"prompt": "photo of {subject}"}
        if self._has_references:
            photo_input["image_urls"] = "{image_urls}"
        clip_input = {
            "prompt": settings.get_clip_prompt("{subject}"),
            "image_urls": f"{{steps.{photo_name}.file}}",
        }
        steps = {
            photo_name: {"model": PHOTO_MODEL, "input": photo_input, "select": settings.select} | options,
            clip_name: {"model": CLIP_MODEL, "input": clip_input},
        }
        return {"pipeline": {"steps": steps}}

    def list_edits(self, *, is_partial):
        """In a partial run, a row under a new id is a new row, so only a full run follows `rename_rows`."""
        settings = self.settings
        return [
            *(self.shuffle_rows, self.add_column, self.rename_column, self.edit_subject),
            *(self.change_candidate_count, self.toggle_check),
            *[self.add_row] * 2 * (len(self.rows) < 4),
            *[self.remove_row] * (len(self.rows) > 1),
            *[self.restore_row] * 2 * bool(self._removed_rows),
            *[self.rename_rows] * (self.has_ids and not is_partial),
            *[self.sign_urls] * self._has_references,
            *[self.swap_sizes, self.replace_size] * bool(settings.sizes),
            *[self.rename_steps, self.change_select, self.edit_clip_prompt] * settings.is_pipeline,
        ]

    def add_row(self):
        sku = f"sku{next(self._numbers)}"
        self._insert_row(Row(sku, self._choose_subject(), f"id-{sku}" if self.has_ids else None))

    def remove_row(self):
        self._removed_rows.append(self.rows.pop(self._random.randrange(len(self.rows))))

    def restore_row(self):
        self._insert_row(self._removed_rows.pop())

    def shuffle_rows(self):
        self._random.shuffle(self.rows)

    def rename_rows(self):
        self.rows = [replace(row, id=f"id{next(self._numbers)}") for row in self.rows]

    def edit_subject(self):
        index = self._random.randrange(len(self.rows))
        self.rows[index] = replace(self.rows[index], subject=self._choose_subject())

    def add_column(self):
        self._private_columns.append(f"supplier{next(self._numbers)}")

    def rename_column(self):
        self._private_columns[0] = f"price{next(self._numbers)}"

    def sign_urls(self):
        self._signature += 1

    def change_candidate_count(self):
        self.settings = replace(self.settings, candidate_count=3 - self.settings.candidate_count)

    def toggle_check(self):
        self.settings = replace(self.settings, has_check=not self.settings.has_check)

    def swap_sizes(self):
        self.settings = replace(self.settings, sizes=self.settings.sizes[::-1])

    def replace_size(self):
        (unused_size,) = set(SIZES) - set(self.settings.sizes)
        self.settings = replace(self.settings, sizes=(unused_size, self.settings.sizes[0]))

    def rename_steps(self):
        self.settings = replace(self.settings, name_suffix=f"-{next(self._numbers)}")

    def change_select(self):
        self.settings = replace(self.settings, select=self._random.choice(SELECT_RULES))

    def edit_clip_prompt(self):
        self.settings = replace(self.settings, clip_version=1 - self.settings.clip_version)

    def _insert_row(self, row):
        self.rows.insert(self._random.randint(0, len(self.rows)), row)

    def _choose_subject(self):
        moderated_weight = 1 if self.settings.is_pipeline else 3
        subjects = ["mug", "kite", "lamp", f"mug{MODERATED_MARKER}"]
        return self._random.choices(subjects, [10, 3, 2, moderated_weight])[0]

    def _build_row_cells(self, row):
        cells = {"id": row.id} if self.has_ids else {}
        cells |= {"sku": row.sku, "subject": row.subject}
        cells |= dict.fromkeys(self._private_columns, f"{PRIVATE_PREFIX}{row.sku}")
        if self._has_references:
            cells["image_urls"] = (
                f"https://assets.example/a.png?X-Amz-Date=20270104T00000{self._signature}Z"
                f"&X-Amz-Expires=604800&X-Amz-Signature={PRIVATE_PREFIX}{self._signature}"
            )
        return cells
