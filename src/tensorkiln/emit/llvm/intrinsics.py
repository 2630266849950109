"""Which intrinsics a target has. LLVM verifies the others too, and then ends the process when it compiles them."""

from __future__ import annotations

import re
from functools import cache

from tensorkiln.errors import CompilerError
from tensorkiln.targets import Target

# For each family of names, the features of which one is enough. The first match counts.
_FAMILIES = {
    r"(abs|[su](min|max)|[su](add|sub)\.sat|ct(pop|lz|tz)|bswap|bitreverse|fsh[lr]|copysign)(\.|$)": "sse2 neon",
    r"vector\.reduce\.(add|mul|and|or|xor|[su]min|[su]max)(\.|$)": "sse2 neon",
    r"(minimum|maximum|minnum|maxnum)(\.|$)": "sse2 neon",
    r"fma(\.|$)": "fma neon",
    r"x86\.sse2?\.": "sse2",
    r"x86\.s?sse3\.": "ssse3",
    r"x86\.sse4[12]\.": "sse4.2",
    r"x86\.avx2?\.(?!vpdp)": "avx2",
    r"x86\.avx512\.vpdp(busd|wssd)s?\.512$": "avx512vnni",
    r"x86\.avx512\.vpdp(busd|wssd)s?\.(128|256)$": "avx512vnni avxvnni",
    r"x86\.avx512\.(mask\.)?(rcp14|rsqrt14|scalef|getexp|getmant|range|reduce|rndscale|fixupimm|min|max)\.p": "avx512f",
    r"x86\.avx512\.(mask\.)?(permvar\.[sdh]|vpermi2var\.(p|[dq]\.|hi)|vpermilvar|pshuf\.b)": "avx512f",
    r"x86\.avx512\.(mask\.)?(pack|psad|pternlog|pmadd|pmul(h|\.hr)|pavg|pmov|cvtt?p[sd]2|ps(ll|rl|ra))": "avx512f",
    r"aarch64\.[gs]et\.fpcr$": "neon",
    r"aarch64\.neon\.[su]dot(\.|$)": "dotprod",
    r"aarch64\.neon\.(tb[lx]\d|f(recp|rsqrt)[es]|f(min|max)(nm)?[vp]?|fcvt[anmpz][su]|f?addp|[fsu]addv)(\.|$)": "neon",
    r"aarch64\.neon\.([su](mull|addl[pv]|qxtn|qadd|qsub|minv|maxv|abd|r?hadd)|sqxtun|sqr?dmulh)(\.|$)": "neon",
}


@cache
def check_intrinsic(name: str, target: Target) -> None:
    for family, features in _FAMILIES.items():
        if re.match(rf"llvm\.{family}", name):
            if not any(f"+{feature}" in target.features for feature in features.split()):
                needed = " or ".join(features.split())
                raise CompilerError(f"the intrinsic {name} needs {needed}, which the target {target.name} lacks")
            return
    raise CompilerError(f"the intrinsic {name} is not listed in {__name__}, so no target is known to have it")
