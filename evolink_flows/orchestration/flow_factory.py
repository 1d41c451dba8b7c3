"""Creates sync and async flows that deploy by module path and accept in-memory arguments."""

import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import Any, cast

from prefect import Flow, get_client
from prefect.context import AsyncClientContext
from prefect.futures import PrefectFuture
from prefect.settings import get_current_settings, temporary_settings
from prefect.types.entrypoint import EntrypointType

from evolink_flows.core.blocking import run_blocking
from evolink_flows.orchestration.api_outage import UnrecordedStateError
from evolink_flows.orchestration.loopback import exclude_loopback_from_proxy
from evolink_flows.orchestration.opaque_arguments import OPAQUE_PARAMETERS, wrap_argument

_SERVER_STARTUP_TIMEOUT_SECONDS = 120


def _start_temporary_server() -> None:
    """Its first start migrates a database, which on a busy machine exceeds Prefect's default timeout of 20 s."""
    exclude_loopback_from_proxy()
    with (
        temporary_settings(
            set_defaults={"server.ephemeral.startup_timeout_seconds": _SERVER_STARTUP_TIMEOUT_SECONDS}
        ),
        get_client(sync_client=True),
    ):
        pass  # Prefect keeps one server for the process, so the flow run uses this one.


class _PackagedFlow[**P, R](Flow[P, R]):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not get_current_settings().api.url:
            _start_temporary_server()
        names = list(inspect.signature(self.fn).parameters)
        values = dict(zip(names, args, strict=False)) | kwargs
        if futures := [
            values[name] for name in OPAQUE_PARAMETERS if isinstance(values.get(name), PrefectFuture)
        ]:
            # Prefect does not see a wrapped future, so the dependency is stated.
            kwargs["wait_for"] = [kwargs.get("wait_for"), *futures]
        named = {name: wrap_argument(name, value) for name, value in kwargs.items()}
        return_state = kwargs.get("return_state", False)
        try:
            result = super().__call__(
                *map(wrap_argument, names, args, strict=False), *args[len(names) :], **named
            )
        except UnrecordedStateError as error:
            return error.get_result(return_state=return_state)
        return _await_result(result, return_state) if inspect.iscoroutine(result) else result

    def with_options(self, **options: Any) -> Flow[P, R]:
        flow = super().with_options(**options)
        flow.__class__ = _PackagedFlow
        return flow

    # By default a deployment names a file, relative to wherever it was made, which a worker will not find.
    def to_deployment(self, *args: Any, **kwargs: Any) -> Any:
        return super().to_deployment(*args, **self._set_entrypoint_type(kwargs))

    async def ato_deployment(self, *args: Any, **kwargs: Any) -> Any:
        return await super().ato_deployment(*args, **self._set_entrypoint_type(kwargs))

    def _set_entrypoint_type(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        return kwargs if self._storage else kwargs | {"entrypoint_type": EntrypointType.MODULE_PATH}


async def _await_result(flow_call: Coroutine[Any, Any, Any], return_state: bool) -> Any:
    try:
        return await flow_call
    except UnrecordedStateError as error:
        return error.get_result(return_state=return_state)


async def _run_with_shared_client[R](work: Callable[[], Coroutine[Any, Any, R]]) -> R:
    """As in an async flow. Otherwise each task run and artifact makes a client, which blocks the loop."""
    async with AsyncClientContext.get_or_create():
        return await work()


def create_flows[**P, R](
    function: Callable[P, Coroutine[Any, Any, R]],
) -> tuple[Flow[P, R], Flow[P, Coroutine[Any, Any, R]]]:
    """Return the flows `name` and `aname` of a coroutine function called `_name`."""
    name = function.__name__.removeprefix("_")

    def run_sync(*args: P.args, **kwargs: P.kwargs) -> R:
        return run_blocking(_run_with_shared_client(functools.partial(function, *args, **kwargs)))

    functools.update_wrapper(run_sync, function)
    # Prefect follows __wrapped__ to decide whether a flow is async.
    vars(run_sync).pop("__wrapped__")
    vars(run_sync)["__signature__"] = inspect.signature(function)
    run_sync.__name__ = run_sync.__qualname__ = name
    function.__name__ = function.__qualname__ = f"a{name}"
    create_flow: Callable[..., Any] = functools.partial(
        cast(Any, _PackagedFlow),
        name=name.replace("_", "-"),
        description=(inspect.getdoc(function) or "").partition("\n\n")[0],
        persist_result=False,
    )
    return cast(Flow[P, R], create_flow(run_sync)), cast(
        Flow[P, Coroutine[Any, Any, R]], create_flow(function)
    )
