"""What only Windows needs of an artifact and of the command line."""

import os
import subprocess
import sys

import onnx
import pytest

import tensorkiln as kiln
from tests.artifacts import freeze, models
from tests.frontends.onnx.spelling import parse

pytestmark = pytest.mark.usefixtures("cache_folder")


@pytest.mark.skipif(sys.platform != "win32", reason="the frozen code is for Windows")
def test_a_frozen_artifact_with_a_negative_addend_runs():
    model, feeds = kiln.load(freeze.FOLDER / "windows-1.kiln", threads=2), models.varied_feeds(64)
    models.assert_right(model.run(feeds), models.varied(), feeds)


def test_names_beyond_the_code_page_survive_redirected_output(tmp_path):
    """Windows writes to a pipe or a file in the ANSI code page, whatever the console can show."""
    (folder := tmp_path / "Zoë 模型").mkdir()
    model = parse("(float[n, 8] x) => (float[n, 8] y) { y = Tanh(x) }")
    model.graph.output[0].name = model.graph.node[0].output[0] = "输出"
    onnx.save(model, folder / "m é.onnx")
    variables = os.environ | {"PYTHONIOENCODING": "cp1252", "TENSORKILN_CACHE_DIR": str(folder / "缓存")}
    for arguments in (["compile", folder / "m é.onnx", "-o", folder / "模.kiln"], ["inspect", folder / "模.kiln"]):
        command = [sys.executable, "-m", "tensorkiln", *arguments]
        done = subprocess.run(command, env=variables, capture_output=True, check=False)
        assert done.returncode == 0, done.stderr
    assert ascii("输出")[1:-1].encode() in done.stdout
