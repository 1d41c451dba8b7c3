"""Storing results that have already been generated: `collect` against img2dataset on the same URLs."""

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import replace

from benchmarks import manifests
from benchmarks.environments import ISOLATED_ENVIRONMENT, install_img2dataset
from benchmarks.harness import Harness, Trial
from benchmarks.processes import CLI, Measurement, start_service, wait_until
from benchmarks.report import Report, Target
from benchmarks.sandbox import INSTANT_GENERATION
from benchmarks.verification import list_prompts, verify_bucket, verify_destination, verify_equal

_OFFLINE_ENVIRONMENT = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "NO_ALBUMENTATIONS_UPDATE": "1",
}


def measure_collect(harness: Harness, report: Report) -> None:
    thread_count = harness.settings.img2dataset_threads
    current, baseline = "`collect`, direct", "img2dataset"
    with open_interrupted_run(harness) as (original, rows):
        report.method = (
            f"{len(rows):,} completed results of 100 KB. img2dataset has {thread_count} threads per core and does "
            "not re-encode. It writes a JSON file beside each image, which cannot be disabled."
        )
        for _ in harness.settings.get_rounds(3):
            with harness.s3.create_bucket() as bucket:
                harness.s3.copy_bucket(original.bucket, bucket)
                trial = replace(original, bucket=bucket)
                report.add_measurement(current, trial.measure_cli("collect", trial.destination))
                verify_destination(trial, list_prompts(rows))
            report.add_measurement(baseline, measure_img2dataset(original, rows, thread_count))
    report.add_ratio(f"{current}: speedup over img2dataset", baseline, current, Target(minimum=3, goal=4))


def measure_img2dataset(trial: Trial, rows: manifests.Rows, thread_count: int) -> Measurement:
    (url_list := trial.directory / "urls.txt").write_text("\n".join(trial.sandbox.list_result_urls()))
    process_count = os.cpu_count() or 1
    with trial.harness.s3.create_bucket() as bucket:
        options = {
            "url_list": url_list,
            "output_folder": f"s3://{bucket}/images",
            "output_format": "files",
            "encode_format": "png",
            "encode_quality": 0,
            "disable_all_reencoding": True,
            "extract_exif": False,
            "enable_wandb": False,
            "processes_count": process_count,
            "thread_count": thread_count,
            "number_sample_per_shard": math.ceil(len(rows) / process_count),
        }
        command = [install_img2dataset(), *(f"--{name}={value}" for name, value in options.items())]
        measurement = trial.measure_command(command, _OFFLINE_ENVIRONMENT | ISOLATED_ENVIRONMENT)
        verify_bucket(trial, rows, bucket)
    return measurement


@contextlib.contextmanager
def open_interrupted_run(harness: Harness) -> Iterator[tuple[Trial, manifests.Rows]]:
    """Yield a trial whose run submitted every row and was terminated while all downloads failed."""
    rows = manifests.build_rows(harness.settings.scale_size(2_000))
    with harness.open_trial(**INSTANT_GENERATION, result_bytes=100_000) as trial:
        trial.sandbox.set_faults(media_forbidden=-1)
        manifest = manifests.write_manifest(rows, trial.directory)
        command = [
            *CLI,
            "run",
            str(manifest),
            f"--to={trial.destination}",
            "--yes",
            f"--max-in-flight={len(rows)}",
        ]
        with start_service(command, trial.environment, trial.directory / "run.log", ready_text=""):
            wait_until(
                lambda: len(trial.sandbox.read_books()["tasks"]) >= len(rows),
                "every row to be submitted",
                interval_seconds=2,
            )
        trial.sandbox.set_faults(media_forbidden=0)
        verify_equal("Files stored before `collect`", len(harness.s3.hash_media(trial.bucket)), 0)
        yield trial, rows
