"""What AMD's and Intel's compilers make of the products, and which matrix unit a device is taken to have."""

import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from tensorkiln import ops
from tensorkiln.dtypes import BFLOAT16, FLOAT16, INT8, UINT8
from tensorkiln.emit import ocloc
from tensorkiln.emit.opencl.intrinsics import INTRINSICS
from tensorkiln.ops.quantized.blocks import block_matmul
from tensorkiln.ops.quantized.formats import FORMATS
from tensorkiln.ops.quantized.matmul import IntegerMatMul
from tensorkiln.runtime.opencl import discovery
from tensorkiln.runtime.opencl.code import PARAGRAPH
from tensorkiln.targets.gpus import intel_target
from tests.library.cpu.test_blocks import weight
from tests.library.gpu.direct import Scheduled
from tests.library.gpu.kernel_cases import ONE_CORE, attend, conv, integer_conv, weights

CLANG = shutil.which("clang-19")
needs_clang = pytest.mark.skipif(not CLANG, reason="needs clang-19")
needs_ocloc = pytest.mark.skipif(not shutil.which("ocloc"), reason="needs Intel's ocloc")

RADEON = replace(ONE_CORE, vendor="amd", lanes=6144, local_bytes=64 << 10, max_items=256)

#: Large enough for the largest tiles, which take the most registers. Each name begins with its type.
PRODUCTS = {
    "f16 matmul": (ops.matmul, (FLOAT16, (4096, 4096)), (FLOAT16, (4096, 4096))),
    "f16 conv": (conv(256, 64, 3, 3, dtype=FLOAT16.numpy), (FLOAT16, (32, 64, 56, "n"))),
    "f16 attention": (attend, *[(FLOAT16, (32, 1024, 128))] * 3),
    "bf16 matmul": (lambda a: ops.matmul(a, weights(256, 1024, dtype=BFLOAT16.numpy)), (BFLOAT16, (8192, 256))),
    "iu8 matmul": (lambda a: ops.apply(IntegerMatMul(), a, weights(256, 1024, dtype=INT8.numpy)), (UINT8, (8192, 256))),
    "iu8 conv": (integer_conv(256, 64, 3, 3), (UINT8, (32, 64, 56, 56))),
}


def text_of(name, gpu):
    scheduled = Scheduled(*PRODUCTS[name], gpu=gpu)
    return scheduled.sources[scheduled.kinds.index(name.split()[1])].text


def amd_assembly(text, processor):
    command = [CLANG, "-x", "cl", "-cl-std=CL1.2", "-target", "amdgcn-amd-amdhsa", f"-mcpu={processor}", "-nogpulib"]
    command += ["-include", Path(__file__).with_name("amdgcn.h"), "-O3", "-S", "-o", "-", "-"]
    ended = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    assert not ended.returncode, ended.stderr[:2000]
    assert "s_swappc" not in ended.stdout, "amdgcn.h lacks a function"
    assert re.findall(r"\.(?:vgpr_spill_count|private_segment_fixed_size): +(\d+)", ended.stdout) == ["0", "0"]
    return ended.stdout


@pytest.mark.extended
@needs_clang
@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize(("processor", "unit"), [("gfx1100", "wmma11"), ("gfx1201", "wmma12")])
def test_a_product_uses_wmma_and_spills_nothing(name, processor, unit):
    assembly = amd_assembly(text_of(name, replace(RADEON, matrix_unit=unit)), processor)
    assert set(re.findall(r"v_wmma_.32_16x16x16_(\w+)", assembly)) == {name.split()[0]}
    assert ".wavefront_size: 32" in assembly


@pytest.mark.extended
@needs_clang
@pytest.mark.parametrize(
    ("processor", "instruction"), [("gfx1100", "v_dot4_i32_iu8"), ("gfx1030", "v_dot4c?_i32_i8"), ("gfx1010", "v_mad")]
)
def test_amds_packed_dot_products(processor, instruction):
    assert re.search(instruction, amd_assembly(text_of("iu8 matmul", RADEON), processor))


@pytest.mark.extended
@needs_ocloc
@pytest.mark.parametrize(
    ("gpu", "name", "instruction"),
    [
        ("tgllp", "iu8 matmul", r"dp4a .*"),
        ("dg2", "iu8 matmul", r"dpas\.8x8 .*:b .*:ub "),
        ("dg2", "bf16 matmul", r"dpas\.8x8 .*:bf "),
        ("pvc", "iu8 conv", r"dpas\.8x8 \(16.*:b .*:ub "),
    ],
)
def test_intels_instructions_for_each_type(gpu, name, instruction, monkeypatch, tmp_path):
    monkeypatch.setenv("IGC_ShaderDumpEnable", "1")
    monkeypatch.setenv("IGC_DumpToCustomDir", str(tmp_path))
    ocloc.compile_all({name: text_of(name, intel_target(f"opencl:{gpu}").gpu)}, gpu)
    (assembly,) = (path.read_text() for path in tmp_path.glob("*.asm"))
    assert re.search(instruction, assembly)
    assert "spill size" not in assembly


@pytest.mark.parametrize(
    ("name", "unit"),
    [
        ("gfx1100", "wmma11"),
        ("gfx1151", "wmma11"),
        ("gfx1201", "wmma12"),
        ("gfx1030", None),
        ("gfx1250", None),
        ("gfx90a:sramecc+:xnack-", None),
        ("AMD Radeon RX 7900 XTX (radeonsi, navi31, LLVM 19.1.7)", None),
    ],
)
def test_which_of_amds_gpus_have_wmma(name, unit):
    assert discovery.claimed_matrix_unit(SimpleNamespace(name=name, native=SimpleNamespace(extensions=""))) == unit


def test_each_definition_is_one_paragraph_as_a_bundle_needs():
    assert not [name for name, each in INTRINSICS.items() if PARAGRAPH.decode() in each.definition]


def gemv_text(name, gpu):
    return Scheduled(lambda x: block_matmul(x, weight(FORMATS[name], 4096, 4096)), (1, 4096), gpu=gpu).sources[0].text


@pytest.mark.extended
@needs_clang
def test_a_gemv_by_block_weights_on_amd():
    assert {"v_dot4_i32_iu8", "v_perm_b32"} <= set(amd_assembly(gemv_text("iq4_xs", RADEON), "gfx1100").split())


@pytest.mark.extended
@needs_ocloc
def test_a_gemv_by_block_weights_on_intel(monkeypatch, tmp_path):
    monkeypatch.setenv("IGC_ShaderDumpEnable", "1")
    monkeypatch.setenv("IGC_DumpToCustomDir", str(tmp_path))
    ocloc.compile_all({"gemv": gemv_text("q6_k", intel_target("opencl:dg2").gpu)}, "dg2")
    (assembly,) = (path.read_text() for path in tmp_path.glob("*.asm"))
    assert "dp4a" in assembly
    assert "spill size" not in assembly
