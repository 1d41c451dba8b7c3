"""What a check prints stays out of the JSON document."""

import json
import os

from tests.integration.cli.helpers import write_manifest
from tests.support.jobs import make_image_rows

CHECKS = """
import os
print("at import")

def check(file, generation):
    print("from print")
    os.write(1, b"from a C library")
    return True
"""


def test_check_that_prints_leaves_the_json_valid(spawn, service, tmp_path):
    (tmp_path / "noisy.py").write_text(CHECKS)
    arguments = ("run", write_manifest(make_image_rows(1)), "--to", tmp_path / "output", "--yes", "--json")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    process = spawn(*arguments, "--check", "noisy:check", "--recheck", "check", PYTHONPATH=path)
    assert process.popen.wait(60) == 0, process.err
    assert json.loads(process.out)["counts"] == {"stored": 1}
    assert all(text in process.err for text in ("at import", "from print", "from a C library"))
