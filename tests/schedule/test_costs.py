"""Costs that need no clock: bytes of weights, and tasks for many cores. `test_streams` has those of a KV cache."""

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln import ops, pipeline, sizes, targets
from tensorkiln.host.program import Launch
from tensorkiln.kernel import THREADS
from tensorkiln.ops.nn.conv_pool import Window
from tensorkiln.schedule import new_context
from tests.frontends.onnx.spelling import normal, one_node
from tests.library.networks import network_of, random

TARGET = "avx512-vnni"
#: The code, its description, and padding.
OVERHEAD_BYTES = 64 << 10


def saved_bits(model, folder, weights, **options):
    kiln.compile(model, target=TARGET, cache=False, **options).save(folder / "model.kiln")
    return 8 * ((folder / "model.kiln").stat().st_size - OVERHEAD_BYTES) / weights


@pytest.mark.parametrize(("precision", "bits"), [(None, 32), ("fp16", 16), ("bf16", 16), ("int16", 16), ("int8", 8)])
def test_a_weight_takes_the_bits_of_its_precision(precision, bits, tmp_path):
    model, _ = one_node("MatMul", [normal(4, 1024), normal(1024, 1024)], constant=[1])
    assert bits - 0.5 < saved_bits(model, tmp_path, 1024**2, precision=precision) <= bits


def test_four_bit_blocks_take_six_bits_a_weight_with_their_scales(tmp_path):
    inputs = [normal(1, 1024), np.random.default_rng(0).integers(0, 256, (1024, 32, 16), np.uint8), normal(1024, 32)]
    model, _ = one_node("MatMulNBits", inputs, domain="com.microsoft", constant=[1, 2], K=1024, N=1024, block_size=32)
    assert 4 < saved_bits(model, tmp_path, 1024**2) <= 6


def conv(channels):
    return lambda x: ops.conv(x, ops.constant(random(channels, channels, 3, 3)), [Window(3, 1, 1, 1, 1)] * 2, 1)


def matmul(depth, columns):
    return lambda x: ops.matmul(x, ops.constant(random(depth, columns)))


@pytest.mark.parametrize(
    ("layer", "shape", "fewest"),
    [
        (matmul(1536, 384), (16, 1536), 32),
        (matmul(384, 384), (128, 384), 32),
        (matmul(4096, 512), (1, 4096), 32),
        (matmul(768, 3072), (512, 768), 64),
        (conv(512), (1, 512, 7, 7), 32),
        (conv(256), (1, 256, 14, 14), 32),
        (conv(128), (1, 128, 28, 28), 32),
        (conv(64), (1, 64, 56, 56), 32),
    ],
)
def test_a_layer_has_tasks_for_sixteen_threads(layer, shape, fewest):
    compilation = pipeline.Compilation()
    network = compilation.optimize(network_of(layer, shape))
    steps = compilation.schedule(network, new_context(targets.named(TARGET))).steps
    heaviest = max((step for step in steps if isinstance(step, Launch)), key=lambda step: step.flops)
    assert sizes.evaluate(heaviest.kernel.tasks, {THREADS: 16}) >= fewest
