"""Sweep each baseline's thread count, so that comparisons use its fastest setting."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

from benchmarks.harness import Harness, start_prefect_server
from benchmarks.processes import Measurement
from benchmarks.report import Report
from benchmarks.scenarios import collect, throughput


def tune_baselines(harness: Harness, report: Report) -> None:
    report.method = "The workloads of `throughput` and `collect`. Pass the fastest values as options."
    workload = throughput.build_standard_workload(harness)

    def measure_flow(thread_count: int) -> Measurement:
        with start_prefect_server() as prefect:
            return workload.measure_flow(prefect, thread_count)

    def sweep_option(flag: str, measure: Callable[[int], Measurement], thread_counts: Sequence[int]) -> None:
        labels = {count: f"`{flag} {count}`" for count in thread_counts}
        for _ in harness.settings.get_rounds(1):
            for count, label in labels.items():
                report.add_measurement(label, measure(count))
        fastest = min(labels, key=lambda count: statistics.median(report.list_values(labels[count])))
        report.add_metric(f"Fastest `{flag}`", [fastest])

    sweep_option("--script-threads", workload.measure_bare_script, (4, 8, 16, 32, 64))
    with collect.open_interrupted_run(harness) as (trial, rows):
        sweep_option("--img2dataset-threads", partial(collect.measure_img2dataset, trial, rows), (16, 32, 64))
    sweep_option("--flow-threads", measure_flow, (8, 16, 32, 64))
