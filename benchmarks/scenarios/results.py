"""Reading and exporting results, against pandas and a loop of `copy_object`."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks import manifests
from benchmarks.destinations import MAX_IN_FLIGHT_FLAG, SharedDestination, generate_destination
from benchmarks.harness import Harness, Trial
from benchmarks.processes import Measurement, build_script_command
from benchmarks.report import Report, Target
from benchmarks.sandbox import INSTANT_GENERATION
from benchmarks.scenarios.scaling import FLAT_MEMORY, format_label
from benchmarks.seaweed import MEDIA_SUFFIXES
from benchmarks.verification import hash_directory, list_prompts, verify_equal, verify_files, verify_tasks


def measure_reading(harness: Harness, report: Report) -> None:
    shared = generate_destination(harness, 100_000)
    report.method = (
        f"{shared.row_count:,} results in a local directory. Seconds exclude start-up and imports."
    )
    arrow, pandas = "`read_results(...).to_arrow()`", "`pandas.read_json`"
    with harness.open_trial() as trial:
        for _ in harness.settings.get_rounds(3):
            report.add_measurement(arrow, _measure_read(trial, shared, "arrow"))
            report.add_measurement(pandas, _measure_read(trial, shared, "pandas"))
    report.add_ratio("`to_arrow`: speedup over `pandas.read_json`", pandas, arrow, Target(minimum=1))


def measure_export(harness: Harness, report: Report) -> None:
    rows, s3 = manifests.build_rows(harness.settings.scale_size(5_000)), harness.s3
    report.method = f"{len(rows):,} files of 100 KB, from one bucket to another. The loop is sequential."
    export, repeated_export, copy_loop = "`export`", "`export`, repeated", "Loop of `copy_object`"
    copied_counts = []
    with harness.open_trial(**INSTANT_GENERATION, result_bytes=100_000) as trial:
        trial.measure_run(manifests.write_manifest(rows, trial.directory), MAX_IN_FLIGHT_FLAG)
        tasks = verify_tasks(trial, list_prompts(rows))
        for _ in harness.settings.get_rounds(1):
            with s3.create_bucket() as bucket:
                arguments = ("export", trial.destination, f"--to=s3://{bucket}")
                report.add_measurement(export, trial.measure_cli(*arguments))
                verify_files(tasks, s3.hash_media(bucket))
                versions = _list_media_versions(harness, bucket)
                time.sleep(1)  # `LastModified` has a resolution of one second.
                report.add_measurement(repeated_export, trial.measure_cli(*arguments))
                copied_counts.append(len(_list_media_versions(harness, bucket) - versions))
            with s3.create_bucket() as bucket:
                command = build_script_command("baselines/copy_loop.py", trial.bucket, bucket)
                report.add_measurement(copy_loop, trial.measure_command(command))
                verify_files(tasks, s3.hash_media(bucket))
    report.add_ratio("`export`: speedup over the loop", copy_loop, export, Target(minimum=2))
    report.add_metric("Files copied by a repeated `export`", copied_counts, Target(maximum=0))


def measure_memory(harness: Harness, report: Report) -> None:
    report.method = "Iterating `read_results`, and `export` from one local directory to another."
    small, large = (generate_destination(harness, row_count) for row_count in (10_000, 100_000))
    with harness.open_trial() as trial:
        for shared in (small, large):
            report.add_measurement(
                format_label("`read_results`", shared), _measure_read(trial, shared, "stream")
            )
            with tempfile.TemporaryDirectory() as directory:
                measurement = trial.measure_cli("export", shared.directory, f"--to={directory}")
                report.add_measurement(format_label("`export`", shared), measurement)
                exported_hashes = set(hash_directory(Path(directory)).values())
                verify_equal("Distinct exported files", len(exported_hashes), shared.row_count)
    for name in ("`read_results`", "`export`"):
        labels = (format_label(name, large), format_label(name, small))
        report.add_ratio(f"{name}: peak memory at ten times the rows", *labels, FLAT_MEMORY, "peak_mb")


def _measure_read(trial: Trial, shared: SharedDestination, method: str) -> Measurement:
    command = build_script_command("commands/count_results.py", shared.directory, method)
    measurement = trial.measure_command(command, profile_name=method)
    result_count, seconds = measurement.output.split()
    verify_equal(f"Results read with {method}", int(result_count), shared.row_count)
    return replace(measurement, seconds=float(seconds))


def _list_media_versions(harness: Harness, bucket: str) -> set[tuple[str, object]]:
    objects = harness.s3.list_objects(bucket)
    return {(item["Key"], item["LastModified"]) for item in objects if item["Key"].endswith(MEDIA_SUFFIXES)}
