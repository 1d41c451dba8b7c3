"""The approval prompt, manual selection and the progress bar, on a pseudo-terminal."""

import contextlib
import os
import pty
import re
import signal
from pathlib import Path

import httpx
import pytest

from evolink_flows import api
from tests.integration.cli.helpers import (
    assert_each_bought_once_and_stored,
    read_result_lines,
    write_manifest,
)
from tests.support.jobs import IMAGE_UC, make_image_rows

PROMPT = "Approve? Type y, n, or a limit in dollars [n]:"
STYLE_ESCAPES = re.compile(r"\x1b\[[\d;?]*[mhlAK]")


class PseudoTerminal:
    def __init__(self, master_fd, process):
        self._master_fd, self.process, self._output, self._response_count = master_fd, process, b"", 0

    @property
    def text(self):
        with contextlib.suppress(BlockingIOError):
            while chunk := os.read(self._master_fd, 65536):
                self._output += chunk
        return STYLE_ESCAPES.sub("", self._output.decode(errors="replace"))

    def wait_for_prompt(self):
        self.process.wait_until(lambda: self.text.count(PROMPT) > self._response_count)

    def send_response(self, keys):
        self.wait_for_prompt()
        self._response_count += 1
        os.write(self._master_fd, keys.encode())

    def press_enter(self):
        os.write(self._master_fd, b"\n")

    def wait(self):
        self.process.wait_until(lambda: self.text and self.process.popen.poll() is not None)
        assert "Traceback" not in self.text
        return self.process.popen.returncode


@pytest.fixture
def spawn_run(spawn, service):
    master_fd, slave_fd = pty.openpty()
    os.set_blocking(master_fd, False)

    def spawn_on_terminal(rows, *options):
        arguments = ("run", write_manifest(rows), "--to", Path("out").absolute(), *options)
        return PseudoTerminal(master_fd, spawn(*arguments, terminal=slave_fd, TERM="xterm"))

    yield spawn_on_terminal
    os.close(master_fd)
    os.close(slave_fd)


def test_pilot_and_remaining_rows_are_approved_separately(spawn_run, service):
    rows = make_image_rows(6)
    rows[0]["prompt"] = "[bold]a[/red] \x1b]0;title\x07 \x1b[2J kite"
    terminal = spawn_run(rows, "--pilot", 2)

    terminal.wait_for_prompt()
    assert ("Pilot: generate 2 rows for $0.00765." in terminal.text, service.books.paid_calls) == (True, 0)
    terminal.send_response("y\n")
    terminal.wait_for_prompt()
    assert ("The pilot stored 2 of 2 rows" in terminal.text, service.books.paid_calls) == (True, 2)
    terminal.send_response(" YES \n")

    assert terminal.wait() == 0
    assert_each_bought_once_and_stored(rows, "out", service)
    assert re.search(r"Generating \S* 6 of 6 rows \$0\.0230 spent .* left", terminal.text)
    assert "[bold]a[/red]" in terminal.text
    assert "\x1b" not in terminal.text


def test_invalid_input_repeats_the_prompt_and_rejection_submits_nothing(spawn_run, service):
    terminal = spawn_run(make_image_rows(3))

    for keys in ("yep\n", "-1\n", "0,05\n", "0_05\n", "n\n"):
        terminal.send_response(keys)

    assert (terminal.wait(), service.books.paid_calls) == (3, 0)
    assert terminal.text.count("That is not y, n, or a number") == 4
    assert "Nothing was bought." in terminal.text


def test_typed_limit_submits_affordable_rows_in_order(spawn_run, service):
    terminal = spawn_run(make_image_rows(5))

    terminal.send_response("$0.008\n")

    assert (terminal.wait(), service.books.spent_uc) == (1, 2 * IMAGE_UC)
    assert [task.input["prompt"] for task in service.books.tasks] == ["picture 0", "picture 1"]


def test_error_after_pilot_exits_1(spawn_run, service):
    terminal, handle = spawn_run(make_image_rows(3), "--pilot", 1), service.handle

    def handle_with_revoked_key(request):
        if service.books.tasks and request.url.endswith("/v1/credits"):
            request.headers.pop("authorization")
        return handle(request)

    service.handle = handle_with_revoked_key
    terminal.send_response("y\n")

    assert (terminal.wait(), service.books.paid_calls) == (1, 1)
    assert "EVOLINK_API_KEY" in terminal.text


def test_sigint_at_the_prompt_submits_nothing(spawn_run, service):
    terminal = spawn_run(make_image_rows(3))
    terminal.wait_for_prompt()

    terminal.process.send_signal(signal.SIGINT)

    assert (terminal.wait(), service.books.paid_calls) == (1, 0)
    assert "The run was interrupted." in terminal.text


def test_manual_selection_serves_the_gallery_and_continues_on_enter(spawn_run, service):
    pipeline = Path("pipeline.yaml").absolute()
    pipeline.write_text("""
        steps:
          photo: {model: z-image-turbo, input: {prompt: "{name}"}, candidates: 2, select: manual}
          clip: {model: wan3.0-reference-video, input: {prompt: orbit, image_urls: "{steps.photo.file}"}}
    """)
    terminal = spawn_run([{"id": "a", "name": "kite"}], "--pipeline", pipeline, "--yes")
    terminal.press_enter()  # Too early to count.
    terminal.process.wait_until(lambda: "Press Enter" in terminal.text)
    assert "selection on 1 row" in terminal.text
    assert (
        "a/photo#2" in httpx.get(re.search(r"http://127.0.0.1:\d+/", terminal.text)[0], trust_env=False).text
    )

    api.review("out", accept=["a/photo#2"])
    terminal.process.wait_until(lambda: "Every row has a selection" in terminal.text)
    assert service.books.paid_calls == 2
    terminal.press_enter()

    assert (terminal.wait(), service.books.paid_calls) == (0, 3)
    assert [line["selected"] for line in read_result_lines("out")[:2]] == [False, True]
    assert re.search(r"Generating photo .* of 2 results", terminal.text)
