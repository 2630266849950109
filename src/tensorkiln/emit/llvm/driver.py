"""Code generation in worker processes.

llvmlite lets one thread into LLVM at a time, a call cannot be interrupted, and LLVM aborts when memory runs out. In
processes of their own, modules compile in parallel, Ctrl-C kills them, and a crash is an exception.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite

from tensorkiln.emit.llvm.modules import module_text
from tensorkiln.errors import CompilerError
from tensorkiln.kernel import Function
from tensorkiln.runtime import system
from tensorkiln.runtime.process.threads import on_large_stack
from tensorkiln.runtime.process.workers import Batch, NoWorkersError, WorkerPool
from tensorkiln.targets import Target

_MAX_WORKERS = 8

_pool = WorkerPool(
    "generates machine code", str(Path(__file__).with_name("codegen.py")), "generate", [f"{llvmlite.__path__[0]}/.."]
)


class Module(NamedTuple):
    """LLVM IR, and what to make of it."""

    text: str
    target: Target
    #: Without, long functions compile much faster and run slower.
    optimize: bool = True
    #: If given, only these functions are exported, and under new names.
    exported: dict[str, str] | None = None
    as_assembly: bool = False


def start_workers(count: int) -> None:
    """Lets them start while the caller is still making the modules."""
    _pool.prestart(1 if count <= 1 else min(count, _MAX_WORKERS, system.usable_cores()))


class CodeGenerator:
    """Compiles modules in the background. Closing it abandons those that are unfinished."""

    def __init__(self) -> None:
        self._batch = Batch(_pool)
        self._requests: list[tuple[Any, ...]] = []
        self._results: list[Any] = []
        self._has_workers = True

    def submit(self, module: Module, workers: int = 1) -> Callable[[], bytes]:
        """Gives a function that waits for the module's code, which is the same with any number of workers."""
        self._requests.append(_request(module))
        start_workers(workers)
        self._batch.submit(self._requests[-1])
        return partial(self._code, len(self._requests) - 1)

    def wait(self) -> None:
        """For all the modules so far."""
        if self._has_workers:
            try:
                self._results = self._batch.results()
            except NoWorkersError:
                self._has_workers = False
                self._batch.close()
        if not self._has_workers:
            self._results += _generate_here(self._requests[len(self._results) :])

    def close(self) -> None:
        self._batch.close()

    def _code(self, number: int) -> bytes:
        if number >= len(self._results):
            self.wait()
        if isinstance(result := self._results[number], str):
            raise CompilerError(result)
        return bytes(result)


def compile_modules(modules: Iterable[Module]) -> list[bytes]:
    with closing(CodeGenerator()) as generator:
        return [wait() for wait in list(map(generator.submit, modules))]


def compile_module(functions: Mapping[str, Function], target: Target, *, optimize: bool = True) -> bytes:
    """An object file that exports the functions."""
    return compile_modules([Module(module_text(functions, target), target, optimize)])[0]


def compile_library(text: str, target: Target, exported: Mapping[str, str]) -> bytes:
    """An object file that exports only some of a module's functions, under new names."""
    return compile_modules([Module(text, target, exported=dict(exported))])[0]


def assembly(functions: Mapping[str, Function], target: Target) -> str:
    return compile_modules([Module(module_text(functions, target), target, as_assembly=True)])[0].decode()


def _request(module: Module) -> tuple[Any, ...]:
    """The arguments of `codegen.generate`."""
    target = module.target
    machine = target.triple, target.cpu, target.llvm_features, 2 if module.optimize else 0
    return module.text, machine, module.exported, module.as_assembly


@on_large_stack
def _generate_here(requests: Iterable[tuple[Any, ...]]) -> list[Any]:
    import tensorkiln.runtime.linking.linker  # noqa: F401 (it holds llvmlite's lock across a fork)
    from tensorkiln.emit.llvm.codegen import generate

    return [generate(*request) for request in requests]
