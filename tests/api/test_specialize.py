"""Calls that a model's own code cannot serve, and for which it is compiled once more."""

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from tests.frontends.onnx.spelling import assert_agrees, build, floats, normal, parse

X, W = floats([1, 2]), floats([10, 20])
WEIGHTED = parse("(float[n] w, float[n] x) => (y) { s = Mul(w, hidden)  y = Add(x, s) }", w=W, hidden=floats(2))
LIKE = parse("(float[a, b] x, float[c, d] like) => (y) { s = Shape(like)  r = Reshape(x, s)  y = Neg(r) }")


def test_an_initialiser_among_the_inputs_may_be_fed():
    model = build(WEIGHTED, example_inputs={"x": X, "w": W})
    assert [port.name for port in model.inputs] == ["x"]
    assert model.run({"x": X, "w": -W})["y"].tolist() == [-19, -38]
    assert model(X, w=[1]).tolist() == [3, 4]
    assert model.run({"x": X, "w": X}, out={"y": np.empty_like(X)})["y"].tolist() == [3, 6]
    assert model(X).tolist() == [21, 42]
    assert model.trace({"x": X, "w": floats([1, np.nan])}).first_bad
    with pytest.raises(kiln.InputError, match="no input 'hidden'"):
        model(X, hidden=floats(3))
    with pytest.raises(kiln.InputError, match="input 'w' has type int64"):
        model(X, w=np.array([1, 2]))


def test_a_fed_initialiser_may_decide_an_axis():
    graph = "(int64[1] axes, float[2, 3] x) => (y) { y = ReduceSum<keepdims = 0>(x, axes) }"
    x = normal(2, 3)
    assert_agrees(parse(graph, axes=[0]), {"x": x}, {"x": x, "axes": np.array([1])}, {"x": x})


def test_an_initialiser_may_be_fed_to_a_model_that_compiles_when_called():
    graph = "(float[1] w, float[2, 3] x, int64[1] axes) => (y) { s = ReduceSum(x, axes)  y = Mul(s, w) }"
    feeds = {"x": normal(2, 3), "axes": np.array([1])}
    assert_agrees(parse(graph, w=floats([2])), feeds, feeds | {"w": floats([5])})


def test_feeding_an_initialiser_needs_the_source(tmp_path):
    onnx.save(WEIGHTED, tmp_path / "model.onnx")
    build(tmp_path / "model.onnx").save(tmp_path / "model.kiln")
    with pytest.raises(kiln.InputError, match="no input 'w'"):
        kiln.load(tmp_path / "model.kiln")(X, w=W)


def test_save_takes_only_a_path():
    with pytest.raises(kiln.ArtifactError, match="of type NoneType"):
        build(WEIGHTED).save(None)


def test_a_computed_zero_copies_a_size():
    cases = [((2, 3), (3, 2)), ((2, 3), (0, 3)), ((2, 3), (0, 0)), ((0, 3), (0, 0))]
    assert_agrees(LIKE, *({"x": normal(*own), "like": normal(*like)} for own, like in cases))


@pytest.mark.parametrize("entry", ["Sub(n, one)", "Sub(one, n)", "Mod(n, two)"])
def test_a_computed_entry_may_be_a_size_or_a_copy_or_open(entry):
    graph = f"""(float[a, 2] x, float[k] like) => (y) {{
        n = Shape(like)  e = {entry}  s = Concat<axis = 0>(e, two)  y = Reshape(x, s)
    }}"""
    assert_agrees(parse(graph, one=[1], two=[2]), *({"x": normal(1, 2), "like": normal(n)} for n in (1, 2)))


def test_a_computed_zero_beside_an_open_size():
    graph = "(float[a, b, c] x, float[k] like) => (y) { n = Shape(like) s = Concat<axis = 0>(n, m) y = Reshape(x, s) }"
    cases = [((2, 3, 4), 6), ((2, 3, 4), 0), ((3, 4, 0), 0)]
    assert_agrees(parse(graph, m=[-1]), *({"x": normal(*own), "like": normal(n)} for own, n in cases))


def test_a_computed_zero_that_cannot_be_a_copy_is_an_empty_axis():
    assert build(LIKE)(normal(0, 3), normal(5, 0)).shape == (5, 0)


def test_a_shape_of_dynamic_length_compiles_for_each_length(tmp_path):
    model = parse("(float[k] x, int64[k] shape) => (y) { y = Reshape(x, shape) }")
    assert_agrees(model, *({"x": normal(6), "shape": np.array(shape)} for shape in ([2, 3], [3, -1], [1, 2, 3])))
    with pytest.raises(kiln.InputError, match=r"input 'shape' has shape \(\), but the model takes \(k,\)"):
        build(model)(normal(6), 6)
    with pytest.raises(kiln.ArtifactError, match="depends on the sizes of 'shape'"):
        build(model).save(tmp_path / "model.kiln")


def test_the_cache_remembers_which_sizes_decide():
    model = parse("(float[n] x, int64[k] shape) => (y) { y = Reshape(x, shape) }")
    assert [kiln.compile(model)(normal(6), [2, 3]).shape for _ in range(2)] == [(2, 3)] * 2


def test_sizes_that_decide_the_structure_compile_for_each():
    gather = parse("(float[a, b] x, int64[k, m] at) => (y) { y = GatherND(x, at) }")
    assert_agrees(gather, *({"x": normal(3, 4), "at": np.array(at)} for at in ([[1, 2], [0, -1]], [[1]])))
    longest = parse("(float[a, b] x) => (y) { s = Shape(x)  axis = ArgMax(s)  y = ReduceMax(x, axis) }")
    assert_agrees(longest, {"x": normal(2, 3)}, {"x": normal(3, 2)})


def test_an_artifact_refuses_a_computed_copy(tmp_path):
    build(LIKE).save(tmp_path / "model.kiln")
    with pytest.raises(kiln.InputError, match="'Reshape:r' computes a 0 or a -1"):
        kiln.load(tmp_path / "model.kiln")(normal(0, 3), normal(0, 0))
