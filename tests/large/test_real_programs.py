"""Programs written for ONNX Runtime give the same answers after `tensorkiln.ort.install()`, and no other change."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.workloads import TOLERANCE
from benchmarks.workloads.material import SENTENCES, picture, piper_voice
from benchmarks.workloads.text import MINILM
from tensorkiln.diagnostics.benchmark import relative_error

pytestmark = pytest.mark.large

ONNXRUNTIME = ()
TENSORKILN = (
    "-c",
    """
import runpy, sys
import tensorkiln.ort
tensorkiln.ort.install()
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
files = [getattr(module, "__dict__", {}).get("__file__") or "" for module in list(sys.modules.values())]
assert not any(file.endswith((".so", ".pyd")) and "onnxruntime_pybind11" in file for file in files), "the real one ran"
""",
)


def run(engine, program, *arguments):
    command = [sys.executable, *engine, Path(__file__).parent / "programs" / program, *arguments]
    variables = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    process = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def run_both(program, *arguments):
    return [run(engine, program, *arguments) for engine in (TENSORKILN, ONNXRUNTIME)]


def test_rapidocr_reads_a_page():
    actual, expected = run_both("read_page.py", picture("page.png"))
    assert actual == expected
    assert "Region-basedsegmentation" in "".join(actual).replace(" ", "")


def test_piper_speaks_a_sentence():
    actual, expected = run_both("speak.py", piper_voice(), SENTENCES[0], "steady")
    assert relative_error(actual, expected) <= TOLERANCE


def test_piper_speaks_with_its_usual_noise():
    """Each engine draws its own noise, so only the length and the loudness can be alike."""
    actual, expected = run_both("speak.py", piper_voice(), SENTENCES[0])
    assert 0.7 < len(actual) / len(expected) < 1.4
    assert 0.4 < np.std(actual) / np.std(expected) < 2.5


def test_fastembed_embeds_sentences():
    actual, expected = run_both("embed.py", MINILM, *SENTENCES)
    assert np.shape(actual) == (len(SENTENCES), 384)
    assert relative_error(actual, expected) <= TOLERANCE
