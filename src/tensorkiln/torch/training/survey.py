"""What a step depends on in the caller's Python objects, and a quick way to see that none of it has changed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch
from torch.nn import Module

from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.torch.eager.memory import is_on_device, order_of
from tensorkiln.torch.training.settings import GLOBAL_HOOKS, HOOKS, settings_of

LOSS = "loss"

#: What a tensor has that decides whether and how it is trained.
training_of = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


@dataclass(frozen=True, eq=False)
class Kept:
    """A tensor that lasts from step to step. Compiled code sees it with its axes in `order`."""

    name: str
    tensor: torch.Tensor
    order: tuple[int, ...]

    @staticmethod
    def of(name: str, tensor: torch.Tensor, *, is_moved: bool) -> Kept:
        """Filters that move to a device take the order in which their gradients are made, which saves copies."""
        if torch.nn.parameter.is_lazy(tensor):
            raise InputError(f"'{name}' has no shape yet. Call the model once before its first step.")
        if tensor.device.type not in ("cpu", "ocl") or tensor.layout is not torch.strided:
            kind = f"on the device '{tensor.device}'" if tensor.layout is torch.strided else "sparse"
            raise UnsupportedError(
                f"'{name}' is {kind}. train_step takes dense tensors on 'cpu' or 'ocl', and its own `device` says "
                "where the work is done."
            )
        is_filter = is_moved and tensor.dim() > 2 and tensor.requires_grad
        return Kept(name, tensor, (0, *range(2, tensor.dim()), 1) if is_filter else order_of(tensor))


class Survey:
    """The modules and tensors of a model, its loss and its optimiser, as they are now."""

    def __init__(
        self, model: Module, loss_fn: Callable[..., Any], optimizer: torch.optim.Optimizer, *, has_device: bool
    ) -> None:
        self.model, self.loss_fn = model, loss_fn
        self._is_moved = has_device and not any(map(is_on_device, model.parameters()))
        self.modules: dict[Module, str] = {module: path for path, module in model.named_modules()}
        if isinstance(loss_fn, Module):
            self.modules = {module: path for path, module in loss_fn.named_modules(prefix=LOSS)} | self.modules
        self.kept: list[Kept] = []
        self._names = {"inputs", "targets"}
        #: For the `id` of each tensor, its place in `kept`. A tied one is there once.
        self.places: dict[int, int] = {}
        #: Each dict and key under which a module has a tensor, and that tensor's place.
        self.homes: list[tuple[Any, str, int]] = []
        for module, path in self.modules.items():
            for home in tensor_homes(module):
                for key, value in home.items():
                    if isinstance(value, torch.Tensor) and value.grad_fn is None:
                        self.homes.append((home, key, self._keep(f"{path}.{key}".lstrip("."), value)))
        #: For the place of each parameter that the optimiser may change, the number of its group.
        self.groups: dict[int, int] = {}
        for number, group in enumerate(optimizer.param_groups):
            for position, parameter in enumerate(group["params"]):
                place = self._keep(f"param_groups.{number}.{position}", parameter)
                if parameter.requires_grad:
                    self.groups[place] = number
                    _refuse_hooks(self.kept[place])

    def key(self) -> object:
        """Equal for two surveys only if tracing would give the same graph."""
        modules = tuple((module, *settings_of(module)) for module in self.modules)
        tensors = tuple(
            (each.name, each.tensor.dtype, each.tensor.shape, order_of(each.tensor), each.order) for each in self.kept
        )
        places = tuple(place for _, _, place in self.homes)
        return modules, tensors, places, tuple(self.groups.items()), tuple(map(tuple, GLOBAL_HOOKS))

    def collections(self) -> Iterator[Iterable[Any]]:
        """Live views of all that this was read from."""
        yield from (hooks.values() for hooks in GLOBAL_HOOKS)
        for module in self.modules:
            homes = (*tensor_homes(module), *(vars(module)[name] for name in ("_modules", *HOOKS)))
            yield from (home.values() for home in homes)

    def _keep(self, name: str, tensor: torch.Tensor) -> int:
        if id(tensor) not in self.places:
            self.places[id(tensor)] = len(self.kept)
            while name in self._names:
                name += "_"
            self._names.add(name)
            self.kept.append(Kept.of(name, tensor, is_moved=self._is_moved))
        return self.places[id(tensor)]


class Lookout:
    """Sees whether collections still hold the very objects that they held, at some 30 ns for each."""

    def __init__(self, collections: Iterable[Iterable[Any]]) -> None:
        self._collections = list(collections)
        self._seen = list(chain.from_iterable(self._collections))

    def sees_no_change(self) -> bool:
        now = list(chain.from_iterable(self._collections))
        return len(now) == len(self._seen) and all(map(is_, now, self._seen))


def tensor_homes(module: Module) -> tuple[Any, ...]:
    return module._parameters, module._buffers, vars(module)


def refuse_shared_memory(written: Sequence[Kept], read: Sequence[Kept]) -> None:
    """Each would be updated from the old values, and one update would be lost."""
    owners: dict[tuple[int, int], Kept] = {}
    for place, kept in enumerate((*written, *read)):
        start = kept.tensor.untyped_storage()._cdata, int(kept.tensor.storage_offset())
        if start in owners and kept.tensor.numel():
            raise UnsupportedError(
                f"'{owners[start].name}' and '{kept.name}' share memory, but are different tensors. To tie them, give "
                "both modules the same Parameter."
            )
        if place < len(written):
            owners[start] = kept


def _refuse_hooks(parameter: Kept) -> None:
    if parameter.tensor._backward_hooks or parameter.tensor._post_accumulate_grad_hooks:
        raise UnsupportedError(
            f"the parameter '{parameter.name}' has a hook on its gradient, which train_step never hands to Python. "
            'Remove the hook, or use torch.compile(model, backend="tensorkiln").'
        )
