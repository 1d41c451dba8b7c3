"""Run seeded histories on every core: `python -m tests.simulation user 10000`, or `… crash 1 4711` for one seed."""

import argparse
import functools
import gc
import multiprocessing
import signal
import sys
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.scenario import get_provider_name, run_scenario
from tests.simulation.user_histories.history import run_history

TIMEOUT_SECONDS = 60

# Processes are killed in the middle of the MCP SDK's work.
warnings.filterwarnings("ignore", "coroutine 'StreamableHTTPTransport")


def count_crash_events(seed):
    scenario = run_scenario(seed)
    books = scenario.simulation.books
    counts = {"runs": len(scenario.processes), "tasks": len(books.tasks), "sends": books.paid_calls}
    return scenario.events + Counter(counts | {get_provider_name(seed): 1})


def count_user_events(seed):
    history = run_history(seed)
    return history.events + Counter(tasks=len(history.simulation.books.tasks))


def count_violations(count_events, seed):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(TIMEOUT_SECONDS)
    try:
        return count_events(seed)
    except Exception, KeyboardInterrupt:
        print(f"Seed {seed}:\n{traceback.format_exc(limit=-3)}", flush=True)
        return Counter(violations=1)
    finally:
        signal.alarm(0)


if __name__ == "__main__":
    kinds = {"crash": count_crash_events, "user": count_user_events}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("count", type=int)
    parser.add_argument("first_seed", type=int, nargs="?", default=0)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.count)
    gc.set_threshold(100_000)  # As the command sets it.
    # The other start methods cannot import a function from a package's `__main__`.
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        run_seed = functools.partial(count_violations, kinds[arguments.kind])
        totals = sum(pool.map(run_seed, seeds, chunksize=10), Counter())
    print(f"{len(seeds):,} histories, {totals['violations']} with a violation: {dict(totals)}")
    sys.exit(bool(totals["violations"]))
