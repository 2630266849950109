"""Assembling one target's variant of an artifact: its kernels, its host program and its weights.

Code generation is pipelined. Kernels go to LLVM, or to a device's driver, while later ones are still being built, and a
variant's objects are waited for only when they are read, which is after its weights have been packed.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from xxhash import xxh32_hexdigest

from tensorkiln.emit.llvm import CodeGenerator, Module, Partitioner, compile_library, fingerprint, module_text
from tensorkiln.errors import CompilerError, DeviceError
from tensorkiln.host.cpu_dispatch import support_functions
from tensorkiln.host.lowering import HostCode, lower, lower_for_device
from tensorkiln.host.memory_plan import walk
from tensorkiln.host.opencl_dispatch import opencl_support_functions
from tensorkiln.host.pool import pool_functions
from tensorkiln.host.ports import describe_port
from tensorkiln.host.program import Launch, Program
from tensorkiln.host.verifier import verify
from tensorkiln.kernel import Buffer, Function, Kernel
from tensorkiln.runtime import abi
from tensorkiln.runtime.artifact.format import Variant, Weight
from tensorkiln.runtime.artifact.program import Manifest, OpenCLInfo
from tensorkiln.targets import Gpu, Target, gpus

if TYPE_CHECKING:
    from tensorkiln.emit.opencl import KernelSource
    from tensorkiln.runtime.opencl.programs import Build

Code = TypeVar("Code")
#: Makes functions that are the same for every model.
Support = Callable[[Target], dict[str, Function]]
#: Waits for an object file.
_Pending = Callable[[], bytes]

_compiled_support: dict[tuple[Support, Target], bytes] = {}


class Assembler:
    """Compiles a program for a CPU. `runtime.abi` says how to run the result."""

    def __init__(self, target: Target, generator: CodeGenerator, support: Support | None = None) -> None:
        self._target, self._generator = target, generator
        self._kernels, self._partitioner = _distinct_functions(target), Partitioner(target)
        self._support = self._submit_support(support or _support)
        self._partitions: list[_Pending] = []

    def add(self, launch: Launch) -> None:
        """Starts on a kernel ahead of `finish`."""
        if symbol := self._kernels.add(launch):
            self._submit_partitions(self._partitioner.add(symbol, launch.kernel.function))

    def finish(self, program: Program) -> Variant:
        verify(program)
        for launch in _launches_of(program):
            self.add(launch)
        self._submit_partitions(self._partitioner.flush())
        return self._with_host(program, self._target, lower(program, self._kernels.symbols, self._target))

    def _with_host(self, program: Program, target: Target, host: HostCode) -> Variant:
        # The host function only evaluates sizes and calls the support, so optimising it would gain nothing.
        module = Module(module_text({abi.RUN: host.run}, self._target), self._target, optimize=False)
        objects = _Objects([self._support, self._generator.submit(module), *self._partitions])
        return _variant(program, target, host, objects)

    def _submit_partitions(self, texts: Iterable[str]) -> None:
        for text in texts:
            self._partitions.append(self._generator.submit(Module(text, self._target), self._partitioner.workers))

    def _submit_support(self, support: Support) -> _Pending:
        key = support, self._target
        if key in _compiled_support:
            return lambda: _compiled_support[key]
        wait = self._generator.submit(Module(module_text(support(self._target), self._target), self._target))
        return lambda: _compiled_support.setdefault(key, wait())


class _DeviceAssembler(Assembler):
    """The kernels stay OpenCL C, for a driver to build: at once, if `driver` is given or it is a named Intel GPU."""

    def __init__(self, target: Target, gpu: Gpu, generator: CodeGenerator, driver: Build | None) -> None:
        super().__init__(gpu.host, generator, opencl_support_functions)
        self._device, self._gpu, self._sources = target, gpu, _distinct_sources(target)
        self._driver = driver if target.name == gpus.PRESENT else None

    def add(self, launch: Launch) -> None:
        if (symbol := self._sources.add(launch)) and self._driver:
            self._driver.foresee(symbol, self._sources.codes[symbol].text)

    def finish(self, program: Program) -> Variant:
        from tensorkiln.emit import ocloc, opencl
        from tensorkiln.runtime.opencl.variants import BINARY, OFFLINE, SOURCE, with_binaries

        if self._driver:
            self._driver.flush()
        verify(program)
        target, gpu = self._device, self._gpu
        sources, symbols = self._sources.of(program)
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
                f"node '{needs['fp64']}' computes in float64, and the device of the target '{target.name}' has no "
                "fp64.\nExport the model in float32, or run it with device='cpu'."
            )
        sharers = {symbol for symbol, source in sources.items() if source.shares_buffers}
        host = lower_for_device(program, symbols, gpu.host, needs, sharers)
        texts = {symbol: source.text for symbol, source in sources.items()}
        attachments = {SOURCE + symbol: text.encode() for symbol, text in texts.items()}
        variant = replace(self._with_host(program, target, host), attachments=attachments)
        if intel := gpus.ocloc_name(target.name):
            binaries = {BINARY + symbol: binary for symbol, binary in ocloc.compile_all(texts, intel).items()}
            return with_binaries(variant, binaries, OFFLINE + intel)
        return variant


def new_assembler(target: Target, generator: CodeGenerator, driver: Build | None = None) -> Assembler:
    return _DeviceAssembler(target, target.gpu, generator, driver) if target.gpu else Assembler(target, generator)


def assemble(program: Program, target: Target) -> Variant:
    """Compile a finished program, and wait for its code."""
    with closing(CodeGenerator()) as generator:
        variant = new_assembler(target, generator).finish(program)
        return replace(variant, objects=list(variant.objects))


class _Objects(Sequence[bytes]):
    """The code of the support functions, of the host function, and of the kernels in their partitions."""

    def __init__(self, pending: list[_Pending]) -> None:
        self._pending = pending

    def __len__(self) -> int:
        return len(self._pending)

    def __getitem__(self, index: Any) -> Any:
        return [wait() for wait in self._pending[index]] if isinstance(index, slice) else self._pending[index]()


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


def _variant(program: Program, target: Target, host: HostCode, objects: Sequence[bytes]) -> Variant:
    weights = [Weight(_constant_bytes(buffer), program.weights[buffer]) for buffer in host.weights]
    return Variant(target.name, objects, host.description, [*weights, Weight.of(host.image)])


def manifest(program: Program, metadata: dict[str, str]) -> Manifest:
    return {
        "inputs": list(map(describe_port, program.inputs)),
        "outputs": list(map(describe_port, program.outputs)),
        "metadata": metadata,
    }


class _DistinctKernels(Generic[Code]):
    """One symbol and one copy of the code for each set of kernels that are alike."""

    def __init__(self, keyed: Callable[[Kernel], tuple[str, Code]]) -> None:
        """`keyed` gives a kernel's code, behind a text that is the same for those that are alike."""
        self.codes: dict[str, Code] = {}
        self.symbols: dict[Launch, str] = {}
        self._keyed = keyed
        self._by_function: dict[Function, str] = {}
        self._by_key: dict[str, str] = {}
        self._name_counts: Counter[str] = Counter()

    def add(self, launch: Launch) -> str | None:
        """Gives the symbol if it is new."""
        function, symbol = launch.kernel.function, None
        if function not in self._by_function:
            key, code = self._keyed(launch.kernel)
            if key not in self._by_key:
                name = re.sub(r"[^A-Za-z0-9]+", "_", function.name).strip("_")[:80]
                symbol = self._by_key[key] = f"kiln_{name}_{self._name_counts[name]}"
                self.codes[symbol] = code
                self._name_counts[name] += 1
            self._by_function[function] = self._by_key[key]
        self.symbols[launch] = self._by_function[function]
        return symbol

    def of(self, program: Program) -> tuple[dict[str, Code], dict[Launch, str]]:
        """The code by its symbol, and the symbol that each launch calls."""
        for launch in _launches_of(program):
            self.add(launch)
        return self.codes, self.symbols


def distinct_kernels(program: Program, target: Target) -> tuple[dict[str, Function], dict[Launch, str]]:
    return _distinct_functions(target).of(program)


def _distinct_functions(target: Target) -> _DistinctKernels[Function]:
    return _DistinctKernels(lambda kernel: (fingerprint(kernel.function, target), kernel.function))


def distinct_sources(program: Program, target: Target) -> tuple[dict[str, KernelSource], dict[Launch, str]]:
    return _distinct_sources(target).of(program)


def _distinct_sources(target: Target) -> _DistinctKernels[KernelSource]:
    from tensorkiln.emit.opencl import kernel_source

    def keyed(kernel: Kernel) -> tuple[str, KernelSource]:
        source = kernel_source(kernel, target)
        return source.text, source

    return _DistinctKernels(keyed)


def _launches_of(program: Program) -> Iterable[Launch]:
    return (step for step in walk(program.steps) if isinstance(step, Launch))


def _support(target: Target) -> dict[str, Function]:
    return support_functions(target) | pool_functions(target)


def _constant_bytes(weight: Buffer) -> int:
    if not isinstance(weight.nbytes, int):
        raise CompilerError(f"the weight '{weight.name}' has {weight.count} elements, which is not a constant")
    return weight.nbytes
