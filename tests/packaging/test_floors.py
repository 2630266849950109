"""The oldest version of each dependency that pyproject.toml allows, all in one clean environment.

PyTorch's floor is left out, since PyPI's build of it is several gigabytes.
"""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

pytestmark = pytest.mark.large

CHECKOUT = Path(__file__).parents[2]
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text("utf-8"))["project"]
#: Between them, these use every dependency.
TESTS = [
    "api",
    "cli",
    "runtime/test_artifact_format.py",
    "runtime/test_cache.py",
    "runtime/opencl/test_device_models.py",
    "artifacts",
    "diagnostics",
    "frontends/test_hub.py",
    "frontends/onnx/test_files.py",
    "frontends/onnx/test_operator_forms.py",
    "kernel/test_conversions.py",
    "quantization",
]


def floors(*extras):
    listed = PROJECT["dependencies"] + [text for extra in extras for text in PROJECT["optional-dependencies"][extra]]
    for requirement in map(Requirement, listed):
        if requirement.name != PROJECT["name"]:
            [floor] = [bound.version for bound in requirement.specifier if bound.operator == ">="]
            yield f"{requirement.name}=={floor}"


def test_the_floors_install_together_and_work(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    python = tmp_path / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    packages = [*floors("hub", "demo", "opencl"), f"{CHECKOUT}[test]"]
    for command in (
        [sys.executable, "-m", "venv", "--without-pip", tmp_path],
        [sys.executable, "-m", "uv", "pip", "install", "--python", python, *packages],
        [python, "-m", "pytest", "--quiet", "-n", "2", *(f"tests/{name}" for name in TESTS)],
        [python, "examples/semantic_search.py"],
    ):
        subprocess.run(command, cwd=CHECKOUT, check=True)
