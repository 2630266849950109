"""A file that changes under us gives the old model whole, the new one whole, or a clear error."""

import multiprocessing
import os
import pickle
import shutil
import sys
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from tensorkiln import pipeline
from tensorkiln.runtime.files.snapshots import Snapshot
from tests.artifacts import models

pytestmark = [pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"), pytest.mark.usefixtures("cache_folder")]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs leases")

SIZE = 640
X = np.eye(1, SIZE, dtype=np.float32)


def network(weight, factor=1, columns=SIZE):
    """Gives `weight * factor` first. The matrix is large enough to be mapped, and the factor ends up in the code."""
    return models.parse(
        f"(float[1, {SIZE}] x, float[1] b) => (float[1, {columns}] y)"
        "{ h = MatMul(x, w) s = Add(h, b) y = Mul(s, f) }",
        w=weight + np.arange(SIZE * columns, dtype=np.float32).reshape(SIZE, columns),
        b=np.zeros(1, np.float32),
        f=np.float32(factor),
    )


def export(model, path, *, external=False):
    path.with_name("w.bin").unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=external, location="w.bin")
    return path


def answer(model):
    return model(X)[0, 0]


def write_over(path, content):
    """As `cp` does. Windows refuses that while the file is mapped."""
    with suppress(*[PermissionError] * (sys.platform == "win32")):
        path.write_bytes(content)


@pytest.fixture(params=["mapped", "copied"])
def either_way(request, monkeypatch):
    """A file is copied where writers cannot be kept from it, as when it is another user's."""
    if request.param == "copied":
        monkeypatch.setattr(Snapshot, "mapped", lambda path: None)


@pytest.fixture
def artifacts(tmp_path):
    for name, model in {"live": network(1), "next": network(2), "short": network(3, columns=4)}.items():
        kiln.compile(model).save(tmp_path / f"{name}.kiln")
    return tmp_path / "live.kiln", (tmp_path / "next.kiln").read_bytes(), (tmp_path / "short.kiln").read_bytes()


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("is_cut", [True, False])
def test_a_source_rewritten_during_the_compile(tmp_path, monkeypatch, either_way, is_cut, cache):
    path, optimize = export(network(2, 3), tmp_path / "m.onnx"), pipeline.Compilation.optimize
    content = b"" if is_cut else network(5, 7).SerializeToString()
    with monkeypatch.context() as patch:
        patch.setattr(pipeline.Compilation, "optimize", lambda *given: write_over(path, content) or optimize(*given))
        assert answer(kiln.compile(path, cache=cache)) == 6
    assert answer(kiln.compile(export(network(5, 7), path))) == 35


def test_an_export_between_the_graph_and_its_data(tmp_path, monkeypatch):
    from tensorkiln.frontends.onnx import reader

    path, locations_in = export(network(2, 3), tmp_path / "m.onnx", external=True), reader.locations_in
    with monkeypatch.context() as patch:
        patch.setattr(reader, "locations_in", lambda x: export(network(5, 7), path, external=True) and locations_in(x))
        with pytest.raises(kiln.ModelError, match=r"m\.onnx' changed while it was being read"):
            kiln.compile(path)
    assert answer(kiln.compile(path)) == 35


@pytest.mark.parametrize("start", ["cold", "warm", "no cache"])
@pytest.mark.parametrize("how", ["renamed onto", "in place", "through a map"])
def test_external_data_changed_before_a_later_variant(tmp_path, start, how):
    path, data = export(network(2), tmp_path / "m.onnx", external=True), tmp_path / "w.bin"
    mapped = np.memmap(data, np.float32, "r+") if how == "through a map" else None
    if mapped is not None:
        mapped[0] = 2
    for _ in range(1 + (start == "warm")):
        model = kiln.compile(path, cache=start != "no cache")
    if mapped is not None:
        mapped[0] = 5
    elif how == "in place":
        np.full(SIZE * SIZE, 5, np.float32).tofile(data)
    else:
        np.full(SIZE * SIZE, 5, np.float32).tofile(tmp_path / "next.bin")
        (tmp_path / "next.bin").replace(data)
    for later_compile in (lambda: model(x=X, b=[0]), lambda: model.trace({"x": X}, every_node=True)):
        with pytest.raises(kiln.InputError, match=r"w\.bin' has changed or gone"):
            later_compile()
    assert answer(model) == answer(pickle.loads(pickle.dumps(model))) == 2
    assert answer(kiln.compile(path)) == 5


@pytest.mark.parametrize("fails", [False, True])
def test_the_source_is_let_go_after_the_compile(tmp_path, fails):
    source = network(1)
    source.graph.node[-1].op_type = "Reshape" if fails else "Mul"
    path = export(source, tmp_path / "m.onnx")
    try:
        kept = kiln.compile(path)
    except kiln.Error as error:
        kept = error
    assert isinstance(kept, kiln.Error) == fails
    if sys.platform == "linux":
        assert str(path) not in Path("/proc/self/maps").read_text()
    assert answer(kiln.compile(export(network(2), path))) == 2


@pytest.mark.on_opencl_too
def test_copying_onto_a_loaded_artifact(artifacts, either_way):
    live, *others = artifacts
    called, uncalled = kiln.load(live), kiln.load(live)
    assert answer(called) == 1
    for content in (*others, b""):
        write_over(live, content)
        assert answer(called) == 1
    assert answer(uncalled) == 1
    called.save(live)
    assert answer(kiln.load(live)) == 1


@linux_only
def test_copying_onto_an_artifact_in_the_middle_of_calls(artifacts):
    live, following, _ = artifacts
    original = live.read_bytes()
    for _ in range(10):
        live.write_bytes(original)
        model, answers = kiln.load(live), set()
        copy = threading.Timer(0.002, live.write_bytes, [following])
        copy.start()
        while copy.is_alive() or not answers:
            answers.add(answer(model))
        assert answers | {answer(model)} == {1}


@linux_only
@pytest.mark.parametrize("parent_keeps_it", [True, False])
def test_a_child_of_fork_guards_the_artifact_for_itself(artifacts, parent_keeps_it):
    live, following, _ = artifacts
    held, fork = [kiln.load(live)], multiprocessing.get_context("fork")
    turn = fork.Barrier(2, timeout=20)

    def wait_and_run():
        turn.wait(), turn.wait()
        assert answer(held[0]) == 1

    child = fork.Process(target=wait_and_run)
    child.start()
    turn.wait()
    if not parent_keeps_it:
        held.clear()
    live.write_bytes(following)
    turn.wait()
    child.join(60)
    assert child.exitcode == 0
    assert list(map(answer, held)) == [1] * parent_keeps_it


@linux_only
def test_an_artifact_that_could_not_be_copied_in_time(artifacts, monkeypatch):
    live, following, _ = artifacts
    model = kiln.load(live)
    assert answer(model) == 1

    def no_memory(*_):
        raise OSError

    monkeypatch.setattr(os, "sendfile", no_memory)
    live.write_bytes(following)
    for use in (answer, pickle.dumps, lambda model: model.save(live)):
        with pytest.raises(kiln.ArtifactError, match="written over"):
            use(model)
    assert live.read_bytes() == following


def test_processes_share_a_copy_of_an_artifact_that_cannot_be_guarded(artifacts, cache_folder, monkeypatch):
    live, following, _ = artifacts
    shutil.rmtree(cache_folder / "models", ignore_errors=True)
    monkeypatch.setattr(Snapshot, "mapped", lambda path: None)
    first = kiln.load(live)
    with monkeypatch.context() as unreadable:
        unreadable.delattr(Snapshot, "copied")
        assert kiln.load(live).specializer.executable.artifact.path == first.specializer.executable.artifact.path
    assert first.specializer.executable.artifact.path.is_relative_to(cache_folder)
    live.write_bytes(following)
    assert (answer(first), answer(kiln.load(live))) == (1, 2)
