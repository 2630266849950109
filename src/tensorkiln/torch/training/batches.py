"""The inputs and targets of one step, as a flat list of tensors."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import Module
from torch.utils import _pytree as pytree

from tensorkiln.api.residents import HostTensor
from tensorkiln.errors import InputError
from tensorkiln.frontends.torch.tensors import torch_dtype_of
from tensorkiln.runtime.opencl.device import Device
from tensorkiln.runtime.opencl.tensors import DeviceTensor
from tensorkiln.torch.eager import memory

_TENSORS = (torch.Tensor, np.ndarray, DeviceTensor, HostTensor)
_PAIR = pytree.tree_structure((0, 0))


class Batch(NamedTuple):
    tensors: list[Any]
    shapes: tuple[tuple[int, ...], ...]
    #: All but the sizes: the structure, and for each leaf its value, or a tensor's type and rank.
    form: tuple[Hashable, ...]

    @staticmethod
    def of(inputs: Any, targets: Any) -> Batch:
        if isinstance(inputs, _TENSORS) and isinstance(targets, _TENSORS):
            form = None, (inputs.dtype, len(inputs.shape)), (targets.dtype, len(targets.shape))
            return Batch([inputs, targets], (inputs.shape, targets.shape), form)
        leaves, structure = pytree.tree_flatten([dict(x) if isinstance(x, Mapping) else x for x in (inputs, targets)])
        for leaf in leaves:
            if not isinstance(leaf, (*_TENSORS, bool, int, float, str, type(None))):
                raise InputError(
                    f"the inputs and targets hold a {type(leaf).__name__}. They may be tensors, numbers, strings and "
                    "None, and tuples, lists and dicts of those."
                )
        tensors = [leaf for leaf in leaves if isinstance(leaf, _TENSORS)]
        kinds = ((x.dtype, len(x.shape)) if isinstance(x, _TENSORS) else x for x in leaves)
        return Batch(tensors, tuple(x.shape for x in tensors), (structure, *kinds))

    def values(self, device: Device | None) -> list[Any]:
        """As compiled code takes them: row-major, and on the host unless they are on this device."""
        values = [memory.load(x, tuple(range(x.dim()))) if isinstance(x, torch.Tensor) else x for x in self.tensors]
        return [x if type(x) is DeviceTensor and x._device is device else np.asarray(x, order="C") for x in values]

    def names(self) -> list[str]:
        paths = pytree.tree_flatten_with_path(self.rebuilt([...] * len(self.tensors)))[0]
        return [("inputs", "targets")[path[0].idx] + pytree.keystr(path[1:]) for path, leaf in paths if leaf is ...]  # type: ignore[attr-defined]

    def dtypes(self) -> list[torch.dtype]:
        return [x.dtype if isinstance(x, torch.Tensor) else torch_dtype_of(x.dtype) for x in self.tensors]

    def rebuilt(self, tensors: list[Any]) -> Any:
        """The inputs and the targets, with these in the tensors' places."""
        (structure, *kinds), rest = self.form, iter(tensors)
        leaves = [next(rest) if type(kind) is tuple else kind for kind in kinds]
        return pytree.tree_unflatten(leaves, structure or _PAIR)  # type: ignore[arg-type]


def call_with(model: Module, inputs: Any) -> Any:
    """A tuple or a list holds the model's arguments, and a dict holds them by name."""
    if isinstance(inputs, dict):
        return model(**inputs)
    return model(*inputs) if type(inputs) in (tuple, list) else model(inputs)
