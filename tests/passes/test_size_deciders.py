"""Layers that decide the size of an output stay in float, in every precision."""

import numpy as np
import pytest

import tensorkiln as kiln
from tests.frontends.onnx.test_quantized_files import launches, model_of
from tests.library.networks import random

WEIGHTS = {name: random(512, 512, seed=seed) / 16 for seed, name in enumerate(("first", "second", "other"))}

COUNT = """is_voiced = Greater(durations, zero)
           places = NonZero(is_voiced)"""
LOOP = """turns = Constant<value_int = 2>()
          durations = Loop<body = step (int64 i, bool go, float[N, 512] before) => (bool on, float[N, 512] after) {
              on = Identity(go)
              after = MatMul(before, second)
          }>(turns, , hidden)"""


def speaking(durations):
    return model_of(
        f"""net (float[N, 512] x) => (int64[2, L] places, float[N, 512] voice) <float zero = {{0}}> {{
            product = MatMul(x, first)
            hidden = Tanh(product)
            {durations}
            {COUNT}
            squashed = Sigmoid(hidden)
            voice = MatMul(squashed, other)
        }}""",
        **WEIGHTS,
    )


@pytest.mark.parametrize("durations", ["durations = MatMul(hidden, second)", LOOP], ids=["plain", "in a loop"])
@pytest.mark.parametrize("precision", ["fp16", "bf16", "int16", "int8"])
def test_the_size_is_that_of_fp32(precision, durations):
    model, x = speaking(durations), random(300, 512)
    exact, reduced = (kiln.compile(model, precision=each, cache=False).run({"x": x}) for each in (None, precision))
    np.testing.assert_array_equal(reduced["places"], exact["places"])

    first, *_, last = (step for step in launches(model, "avx512-bf16", precision) if "matmul" in step.kind)
    assert (first.kind, first.remarks) == ("matmul", ("in float, because the size of an output depends on it",))
    assert last.kind == ("matmul" if precision == "fp16" else f"{precision} matmul")
    assert not last.remarks
