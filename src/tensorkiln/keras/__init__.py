"""Keras's `predict` and `predict_on_batch` on Tensorkiln's code, in a program that is otherwise unchanged.

import tensorkiln.keras

tensorkiln.keras.install(device="opencl")
"""

from tensorkiln.keras.prediction import install, uninstall

__all__ = ["install", "uninstall"]
