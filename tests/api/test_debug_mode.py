"""`TENSORKILN_DEBUG` verifies each phase of a compile, and changes nothing that the compile makes."""

import pytest

import tensorkiln as kiln
from tensorkiln import passes, pipeline
from tensorkiln.errors import CompilerError
from tests.artifacts import models


@pytest.mark.parametrize("target", ["avx2", "opencl"])
def test_the_artifact_is_the_same(target, monkeypatch, tmp_path):
    for debug in "01":
        monkeypatch.setenv("TENSORKILN_DEBUG", debug)
        kiln.compile(models.varied(), target=target, cache=False).save(tmp_path / f"{debug}.kiln")
    assert (tmp_path / "0.kiln").read_bytes() == (tmp_path / "1.kiln").read_bytes()


def test_a_pass_that_breaks_the_graph_is_caught(monkeypatch):
    monkeypatch.setenv("TENSORKILN_DEBUG", "1")
    monkeypatch.setattr(passes, "optimize", lambda graph, *_: graph.nodes.reverse())
    with pytest.raises(CompilerError, match="before it is made"):
        kiln.compile(models.dense(), cache=False)


@pytest.mark.parametrize("debug", [0, 1])
def test_kernels_are_verified_only_then(debug, monkeypatch):
    verified = []
    monkeypatch.setenv("TENSORKILN_DEBUG", str(debug))
    monkeypatch.setattr(pipeline, "verify_kernel", verified.append)
    kiln.compile(models.dense(), cache=False)
    assert bool(verified) == debug
