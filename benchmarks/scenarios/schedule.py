"""Slow generations: the time relative to the ideal schedule, and the number of API requests."""

from benchmarks import manifests
from benchmarks.harness import Harness
from benchmarks.report import Report, Target
from benchmarks.scheduling import MAX_IN_FLIGHT, add_duration_marker, compute_ideal_seconds, draw_durations
from benchmarks.verification import list_prompts, verify_destination

_SUBMIT_LATENCY_SECONDS = 0.2


def measure_schedule(harness: Harness, report: Report) -> None:
    rows = manifests.build_rows(harness.settings.scale_size(1_000))
    # The sandbox starts a task when the request arrives, so the marker must include the latency.
    durations = [seconds + _SUBMIT_LATENCY_SECONDS for seconds in draw_durations(len(rows))]
    for row, seconds in zip(rows, durations, strict=True):
        row["prompt"] = add_duration_marker(row["prompt"], seconds)
    ideal_seconds = compute_ideal_seconds([seconds] for seconds in durations)
    report.method = (
        f"{len(rows):,} rows of 100 KB, generation 2-6 s, submit latency {_SUBMIT_LATENCY_SECONDS} s, "
        f"{MAX_IN_FLIGHT} in flight. The ideal schedule runs the rows in order with no overhead, "
        f"in {ideal_seconds:.1f} s."
    )
    label, requests_per_row = "`run`, direct", []
    for _ in harness.settings.get_rounds(3):
        with harness.open_trial(
            submit_latency_seconds=_SUBMIT_LATENCY_SECONDS, result_bytes=100_000
        ) as trial:
            report.add_measurement(label, trial.measure_run(manifests.write_manifest(rows, trial.directory)))
            verify_destination(trial, list_prompts(rows))
            request_counts = trial.sandbox.read_books()["requests"]
        api_request_count = sum(count for route, count in request_counts.items() if "/media/" not in route)
        requests_per_row.append(api_request_count / len(rows))
    ratios = [seconds / ideal_seconds for seconds in report.list_values(label)]
    report.add_metric(
        f"{label}: time relative to the ideal schedule", ratios, Target(maximum=1.05, goal=1.03)
    )
    report.add_metric("API requests per row", requests_per_row, Target(maximum=1.3))
