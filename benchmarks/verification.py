"""Compare what a command stored with the sandbox's books. A measurement counts only if they agree."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from benchmarks.harness import Trial
from benchmarks.manifests import Rows
from benchmarks.processes import BenchmarkError
from benchmarks.seaweed import MEDIA_SUFFIXES


def verify_equal(description: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise BenchmarkError(f"{description}: expected {expected!r}, got {actual!r}.")


def list_prompts(rows: Rows) -> list[str]:
    return [row["prompt"] for row in rows]


def verify_tasks(trial: Trial, prompts: Iterable[str]) -> dict[str, Any]:
    """Verify that the sandbox completed one task for each item of `prompts`, and return those tasks by id."""
    tasks = {task["id"]: task for task in trial.sandbox.read_books()["tasks"] if task["status"] != "failed"}
    _verify_same_items("Prompts in the books", (task["input"]["prompt"] for task in tasks.values()), prompts)
    return tasks


def verify_files(tasks: Mapping[str, Any], hashes: Mapping[str, str]) -> None:
    """Verify that `hashes` are exactly those of the tasks' results, and that no two are equal."""
    expected_hashes = (sha256 for task in tasks.values() for sha256 in task["sha256s"])
    _verify_same_items("Hashes of the stored files", hashes.values(), expected_hashes)
    verify_equal("Distinct files", len(set(hashes.values())), len(hashes))


def verify_bucket(trial: Trial, rows: Rows, bucket: str) -> None:
    verify_files(verify_tasks(trial, list_prompts(rows)), trial.harness.s3.hash_media(bucket))


def verify_destination(
    trial: Trial, prompts: Iterable[str], *, directory: Path | None = None, rejected_count: int = 0
) -> list[Any]:
    """Verify the tasks, the files and `results.jsonl` of the trial's bucket, or of `directory`.

    `rejected_count` is the number of paid attempts that a later attempt replaced. Return the results.
    """
    tasks = verify_tasks(trial, prompts)
    hashes = hash_directory(directory) if directory else trial.harness.s3.hash_media(trial.bucket)
    verify_files(tasks, hashes)
    results = load_results(trial, directory)
    verify_equal("Lines in results.jsonl", len(results), len(tasks) - rejected_count)
    verify_equal("Distinct task ids", len({result["task_id"] for result in results}), len(results))
    hash_by_id = {result["id"]: result["files"][0]["sha256"] for result in results if result["files"]}
    for result in results:
        name = result["id"]
        verify_equal(f"Status of {name}", result["status"], "stored")
        task = tasks[result["task_id"]]
        verify_equal(f"Prompt of {name}", result["input"]["prompt"], task["input"]["prompt"])
        verify_equal(
            f"Files of {name}", [hashes.get(file["path"]) for file in result["files"]], task["sha256s"]
        )
        if parent_ids := result["parent_ids"]:
            verify_equal(
                f"Parents of {name}", task["reference_sha256s"], [hash_by_id[each] for each in parent_ids]
            )
        elif references := result["input"].get("image_urls"):
            expected_hashes = [_hash_file(trial.directory / reference) for reference in references]
            verify_equal(f"References of {name}", task["reference_sha256s"], expected_hashes)
    return results


def load_results(trial: Trial, directory: Path | None = None) -> list[Any]:
    if directory:
        data = (directory / "results.jsonl").read_bytes()
    else:
        data = trial.harness.s3.read_object(trial.bucket, "results.jsonl")
    return [json.loads(line) for line in data.splitlines()]


def hash_directory(directory: Path) -> dict[str, str]:
    """Return the SHA-256 of every media file under `directory`, by relative path."""
    paths = (path for path in directory.rglob("*") if path.suffix in MEDIA_SUFFIXES)
    return {path.relative_to(directory).as_posix(): _hash_file(path) for path in paths}


def _hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _verify_same_items(description: str, actual: Iterable[str], expected: Iterable[str]) -> None:
    actual_counts, expected_counts = Counter(actual), Counter(expected)
    missing, unexpected = expected_counts - actual_counts, actual_counts - expected_counts
    if missing or unexpected:
        raise BenchmarkError(
            f"{description}: {missing.total()} missing and {unexpected.total()} unexpected, "
            f"such as {next(iter(missing or unexpected))!r}."
        )
