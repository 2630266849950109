"""Paddle behind the front-end protocol. This process never imports Paddle: `converter.py` runs in another."""

from __future__ import annotations

import importlib.util
import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.converted import ConvertedFrontend
from tensorkiln.frontends.formats import header_of
from tensorkiln.frontends.onnx.file.protos import ModelProto
from tensorkiln.frontends.paddle.program import Program, check_weights, read_program, weight_shapes
from tensorkiln.frontends.paddle.repairs import repair

#: The converter deals with these itself, and does not list them among those that it can convert.
_STRUCTURE = frozenset(["data", "feed", "fetch", "if", "print", "while"])
_ERROR = re.compile(r"\[ERROR\](?:\[Paddle2ONNX\])?\s*(.{1,400})", re.DOTALL)
_AFTERMATH = re.compile(r"\n\n|\[ERROR\]|\[Hint|\(at /|\x1b")


class PaddleFrontend(ConvertedFrontend):
    def convert(self, signature: str | None) -> bytes:
        with self.staged() as main:
            folder = main.parent
            shapes = self._prepare(main)
            finished = _run_converter(folder)
            if (listed := folder / "parameters.json").exists():
                check_weights(json.loads(listed.read_bytes()), shapes, self.what)
            if not (folder / "report.json").exists():
                raise ModelError(f"Paddle cannot read {self.what}, which may be damaged: {_last_words(finished)}")
            report = json.loads((folder / "report.json").read_bytes())
            program = read_program((folder / "program.json").read_bytes(), self.what)
            if finished.returncode:
                if "unsupported operators" in finished.stdout:
                    self._check_supported(program, report["operators"])
                raise UnsupportedError(f"paddle2onnx cannot convert {self.what}: {_last_words(finished)}")
            model = ModelProto.FromString((folder / "model.onnx").read_bytes())
        repair(model.graph, program, report["outputs"])
        return bytes(model.SerializeToString())

    def _prepare(self, main: Path) -> list[list[int]]:
        """Check the staged files, and name them as the converter expects. Gives the weights' shapes."""
        is_new = header_of(main).lstrip().startswith(b"{")
        weights = next((path for path in main.parent.iterdir() if path != main), None)
        shapes = weight_shapes(weights.read_bytes(), self.what) if weights else []
        if is_new:
            check_weights(read_program(main.read_bytes(), self.what).parameters, shapes, self.what)
        if weights:
            weights.replace(main.with_name("model.pdiparams"))
        main.replace(main.with_name("model.json" if is_new else "model.pdmodel"))
        return shapes

    def _check_supported(self, program: Program, supported: Sequence[str]) -> None:
        """paddle2onnx says that there are such operators, but not which."""
        known = _STRUCTURE | {type.rstrip("_") for type in supported}
        if missing := {op.type: op.name for op in reversed(program.operators) if op.type.rstrip("_") not in known}:
            listed = ", ".join(f"{type} (at '{name}')" for type, name in sorted(missing.items()))
            raise UnsupportedError(f"{self.what} has operators that paddle2onnx cannot convert: {listed}.")


def _run_converter(folder: Path) -> subprocess.CompletedProcess[str]:
    """Whatever it leaves behind when it aborts is in the folder."""
    for package in ("paddle", "paddle2onnx"):
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(name=package)
    search_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    return subprocess.run(
        [sys.executable, "-P", Path(__file__).with_name("converter.py")],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": search_path, "TMPDIR": str(folder), "FLAGS_enable_pir_api": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )


def _last_words(finished: subprocess.CompletedProcess[str]) -> str:
    if found := _ERROR.search(finished.stdout):
        return " ".join(_AFTERMATH.split(found[1])[0].split()).rstrip(".") + "."
    return f"its process ended with the status {finished.returncode}."
