"""The memory and time of each command as a destination grows."""

import json

from benchmarks.destinations import SharedDestination, fabricate_destination, generate_destination
from benchmarks.harness import Harness, Trial
from benchmarks.processes import Measurement, build_script_command
from benchmarks.report import Report, Target
from benchmarks.verification import verify_equal

FLAT_MEMORY = Target(maximum=1.3)
_FABRICATION_METHOD = (
    "99.9% of the rows of the largest destination are fabricated: their events are written through the ledger's "
    "API, and their files are one-byte placeholders."
)


def measure_memory(harness: Harness, report: Report) -> None:
    report.method = (
        "Direct commands on a local directory. `run` generates the rows, with instant results of about 2 KB and "
        "500 in flight. The reports are `results.jsonl`, the CSV files and the gallery, written again from the ledger."
    )
    small, large = (generate_destination(harness, row_count) for row_count in (10_000, 100_000))
    with harness.open_trial() as trial:
        for shared in (small, large):
            command = build_script_command("commands/write_reports.py", shared.directory)
            measurements = _measure_commands(trial, shared)
            measurements["Reports"] = trial.measure_command(command, profile_name="reports")
            for name, measurement in measurements.items():
                report.add_measurement(format_label(name, shared), measurement)
    for name in measurements:
        labels = (format_label(name, large), format_label(name, small))
        report.add_ratio(f"{name}: peak memory at ten times the rows", *labels, FLAT_MEMORY, "peak_mb")


def measure_million_rows(harness: Harness, report: Report) -> None:
    report.method = (
        f"Direct commands on a local directory. {_FABRICATION_METHOD} `run` plans every row, generates the "
        "remaining 0.1% and writes the reports for all, so its peak includes the reports."
    )
    shared = fabricate_destination(harness, 1_000_000)
    with harness.open_trial() as trial:
        for name, measurement in _measure_commands(trial, shared).items():
            report.add_measurement(label := format_label(name, shared), measurement)
            report.add_metric(f"{label}: peak MB", report.list_values(label, "peak_mb"), Target(maximum=400))


def measure_status(harness: Harness, report: Report) -> None:
    report.method = (
        f"Direct commands on a local directory. {_FABRICATION_METHOD} The target is equal times, with 20% "
        "allowed for noise."
    )
    small, large = generate_destination(harness, 10_000), fabricate_destination(harness, 1_000_000)
    with harness.open_trial() as trial:
        for name in ("status", "collect"):
            for _ in harness.settings.get_rounds(3):
                for shared in (small, large):
                    measurement = trial.measure_cli(name, shared.directory, "--json")
                    verify_summary(measurement, shared)
                    report.add_measurement(format_label(f"`{name}`", shared), measurement)
            labels = (format_label(f"`{name}`", large), format_label(f"`{name}`", small))
            report.add_ratio(f"`{name}`: time at 100 times the rows", *labels, Target(maximum=1.2))


def format_label(name: str, shared: SharedDestination) -> str:
    return f"{name}, {shared.row_count:,} rows"


def verify_summary(measurement: Measurement, shared: SharedDestination) -> None:
    counts = json.loads(measurement.output)["counts"]
    verify_equal("Counts in the summary", counts, {"stored": shared.row_count})


def _measure_commands(trial: Trial, shared: SharedDestination) -> dict[str, Measurement]:
    plan = trial.measure_cli("plan", shared.manifest, "--json")
    status = trial.measure_cli("status", shared.directory, "--json")
    costs = trial.measure_cli("costs", shared.directory, "--json")
    total_uc = json.loads(plan.output)["total_uc"]
    verify_summary(status, shared)
    verify_equal("`spent_uc` of `status`", json.loads(status.output)["spent_uc"], total_uc)
    groups = [(group["rows"], group["spent_uc"]) for group in json.loads(costs.output)["groups"]]
    verify_equal("Groups of `costs`", groups, [(shared.row_count, total_uc)])
    return {"`plan`": plan, "`run`": shared.load_run_measurement(), "`status`": status, "`costs`": costs}
