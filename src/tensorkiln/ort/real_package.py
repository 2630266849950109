"""The tools that come with the real `onnxruntime` package, if that is installed: quantisers, optimisers and the like.

They are Python, and stay importable after `install`. The sessions that they make are Tensorkiln's.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from tensorkiln.ort.environment import NAME

TOOLS = ("backend", "datasets", "quantization", "tools", "transformers")
_MODULES = {f"{NAME}.{name}" for name in (*TOOLS, "capi.build_and_package_info", "capi.onnxruntime_validation")}
#: What the tools import from the native module: routines that pack weights, and its tables of operators.
_NATIVE_PREFIXES = ("quantize_", "get_all_op")


class ToolFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return _find(name, *name.split(".")[1:-1]) if name in _MODULES else None


def _find(name: str, *folders: str) -> ModuleSpec | None:
    package = PathFinder.find_spec(NAME)
    roots = (package and package.submodule_search_locations) or []
    return PathFinder.find_spec(name, [str(Path(root, *folders)) for root in roots])


def native_helper(name: str) -> Any:
    """For a module's `__getattr__`."""
    if not name.startswith(_NATIVE_PREFIXES) or not (module := _native_module()):
        raise AttributeError(f"Tensorkiln's stand-in for ONNX Runtime's native module has no attribute {name!r}")
    return getattr(module, name)


@cache
def _native_module() -> ModuleType | None:
    """Under another package's name, since loading an extension enters it in `sys.modules`."""
    if not (spec := _find(f"_{NAME}.onnxruntime_pybind11_state", "capi")) or not spec.loader:
        return None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
