"""`run` with an unchanged manifest and nothing to generate, against the baseline release."""

from dataclasses import replace
from pathlib import Path

from benchmarks.destinations import SharedDestination, generate_destination
from benchmarks.environments import BASELINE_COMMIT, ISOLATED_ENVIRONMENT, install_baseline_release
from benchmarks.harness import Harness, Trial, start_prefect_server
from benchmarks.processes import Measurement, build_script_command, run_command
from benchmarks.report import Report, Target
from benchmarks.scenarios.scaling import verify_summary
from benchmarks.verification import verify_tasks
from evolink_flows.ledger.codec import ROOT


def measure_rerun(harness: Harness, report: Report) -> None:
    shared = generate_destination(harness, 100_000)
    report.method = (
        f"{shared.row_count:,} stored rows in a local directory. The destination of {BASELINE_COMMIT} is fabricated "
        "through that release's ledger API, and completed by one untimed run. Bytes written are the sizes of the "
        "ledger files that were created or replaced."
    )
    direct, with_server = "Rerun, direct", "Rerun, Prefect server"
    baseline = f"Rerun at {BASELINE_COMMIT}, Prefect server"
    written_kb: dict[str, list[float]] = {direct: [], with_server: [], baseline: []}
    with start_prefect_server() as prefect, harness.open_trial(prefect) as trial:
        baseline_shared = _fabricate_baseline_destination(trial, shared.row_count)
        for _ in harness.settings.get_rounds(1):
            for label, measure, label_trial, destination in (
                (direct, _measure_current, replace(trial, prefect=None), shared),
                (with_server, _measure_current, trial, shared),
                (baseline, _measure_baseline, trial, baseline_shared),
            ):
                files_before = _list_ledger_files(destination)
                measurement = measure(label_trial, destination)
                verify_summary(measurement, destination)
                verify_tasks(trial, [])
                report.add_measurement(label, measurement)
                written_files = _list_ledger_files(destination) - files_before
                written_kb[label].append(sum(size for _, _, size in written_files) / 1000)
    for label in (direct, with_server):
        report.add_ratio(
            f"{label}: time relative to {BASELINE_COMMIT}", label, baseline, Target(maximum=1 / 3)
        )
    for label, values in written_kb.items():
        target = None if label == baseline else Target(maximum=50)
        report.add_metric(f"{label}: KB written to the ledger", values, target)


def _measure_current(trial: Trial, shared: SharedDestination) -> Measurement:
    return trial.measure_run(shared.manifest, "--json", destination=shared.directory)


def _measure_baseline(trial: Trial, shared: SharedDestination) -> Measurement:
    arguments = ["run", str(shared.manifest), f"--to={shared.directory}", "--yes", "--json"]
    command = [install_baseline_release(), "-m", "evolink_flows", *arguments]
    return trial.measure_command(command, ISOLATED_ENVIRONMENT)


def _fabricate_baseline_destination(trial: Trial, row_count: int) -> SharedDestination:
    shared = SharedDestination(trial.harness.destinations_directory / f"format-1-{row_count}", row_count)
    if not shared.is_built:
        shared.reset_directory()
        arguments, python = (shared.manifest, shared.directory, row_count), install_baseline_release()
        command = build_script_command("commands/fabricate_format_1.py", *arguments, python=python)
        run_command(command, ISOLATED_ENVIRONMENT)
        shared.mark_built(_measure_baseline(trial, shared))
    return shared


def _list_ledger_files(shared: SharedDestination) -> set[tuple[Path, int, int]]:
    """Return the path, modification time and size of each file."""
    paths = (path for path in (shared.directory / ROOT).rglob("*") if path.is_file())
    return {(path, path.stat().st_mtime_ns, path.stat().st_size) for path in paths}
