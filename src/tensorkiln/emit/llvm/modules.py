"""LLVM modules, and their partitioning for parallel compilation.

A function must be finished before it comes here, for its text is kept.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

import xxhash

from tensorkiln.emit.llvm.functions import FunctionWriter
from tensorkiln.emit.llvm.instructions import global_name, result_name
from tensorkiln.emit.llvm.intrinsics import check_intrinsic
from tensorkiln.kernel import Function
from tensorkiln.targets import Target

#: LLVM takes about 50 ms for this much text. Each partition is one more object to link at every start.
_PARTITION_CHARACTERS, _MAX_PARTITIONS = 64_000, 16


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
    definitions = _reached(functions, target)
    return _text(definitions, definitions, target)


def split_module(functions: Mapping[str, Function], target: Target) -> list[str]:
    """The same as modules to compile in parallel and link together, the largest first.

    The cut depends on the functions alone, so an artifact is the same on any number of cores.
    """
    definitions = _reached(functions, target)
    total = sum(len(each.rest) for each in definitions.values())
    count = min(max(1, total // _PARTITION_CHARACTERS), _MAX_PARTITIONS, len(definitions))
    sizes, home = [0] * count, {}
    for symbol in sorted(definitions, key=lambda symbol: -len(definitions[symbol].rest)):
        home[symbol] = smallest = sizes.index(min(sizes))
        sizes[smallest] += len(definitions[symbol].rest)
    return [
        _text({symbol: each for symbol, each in definitions.items() if home[symbol] == partition}, definitions, target)
        for partition in sorted(range(count), key=lambda partition: -sizes[partition])
    ]


def _reached(functions: Mapping[str, Function], target: Target) -> dict[str, _Definition]:
    """The functions and all that they call, by symbol."""
    definitions = {global_name(name): _define(function, target) for name, function in functions.items()}
    reached = list(definitions.values())
    for definition in reached:
        for callee in definition.callees:
            if callee.symbol not in definitions:
                definitions[callee.symbol] = callee
                reached.append(callee)
    return definitions


def _text(own: Mapping[str, _Definition], whole: Mapping[str, _Definition], target: Target) -> str:
    """The module of one partition. An inner function is internal unless another partition calls it."""
    shared = {callee.symbol for symbol, each in whole.items() if symbol not in own for callee in each.callees}
    parts = [f'target triple = "{target.triple}"']
    for symbol, each in own.items():
        linkage = "internal " if symbol == each.symbol and symbol not in shared else ""
        parts.append(f"define {linkage}{each.result} {symbol}{each.rest}")

    # A call spells out its own signature, so a declaration needs none. LLVM declares its intrinsics itself.
    called = [global_name(name) for each in own.values() for name in each.externals]
    called += [callee.symbol for each in own.values() for callee in each.callees]
    parts += [f"declare void {symbol}()" for symbol in dict.fromkeys(called) if symbol not in own]

    bits = 8 * target.vector_bytes
    widths = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
    parts += [f'attributes #0 = {{ noinline nounwind "no-builtins" {widths} }}', "!0 = !{}\n"]

    # Only now do inner functions get their names, which `perf` shows, so that fingerprints hold none.
    def named(symbol: re.Match[str]) -> str:
        return global_name(f"{whole[symbol[0]].name}.{whole[symbol[0]].fingerprint[:8]}")

    return re.sub(r"@local\.[0-9a-f]{32}", named, "\n\n".join(parts))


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
