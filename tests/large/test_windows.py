"""Real models give on Windows Python, under Wine, what they give on Linux. `make test-wine` sets Wine up."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants

import tensorkiln as kiln
from benchmarks.workloads import WORKLOADS

TOP = Path(__file__).parents[2]
WINE_PYTHON = TOP / "tools/wine-python"
IS_SET_UP = Path(os.environ.get("WINE_FOLDER", TOP / ".wine"), "python").exists()

pytestmark = [pytest.mark.large, pytest.mark.skipif(not IS_SET_UP, reason="needs `tools/wine-python --install`")]

RUN = """
import sys, numpy, tensorkiln as kiln
assert sys.platform == "win32"
model, feeds, outputs = sys.argv[1:]
kiln.compile(model).save(outputs + ".kiln")
numpy.savez(outputs, **kiln.load(outputs + ".kiln").run(dict(numpy.load(feeds))))
"""


@pytest.fixture(autouse=True)
def as_shipped(monkeypatch):
    monkeypatch.setenv("TENSORKILN_DEBUG", "0")


def output_of(*command, **variables):
    done = subprocess.run(command, cwd=TOP, env=os.environ | variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_semantic_search_ranks_alike():
    example = "examples/semantic_search.py"
    on_linux = output_of(sys.executable, example)
    # The first start compiles, and the second comes from the cache.
    for _ in range(2):
        on_windows = output_of(WINE_PYTHON, example, HF_HUB_CACHE=constants.HF_HUB_CACHE, HF_HUB_OFFLINE="1")
        assert "Answer:   Firing in a kiln" in on_windows
        assert on_windows.partition("Model ready")[0] == on_linux.partition("Model ready")[0]


@pytest.mark.parametrize("name", ["minilm-128", "minilm-int8", "resnet50"])
def test_outputs_are_the_same_to_the_bit(name, tmp_path):
    path, feeds = WORKLOADS[name].path(), WORKLOADS[name].feeds()
    np.savez(tmp_path / "feeds.npz", **feeds)
    output_of(WINE_PYTHON, "-c", RUN, path, tmp_path / "feeds.npz", tmp_path / "outputs.npz")
    np.testing.assert_equal(dict(np.load(tmp_path / "outputs.npz")), kiln.compile(path).run(feeds))
