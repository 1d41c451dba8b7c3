"""measure_command.py USAGE OUTPUT COMMAND…: run a command, and write its resource usage to USAGE as JSON.

A child's peak memory starts at its parent's, so the parent must be a small process.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


def main(usage_path: str, output_path: str, *command: str) -> None:
    with Path(output_path).open("wb") as stdout:
        started_at = time.perf_counter()
        process = subprocess.Popen(command, stdout=stdout)
        _, status, usage = os.wait4(process.pid, 0)
    measurement = {
        "status": os.waitstatus_to_exitcode(status),
        "seconds": time.perf_counter() - started_at,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_mb": usage.ru_maxrss * MAXRSS_UNIT_BYTES / 1e6,
    }
    Path(usage_path).write_text(json.dumps(measurement))


if __name__ == "__main__":
    main(*sys.argv[1:])
