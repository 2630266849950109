"""OpenCL intrinsics, which a kernel calls by name: barriers, fp16 conversions, dot products, MMA and async copies.

A vector is passed and returned as an OpenCL vector.
"""

from __future__ import annotations

from string import Template
from typing import NamedTuple

from tensorkiln.targets.gpus import MatrixUnit


class Intrinsic(NamedTuple):
    #: The expression, with a field for each operand.
    call: str
    #: What must stand before a kernel that uses it, with no blank line, and among that kernel's attributes.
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

# Four unsigned bytes times four signed ones. Intel's compiler finds its instruction in the plain form. AMD's needs a
# built-in, which before RDNA 3 takes only signed bytes. Until Clang 15, `__has_builtin` ignored which GPU it was for.
_DOT_BYTES = """\
int dot_bytes(int a, int b, int sum) {
#if defined(__AMDGCN__) && __clang_major__ >= 15
#if __has_builtin(__builtin_amdgcn_sudot4)
    return __builtin_amdgcn_sudot4(false, a, true, b, sum, false);
#elif __has_builtin(__builtin_amdgcn_sdot4)
    uint offset = __builtin_amdgcn_sdot4(0x80808080, b, 0, false);
    return __builtin_amdgcn_sdot4(a ^ 0x80808080, b, sum, false) - offset;
#endif
#endif
#ifdef __opencl_c_integer_dot_product_input_4x8bit_packed
    return (uint)sum + dot_4x8packed_us_int(a, b);
#else
    int4 products = convert_int4(as_uchar4(a)) * convert_int4(as_char4(b));
    return (uint)sum + products.s0 + products.s1 + products.s2 + products.s3;
#endif
}"""
# A file that holds it may be run on another maker's device.
_DP4A = f"""\
#ifdef __NV_CL_C_VERSION
int dot_bytes(int a, int b, int sum) {{
    __asm__("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}}
#else
{_DOT_BYTES}
#endif"""

# Each byte of the codes, which is below 16, picks a byte of the table. `prmt` wants a nibble for each, below 8.
# With no such instruction, each bit of the codes halves the candidates, for the four bytes at once.
_LOOK_UP_BYTES = """\
uint look_up_bytes(uint4 table, uint codes) {
#if defined(__NV_CL_C_VERSION)
    uint nibbles, low, high;
    __asm__("prmt.b32 %0, %1, 0, 0x20;" : "=r"(nibbles) : "r"(codes | codes >> 4));
    __asm__("prmt.b32 %0, %1, %2, %3;" : "=r"(low) : "r"(table.s0), "r"(table.s1), "r"(nibbles & 0x7777));
    __asm__("prmt.b32 %0, %1, %2, %3;" : "=r"(high) : "r"(table.s2), "r"(table.s3), "r"(nibbles & 0x7777));
    __asm__("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(0x3210 | (nibbles >> 1 & 0x4444)));
    return low;
#elif defined(__AMDGCN__)
    uint low = __builtin_amdgcn_perm(table.s1, table.s0, codes & 0x07070707);
    uint high = __builtin_amdgcn_perm(table.s3, table.s2, codes & 0x07070707);
    return __builtin_amdgcn_perm(high, low, 0x03020100 | (codes >> 1 & 0x04040404));
#else
    uint16 entries = convert_uint16(as_uchar16(table)) * 0x01010101;
    uint4 masks = ((uint4)codes >> (uint4)(0, 1, 2, 3) & 0x01010101) * 255;
    uint8 eight = entries.lo ^ (masks.s3 & (entries.lo ^ entries.hi));
    uint4 four = eight.lo ^ (masks.s2 & (eight.lo ^ eight.hi));
    uint2 two = four.lo ^ (masks.s1 & (four.lo ^ four.hi));
    return two.lo ^ (masks.s0 & (two.lo ^ two.hi));
#endif
}"""

# OpenCL's own `prefetch` needs an address that is valid.
_PREFETCH = """\
void prefetch_line(__global char *address) {
#ifdef __NV_CL_C_VERSION
    __asm__ volatile("prefetch.global.L2 [%0];" :: "l"((ulong)address));
#endif
}"""

_MMA = Template("""\
${sum}4 $name(uint4 a, uint2 b, ${sum}4 c) {
    $sum w = c.s0, x = c.s1, y = c.s2, z = c.s3;
    __asm__ volatile("mma.sync.aligned.m16n8k$depth.row.col.$types "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+$r"(w), "+$r"(x), "+$r"(y), "+$r"(z) : "r"(a.s0), "r"(a.s1), "r"(a.s2), "r"(a.s3), "r"(b.s0), "r"(b.s1));
    return (${sum}4)(w, x, y, z);
}""")
# As an integer, a pointer to local memory is the address that PTX wants.
_LOAD_MATRICES = """\
uint4 NAME(__local char *row) {
    uint w, x, y, z;
    __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4FORM.shared.b16 {%0,%1,%2,%3}, [%4];"
        : "=r"(w), "=r"(x), "=r"(y), "=r"(z) : "r"((uint)(size_t)row) : "memory");
    return (uint4)(w, x, y, z);
}"""
_COPY = Template("""\
void $name(__local char *to, __global char *from, bool is_real, bool is_wanted) {
    __asm__ volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; "
        "@p cp.async.$cache.shared.global.L2::128B [%0], [%1], $nbytes, %2; }"
        :: "r"((uint)(size_t)to), "l"((ulong)from), "r"(is_real ? $nbytes : 0), "r"((int)is_wanted) : "memory");
}""")
_PACK = Template("""\
uint $name(float2 pair) {
    uint packed;
    __asm__("cvt.rn.${type}x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(pair.s1), "f"(pair.s0));
    return packed;
}""")
# Four bytes become two pairs of `(1024 + byte + shift) * scale + minimum`. The other operands are pairs in fp16.
_DEQUANTIZE = """\
uint2 dequantize_float16(uint bytes, uint shift, uint scale, uint minimum) {
    uint low, high;
    __asm__("prmt.b32 %0, %1, 0x64, 0x4140;" : "=r"(low) : "r"(bytes));
    __asm__("prmt.b32 %0, %1, 0x64, 0x4342;" : "=r"(high) : "r"(bytes));
    __asm__("add.rn.f16x2 %0, %0, %2; add.rn.f16x2 %1, %1, %2;" : "+r"(low), "+r"(high) : "r"(shift));
    __asm__("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(low) : "r"(scale), "r"(minimum));
    __asm__("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(high) : "r"(scale), "r"(minimum));
    return (uint2)(low, high);
}"""
_SHUFFLE_XOR = """\
float shuffle_xor(float x, int distance) {
    __asm__ volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+f"(x) : "r"(distance));
    return x;
}"""
_FAST_EXP2 = """\
float fast_exp2(float x) {
    __asm__("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}"""
_CLOSE_COPIES = """#define close_copies() __asm__ volatile("cp.async.commit_group;" ::: "memory")"""
_AWAIT_COPIES = """#define await_copies(but) __asm__ volatile("cp.async.wait_group " #but ";" ::: "memory")"""

#: For each type of operand: Intel's name for the product, and the type of its sums.
_DPAS = {
    "float16": ("f16_f16_matrix_mad_k16", "float8"),
    "bfloat16": ("bf16_bf16_matrix_mad_k16", "float8"),
    "int8": ("u8_i8_matrix_mad_k32", "int8"),
}

_WMMA_FLOATS = Template("""\
float8 $name(int$words a, int$words b, float8 c) {
    return __builtin_amdgcn_wmma_f32_16x16x16_${type}_$suffix(as_$elements(a), as_$elements(b), c);
}""")
# An instruction takes 16 steps of any type. Here the first operand is the signed one.
_WMMA_BYTES = Template("""\
int8 $name(int$words a, int$words b, int8 c) {
    c = __builtin_amdgcn_wmma_i32_16x16x16_iu8_$suffix(true, a.lo, false, b.lo, c, false);
    return __builtin_amdgcn_wmma_i32_16x16x16_iu8_$suffix(true, a.hi, false, b.hi, c, false);
}""")
_FP16 = "#pragma OPENCL EXTENSION cl_khr_fp16 : enable\n"


def _mma(operand: str, depth: int, types: str) -> dict[str, Intrinsic]:
    name, (sums, register) = f"mma_{operand}", ("int", "r") if types.startswith("s32") else ("float", "f")
    definition = _MMA.substitute(name=name, depth=depth, types=types, sum=sums, r=register)
    return {name: Intrinsic(f"{name}({{}}, {{}}, {{}})", definition, matrix_unit="mma")}


def _copy(nbytes: int, cache: str) -> dict[str, Intrinsic]:
    name = f"start_copy_{nbytes}"
    definition = _COPY.substitute(name=name, nbytes=nbytes, cache=cache)
    return {name: Intrinsic(f"{name}({{}}, {{}}, {{}}, {{}})", definition, matrix_unit="mma")}


def _pack(operand: str, type: str) -> dict[str, Intrinsic]:
    name = f"pack_{operand}"
    return {name: Intrinsic(f"{name}({{}})", _PACK.substitute(name=name, type=type), matrix_unit="mma")}


def _load_matrices(name: str, form: str) -> Intrinsic:
    return Intrinsic(f"{name}({{}})", _LOAD_MATRICES.replace("NAME", name).replace("FORM", form), matrix_unit="mma")


def _dpas(unit: MatrixUnit, items: int, left: str) -> dict[str, Intrinsic]:
    intrinsics = {}
    for operand, (product, sums) in _DPAS.items():
        name, a = f"intel_sub_group_{product}", "u" * (operand == "int8") + left
        prototype = f"{sums} __attribute__((overloadable)) {name}({a} a, int8 b, {sums} c);"
        call = f"{name}(as_{a}({{}}), {{}}, {{}})"
        intrinsics[f"{unit}_{operand}"] = Intrinsic(call, prototype, f"intel_reqd_sub_group_size({items})", unit)
    return intrinsics


def _wmma(unit: MatrixUnit, words: int, suffix: str) -> dict[str, Intrinsic]:
    def form(operand: str, template: Template, preface: str = "", **types: str) -> dict[str, Intrinsic]:
        name = f"{unit}_{operand}"
        definition = preface + template.substitute(types, name=name, words=words, suffix=suffix)
        return {name: Intrinsic(f"{name}({{}}, {{}}, {{}})", definition, matrix_unit=unit)}

    return {
        **form("float16", _WMMA_FLOATS, _FP16, type="f16", elements=f"half{2 * words}"),
        **form("bfloat16", _WMMA_FLOATS, type="bf16", elements=f"short{2 * words}"),
        **form("int8", _WMMA_BYTES),
    }


INTRINSICS = {
    "item": Intrinsic("get_local_id(0)"),
    "barrier": Intrinsic("barrier(CLK_LOCAL_MEM_FENCE)"),
    "widen_half": Intrinsic("widen_half({})", _UPCAST),
    "round_to_half": Intrinsic("round_to_half({})", _DOWNCAST),
    "fmax": Intrinsic("fmax({}, {})"),
    "prefetch": Intrinsic("prefetch_line({})", _PREFETCH),
    "dot_bytes": Intrinsic("dot_bytes({}, {}, {})", _DOT_BYTES),
    "dp4a": Intrinsic("dot_bytes({}, {}, {})", _DP4A),
    "look_up_bytes": Intrinsic("look_up_bytes({}, {})", _LOOK_UP_BYTES),
    **_mma("float16", 16, "f32.f16.f16.f32"),
    **_mma("bfloat16", 16, "f32.bf16.bf16.f32"),
    **_mma("tf32", 8, "f32.tf32.tf32.f32"),
    **_mma("int8", 32, "s32.u8.s8.s32"),
    **_pack("float16", "f16"),
    **_pack("bfloat16", "bf16"),
    "dequantize_float16": Intrinsic("dequantize_float16({}, {}, {}, {})", _DEQUANTIZE, matrix_unit="mma"),
    "shuffle_xor": Intrinsic("shuffle_xor({}, {})", _SHUFFLE_XOR, matrix_unit="mma"),
    "fast_exp2": Intrinsic("fast_exp2({})", _FAST_EXP2, matrix_unit="mma"),
    "load_matrices": _load_matrices("load_matrices", ""),
    "load_transposed": _load_matrices("load_transposed", ".trans"),
    **_copy(4, "ca"),
    **_copy(8, "ca"),
    # Only the widest can bypass L1.
    **_copy(16, "cg"),
    "close_copies": Intrinsic("close_copies()", _CLOSE_COPIES, matrix_unit="mma"),
    "await_copies": Intrinsic("await_copies({})", _AWAIT_COPIES, matrix_unit="mma"),
    **_dpas("dpas8", 8, "int8"),
    **_dpas("dpas16", 16, "short8"),
    **_wmma("wmma11", 8, "w32"),
    **_wmma("wmma12", 4, "w32_gfx12"),
}
