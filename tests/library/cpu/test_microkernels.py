"""Every microkernel, through matmuls, convolutions and attention of awkward sizes, natively or emulated."""

import re
from dataclasses import replace

import numpy as np
import onnx.reference
import pytest

import tensorkiln as kiln
from tensorkiln import targets
from tensorkiln.diagnostics.benchmark import relative_error
from tensorkiln.dtypes import FLOAT32
from tensorkiln.emit import llvm
from tensorkiln.library.cpu.gemm.microkernels import choose_tile, microkernel, selection, x86
from tests.emulators.machines import running
from tests.frontends.onnx.test_quantized_files import launches, model_of
from tests.library.networks import random

INT16_TARGETS = ["x86-64", "avx2", "avx2-vnni", "avx512", "avx512-vnni", "avx512-bf16"]
BF16_TARGETS = ["avx512-bf16", "amx", "aarch64-i8mm"]


def layers():
    """Ragged depths and widths, several K blocks, short taps, groups, and heads that fill no tile."""
    return model_of(
        """net (float[M, 2307] long, float[M, 200] rows, float[1, 35, H, W] image, float[1, 96, M] sound,
                float[2, M, 34] q, float[2, 34, K] k, float[2, K, 21] v, float[K] bias)
            => (float[M, 77] a, float[M, 130] b, float[1, 100, ?, ?] c, float[1, 192, ?] d, float[2, M, 21] e) {
            a = MatMul(long, tall)
            normal = LayerNormalization(rows, gain, shift)
            b = MatMul(normal, wide)
            c = Conv<strides = [2, 3], pads = [1, 0, 2, 1]>(image, filters)
            d = Conv<group = 2, strides = [3], pads = [2, 2]>(sound, grouped)
            scores = MatMul(q, k)
            biased = Add(scores, bias)
            weights = Softmax(biased)
            e = MatMul(weights, v)
        }""",
        tall=random(2307, 77),
        wide=random(200, 130),
        gain=random(200),
        shift=random(200, seed=1),
        filters=random(100, 35, 2, 3),
        grouped=random(192, 48, 3),
    )


def feeds_for(rows, keys):
    shapes = {"long": (rows, 2307), "rows": (rows, 200), "image": (1, 35, 5, rows + 2), "sound": (1, 96, rows)}
    shapes |= {"q": (2, rows, 34), "k": (2, 34, keys), "v": (2, keys, 21), "bias": (keys,)}
    return {name: random(*shape) / (4 if name == "q" else 1) for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("target", "precision", "tolerance"),
    [*((name, "int16", 7e-4) for name in INT16_TARGETS), *((name, "bf16", 6e-3) for name in BF16_TARGETS)],
)
def test_sixteen_bit_products(target, precision, tolerance):
    model = layers()
    kinds = [step.kind for step in launches(model, target, precision) if re.search("matmul|conv|attention", step.kind)]
    if targets.named(target).has("avx512vnni") or precision == "bf16":
        assert kinds == [f"{precision} {kind}" for kind in ("matmul", "matmul", "conv", "conv", "attention")]
    assert {f"{precision} matmul", f"{precision} attention"} <= set(kinds)
    reference = onnx.reference.ReferenceEvaluator(model)
    with running(model, target, precision) as run:
        for rows, keys in ((1, 3), (7, 33), (17, 1), (51, 131), (70, 257)):
            feeds = feeds_for(rows, keys)
            for (name, result), wanted in zip(run(feeds).items(), reference.run(None, feeds), strict=True):
                assert relative_error(result, wanted) < tolerance, (name, rows)


@pytest.mark.parametrize("target", ["amx", "aarch64", "aarch64-dotprod", "aarch64-i8mm"])
def test_eight_bit_products_are_exact(target):
    def codes(*shape, dtype=np.uint8):
        return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)

    model = model_of(
        """net (uint8[M, 4201] rows, uint8[1, 10, 6, M] image, int8[4201, 19] other)
            => (int32[M, 70] a, int32[M, 19] b, int32[1, 40, ?, ?] c) {
            a = MatMulInteger(rows, matrix)
            b = MatMulInteger(rows, other)
            c = ConvInteger<pads = [1, 1, 1, 1], group = 2>(image, filters, zero)
        }""",
        matrix=codes(4201, 70, dtype=np.int8),
        filters=codes(40, 5, 3, 3, dtype=np.int8),
        zero=np.array(201, np.uint8),
    )
    reference = onnx.reference.ReferenceEvaluator(model)
    with running(model, target) as run:
        for rows in (1, 7, 17, 53):
            feeds = {"rows": codes(rows, 4201), "image": codes(1, 10, 6, rows), "other": codes(4201, 19, dtype=np.int8)}
            for result, wanted in zip(run(feeds).values(), reference.run(None, feeds), strict=True):
                np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize("precision", ["int16", "bf16"])
def test_results_do_not_depend_on_the_threads(precision):
    feeds = feeds_for(145, 70)
    one, many = (kiln.compile(layers(), precision=precision, threads=n, cache=False).run(feeds) for n in (1, 7))
    for name in one:
        np.testing.assert_array_equal(one[name], many[name])


@pytest.mark.skipif(targets.host().architecture != "x86-64", reason="int16 needs x86")
def test_winograds_inner_product_gives_the_plain_products_bits(monkeypatch):
    """With `pmaddwd` for its multiplications, so that any x86 runs it. Peaks bring both codes to their limits."""
    feeds = feeds_for(19, 5)
    feeds["long"][:, 2:6] = 1e4 * np.sign(random(19, 4))
    model = layers()
    tall = random(2307, 77)
    tall[2:6] = 1e4 * np.sign(random(4, 77))
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(tall, "tall"))
    results = []
    for each in (
        replace(x86.WINOGRAD_VPDPWSSD, add=x86.PMADDWD.add),
        replace(x86.PMADDWD, rate=x86.WINOGRAD_VPDPWSSD.rate),
    ):
        monkeypatch.setattr(selection, "MICROKERNELS", (("sse2", each), ("sse2", x86.PMADDWD)))
        monkeypatch.setattr(targets.Target, "has_spare_adders", property(lambda _: True), raising=False)
        results.append(kiln.compile(model, precision="int16", cache=False).run(feeds))
    for name in results[0]:
        np.testing.assert_array_equal(results[0][name], results[1][name])


def inner_loops(assembly):
    """The blocks that jump back to their own start."""
    blocks = re.split(r"^(\.LBB\w+):", assembly, flags=re.MULTILINE)
    loops = (
        re.match(rf"(.*?\s{re.escape(label)})\n", body, re.DOTALL)
        for label, body in zip(blocks[1::2], blocks[2::2], strict=True)
    )
    return [loop[1] for loop in loops if loop]


def each_tile():
    for name in targets.names():
        target = targets.named(name)
        families = [each for feature, each in selection.MICROKERNELS if target.has(feature)]
        if target.system == "linux":
            for family in dict.fromkeys([selection.MULTIPLY_ADD, *families]):
                if family is selection.MULTIPLY_ADD or family in selection.microkernels_for(target, family.right)[:1]:
                    yield pytest.param(target, family, id=f"{name}-{family.name}-{family.right}")


@pytest.mark.extended
@pytest.mark.parametrize(("cpu", "family"), list(each_tile()))
def test_no_tile_spills(cpu, family):
    for shape in family.shapes(cpu):
        tile = replace(choose_tile(cpu, FLOAT32, 1, family), rows=shape.rows, vectors=shape.vectors)
        loops = inner_loops(llvm.assembly({"tile": microkernel(cpu, tile, tile.word_of(family.right))}, cpu))
        assert loops
        spills = [
            line
            for loop in loops
            for line in loop.splitlines()
            if re.search(r"(16|32|64)-byte (Folded )?(Spill|Reload)|\b[qdz]\d+, \[sp|mm\d+, -?\d*\(%rsp", line)
        ]
        assert not spills, shape
