"""The examples of docs/contributing.md, applied to a copy of the product so that they leave nothing registered."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tools.manual import ROOT, Page

BLOCKS = [block for block in Page(ROOT / "docs" / "contributing.md").blocks() if block.language != "sh"]


def apply(block, root):
    """A block's first line names its file. Python is a whole new file, and a diff is one hunk."""
    heading, *lines = block.text.splitlines(keepends=True)
    path = root / path_of(block)
    if block.language == "python":
        assert not path.exists(), heading
        path.write_text("".join(lines), encoding="utf-8")
        return
    before, after = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
    text = path.read_text(encoding="utf-8")
    assert text.count(before) == 1, f"{heading} does not apply"
    path.write_text(text.replace(before, after), encoding="utf-8")


def path_of(block):
    return block.text.split()[1]


def outcomes(root, paths):
    """For each file, what became of its tests."""
    environment = os.environ | {"PYTHONPATH": str(root / "src"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-v", "--color=no", "--tb=short", f"--basetemp={root / 'tmp'}", *paths]
    output = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, check=False).stdout
    print(output)
    return {path: set(re.findall(rf"^{re.escape(path)}::\S+ ([A-Z]+)", output, re.MULTILINE)) for path in paths}


@pytest.mark.extended
def test_each_example_makes_its_test_pass(tmp_path):
    for folder in ("src", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("test_*", "*.pyc.*"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    tests = [block for block in BLOCKS if path_of(block).startswith("tests/")]
    changes = [block for block in BLOCKS if block not in tests]
    assert len(tests) == len(changes) == 3
    paths = list(map(path_of, tests))
    for block in tests:
        apply(block, tmp_path)
    assert outcomes(tmp_path, paths) == {path: {"FAILED"} for path in paths}
    for block in changes:
        apply(block, tmp_path)
    assert outcomes(tmp_path, paths) == {path: {"PASSED"} for path in paths}
