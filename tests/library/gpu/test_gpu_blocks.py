"""Products by weights in block formats on GPUs."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT16, FLOAT32, INT64
from tensorkiln.library.gpu.blocks.layout import Layout
from tensorkiln.ops.nn.kv_cache import cached_attention
from tensorkiln.ops.quantized.blocks import block_matmul, block_rows
from tensorkiln.ops.quantized.formats import FORMATS, integer_format
from tests.library.cpu.test_blocks import CASES, exact_rows, weight
from tests.library.gpu.block_checks import (
    check_cache,
    check_exact,
    check_format,
    check_gate,
    check_layer,
    check_rows,
    launched,
)
from tests.library.gpu.direct import Scheduled
from tests.library.gpu.kernel_cases import FAST_TF32, MANY_CORES, ONE_CORE, SMALL, UNITS
from tests.library.kv_cache_cases import Layer
from tests.library.networks import random

#: Between them, these have every kind of plane and of factor.
QUICK = ("q4_0", "q5_k", "q6_k", "iq4_xs", "int2 by 16", "int8 by 32 with zeros")


@pytest.mark.parametrize("name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.extended) for x in CASES])
def test_every_format(name):
    check_format(name, ONE_CORE)


@pytest.mark.parametrize("name", CASES)
def test_weights_stay_at_about_their_size(name):
    assert Layout(CASES[name], 4096, 4096).nbytes <= 1.04 * 4096 * CASES[name].row_bytes(4096)


def test_for_one_row_a_product_is_one_dispatch_with_its_norm_and_its_glu():
    scheduled = check_layer(MANY_CORES, (1, 1), (2, 9), (0, 4))
    products = [f"int8 matmul by {name} weights" for name in ("q4_0", "q8_0", "q4_k and q6_k")]
    assert [kind for kind in launched(scheduled, batch=1, length=1) if kind != "copy"] == products
    assert launched(scheduled, batch=2, length=9).count("quantize blocks") == 3
    x, residual = random(11, 1, 256), random(20)
    np.testing.assert_equal(scheduled.run([x[9:10], residual]), [y[9:10] for y in scheduled.run([x, residual])])


def test_the_version_follows_the_rows():
    scheduled = Scheduled(lambda x: block_matmul(x, weight(FORMATS["q4_0"], 64, 64)), ("n", 64), gpu=UNITS["mma"])
    gemv, gemm = "int8 matmul by q4_0 weights", ["scale rows", "matmul by q4_0 weights"]
    chosen = [launched(scheduled, n=rows) for rows in (0, 1, 2, 16, 17, 1000)]
    assert chosen == [[], [gemv], ["quantize blocks", gemv], ["quantize blocks", gemv], gemm, gemm]
    assert len(scheduled.program.weights) == 1


def test_a_row_too_long_for_local_memory_is_quantized_apart():
    small = replace(SMALL, local_bytes=4 << 10, max_items=16)
    scheduled = Scheduled(lambda x: block_matmul(x, weight(FORMATS["q4_1"], 9, 2336)), (1, 2336), gpu=small)
    assert scheduled.kinds[0] == "quantize blocks"
    check_rows(scheduled, exact_rows(1, 2336), tolerance=3e-5)


@np.errstate(invalid="ignore")
def test_a_nan_or_an_infinity_shows_in_its_own_row():
    scheduled = Scheduled(lambda x: block_matmul(x, weight(FORMATS["q4_0"], 9, 64)), (5, 64), gpu=ONE_CORE)
    x = exact_rows(5, 64)
    x[0, 40], x[1, 3], x[2], x[3] = np.nan, -np.inf, 0, x[3] * 1e30
    (got,), (wanted,) = scheduled.run([x]), scheduled.expected([x])
    assert not np.isfinite(got[:2]).any()
    np.testing.assert_allclose(got[2:], wanted[2:], rtol=1e-3)


def test_attention_on_a_cache_computes_its_queries_as_it_decodes():
    layer = Layer(4, 1, 16)
    types = [(x.type.dtype, x.labels) for x in layer.network().inputs]

    def attend(queries, *others):
        return cached_attention(ops.exp(queries), *others, scale=0.5)[0]

    scheduled = Scheduled(attend, *types, gpu=UNITS["mma"])
    for length, kinds in ((1, ["attention"]), (2, ["copy", "attention"])):
        chosen = launched(scheduled, batch=1, length=length, slots=1, capacity=9)
        assert chosen[-len(kinds) - 2 :] == ["scatter", *kinds, "split-K combine"]
        assert "elementwise" not in chosen
    assert scheduled.sources[-2].matrix_unit


def test_float_activations():
    check_exact(ONE_CORE, 1, 3, 20)


@pytest.mark.parametrize(("name", "rows"), [("f16", 1), ("bf16", 5), ("f32", 9)])
def test_plain_floats_serve_a_product_and_its_embedding(name, rows):
    def model(ids):
        matrix = weight(FORMATS[name], 21, 70)
        return block_matmul(block_rows(matrix, ids), matrix)

    scheduled = Scheduled(model, (INT64, (rows,)), gpu=ONE_CORE)
    assert len({make().tobytes() for make in scheduled.program.weights.values()}) == 1
    check_rows(scheduled, np.arange(rows) * 2 - 1, tolerance=1e-5)


@pytest.mark.parametrize(("precision", "is_on_unit"), [(None, False), ("fp16", True)])
def test_plain_floats_reach_the_matrix_unit_only_by_precision(precision, is_on_unit):
    matrix = partial(weight, FORMATS["bf16"], 64, 64)
    scheduled = Scheduled(lambda x: block_matmul(x, matrix()), ("n", 64), gpu=UNITS["mma"], precision=precision)
    assert any(source.matrix_unit for source in scheduled.sources) == is_on_unit
    assert launched(scheduled, n=1)[-1] == "matmul by bf16 weights"


def test_one_scale_for_a_row_of_any_length():
    check_exact(SMALL, 1, 9, format=integer_format(8, 37, FLOAT32, 128), depth=37)


def test_on_real_tensor_cores(tensor_cores):
    check_layer(tensor_cores, (1, 1), (5, 1), (1, 17), (2, 150))
    check_gate(tensor_cores, 200)
    check_cache(tensor_cores, Layer(6, 2, 64), ([160, 2], 1), ([40, 0], 130))
    check_exact(FAST_TF32, 70)
    check_exact(tensor_cores, 70, dtype=FLOAT16)


@pytest.mark.parametrize("name", CASES)
def test_a_format_on_real_tensor_cores(name, tensor_cores):
    check_format(name, tensor_cores, rows=1)
    check_format(name, tensor_cores, rows=33)


@pytest.mark.extended
def test_the_kernels_are_clean(oclgrind):
    statements = """
from tests.library.gpu.block_checks import *
from tests.library.kv_cache_cases import Layer
check_layer(UNITS["mma"], (1, 1), (3, 1))
check_exact(FAST_TF32, 9, depth=32)
check_cache(UNITS["mma"], Layer(3, 1, 16), ([160, 2], 1), ([40], 3))
for name, unit in (("iq4_nl", "mma"), ("q5_1", "dpas8"), ("q8_0", "wmma11")):
    check_format(name, UNITS[unit], rows=17)
check_gate(UNITS["mma"], 17)
"""
    assert oclgrind(statements) is None


@pytest.mark.parametrize("quantizes", [True, False])
def test_the_biases_of_siblings_are_their_merged_products_epilogue(quantizes):
    def projections(x):
        products = (block_matmul(x, weight(FORMATS["q8_0"], 16, 32, seed), quantizes=quantizes) for seed in range(3))
        return [
            ops.softmax(ops.add(y, ops.constant(random(16, seed=n))) if n else y, 1) for n, y in enumerate(products)
        ]

    scheduled = Scheduled(projections, (1, 32), gpu=ONE_CORE)
    assert scheduled.kinds[1:] == ["softmax"] * 3
    check_rows(scheduled, exact_rows(1, 32) / 200, tolerance=1e-4)
