"""A GPU's GEMM: its tiles and epilogues, and which operands reach the matrix unit."""

from dataclasses import replace

import numpy as np
import pytest

from tensorkiln import ops, pipeline
from tensorkiln.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tensorkiln.host.program import Launch
from tensorkiln.library.gpu.gemm import tiling
from tensorkiln.options import CompileOptions
from tensorkiln.schedule import new_context
from tests.library.gpu.direct import Scheduled
from tests.library.gpu.kernel_cases import FAST_TF32, MANY_CORES, ONE_CORE, UNITS, weights
from tests.library.gpu.product_checks import ROOMY, TILES, check_rounded_input, check_tile
from tests.library.networks import network_of, random


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_a_tile_on_real_tensor_cores(tile, tensor_cores):
    if tiling.mma_for(ROOMY, FLOAT32, FLOAT16, FLOAT16)(tile).nbytes > tensor_cores.local_bytes:
        pytest.skip("needs more local memory")
    check_tile(tile)
    check_tile(tile, BFLOAT16)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_rounded_inputs_on_real_tensor_cores(precision, tensor_cores):
    check_rounded_input(precision)


@pytest.mark.extended
def test_epilogues_from_registers_and_rounded_inputs_are_clean(oclgrind):
    tiles = "for tile in TILES:\n  if tile[:3] in [(96, 128, 32), (32, 32, 128)]: check_tile(tile, depth=24)"
    assert oclgrind(f"from tests.library.gpu.product_checks import *\n{tiles}\ncheck_rounded_input('bf16')") is None


@pytest.mark.parametrize("gpu", [FAST_TF32, ROOMY])
@pytest.mark.parametrize(("rows", "columns", "depth"), [(6304, 768, 3072), (8192, 320, 2880), (128, 768, 768)])
def test_a_tile_fits_local_memory_and_leaves_few_cores_idle(gpu, rows, columns, depth):
    gpu = replace(gpu, lanes=132 * 128)
    kind = tiling.mma_for(gpu, FLOAT32, FLOAT16, FLOAT16)
    tile = tiling.choose_tile(gpu, kind, tiling.Extents(1, rows, columns, depth), 1)
    waves = -(-(-(-rows // tile.rows) * -(-columns // tile.columns)) // 132)
    assert kind(tile).nbytes <= gpu.local_bytes
    assert rows * columns > 0.7 * waves * 132 * tile.rows * tile.columns


def products_of(function, *types, **options):
    target, compilation = UNITS["mma"].target("opencl"), pipeline.Compilation()
    network = compilation.read(network_of(function, *types), CompileOptions([target], **options))
    steps = compilation.schedule(compilation.optimize(network), new_context(target)).steps
    return [step for step in steps if isinstance(step, Launch)]


def test_an_input_is_checked_as_it_is_rounded_and_stays_in_fp32_once_it_has_overflowed():
    def layer(x):
        return ops.matmul(x, weights(64, 64))

    copy, product = products_of(layer, (9, 64), precision="fp16")
    assert [fault.overflowed for fault in copy.kernel.faults] == ["x0"]
    assert product.reads[0].buffer.dtype is FLOAT16
    (product,) = products_of(layer, (9, 64), precision="fp16", kept_in_fp32=["x0"])
    assert product.reads[0].buffer.dtype is FLOAT32


def test_coordinates_are_not_rounded():
    (product,) = products_of(lambda x: ops.matmul(x, weights(4, 2048)), (9, 4), precision="bf16")
    assert product.reads[0].buffer.dtype is FLOAT32


@pytest.mark.parametrize(
    ("gpu", "rows", "kinds"),
    [
        (ONE_CORE, 40, ["quantize rows", "matmul"]),
        (ONE_CORE, 2, ["matmul by int8 weights"]),
        (MANY_CORES, 40, ["matmul by int8 weights"]),
        (replace(ONE_CORE, vendor="other"), 40, ["matmul by int8 weights"]),
    ],
)
def test_dynamic_int8_multiplies_integers_where_that_repays_a_dispatch(gpu, rows, kinds):
    scheduled = Scheduled(lambda x: ops.matmul(x, weights(512, 512)), (rows, 512), gpu=gpu, precision="int8")
    x = random(rows, 512)
    x[1, 7] = np.nan
    (got,), (wanted,) = scheduled.run([x]), scheduled.expected([x])
    assert [kind for kind in scheduled.kinds if kind != "split-K combine"] == kinds
    assert np.isnan(got[1]).all()
    assert np.linalg.norm(np.delete(got - wanted, 1, 0)) < 0.015 * np.linalg.norm(np.delete(wanted, 1, 0))


def test_many_long_rows_are_quantised_in_one_dispatch():
    gpu, layer = replace(MANY_CORES, matrix_unit="mma"), lambda x: ops.matmul(x, weights(3072, 768))
    assert Scheduled(layer, (4096, 3072), gpu=gpu, precision="int8").kinds == ["quantize rows", "matmul"]


@pytest.mark.parametrize("width", [14, 17])
def test_a_large_depthwise_window(width):
    windows = [ops.Window(7, before=3, after=3)] * 2
    Scheduled(lambda x: ops.conv(x, weights(64, 1, 7, 7), windows, 64), (2, 64, 9, width), gpu=ONE_CORE).check()
