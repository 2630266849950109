"""Tensorkiln compiles a neural network to native code for the machine at hand.

    import tensorkiln as kiln

    model = kiln.compile("model.onnx")
    outputs = model.run({"x": x})

Only the names exported here are public. Each is imported when it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tensorkiln.errors import ArtifactError, ContextError, DeviceError, Error, InputError, ModelError, UnsupportedError
from tensorkiln.runtime.process.threads import on_large_stack as _on_large_stack
from tensorkiln.version import __version__

if TYPE_CHECKING:
    from tensorkiln.api.compile import compile, load
    from tensorkiln.api.devices import devices
    from tensorkiln.api.model import Model
    from tensorkiln.api.tools import compare, quantize
    from tensorkiln.language.model import LanguageModel, language_model

__all__ = [
    "ArtifactError",
    "ContextError",
    "DeviceError",
    "Error",
    "InputError",
    "LanguageModel",
    "Model",
    "ModelError",
    "UnsupportedError",
    "__version__",
    "compare",
    "compile",
    "devices",
    "language_model",
    "load",
    "quantize",
]

_HOMES = {
    "compare": "api.tools",
    "compile": "api.compile",
    "devices": "api.devices",
    "language_model": "language.model",
    "LanguageModel": "language.model",
    "load": "api.compile",
    "Model": "api.model",
    "quantize": "api.tools",
}

if not TYPE_CHECKING:  # Hidden from type checkers, which would otherwise accept any misspelt name.

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = _on_large_stack(importlib.import_module)(f"{__name__}.{_HOMES[name]}")
        value = globals()[name] = getattr(home, name)
        return value


def __dir__() -> list[str]:
    return list(__all__)
