"""Damage is found before the converter starts, which would read past a file's end. Nothing here needs Paddle."""

import sys

import pytest

import tensorkiln as kiln
from tests.frontends.paddle.handmade import PROGRAM, WEIGHTS, weights

CASES = {
    "cut program": (PROGRAM[:-9], WEIGHTS, "damaged or cut-off Paddle model: Expecting"),
    "no program": (b'{"base_code": {}}', WEIGHTS, "has no sound program"),
    "deep program": (b'{"base_code": ' + b"[" * 100_000, WEIGHTS, "damaged or cut-off Paddle model"),
    "no weights": (PROGRAM, None, "has no weights. They belong beside it"),
    "cut weights": (PROGRAM, WEIGHTS[:-1], "115 bytes, but their last tensor ends at 116"),
    "cut header": (PROGRAM, WEIGHTS[:50], "tensor 1 has no sound header"),
    "not weights": (PROGRAM, b"version https://git-lfs.github.com", "no tensor starts at byte 0"),
    "few weights": (PROGRAM, weights((1, 4)), "2 parameters, but its weights are 1 tensors"),
    "other weights": (PROGRAM, weights((1, 4), (4, 3)), r"'w' of the shape \[3, 4\], but its weights give it \[4, 3\]"),
}


def written(folder, program, weights):
    (folder / "config.json").write_text("{}")
    (folder / "inference.json").write_bytes(program)
    if weights is not None:
        (folder / "inference.pdiparams").write_bytes(weights)
    return folder


@pytest.mark.parametrize(("program", "weights", "message"), CASES.values(), ids=CASES)
def test_an_error_names_the_cause(program, weights, message, tmp_path):
    with pytest.raises(kiln.ModelError, match=message):
        kiln.compile(written(tmp_path, program, weights))


def test_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "paddle", None)
    with pytest.raises(kiln.UnsupportedError, match=r"tensorkiln\[paddle\]"):
        kiln.compile(written(tmp_path, PROGRAM, WEIGHTS))
