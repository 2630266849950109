"""`PRETEND_TARGET`: runs the tests as on a CPU with AVX-512 or VNNI, on one that has only AVX2.

Every choice is the pretended target's, down to LLVM's text. That text is then compiled for the real CPU, so LLVM cuts
the wide vectors in two, and plain arithmetic stands in for the instructions that the CPU lacks. This shows whether
results are right, and nothing of speed. Other processes see the real CPU.
"""

import re

from tensorkiln import targets
from tensorkiln.emit.llvm import driver
from tensorkiln.targets import detection


def pretend(name):
    real, request = targets.host(), driver._request
    features = detection._cpu_features() | {feature[1:] for feature in targets.named(name).features}

    def compile_for_real(module):
        text, target = module.text, module.target
        if module.as_assembly or not targets.can_run(target) or set(target.features) <= set(real.features):
            return request(module)
        text = text.replace("@llvm.x86.avx512.", "@stand_in.") + _stand_ins(text)
        return request(module._replace(text=text, target=real))

    driver._request = compile_for_real
    detection._cpu_features = lambda: features
    targets.host.cache_clear()


def _stand_ins(text):
    return "".join(_DEFINITIONS[name] for name in sorted(set(re.findall(r"@llvm\.x86\.avx512\.([\w.]+)", text))))


def _sums_of_products(group, lanes, a, b):
    """Lines that leave in `%sums` the sum of each so many neighbouring products. An operand is `(widening, type)`."""
    wide, sums = f"<{group * lanes} x i32>", f"<{lanes} x i32>"
    lines = [f"%wide_{x} = {how} <{group * lanes} x {type}> %{x} to {wide}" for x, (how, type) in (("a", a), ("b", b))]
    lines.append(f"%products = mul {wide} %wide_a, %wide_b")
    total = "zeroinitializer"
    for place in range(group):
        picks = ", ".join(f"i32 {group * lane + place}" for lane in range(lanes))
        lines.append(f"%term{place} = shufflevector {wide} %products, {wide} poison, {sums} <{picks}>")
        partial = "%sums" if place == group - 1 else f"%sums{place}"
        lines.append(f"{partial} = add {sums} {total}, %term{place}")
        total = partial
    return "\n".join(lines)


def _dot_product(name, lanes, a, b):
    group = 32 // int(a[1][1:])
    sums, codes = f"<{lanes} x i32>", f"<{group * lanes} x {a[1]}>"
    return f"""
define internal {sums} @stand_in.{name}.{32 * lanes}({sums} %before, {codes} %a, {codes} %b) nounwind {{
  {_sums_of_products(group, lanes, a, b)}
  %after = add {sums} %before, %sums
  ret {sums} %after
}}"""


_MULTIPLY_WORDS = f"""
define internal <16 x i32> @stand_in.pmaddw.d.512(<32 x i16> %a, <32 x i16> %b) nounwind {{
  {_sums_of_products(2, 16, ("sext", "i16"), ("sext", "i16"))}
  ret <16 x i32> %sums
}}"""

_MULTIPLY_BYTES = f"""
define internal <32 x i16> @stand_in.pmaddubs.w.512(<64 x i8> %a, <64 x i8> %b) nounwind {{
  {_sums_of_products(2, 32, ("zext", "i8"), ("sext", "i8"))}
  %below = call <32 x i32> @llvm.smin(<32 x i32> %sums, <32 x i32> splat (i32 32767))
  %within = call <32 x i32> @llvm.smax(<32 x i32> %below, <32 x i32> splat (i32 -32768))
  %saturated = trunc <32 x i32> %within to <32 x i16>
  ret <32 x i16> %saturated
}}"""

_LOOK_UP = """
define internal <16 x float> @stand_in.vpermi2var.ps.512(
    <16 x float> %low, <16 x i32> %index, <16 x float> %high) nounwind {
  %table = alloca <16 x float>, i32 2
  %second = getelementptr <16 x float>, ptr %table, i32 1
  store <16 x float> %low, ptr %table
  store <16 x float> %high, ptr %second
  %entry = and <16 x i32> %index, splat (i32 31)
  %places = getelementptr float, ptr %table, <16 x i32> %entry
  %found = call <16 x float> @llvm.masked.gather(<16 x ptr> %places, <16 x i1> splat (i1 true), <16 x float> poison)
  ret <16 x float> %found
}"""

# In double precision, so that the result is rounded once. An infinite exponent overrules even a NaN in `x`.
_SCALE = """
define internal <16 x float> @stand_in.mask.scalef.ps.512(
    <16 x float> %x, <16 x float> %exponent, <16 x float> %unmasked, i16 %mask, i32 %rounding) nounwind {
  %floor = call <16 x float> @llvm.floor(<16 x float> %exponent)
  %below = call <16 x float> @llvm.minnum(<16 x float> %floor, <16 x float> splat (float 512.0))
  %within = call <16 x float> @llvm.maxnum(<16 x float> %below, <16 x float> splat (float -512.0))
  %whole = fptosi <16 x float> %within to <16 x i64>
  %biased = add <16 x i64> %whole, splat (i64 1023)
  %bits = shl <16 x i64> %biased, splat (i64 52)
  %power = bitcast <16 x i64> %bits to <16 x double>
  %wide = fpext <16 x float> %x to <16 x double>
  %product = fmul <16 x double> %wide, %power
  %scaled = fptrunc <16 x double> %product to <16 x float>
  %size = call <16 x float> @llvm.fabs(<16 x float> %exponent)
  %is_finite = fcmp olt <16 x float> %size, splat (float 0x7FF0000000000000)
  %limit = call <16 x float> @llvm.maximum(<16 x float> %exponent, <16 x float> zeroinitializer)
  %is_nan = fcmp uno <16 x float> %x, %x
  %factor = select <16 x i1> %is_nan, <16 x float> splat (float 1.0), <16 x float> %x
  %extreme = fmul <16 x float> %factor, %limit
  %result = select <16 x i1> %is_finite, <16 x float> %scaled, <16 x float> %extreme
  ret <16 x float> %result
}"""

_DEFINITIONS = {
    **{f"vpdpbusd.{32 * n}": _dot_product("vpdpbusd", n, ("zext", "i8"), ("sext", "i8")) for n in (8, 16)},
    **{f"vpdpwssd.{32 * n}": _dot_product("vpdpwssd", n, ("sext", "i16"), ("sext", "i16")) for n in (8, 16)},
    "pmaddw.d.512": _MULTIPLY_WORDS,
    "pmaddubs.w.512": _MULTIPLY_BYTES,
    "vpermi2var.ps.512": _LOOK_UP,
    "mask.scalef.ps.512": _SCALE,
}
