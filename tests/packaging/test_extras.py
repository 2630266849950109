"""Each extra alone, from a wheel and from a git URL, in a clean environment outside the checkout, does its main job."""

import os
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from benchmarks.workloads import material, tflite_files
from benchmarks.workloads.language import smollm2_gguf
from benchmarks.workloads.sources import from_hub, from_pytorch
from tests.api.kinds import written

pytestmark = pytest.mark.large

HERE, CHECKOUT = Path(__file__).parent, Path(__file__).parents[2]
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text("utf-8"))["project"]
WAV2VEC2 = "facebook/wav2vec2-base-960h"
FOR_CONTRIBUTORS = {"test", "dev", "zoo", "bench", "large"}


def speech_arguments(folder):
    (model := folder / "wav2vec2").mkdir()
    for name, file in ("model.onnx", from_pytorch("wav2vec2")), ("vocab.json", from_hub(WAV2VEC2, "vocab.json")):
        (model / name).symlink_to(file)
    return model, next(material.LIBRIVOX.glob("*0880.wav")), "young man"


ARGUMENTS = {
    "tflite": lambda _: [tflite_files.published("selfie-segmentation")],
    "llm": lambda _: [smollm2_gguf("135M", "F16")],
    "speech": speech_arguments,
}


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("extra", sorted(PROJECT["optional-dependencies"].keys() - FOR_CONTRIBUTORS))
def test_an_extra_does_its_job(extra, source, requirements, tmp_path, monkeypatch):
    arguments = ARGUMENTS[extra](tmp_path) if extra in ARGUMENTS else []
    # That folder holds nothing but a way round a fault of PoCL's, which stands in for a GPU's driver.
    monkeypatch.setenv("PYTHONPATH", str(HERE.parent / "pocl_workaround") if extra == "opencl" else "")
    # uv installs in seconds what takes pip minutes. Where pip finds PyTorch's CPU build, uv is to take that too.
    monkeypatch.setenv("UV_FIND_LINKS", os.environ.get("PIP_FIND_LINKS", str(tmp_path)))
    (tmp_path / "constraints.txt").write_text(f"torch=={metadata.version('torch').partition('+')[0]}")
    written(tmp_path)
    shutil.copytree(CHECKOUT / "examples", tmp_path / "examples")
    python = tmp_path / "environment" / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    packages = [f"tensorkiln[{extra}] @ {requirements[source]}", *["pyopencl[pocl]"] * (extra == "opencl")]
    for command in (
        [sys.executable, "-m", "venv", "--without-pip", "environment"],
        [sys.executable, "-m", "uv", "pip", "install", "--python", python, "-c", "constraints.txt", *packages],
        [python, HERE / "jobs.py", extra, *arguments],
    ):
        subprocess.run(command, cwd=tmp_path, check=True)
    shutil.rmtree(tmp_path / "environment")
