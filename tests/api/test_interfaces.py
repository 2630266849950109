"""The options' cache key, the executable, and the front-end protocol."""

import pickle
from dataclasses import fields, replace
from typing import ClassVar

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln import ops, pipeline, targets
from tensorkiln.dtypes import FLOAT32
from tensorkiln.errors import ReshapeError
from tensorkiln.frontends import formats, source
from tensorkiln.graph import Graph, Network, Signature, Tensor, TensorType, building
from tensorkiln.options import CompileOptions, RuntimeConfig
from tensorkiln.runtime.executable import Executable
from tests.frontends.onnx.spelling import parse

pytestmark = pytest.mark.usefixtures("cache_folder")

OTHER_VALUES = {
    "signature": ["serve"],
    "targets": [[targets.named("avx2")], [targets.named("aarch64")]],
    "precision": ["fp16", "bf16"],
    "shapes": [{"x": 1}, {"x": (1,)}, {"y": 1}],
    "example_shapes": [{0: (1,)}, {"0": (1,)}, {0: (2,)}],
    "follows_onnxruntime": [True],
    "fixed_values": [
        {"x": np.zeros(2, "i4")},
        {"x": np.zeros(2, "f4")},
        {"x": np.zeros((1, 2), "i4")},
        {"x": np.ones(2, "i4")},
    ],
    "fixed_sizes": [{("x", 0): 1}, {("x", 1): 1}, {("x", 0): 2}],
    "fed_initializers": [("a",), ("b",)],
    "exact_reshapes": [("a",), ("b",)],
    "kept_in_fp32": [("a",), None],
}


def test_every_field_of_the_options_changes_the_key():
    default = CompileOptions()
    others = [replace(default, **{each.name: value}) for each in fields(default) for value in OTHER_VALUES[each.name]]
    assert len({options.key() for options in (default, *others)}) == 1 + len(others)


def test_the_key_ignores_the_order_of_a_dict_and_the_kind_of_a_sequence():
    assert CompileOptions(shapes={"a": 1, "b": [2]}).key() == CompileOptions(shapes={"b": (2,), "a": 1}).key()


class TestAShapeThatHoldsAZero:
    FEEDS: ClassVar = {"x": np.ones((3, 4), np.float32), "y": np.ones((0, 4), np.float32)}

    @pytest.fixture
    def model(self):
        text = "(float[n, 4] x, float[m, 4] y) => (float[a, 4] z) { s = Shape(y) r = Reshape(x, s) z = Neg(r) }"
        return kiln.compile(parse(text), device="cpu")

    def test_an_executable_raises_and_never_compiles(self, model, monkeypatch):
        monkeypatch.delattr(pipeline, "build")
        executable = Executable(model.specializer.executable.artifact, RuntimeConfig())
        assert executable.run({"x": self.FEEDS["x"], "y": self.FEEDS["x"]})["z"].shape == (3, 4)
        with pytest.raises(ReshapeError):
            executable.run(self.FEEDS)

    def test_the_diagnostics_watch_the_code_that_serves_the_call(self, model):
        assert model.trace(self.FEEDS).outputs["z"].shape == (3, 4)
        assert {each.calls for each in model.profile(self.FEEDS, seconds=0).dispatches} == {1}


class Scaling(source.Frontend):
    """A format whose files are b"SCALE", and then a factor in digits."""

    def __init__(self, model):
        self._content = model if isinstance(model, bytes) else bytes(model.read(model.path))

    def read(self, options):
        x = Signature("x", TensorType(FLOAT32, (2,)), (2,))
        graph = Graph([Tensor(x.type, name="x")])
        with building(graph, ("scale",)):
            graph.outputs = [ops.multiply(graph.inputs[0], float(self._content[5:]))]
        return source.Imported(Network(graph, [x], [Signature("y", x.type, (2,))]), {})


def test_a_new_format_needs_only_a_front_end_and_a_row(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "Scaling", Scaling, raising=False)
    monkeypatch.setattr(formats, "FORMATS", (formats.Format("source.Scaling", magic=b"SCALE"), *formats.FORMATS))
    (path := tmp_path / "model.scale").write_bytes(b"SCALE3")
    model = kiln.compile(path)
    assert model([1, 2]).tolist() == kiln.compile(b"SCALE3", cache=False)([1, 2]).tolist() == [3, 6]
    assert kiln.compare(path, {"x": [1, 2]}).ok
    monkeypatch.delattr(Scaling, "read")
    assert kiln.compile(path)([1, 2]).tolist() == pickle.loads(pickle.dumps(model))([1, 2]).tolist() == [3, 6]
