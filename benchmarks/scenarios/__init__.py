"""Each scenario measures its commands, verifies their output, and adds its metrics to a report."""

from collections.abc import Callable

from benchmarks.harness import Harness
from benchmarks.report import Report
from benchmarks.scenarios import (
    checks,
    collect,
    features,
    gallery,
    pipeline,
    rerun,
    results,
    scaling,
    schedule,
    startup,
    throughput,
    tune,
)

type Scenario = Callable[[Harness, Report], None]

DEFAULT_SCENARIOS: dict[str, Scenario] = {
    "throughput": throughput.measure_throughput,
    "startup": startup.measure_startup,
    "schedule": schedule.measure_schedule,
    "large-results": throughput.measure_large_results,
    "collect": collect.measure_collect,
    "decoding": throughput.measure_decoding,
    "memory": scaling.measure_memory,
    "million": scaling.measure_million_rows,
    "status": scaling.measure_status,
    "rerun": rerun.measure_rerun,
    "pipeline": pipeline.measure_pipeline,
    "planning": pipeline.measure_planning,
    "checks": checks.measure_checks,
    "videos": checks.measure_video_memory,
    "gallery": gallery.measure_gallery,
    "read-results": results.measure_reading,
    "export": results.measure_export,
    "results-memory": results.measure_memory,
    "features": features.measure_feature_sample,
}
SCENARIOS = DEFAULT_SCENARIOS | {"features-all": features.measure_all_features, "tune": tune.tune_baselines}
