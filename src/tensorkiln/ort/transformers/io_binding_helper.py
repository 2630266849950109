"""From ONNX Runtime's names of types, such as "tensor(float)", to NumPy's and PyTorch's types."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tensorkiln.ort.values import type_named

if TYPE_CHECKING:
    import torch


class TypeHelper:
    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type[np.generic]:
        scalar_type: type[np.generic] = type_named(ort_type).type
        return scalar_type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> torch.dtype:
        import torch

        dtype: torch.dtype = getattr(torch, type_named(ort_type).name)
        return dtype
