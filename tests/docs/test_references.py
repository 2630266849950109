"""What the manual points at exists, and what is public is in it."""

import inspect
import re
from urllib.parse import unquote, urlsplit

import pytest
import typer.main

import tensorkiln as kiln
from tensorkiln import settings
from tensorkiln.cli import application
from tools.manual import ROOT, Page, pages

README, *TOPICS = pages()
INTERFACE = Page(ROOT / "docs" / "interface.md")

every_page = pytest.mark.parametrize(
    "page",
    [*pages(), *map(Page, sorted(ROOT.glob("examples/*/README.md")))],
    ids=lambda page: page.path.relative_to(ROOT).as_posix(),
)


@every_page
def test_links_lead_somewhere(page):
    for link in page.links():
        if not (parts := urlsplit(link)).scheme:
            target = page.path.parent / unquote(parts.path) if parts.path else page.path
            assert target.exists(), link
            assert not parts.fragment or unquote(parts.fragment) in Page(target).anchors(), link


@every_page
def test_commands_in_the_prose_have_those_options(page):
    commands = typer.main.get_command(application()).commands
    for span in page.code_spans():
        if (match := re.match(r"kiln ([a-z]+)", span)) and "..." not in span:
            known = {option for parameter in commands[match[1]].params for option in parameter.opts}
            assert set(re.findall(r"(?<= )--?[a-z][a-z-]*", span)) <= known, span


def test_the_readme_lists_every_page():
    assert {f"docs/{page.path.name}" for page in TOPICS} <= set(README.links())


def test_all_that_is_public_is_listed():
    variables = [value for name, value in vars(settings).items() if name.endswith("_VARIABLE")]
    methods = [name for name in vars(kiln.Model) if not name.startswith("_")]
    parameters = inspect.signature(kiln.compile).parameters.values()
    keywords = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    assert {*kiln.__all__, *variables, *methods, *keywords} <= {span.split("=")[0] for span in INTERFACE.code_spans()}
