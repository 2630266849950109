"""Code for CPUs: the loop IR as LLVM's text, and that text as object code."""

from tensorkiln.emit.llvm.driver import CodeGenerator, Module, assembly, compile_library, compile_module, start_workers
from tensorkiln.emit.llvm.modules import Partitioner, fingerprint, module_text

__all__ = [
    "CodeGenerator",
    "Module",
    "Partitioner",
    "assembly",
    "compile_library",
    "compile_module",
    "fingerprint",
    "module_text",
    "start_workers",
]
