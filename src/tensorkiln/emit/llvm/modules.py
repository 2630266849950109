"""LLVM modules, and their partitioning for parallel compilation.

A function must be finished before it comes here, for its text is kept.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

import xxhash

from tensorkiln.emit.llvm.functions import FunctionWriter
from tensorkiln.emit.llvm.instructions import global_name, result_name
from tensorkiln.emit.llvm.intrinsics import check_intrinsic
from tensorkiln.kernel import Function
from tensorkiln.targets import Target

#: LLVM takes about 30 ms for this much text.
_PARTITION_CHARACTERS = 32_000
#: Each partition is one more object to link at every start, so they grow to this share of all the text so far.
_PARTITION_SHARE = 10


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
    definitions = {global_name(name): _define(function, target) for name, function in functions.items()}
    reached = list(definitions.values())
    for definition in reached:
        for callee in definition.callees:
            if callee.symbol not in definitions:
                definitions[callee.symbol] = callee
                reached.append(callee)
    return _text(definitions, definitions, target, inner_linkage="internal ")


class Partitioner:
    """Cuts a stream of functions into modules, to compile in parallel and link together.

    The cuts depend on the functions alone, so an artifact is the same on any number of cores.
    """

    def __init__(self, target: Target) -> None:
        self._target = target
        self._placed: dict[str, _Definition] = {}
        self._open: dict[str, _Definition] = {}
        self._open_characters = self._characters = 0

    @property
    def workers(self) -> int:
        """How many the text so far is worth, since a worker's start takes as long as two partitions."""
        return max(self._characters // (2 * _PARTITION_CHARACTERS), 1)

    def add(self, name: str, function: Function) -> Iterator[str]:
        """Exports a function under that name. Gives the modules that it and its callees have filled."""
        return self._place(global_name(name), _define(function, self._target))

    def flush(self) -> Iterator[str]:
        """Gives the last module, unless it is empty."""
        definitions, self._open, self._open_characters = self._open, {}, 0
        if definitions:
            # A later module may call an inner function too.
            yield _text(definitions, self._placed, self._target, inner_linkage="")

    def _place(self, symbol: str, definition: _Definition) -> Iterator[str]:
        self._placed[symbol] = definition
        for callee in definition.callees:
            if callee.symbol not in self._placed:
                yield from self._place(callee.symbol, callee)
        self._open[symbol] = definition
        self._open_characters += len(definition.rest)
        self._characters += len(definition.rest)
        if self._open_characters >= max(_PARTITION_CHARACTERS, self._characters // _PARTITION_SHARE):
            yield from self.flush()


def _text(own: Mapping[str, _Definition], whole: Mapping[str, _Definition], target: Target, inner_linkage: str) -> str:
    parts = [f'target triple = "{target.triple}"']
    for symbol, each in own.items():
        parts.append(f"define {inner_linkage if symbol == each.symbol else ''}{each.result} {symbol}{each.rest}")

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
