"""OpenCL intrinsics, which a kernel calls by name: barriers, fp16 conversions, MMA and asynchronous copies.

A vector is passed and returned as an OpenCL vector.
"""

from __future__ import annotations

from typing import NamedTuple

from tensorkiln.targets.gpus import MatrixUnit


class Intrinsic(NamedTuple):
    #: The expression, with a field for each operand.
    call: str
    #: What must stand before a kernel that uses it, and among that kernel's attributes.
    definition: str = ""
    attribute: str = ""
    matrix_unit: MatrixUnit | None = None


_UPCAST = """float widen_half(ushort bits) { return vload_half(0, (__private half *)&bits); }"""
_DOWNCAST = """\
ushort round_to_half(float x) {
    ushort bits;
    vstore_half_rte(x, 0, (__private half *)&bits);
    return bits;
}"""

_MMA = """\
float4 mma(uint4 a, uint2 b, float4 c) {
    float w = c.s0, x = c.s1, y = c.s2, z = c.s3;
    __asm__ volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(w), "+f"(x), "+f"(y), "+f"(z) : "r"(a.s0), "r"(a.s1), "r"(a.s2), "r"(a.s3), "r"(b.s0), "r"(b.s1));
    return (float4)(w, x, y, z);
}"""
# As an integer, a pointer to local memory is the address that PTX wants.
_LOAD_MATRICES = """\
uint4 NAME(__local char *row) {
    uint w, x, y, z;
    __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4FORM.shared.b16 {%0,%1,%2,%3}, [%4];"
        : "=r"(w), "=r"(x), "=r"(y), "=r"(z) : "r"((uint)(size_t)row) : "memory");
    return (uint4)(w, x, y, z);
}"""
_COPY = """\
void start_copy(__local char *to, __global char *from, bool is_real) {
    __asm__ volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 16, %2;"
        :: "r"((uint)(size_t)to), "l"((ulong)from), "r"(is_real ? 16 : 0) : "memory");
}"""
_CLOSE_COPIES = """#define close_copies() __asm__ volatile("cp.async.commit_group;" ::: "memory")"""
_AWAIT_COPIES = """#define await_copies(but) __asm__ volatile("cp.async.wait_group " #but ";" ::: "memory")"""

_DPAS = "intel_sub_group_f16_f16_matrix_mad_k16"


def _load_matrices(name: str, form: str) -> Intrinsic:
    return Intrinsic(f"{name}({{}})", _LOAD_MATRICES.replace("NAME", name).replace("FORM", form), matrix_unit="mma")


def _dpas(unit: MatrixUnit, items: int, left: str) -> Intrinsic:
    prototype = f"float8 __attribute__((overloadable)) {_DPAS}({left} a, int8 b, float8 c);"
    return Intrinsic(f"{_DPAS}({{}}, {{}}, {{}})", prototype, f"intel_reqd_sub_group_size({items})", unit)


INTRINSICS = {
    "item": Intrinsic("get_local_id(0)"),
    "barrier": Intrinsic("barrier(CLK_LOCAL_MEM_FENCE)"),
    "widen_half": Intrinsic("widen_half({})", _UPCAST),
    "round_to_half": Intrinsic("round_to_half({})", _DOWNCAST),
    "mma": Intrinsic("mma({}, {}, {})", _MMA, matrix_unit="mma"),
    "load_matrices": _load_matrices("load_matrices", ""),
    "load_transposed": _load_matrices("load_transposed", ".trans"),
    "start_copy": Intrinsic("start_copy({}, {}, {})", _COPY, matrix_unit="mma"),
    "close_copies": Intrinsic("close_copies()", _CLOSE_COPIES, matrix_unit="mma"),
    "await_copies": Intrinsic("await_copies({})", _AWAIT_COPIES, matrix_unit="mma"),
    "dpas8": _dpas("dpas8", 8, "int8"),
    "dpas16": _dpas("dpas16", 16, "short8"),
}
