"""A case for each path through the tuned kernels."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensorkiln import ops, targets
from tensorkiln.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, UINT8, DType
from tensorkiln.ops import Window
from tensorkiln.ops.grad.conv import conv_weight_gradient
from tensorkiln.ops.nn.attention import attention
from tensorkiln.ops.nn.moments import Moments, channel_weighted_sums
from tensorkiln.ops.nn.resize import CoordinateMap, ResizeNearest
from tensorkiln.ops.quantized.matmul import IntegerConv, IntegerMatMul
from tensorkiln.ops.quantized.qdq import dequantize
from tests.library.gpu.direct import Scheduled
from tests.library.networks import random

#: One core takes the largest tiles, and many cores cut even small work into parts.
ONE_CORE = targets.Gpu(targets.host(), "nvidia", lanes=128, local_bytes=48 << 10, max_items=1024, has_fp64=False)
MANY_CORES = replace(ONE_CORE, lanes=16384)
SMALL = replace(ONE_CORE, vendor="other", local_bytes=32 << 10, max_items=128)
SAME, STRIDED = Window(3, before=1, after=1), Window(3, stride=2, before=1, after=1)


class Case(NamedTuple):
    function: object
    types: list
    #: The dispatches other than copies.
    kinds: list[str]
    gpu: targets.Gpu = ONE_CORE
    #: The length of each dynamic axis.
    n: int = 5

    def scheduled(self, gpu=None):
        return Scheduled(self.function, *self.types, gpu=gpu or self.gpu)

    def check(self, gpu=None):
        scheduled = self.scheduled(gpu)
        scheduled.check(n=self.n)
        return scheduled


def weights(*shape, dtype=np.float32):
    return ops.constant(random(*shape, dtype=dtype))


def swapped(x):
    return ops.move_axis(x, -1, -2)


def conv(*shape, windows=(SAME, STRIDED), groups=1, dtype=np.float32):
    return lambda x: ops.maximum(ops.conv(x, weights(*shape, dtype=dtype), windows, groups), 0)


def upsampled(function):
    def doubled(x):
        for axis in range(2, x.rank):
            x = ops.apply(ResizeNearest(axis, CoordinateMap(2 * x.shape[axis], 1, 0, 2)), x)
        return function(x)

    return doubled


def integer_conv(*shape, groups=1):
    operator = IntegerConv((SAME, STRIDED), groups)
    return lambda x: ops.apply(operator, x, weights(*shape, dtype=np.int8), ops.scalar(3, UINT8))


def attend(queries, keys, values, *masks):
    return attention(queries, keys, values, [("multiply", None, 0.2), *(("add", None, mask) for mask in masks)])


def attend_sharply(queries, keys, values, bias):
    """Some rows' maxima rise a little from one block to the next, and some a lot."""
    return attend(queries, keys, values, ops.multiply(ops.upcast(bias), 8))


def integer_matmul(a, b):
    """Shifted, so that both operands use their top bit."""
    return ops.apply(IntegerMatMul(), ops.multiply(a, 37), ops.subtract(b, 5))


def quantized_matmul(blocks, block, columns, dtype):
    def codes(*shape):
        drawn = np.random.default_rng(shape).integers(dtype.lowest, dtype.highest + 1, shape)
        return ops.constant(drawn.astype(dtype.numpy))

    def function(x):
        # Powers of two, so that no type rounds a weight.
        scales = ops.constant(2.0 ** np.round(random(blocks, 1, columns) - 4), x.dtype)
        weights = dequantize(codes(blocks, block, columns), scales, codes(blocks, 1, columns))
        return ops.matmul(x, ops.reshape(weights, (blocks * block, columns)))

    return function


PLAIN = {
    "matmul": Case(ops.matmul, [(70, 36), (36, 132)], ["matmul"]),
    "matmul of odd sizes": Case(ops.matmul, [(2, 33, "n"), (2, "n", 7)], ["matmul"], n=37),
    "matmul with no depth": Case(ops.matmul, [(4, "n"), ("n", 4)], ["matmul"], n=0),
    "transposed matmul": Case(lambda a, b: ops.matmul(swapped(a), swapped(b)), [(20, 36), (28, 20)], ["matmul"]),
    "deep matmul": Case(
        lambda a: ops.exp(ops.matmul(ops.multiply(a, 0.02), weights(2004, 12))),
        [(5, 2004)],
        ["matmul", "split-K combine"],
        MANY_CORES,
    ),
    "one row": Case(lambda a: ops.matmul(a, weights(100, 9)), [(1, 100)], ["matmul"]),
    "integer matmul": Case(integer_matmul, [(UINT8, (9, 24)), (INT8, (24, 12))], ["elementwise"] * 2 + ["matmul"]),
    "int4 weights": Case(quantized_matmul(3, 16, 24, DType.INT4), [("n", 48)], ["matmul by int4 weights"] * 3),
    "odd blocks of weights": Case(quantized_matmul(3, 7, 5, DType.UINT4), [(2, 3, 21)], ["matmul by int4 weights"]),
    "one row by int4 weights": Case(quantized_matmul(3, 32, 12, DType.UINT4), [(1, 96)], ["matmul by int4 weights"]),
    "two rows by int8 weights": Case(quantized_matmul(1, 37, 7, INT8), [(2, 1, 37)], ["matmul by int8 weights"]),
    "conv": Case(conv(12, 8, 3, 3), [(2, 8, 4, "n")], ["conv"]),
    "conv of few channels": Case(conv(8, 3, 3, 3), [(1, 3, 6, 7)], ["conv"]),
    "upsampled conv": Case(upsampled(conv(12, 8, 3, 3, windows=[SAME] * 2)), [(2, 8, 3, "n")], ["sub-pixel conv"]),
    "grouped conv": Case(conv(8, 4, 2, windows=[Window(2, dilation=3, after=2)], groups=2), [(1, 8, 9)], ["conv"]),
    "integer conv": Case(integer_conv(4, 8, 3, 3), [(UINT8, (1, 8, 4, 5))], ["conv"]),
    "depthwise conv": Case(conv(32, 1, 3, 3, groups=32), [(2, 32, 12, 21)], ["depthwise conv"]),
    "integer depthwise conv": Case(integer_conv(6, 1, 3, 3, groups=6), [(UINT8, (1, 6, 4, 5))], ["depthwise conv"]),
    "weight gradient": Case(
        lambda x, y: conv_weight_gradient(x, y, [SAME, STRIDED]),
        [(2, 8, 4, 5), (2, 12, 4, 3)],
        ["conv weight gradient"],
    ),
    "depthwise weight gradient": Case(
        lambda x, y: conv_weight_gradient(x, y, [SAME] * 2, 8), [(2, 8, 4, 5)] * 2, ["depthwise weight gradient"]
    ),
    "attention": Case(attend, [(1, "n", 12), (1, 70, 12), (1, 70, 12), (70,)], ["attention"], n=19),
    "attention with wide values": Case(attend, [(2, 64, 8), (2, 64, 8), (2, 64, 132)], ["attention"]),
    "softmax": Case(lambda x: ops.softmax(x, 1), [("n", 600)], ["softmax"], MANY_CORES),
    "norm and softmax in registers": Case(
        lambda x: ops.softmax(ops.multiply(ops.normalize(x, [1], 1e-5), weights(768)), 1),
        [("n", 768)],
        ["norm", "softmax"],
    ),
    "norm across memory": Case(lambda x: ops.normalize(x, [1], 1e-5), [(2, "n", 20)], ["norm"], MANY_CORES, n=50),
    "group norm": Case(
        lambda x: ops.normalize(ops.reshape(x, [2, 4, 180]), [2], 1e-5),
        [(2, 24, 5, 6)],
        ["moments", "group statistics", "elementwise"],
    ),
    "long maximum": Case(
        lambda x: ops.reduce("maximum", x, [0, 1]), [(100, 333)], ["reduce", "split-K combine"], MANY_CORES
    ),
    "long moments": Case(lambda x: ops.apply(Moments(), x), [(2, 17001)], ["moments", "split-K combine"], MANY_CORES),
    "weighted sums": Case(channel_weighted_sums, [(1, 8, 5, 6), (1, 8, 5, 6), (8,)], ["weighted sums"]),
}


def float_cases(dtype):
    def case(function, *shapes, kind="matmul"):
        return Case(function, [(dtype, shape) for shape in shapes], [kind])

    cases = {
        "matmul": case(ops.matmul, (20, 136), (136, 24)),
        "transposed matmul": case(lambda a, b: ops.matmul(swapped(a), swapped(b)), (40, 24), (21, 40)),
        "largest tile": case(ops.matmul, (128, 19), (19, 128)),
        "conv": case(conv(8, 8, 3, 3, dtype=dtype.numpy), (1, 8, 4, "n"), kind="conv"),
        "upsampled conv": case(
            upsampled(conv(8, 8, 3, 3, windows=[SAME] * 2, dtype=dtype.numpy)), (1, 8, 2, 3), kind="sub-pixel conv"
        ),
        "int4 weights": case(quantized_matmul(5, 16, 24, DType.INT4), (9, 80), kind="matmul by int4 weights"),
    }
    if dtype is not FLOAT32:
        cases["conv of few channels"] = case(conv(8, 3, 3, 3, dtype=dtype.numpy), (1, 3, 4, "n"), kind="conv")
        cases["attention"] = case(attend, (1, 9, 24), (1, 70, 24), (1, 70, 24), kind="attention")
    return {f"{dtype} {name}": each for name, each in cases.items()}


def attention_case(function, *shapes, n=5):
    return Case(function, [(FLOAT16, shape) for shape in shapes], ["attention"], n=n)


#: For a GPU with a matrix unit. Only NVIDIA's takes the last ones.
ON_ANY_UNIT = {
    **float_cases(FLOAT16),
    **float_cases(BFLOAT16),
    "float16 wide attention": attention_case(attend, (1, 9, 8), (1, 19, 8), (1, 19, 264)),
    "int8 matmul": Case(integer_matmul, [(UINT8, (20, 144)), (INT8, (144, 24))], ["matmul"]),
    "int8 matmul of odd sizes": Case(integer_matmul, [(UINT8, (5, 37)), (INT8, (37, 3))], ["matmul"]),
    "int8 conv": Case(integer_conv(8, 16, 3, 3), [(UINT8, (1, 16, 4, 5))], ["conv"]),
}
ON_TF32 = float_cases(FLOAT32)
#: Rows that are reduced by shuffles, and the paths of attention in registers.
ON_WARPS = {
    "norm over several warps": Case(lambda x: ops.normalize(x, [1], 1e-5), [(3, 768)], ["norm"]),
    "softmax over part of a warp": Case(lambda x: ops.softmax(x, 1), [(9, 48)], ["softmax"]),
    "many queries": attention_case(attend, (2, 130, 16), (2, 128, 16), (2, 128, 8)),
    "wide heads and a mask": attention_case(attend, (1, "n", 80), (1, 70, 80), (1, 70, 72), (70,)),
    "the widest heads": attention_case(attend_sharply, (1, 9, 200), (1, 36, 200), (1, 36, 176), (9, 36)),
    "transposed fp32 operands": Case(
        lambda *x: attend(*map(swapped, x)), [(1, 12, 16), (1, 12, 20), (1, 8, 20), (20, 16)], ["attention"]
    ),
    "odd widths": attention_case(attend, (1, 9, 5), (1, "n", 5), (1, "n", 7), n=67),
    "no keys": attention_case(attend, (1, 9, 8), (1, "n", 8), (1, "n", 8), n=0),
    "transposed operands": attention_case(lambda *x: attend(*map(swapped, x)), (1, 24, 16), (1, 24, 72), (1, 40, 72)),
}
UNITS = {
    "mma": replace(ONE_CORE, matrix_unit="mma"),
    "dpas8": replace(ONE_CORE, vendor="intel", matrix_unit="dpas8"),
    "dpas16": replace(ONE_CORE, vendor="intel", matrix_unit="dpas16"),
    "wmma11": replace(ONE_CORE, vendor="amd", matrix_unit="wmma11"),
    "wmma12": replace(ONE_CORE, vendor="amd", matrix_unit="wmma12"),
}
FAST_TF32 = replace(UNITS["mma"], has_fast_tf32=True)


def check_on_unit(case, gpu):
    assert gpu.matrix_unit in [source.matrix_unit for source in case.check(gpu).sources]


@np.errstate(invalid="ignore")
def check_range_of_tf32(gpu, depth):
    a, b = random(9, depth), random(depth, 8)
    a[0, 5], a[1, -1], a[2, 7], a[3, :2] = np.inf, -np.inf, np.nan, (np.inf, -np.inf)
    a[4, 8], b[8], b[5, 0], b[5, 1] = np.finfo(np.float32).max, 0.5, 0, 1
    a[5], a[6] = a[5] * 1e30, a[6] * 1e-30
    (got,) = Scheduled(ops.matmul, a.shape, b.shape, gpu=gpu).run([a, b])
    wanted = (a[:, :, None].astype(np.float64) * b).sum(1)
    np.testing.assert_array_equal(got[:4], wanted[:4])
    assert (np.linalg.norm(got[4:] - wanted[4:], axis=1) < 1e-6 * np.linalg.norm(wanted[4:], axis=1)).all()


def check_masked_rows(gpu, dtype, zeroes, rows=9):
    """With a maximum that rises from each block of keys to the next."""

    def attend(*x):
        return attention(*x[:3], [("add", None, x[3])], zeroes_masked_rows=zeroes)

    mask = np.repeat(np.arange(150, dtype=np.float32)[None] * (1000 if dtype is FLOAT32 else 16), rows, 0)
    mask[1], mask[2, :70] = -np.inf, -np.inf
    arrays = [array.astype(dtype.numpy) for array in (random(rows, 8), random(150, 8), random(150, 4), mask)]
    Scheduled(attend, *((dtype, array.shape) for array in arrays), gpu=gpu).check(*arrays)
