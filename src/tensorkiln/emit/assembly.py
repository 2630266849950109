"""Assembling one target's variant of an artifact: its kernels, its host program and its weights."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from xxhash import xxh32_hexdigest

from tensorkiln.emit import ocloc, opencl
from tensorkiln.emit.llvm import Module, compile_library, compile_modules, fingerprint, module_text, split_module
from tensorkiln.errors import CompilerError, DeviceError
from tensorkiln.host.cpu_dispatch import support_functions
from tensorkiln.host.lowering import HostCode, lower, lower_for_device
from tensorkiln.host.memory_plan import walk
from tensorkiln.host.opencl_dispatch import opencl_support_functions
from tensorkiln.host.pool import pool_functions
from tensorkiln.host.ports import describe_port
from tensorkiln.host.program import Launch, Program
from tensorkiln.host.verifier import verify
from tensorkiln.kernel import Buffer, Function
from tensorkiln.runtime import abi
from tensorkiln.runtime.artifact.format import Variant, Weight
from tensorkiln.runtime.artifact.program import Manifest, OpenCLInfo
from tensorkiln.runtime.opencl.variants import OFFLINE, SOURCE, with_binaries
from tensorkiln.targets import Gpu, Target, gpus

Code = TypeVar("Code")
#: Makes functions that are the same for every model.
Support = Callable[[Target], dict[str, Function]]

_compiled_support: dict[tuple[Support, Target], bytes] = {}


def assemble(program: Program, target: Target) -> Variant:
    """Compile a program. `runtime.abi` says how to run the result."""
    verify(program)
    if target.gpu:
        return _assemble_for_device(program, target, target.gpu)
    kernels, symbols = distinct_kernels(program, target)
    host = lower(program, symbols, target)
    return _variant(program, target, host, _objects(_support, host, kernels, target))


def _assemble_for_device(program: Program, target: Target, gpu: Gpu) -> Variant:
    """The kernels stay OpenCL C, for a driver to build. Those of a named Intel GPU are built now as well."""
    sources, symbols = distinct_sources(program, target)
    launches = {symbol: launch for launch, symbol in symbols.items()}
    in_fp64 = (launches[symbol].origins or (symbol,) for symbol, source in sources.items() if source.needs_fp64)
    needs: OpenCLInfo = {
        "host": gpu.host.name,
        "entry": opencl.ENTRY,
        "vendor": gpu.vendor,
        "lanes": gpu.lanes,
        "fp64": next((origins[0] for origins in in_fp64), None),
        "local_bytes": max((source.local_bytes for source in sources.values()), default=0),
        "items": max((launch.kernel.items for launch in symbols), default=0),
        "matrix_unit": next((source.matrix_unit for source in sources.values() if source.matrix_unit), None),
    }
    if needs["fp64"] and not gpu.has_fp64:
        raise DeviceError(
            f"node '{needs['fp64']}' computes in float64, and the device of the target '{target.name}' has no fp64.\n"
            "Export the model in float32, or run it with device='cpu'."
        )
    host = lower_for_device(program, symbols, gpu.host, needs)
    objects = _objects(opencl_support_functions, host, {}, gpu.host)
    texts = {symbol: source.text for symbol, source in sources.items()}
    attachments = {SOURCE + symbol: text.encode() for symbol, text in texts.items()}
    variant = replace(_variant(program, target, host, objects), attachments=attachments)
    if intel := gpus.ocloc_name(target.name):
        return with_binaries(variant, ocloc.compile_all(texts, intel), OFFLINE + intel)
    return variant


def assemble_as_one(
    program: Program, target: Target, exported: Iterable[str], prefix: str
) -> tuple[Variant, dict[str, str]]:
    """Compile a program into one object that can be linked beside other models'. Gives the exports' new names too.

    Those hold a digest of the program, so that a header from another compilation fails to link.
    """
    verify(program)
    kernels, symbols = distinct_kernels(program, target)
    host = lower(program, symbols, target)
    text = module_text(_support(target) | kernels | {abi.RUN: host.run}, target)
    digest = xxh32_hexdigest(text.encode() + host.image.tobytes())
    names = {symbol: f"{prefix}_{digest}_{symbol}" for symbol in exported}
    return _variant(program, target, host, [compile_library(text, target, names)]), names


def _variant(program: Program, target: Target, host: HostCode, objects: list[bytes]) -> Variant:
    weights = [Weight(_constant_bytes(buffer), program.weights[buffer]) for buffer in host.weights]
    return Variant(target.name, objects, host.description, [*weights, Weight.of(host.image)])


def manifest(program: Program, metadata: dict[str, str]) -> Manifest:
    return {
        "inputs": list(map(describe_port, program.inputs)),
        "outputs": list(map(describe_port, program.outputs)),
        "metadata": metadata,
    }


def distinct_kernels(program: Program, target: Target) -> tuple[dict[str, Function], dict[Launch, str]]:
    """One function for each set of kernels that are alike, by its symbol, and the symbol that each launch calls."""
    return _distinct(program, lambda launch: (fingerprint(launch.kernel.function, target), launch.kernel.function))


def distinct_sources(program: Program, target: Target) -> tuple[dict[str, opencl.KernelSource], dict[Launch, str]]:
    """The same, for a device."""

    def keyed(launch: Launch) -> tuple[str, opencl.KernelSource]:
        source = opencl.kernel_source(launch.kernel, target)
        return source.text, source

    return _distinct(program, keyed)


def _distinct(
    program: Program, keyed: Callable[[Launch], tuple[str, Code]]
) -> tuple[dict[str, Code], dict[Launch, str]]:
    kernels: dict[str, Code] = {}
    symbols: dict[Launch, str] = {}
    by_fingerprint: dict[str, str] = {}
    name_counts: Counter[str] = Counter()
    for step in walk(program.steps):
        if isinstance(step, Launch):
            key, code = keyed(step)
            if key not in by_fingerprint:
                name = re.sub(r"[^A-Za-z0-9]+", "_", step.kernel.function.name).strip("_")[:80]
                by_fingerprint[key] = f"kiln_{name}_{name_counts[name]}"
                kernels[by_fingerprint[key]] = code
                name_counts[name] += 1
            symbols[step] = by_fingerprint[key]
    return kernels, symbols


def _objects(support: Support, host: HostCode, kernels: dict[str, Function], target: Target) -> list[bytes]:
    """The code of the support functions, of the host function, and of the kernels in one or more partitions."""
    partitions, known = split_module(kernels, target), _compiled_support.get((support, target))

    def modules() -> Iterator[Module]:
        yield from (Module(partition, target) for partition in partitions)
        # The host function only evaluates sizes and calls the support, so optimising it would gain nothing.
        yield Module(module_text({abi.RUN: host.run}, target), target, optimize=False)
        if not known:
            yield Module(module_text(support(target), target), target)

    objects = compile_modules(modules(), workers=len(partitions))
    known = _compiled_support[support, target] = known or objects.pop()
    return [known, objects.pop(), *objects]


def _support(target: Target) -> dict[str, Function]:
    return support_functions(target) | pool_functions(target)


def _constant_bytes(weight: Buffer) -> int:
    if not isinstance(weight.nbytes, int):
        raise CompilerError(f"the weight '{weight.name}' has {weight.count} elements, which is not a constant")
    return weight.nbytes
