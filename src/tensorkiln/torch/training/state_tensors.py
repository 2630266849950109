"""The state tensors of a step: the parameters, buffers and other tensors that persist between calls.

The step guards their metadata itself, since Dynamo's guards would fail on proxies.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, combinations
from operator import attrgetter
from typing import Any

import torch
from torch.nn import Module

from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.frontends.torch.builder import input_type
from tensorkiln.graph import TensorType
from tensorkiln.torch.eager.memory import is_on_device, order_of, span
from tensorkiln.torch.training.proxies import is_proxy, original_of
from tensorkiln.torch_internals.modules import own_attributes
from tensorkiln.torch_internals.tensors import GRADIENT_HOOKS, has_gradient_hooks, storage_id

#: The name of the loss function's module, and of the program's last output.
LOSS = "loss"
#: What decides whether and how it is trained.
grad_settings_of = attrgetter("requires_grad", *GRADIENT_HOOKS)
_guarded_fields = attrgetter("dtype", "shape", "device", "requires_grad", "is_leaf")


@dataclass(frozen=True, eq=False)
class StateTensor:
    """A tensor that persists between steps. Compiled code sees it with its axes in `order`."""

    name: str
    tensor: torch.Tensor
    order: tuple[int, ...]

    @staticmethod
    def of(name: str, tensor: torch.Tensor, *, is_offloaded: bool) -> StateTensor:
        """Filters that move to a device take the order in which their gradients are made, which saves copies."""
        check_supported(name, tensor)
        is_filter = is_offloaded and tensor.dim() > 2 and tensor.requires_grad
        return StateTensor(name, tensor, (0, *range(2, tensor.dim()), 1) if is_filter else order_of(tensor))

    @property
    def type(self) -> TensorType:
        return input_type(self.name, self.tensor.dtype, [self.tensor.shape[axis] for axis in self.order])


class CapturedState:
    """The state tensors among a capture's inputs, by index, with their current names and optimiser groups."""

    def __init__(
        self,
        model: Module,
        loss_fn: Callable[..., Any],
        optimizer: torch.optim.Optimizer,
        tensors: Mapping[int, torch.Tensor],
        *,
        is_offloaded: bool,
    ) -> None:
        #: For the `id` of each module, its path.
        self.paths = paths_of(model, loss_fn)
        names, groups = {}, {}
        for number, group in enumerate(optimizer.param_groups):
            for position, parameter in enumerate(group["params"]):
                names[id(parameter)], groups[id(parameter)] = f"param_groups.{number}.{position}", number
        names |= {id(tensor): name for name, tensor in reversed(named_tensors(model, loss_fn))}
        self.tensors: dict[int, StateTensor] = {}
        taken = {"inputs", "targets"}
        for index, tensor in tensors.items():
            name = names.get(id(tensor), f"tensor {index}")
            while name in taken:
                name += "_"
            taken.add(name)
            self.tensors[index] = StateTensor.of(name, tensor, is_offloaded=is_offloaded)
        #: For the index of each parameter that the optimiser may change, the number of its group.
        self.groups = {index: groups[id(x)] for index, x in tensors.items() if id(x) in groups and x.requires_grad}
        for index in self.groups:
            refuse_hooks(self.tensors[index].name, tensors[index])


def metadata_of(tensor: object) -> Hashable:
    """What Dynamo's TENSOR_MATCH guard would check, taken from the original if the tensor is a proxy."""
    x = original_of(tensor)
    return (
        (type(x), _guarded_fields(x), x.stride()) if isinstance(x, torch.Tensor) and x.layout is torch.strided else None
    )


def placement_of(x: torch.Tensor) -> object:
    """Assigning to `data` moves a tensor or makes it another view, and freezing or hooking changes the program."""
    return x.data_ptr(), x.shape, x.stride(), grad_settings_of(x)


def paths_of(model: Module, loss_fn: object) -> dict[int, str]:
    return {id(module): path for path, module in reversed(_named_modules(model, loss_fn))}


def named_tensors(model: Module, loss_fn: object) -> list[tuple[str, torch.Tensor]]:
    """Parameters, buffers and plain attributes. A tied one comes once for each name."""
    return [
        (f"{path}.{key}".lstrip("."), value)
        for path, module in _named_modules(model, loss_fn)
        for key, value in own_attributes(module)
        if isinstance(value, torch.Tensor)
    ]


def _named_modules(model: Module, loss_fn: object) -> list[tuple[str, Module]]:
    return [*model.named_modules(), *(loss_fn.named_modules(prefix=LOSS) if isinstance(loss_fn, Module) else ())]


def check_supported(name: str, tensor: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise InputError(f"'{name}' has no shape yet. Call the model once before its first step.")
    if not (tensor.is_cpu or is_on_device(tensor)) or tensor.layout is not torch.strided:
        kind = f"on the device '{tensor.device}'" if tensor.layout is torch.strided else "sparse"
        raise UnsupportedError(
            f"'{name}' is {kind}. train_step takes dense tensors on 'cpu' or 'ocl', and its own `device` says "
            "where the work is done."
        )


def refuse_shared_memory(
    written: Collection[StateTensor], changed: Collection[StateTensor], read: Sequence[StateTensor]
) -> None:
    """One of two updates would be lost, and what the forward pass has `changed` would not show in its alias."""
    storages: dict[int, list[StateTensor]] = {}
    for entry in (*written, *read):
        if not is_proxy(entry.tensor) and entry.tensor.numel():
            storages.setdefault(storage_id(entry.tensor.untyped_storage()), []).append(entry)
    for first, second in chain.from_iterable(combinations(each, 2) for each in storages.values()):
        if (first in changed or second in written) and _overlap(first.tensor, second.tensor):
            raise UnsupportedError(
                f"'{first.name}' and '{second.name}' share memory, but are different tensors. To tie them, give "
                "both modules the same Parameter."
            )


def _overlap(*pair: torch.Tensor) -> bool:
    """Of two tensors in one storage."""
    starts = [int(x.storage_offset()) * x.element_size() for x in pair]
    ends = [start + span(x.shape, x.stride()) * x.element_size() for start, x in zip(starts, pair, strict=True)]
    if max(starts) >= min(ends):
        return False
    # Views with gaps may interleave, as the column blocks of a matrix do.
    marks = torch.zeros(max(ends) - min(starts), dtype=torch.bool, device="cpu")
    first, second = (
        marks.as_strided(
            (*x.shape, size := x.element_size()), (*(size * n for n in x.stride()), 1), start - min(starts)
        )
        for start, x in zip(starts, pair, strict=True)
    )
    first.fill_(True)
    return bool(second.any())


def refuse_hooks(name: str, parameter: torch.Tensor) -> None:
    if has_gradient_hooks(parameter):
        raise UnsupportedError(
            f"the parameter '{name}' has a hook on its gradient, which train_step never hands to Python. "
            'Remove the hook, or use torch.compile(model, backend="tensorkiln").'
        )
