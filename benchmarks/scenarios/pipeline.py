"""Pipelines: how well their steps overlap, and the cost of planning them."""

import json
import random

from benchmarks import manifests
from benchmarks.harness import Harness
from benchmarks.report import Report, Target
from benchmarks.scenarios.scaling import FLAT_MEMORY
from benchmarks.scheduling import MAX_IN_FLIGHT, add_duration_marker, compute_ideal_seconds, draw_durations
from benchmarks.verification import (
    list_prompts,
    load_results,
    verify_bucket,
    verify_destination,
    verify_equal,
)

_STRAGGLER_SECONDS = 12
_STRAGGLER_RATE = 0.05


def measure_pipeline(harness: Harness, report: Report) -> None:
    row_count = harness.settings.scale_size(500)
    photo_rows, photo_durations = _build_step_rows(row_count, "Photo", seed=1)
    edit_rows, edit_durations = _build_step_rows(row_count, "Edit", seed=2)
    ideal_seconds = compute_ideal_seconds(zip(photo_durations, edit_durations, strict=True))
    report.method = (
        f"{row_count:,} rows of two steps, in which the second takes the first's file. Results of 100 KB, "
        f"{MAX_IN_FLIGHT} in flight, direct. Generation takes 2-6 s, or {_STRAGGLER_SECONDS} s for "
        f"{_STRAGGLER_RATE:.0%} of tasks. The ideal schedule runs the rows in order, each child immediately after "
        f"its parent, in {ideal_seconds:.1f} s."
    )
    table = [
        {"id": photo["id"], "photo_prompt": photo["prompt"], "edit_prompt": edit["prompt"]}
        for photo, edit in zip(photo_rows, edit_rows, strict=True)
    ]
    steps = manifests.build_chain({"photo": "{photo_prompt}", "edit": "{edit_prompt}"})
    pipeline, first_run, second_run = "Pipeline", "First of two runs", "Second of two runs"
    for _ in harness.settings.get_rounds(1):
        with harness.open_trial(result_bytes=100_000) as trial:
            flag = f"--pipeline={manifests.write_pipeline(steps, trial.directory)}"
            report.add_measurement(
                pipeline, trial.measure_run(manifests.write_manifest(table, trial.directory), flag)
            )
            verify_destination(trial, list_prompts(photo_rows + edit_rows))
        with harness.open_trial(result_bytes=100_000) as trial:
            report.add_measurement(
                first_run, trial.measure_run(manifests.write_manifest(photo_rows, trial.directory))
            )
            rows = [
                row | {"image_urls": f"{trial.destination}/{parent['files'][0]['path']}"}
                for row, parent in zip(edit_rows, load_results(trial), strict=True)
            ]
            manifest = manifests.write_manifest(rows, trial.directory)
            measurement = trial.measure_cli("run", manifest, f"--to={trial.destination}/edits", "--yes")
            report.add_measurement(second_run, measurement)
            verify_bucket(trial, photo_rows + edit_rows, trial.bucket)
    rounds = list(zip(*map(report.list_values, (pipeline, first_run, second_run)), strict=True))
    ideal_ratios = [seconds / ideal_seconds for seconds, _, _ in rounds]
    report.add_metric("Time relative to the ideal schedule", ideal_ratios, Target(maximum=1.1))
    sequential_ratios = [seconds / (first + second) for seconds, first, second in rounds]
    report.add_metric("Time relative to two runs in sequence", sequential_ratios)


def measure_planning(harness: Harness, report: Report) -> None:
    report.method = "`plan --json` of a plain manifest, and of a chain of three steps on the same table."
    small_count = harness.settings.scale_size(10_000)
    large_count = 10 * small_count
    steps = manifests.build_chain({name: f"{name}: {{prompt}}" for name in ("photo", "edit", "retouch")})
    cases = [(1, large_count), (3, large_count), (3, small_count)]
    labels = ["One step, {:,} rows", "Three steps, {:,} rows", "Three steps, {:,} rows"]
    labels = [label.format(row_count) for label, (_, row_count) in zip(labels, cases, strict=True)]
    with harness.open_trial() as trial:
        pipeline_flag = f"--pipeline={manifests.write_pipeline(steps, trial.directory)}"
        for _ in harness.settings.get_rounds(1):
            for label, (step_count, row_count) in zip(labels, cases, strict=True):
                rows = manifests.build_rows(row_count, manifests.REFERENCE_MODEL)
                flags = [pipeline_flag] if step_count > 1 else []
                measurement = trial.measure_cli(
                    "plan", manifests.write_manifest(rows, trial.directory), "--json", *flags
                )
                verify_equal(
                    "Quoted generations", len(json.loads(measurement.output)["rows"]), step_count * row_count
                )
                report.add_measurement(label, measurement)
    one_step, three_steps, three_steps_small = labels
    report.add_ratio("Three steps: time relative to one step", three_steps, one_step, Target(maximum=4))
    report.add_ratio(
        "Three steps: peak memory at ten times the rows",
        three_steps,
        three_steps_small,
        FLAT_MEMORY,
        "peak_mb",
    )


def _build_step_rows(row_count: int, name: str, seed: int) -> tuple[manifests.Rows, list[float]]:
    rows, durations = (
        manifests.build_rows(row_count, manifests.REFERENCE_MODEL),
        draw_durations(row_count, seed),
    )
    for index in random.Random(seed).sample(range(row_count), round(row_count * _STRAGGLER_RATE)):
        durations[index] = _STRAGGLER_SECONDS
    for row, seconds in zip(rows, durations, strict=True):
        row["prompt"] = add_duration_marker(f"{name}: {row['prompt']}", seconds)
    return rows, durations
