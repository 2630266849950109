"""Gathering functions into a module. A function must be finished before it comes here, for its text is kept."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

import xxhash

from tensorkiln.emit.llvm.functions import FunctionWriter
from tensorkiln.emit.llvm.intrinsics import check_intrinsic
from tensorkiln.emit.llvm.syntax import global_name, result_name
from tensorkiln.kernel import Function
from tensorkiln.targets import Target


class _Definition(NamedTuple):
    """A function's text, which holds no name of its own."""

    result: str
    rest: str
    fingerprint: str
    callees: tuple[_Definition, ...]
    externals: tuple[str, ...]
    name: str

    @property
    def symbol(self) -> str:
        return f"@local.{self.fingerprint}"


_definitions: WeakKeyDictionary[Function, tuple[Target, _Definition]] = WeakKeyDictionary()


def fingerprint(function: Function, target: Target) -> str:
    """Equal for functions that are alike, whatever their names and those of the functions that they hold."""
    return _define(function, target).fingerprint


def module_text(functions: Mapping[str, Function], target: Target) -> str:
    """A module that exports the functions under these names, and holds one copy of each that they reach."""
    exported = {name: _define(function, target) for name, function in functions.items()}
    parts = [f'target triple = "{target.triple}"']
    parts += [f"define {each.result} {global_name(name)}{each.rest}" for name, each in exported.items()]

    internal: dict[str, _Definition] = {}
    externals: dict[str, None] = {}
    reached = list(exported.values())
    for definition in reached:
        externals |= dict.fromkeys(definition.externals)
        for callee in definition.callees:
            if callee.symbol not in internal:
                internal[callee.symbol] = callee
                reached.append(callee)
    parts += [f"define internal {each.result} {symbol}{each.rest}" for symbol, each in internal.items()]
    # A call spells out its own signature, so a declaration needs none. LLVM declares its intrinsics itself.
    imported = [name for name in externals if name not in exported]
    parts += [f"declare void {global_name(name)}()" for name in imported]

    bits = 8 * target.vector_bytes
    widths = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
    parts += [f'attributes #0 = {{ noinline nounwind "no-builtins" {widths} }}', "!0 = !{}\n"]
    # Only now do inner functions get their names, which `perf` shows, so that fingerprints hold none.
    names = {symbol: global_name(f"{each.name}.{each.fingerprint[:8]}") for symbol, each in internal.items()}
    return re.sub(r"@local\.[0-9a-f]{32}", lambda match: names[match[0]], "\n\n".join(parts))


def _define(function: Function, target: Target) -> _Definition:
    known = _definitions.get(function)
    if known is not None and known[0] == target:
        return known[1]
    callees: dict[str, _Definition] = {}
    externals: dict[str, None] = {}

    def symbol_of(callee: Function | str) -> str:
        if isinstance(callee, str):
            if callee.startswith("llvm."):
                check_intrinsic(callee, target)
            else:
                externals[callee] = None
            return global_name(callee)
        definition = _define(callee, target)
        callees[definition.symbol] = definition
        return definition.symbol

    result, rest = result_name(function.result), FunctionWriter(function, target, symbol_of).write()
    digest = xxhash.xxh3_128_hexdigest((result + rest).encode())
    definition = _Definition(result, rest, digest, tuple(callees.values()), tuple(externals), function.name)
    _definitions[function] = target, definition
    return definition
