"""Whatever lies between two quantised layers, the scales come through it right, in our engine and in ONNX Runtime."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.frontends.onnx.spelling import parse
from tests.quantization.float_models import assert_close, fates, named, quantize, samples, weights

pytestmark = pytest.mark.usefixtures("cache_folder")

CHANNELS = 32

#: From `{a}`, and `{b}` from anywhere earlier, to `{y}`. Each keeps the shape, and `{k}` is a factor far from 1.
STEPS = {
    "scale": "{y} = Mul({a}, {k})",
    "scale first": "{y} = Mul({k}, {a})",
    "divide": "{y} = Div({a}, {k})",
    "scale channels": "{y} = Mul({a}, by_channel)",
    "subtract from": "{y} = Sub(by_channel, {a})",
    "gate": "{y}s = Sigmoid({b}) {y} = Mul({a}, {y}s)",
    "relu": "{y} = Relu({a})",
    "transpose": "{y} = Transpose<perm = [0, 1, 3, 2]>({a})",
    "concat": "{y}m = Mul({b}, {k}) {y}p = Conv({y}m, w) {y}c = Concat<axis = 1>({a}, {y}p) {y} = Conv({y}c, halving)",
    "max pool": "{y} = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>({a})",
    "average pool": "{y} = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>({a})",
    "skip": "{y}p = Conv({a}, w) {y} = Add({y}p, {b})",
    "product": "{y}t = Transpose<perm = [0, 2, 3, 1]>({a}) {y}p = MatMul({y}t, matrix) {y}m = Mul({y}p, {k})"
    " {y} = Transpose<perm = [0, 3, 1, 2]>({y}m)",
    "branch": "{y} = If(flag) <then_branch = t () => ({y}t) {{ {y}t = Mul({a}, {k}) }},"
    " else_branch = e () => ({y}e) {{ {y}e = Neg({a}) }}>",
}

steps = st.tuples(st.sampled_from(list(STEPS)), st.sampled_from([0.3, 3.0, -2.0]), st.integers(0, 4))


def model_of(chosen):
    lines, factors = ["t0 = Conv(x, w)"], {}
    for number, (kind, factor, back) in enumerate(chosen):
        factors[f"k{number}"] = np.float32(factor)
        names = {"a": f"t{number}", "b": f"t{max(number - back, 0)}", "y": f"t{number + 1}", "k": f"k{number}"}
        lines.append(STEPS[kind].format(**names))
    shape = f"float[N, {CHANNELS}, 6, 6]"
    graph = f"({shape} x, bool flag) => ({shape} y) {{ {' '.join(lines)} y = Conv(t{len(chosen)}, w) }}"
    layers = {"w": weights(CHANNELS, CHANNELS, 1, 1), "halving": weights(CHANNELS, 2 * CHANNELS, 1, 1)}
    by_channel = np.linspace(-2, 2, CHANNELS, dtype=np.float32).reshape(-1, 1, 1)
    return named(parse(graph, matrix=weights(CHANNELS, CHANNELS), by_channel=by_channel, **layers, **factors))


def check(chosen):
    model = model_of(chosen)
    calibration = [feeds | {"flag": np.array(n < 4)} for n, feeds in enumerate(samples(4, CHANNELS, 6, 6))]
    result = quantize(model, calibration, max_error=np.inf)
    assert set(fates(result).values()) == {"int8"}
    # A factor that was lost, or applied twice, would give an error of 0.6 or more.
    assert_close(model, result, samples(2, CHANNELS, 6, 6, seed=1)[0] | {"flag": np.array(len(chosen) % 2 == 1)}, 0.1)


@pytest.mark.parametrize("first", range(0, len(STEPS), 3))
def test_every_step(first):
    check([(kind, -2.0, 1) for kind in list(STEPS)[first : first + 3]])


@pytest.mark.large
@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.lists(steps, min_size=1, max_size=5))
def test_steps_in_any_order(chosen):
    check(chosen)
