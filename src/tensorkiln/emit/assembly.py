"""Putting one target's part of an artifact together: its kernels, its host program and its weights."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from functools import cache

from xxhash import xxh32_hexdigest

from tensorkiln.emit.llvm import compile_library, compile_module, fingerprint, module_text
from tensorkiln.errors import CompilerError
from tensorkiln.host.dispatching import support_functions
from tensorkiln.host.lowering import HostCode, lower
from tensorkiln.host.pool import pool_functions
from tensorkiln.host.ports import describe_port
from tensorkiln.host.program import Launch, Program
from tensorkiln.host.segments import walk
from tensorkiln.host.verifier import verify
from tensorkiln.kernel import Buffer, Function
from tensorkiln.runtime import abi
from tensorkiln.runtime.artifact import Json, Variant, Weight
from tensorkiln.targets import Target


def assemble(program: Program, target: Target) -> Variant:
    """Compile a program. `runtime.abi` says how to run the result."""
    verify(program)
    kernels, symbols = distinct_kernels(program, target)
    host = lower(program, symbols, target)
    # The host function only evaluates sizes and calls the support, so optimising it would gain nothing.
    objects = [_support(target), compile_module({abi.RUN: host.run}, target, optimize=False)]
    if kernels:
        objects.append(compile_module(kernels, target))
    return _variant(program, target, host, objects)


def assemble_as_one(
    program: Program, target: Target, exported: Iterable[str], prefix: str
) -> tuple[Variant, dict[str, str]]:
    """Compile a program into one object that can be linked beside other models'. Gives the exports' new names too.

    Those hold a digest of the program, so that a header from another compilation fails to link.
    """
    verify(program)
    kernels, symbols = distinct_kernels(program, target)
    host = lower(program, symbols, target)
    text = module_text(support_functions(target) | pool_functions(target) | kernels | {abi.RUN: host.run}, target)
    digest = xxh32_hexdigest(text.encode() + host.image.tobytes())
    names = {symbol: f"{prefix}_{digest}_{symbol}" for symbol in exported}
    return _variant(program, target, host, [compile_library(text, target, names)]), names


def _variant(program: Program, target: Target, host: HostCode, objects: list[bytes]) -> Variant:
    weights = [Weight(_constant_bytes(buffer), program.weights[buffer]) for buffer in host.weights]
    return Variant(target.name, objects, host.description, [*weights, Weight.of(host.image)])


def manifest(program: Program, metadata: dict[str, str]) -> Json:
    """What is true of a model on every target."""
    return {
        "inputs": list(map(describe_port, program.inputs)),
        "outputs": list(map(describe_port, program.outputs)),
        "metadata": metadata,
    }


def distinct_kernels(program: Program, target: Target) -> tuple[dict[str, Function], dict[Launch, str]]:
    """One function for each set of kernels that are alike, by its symbol, and the symbol that each launch calls."""
    kernels: dict[str, Function] = {}
    symbols: dict[Launch, str] = {}
    by_fingerprint: dict[str, str] = {}
    namesakes: Counter[str] = Counter()
    for step in walk(program.steps):
        if isinstance(step, Launch):
            function = step.kernel.function
            key = fingerprint(function, target)
            if key not in by_fingerprint:
                name = re.sub(r"[^A-Za-z0-9]+", "_", function.name).strip("_")[:80]
                by_fingerprint[key] = f"kiln_{name}_{namesakes[name]}"
                kernels[by_fingerprint[key]] = function
                namesakes[name] += 1
            symbols[step] = by_fingerprint[key]
    return kernels, symbols


@cache
def _support(target: Target) -> bytes:
    return compile_module(support_functions(target) | pool_functions(target), target)


def _constant_bytes(weight: Buffer) -> int:
    if not isinstance(weight.nbytes, int):
        raise CompilerError(f"the weight '{weight.name}' has {weight.count} elements, which is not a constant")
    return weight.nbytes
