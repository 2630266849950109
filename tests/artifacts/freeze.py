"""Writes the artifact that pins the current format: `python -m tests.artifacts.freeze`.

A file of a released format is never written again. A change that breaks it needs a new format number and a new file.
"""

from pathlib import Path

import tensorkiln as kiln
from tensorkiln.runtime.artifact.format import FORMAT_VERSION
from tests.artifacts import models

FOLDER = Path(__file__).parent / "frozen"

if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    model = kiln.compile(models.dense(), target=["x86-64", "aarch64"], cache=False)
    model.save(FOLDER / f"format-{FORMAT_VERSION}.kiln")
