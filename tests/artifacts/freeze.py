"""Writes the artifact that pins the current format: `python -m tests.artifacts.freeze`.

`failing-1.kiln` and `profile-1.json` were written by the release of format 1, from `models.failing` in fp16.
A file of a released format is never written again. A change that breaks it needs a new format number and a new file.
"""

import json
import tempfile
from pathlib import Path

import tensorkiln as kiln
from benchmarks.workloads.seeded_gguf import Shape, write_seeded_gguf
from tensorkiln.runtime.artifact.format import FORMAT_VERSION
from tests.artifacts import models
from tests.frontends.onnx.classical import every_step

FOLDER = Path(__file__).parent / "frozen"


def behaviour_of(path):
    """What a language model's file says of its tokeniser, its chat template, its weights and its KV cache."""
    model = kiln.language_model(path, device="cpu")
    tokens = model.tokenize("the kiln is hot, naïvely <|im_end|>")
    reply = model.chat([{"role": "user", "content": "the kiln"}], temperature=0, max_tokens=4, ignore_eos=True)
    return {
        "tokens": tokens,
        "reply": [token.id for token in reply],
        "logits": model.logits(tokens)[-1, :8].astype(float).round(4).tolist(),
    }


def freeze_language_model(path):
    with tempfile.TemporaryDirectory() as folder:
        source = write_seeded_gguf(Path(folder, "tiny.gguf"), Shape(1, 64, 64, 2, 1, 320, 256, is_tied=True), "Q8_0")
        arguments = "compile", source, "-o", path, "--no-cache", "--target", "x86-64", "--target", "aarch64"
        models.python("from tensorkiln.cli import main; main()", *arguments)
    path.with_suffix(".json").write_text(json.dumps(behaviour_of(path)) + "\n")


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
    freeze_language_model(FOLDER / f"language-{FORMAT_VERSION}.kiln")
