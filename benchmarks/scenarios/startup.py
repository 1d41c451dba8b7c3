"""One row from the command line with no Prefect server configured, against the baseline release."""

from benchmarks import manifests
from benchmarks.environments import BASELINE_COMMIT, ISOLATED_ENVIRONMENT, install_baseline_release
from benchmarks.harness import Harness
from benchmarks.processes import Measurement
from benchmarks.report import Report, Target
from benchmarks.sandbox import FAST_GENERATION
from benchmarks.verification import list_prompts, verify_bucket, verify_destination


def measure_startup(harness: Harness, report: Report) -> None:
    report.method = (
        f"One row of 100 KB, generation 0.2-0.5 s. {BASELINE_COMMIT} starts Prefect's temporary server. "
        "Its first run, which creates that server's database, is not counted."
    )
    rows, python = manifests.build_rows(1), install_baseline_release()
    current, baseline = "`run`, direct", f"`run` at {BASELINE_COMMIT}"

    def measure_baseline() -> Measurement:
        with harness.open_trial(**FAST_GENERATION, result_bytes=100_000) as trial:
            manifest = manifests.write_manifest(rows, trial.directory)
            command = [
                python,
                "-m",
                "evolink_flows",
                "run",
                str(manifest),
                f"--to={trial.destination}",
                "--yes",
            ]
            measurement = trial.measure_command(command, ISOLATED_ENVIRONMENT)
            verify_bucket(trial, rows, trial.bucket)
        return measurement

    measure_baseline()
    for _ in harness.settings.get_rounds(3):
        with harness.open_trial(**FAST_GENERATION, result_bytes=100_000) as trial:
            report.add_measurement("`--help`", trial.measure_cli("--help"))
            report.add_measurement(
                current, trial.measure_run(manifests.write_manifest(rows, trial.directory))
            )
            verify_destination(trial, list_prompts(rows))
        report.add_measurement(baseline, measure_baseline())
    report.add_ratio(
        f"{current}: speedup over {BASELINE_COMMIT}", baseline, current, Target(minimum=4, goal=8)
    )
