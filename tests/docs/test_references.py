"""What the manual points at exists, what is public is in it, and the README's figures are current."""

import inspect
import re
from urllib.parse import unquote, urlsplit
from xml.etree import ElementTree

import pytest
import typer.main

import tensorkiln as kiln
from tensorkiln import settings
from tensorkiln.cli import application
from tools import draw_chart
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


def test_the_readme_and_its_chart_agree_with_the_page_of_figures():
    source, remedy = Page(draw_chart.PERFORMANCE), "run `python -m tools.draw_chart`"
    assert draw_chart.README.read_text(encoding="utf-8") == draw_chart.readme(source), remedy
    assert draw_chart.CHART.read_text(encoding="utf-8") == draw_chart.chart(source), remedy


def test_bars_are_as_long_as_their_ratios_and_a_loss_falls_short_of_the_line(tmp_path):
    (path := tmp_path / "page.md").write_text(
        "## Latency\n| Model | Times |\n|-|-|\n| a <b | **3.0** |\n| c | 0.5× |", "utf-8"
    )
    chart = ElementTree.fromstring(draw_chart.chart(Page(path)))
    gain, loss = (int(bar.get("x")) + int(bar.get("width")) for bar in chart.findall("{*}rect"))
    start, line = int(chart.find("{*}rect").get("x")), int(chart.find("{*}path").get("d").split()[0][1:])
    assert [(end - start) / (line - start) for end in (gain, loss)] == pytest.approx([3, 0.5], abs=0.01)
    with pytest.raises(LookupError, match="no table with a column 'ResNet-50"):
        draw_chart.figures(Page(path))
