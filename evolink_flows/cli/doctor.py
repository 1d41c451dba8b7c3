"""`doctor`: checks a set-up from end to end. It spends nothing, except with `--live`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated, Literal

from cyclopts import Parameter

from evolink_flows.cli import arguments as a
from evolink_flows.cli.output import VERDICT_STYLES, print_json, print_message
from evolink_flows.cli.prefect_settings import configure_prefect_environment, convert_prefect_errors
from evolink_flows.core.errors import EvolinkFlowsError, InputError
from evolink_flows.core.option import rename_options
from evolink_flows.core.text import format_count, strip_url_credentials
from evolink_flows.engine.options import Options
from evolink_flows.ledger import codec
from evolink_flows.orchestration.settings import FLAG_NAMES
from evolink_flows.providers import Connection, ProviderName
from evolink_flows.storage import open_store
lazy from evolink_flows.cli.live_doctor import run_live_probes
lazy from evolink_flows.engine.operations.verify_ledger import verify_ledger

_LIVE_TIMEOUT_SECONDS = 90.0
_LIVE_MODELS = frozendict({"evolink": "z-image-turbo", "evolink-mcp": "z-image-turbo", "morphic": "image"})
"""The cheapest known model that needs only a prompt."""


@dataclass(frozen=True)
class CheckOutcome:
    check: str
    verdict: Literal["ok", "skip", "FAIL"]
    detail: str


def check_setup(
    dest: a.Dest | None = None,
    /,
    *,
    to: Annotated[str | None, Parameter(help="The same as DEST.", metavar="DEST")] = None,
    pool: Annotated[
        str | None, Parameter(help="The work pool that must have a worker.", metavar="NAME")
    ] = None,
    provider: a.Provider = "evolink",
    credentials: Annotated[
        str | None, Parameter(help="Check this credentials block's key.", metavar="BLOCK")
    ] = None,
    aws_block: Annotated[
        str | None, Parameter(help="Reach the destination with this AWS block.", metavar="BLOCK")
    ] = None,
    live: Annotated[
        bool, Parameter(help="Instead, quote and buy one cheap generation to test the service itself.")
    ] = False,
    model: Annotated[
        str | None, Parameter(help="With --live: a model that needs only a prompt.", metavar="MODEL")
    ] = None,
    yes: Annotated[bool, Parameter(alias="-y", help="With --live: approve without asking.")] = False,
    max_cost: Annotated[
        a.Amount, Parameter(help="With --live: refuse a quote above this: dollars, or credits for Morphic.")
    ] = None,
    prices: Annotated[a.File, Parameter(help="With --live: your own price per model.")] = None,
    timeout: Annotated[
        float | None,
        Parameter(
            help=f"With --live: the longest wait for the result; {_LIVE_TIMEOUT_SECONDS:g} by default.",
            metavar="SECONDS",
        ),
    ] = None,
    json: a.Json = False,
) -> int:
    """Check the key, the balance, the bucket, the ledger, the Prefect server and a worker."""
    if not live:
        if yes or any(value is not None for value in (model, max_cost, prices, timeout)):
            raise InputError("--model, --yes, --max-cost, --prices and --timeout need --live.")
        return asyncio.run(_run_checks(dest or to, pool, provider, credentials, aws_block, as_json=json))
    if dest or to or pool or aws_block:
        raise InputError("--live tests only the service. Check DEST, --pool and --aws-block without it.")
    options = Options(
        max_cost=max_cost,
        yes=yes,
        prices=prices,
        timeout=_LIVE_TIMEOUT_SECONDS if timeout is None else timeout,
    )
    connection = _load_connection(provider, credentials) if credentials else Connection(provider)
    return run_live_probes(connection, model or _LIVE_MODELS[provider], options, as_json=json)


def _load_connection(provider: ProviderName, block: str) -> Connection:
    configure_prefect_environment()
    from evolink_flows.orchestration.loading import load_connection

    with convert_prefect_errors():
        return asyncio.run(load_connection(provider, block))


async def _run_checks(
    location: str | None,
    pool: str | None,
    provider: ProviderName,
    credentials: str | None,
    aws_block: str | None,
    *,
    as_json: bool,
) -> int:
    configure_prefect_environment()
    outcomes = []
    for subject, checks in (
        ("key", _check_account(provider, credentials)),
        ("destination", _check_destination(location, aws_block)),
        ("Prefect server", _check_prefect(pool)),
    ):
        try:
            with convert_prefect_errors():
                async for outcome in checks:
                    outcomes.append(outcome)
        except EvolinkFlowsError as error:
            outcomes.append(CheckOutcome(subject, "FAIL", str(error)))
    if as_json:
        print_json(
            {
                "checks": [
                    vars(outcome) | {"detail": rename_options(outcome.detail, FLAG_NAMES)}
                    for outcome in outcomes
                ]
            }
        )
    else:
        for outcome in outcomes:
            print_message(
                f"{outcome.verdict:<5} {outcome.check:<19} {outcome.detail}", VERDICT_STYLES[outcome.verdict]
            )
    return 2 if any(outcome.verdict == "FAIL" for outcome in outcomes) else 0


async def _check_account(name: ProviderName, block: str | None) -> AsyncIterator[CheckOutcome]:
    from evolink_flows.orchestration.loading import load_connection

    connection = await load_connection(name, block)
    async with contextlib.aclosing(connection.open()) as provider:
        account = await provider.get_account()
    yield CheckOutcome(
        "key", "ok", f"Accepted by {provider.service_url}{' (the sandbox)' if account.sandbox else ''}."
    )
    spendable_amounts = [
        amount
        for amount in (account.balance, account.key_remaining, account.daily_remaining)
        if amount is not None
    ]
    if not spendable_amounts:
        yield CheckOutcome("balance", "skip", "The service does not report it.")
    elif min(spendable_amounts) > 0:
        yield CheckOutcome(
            "balance",
            "ok",
            f"This key can spend {provider.capabilities.currency.format_amount(min(spendable_amounts))} today.",
        )
    else:
        yield CheckOutcome("balance", "FAIL", "This key can spend nothing. Top up, or raise its limits.")


async def _check_destination(location: str | None, aws_block: str | None) -> AsyncIterator[CheckOutcome]:
    from evolink_flows.orchestration.loading import load_storage

    if location is None:
        yield CheckOutcome(
            "destination", "skip", "Name one to check it: evolink-flows doctor s3://bucket/prefix"
        )
        return
    store = open_store(*await load_storage(location, aws_block))
    segment_count = await verify_ledger(store)
    yield CheckOutcome(
        "ledger",
        "ok",
        f"{format_count(segment_count, 'segment')}, all intact." if segment_count else "None yet.",
    )
    await asyncio.to_thread(codec.verify_conditional_writes, store)
    await asyncio.to_thread(store.write, codec.PROBE_KEY, b"probe")
    if await asyncio.to_thread(store.read, codec.PROBE_KEY) != b"probe":
        raise EvolinkFlowsError(f"{store.location} did not return what was just written to it.")
    yield CheckOutcome("rights", "ok", f"Can list, read and write {store.location}.")
    yield CheckOutcome("conditional writes", "ok", "Honoured.")


async def _check_prefect(pool: str | None) -> AsyncIterator[CheckOutcome]:
    from prefect import get_client
    from prefect.settings import get_current_settings

    if not (url := get_current_settings().api.url):
        yield CheckOutcome(
            "Prefect server", "skip", "None is set, so `run` works without Prefect. Deployments need one."
        )
        return
    async with get_client() as client:
        pools = [each for each in await client.read_work_pools() if pool in (None, each.name)]
    yield CheckOutcome("Prefect server", "ok", f"Responds at {strip_url_credentials(url)}.")
    if ready_pool_names := [each.name for each in pools if each.status and each.status.value == "READY"]:
        yield CheckOutcome("worker", "ok", f"Polling {', '.join(ready_pool_names)}.")
    else:
        name = pool or (pools[0].name if pools else "evolink")
        verdict: Literal["skip", "FAIL"] = "FAIL" if pool or pools else "skip"
        yield CheckOutcome(
            "worker",
            verdict,
            f"None is polling. Deployments need: prefect worker start --pool {name} --type process",
        )
