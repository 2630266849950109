"""A batch: the inputs and targets of one step, as a flattened pytree."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorkiln.errors import InputError
from tensorkiln.runtime.io import HostTensor
from tensorkiln.runtime.opencl.tensors import DeviceTensor
from tensorkiln.runtime.torch_tensors import as_array, as_tensor, torch_dtype_of
from tensorkiln.torch_internals.dispatcher import pytree
from tensorkiln.torch_internals.dynamo import mark_static, maybe_mark_dynamic

_TENSORS = (torch.Tensor, np.ndarray, DeviceTensor, HostTensor)

Shapes = tuple[tuple[int, ...], ...]


class Batch(NamedTuple):
    #: None for a plain pair of tensors.
    structure: pytree.TreeSpec | None
    leaves: list[Any]
    #: Of the leaves that are tensors of any kind.
    tensors: list[Any]
    shapes: Shapes
    dtypes: tuple[Any, ...]

    @staticmethod
    def of(inputs: Any, targets: Any) -> Batch:
        if isinstance(inputs, _TENSORS) and isinstance(targets, _TENSORS):
            pair = [inputs, targets]
            return Batch(None, pair, pair, (inputs.shape, targets.shape), (inputs.dtype, targets.dtype))
        leaves, structure = pytree.tree_flatten([dict(x) if isinstance(x, Mapping) else x for x in (inputs, targets)])
        for leaf in leaves:
            if not isinstance(leaf, (*_TENSORS, bool, int, float, str, type(None))):
                raise InputError(
                    f"the inputs and targets hold a {type(leaf).__name__}. They may be tensors, numbers, strings and "
                    "None, and tuples, lists and dicts of those."
                )
        # Dynamo would trace NumPy's float64, which is a float, as an array.
        leaves = [float(leaf) if isinstance(leaf, float) else leaf for leaf in leaves]
        tensors = [leaf for leaf in leaves if isinstance(leaf, _TENSORS)]
        return Batch(structure, leaves, tensors, tuple(x.shape for x in tensors), tuple(x.dtype for x in tensors))

    def names(self) -> dict[int, str]:
        """Of the tensors, by their indices among the leaves."""
        paths = pytree.tree_flatten_with_path(unflattened(self.structure, list(range(len(self.leaves)))))[0]
        return {
            index: ("inputs", "targets")[path[0].idx] + pytree.keystr(path[1:])  # type: ignore[attr-defined]
            for path, index in paths
            if isinstance(self.leaves[index], _TENSORS)
        }

    def padded_axes(self) -> set[tuple[int, int]]:
        """The sizes that are sure to vary if it holds sequences of tokens, each as a tensor's index and an axis.

        A matrix of integers or booleans is taken for tokens or their mask, and its sizes for a number and a length.
        """
        examples = _empties(self.shapes, self.dtypes)
        matrices = (x for x in examples if x.dim() == 2 and not x.is_floating_point())
        padded = {pair for x in matrices for pair in enumerate(x.shape)}
        return {
            (at, axis) for at, x in enumerate(examples) for axis, size in enumerate(x.shape) if (axis, size) in padded
        }

    def guard_inputs(self) -> list[Any]:
        """The leaves as the guards see them: each kind of tensor becomes an uninitialised CPU tensor."""
        return self._with(_empties(self.shapes, self.dtypes))

    def examples(self, varying: Collection[tuple[int, int]]) -> list[Any]:
        """Example inputs for Dynamo. `varying` has the dynamic sizes, each as a tensor's index and an axis."""
        tensors = _empties.__wrapped__(self.shapes, self.dtypes)
        for number, tensor in enumerate(tensors):
            for axis in range(tensor.dim()):
                mark = maybe_mark_dynamic if (number, axis) in varying else mark_static
                mark(tensor, axis)
        return self._with(tensors)

    def on(self, device: str) -> Any:
        """The inputs and the targets, for eager PyTorch."""
        tensors = (
            x if isinstance(x, torch.Tensor) else as_tensor(np.require(x, None, ["C", "W"])) for x in self.tensors
        )
        return unflattened(self.structure, self._with([x.to(device) for x in tensors]))

    def has_aliases(self) -> bool:
        """Whether a write to one of its tensors may show in another."""
        arrays = [as_array(x) if isinstance(x, torch.Tensor) and x.is_cpu else x for x in self.tensors]
        return any(
            np.may_share_memory(a, b) if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) else a is b
            for a, b in combinations(arrays, 2)
        )

    def _with(self, tensors: list[torch.Tensor]) -> list[Any]:
        if len(tensors) == len(self.leaves):
            return tensors
        rest = iter(tensors)
        return [next(rest) if isinstance(leaf, _TENSORS) else leaf for leaf in self.leaves]


def unflattened(structure: pytree.TreeSpec | None, leaves: list[Any]) -> Any:
    """The inputs and the targets."""
    return leaves if structure is None else structure.unflatten(leaves)


def call_with(model: Callable[..., Any], inputs: Any) -> Any:
    """A tuple or a list holds the model's arguments, and a dict holds them by name."""
    if isinstance(inputs, dict):
        return model(**inputs)
    return model(*inputs) if type(inputs) in (tuple, list) else model(inputs)


@lru_cache(4)
def _empties(shapes: Shapes, dtypes: tuple[Any, ...]) -> list[torch.Tensor]:
    types = (dtype if isinstance(dtype, torch.dtype) else torch_dtype_of(dtype) for dtype in dtypes)
    with torch.inference_mode(False):
        return [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in zip(shapes, types, strict=True)]
