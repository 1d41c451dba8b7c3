"""The gallery that `view` serves, in Chromium: its first screen, and the cost of a verdict."""

import re
import shutil
import statistics
import time
from collections import defaultdict

lazy from playwright.sync_api import Browser, Page, Request, sync_playwright

from benchmarks.destinations import PHOTO_ROW_COUNT, SharedDestination, generate_destination
from benchmarks.harness import Harness
from benchmarks.processes import CLI, BenchmarkError, Measurement, start_service
from benchmarks.report import Report, Target
from benchmarks.scenarios.scaling import format_label
from benchmarks.verification import verify_equal

_VERDICT_COUNT = 5
_IS_FIRST_SCREEN_LOADED = """() => {
  const images = [...document.querySelectorAll("article img")].filter(
    (image) => image.getBoundingClientRect().top < innerHeight);
  return images.length > 0 && images.every((image) => image.complete && image.naturalWidth > 0);
}"""
_ACCEPT_AND_MEASURE = """async (index) => {
  const card = document.querySelectorAll("article")[index];
  const startedAt = performance.now();
  card.querySelector("button.accept").click();
  do await new Promise(requestAnimationFrame);
  while (document.querySelectorAll("article")[index].dataset.verdict !== "accept");
  return performance.now() - startedAt;
}"""
_FIRST_SCREEN, _LOADED_MB = "First screen", "First screen, MB"
_DISPLAY_MS, _FIRST_SAVE_MS, _SAVE_MS = (
    "Verdict displayed, ms",
    "First verdict saved, ms",
    "Later verdict saved, ms",
)


def measure_gallery(harness: Harness, report: Report) -> None:
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        raise BenchmarkError("The scenario `gallery` needs `chromium` on PATH.")
    report.method = (
        f"`view` of a local directory whose first {PHOTO_ROW_COUNT} results are PNG photos of about 1.6 MB. Each round "
        "has a new server and an empty browser cache, at 1400×900. The first screen is timed from navigation until "
        "every visible image has loaded, and its bytes are counted until the network is idle. The target for a "
        "verdict is equal times, with 50% allowed for noise."
    )
    small, large = (generate_destination(harness, row_count) for row_count in (1_000, 100_000))
    samples: defaultdict[str, list[float]] = defaultdict(list)
    with harness.open_trial() as trial, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        for round_index in harness.settings.get_rounds(3):
            for shared in (small, large):
                log_path = trial.directory / f"view-{round_index}-{shared.row_count}.log"
                with start_service([*CLI, "view", str(shared.directory)], {}, log_path, "http://"):
                    url = re.findall(r"http://[\d.:]+/", log_path.read_text())[0]
                    for name, value in _measure_page(browser, url, shared, report).items():
                        samples[format_label(name, shared)].append(value)
        # This folds the verdicts into the ledger's snapshot, so that a later `rerun` finds nothing changed.
        trial.measure_run(large.manifest, destination=large.directory)
    labels = (format_label(_FIRST_SCREEN, large), format_label(_FIRST_SCREEN, small))
    report.add_ratio("First screen: time at 100 times the results", *labels, Target(maximum=2))
    for label, values in sorted(samples.items()):
        report.add_metric(label, values, Target(maximum=3) if label.startswith(_LOADED_MB) else None)
    for name in (_FIRST_SAVE_MS, _SAVE_MS):
        pairs = zip(samples[format_label(name, large)], samples[format_label(name, small)], strict=True)
        ratios = [large_ms / small_ms for large_ms, small_ms in pairs]
        report.add_metric(
            f"{name.removesuffix(', ms')}: time at 100 times the results", ratios, Target(maximum=1.5)
        )


def _measure_page(browser: Browser, url: str, shared: SharedDestination, report: Report) -> dict[str, float]:
    with browser.new_context(viewport={"width": 1400, "height": 900}) as context:
        page, requests = context.new_page(), list[Request]()
        page.on("requestfinished", lambda request: requests.append(request))
        started_at = time.perf_counter()
        page.goto(url, wait_until="commit")
        while not page.evaluate(_IS_FIRST_SCREEN_LOADED):
            if time.perf_counter() - started_at > 60:
                raise BenchmarkError(f"The first screen of {shared.directory} did not load within 60 s.")
            page.wait_for_timeout(10)
        measurement = Measurement(seconds=time.perf_counter() - started_at)
        report.add_measurement(format_label(_FIRST_SCREEN, shared), measurement)
        page.wait_for_load_state("networkidle")
        loaded_bytes = sum(request.sizes()["responseBodySize"] for request in list(requests))
        return {_LOADED_MB: loaded_bytes / 1e6} | _measure_verdicts(page)


def _measure_verdicts(page: Page) -> dict[str, float]:
    def expect_save():
        return page.expect_request_finished(lambda request: request.method == "POST")

    display_times, save_times = [], []
    for index in range(_VERDICT_COUNT):
        with expect_save() as save:
            display_times.append(page.evaluate(_ACCEPT_AND_MEASURE, index))
        response = save.value.response()
        verify_equal("HTTP status of a verdict", response and response.status, 204)
        save_times.append(save.value.timing["responseStart"])
        # The undo restores the shared destination's verdicts.
        with expect_save():
            page.keyboard.press("u")
    return {
        _DISPLAY_MS: statistics.median(display_times),
        _FIRST_SAVE_MS: save_times[0],
        _SAVE_MS: statistics.median(save_times[1:]),
    }
