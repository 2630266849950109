"""Which intrinsics a target has. LLVM verifies the others too, and then ends the process when it compiles them."""

from __future__ import annotations

import re
from functools import cache

from tensorkiln.errors import CompilerError
from tensorkiln.targets import Target
from tensorkiln.targets.features import FEATURES

#: These need no feature.
_PORTABLE = (
    r"(abs|[su](min|max)|[su](add|sub)\.sat|ct(pop|lz|tz)|bswap|bitreverse|fsh[lr]|copysign|(min|max)(imum|num)"
    r"|vector\.reduce\.(add|mul|and|or|xor|[su]min|[su]max))\b"
)


@cache
def check_intrinsic(name: str, target: Target) -> None:
    def matches(pattern: str | None) -> bool:
        return pattern is not None and re.match(rf"llvm\.({pattern})", name) is not None

    if matches(_PORTABLE):
        return
    if not (features := [feature for feature, row in FEATURES.items() if matches(row.intrinsics)]):
        raise CompilerError(
            f"the intrinsic {name} is not listed in `targets.features`, so no target is known to have it"
        )
    if not any(map(target.has, features)):
        raise CompilerError(f"the intrinsic {name} needs {' or '.join(features)}, which the target {target.name} lacks")
