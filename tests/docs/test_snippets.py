"""The manual's Python blocks and `kiln` commands run. Each page's run in order, and share their names and files."""

import io
import re
import shlex
import shutil
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import numpy as np
import pytest

from tensorkiln import targets
from tensorkiln.cli import main
from tensorkiln.diagnostics.machine.roofline import Roofline
from tensorkiln.diagnostics.profiling import profiler
from tests.docs import scenes
from tests.frontends.onnx.spelling import normal
from tests.kernel import harness
from tools.manual import ROOT, Page, pages

#: What is run only where this program is installed, as it is in CI.
NEEDS = {"--target opencl:dg2": "ocloc"}

#: After a prompt, variables, or `perf record` and its options.
COMMAND = re.compile(r"(?:\$ )?(?:perf record .*? )?((?:[A-Z_]+=\S* +)*kiln .*)")
#: A line of a summary, such as "cause     bad weight".
LABELLED = re.compile(r"[a-z-]+  ")
#: The last release, whose manual must keep working.
RELEASE = "2507169"


def commands_in(block):
    lines = block.text.replace("\\\n", " ").splitlines()
    return [match[1] for line in lines if (match := COMMAND.match(line))]


def has_code(page):
    return any(block.language == "python" or commands_in(block) for block in page.blocks())


def run_command(line):
    words = shlex.split(line, comments=True)
    variables = list(takewhile("kiln".__ne__, words))
    arguments = words[len(variables) + 1 :]
    if arguments[0] in ("bench", "profile"):
        arguments += ["--seconds", "0.05"]
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ending:
        if arguments[0] == "serve":  # It does all but listen.
            patch.setattr("uvicorn.Server.run", lambda *_: None)
            arguments += ["--port", "0"]
        patch.setattr(sys, "stdin", io.StringIO("Hello\n"))  # For `kiln chat`.
        for variable in variables:
            patch.setenv(*variable.split("=", 1))
        main(arguments)
    assert ending.value.code == (1 if scenes.FAULTY_MODELS.intersection(arguments) else 0), line


def assert_transcript(block, printed, *, is_exact):
    """Most transcripts are of real models, so they share only their columns and labels with the tiny ones."""
    shown = block.text.splitlines()[1:]
    if is_exact:
        pattern = "".join(r"(.*\n)*?" if line == "..." else re.escape(line) + r" *\n" for line in shown)
        assert re.fullmatch(pattern, printed), printed
    else:
        lines = [line.split() for line in printed.splitlines()]
        assert shown[0].split() in lines, printed
        # That of a bisection comes from a compiler with a planted fault.
        labels = set() if "--bisect" in block.text else {line.split()[0] for line in shown if LABELLED.match(line)}
        assert labels <= {words[0] for words in lines if words}, printed


def run_python(page, block, names):
    if '__name__ == "__main__"' in block.text:
        Path("program.py").write_text(block.text, encoding="utf-8")
        subprocess.run([sys.executable, "program.py"], check=True)
    else:
        # A traceback then gives the line of the page.
        exec(compile("\n" * (block.line - 1) + block.text, page.path, "exec"), names)


# The contributor's examples change the product, so test_contributing.py runs them on a copy.
PAGES = [page for page in pages() if has_code(page) and page.path.name != "contributing.md"]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.path.name)


@every_page
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch, capsys):
    run_page(page, tmp_path, monkeypatch, capsys)


@pytest.mark.extended
@every_page
def test_the_code_of_the_released_page_still_runs(page, tmp_path, monkeypatch, capsys):
    command = ["git", "-C", ROOT, "show", f"{RELEASE}:{page.path.relative_to(ROOT).as_posix()}"]
    if (shown := subprocess.run(command, capture_output=True, check=False)).returncode:
        pytest.skip("the page is new, or this clone lacks the release")
    (tmp_path / page.path.name).write_bytes(shown.stdout)
    run_page(Page(tmp_path / page.path.name), tmp_path, monkeypatch, capsys)


def run_page(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    # Measuring this machine's limits takes seconds.
    for measure in ("roofline", "device_roofline"):
        monkeypatch.setattr(profiler, measure, lambda *_: Roofline(100e9, ((1 << 16, 200e9), (1 << 28, 10e9))))
    names = scenes.common() | scenes.SCENES.get(page.path.name, dict)()
    lacking = []
    for block in page.blocks():
        if absent := [program for part, program in NEEDS.items() if part in block.text and not shutil.which(program)]:
            lacking += absent
        elif block.language == "python":
            run_python(page, block, names)
        else:
            for line in commands_in(block):
                capsys.readouterr()
                run_command(line)
                if block.text.startswith(f"$ {line}\n"):
                    assert_transcript(block, capsys.readouterr().out, is_exact=page.path.name == "architecture.md")
    if lacking:
        pytest.skip(f"all ran but what needs {', '.join(lacking)}")


def test_the_kernel_of_the_architecture_page_scales_rows():
    page, names = Page(ROOT / "docs" / "architecture.md"), {}
    run_python(page, next(block for block in page.blocks() if "def scale_rows" in block.text), names)
    out, source, scale = harness.poisoned((3, 37)), normal(3, 37), normal(3)
    harness.run(targets.host(), names["scale_rows"], 3, 37, out, source, scale)
    np.testing.assert_array_equal(out, source * scale[:, None])


@pytest.mark.parametrize("part", NEEDS)
def test_an_exemption_covers_one_block(part):
    assert sum(part in block.text for page in pages() for block in page.blocks()) == 1


@pytest.mark.parametrize("page", pages(), ids=lambda page: page.path.name)
def test_no_code_escapes(page):
    for block in page.blocks():
        assert block.language in ("python", "sh", "console", "c", "json", "diff", ""), f"line {block.line}"
        if block.language != "python":
            assert not re.search(r"^(import|from) \w", block.text, re.MULTILINE), f"line {block.line} is Python"
