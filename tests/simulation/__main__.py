"""`python -m tests.simulation 10000` runs that many histories, and `… 1 4711` runs only seed 4711."""

import multiprocessing
import signal
import sys
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.scenario import get_provider_name, run_scenario

TIMEOUT_SECONDS = 60

# Processes are killed in the middle of the MCP SDK's work.
warnings.filterwarnings("ignore", "coroutine 'StreamableHTTPTransport")


def count_events(seed):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(TIMEOUT_SECONDS)
    try:
        scenario = run_scenario(seed)
    except Exception, KeyboardInterrupt:
        print(f"Seed {seed} ({get_provider_name(seed)}):\n{traceback.format_exc(limit=-3)}", flush=True)
        return Counter(violations=1)
    finally:
        signal.alarm(0)
    books = scenario.simulation.books
    return scenario.events + Counter(
        {
            get_provider_name(seed): 1,
            "runs": len(scenario.processes),
            "tasks": len(books.tasks),
            "sends": books.paid_calls,
        }
    )


if __name__ == "__main__":
    count, first_seed = (*map(int, sys.argv[1:]), 0)[:2]
    # The other start methods cannot import `count_events` from a package's `__main__`.
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        totals = sum(pool.map(count_events, range(first_seed, first_seed + count), chunksize=10), Counter())
    print(f"{count:,} histories, {totals['violations']} with a violation: {dict(totals)}")
    sys.exit(bool(totals["violations"]))
