"""Poll for a condition that another process or thread makes true."""

import time

TIMEOUT_SECONDS = 120


def wait_until(condition, describe_state=lambda: ""):
    """Return the first true value of `condition()`. Fail with `describe_state()` after `TIMEOUT_SECONDS`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Timed out after {TIMEOUT_SECONDS} s. {describe_state()}"
        time.sleep(0.1)
    return value
