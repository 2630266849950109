"""The kernels for GPUs: their results, their accesses under Oclgrind, and what Intel's compiler makes of them."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT16, FLOAT32, FLOAT64
from tensorkiln.emit import ocloc
from tensorkiln.kernel import Buffer
from tensorkiln.ops.indexing import scatter
from tensorkiln.ops.special.scan import accumulate
from tensorkiln.runtime.opencl import discovery
from tensorkiln.targets.gpus import intel_target
from tests.kernel.test_math import ULP, assert_within, errors_in_ulp, reference, samples
from tests.library.gpu.direct import Scheduled
from tests.library.gpu.kernel_cases import (
    FAST_TF32,
    MANY_CORES,
    ON_ANY_UNIT,
    ON_TF32,
    ON_WARPS,
    ONE_CORE,
    PLAIN,
    SMALL,
    UNITS,
    check_masked_rows,
    check_on_unit,
    check_range_of_tf32,
    weights,
)
from tests.library.networks import random

needs_ocloc = pytest.mark.skipif(not shutil.which("ocloc"), reason="needs Intel's ocloc")


@pytest.mark.parametrize("name", PLAIN)
def test_a_tuned_kernel(name):
    scheduled = PLAIN[name].check()
    assert [kind for kind in scheduled.kinds if kind != "copy"] == PLAIN[name].kinds
    assert not any(source.needs_fp64 for source in scheduled.sources)


@pytest.mark.parametrize("name", ["matmul", "conv", "attention with wide values", "softmax"])
def test_a_tuned_kernel_on_a_small_device(name):
    assert PLAIN[name].kinds[0] in PLAIN[name].check(SMALL).kinds


@pytest.mark.parametrize(("rows", "is_cut"), [(0, True), (3, True), (4000, False)])
def test_a_product_is_cut_only_while_it_is_small(rows, is_cut):
    scheduled = Scheduled(lambda a: ops.matmul(a, weights(2004, 8)), ("n", 2004), gpu=MANY_CORES)
    ((partials,), (source,)) = scheduled.launches[0].writes, scheduled.program.inputs
    assert (sizes.evaluate(partials.shape[0], {sizes.as_atom(source.tensor.shape[0]): rows}) > 1) == is_cut
    scheduled.check(n=rows)


def test_a_matrix_unit_never_rounds_an_operand():
    scheduled = Scheduled(
        lambda a: ops.matmul(a, ops.cast(weights(64, 64, dtype=np.float16), a.dtype)), (64, 64), gpu=UNITS["mma"]
    )
    assert not any(source.matrix_unit for source in scheduled.sources)


@pytest.mark.parametrize("name", ON_ANY_UNIT | ON_TF32 | ON_WARPS)
def test_a_kernel_on_real_tensor_cores(name, tensor_cores):
    check_on_unit((ON_ANY_UNIT | ON_TF32 | ON_WARPS)[name], FAST_TF32)


def test_tf32_is_used_only_where_it_is_fast():
    assert not ON_TF32["float32 matmul"].scheduled(UNITS["mma"]).sources[0].matrix_unit
    assert ON_TF32["float32 matmul"].scheduled(FAST_TF32).sources[0].matrix_unit
    assert not any(source.matrix_unit for source in PLAIN["conv of few channels"].scheduled(FAST_TF32).sources)


@pytest.mark.parametrize(
    ("name", "capability", "is_fast"),
    [
        ("NVIDIA A100-SXM4-40GB", (8, 0), True),
        ("NVIDIA H200", (9, 0), True),
        ("NVIDIA H20", (9, 0), False),
        ("NVIDIA GeForce RTX 4090", (8, 9), False),
        ("NVIDIA GeForce RTX 5090", (12, 0), False),
    ],
)
def test_which_gpus_have_fast_tf32(name, capability, is_fast):
    native = SimpleNamespace(extensions="cl_nv_device_attribute_query")
    native.compute_capability_major_nv, native.compute_capability_minor_nv = capability
    assert discovery.has_fast_tf32(SimpleNamespace(name=name, native=native)) == is_fast


@pytest.mark.parametrize("lanes", [128, 16384])
def test_tf32_has_the_accuracy_and_the_range_of_fp32_on_real_tensor_cores(lanes, tensor_cores):
    check_range_of_tf32(replace(FAST_TF32, lanes=lanes), depth=10_000)


@pytest.mark.parametrize("zeroes", [False, True])
def test_masked_rows_on_real_tensor_cores(zeroes, tensor_cores):
    check_masked_rows(FAST_TF32, FLOAT16, zeroes)


@pytest.mark.parametrize("has_dp4a", [False, True])
def test_packed_dot_products(has_dp4a):
    ON_ANY_UNIT["int8 matmul"].check(replace(ONE_CORE, has_dp4a=has_dp4a))


@pytest.mark.parametrize("rows", [70, 2200])
def test_tiles_in_bands_cover_the_result(rows):
    Scheduled(ops.matmul, ("n", 2), (2, 2300), gpu=ONE_CORE).check(n=rows)


@pytest.mark.parametrize("zeroes", [False, True])
def test_attention_with_masked_rows_and_a_maximum_that_rises(zeroes):
    check_masked_rows(ONE_CORE, FLOAT32, zeroes)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["sin", "cos", "tan", "exp", "log"])
def test_an_elementary_function_keeps_its_bound_with_no_fp64(name):
    x = samples(np.float32)
    scheduled = Scheduled(lambda x: ops.elementwise(name, x), x.shape, gpu=ONE_CORE)
    (got,) = scheduled.run([x])
    errors = errors_in_ulp(got, reference(name, np.float32))
    assert not scheduled.sources[0].needs_fp64
    assert_within(errors, ULP[name], x)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_sine_of_any_float64():
    x = samples(np.float64)
    (got,) = Scheduled(lambda x: ops.elementwise("sin", x), (FLOAT64, x.shape), gpu=ONE_CORE).run([x])
    assert_within(errors_in_ulp(got, reference("sin", np.float64)), ULP["sin"], x)


def test_index_arithmetic_that_needs_64_bits_gets_them():
    def function(x):
        return ops.add(
            ops.multiply(ops.iota(x.shape[0]), 3_000_000_000), ops.scalar(x.shape[0] * 2**33, ops.iota(1).dtype)
        )

    (got,) = Scheduled(function, ("n",), gpu=ONE_CORE).run([random(5)])
    assert got.tolist() == [n * 3_000_000_000 + 5 * 2**33 for n in range(5)]


def tree_sum(xs):
    return xs[0] if len(xs) == 1 else ops.add(tree_sum(xs[::2]), tree_sum(xs[1::2]))


def fan_out(xs):
    y = ops.matmul(xs[0], weights(4, 4))
    return [ops.multiply(y, x) for x in xs[1:]]


@pytest.mark.parametrize("function", [lambda xs: ops.concat(xs, 0), tree_sum, fan_out])
def test_no_kernel_takes_more_arguments_than_opencl_promises(function):
    scheduled = Scheduled(lambda *xs: function(xs), *[(3, 4)] * 90, gpu=ONE_CORE)
    for launch in scheduled.launches:
        assert sum(16 if isinstance(each, Buffer) else 8 for each in launch.kernel.arguments) <= 1024
    if function is not fan_out:
        scheduled.check()


def test_scans_and_scatters_give_each_column_a_work_item():
    def function(x, updates):
        rows = ops.constant(np.array([[2], [0], [2]]))
        return accumulate("add", scatter(x, [None, 1], [rows], updates, "add"), 0)

    scheduled = Scheduled(function, (4, 300), (3, 300), gpu=MANY_CORES)
    scheduled.check()
    assert all(launch.kernel.tasks * launch.kernel.items >= 300 for launch in scheduled.launches)


@pytest.mark.extended
def test_oclgrind_finds_no_race_and_no_stray_access(oclgrind):
    assert oclgrind("for case in PLAIN.values(): case.check()") is None


@pytest.mark.extended
def test_oclgrind_would_find_a_missing_barrier(oclgrind):
    planted = "direct.emulated = lambda source, items: source.text.replace('barrier(CLK_LOCAL_MEM_FENCE)', '')"
    assert "data race" in oclgrind(f"{planted}; PLAIN['transposed matmul'].check()")


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.extended
def test_the_lane_layout_of_a_matrix_unit(unit, oclgrind):
    assert oclgrind(f"for case in ON_ANY_UNIT.values(): check_on_unit(case, UNITS['{unit}'])") is None


@pytest.mark.extended
@pytest.mark.parametrize("cases", ["ON_TF32", "ON_WARPS"])
def test_the_lane_layout_of_what_only_tensor_cores_run(cases, oclgrind):
    assert oclgrind(f"for case in {cases}.values(): check_on_unit(case, FAST_TF32)") is None


@pytest.mark.extended
def test_infinities_and_nans_on_tensor_cores(oclgrind):
    assert oclgrind("check_range_of_tf32(FAST_TF32, depth=70); check_masked_rows(FAST_TF32, FLOAT16, True)") is None


@pytest.mark.extended
@needs_ocloc
@pytest.mark.parametrize("name", ["dg2", "tgllp"])
def test_ocloc_compiles_the_tuned_kernels(name):
    gpu = intel_target(f"opencl:{name}").gpu
    schedules = [case.scheduled(gpu) for case in (*PLAIN.values(), *ON_ANY_UNIT.values())]
    texts = {
        source.text
        for each in schedules
        for source, kind in zip(each.sources, each.kinds, strict=True)
        if kind != "copy"
    }
    binaries = ocloc.compile_all({str(number): text for number, text in enumerate(texts)}, name)
    assert len(binaries) == len(texts)
    assert all(binaries.values())


@pytest.mark.extended
@needs_ocloc
@pytest.mark.parametrize("name", ["float16 largest tile", "float16 attention", "bfloat16 matmul", "int8 conv"])
def test_intels_built_in_becomes_its_instruction(name, monkeypatch, tmp_path):
    """A misspelt built-in compiles too."""
    monkeypatch.setenv("IGC_ShaderDumpEnable", "1")
    monkeypatch.setenv("IGC_DumpToCustomDir", str(tmp_path))
    sources = ON_ANY_UNIT[name].scheduled(intel_target("opencl:dg2").gpu).sources
    (source,) = (each for each in sources if each.matrix_unit)
    ocloc.compile_all({name: source.text}, "dg2")
    assert any("dpas.8x8" in path.read_text() for path in tmp_path.glob("*.asm"))
