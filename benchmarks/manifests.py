"""Rows to generate, and their manifest files."""

import csv
import json
from collections.abc import Mapping
from pathlib import Path

from evolink_flows.sandbox.samples import Sample

IMAGE_MODEL = "z-image-turbo"
REFERENCE_MODEL = "nano-banana-2-lite-beta"

type Rows = list[dict[str, str]]


def build_rows(row_count: int, model: str = IMAGE_MODEL) -> Rows:
    """Return rows with distinct prompts, which identify their tasks in the sandbox's books."""
    return [
        {"id": f"sku-{index}", "model": model, "prompt": f"A studio photo of product {index} on linen"}
        for index in range(row_count)
    ]


def add_references(rows: Rows, directory: Path, file_bytes: int) -> Rows:
    """Write a distinct reference image for each row, and return the rows with `image_urls`."""
    for row in rows:
        sample = Sample("image", row["prompt"], label=row["id"], size=file_bytes)
        (directory / f"{row['id']}.png").write_bytes(b"".join(sample.build_chunks()))
    return [row | {"image_urls": f"{row['id']}.png"} for row in rows]


def write_manifest(rows: Rows, directory: Path, name: str = "rows.csv") -> Path:
    with (path := directory / name).open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_pipeline(steps: Mapping[str, object], directory: Path) -> Path:
    (path := directory / "pipeline.json").write_text(json.dumps({"steps": steps}))
    return path


def build_chain(prompts: Mapping[str, str], model: str = REFERENCE_MODEL) -> dict[str, dict[str, object]]:
    """Return a pipeline step for each name in `prompts`. Each takes the previous step's file as a reference."""
    steps: dict[str, dict[str, object]] = {}
    reference: dict[str, str] = {}
    for name, prompt in prompts.items():
        steps[name] = {"model": model, "input": {"prompt": prompt, **reference}}
        reference = {"image_urls": f"{{steps.{name}.file}}"}
    return steps
