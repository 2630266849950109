"""Code for CPUs: the loop IR as LLVM's text, and that text as object code."""

from tensorkiln.emit.llvm.compiling import assembly, compile_library, compile_module, compile_text
from tensorkiln.emit.llvm.modules import fingerprint, module_text

__all__ = ["assembly", "compile_library", "compile_module", "compile_text", "fingerprint", "module_text"]
