import numpy as np
import pytest

import tensorkiln as kiln
from tests.frontends.onnx.control.scripts import agree, assert_same, optimized, outline, random
from tests.frontends.onnx.spelling import parse

SQUEEZE_IF_ONE = """
    last = Shape<start = -1>(x)  one = Constant<value_ints = [1]>()  is_one = Equal(last, one)
    s = If(is_one) <
        then_branch = t() => (a) { axis = Constant<value_ints = [-1]>()  a = Squeeze(x, axis) },
        else_branch = e() => (b) { b = Identity(x) }>
"""


def test_branches_are_fused_like_the_main_graph_and_a_test_of_an_input_costs_no_dispatch():
    model = parse(
        """g(float[N, 32] x, int64 mode) => (float[N, 48] y) {
            three = Constant<value_int = 3>()  c = Equal(mode, three)  v = Transpose(w)
            y = If(c) <
                then_branch = t() => (a) { p = MatMul(x, v)  q = Add(p, bias)  a = Relu(q) },
                else_branch = e() => (b) { p = MatMul(x, v)  q = Tanh(p)  b = Mul(q, p) }>
        }""",
        w=random(48, 32),
        bias=random(48),
    )
    agree(model, *({"x": random(rows, 32), "mode": mode} for rows in (0, 5) for mode in (3, 4, -(2**63))))
    assert outline(model) == [("if", ["matmul"], ["matmul"])]


@pytest.mark.on_opencl_too
def test_branches_may_differ_in_size_and_nest():
    model = parse("""g(float[N] x, float level) => (float[?] y, int64[1] n) {
        top = ReduceMax<keepdims = 0>(x)  c = Greater(top, level)
        z = If(c) <
            then_branch = t() => (a) { a = Concat<axis = 0>(x, x) },
            else_branch = e() => (b) {
                low = ReduceMin<keepdims = 0>(x)  minus = Neg(level)  d = Less(low, minus)
                b = If(d) <
                    then_branch = u() => (p) { keep = Greater(x, minus)  p = Compress(x, keep) },
                    else_branch = v() => (q) { q = Identity(x) }>
            }>
        y = Neg(z)  n = Shape(z)
    }""")
    x = np.array([-5, 1, 2], np.float32)
    agree(model, *({"x": x, "level": np.float32(level)} for level in (1, 3, 9)))


def test_a_known_condition_imports_only_its_branch():
    model = parse("""g(float[2, 3] x) => (float[2, 3] y) {
        rank = Size(x)  six = Constant<value_int = 6>()  c = Equal(rank, six)
        y = If(c) <then_branch = t() => (a) { a = Neg(x) }, else_branch = e() => (b) { b = MatMul(x, x) }>
    }""")
    assert outline(model) == ["elementwise"]
    assert_same(kiln.compile(model, cache=False)(random(2, 3)), -random(2, 3))


def test_a_condition_that_the_checks_decide_disappears():
    model = parse("""g(float[N, 2] x, float[M, 2] w) => (float[N, 4] y, float[?, 2] z) {
        y = Concat<axis = 1>(x, w)  n = Shape<end = 1>(x)  m = Shape<end = 1>(w)  c = Equal(n, m)
        z = If(c) <then_branch = t() => (a) { a = Neg(x) }, else_branch = e() => (b) { b = Concat<axis = 0>(x, w) }>
    }""")
    agree(model, {"x": random(3, 2), "w": random(3, 2, seed=1)})
    assert all(isinstance(step, str) for step in outline(model))


@pytest.mark.on_opencl_too
def test_a_branch_that_cannot_be_valid_fails_only_the_runs_that_take_it():
    model = parse("""g(float[2, 3] x, bool c) => (float[2, 3] y) {
        y = If(c) <then_branch = t() => (a) { [square] a = MatMul(x, x) }, else_branch = e() => (b) { b = Neg(x) }>
    }""")
    compiled = kiln.compile(model, cache=False)
    assert_same(compiled(random(2, 3), False), -random(2, 3))
    with pytest.raises(kiln.InputError, match=r"takes a branch that cannot run.*'square'"):
        compiled(random(2, 3), True)


def test_two_invalid_branches_make_an_invalid_model():
    model = parse("""g(float[2, 3] x, bool c) => (float[2, 3] y) {
        y = If(c) <then_branch = t() => (a) { a = MatMul(x, x) }, else_branch = e() => (b) { b = MatMul(x, x) }>
    }""")
    with pytest.raises(kiln.ModelError, match="MatMul"):
        kiln.compile(model, cache=False)


def test_unused_and_shared_results_leave_the_branches():
    model = parse("""g(float[N] x, float[N] w, bool c) => (float[N] y) {
        outer = Exp(w)
        used, unused, same = If(c) <
            then_branch = t() => (a, b, d) { a = Neg(x)  b = Sin(outer)  d = Identity(x) },
            else_branch = e() => (a, b, d) { a = Abs(x)  b = Cos(outer)  n = Neg(x)  d = Neg(n) }>
        y = Add(used, same)
    }""")
    agree(model, *({"x": random(5), "w": random(5), "c": c} for c in (True, False)))
    (node,) = (node for node in optimized(model).graph.nodes if node.operator.graphs)
    assert (len(node.inputs), len(node.outputs)) == (1, 1)


def test_a_shape_chosen_in_a_branch_stays_a_size():
    model = parse("""g(float[12] x, bool c) => (float[?, ?] y) {
        shape = If(c) <
            then_branch = t() => (a) { a = Constant<value_ints = [3, 4]>() },
            else_branch = e() => (b) { b = Constant<value_ints = [6, 2]>() }>
        r = Reshape(x, shape)  y = Transpose(r)
    }""")
    agree(model, *({"x": random(12), "c": c} for c in (True, False)))
    assert len(outline(model)) == 1


def test_sizes_read_in_one_branch_are_read_again_outside_it():
    model = parse("""g(float[N] x, int64[2] shape, bool c) => (float[?, ?] y, float[?, ?] z) {
        y = If(c) <
            then_branch = t() => (a) { a = Reshape(x, shape) },
            else_branch = e() => (b) { n = Neg(x)  b = Reshape(n, shape) }>
        z = Reshape(x, shape)
    }""")
    agree(model, *({"x": random(6), "shape": np.array([2, -1]), "c": c} for c in (True, False)))


def test_of_branches_that_differ_in_rank_the_one_that_the_rest_accepts_is_kept():
    model = parse(f"g(float[N, 4, T] x) => (float[] y) {{ {SQUEEZE_IF_ONE} y = Transpose<perm = [1, 0]>(s) }}")
    compiled = agree(model, {"x": random(2, 4, 1)})
    with pytest.raises(kiln.InputError, match=r"cannot run.*Transpose"):
        compiled(random(2, 4, 2))


def test_the_rest_may_accept_both_ranks():
    model = parse(f"g(float[N, 4, T] x) => (float[?, ?] y) {{ {SQUEEZE_IF_ONE} y = Flatten<axis = -1>(s) }}")
    agree(model, {"x": random(2, 4, 1)}, {"x": random(2, 4, 3)})


@pytest.mark.on_opencl_too
def test_an_output_of_two_ranks_is_compiled_for_each():
    compiled = kiln.compile(parse(f"g(float[N, T] x) => (float[] s) {{ {SQUEEZE_IF_ONE} }}"), cache=False)
    assert [compiled(random(2, size)).shape for size in (3, 1, 4)] == [(2, 3), (2,), (2, 4)]


def test_a_declared_rank_is_kept_and_the_other_says_what_to_do():
    model = parse(f"g(float[N, T] x) => (float[N, T] s) {{ {SQUEEZE_IF_ONE} }}")
    with pytest.raises(kiln.InputError, match="shapes="):
        agree(model, {"x": random(2, 3)})(random(2, 1))
    assert kiln.compile(model, shapes={"x": (2, 1)}, cache=False)(random(2, 1)).shape == (2,)


def test_branches_nest_as_deeply_as_the_limit_allows():
    body = "y0 = Neg(x)"
    for depth in range(1, 21):
        body = f"""k{depth} = Constant<value_float = {depth}.0>()  c{depth} = Less(level, k{depth})
            y{depth} = If(c{depth}) <
                then_branch = t() => (y{depth - 1}) {{ {body} }},
                else_branch = e() => (b) {{ b = Mul(x, k{depth}) }}>"""
    model = parse(f"g(float[2] x, float level) => (float[2] y20) {{ {body} }}")
    agree(model, *({"x": random(2), "level": np.float32(level)} for level in (0, 7.5, 30)))


def test_ranks_that_follow_from_a_flag_are_compiled_for_each_value():
    model = parse("""g(float[2, 3] x, bool c) => (float[] y) {
        y = If(c) <then_branch = t() => (a) { a = ReduceSum<keepdims = 0>(x) }, else_branch = e() => (b) { b = Neg(x) }>
    }""")
    compiled = kiln.compile(model, cache=False)
    assert [compiled(random(2, 3), c).shape for c in (True, False)] == [(), (2, 3)]
