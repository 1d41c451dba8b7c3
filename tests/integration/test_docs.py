"""Run the code blocks of the manual against the sandbox, parse its commands, and resolve its links."""

import asyncio
import contextvars
import io
import re
import shlex
import shutil
import sys
import textwrap
import types
from pathlib import Path
from urllib.parse import unquote, urlsplit

import openpyxl
import pytest
from markdown_it import MarkdownIt
from PIL import Image
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_URL, temporary_settings

import evolink_flows
from evolink_flows.cli import app, execute
from evolink_flows.cli.terminal import Terminal
from evolink_flows.orchestration.frontend import Frontend, current_frontend

ROOT = Path(__file__).parents[2]
PAGES = [str(path.relative_to(ROOT)) for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])]
ROWS = "id,model,prompt,meta.sku\nr1,z-image-turbo,a red kite,007\nr2,z-image-turbo,a teapot,008\n"
INPUT_FILES = {
    "docs/checks.md": {"products.csv": ROWS},
    "docs/gallery.md": {"verdicts.csv": "id,verdict\nr1,reject\n"},
    "docs/nightly.md": {"products.csv": "id,product,campaign\n007,mug,spring\n"},
    "docs/pipelines.md": {"products.csv": "sku,name,source_photo\n007,mug,photos/mug.jpg\n"},
    "docs/providers/evolink-mcp.md": {"shots.csv": ROWS},
    "docs/providers/morphic.md": {"rows.csv": "prompt\na red kite\n", "prices.csv": "model,price\nimage,8\n"},
    "docs/results.md": {"products.csv": ROWS.replace("r1", "MUG-01").replace("r2", "KTL-02")},
}
"""The files that a page mentions without showing them. Every page also gets `ROWS` as rows.csv."""
EXISTING_DESTINATIONS = {
    "docs/api.md": "out",
    "docs/export.md": "s3://bucket/spring",
    "docs/gallery.md": "out",
    "docs/guarantees.md": "out",
    "docs/manifests.md": "images",
    "docs/troubleshooting.md": "out",
}
"""The destination that a page assumes, and that its `DEST` stands for."""
PARSE_ONLY_PATTERN = re.compile(r"evolink-flows (view|sandbox|login|approv|reject|resolve)|--pool|--dask")
"""Commands that serve until interrupted, or need a browser, a worker, a cluster or an unknown outcome."""


def parse_page(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text("utf-8"))


def list_inline_tokens(page):
    return [child for token in parse_page(page) for child in token.children or ()]


def list_commands(script):
    lines = (line.removeprefix("$ ") for line in script.replace("\\\n", " ").splitlines())
    return [line for line in lines if line.startswith("evolink-flows ")]


def split_arguments(command):
    return shlex.split(command.partition(" > ")[0], comments=True)[1:]


def list_anchors(path):
    tokens = parse_page(path)
    titles = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return [re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles]


def has_runnable_block(page):
    blocks = [token for token in parse_page(page) if token.type == "fence"]
    return any(block.info == "python" or list_commands(block.content) for block in blocks)


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    urls = [token.attrs.get("href") or token.attrs.get("src") for token in list_inline_tokens(page)]
    urls += re.findall(r'<img src="([^"]+)"', (ROOT / page).read_text("utf-8"))
    for url in map(urlsplit, filter(None, urls)):
        if not url.scheme:
            target = (ROOT / page).parent / unquote(url.path) if url.path else ROOT / page
            assert target.exists(), url.geturl()
            assert not url.fragment or url.fragment in list_anchors(target), url.geturl()


@pytest.mark.parametrize("page", PAGES)
def test_commands_parse(page):
    for token in [*parse_page(page), *list_inline_tokens(page)]:
        for command in list_commands(token.content) if token.type in ("fence", "code_inline") else ():
            arguments = split_arguments(command.replace("COMMAND", "run"))
            if (
                len(arguments) == 1 and token.type == "code_inline"
            ):  # Prose names a command without arguments.
                assert arguments[0] in app, command
            else:
                app.parse_args(arguments, exit_on_error=False, print_error=False)


class ScriptedInput(io.TextIOBase):
    """A terminal at which the user approves every quote."""

    def isatty(self):
        return True

    def readline(self):
        return "y\n"


async def accept_first_candidates(_terminal, request):
    destination = request.plan.destination
    rows = await asyncio.to_thread(lambda: list(evolink_flows.read_results(destination)))
    ids = {row["row_id"]: row["id"] for row in reversed(rows) if row["status"] == "stored"}
    await asyncio.to_thread(evolink_flows.review, destination, accept=list(ids.values()))


@pytest.fixture
def module(service, prefect_api, tmp_path, monkeypatch):
    """The namespace of a page's Python blocks, in a working directory with the manual's binary inputs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", ScriptedInput())
    monkeypatch.setattr(Terminal, "request_selection", accept_first_candidates)
    monkeypatch.setitem(sys.modules, "shop_checks", types.ModuleType("shop_checks"))
    Path("photos").mkdir()
    Image.radial_gradient("L").save("photos/mug.jpg")
    workbook = openpyxl.Workbook()
    workbook.active.append(["sku", "product", "colour"])
    workbook.active.append(["007", "mug", "blue"])
    workbook.save("catalogue.xlsx")
    with temporary_settings({PREFECT_API_URL: prefect_api}):
        yield sys.modules["shop_checks"]
        EventsWorker.drain_all()
        APILogWorker.drain_all()


def run_python(source, module):
    if re.search("^return ", source, re.MULTILINE):  # The body of an async flow.
        source = (
            "import asyncio, prefect\nfrom evolink_flows import *\n"
            f"@prefect.flow\nasync def run_body(manifest, destination):\n{textwrap.indent(source, '    ')}"
            "assert asyncio.run(run_body('rows.csv', 'out')).counts == {'stored': 2}"
        )
    terminal, context = Terminal(), contextvars.copy_context()
    context.run(current_frontend.set, Frontend(terminal, terminal, terminal.register_interrupt))
    context.run(exec, source, vars(module))
    for name in re.findall(r"^async def (\w+)\(\)", source, re.MULTILINE):
        assert asyncio.run(getattr(module, name)())


@pytest.mark.xdist_group("prefect")
@pytest.mark.parametrize("page", list(filter(has_runnable_block, PAGES)))
def test_code_blocks_run_in_order(page, module, bucket):
    destination = EXISTING_DESTINATIONS.get(page, "out")

    def substitute_placeholders(text):
        for placeholder, value in {"DEST": destination, "MANIFEST": "rows.csv", "ID": "r1"}.items():
            text = re.sub(rf"\b{placeholder}\b", value, text)
        return text.replace("s3://", f"{bucket}/")

    def run_command(command):
        assert execute(split_arguments(substitute_placeholders(command))) == 0, command

    for name, content in ({"rows.csv": ROWS} | INPUT_FILES.get(page, {})).items():
        Path(name).write_text(content, "utf-8")
    if page in EXISTING_DESTINATIONS:
        run_command("evolink-flows run rows.csv --to DEST")
        run_command("evolink-flows export DEST --to downloads")
        shutil.copy("downloads/r1.png", "downloads/banner-final.png")

    for block in (token for token in parse_page(page) if token.type == "fence"):
        if block.info == "csv":
            Path("products.csv" if page == "README.md" else "rows.csv").write_text(block.content, "utf-8")
        elif block.info == "yaml":
            Path("campaign.yaml").write_text(block.content, "utf-8")
        elif block.info == "python":
            run_python(substitute_placeholders(block.content), module)
        for command in list_commands(block.content):
            if not PARSE_ONLY_PATTERN.search(command):
                run_command(command)
