"""`kiln.compile`, `kiln.load` and `Model.save`, with the real compiler."""

import multiprocessing
import os
import sys

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from tensorkiln import pipeline
from tensorkiln.runtime.artifact.format import FORMAT_VERSION
from tests.artifacts import freeze, models
from tests.artifacts.models import assert_right, sawtooth

pytestmark = pytest.mark.usefixtures("cache_folder")

FEEDS = {"x": sawtooth(3, 8)}


def test_every_kind_of_source_shares_one_entry(dense, builds):
    for source in (dense, str(dense), dense.read_bytes(), bytearray(dense.read_bytes()), models.dense()):
        model = kiln.compile(source)
        assert_right(model.run(FEEDS), models.dense(), FEEDS)
        assert model.metadata == {"author": "Zoë"}
    assert len(builds) == 1


def test_only_options_that_shape_the_code_compile_again(dense, builds):
    kiln.compile(dense)
    kiln.compile(dense, threads=1)
    assert len(builds) == 1
    assert kiln.compile(dense, shapes={"batch": np.int64(3)}).inputs[0].shape == (3, 8)
    assert kiln.compile(dense, shapes={"batch": 4}).inputs[0].shape == (4, 8)
    assert kiln.compile(dense, example_inputs=(FEEDS["x"],)).inputs[0].shape == ("batch", 8)
    assert len(builds) == 4


def test_without_the_cache_nothing_is_written(dense, cache_folder):
    assert_right(kiln.compile(dense, cache=False).run(FEEDS), models.dense(), FEEDS)
    assert not cache_folder.exists()


WARM_START = """
import sys, numpy, tensorkiln as kiln
for model in (kiln.compile(sys.argv[1]), kiln.load(sys.argv[2])):
    assert model(numpy.ones((2, 8), "float32")).shape == (2, 6)
print(*sys.modules)
"""


def test_a_warm_start_imports_neither_onnx_nor_the_compiler(dense, tmp_path):
    kiln.compile(dense).save(tmp_path / "m.kiln")
    modules = [name.split(".") for name in models.python(WARM_START, dense, tmp_path / "m.kiln").split()]
    slow = {"onnx", "ml_dtypes", "google", "filelock", "rich", "typer", "huggingface_hub"}
    assert not slow & {parts[0] for parts in modules}
    ours = {parts[1] for parts in modules if parts[0] == "tensorkiln" and parts[1:]}
    assert ours == {"api", "dtypes", "errors", "frontends", "options", "runtime", "settings", "targets", "version"}
    frontends = {parts[2] for parts in modules if parts[:2] == ["tensorkiln", "frontends"] and parts[2:]}
    assert frontends == {"formats", "source"}


def test_new_sizes_compile_nothing_and_hold_what_the_largest_needs(builds, monkeypatch):
    monkeypatch.delenv("TENSORKILN_DEBUG", raising=False)
    source = models.parse(
        "(float[rows, 8] x) => (float[rows, 8] y) { h = MatMul(x, w) s = Softmax(h) y = MatMul(s, v) }",
        w=sawtooth(8, 256),
        v=sawtooth(256, 8),
    )
    swept, largest = kiln.compile(source), kiln.compile(source)
    largest(sawtooth(1000, 8))
    for rows in np.random.default_rng(0).permutation(1000) + 1:
        assert swept(np.ones((rows, 8), np.float32)).shape == (rows, 8)
    assert len(builds) == 1
    assert swept.specializer.executable.runner.nbytes <= 1.5 * largest.specializer.executable.runner.nbytes


def test_a_model_changed_in_place(dense):
    before, status = kiln.compile(dense), dense.stat()
    with dense.open("r+b") as file:
        file.write(models.dense(scale=2).SerializeToString())
    os.utime(dense, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_right(kiln.compile(dense).run(FEEDS), models.dense(scale=2), FEEDS)
    assert_right(before.run(FEEDS), models.dense(), FEEDS)


def save_with_external_data(model, folder):
    folder.mkdir()
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    return folder / "m.onnx"


def test_external_data_changed_in_place(tmp_path, builds):
    path = save_with_external_data(models.dense(), tmp_path / "a")
    kiln.compile(path)
    before = kiln.compile(path)
    with (tmp_path / "a/w.bin").open("r+b") as file:
        file.write(models.dense(scale=2).graph.initializer[0].raw_data)
    assert_right(kiln.compile(path).run(FEEDS), models.dense(scale=2), FEEDS)
    assert_right(before.run(FEEDS), models.dense(), FEEDS)
    assert len(builds) == 2
    (tmp_path / "a/w.bin").unlink()
    with pytest.raises(kiln.ModelError, match=r"w\.bin"):
        kiln.compile(path)


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege")
def test_a_link_pointed_at_a_twin_with_other_external_data(tmp_path):
    link = tmp_path / "latest.onnx"
    for scale in (1, 2):
        link.unlink(missing_ok=True)
        link.symlink_to(save_with_external_data(models.dense(scale), tmp_path / f"v{scale}"))
        assert_right(kiln.compile(link).run(FEEDS), models.dense(scale), FEEDS)


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_eight_processes_compile_once(dense, tmp_path, monkeypatch):
    fork, build = multiprocessing.get_context("fork"), pipeline.build
    together = fork.Barrier(8)
    monkeypatch.setattr(pipeline, "build", lambda *given: (tmp_path / f"{os.getpid()}.built").touch() or build(*given))

    def compile_and_run():
        together.wait()
        assert_right(kiln.compile(dense).run(FEEDS), models.dense(), FEEDS)

    children = [fork.Process(target=compile_and_run) for _ in range(8)]
    for child in children:
        child.start()
    for child in children:
        child.join(300)
    assert [child.exitcode for child in children] == [0] * 8
    assert len(list(tmp_path.glob("*.built"))) == 1


def test_a_damaged_entry_and_an_unusable_folder(dense, cache_folder, monkeypatch):
    kiln.compile(dense)
    (entry,) = cache_folder.rglob("*.kiln")
    os.truncate(entry, entry.stat().st_size // 2)
    assert_right(kiln.compile(dense).run(FEEDS), models.dense(), FEEDS)
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(dense / "cache"))
    with pytest.warns(RuntimeWarning, match="cannot be kept"):
        assert_right(kiln.compile(dense).run(FEEDS), models.dense(), FEEDS)


def test_saving_over_an_artifact_in_use(tmp_path):
    path = tmp_path / "m.kiln"
    kiln.compile(models.dense()).save(path)
    first = kiln.load(path)
    first.run(FEEDS)
    first.save(path)
    kiln.compile(models.dense(scale=2)).save(path)
    assert_right(first.run(FEEDS), models.dense(), FEEDS)
    assert_right(kiln.load(path).run(FEEDS), models.dense(scale=2), FEEDS)
    assert kiln.load(path).metadata == {"author": "Zoë"}


@pytest.mark.skipif(sys.platform != "linux", reason="the frozen code is for Linux")
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_frozen_artifact_still_runs(version):
    model = kiln.load(freeze.FOLDER / f"format-{version}.kiln", threads=2)
    assert [(port.name, port.shape) for port in model.inputs] == [("x", ("batch", 8))]
    assert model.metadata == {"author": "Zoë"}
    for batch in (0, 3, 20_000):
        assert_right(model.run({"x": sawtooth(batch, 8)}), models.dense(), {"x": sawtooth(batch, 8)})
    with pytest.raises(kiln.InputError, match=r"input 'x' has shape \(3, 7\)"):
        model(sawtooth(3, 7))


def test_a_model_that_needs_values_compiles_once_for_each(tmp_path, builds):
    path = tmp_path / "m.onnx"
    text = "(float[a, b] x, int64[1] axes) => (float[c] y) { y = ReduceSum<keepdims = 0>(x, axes) }"
    x = sawtooth(3, 5)
    for _ in range(2):
        onnx.save(models.parse(text), path)
        model = kiln.compile(path)
        path.unlink()
        assert [port.name for port in (*model.inputs, *model.outputs)] == ["x", "axes", "y"]
        for axis in (0, 1, 0):
            np.testing.assert_allclose(model(x, [axis]), x.sum(axis))
            np.testing.assert_allclose(model.run({"x": x[:2], "axes": np.array([axis])})["y"], x[:2].sum(axis))
    assert len(builds) == 3
    with pytest.raises(kiln.ArtifactError, match=r"(?s)values of 'axes'.*must be fixed"):
        model.save(tmp_path / "m.kiln")
    with pytest.raises(kiln.InputError, match="'axes'"):
        model(x)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"device": "cuda"}, kiln.DeviceError, "no device 'cuda'"),
        ({"precision": "fp4"}, kiln.InputError, "no precision 'fp4'"),
        ({"threads": 0}, kiln.InputError, "threads must be"),
        ({"threads": 1.5}, kiln.InputError, "threads must be"),
        ({"target": "avx3"}, kiln.DeviceError, "no target 'avx3'"),
        ({"target": []}, kiln.InputError, "target must be"),
        ({"shapes": [3, 8]}, kiln.InputError, "shapes must be a dict"),
        ({"shapes": {"x": (-1, 8)}}, kiln.InputError, "whole number, 0 or more"),
        ({"shapes": {"z": 1}}, kiln.InputError, "'z'"),
        ({"example_inputs": FEEDS["x"]}, kiln.InputError, "must be a tuple"),
        ({"dynamic_shapes": {}}, kiln.InputError, "for PyTorch modules"),
        ({"cache": "folder"}, kiln.InputError, "TENSORKILN_CACHE_DIR"),
        ({"model": 3}, kiln.ModelError, "of type int"),
        ({"model": "hf:one"}, kiln.ModelError, "hf:owner/repo/file.onnx"),
        ({"model": freeze.FOLDER / "format-1.kiln"}, kiln.ModelError, "kiln.load"),
    ],
)
def test_a_wrong_keyword(dense, keywords, error, message):
    with pytest.raises(error, match=message):
        kiln.compile(**{"model": dense} | keywords)


@pytest.mark.large
def test_a_model_past_2_gb(tmp_path):
    rows, width = 600_000, 1024
    with (tmp_path / "table.bin").open("wb") as file:
        file.seek((rows - 1) * width * 4)
        file.write(sawtooth(width).tobytes())
    source = models.parse("(int64[n] ids) => (float[n, 6] y) { e = Gather(table, ids) y = MatMul(e, w) }")
    source.graph.initializer.append(onnx.numpy_helper.from_array(sawtooth(width, 6), "w"))
    table = source.graph.initializer.add(name="table", data_type=onnx.TensorProto.FLOAT, dims=[rows, width])
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    (tmp_path / "m.onnx").write_bytes(source.SerializeToString())
    kiln.compile(tmp_path / "m.onnx").save(tmp_path / "m.kiln")
    assert (tmp_path / "m.kiln").stat().st_size > 2**31
    for model in (kiln.compile(tmp_path / "m.onnx"), kiln.load(tmp_path / "m.kiln")):
        np.testing.assert_allclose(model([0, rows - 1]), [np.zeros(6), sawtooth(width) @ sawtooth(width, 6)], 1e-5)
    for path in list(tmp_path.rglob("*.kiln")):
        path.unlink()
