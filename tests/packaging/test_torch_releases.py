"""The oldest and the newest PyTorch that pyproject.toml accepts, each in a clean environment.

They are conda-forge's builds for CPUs, which micromamba fetches: PyPI's are several gigabytes. conda-forge skips a
release now and then, and the oldest is then the first that it has.
"""

import json
import shutil
import subprocess
import sys

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.packaging.test_floors import CHECKOUT, PROJECT

pytestmark = [pytest.mark.large, pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")]

#: Between them, these use all of `torch_internals`.
TESTS = [
    "frontends/torch/test_guards.py",
    "torch/eager/test_like_xpu.py",
    "torch/test_backend.py",
    "torch/test_fallbacks.py",
    "torch/test_rare_operators.py",
    "torch/test_repeated_layers.py",
    "torch/training/test_python_state.py",
]
CHANNEL = ["--override-channels", "--channel", "conda-forge"]


def releases():
    [accepted] = map(Requirement, PROJECT["optional-dependencies"]["torch"])
    command = ["micromamba", "search", "--json", *CHANNEL, f"pytorch-cpu{accepted.specifier}"]
    found = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return [Version(package["version"]) for package in found["result"]["pkgs"]]


@pytest.fixture
def prefix(tmp_path):
    """pytest would keep the gigabytes."""
    yield tmp_path / "environment"
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("choose", [min, max], ids=["oldest", "newest"])
def test_a_release(choose, prefix, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    python = prefix / ("python" if sys.platform == "win32" else "bin/python")
    packages = f"python{PROJECT['requires-python']}", f"pytorch-cpu=={choose(releases())}"
    for command in (
        ["micromamba", "create", "--yes", "--quiet", "--prefix", prefix, *CHANNEL, *packages],
        [sys.executable, "-m", "uv", "pip", "install", "--python", python, f"{CHECKOUT}[test]"],
        [python, "-m", "pytest", "--quiet", "-n", "2", *(f"tests/{name}" for name in TESTS)],
    ):
        subprocess.run(command, cwd=CHECKOUT, check=True)
