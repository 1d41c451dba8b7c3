"""`demo`: the whole job against the sandbox, with no account and no set-up."""

import contextlib
import os
import shlex
import signal
import tempfile
import time
from importlib import resources
from itertools import count
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from evolink_flows.cli import arguments as a
from evolink_flows.cli.output import err, out, print_message
from evolink_flows.cli.prefect_settings import configure_prefect_environment
from evolink_flows.cli.sandbox import serve_with_environment
from evolink_flows.sandbox import Options, Sandbox
lazy from evolink_flows.cli.job_runner import run_flow
lazy from evolink_flows.cli.local_prefect import run_prefect_server, run_process_worker
lazy from evolink_flows.cli.terminal import is_interactive
lazy from evolink_flows.transfer.url_policy import is_loopback

_WORK_POOL_NAME = "evolink-demo"
_MORPHIC_PRICES = {"image": 8, "video": 40}


def run_demo(
    *,
    ui: Annotated[
        bool, Parameter(help="Start a Prefect server and a worker, and approve in the browser.")
    ] = False,
    provider: a.Provider = "evolink",
    json: a.Json = False,
) -> int:
    """Run a small pipeline against the built-in sandbox, into a new directory here. It costs nothing."""
    names = ("evolink-demo" if number == 1 else f"evolink-demo-{number}" for number in count(1))
    destination = next(path for path in map(Path, names) if not path.exists(follow_symlinks=False)).absolute()
    project = resources.files(__package__) / "demo_project"
    with (
        tempfile.TemporaryDirectory(prefix="evolink-demo-", ignore_cleanup_errors=True) as home,
        # Prefect takes settings from files in the current directory, and a worker copies all of it.
        contextlib.chdir(tempfile.mkdtemp(dir=home)),
        serve_with_environment(Sandbox(Options(min_seconds=0.5, max_seconds=2.5))) as environment,
    ):
        _isolate_environment(environment, home)
        parameters: dict[str, Any] = {
            "manifest": str(project / "products.csv"),
            "pipeline": str(project / ("morphic.yaml" if provider == "morphic" else "evolink.yaml")),
            "destination": str(destination),
            "provider": provider,
        }
        if provider == "morphic":
            parameters["prices"] = _MORPHIC_PRICES
        print_message(
            "This demo uses the built-in sandbox. Its prices are real ones, and nothing is charged.\n",
            "dim",
            err,
        )
        if ui:
            return _run_deployment(parameters, Path(home))
        status = run_flow("bulk_generate", parameters | {"yes": not is_interactive()}, as_json=json)
    if status == 0:
        print_message(f"To look at them, run\n  evolink-flows view {shlex.quote(destination.name)}", "", err)
    return status


def _isolate_environment(sandbox_environment: dict[str, str], home: str) -> None:
    api_url = os.getenv("PREFECT_API_URL", "")
    for name in [name for name in os.environ if name.startswith(("EVOLINK_", "MORPHIC_", "PREFECT_"))]:
        del os.environ[name]
    os.environ.update(
        sandbox_environment,
        PREFECT_HOME=home,
        PREFECT_SERVER_ANALYTICS_ENABLED="false",
        PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY="false",
        NO_PROXY="127.0.0.1",
        no_proxy="127.0.0.1",
    )
    if api_url and is_loopback(api_url):
        os.environ["PREFECT_API_URL"] = api_url


def _run_deployment(parameters: dict[str, Any], home: Path) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print_message("Starting a Prefect server and a worker…", "dim", err)
    with run_prefect_server(home) as api_url:
        os.environ["PREFECT_API_URL"] = api_url
        configure_prefect_environment()
        from prefect import get_client
        from prefect.client.schemas.actions import WorkPoolCreate

        from evolink_flows import bulk_generate

        with (
            get_client(sync_client=True) as client,
            run_process_worker(_WORK_POOL_NAME, {}, home / "worker.log"),
        ):
            client.create_work_pool(WorkPoolCreate(name=_WORK_POOL_NAME, type="process"), overwrite=True)
            deployment: Any = bulk_generate.to_deployment(
                "demo", parameters=parameters, work_pool_name=_WORK_POOL_NAME
            )
            run = client.create_flow_run_from_deployment(deployment.apply())
            is_announced = False
            while not (state := client.read_flow_run(run.id).state) or not state.is_final():
                if state and state.is_paused() and not is_announced:
                    is_announced = True
                    print_message(
                        f"The quote is waiting at {api_url.removesuffix('/api')}/v2/runs/flow-run/{run.id}",
                        "bold",
                    )
                    print_message(
                        "Open the three-dot menu, choose Resume, set Decision to Approve, and press Resume."
                    )
                    print_message(
                        f"Or run: PREFECT_API_URL={api_url} evolink-flows approve {shlex.quote(run.name)}"
                    )
                    out.file.flush()
                time.sleep(0.5)
            print_message(f"\n{state.name}: {state.message}")
            if is_interactive():
                input("Press Enter to stop the server. ")
    return 0 if state.is_completed() else 3 if state.is_cancelled() else 1
