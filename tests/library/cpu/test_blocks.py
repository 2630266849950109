"""Products with weights in block formats, against float64, on every instruction set that this machine runs."""

import numpy as np
import pytest

from tensorkiln import InputError, ops, targets
from tensorkiln.dtypes import FLOAT16, FLOAT32, INT32, INT64
from tensorkiln.library.cpu.gemm.blocks.microkernel import block_microkernel, dot_for, packing_for
from tensorkiln.library.cpu.gemm.blocks.rows import Record, row_quantizer
from tensorkiln.ops.quantized.blocks import BlockWeight, block_matmul, block_rows
from tensorkiln.ops.quantized.formats import FORMATS, integer_format
from tests.emulators.machines import running
from tests.frontends.onnx.spelling import one_node
from tests.kernel import harness
from tests.library.networks import Compiled, random
from tests.native_targets import native

CASES = {name: format for name, format in FORMATS.items() if format.codes} | {
    "int2 by 16": integer_format(2, 16, FLOAT16, 2),
    "int4 by 128 with zeros": integer_format(4, 128, FLOAT32, None),
    "int8 by 32 with zeros": integer_format(8, 32, FLOAT16, None),
    "int8 by 64": integer_format(8, 64, FLOAT32, 120),
}
OTHER_TARGETS = [x for x in native("x86-64", "avx2", "avx2-vnni", "avx512", "aarch64") if x != targets.host()]
#: Between them, these take every path that depends on the instruction set.
KINDS_OF_CODES = ("q4_0", "q6_k", "q8_0", "iq4_nl")


def random_blocks(format, rows, depth, seed=0):
    """Any bits for the integers. The first four rows hold the extremes of unsigned and of signed codes."""
    generator = np.random.default_rng(seed)
    blocks = generator.integers(0, 256, (rows, depth // format.elements, format.size), np.uint8)
    blocks[:4] = np.array([0, 255, 127, 128])[:rows, None, None]
    for factor in filter(None, (format.scale, format.minimum)):
        floats = generator.uniform(0.01, 0.02, (*blocks.shape[:2], 1)).astype(factor.dtype.numpy)
        blocks[..., factor.start : factor.start + factor.dtype.itemsize] = floats.view(np.uint8)
    return blocks.reshape(rows, -1)


def weight(format, rows, depth, seed=0):
    return BlockWeight(ops.constant(random_blocks(format, rows, depth, seed)), format, rows, depth)


def exact_rows(*shape):
    """Rounding to int8 by blocks of 16 or 32 leaves these as they are. The first row holds the extremes."""
    generator = np.random.default_rng(shape)
    codes = generator.integers(-127, 128, (*shape[:-1], shape[-1] // 32, 32))
    codes[..., ::16], codes[:1] = -127, 127
    return (codes * generator.uniform(0.01, 1, (*codes.shape[:-1], 1))).reshape(shape).astype(np.float32)


def check_format(format, target):
    depth = 3 * max(format.elements, 32)

    def products(x, ids):
        matrix = weight(format, 75, depth)
        return block_matmul(x, matrix), block_rows(matrix, ids), block_matmul(x, matrix, quantizes=False)

    compiled = Compiled(products, ("rows", depth), (INT64, ("ids",)), target=target)
    name = format.name
    assert compiled.kinds == [f"int8 matmul by {name} weights", f"rows of {name} weights", f"matmul by {name} weights"]
    x, ids = exact_rows(211, depth), np.array([0, 1, 74, -2, 33, 33])
    whole = compiled.check(x, ids)[0]
    for rows in (0, 1, 2, 3, 5, 8, 11, 16):
        np.testing.assert_array_equal(compiled.check(x[:rows], ids)[0], whole[:rows])


@pytest.mark.parametrize("name", CASES)
def test_every_format(name):
    check_format(CASES[name], targets.host())


@pytest.mark.extended
@pytest.mark.parametrize("target", OTHER_TARGETS, ids=lambda target: target.name)
@pytest.mark.parametrize("name", KINDS_OF_CODES)
def test_every_target(name, target):
    check_format(CASES[name], target)


@pytest.mark.extended
@pytest.mark.skipif(targets.named("aarch64") not in harness.TARGETS, reason="needs AArch64, or QEMU")
@pytest.mark.parametrize("target", ["aarch64", "aarch64-dotprod"])
@pytest.mark.parametrize("name", [*KINDS_OF_CODES, "q4_k"])
def test_arms_microkernels(name, target):
    format, target, depth = FORMATS[name], targets.named(target), 512
    packing, rows = packing_for(format, target), dot_for(format, target).rows
    x, data, record = exact_rows(rows, depth), random_blocks(format, packing.columns, depth), Record.of(packing)
    totals = harness.poisoned((rows, packing.columns), np.float32)

    def multiply(k, x, panel, totals):
        records, batches = k.scratch(INT32, rows * depth), depth // (k.width * record.strip)
        for row in k.loop(rows):
            own = records + row * record.words
            k.call(row_quantizer(target, record), batches, rows * record.words, x + row * depth, own)
        k.call(block_microkernel(target, format), rows, depth // format.elements, records, panel, totals)

    harness.run(target, multiply, x, packing.reference(data), totals)
    expected = x.astype(float) @ format.decode(data).T
    np.testing.assert_allclose(totals, expected, rtol=0, atol=2e-6 * np.abs(expected).max())


@pytest.mark.extended
@pytest.mark.parametrize(("target", "level"), [("aarch64", 0), ("aarch64-i8mm", 4)])
def test_a_whole_model_on_arm(target, level):
    x, packed, scales = exact_rows(11, 96), random_blocks(FORMATS["q4_0"], 21, 96).reshape(21, 3, 18), random(21, 3)
    attributes = {"K": 96, "N": 21, "block_size": 32, "accuracy_level": level, "domain": "com.microsoft"}
    model, feeds = one_node("MatMulNBits", [x, packed[..., 2:], scales], constant=[1, 2], **attributes)
    weights = (np.stack([packed & 15, packed >> 4], -1)[:, :, 2:].reshape(21, 96) - 8.0) * scales.repeat(32, 1)
    with running(model, target) as run:
        (y,) = run(feeds).values()
    np.testing.assert_allclose(y, x @ weights.T, rtol=0, atol=2e-6 * np.abs(y).max())


@pytest.mark.parametrize(("rows", "depth"), [(0, 32), (3, 0), (1, 32)])
@pytest.mark.parametrize("name", ["q4_0", "f16"])
def test_the_smallest_matrices(name, rows, depth):
    def products(x):
        data = random_blocks(FORMATS[name], 5, 32)[4 - rows : 4, : FORMATS[name].row_bytes(depth)]
        matrix = BlockWeight(ops.constant(data), FORMATS[name], rows, depth)
        return block_matmul(x, matrix), block_matmul(x, matrix, quantizes=False)

    Compiled(products, ("rows", depth)).check(exact_rows(2, 32)[:, :depth])


def layer(x):
    normalized = ops.multiply(ops.normalize(x, [2], 1e-5, is_centered=False), ops.constant(random(256)))
    shapes = (("q4_0", 48), ("q6_k", 16), ("q4_0", 32))
    return [block_matmul(normalized, weight(FORMATS[name], rows, 256, rows)) for name, rows in shapes]


def test_siblings_and_their_norm_are_one_dispatch_on_any_number_of_threads():
    one, three = (Compiled(layer, ("batch", "length", 256), threads=threads) for threads in (1, 3))
    assert [kind for kind in one.kinds if kind != "copy"] == ["int8 matmul by q4_0 and q6_k weights"]
    for batch, length in ((1, 1), (8, 1), (3, 101)):
        results = [each.check(batch=batch, length=length, tolerance=2e-2) for each in (one, three)]
        np.testing.assert_equal(*results)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_a_glu_is_one_dispatch(activation):
    def glu(x):
        gates, values = (block_matmul(x, weight(FORMATS["q4_0"], 80, 64, seed)) for seed in (1, 2))
        return ops.multiply(values, ops.elementwise(activation, gates))

    compiled = Compiled(glu, ("rows", 64))
    assert compiled.kinds == ["int8 matmul by q4_0 weights"]
    compiled.check(exact_rows(11, 64) / 100)


def test_an_outlier_or_a_nan_harms_only_its_own_block_or_row():
    data = random_blocks(FORMATS["q8_0"], 20, 64)
    data[:, 2:34] = 0
    product = Compiled(lambda x: block_matmul(x, BlockWeight(ops.constant(data), FORMATS["q8_0"], 20, 64)), (5, 64))
    x = exact_rows(5, 64)
    x[0, 3], x[1], x[2] = 1e30, 0, 1e-44
    (clean,) = product.check(x)
    x[3, 40], x[4, 41] = np.nan, np.inf
    (result,) = product.model.run({"x0": x}).values()
    np.testing.assert_array_equal(result[:3], clean[:3])
    assert not np.isfinite(result[3:]).any()


@pytest.mark.parametrize("name", ["f16", "bf16", "f32"])
def test_plain_floats_keep_their_size_behind_a_norm_and_are_not_rounded(name):
    def tied(ids):
        matrix = weight(FORMATS[name], 1001, 255)
        normalized = ops.normalize(block_rows(matrix, ids), [1], 1e-5, is_centered=False)
        return block_matmul(ops.multiply(normalized, ops.constant(random(255))), matrix)

    compiled = Compiled(tied, (INT64, ("length",)))
    assert compiled.artifact.nbytes < 1.3 * 1001 * FORMATS[name].row_bytes(255)
    for length in (1, 29):
        compiled.check(np.arange(length) * 35 - 1)


@pytest.mark.parametrize("name", ["q4_k", "q8_0"])
def test_a_tied_embedding_is_stored_once_and_checks_its_indices(name):
    def tied(ids):
        matrix = weight(FORMATS[name], 1024, 512)
        return block_matmul(block_rows(matrix, ids), matrix)

    compiled = Compiled(tied, (INT64, (2, "length")))
    compiled.check(length=3, tolerance=2e-2)
    assert compiled.artifact.nbytes < 1.5 * 1024 * FORMATS[name].row_bytes(512)
    with pytest.raises(InputError, match="index 1024"):
        compiled.model.run({"x0": np.array([[1], [1024]])})
