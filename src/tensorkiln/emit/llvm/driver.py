"""Code generation in worker processes.

llvmlite lets one thread into LLVM at a time, a call cannot be interrupted, and LLVM aborts when memory runs out. In
processes of their own, modules compile in parallel, Ctrl-C kills them, and a crash is an exception.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite

from tensorkiln.emit.llvm.modules import module_text
from tensorkiln.errors import CompilerError
from tensorkiln.kernel import Function
from tensorkiln.runtime import system
from tensorkiln.runtime.process.threads import on_large_stack
from tensorkiln.runtime.process.workers import NoWorkersError, WorkerPool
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
    _pool.prestart(_within_limits(count))


def compile_modules(modules: Iterable[Module], workers: int = 1) -> list[bytes]:
    """An object file for each, whatever the number of workers. They begin while later modules are being made."""
    requests, sent = map(_request, modules), []

    def remembered() -> Iterator[tuple[Any, ...]]:
        for request in requests:
            sent.append(request)
            yield request

    try:
        results = _pool.map(remembered(), _within_limits(workers))
    except NoWorkersError:
        results = _generate_here(chain(sent, requests))
    for result in results:
        if isinstance(result, str):
            raise CompilerError(result)
    return results


def compile_module(functions: Mapping[str, Function], target: Target, *, optimize: bool = True) -> bytes:
    """An object file that exports the functions."""
    return compile_modules([Module(module_text(functions, target), target, optimize)])[0]


def compile_library(text: str, target: Target, exported: Mapping[str, str]) -> bytes:
    """An object file that exports only some of a module's functions, under new names."""
    return compile_modules([Module(text, target, exported=dict(exported))])[0]


def assembly(functions: Mapping[str, Function], target: Target) -> str:
    return compile_modules([Module(module_text(functions, target), target, as_assembly=True)])[0].decode()


def _within_limits(workers: int) -> int:
    return 1 if workers <= 1 else min(workers, _MAX_WORKERS, system.usable_cores())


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
