"""Running LLVM's code generator.

No pass runs on the IR first: it arrives vectorised, in SSA form, with its loops rotated and their invariants lifted.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm

import tensorkiln.runtime.linker  # noqa: F401 (it holds llvmlite's lock across a fork)
from tensorkiln.emit.llvm.modules import module_text
from tensorkiln.errors import CompilerError
from tensorkiln.kernel import Function
from tensorkiln.targets import Target


def compile_module(functions: Mapping[str, Function], target: Target, *, optimize: bool = True) -> bytes:
    """An object file that exports the functions. Without `optimize`, long ones compile much faster and run slower."""
    return compile_text(module_text(functions, target), target, optimize=optimize)


def compile_text(text: str, target: Target, *, optimize: bool = True) -> bytes:
    """The second half of `compile_module`, whose arguments can be sent to another process."""
    machine = _machine(target, optimize)
    with _parsed(text, machine) as module:
        return bytes(machine.emit_object(module))


def compile_library(text: str, target: Target, exported: Mapping[str, str]) -> bytes:
    """An object file that exports only some of a module's functions, under new names."""
    machine = _machine(target, True)
    with _parsed(text, machine) as module:
        for function in module.functions:
            if function.name in exported:
                function.name = exported[function.name]
            elif not function.is_declaration:
                function.linkage = "internal"
        return bytes(machine.emit_object(module))


def assembly(functions: Mapping[str, Function], target: Target) -> str:
    machine = _machine(target, True)
    with _parsed(module_text(functions, target), machine) as module:
        return str(machine.emit_assembly(module))


@contextmanager
def _parsed(text: str, machine: Any) -> Iterator[Any]:
    """A verified module, since LLVM ends the process on any other. Its own context takes its constants with it."""
    with llvm.create_context() as context:
        try:
            module = llvm.parse_assembly(text, context)
        except RuntimeError as error:
            raise CompilerError(f"LLVM cannot read a generated module: {error}") from None
        with module:
            module.data_layout = str(machine.target_data)
            try:
                module.verify()
            except RuntimeError as error:
                raise CompilerError(f"LLVM rejects a generated module: {error}") from None
            yield module


@cache
def _machine(target: Target, optimize: bool) -> Any:
    """Threads may share one, since llvmlite lets one call into LLVM at a time."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=",".join(target.features), opt=2 if optimize else 0, reloc="pic", codemodel="small"
    )
