"""count_results.py DIRECTORY arrow|pandas|stream: print the number of results read, and the seconds after imports."""

import sys
import time

from evolink_flows import read_results


def main(directory: str, method: str) -> None:
    if method != "stream":
        import pandas  # It imports pyarrow, and pyarrow imports it on first use.

    started_at = time.perf_counter()
    if method == "pandas":
        result_count = len(pandas.read_json(f"{directory}/results.jsonl", lines=True))
    elif method == "arrow":
        result_count = read_results(directory).to_arrow().num_rows
    else:
        result_count = sum(1 for _ in read_results(directory))
    print(result_count, time.perf_counter() - started_at)


if __name__ == "__main__":
    main(*sys.argv[1:])
