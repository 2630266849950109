"""Code for CPUs: the loop IR as LLVM's text, and that text as object code."""

from tensorkiln.emit.llvm.driver import (
    Module,
    assembly,
    compile_library,
    compile_module,
    compile_modules,
    start_workers,
)
from tensorkiln.emit.llvm.modules import fingerprint, module_text, split_module

__all__ = [
    "Module",
    "assembly",
    "compile_library",
    "compile_module",
    "compile_modules",
    "fingerprint",
    "module_text",
    "split_module",
    "start_workers",
]
