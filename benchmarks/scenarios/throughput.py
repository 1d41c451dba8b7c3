"""Generations so fast that only overhead remains, against a hand-written Prefect flow and a bare script."""

from collections.abc import Mapping
from dataclasses import dataclass

from benchmarks import manifests
from benchmarks.harness import Harness, PrefectServer, start_prefect_server
from benchmarks.processes import Measurement, build_script_command
from benchmarks.report import Report, Target
from benchmarks.sandbox import FAST_GENERATION
from benchmarks.verification import list_prompts, verify_bucket, verify_destination

_MAX_IN_FLIGHT = 500
_DIRECT, _WITH_SERVER, _BARE_SCRIPT = "`run`, direct", "`run`, Prefect server", "Bare script"
_NO_SLOWER = Target(maximum=1, goal=0.7)


@dataclass(frozen=True)
class Workload:
    harness: Harness
    full_row_count: int
    result_options: Mapping[str, object]

    @property
    def rows(self) -> manifests.Rows:
        return manifests.build_rows(self.harness.settings.scale_size(self.full_row_count))

    def describe_method(self, results: str) -> str:
        return f"{len(self.rows):,} rows of {results}, generation 0.2-0.5 s, {_MAX_IN_FLIGHT} in flight."

    def measure_run(self, prefect: PrefectServer | None = None) -> Measurement:
        with self.harness.open_trial(prefect, **FAST_GENERATION, **self.result_options) as trial:
            manifest = manifests.write_manifest(self.rows, trial.directory)
            measurement = trial.measure_run(manifest, f"--max-in-flight={_MAX_IN_FLIGHT}")
            verify_destination(trial, list_prompts(self.rows))
        return measurement

    def measure_bare_script(self, thread_count: int, mode: str = "") -> Measurement:
        return self._measure_baseline("bare_script.py", None, _MAX_IN_FLIGHT, thread_count, mode)

    def measure_flow(self, prefect: PrefectServer, thread_count: int) -> Measurement:
        return self._measure_baseline("prefect_flow.py", prefect, thread_count)

    def _measure_baseline(self, name: str, prefect: PrefectServer | None, *arguments: object) -> Measurement:
        with self.harness.open_trial(prefect, **FAST_GENERATION, **self.result_options) as trial:
            manifest = manifests.write_manifest(self.rows, trial.directory)
            command = build_script_command(f"baselines/{name}", manifest, trial.bucket, *arguments)
            # The CLI does not print Prefect's log either.
            measurement = trial.measure_command(command, {"PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "ERROR"})
            verify_bucket(trial, self.rows, trial.bucket)
        return measurement


def build_standard_workload(harness: Harness) -> Workload:
    return Workload(harness, 5_000, {"result_bytes": 100_000})


def measure_throughput(harness: Harness, report: Report) -> None:
    settings, workload = harness.settings, build_standard_workload(harness)
    report.method = (
        f"{workload.describe_method('100 KB')} The flow has three tasks per row and {settings.flow_threads} "
        f"threads, and the script {settings.script_threads} upload threads. Each round has a new Prefect server, "
        "and the events that it has not processed when a command exits are not counted."
    )
    flow = "Prefect flow"
    for round_index in settings.get_rounds(3):
        report.add_measurement(_DIRECT, workload.measure_run())
        report.add_measurement(_BARE_SCRIPT, workload.measure_bare_script(settings.script_threads))
        with start_prefect_server() as prefect:
            report.add_measurement(_WITH_SERVER, workload.measure_run(prefect))
            if settings.flow_rounds is None or round_index < settings.flow_rounds:
                report.add_measurement(flow, workload.measure_flow(prefect, settings.flow_threads))
    for label in (_DIRECT, _WITH_SERVER):
        report.add_ratio(f"{label}: speedup over the Prefect flow", flow, label, Target(minimum=9, goal=12))
        report.add_ratio(f"{label}: time relative to the bare script", label, _BARE_SCRIPT, _NO_SLOWER)


def measure_large_results(harness: Harness, report: Report) -> None:
    workload = Workload(harness, 1_000, {"result_bytes": 2_000_000})
    report.method = workload.describe_method("2 MB (a 256×256 PNG with padding)")
    for _ in harness.settings.get_rounds(3):
        report.add_measurement(_DIRECT, workload.measure_run())
        report.add_measurement(_BARE_SCRIPT, workload.measure_bare_script(harness.settings.script_threads))
    report.add_ratio(f"{_DIRECT}: time relative to the bare script", _DIRECT, _BARE_SCRIPT, _NO_SLOWER)


def measure_decoding(harness: Harness, report: Report) -> None:
    workload, thread_count = Workload(harness, 300, {"photo_format": "png"}), harness.settings.script_threads
    report.method = (
        f"{workload.describe_method('1024×1024 PNG photos')} `run` also stores a thumbnail of each image."
    )
    decoding_script = "Bare script that decodes"
    for _ in harness.settings.get_rounds(1):
        report.add_measurement(_DIRECT, workload.measure_run())
        report.add_measurement(decoding_script, workload.measure_bare_script(thread_count, "decode"))
        report.add_measurement(_BARE_SCRIPT, workload.measure_bare_script(thread_count))
    report.add_ratio(f"{_DIRECT}: time relative to the script that decodes", _DIRECT, decoding_script)
    report.add_ratio(f"{_DIRECT}: time relative to the script that does not", _DIRECT, _BARE_SCRIPT)
