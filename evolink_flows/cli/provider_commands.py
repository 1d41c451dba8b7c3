"""`models`, `account` and `login`: unbilled requests to the provider."""

import contextlib
import time
import webbrowser
from collections import Counter
from typing import Annotated, Any

import msgspec
from cyclopts import Parameter, validators

from evolink_flows.cli import arguments as a
from evolink_flows.cli.output import out, print_document, print_json, print_message
from evolink_flows.cli.prefect_settings import configure_prefect_environment, convert_prefect_errors
from evolink_flows.core.clock import DAY
from evolink_flows.core.errors import InputError
from evolink_flows.core.retry import RetryPolicy
from evolink_flows.core.row import Kind
from evolink_flows.core.text import format_count
from evolink_flows.providers import Connection
from evolink_flows.report.document import CodeSpan, Document, Table, UntrustedText, join_values


async def list_models(
    query: Annotated[str, Parameter(help="Words to look for in ids, aliases and kinds.")] = "",
    /,
    *,
    recommend: Annotated[
        Kind | None, Parameter(help="Recommend models of this kind for QUERY, over MCP.", metavar="KIND")
    ] = None,
    docs: Annotated[bool, Parameter(help="Search the vendor's docs for QUERY, over MCP.")] = False,
    schema: Annotated[bool, Parameter(help="Show the inputs of the model QUERY, over MCP.")] = False,
    provider: a.Provider = "evolink",
    json: a.Json = False,
) -> None:
    """List models with their kind, starting price and priced options."""
    if bool(recommend) + docs + schema > 1:
        raise InputError("Give only one of --recommend, --docs and --schema.")
    if recommend or docs or schema:
        response, document = await _query_mcp_server(query, recommend, docs)
    else:
        response, document = await _search_catalogue(query, Connection(provider))
    if json:
        print_json(response)
    else:
        print_document(document)


async def show_account(
    *,
    days: Annotated[
        int,
        Parameter(
            help="How far back usage goes.", show_default=True, validator=validators.Number(gte=1, lte=365)
        ),
    ] = 7,
    provider: a.Provider = "evolink",
    json: a.Json = False,
) -> None:
    """Show the balance, the key's limits and recent usage."""
    async with contextlib.aclosing(Connection(provider).open()) as service:
        account = await RetryPolicy().call(service.get_account)
        history = await RetryPolicy().call(lambda: service.list_tasks(time.time() - days * DAY))
    currency = service.capabilities.currency
    tasks: Counter[str] = Counter()
    charged: Counter[str] = Counter()
    for task in history:
        tasks[task.model or "unknown"] += 1
        if task.charged is not None:
            charged[task.model or "unknown"] += task.charged
    amounts = {
        "balance": account.balance,
        "key_remaining": account.key_remaining,
        "daily_remaining": account.daily_remaining,
    }
    if json:
        usage = [
            {"model": model, "tasks": tasks[model], f"charged_{currency}": charged.get(model)}
            for model in tasks
        ]
        print_json(
            {f"{name}_{currency}": amount for name, amount in amounts.items()}
            | {"sandbox": account.sandbox, "usage": usage}
        )
        return
    balance = "not given" if account.balance is None else currency.format_amount(account.balance)
    document = Document(f"Balance: {balance}{' (sandbox)' if account.sandbox else ''}.")
    for label, amount in (
        ("Left on this key", account.key_remaining),
        ("Left on it today", account.daily_remaining),
    ):
        if amount is not None:
            document.add_paragraph(f"{label}: {currency.format_amount(amount)}.")
    document.add_paragraph(
        f"In the last {format_count(days, 'day')}, by any key: {format_count(len(history), 'task')}."
    )
    if history:
        rows: list[list[str | UntrustedText]] = [
            [
                UntrustedText(model),
                f"{tasks[model]:,}",
                currency.format_amount(charged[model]) if model in charged else "not given",
            ]
            for model in sorted(tasks, key=lambda model: -charged[model])
        ]
        document.blocks.append(Table(["Model", "Tasks", "Charged"], rows, numeric_columns=[1, 2]))
    print_document(document)


async def log_in(
    *,
    block: Annotated[
        str | None, Parameter(help="Keep the sign-in in this Prefect block, for workers.", metavar="NAME")
    ] = None,
    port: Annotated[a.Port, Parameter(help="The local port that the browser returns to.")] = 0,
) -> None:
    """Sign in to EvoLink in a browser, for --provider evolink-mcp."""
    from evolink_flows.providers import evolink_mcp

    def open_browser(url: str) -> None:
        print_message(f"Sign in at this address, if no browser opens:\n{url}")
        out.file.flush()
        webbrowser.open(url)

    store: evolink_mcp.TokenStore
    if block:
        configure_prefect_environment()
        from evolink_flows.blocks import BlockTokenStore

        store, location = BlockTokenStore(block), f"the block evolink-mcp-credentials/{block}"
    else:
        store = file = evolink_mcp.FileTokenStore.from_url()
        location = str(file.path)
    with convert_prefect_errors():
        await evolink_mcp.login(None, store, open_browser, port=port)
    print_message(f"Signed in. The sign-in is kept in {location}.")


async def _search_catalogue(query: str, connection: Connection) -> tuple[dict[str, Any], Document]:
    async with contextlib.aclosing(connection.open()) as service:
        models = await RetryPolicy().call(lambda: service.search_models(query))
    currency = service.capabilities.currency
    rows: list[list[str | UntrustedText]] = [
        [
            UntrustedText(", ".join([model.id, *model.aliases])),
            model.kind,
            "unpriced" if model.starting_price is None else currency.format_amount(model.starting_price),
            UntrustedText(model.options),
        ]
        for model in models
    ]
    document = Document(
        f"{format_count(len(models), 'model')}." if models else "No model matches. Try fewer words."
    )
    if models:
        document.blocks.append(Table(["Model", "Kind", "From", "Priced options"], rows, numeric_columns=[2]))
    lines = [msgspec.structs.asdict(model) for model in models]
    for line in lines:
        line[f"starting_{currency}"] = line.pop("starting_price")
    return {"models": lines}, document


async def _query_mcp_server(query: str, recommend: Kind | None, docs: bool) -> tuple[Any, Document]:
    from evolink_flows.providers.evolink_mcp import EvoLinkMcpClient

    if not query and not recommend:
        raise InputError("Give a QUERY: words to search the docs for, or the model whose inputs to show.")
    async with EvoLinkMcpClient() as client:
        response: Any
        if recommend:
            response, document = (
                await client.recommend_models(recommend, query or None),
                Document("Recommended:"),
            )
            for model in response.get("models", []):
                document.add_paragraph(
                    UntrustedText(model.get("model")), ": ", *join_values(model.get("reasons", []), 200)
                )
        elif docs:
            response, document = await client.search_docs(query), Document("In the vendor's docs:")
            for page in response.get("documents", []):
                document.add_paragraph(UntrustedText(page.get("title")), ": ", CodeSpan(page.get("url")))
                for excerpt in page.get("excerpts", []):
                    document.add_paragraph(
                        "  ",
                        UntrustedText(excerpt.get("parameter")),
                        ": ",
                        UntrustedText(excerpt.get("text")),
                    )
        else:
            response, document = await client.get_model(query), Document("Inputs:")
            rows = [
                [
                    UntrustedText(name),
                    UntrustedText(spec.get("type", "")),
                    "yes" if name in response.get("required", []) else "",
                    UntrustedText(_format_allowed_values(spec)),
                ]
                for name, spec in response.get("parameters", {}).items()
            ]
            document.blocks.append(Table(["Input", "Type", "Required", "Values"], rows))
    return response, document


def _format_allowed_values(spec: dict[str, Any]) -> str:
    constraints = [
        f"{name} {spec[name]}"
        for name in ("minimum", "maximum", "maxLength", "maxItems", "default")
        if name in spec
    ]
    return "; ".join(filter(None, [", ".join(map(str, spec.get("enum", []))), *constraints]))
