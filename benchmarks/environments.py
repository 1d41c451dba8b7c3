"""The baselines' virtual environments, which are installed on first use and cached outside the project."""

import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.processes import BenchmarkError, run_command
from benchmarks.settings import CACHE_DIRECTORY

BASELINE_COMMIT = "d820bbe"
ISOLATED_ENVIRONMENT = {"PYTHONPATH": ""}
"""Prevents a baseline from importing the working tree."""

# img2dataset pins libraries that have no wheels for recent Python releases.
_IMG2DATASET_PYTHON = "python3.11"


def install_baseline_release() -> str:
    """Return the interpreter of an environment with evolink-flows at `BASELINE_COMMIT`."""
    if not _is_installed(BASELINE_COMMIT):
        with tempfile.TemporaryDirectory() as directory:
            archive, repository = f"{directory}/source.tar", str(Path(__file__).parent.parent)
            run_command(["git", "-C", repository, "archive", f"--output={archive}", BASELINE_COMMIT], {})
            _create_environment(BASELINE_COMMIT, sys.executable, archive)
    return str(CACHE_DIRECTORY / BASELINE_COMMIT / "bin/python")


def install_img2dataset() -> str:
    """Return the path of the img2dataset executable."""
    if not _is_installed("img2dataset"):
        if not (python := shutil.which(_IMG2DATASET_PYTHON)):
            raise BenchmarkError(f"img2dataset needs {_IMG2DATASET_PYTHON} on PATH.")
        _create_environment("img2dataset", python, "img2dataset==1.47.0", "s3fs")
    return str(CACHE_DIRECTORY / "img2dataset/bin/img2dataset")


def _is_installed(name: str) -> bool:
    return (CACHE_DIRECTORY / name / "installed").exists()


def _create_environment(name: str, python: str, *requirements: str) -> None:
    directory = CACHE_DIRECTORY / name
    print(f"Installing {name} into {directory}", file=sys.stderr)
    run_command([python, "-m", "venv", "--clear", str(directory)], ISOLATED_ENVIRONMENT)
    run_command([str(directory / "bin/python"), "-m", "pip", "install", *requirements], ISOLATED_ENVIRONMENT)
    (directory / "installed").touch()
