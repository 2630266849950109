"""Pickles and copies of models, here and on what stands in for another machine."""

import copy
import gc
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln import errors, ort, pipeline, targets
from tensorkiln.api import pickle as pickling
from tensorkiln.options import RuntimeConfig
from tensorkiln.ort.errors import InvalidArgument
from tensorkiln.runtime.failures import OutOfMemoryError, RangeError
from tensorkiln.targets import detection
from tests.api.kinds import KINDS, LOUD, WEIGHTS, X, assert_close, dense, loaded, written
from tests.frontends.onnx.spelling import parse

pytestmark = pytest.mark.filterwarnings("ignore:fp16 has too little range")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path / "sender" / "cache"))
    return tmp_path / "sender"


@pytest.fixture
def travel(folder, monkeypatch):
    """Unpickles where none of the sender's files are."""

    def arrive(pickled):
        shutil.rmtree(folder, ignore_errors=True)
        monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(folder.with_name("receiver")))
        return pickle.loads(pickled)

    return arrive


@pytest.fixture
def age_the_cpu(monkeypatch):
    """Leaves this machine with only its architecture's baseline."""
    baseline = targets.baseline(targets.host())
    if baseline == targets.host():
        pytest.skip("this CPU has only the baseline")

    def age():
        monkeypatch.setattr(detection, "_cpu_features", lambda: {feature[1:] for feature in baseline.features})
        detection.host.cache_clear()
        return baseline.name

    yield age
    detection.host.cache_clear()


@pytest.mark.parametrize("kind", KINDS)
def test_a_pickle_needs_none_of_the_senders_files(kind, folder, travel):
    case = KINDS[kind](folder)
    arrived = travel(pickle.dumps(case.model))
    assert (type(arrived), arrived.inputs, arrived.outputs) == (type(case.model), case.model.inputs, case.model.outputs)
    again = pickle.loads(pickle.dumps(arrived, 5))
    case.check(arrived)
    del arrived
    gc.collect()
    case.check(again)


@pytest.mark.parametrize("kind", ["file", "specialising", "fp16"])
@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy])
def test_a_copy_shares_the_weights_and_outlives_its_original(kind, copier, tmp_path):
    case = KINDS[kind](tmp_path)
    twin = copier(case.model)
    assert twin.specializer is case.model.specializer
    twin.metadata["mine"] = "only"
    assert not case.model.metadata
    case.check()
    case.model = None
    case.check(twin)


@pytest.mark.parametrize("kind", ["file", "loaded"])
def test_the_file_is_mapped_where_it_is_there_and_nothing_is_compiled(kind, folder, monkeypatch):
    case = KINDS[kind](folder)
    monkeypatch.delattr(pipeline, "build")
    arrived = pickle.loads(pickle.dumps(case.model))
    assert (
        arrived.specializer.executable.artifact.status.st_ino
        == case.model.specializer.executable.artifact.status.st_ino
    )
    np.testing.assert_array_equal(case.check(arrived), case.check())


def test_the_processes_of_another_machine_share_one_file(folder, travel, monkeypatch):
    pickled = pickle.dumps(KINDS["file"](folder).model)
    monkeypatch.delattr(pipeline, "build")
    first, second = travel(pickled), travel(pickled)
    assert first.specializer.executable.artifact.path.is_relative_to(folder.with_name("receiver"))
    assert first.specializer.executable.artifact.status.st_ino == second.specializer.executable.artifact.status.st_ino
    assert_close(second(X), dense(X))


def test_protocol_5_sends_the_weights_out_of_band_with_no_copy(folder):
    model, buffers = loaded(folder), []
    pickled = pickle.dumps(model, 5, buffer_callback=buffers.append)
    assert len(pickled) < 1000
    assert np.shares_memory(np.asarray(buffers[0]), np.asarray(model.specializer.executable.artifact.content()))
    assert_close(pickle.loads(pickled, buffers=buffers)(X), dense(X))


@pytest.mark.parametrize("kind", ["loaded", "specialising", "fp16, external"])
def test_another_model_in_the_files_place_is_not_taken_for_it(kind, folder):
    case = KINDS[kind](folder)
    pickled = pickle.dumps(case.model)
    kiln.compile(written(folder, weights=-WEIGHTS.T.copy(), is_external=True)).save(folder / "model.kiln")
    case.check(pickle.loads(pickled))


@pytest.mark.skipif(sys.platform == "win32", reason="mode bits mean nothing on Windows")
def test_a_damaged_file_and_one_that_others_can_write_are_passed_over(folder):
    pickled, file = pickle.dumps(loaded(folder)), folder / "model.kiln"
    file.chmod(0o666)
    (cached := pickle.loads(pickled).specializer.executable.artifact.path).write_bytes(b"damaged")
    assert cached != file
    content = bytearray(file.read_bytes())
    content[1000] ^= 1
    file.write_bytes(content)
    file.chmod(0o600)
    assert_close(pickle.loads(pickled)(X), dense(X))


def test_with_no_usable_cache_the_model_stays_in_memory(folder, travel):
    pickled = pickle.dumps(KINDS["file"](folder).model)
    folder.with_name("receiver").write_text("in the way")
    assert_close(travel(pickled)(X), dense(X))


def test_a_model_whose_files_are_gone_can_still_be_pickled(folder, travel):
    case = KINDS["file"](folder)
    # Windows may keep the folder of a deleted file for as long as that is mapped.
    shutil.rmtree(folder, ignore_errors=True)
    case.check(travel(pickle.dumps(case.model)))


def test_what_fell_back_to_fp32_stays_so(folder, travel, monkeypatch):
    case = KINDS["fp16"](folder)
    result = case.check()
    monkeypatch.delattr(pipeline, "build")
    np.testing.assert_array_equal(case.check(travel(pickle.dumps(case.model))), result)


def test_a_folder_for_external_data_goes_with_its_model(folder, travel):
    arrived = travel(pickle.dumps(KINDS["fp16, external"](folder).model))
    made = arrived.specializer.source().content.parent
    assert (made / "data" / "weights.bin").exists()
    del arrived
    gc.collect()
    assert not made.exists()


@pytest.mark.parametrize("kind", ["file", "specialising", "fp16"])
def test_an_older_cpu_compiles_for_itself(kind, folder, travel, age_the_cpu):
    case = KINDS[kind](folder)
    pickled, baseline = pickle.dumps(case.model), age_the_cpu()
    case.check(arrived := travel(pickled))
    assert arrived.specializer.resolve(case.feeds)[0].executable.runner.variant.target == baseline


def test_without_the_source_an_older_cpu_says_what_to_do_at_the_first_call(folder, travel, age_the_cpu, monkeypatch):
    monkeypatch.setattr(pickling, "_MAX_OPTIONAL_SOURCE", 0)
    pickled, baseline = pickle.dumps(KINDS["file"](folder).model), age_the_cpu()
    arrived = travel(pickled)
    with pytest.raises(kiln.ArtifactError, match=f"Compile the model with the target '{baseline}' as well"):
        arrived(X)


def test_a_model_for_another_machine_keeps_its_targets(folder, travel):
    model = kiln.compile(written(folder), target="aarch64-macos", threads=3)
    arrived = travel(pickle.dumps(model))
    assert (arrived.specializer.executable.artifact.targets, arrived.specializer.config.threads) == (
        ("aarch64-macos",),
        3,
    )


def test_another_version_refuses_a_pickle(folder, monkeypatch):
    pickled = pickle.dumps(loaded(folder))
    monkeypatch.setattr(pickling, "__version__", "999")
    with pytest.raises(kiln.ArtifactError, match=r"and this is 999.*model\.save"):
        pickle.loads(pickled)


def test_a_model_on_a_device_finds_it_under_another_number(folder, travel):
    model = kiln.compile(parse("(float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }"), device="opencl")
    model.specializer.config = RuntimeConfig("opencl:99")
    arrived = travel(pickle.dumps(model))
    assert arrived.specializer.device is model.specializer.device
    np.testing.assert_array_equal(arrived(X[0], X[1]), X[0] + X[1])


@pytest.mark.parametrize("read", [str, Path.read_bytes], ids=["path", "bytes"])
def test_a_session(read, folder, travel):
    options = ort.SessionOptions(intra_op_num_threads=1)
    session = ort.InferenceSession(read(written(folder)), options)
    for arrived in (copy.deepcopy(session), travel(pickle.dumps(session))):
        assert_close(arrived.run(None, {"x": X})[0], dense(X))
        assert arrived.get_modelmeta().graph_name == "model"
        assert arrived.get_session_options().intra_op_num_threads == 1


def test_a_stream_is_refused(folder):
    with pytest.raises(TypeError, match="Its model can"):
        pickle.dumps(loaded(folder).stream({"x": "y"}))


@pytest.mark.parametrize(
    "error",
    [
        errors.SourceNeededError("it is gone"),
        errors.ReshapeError("no size", ["node"]),
        errors.NeedsValues(["axes"], [("x", 1)]),
        RangeError("inner", "too large"),
        OutOfMemoryError("no room"),
        InvalidArgument("wrong"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_errors_cross_between_processes(error):
    arrived = pickle.loads(pickle.dumps(error))
    assert (type(arrived), str(arrived), vars(arrived)) == (type(error), str(error), vars(error))


class TestModules:
    @pytest.fixture(autouse=True)
    def with_torch(self):
        self.torch = pytest.importorskip("torch")

    def module(self):
        layer = self.torch.nn.Linear(64, 64, bias=False)
        layer.weight.data = self.torch.tensor(WEIGHTS.T.copy())
        return self.torch.nn.Sequential(layer, copy.deepcopy(layer)).eval()

    def test_it_keeps_its_way_of_being_called(self, travel):
        class Local(self.torch.nn.Module):
            def forward(self, pair, scale):
                return {"sum": (pair[0] + pair[1]) * scale, "nothing": None}

        x = self.torch.tensor(X)
        arrived = travel(pickle.dumps(kiln.compile(Local(), example_inputs=([x, x], 3))))
        result = arrived([x, -2 * x], scale=3)
        assert result["nothing"] is None
        assert_close(result["sum"].numpy(), -3 * X)

    def test_in_fp16_the_module_goes_along_for_the_fallback(self, travel):
        rows = {0: self.torch.export.Dim("rows")}
        model = kiln.compile(self.module(), example_inputs=(X,), dynamic_shapes=(rows,), precision="fp16")
        assert_close(travel(pickle.dumps(model))(LOUD), dense(LOUD), 2e-3)

    def test_one_that_cannot_go_along_runs_until_it_overflows(self, travel):
        module = self.module()
        module.unpicklable = lambda: None
        arrived = travel(pickle.dumps(kiln.compile(module, example_inputs=(X,), precision="fp16")))
        assert_close(arrived(X), dense(X), 2e-3)
        with pytest.raises(kiln.InputError, match="did not come with the pickle"):
            arrived(LOUD)
