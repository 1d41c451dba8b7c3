"""Restores a scenario that a generator in this directory archived: its destination and its sandbox tasks."""

import dataclasses
import functools
import json
import tarfile
from pathlib import Path

from evolink_flows.sandbox import Request
from tests.simulation.simulation import URL, Simulation

DIRECTORY = Path(__file__).parent


@functools.cache
def read_archive(name):
    with tarfile.open(DIRECTORY / name) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def select_members(members, prefix):
    return {key.removeprefix(prefix): body for key, body in members.items() if key.startswith(prefix)}


def write_files(directory, files):
    for key, body in files.items():
        (directory / key).parent.mkdir(parents=True, exist_ok=True)
        (directory / key).write_bytes(body)
    return directory


def restore_scenario(provider, scenario):
    """Return a simulation at the time of the archive, and what release 0.1.0 reported at that time."""
    return restore_members(
        provider, select_members(read_archive(f"format-1/{provider}.tar.xz"), f"{scenario}/")
    )


def restore_members(provider, members):
    simulation, expected = Simulation(seed=2, provider=provider), json.loads(members["expected.json"])
    simulation.objects.update(select_members(members, "destination/"))
    simulation.identifiers = {}
    _translate_identifiers(simulation.sandbox, simulation.identifiers)
    for submission in expected["submissions"]:
        simulation.wait(submission["time"] - simulation.scheduler.time)
        simulation.identifiers |= _repeat_submission(simulation, provider, submission)
    simulation.wait(expected["time"] - simulation.scheduler.time)
    return simulation, expected


def select_released_keys(actual, expected):
    """Return `actual` without the keys, at any depth, that later releases added."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: select_released_keys(actual[key], expected[key]) for key in expected if key in actual}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(select_released_keys, actual, expected, strict=True))
    return actual


def list_new_tasks(simulation, expected):
    """Return the tasks that the sandbox launched after the scenario was restored."""
    return simulation.books.tasks[sum(len(submission["tasks"]) for submission in expected["submissions"]) :]


def _repeat_submission(simulation, provider, submission):
    """Launch the tasks under their idempotency key. Map archived task ids and URL paths to the new ones."""
    # The MCP server and the REST API share one account, and scope idempotency keys by credential.
    token = simulation.sandbox.sign_in()["access_token"] if provider == "evolink-mcp" else simulation.api_key
    headers = {"authorization": f"Bearer {token}", "idempotency-key": submission["key"]}
    task_count = len(simulation.books.tasks)
    if error_code := submission["tasks"][0].get("error_code"):
        simulation.faults.task_failure, simulation.faults.task_failure_code = 1, error_code
    simulation.sandbox.handle(Request("POST", URL + submission["path"], headers, submission["body"].encode()))
    simulation.faults.task_failure, identifiers = 0, {}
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
            url = url.replace(archived, current)
            if body.startswith(b"{"):  # An uploaded result contains its task id, and must keep its hash.
                body = body.replace(archived.encode(), current.encode())
        response = handle(dataclasses.replace(request, url=url, body=body))
        if not response.headers.get("Content-Type", "").startswith(("image/", "video/")):
            for archived, current in identifiers.items():
                response.body = response.body.replace(current.encode(), archived.encode())
        return response

    sandbox.handle = handle_with_archived_identifiers
