"""The cost of the built-in checks: time with photos, and memory with large videos."""

from benchmarks import manifests
from benchmarks.harness import Harness
from benchmarks.report import Report, Target
from benchmarks.scenarios.scaling import FLAT_MEMORY
from benchmarks.scheduling import MAX_IN_FLIGHT, add_duration_marker, draw_durations
from benchmarks.verification import list_prompts, verify_destination, verify_equal
from evolink_flows.checks import BUILT_IN_CHECKS


def measure_checks(harness: Harness, report: Report) -> None:
    rows = manifests.build_rows(harness.settings.scale_size(300))
    for row, seconds in zip(rows, draw_durations(len(rows)), strict=True):
        row.update(prompt=add_duration_marker(row["prompt"], seconds), size="1:1")
    report.method = (
        f"{len(rows):,} photos of 1024×1024, generation 2-6 s with the same seed in each run, {MAX_IN_FLIGHT} in "
        "flight, direct. The baseline passes `--skip-check` for every built-in check."
    )
    skip_flags = [f"--skip-check={name}" for name in BUILT_IN_CHECKS]
    for photo_format in ("png", "jpeg"):
        name = photo_format.upper()
        flags_by_label = {f"{name}, default checks": [], f"{name}, no checks": skip_flags}
        for _ in harness.settings.get_rounds(1):
            for label, flags in flags_by_label.items():
                with harness.open_trial(photo_format=photo_format) as trial:
                    manifest = manifests.write_manifest(rows, trial.directory)
                    report.add_measurement(label, trial.measure_run(manifest, *flags))
                    results = verify_destination(trial, list_prompts(rows))
                checked_count = sum(bool(result["checks"]) for result in results)
                verify_equal("Results with checks", checked_count, 0 if flags else len(rows))
        checked, unchecked = flags_by_label
        report.add_ratio(f"{name}: time relative to no checks", checked, unchecked, Target(maximum=1.05))


def measure_video_memory(harness: Harness, report: Report) -> None:
    report.method = "Four MP4 results with padding, default checks, direct."
    rows = [row | {"duration": "5"} for row in manifests.build_rows(4, "wan3.0-text-to-video")]
    sizes = [harness.settings.scale_size(size) for size in (50_000_000, 500_000_000)]
    small, large = labels = [f"Videos of {size / 1e6:g} MB" for size in sizes]
    for _ in harness.settings.get_rounds(1):
        for label, size in zip(labels, sizes, strict=True):
            with harness.open_trial(result_bytes=size) as trial:
                report.add_measurement(
                    label, trial.measure_run(manifests.write_manifest(rows, trial.directory))
                )
                results = verify_destination(trial, list_prompts(rows))
            checks = [(check["name"], check["status"]) for result in results for check in result["checks"]]
            verify_equal("Passed `duration` checks", checks.count(("duration", "passed")), len(rows))
    report.add_ratio("Peak memory at ten times the file size", large, small, FLAT_MEMORY, "peak_mb")
