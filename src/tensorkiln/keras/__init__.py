"""Keras's `predict` and `predict_on_batch` on Tensorkiln's code, in a program that is otherwise unchanged.

import tensorkiln.keras

tensorkiln.keras.install(device="opencl")
"""

from importlib.util import find_spec as _find_spec

if _find_spec("keras") is None:
    raise ModuleNotFoundError("tensorkiln.keras needs Keras: pip install 'tensorkiln[tensorflow]'", name="keras")

from tensorkiln.keras.prediction import install, uninstall

__all__ = ["install", "uninstall"]
