"""The integer products are exact on every target, and the row kernels agree with their references."""

import ml_dtypes
import numpy as np
import pytest

from tensorkiln import ops, targets
from tensorkiln.dtypes import FLOAT32, INT8, INT32, INT64, UINT8
from tensorkiln.graph import Graph, Interpreter, building
from tensorkiln.library.cpu.gemm.microkernels import choose_tile, microkernel, selection
from tensorkiln.library.cpu.gemm.operands import left_operand
from tensorkiln.library.cpu.gemm.packing import pack_panels
from tensorkiln.ops import Window
from tensorkiln.ops.quantized.matmul import IntegerConv, IntegerMatMul
from tensorkiln.ops.quantized.qdq import QuantizeRows, RowRanges, dequantize, quantize_rows, row_ranges
from tests.kernel import harness
from tests.library.networks import Compiled, network_of, random
from tests.native_targets import is_plain, native

NATIVE = [
    target for target in map(targets.named, targets.names()) if targets.can_run(target) and not target.has("amx-tile")
]
EMULATED = [
    targets.named(name) for name in ("aarch64", "aarch64-dotprod") if targets.named("aarch64") in harness.TARGETS
]


def on(choices):
    return pytest.mark.parametrize("target", choices, ids=lambda target: target.name)


def levels(*shape, dtype=np.uint8):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


def computed(function, *arrays):
    network = network_of(lambda: function(*map(ops.constant, arrays)))
    return list(Interpreter().run_network(network, {}).values())


@on(dict.fromkeys(NATIVE + EMULATED))
@pytest.mark.parametrize("extremes", [(-128, 127), (-64, 64), (-65, 64), (-64, 65)])
def test_each_step_is_exact_at_the_extremes(target, extremes):
    with building(Graph()):
        dot = selection.int8_microkernel(target, ops.constant(np.repeat(extremes, 2), INT8), 0)
    tile = choose_tile(target, INT32, 1024, dot)
    a, b = levels(tile.rows, 40), levels(40, tile.columns, dtype=np.int8).clip(*extremes)
    a[0], b[:, 0], b[:, 1] = 255, *extremes
    rows, panel, *compensation = computed(
        lambda x, y: [left_operand(x, dot), pack_panels(y, tile), *filter(None, [dot.compensation(y)])], a, b
    )
    sums = harness.poisoned((tile.rows, tile.columns), np.int32)

    def multiply(k, rows, panel, sums):
        table, words = k.scratch(INT64, tile.rows), tile.words(panel)
        for row in range(tile.rows):
            table[row] = (rows + row * a.shape[1]).integer
        routine = microkernel(target, tile, words.dtype)
        k.call(routine, tile.rows, 1, 0, a.shape[1] // dot.word, 0, 0, table, words, sums, words)

    harness.run(target, multiply, np.array(rows), np.array(panel), sums)
    np.testing.assert_array_equal(sum(compensation, sums), a.astype(int) @ b.astype(int))


@on(NATIVE)
def test_matmul_with_a_ragged_depth_and_several_stretches(target):
    weights = levels(2051, 67, dtype=np.int8)
    product = Compiled(
        lambda x: ops.apply(IntegerMatMul(), x, ops.constant(weights)), (UINT8, ("rows", 2051)), target=target
    )
    assert product.kinds[-1] == "int8 matmul"
    for rows in (0, 1, 7, 151):
        product.check(levels(rows, 2051), tolerance=0)


def test_matmul_of_two_inputs():
    product = Compiled(lambda a, b: ops.apply(IntegerMatMul(), a, b), (UINT8, (3, "rows", 21)), (INT8, (3, 21, "n")))
    product.check(levels(3, 5, 21), levels(3, 21, 70, dtype=np.int8), tolerance=0)


CONVS = {
    "padded": ((24, 20, 3, 3), [Window(3, 1, 1, 1, 1)] * 2, 1, "int8 conv"),
    "few channels": ((17, 3, 5, 5), [Window(5, 2, 1, 2, 1)] * 2, 1, "int8 conv"),
    "ragged groups": ((6, 5, 2), [Window(2, 1, 3, 2, 0)], 3, "int8 conv"),
    "small groups": ((20, 4, 3, 3), [Window(3, 1, 1, 1, 1)] * 2, 5, "int8 conv"),
    "depthwise": ((19, 1, 3, 3), [Window(3, 2, 1, 1, 1)] * 2, 19, "int8 depthwise conv"),
    "depthwise of two words": (
        (272, 1, 5, 5),
        [Window(5, 1, 2, 4, 3), Window(5, 1, 1, 2, 2)],
        272,
        "int8 depthwise conv",
    ),
    "depthwise with a dilated row": ((8, 1, 3, 3), [Window(3, 1, 2, 2, 2)] * 2, 8, "int8 depthwise conv"),
    "shallow": ((88, 22, 1, 1), [Window(1, 2)] * 2, 1, "int8 conv"),
    "shallow stem": ((32, 3, 3, 3), [Window(3, 2, 1, 0, 1), Window(3, 1, 2, 2, 1)], 1, "int8 conv"),
}


def check_conv(name, target):
    shape, windows, groups, kind = CONVS[name]
    channels, weights = shape[1] * groups, levels(*shape, dtype=np.int8)
    conv = Compiled(
        lambda x, fill: ops.apply(IntegerConv(tuple(windows), groups), x, ops.constant(weights), fill),
        (UINT8, (2, channels, *["height", "width"][: len(windows)])),
        (UINT8, ()),
        target=target,
    )
    assert kind in conv.kinds
    for space in ([37, 9], [3, 4]):
        conv.check(levels(2, channels, *space[-len(windows) :][::-1]), np.array(201, np.uint8), tolerance=0)


@on([target for target in NATIVE if target in (*native("avx2"), *native("avx2-vnni"), targets.host())])
@pytest.mark.parametrize("name", CONVS)
def test_conv_pads_with_the_zero_point(name, target):
    check_conv(name, target)


@pytest.mark.parametrize(
    ("dtype", "block", "kinds"),
    [
        (ml_dtypes.uint4, 16, ["matmul by int4 weights"]),
        (ml_dtypes.int4, 7, ["copy", "matmul by int4 weights"]),
        (ml_dtypes.int2, 48, ["matmul by int2 weights"]),
        (np.int8, 32, ["matmul by int8 weights"]),
        (np.uint8, 2, ["matmul"]),
    ],
)
def test_weights_that_stay_quantised(dtype, block, kinds):
    blocks, columns = 41, 70
    parts = (
        levels(blocks, block, columns, dtype=dtype),
        random(blocks, 1, columns),
        levels(blocks, 1, columns, dtype=dtype),
    )

    def layer(x):
        return ops.matmul(x, ops.reshape(dequantize(*map(ops.constant, parts)), (blocks * block, columns)))

    product = Compiled(layer, ("rows", blocks * block))
    assert product.kinds == kinds
    for rows in (1, 50):
        product.check(rows=rows)


@on([target for target in NATIVE if is_plain(target)])
def test_rows_are_quantised_as_the_reference_has_it(target):
    x = random(7, 37) * np.float32([[1], [1e-30], [1e37], [0], [1], [1], [1]])
    x[4], x[5, 36], x[6, 0] = np.abs(x[4]), np.nan, np.inf
    rows = Compiled(lambda x: [*quantize_rows(x), *row_ranges(x)], (FLOAT32, ("rows", "length")), target=target)
    assert rows.kinds == ["quantize rows", "row ranges"]
    results = list(rows.model.run({"x0": x}).values())
    with np.errstate(all="ignore"):
        expanded = computed(lambda y: [*QuantizeRows().expand(y), *RowRanges().expand(y)], x)
        expected = [*QuantizeRows().reference(x), *RowRanges().reference(x)]
    for result, wanted, other in zip(results, expected, expanded, strict=True):
        np.testing.assert_array_equal(result[:5], wanted[:5])
        np.testing.assert_array_equal(other, wanted)
    assert not np.isfinite(results[1][5:]).any()
