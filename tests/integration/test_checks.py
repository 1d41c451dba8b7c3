"""Properties of the checks that only a separate process shows."""

import subprocess
import sys


def run_python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.strip()


def test_import_loads_no_decoder():
    assert (
        run_python("import sys, evolink_flows.checks; print({'PIL', 'av', 'pyvips'} & sys.modules.keys())")
        == "set()"
    )


def test_hung_check_does_not_block_exit(tmp_path):
    code = """
import asyncio, hashlib, pathlib, sys, threading
from evolink_flows.checks import Generation, run_user_checks
from evolink_flows.core.result import StoredFile
from evolink_flows.storage.local import LocalStore

store, files = LocalStore(pathlib.Path(sys.argv[1])), [StoredFile("a.png", 0, hashlib.sha256().hexdigest())]
store.write("a.png", b"")
functions = {"hung": lambda file, generation: threading.Event().wait()}
print(asyncio.run(run_user_checks(functions, {}, store, files, Generation("a"), timeout_seconds=0.01))[0].reason)
"""
    assert run_python(code, tmp_path) == "The function timed out after 0.01 s."
