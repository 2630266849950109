import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from tests.frontends.onnx.control.scripts import agree, as_arrays, assert_same, outline, random
from tests.frontends.onnx.spelling import parse, session_for

COLLECT = """
    empty = SequenceEmpty()  n = Shape<end = 1>(x)
    all = Loop(n, "", empty) <body = b(int64 i, bool on, seq(float[]) s) => (bool more, seq(float[]) t) {{
        more = Identity(on)  {}  t = SequenceInsert(s, item)
    }}>
"""
ROWS = COLLECT.format("r = Gather(x, i)  item = Exp(r)")
PREFIXES = COLLECT.format(
    "zero = Constant<value_ints = [0]>()  end = Unsqueeze(i, zero)  item = Slice(x, zero, end, zero)"
)


def agree_at_the_boundary(model, *calls):
    session, compiled = session_for(model), kiln.compile(model, cache=False)
    for feeds in map(as_arrays, calls):
        assert_same(list(compiled.run(feeds).values()), session.run(None, feeds))
    return compiled


def test_a_sequence_of_known_length_costs_nothing():
    model = parse("""g(float[N, 6] x, float[N, 1] w) => (float[N, 5] y) {
        two = Constant<value_int = 2>()  one = Constant<value_int = 1>()  back = Constant<value_int = -1>()
        s = SplitToSequence<axis = 1>(x, two)  t = SequenceErase(s, one)  u = SequenceInsert(t, w, back)
        y = ConcatFromSequence<axis = -1>(u)
    }""")
    agree(model, {"x": random(3, 6), "w": random(3, 1)})
    assert outline(model) == ["copy"]


@pytest.mark.parametrize("joining", ["axis = 0", "axis = 1", "axis = 1, new_axis = 1"])
def test_a_sequence_grows_in_a_loop(joining):
    model = parse(f"g(float[T, 2, N] x) => (float[] y) {{ {ROWS} y = ConcatFromSequence<{joining}>(all) }}")
    compiled = agree(model, {"x": random(1, 2, 3)}, {"x": random(300, 2, 5)})
    with pytest.raises(kiln.InputError, match="empty sequence"):
        compiled(random(0, 2, 3))


def test_tensors_of_a_growing_sequence_may_differ_along_one_axis():
    model = parse(f"""g(float[T, 2] x, int64 k) => (float[?, 2] y, float[?, 2] z, int64 length) {{ {PREFIXES}
        y = ConcatFromSequence<axis = 0>(all)  z = SequenceAt(all, k)  length = SequenceLength(all)
    }}""")
    compiled = agree(model, *({"x": random(5, 2), "k": k} for k in (0, 3, -1)))
    with pytest.raises(kiln.InputError, match="position 5 in a sequence of 5"):
        compiled(random(5, 2), 5)


def test_positions_may_come_from_data():
    model = parse("""g(float[N] x, float[M] w, int64 i, int64 j) => (float[?] y) {
        n = Neg(x)  s = SequenceConstruct(x, w, n)  e = Exp(w)  t = SequenceInsert(s, e, i)  u = SequenceErase(t, j)
        y = ConcatFromSequence<axis = 0>(u)
    }""")
    agree(model, *({"x": random(2), "w": random(3), "i": i, "j": j} for i, j in [(0, 3), (3, 0), (-1, -3), (1, 1)]))


@pytest.mark.parametrize("making", [ROWS, PREFIXES], ids=["even", "uneven"])
def test_a_sequence_of_varying_length_comes_out_as_a_list(making):
    model = parse(f"g(float[T, 3] x) => (seq(float[]) all) {{ {making} }}")
    agree_at_the_boundary(model, *({"x": random(rows, 3)} for rows in (0, 1, 4)))


@pytest.mark.parametrize(
    "split", ["<axis = 1, keepdims = 0>(x)", "<axis = 1>(x)", "<axis = 1>(x, k)", "<axis = 1>(x, v)"]
)
def test_an_axis_of_varying_size_is_split_and_mapped(split):
    model = parse(f"""g(float[2, T] x, int64 k, int64[V] v) => (seq(float[]) t) {{
        s = SplitToSequence{split}
        t = SequenceMap(s, k) <body = b(float[] a, int64 c) => (float[] e) {{ f = Cast<to = 1>(c)  e = Mul(a, f) }}>
    }}""")
    agree_at_the_boundary(model, {"x": random(2, 7), "k": 3, "v": np.array([2, 0, 5])})


@pytest.mark.on_opencl_too
def test_branches_may_give_sequences_of_different_lengths():
    model = parse("""g(float[N] x) => (seq(float[]) s) {
        sum = ReduceSum<keepdims = 0>(x)  zero = Constant<value_float = 0.0>()  c = Greater(sum, zero)
        s = If(c) <
            then_branch = t() => (seq(float[]) a) { n = Neg(x)  a = SequenceConstruct(x, n) },
            else_branch = e() => (seq(float[]) b) { b = SequenceEmpty() }>
    }""")
    agree_at_the_boundary(model, {"x": np.ones(3, np.float32)}, {"x": -np.ones(3, np.float32)})


def test_an_optional_may_be_filled_at_run_time():
    model = parse("""g(float[N] x, bool c) => (optional(float[N]) o, float[N] y) {
        o = If(c) <
            then_branch = t() => (optional(float[N]) a) { n = Neg(x)  a = Optional(n) },
            else_branch = e() => (optional(float[N]) b) { b = Optional<type: type_proto = float[N]>() }>
        has = OptionalHasElement(o)
        y = If(has) <
            then_branch = u() => (float[N] p) { v = OptionalGetElement(o)  p = Exp(v) },
            else_branch = v() => (float[N] q) { q = Abs(x) }>
    }""")
    agree_at_the_boundary(model, *({"x": random(3), "c": c} for c in (True, False)))


@pytest.fixture(scope="module")
def with_containers():
    return parse("""g(seq(float[]) s, optional(float[2]) o) => (seq(float[]) t, int64 n) {
        n = SequenceLength(s)  has = OptionalHasElement(o)
        t = If(has) <
            then_branch = a() => (seq(float[]) p) { v = OptionalGetElement(o)  p = SequenceInsert(s, v) },
            else_branch = b() => (seq(float[]) q) { q = Identity(s) }>
    }""")


@pytest.mark.on_opencl_too
def test_lists_and_none_go_in(with_containers):
    lists = [[], [random(3)], [random(5)], [random(2, 2), random(1)]]
    compiled = agree_at_the_boundary(with_containers, *({"s": s, "o": o} for s in lists for o in (None, random(2))))
    assert [(port.is_sequence, port.is_optional) for port in compiled.inputs] == [(True, False), (False, True)]
    assert_same(compiled([[1, 2]])[0], [np.array([1, 2], np.float32)])


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, "'s' is a sequence.*missing"),
        ({"s": random(2)}, "'s' is a sequence.*ndarray"),
        ({"s": [np.zeros(2)]}, r"'s\[0\]' has type float64"),
        ({"s": [], "o": random(3)}, r"'o\[0\]'"),
        ({"s": [], "p": None}, "no input 'p'"),
    ],
)
def test_a_wrong_container_is_named(with_containers, feeds, message):
    with pytest.raises(kiln.InputError, match=message):
        kiln.compile(with_containers, cache=False).run(feeds)


def test_a_model_with_containers_says_why_it_cannot_be_saved(with_containers, tmp_path):
    with pytest.raises(kiln.ArtifactError, match="only tensors, which 's', 'o', 't'"):
        kiln.compile(with_containers, cache=False).save(tmp_path / "model.kiln")


def test_the_command_line_lists_the_tensors_of_a_sequence(tmp_path):
    onnx.save(parse("g(float[2, 4] x) => (seq(float[]) s) { s = SplitToSequence(x) }"), tmp_path / "split.onnx")
    command = [sys.executable, "-m", "tensorkiln", "run", tmp_path / "split.onnx", "--input", "x=2x4", "--json"]
    report = json.loads(subprocess.run([*command, "--no-cache"], capture_output=True, check=True).stdout)
    assert [output["name"] for output in report["outputs"]] == ["s[0]", "s[1]"]


def test_tensors_that_differ_along_two_axes_are_refused():
    growing = COLLECT.format("a = Constant<value_ints = [2]>()  d = Expand(i, a)  item = ConstantOfShape(d)")
    with pytest.raises(kiln.UnsupportedError, match="several axes"):
        kiln.compile(parse(f"g(float[T] x) => (int64 y) {{ {growing} y = SequenceLength(all) }}"), cache=False)
