"""A wheel and a git URL of the last commit, each installed into a clean environment outside the checkout.

Set TEST_PYTHONS to more interpreters, separated as in PATH, to try those too.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.api.kinds import written
from tests.frontends.onnx.spelling import normal

pytestmark = pytest.mark.large

CHECKOUT = Path(__file__).parents[2]
PYTHONS = [sys.executable, *filter(None, os.environ.get("TEST_PYTHONS", "").split(os.pathsep))]


def run(*command, folder=CHECKOUT, status=0):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"HF_HUB_CACHE": str(folder / "hub")}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(
    scope="module",
    params=[(python, source) for python in PYTHONS for source in ("wheel", "git")],
    ids=lambda choice: f"{Path(choice[0]).name}-{choice[1]}",
)
def installed(request, requirements, tmp_path_factory):
    """Runs a program of the new environment, in a folder with a model."""
    (python, source), folder = request.param, tmp_path_factory.mktemp("newcomer é")
    run(python, "-m", "venv", "environment", folder=folder)
    programs = folder / "environment" / ("Scripts" if sys.platform == "win32" else "bin")
    run(programs / "python", "-m", "pip", "install", "--no-compile", requirements[source], folder=folder)
    written(folder)
    # The quantiser would leave so small a model in float.
    written(
        folder / "wide", "(float[n, 1024] x) => (float[n, 1024] y) { y = MatMul(x, w) }", weights=normal(1024, 1024)
    )
    return lambda program, *arguments, status=0: run(programs / program, *arguments, folder=folder, status=status)


def test_the_main_job_and_every_command(installed):
    assert "site-packages" in installed("python", Path(__file__).with_name("newcomer.py"))
    for command in (
        "run model.kiln --input x=3x64",
        "compile model.onnx -o other.kiln --c-library library",
        "inspect model.onnx",
        "bench model.onnx",
        "profile model.onnx --html report.html",
        "trace model.onnx --input x=3x64",
        "compare model.onnx",
        "quantize wide/model.onnx --calibration calibration.npz -o int8.onnx",
        "cache info",
    ):
        assert "Traceback" not in installed("kiln", *command.split())
    assert "tensorkiln[opencl]" in installed("kiln", "doctor")


def test_every_file_of_the_package_ships(installed):
    shipped = installed("python", "-c", "import importlib.metadata as m; print(*m.files('tensorkiln'))").split()
    committed = run("git", "ls-tree", "-r", "--name-only", "HEAD:src").split()
    assert "tensorkiln/py.typed" in committed
    assert set(committed) <= set(shipped)


@pytest.mark.parametrize(
    ("extra", "code", "command"),
    [
        ("torch", "import tensorkiln.torch", None),
        ("opencl", "kiln.compile('model.onnx', device='opencl')", "bench model.onnx --device opencl"),
        ("serve", "import tensorkiln.serve", "serve model.onnx"),
        ("hub", "kiln.compile('hf:owner/repo/model.onnx')", "inspect hf:owner/repo/model.onnx"),
    ],
    ids=["torch", "opencl", "serve", "hub"],
)
def test_a_missing_extra_says_what_to_install(extra, code, command, installed):
    advice = f"tensorkiln[{extra}]"
    assert advice in installed("python", "-c", f"import tensorkiln as kiln; {code}", status=1)
    if command:
        message = installed("kiln", *command.split(), status=2)
        assert advice in message
        assert "Traceback" not in message
