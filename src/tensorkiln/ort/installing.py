"""Making `import onnxruntime` give this package."""

from __future__ import annotations

import importlib
import sys
import warnings

from tensorkiln.ort.environment import NAME
from tensorkiln.ort.real_package import ToolFinder

_MODULES = (
    "",
    ".capi",
    ".capi._pybind_state",
    ".capi.onnxruntime_inference_collection",
    ".capi.onnxruntime_pybind11_state",
)


def install() -> None:
    """From now on, in this process, `import onnxruntime` gives `tensorkiln.ort`. Call it before that import."""
    from tensorkiln.ort.distribution import DistributionFinder

    package = importlib.import_module(__package__)
    present = sys.modules.get(NAME)
    if present is package:
        return
    if present is not None:
        warnings.warn(
            "ONNX Runtime is imported already, and whatever imported it goes on using it. Call install() earlier.",
            stacklevel=2,
        )
    for name in [name for name in sys.modules if name.startswith(f"{NAME}.")]:
        del sys.modules[name]
    sys.modules.update({NAME + suffix: importlib.import_module(__package__ + suffix) for suffix in _MODULES})
    sys.meta_path[:0] = DistributionFinder(), ToolFinder()
