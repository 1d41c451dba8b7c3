"""The `sandbox` command, which serves the simulated services."""

import contextlib
import dataclasses
import math
import os
import shlex
import signal
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from evolink_flows.cli import arguments as a
from evolink_flows.cli.output import err, out, print_message
from evolink_flows.core.errors import InputError
from evolink_flows.sandbox import Faults, Options, Sandbox, serve
from evolink_flows.sandbox.samples.photo import PHOTO_FORMATS

_MAX_CLOCK_OFFSET_SECONDS = 365 * 24 * 3600


def sandbox(
    *,
    port: Annotated[a.Port, Parameter(help="0 picks a free one.", show_default=True)] = 8787,
    options: Annotated[Options | None, Parameter(name="*", group="Behaviour")] = None,
    faults: Annotated[Faults | None, Parameter(name="*", group="Faults (a count of -1 means always)")] = None,
) -> None:
    """Run simulated EvoLink and Morphic services that cost nothing, and print the settings to use them."""
    options, faults = options or Options(), faults or Faults()
    _validate_settings(options, faults)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        serve_with_environment(Sandbox(options, faults), port) as environment,
        contextlib.suppress(KeyboardInterrupt),
    ):
        print_message("\n".join(f"export {name}={shlex.quote(value)}" for name, value in environment.items()))
        out.file.flush()
        print_message(
            f"The books are at {environment['EVOLINK_BASE_URL']}/_sandbox/books. Ctrl-C stops it.", "dim", err
        )
        threading.Event().wait()


def _validate_settings(options: Options, faults: Faults) -> None:
    for settings in (options, faults):
        for name, value in dataclasses.asdict(settings).items():
            flag, is_count = f"--{name.replace('_', '-')}", settings is faults and isinstance(value, int)
            if name.endswith("_rate") and not 0 <= value <= 1:
                raise InputError(f"{flag} must be a probability from 0 to 1, got {value:g}.")
            if name == "proxy_error_status" and not 400 <= value <= 599:
                raise InputError(f"{flag} must be from 400 to 599, got {value}.")
            if name == "clock_offset_seconds":
                if not abs(value) <= _MAX_CLOCK_OFFSET_SECONDS:
                    raise InputError(
                        f"{flag} must be within {_MAX_CLOCK_OFFSET_SECONDS} of 0, got {value:g}."
                    )
            elif isinstance(value, int | float) and not is_count and not 0 <= value < math.inf:
                raise InputError(f"{flag} must be a finite number of at least 0, got {value:g}.")
    if options.photo_format not in ("", *PHOTO_FORMATS):
        raise InputError(f"--photo-format must be png or jpeg, got {options.photo_format!r}.")
    if options.min_seconds > options.max_seconds:
        raise InputError(
            f"--min-seconds is above --max-seconds, which is {options.max_seconds:g}. Raise that too."
        )


@contextlib.contextmanager
def serve_with_environment(instance: Sandbox, port: int = 0) -> Iterator[dict[str, str]]:
    """Serve `instance`, and yield the environment for all three providers, with an MCP token file."""
    from evolink_flows.providers.evolink_mcp import Tokens

    with contextlib.ExitStack() as stack:
        try:
            server = stack.enter_context(serve(instance, port=port))
        except OSError as error:
            cause = os.strerror(error.errno or 0)
            raise InputError(f"Cannot listen on port {port}: {cause}. Choose another with --port.") from error
        granted = instance.sign_in()
        tokens = Tokens(
            resource=server.env["EVOLINK_MCP_URL"],
            token_endpoint=f"{server.url}/oauth/token",
            client_id=granted["client_id"],
            refresh_token=granted["refresh_token"],
        )
        file = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="evolink-sandbox-")), "tokens.json"
        )
        file.write_text(tokens.to_json())
        yield server.env | {"EVOLINK_MCP_TOKEN_FILE": os.fspath(file)}
