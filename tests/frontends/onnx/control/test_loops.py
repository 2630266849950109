import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from tests.frontends.onnx.control.scripts import agree, assert_same, optimized, outline, random
from tests.frontends.onnx.spelling import parse

ENDLESS = """g(float[2] x, bool c) => (float[2] y) {
    y = Loop("", c, x) <body = b(int64 i, bool on, float[2] s) => (bool more, float[2] t) {
        more = Identity(on)  t = Sin(s)
    }>
}"""


@pytest.mark.parametrize("count", [-1, 0, 1, 7])
@pytest.mark.parametrize("starts", [True, False])
@pytest.mark.on_opencl_too
def test_a_counted_loop_carries_and_stacks(count, starts):
    model = parse("""g(float[3] x, int64 n, bool c) => (float[3] y, float[?, 3] all) {
        y, all = Loop(n, c, x) <body = b(int64 i, bool on, float[3] s) => (bool more, float[3] t, float[3] e) {
            more = Identity(on)  f = Cast<to = 1>(i)  t = Add(s, f)  e = Neg(s)
        }>
    }""")
    agree(model, {"x": random(3), "n": count, "c": starts})


def test_a_body_is_fused_and_its_invariant_work_is_lifted():
    model = parse(
        """g(float[3, 16] x, float[3, 16] u, int64 n) => (float[3, 16] y) {
            y = Loop(n, "", x) <body = b(int64 i, bool on, float[3, 16] s) => (bool more, float[3, 16] t) {
                more = Identity(on)  fixed = MatMul(u, v)  p = MatMul(s, w)  q = Add(p, fixed)  t = Tanh(q)
            }>
        }""",
        w=random(16, 16) / 4,
        v=random(16, 16, seed=1),
    )
    agree(model, *({"x": random(3, 16), "u": random(3, 16, seed=1), "n": n} for n in (0, 4)))
    assert outline(model)[0] == "matmul"
    assert outline(model)[-1] == ("loop", ["matmul"])


@pytest.mark.on_opencl_too
def test_work_that_can_fail_stays_in_a_loop_that_may_not_run():
    model = parse("""g(float[N] x, int64 k, int64 n, float start) => (float y) {
        y = Loop(n, "", start) <body = b(int64 i, bool on, float s) => (bool more, float t) {
            more = Identity(on)  picked = Gather(x, k)  t = Add(s, picked)
        }>
    }""")
    compiled = agree(model, *({"x": random(3), "k": k, "n": n, "start": np.float32(1)} for k, n in [(9, 0), (1, 3)]))
    with pytest.raises(kiln.InputError, match="9"):
        compiled(random(3), 9, 1, 0.0)


@pytest.mark.on_opencl_too
def test_a_while_loop_tests_data_and_stacks_an_unknown_count():
    model = parse("""g(float x, float bound) => (float y, float[?] all) {
        c = Less(x, bound)
        y, all = Loop("", c, x) <body = b(int64 i, bool on, float s) => (bool more, float t, float e) {
            t = Add(s, s)  more = Less(t, bound)  e = Identity(s)
        }>
    }""")
    agree(model, *({"x": np.float32(1), "bound": np.float32(bound)} for bound in (0, 2, 1e30)))


def test_a_counter_costs_no_dispatch():
    model = parse("""g(float[T, 4] x, float[4] start) => (float[4] y, int64 count) {
        n = Shape<end = 1>(x)  steps = Squeeze(n)  zero = Constant<value_int = 0>()  c = Less(zero, steps)
        count, y = Loop("", c, zero, start) <
            body = b(int64 i, bool on, int64 k, float[4] s) => (bool more, int64 next, float[4] t) {
                two = Constant<value_int = 2>()  next = Add(k, two)  more = Less(next, steps)
                r = Gather(x, k)  t = Add(s, r)
            }>
    }""")
    agree(model, *({"x": random(steps, 4), "start": random(4)} for steps in (0, 1, 7)))
    assert ("loop", ["elementwise"]) in outline(model)


def test_integers_that_do_more_than_count_wrap_as_their_type_does():
    model = parse("""g(int64 n) => (int32 y) {
        one = Constant<value = int32 {1}>()
        y = Loop(n, "", one) <body = b(int64 i, bool on, int32 s) => (bool more, int32 t) {
            more = Identity(on)  k = Constant<value = int32 {48271}>()  t = Mul(s, k)
        }>
    }""")
    agree(model, {"n": 9})


@pytest.mark.on_opencl_too
def test_carried_tensors_may_swap_and_stay():
    model = parse("""g(float[2] x, float[3] w, float[1] k, int64 n) => (float[?] p, float[?] q, float[1] r) {
        p, q, r = Loop(n, "", x, w, k) <
            body = b(int64 i, bool on, float[?] a, float[?] c, float[1] d)
                => (bool more, float[?] e, float[?] f, float[1] h) {
                more = Identity(on)  e = Identity(c)  f = Add(a, d)  h = Identity(d)
            }>
    }""")
    agree(model, *({"x": random(2), "w": random(3), "k": random(1), "n": n} for n in range(4)))


@pytest.mark.on_opencl_too
def test_a_carried_tensor_grows_from_nothing():
    model = parse("""g(float[2, N] x, int64 n) => (float[2, ?] y) {
        y = Loop(n, "", x) <body = b(int64 i, bool on, float[2, ?] s) => (bool more, float[2, ?] t) {
            more = Identity(on)  axis = Constant<value_ints = [1]>()  sum = ReduceSum(s, axis)  new = Cos(sum)
            t = Concat<axis = 1>(s, new)
        }>
    }""")
    agree(model, *({"x": random(2, length), "n": n} for length in (0, 3) for n in (0, 1, 40)))


def test_a_tensor_that_is_only_appended_to_is_stacked_and_not_copied_in_each_turn():
    model = parse("""g(float[2, N] x, float[2, 3] w, int64 n) => (float[2, ?] y) {
        y = Loop(n, "", x) <body = b(int64 i, bool on, float[2, ?] s) => (bool more, float[2, ?] t) {
            more = Identity(on)  f = Cast<to = 1>(i)  new = Mul(w, f)  t = Concat<axis = 1>(s, new)
        }>
    }""")
    agree(model, *({"x": random(2, length), "w": random(2, 3), "n": n} for length in (0, 2) for n in (0, 5)))
    (loop,) = (node.operator for node in optimized(model).graph.nodes if node.operator.graphs)
    assert loop.carried == 0


@pytest.mark.on_opencl_too
def test_loops_and_branches_nest():
    model = parse("""g(float[N] x, int64 n) => (float[N] y, float[?, N] all) {
        y, all = Loop(n, "", x) <body = b(int64 i, bool on, float[N] s) => (bool more, float[N] t, float[N] e) {
            more = Identity(on)
            t = Loop(i, "", s) <body = c(int64 j, bool still, float[N] u) => (bool again, float[N] v) {
                again = Identity(still)  two = Constant<value_int = 2>()  rest = Mod(j, two)  odd = Cast<to = 9>(rest)
                v = If(odd) <then_branch = p() => (a) { a = Add(u, x) }, else_branch = q() => (d) { d = Sin(u) }>
            }>
            e = Mul(t, s)
        }>
    }""")
    agree(model, {"x": random(5), "n": 1}, {"x": random(17), "n": 6})


def test_deeply_nested_loops_with_counters_and_growth_compile():
    body = "t0 = Concat<axis = 0>(s0, x)  j0 = Mul(k0, k0)"
    for depth in range(10):
        body = f"""t{depth + 1}, j{depth + 1} = Loop(n, "", s{depth + 1}, one) <
            body = b(int64 i, bool on{depth}, float[?] s{depth}, int64 k{depth})
                => (bool more, float[?] t{depth}, int64 j{depth}) {{ {body}  more = Identity(on{depth}) }}>"""
    model = parse(
        f"g(float[1] x, float[N] s10, int64 n) => (float[?] t10) {{ one = Constant<value_int = 1>() {body} }}"
    )
    y = kiln.compile(model, cache=False)([3], [1, 2], 2)
    assert y.tolist() == [1, 2, *[3] * 2**10]


@pytest.mark.parametrize("seed", ["", ", seed = 1.0"])
@pytest.mark.on_opencl_too
def test_each_turn_draws_other_random_numbers(seed):
    model = parse(f"""g(int64 n) => (float[?, 4] y) {{
        y = Loop(n, "") <body = b(int64 i, bool on) => (bool more, float[4] e) {{
            more = Identity(on)  e = RandomUniform<shape = [4]{seed}>()
        }}>
    }}""")
    compiled = kiln.compile(model, cache=False)
    assert len(np.unique(compiled(5))) == 20
    assert len(np.unique([compiled(5), compiled(5)])) == 40
    first_calls = [kiln.compile(model, cache=False)(5) for _ in range(2)]
    assert np.array_equal(*first_calls) == bool(seed)


def test_stacked_tensors_may_have_a_size_from_data_that_must_not_change():
    model = parse("""g(float[T, 3] x) => (int64[?, 1, ?] y) {
        n = Shape<end = 1>(x)
        y = Loop(n, "") <body = b(int64 i, bool on) => (bool more, int64[1, ?] e) {
            more = Identity(on)  r = Gather(x, i)  e = NonZero(r)
        }>
    }""")
    compiled = agree(model, {"x": np.array([[1, 0, 1], [0, 1, 1]], np.float32)})
    assert compiled(np.zeros((0, 3), np.float32)).shape == (0, 1, 0)
    with pytest.raises(kiln.InputError, match="from 2 to 1"):
        compiled(np.array([[1, 0, 1], [0, 1, 0]], np.float32))


def test_a_rank_may_change_if_the_count_can_be_known():
    text = """g(float[2] x, {}) => (float[] y) {{ {}
        y = Loop(n, "", x) <body = b(int64 i, bool on, float[] s) => (bool more, float[] t) {{
            more = Identity(on)  axis = Constant<value_ints = [0]>()  t = Unsqueeze(s, axis)
        }}>
    }}"""
    assert kiln.compile(parse(text.format("int64 n", "")), cache=False)(random(2), 3).shape == (1, 1, 1, 2)
    with pytest.raises(kiln.UnsupportedError, match="rank changes"):
        kiln.compile(parse(text.format("float f", "n = Cast<to = 7>(f)")), cache=False)


def test_scan_takes_any_axes_and_directions():
    model = parse("""g(float[2] start, float[2, T] x, float[T, 2] w) => (float[2] y, float[2, T] p, float[T, 2] q) {
        y, p, q = Scan(start, x, w) <
            num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [0, 1],
            scan_output_axes = [1, 0], scan_output_directions = [1, 0],
            body = b(float[2] s, float[2] a, float[2] c) => (float[2] t, float[2] e, float[2] f) {
                m = Mul(a, c)  t = Add(s, m)  e = Neg(t)  f = Identity(c)
            }>
    }""")
    agree(model, *({"start": random(2), "x": random(2, steps), "w": random(steps, 2)} for steps in (1, 5)))


def test_the_first_scan_has_batches_and_lengths():
    model = parse(
        """g(int64[B] lengths, float[B, 2] start, float[B, T, 2] x) => (float[B, 2] y, float[B, T, 2] z) {
            y, z = Scan(lengths, start, x) <
                num_scan_inputs = 1, directions = [1],
                body = b(float[2] s, float[2] a) => (float[2] t, float[2] e) { t = Add(s, a)  e = Neg(t) }>
        }""",
        opset=8,
    )
    compiled = agree(model, {"lengths": np.array([4, 2, 1]), "start": random(3, 2), "x": random(3, 4, 2)})
    with pytest.raises(kiln.InputError, match="length 5 for a sequence of 4"):
        compiled([5], random(1, 2), random(1, 4, 2))


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_stops_an_endless_loop(tmp_path):
    onnx.save(parse(ENDLESS), tmp_path / "endless.onnx")
    program = """
import signal, sys, tensorkiln as kiln
signal.signal(signal.SIGINT, signal.default_int_handler)
model = kiln.compile(sys.argv[1], cache=False)
model([1, 2], False)
try:
    print("running", flush=True)
    model([1, 2], True)
except KeyboardInterrupt:
    print(model([1, 2], False))
"""
    command = [sys.executable, "-c", program, tmp_path / "endless.onnx"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "running\n"
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.3)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60)[0] == "[1. 2.]\n"
        finally:
            process.kill()


@pytest.mark.on_opencl_too
def test_a_loop_that_never_runs_gives_its_input_in_new_memory():
    x = random(2)
    y = kiln.compile(parse(ENDLESS), cache=False)(x, False)
    assert_same(y, x)
    assert not np.shares_memory(x, y)
