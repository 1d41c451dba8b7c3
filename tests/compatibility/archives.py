"""Restores a scenario that `generate_format_1.py` archived: its destination and its sandbox tasks."""

import dataclasses
import json
import tarfile
from pathlib import Path

from evolink_flows.sandbox import Request
from tests.simulation.simulation import URL, Simulation


def restore_scenario(provider, scenario):
    """Return a simulation at the time of the archive, and what release 0.1.0 reported at that time."""
    simulation = Simulation(seed=2, provider=provider)
    with tarfile.open(Path(__file__).parent / "format-1" / f"{provider}.tar.xz") as archive:
        prefix = f"{scenario}/destination/"
        for member in archive:
            if member.name.startswith(prefix):
                simulation.objects[member.name.removeprefix(prefix)] = archive.extractfile(member).read()
            elif member.name == f"{scenario}/expected.json":
                expected = json.load(archive.extractfile(member))
    identifiers = {}
    for submission in expected["submissions"]:
        simulation.wait(submission["time"] - simulation.scheduler.time)
        identifiers |= _repeat_submission(simulation, provider, submission)
    simulation.wait(expected["time"] - simulation.scheduler.time)
    _translate_identifiers(simulation.sandbox, identifiers)
    return simulation, expected


def _repeat_submission(simulation, provider, submission):
    """Launch the tasks under their idempotency key. Map archived task ids and URL paths to the new ones."""
    # The MCP server and the REST API share one account, and scope idempotency keys by credential.
    token = simulation.sandbox.sign_in()["access_token"] if provider == "evolink-mcp" else simulation.api_key
    headers = {"authorization": f"Bearer {token}", "idempotency-key": submission["key"]}
    task_count = len(simulation.books.tasks)
    simulation.sandbox.handle(Request("POST", URL + submission["path"], headers, submission["body"].encode()))
    identifiers = {}
    for archived, task in zip(submission["tasks"], simulation.books.tasks[task_count:], strict=True):
        identifiers[archived["id"]] = task.id
        if not task.error_code:
            identifiers |= zip(archived["paths"], [result.path for result in task.results], strict=True)
    return identifiers


def _translate_identifiers(sandbox, identifiers):
    """Make `sandbox` use the archived identifiers in requests and responses."""
    handle = sandbox.handle

    def handle_with_archived_identifiers(request):
        url, body = request.url, request.body
        for archived, current in identifiers.items():
            url, body = url.replace(archived, current), body.replace(archived.encode(), current.encode())
        response = handle(dataclasses.replace(request, url=url, body=body))
        if not response.headers.get("Content-Type", "").startswith(("image/", "video/")):
            for archived, current in identifiers.items():
                response.body = response.body.replace(current.encode(), archived.encode())
        return response

    sandbox.handle = handle_with_archived_identifiers
