"""Writes the artifact that pins the current format: `python -m tests.artifacts.freeze`.

`failing-1.kiln` and `profile-1.json` were written by the release of format 1, from `models.failing` in fp16.
A file of a released format is never written again. A change that breaks it needs a new format number and a new file.
"""

from pathlib import Path

import tensorkiln as kiln
from tensorkiln.runtime.artifact.format import FORMAT_VERSION
from tests.artifacts import models
from tests.frontends.onnx.classical import every_step

FOLDER = Path(__file__).parent / "frozen"

if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    model = kiln.compile(models.dense(), target=["x86-64", "aarch64"], cache=False)
    model.save(FOLDER / f"format-{FORMAT_VERSION}.kiln")
    model = kiln.compile(models.failing(), precision="fp16", target=["x86-64", "aarch64"], cache=False)
    model.save(FOLDER / f"failing-{FORMAT_VERSION}.kiln")
    model = kiln.compile(models.stateful(), target=["x86-64", "aarch64"], cache=False)
    model.save(FOLDER / f"stream-{FORMAT_VERSION}.kiln")
    model = kiln.compile(every_step()[0], target=["x86-64", "aarch64"], cache=False)
    model.save(FOLDER / f"strings-{FORMAT_VERSION}.kiln")
