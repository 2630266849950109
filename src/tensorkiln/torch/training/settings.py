"""A module's plain attributes, such as `training` or a dropout's `p`, which tracing turns into constants."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from enum import Enum

import numpy as np
import torch
from torch.nn import Module

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
#: The hooks that run for every module.
GLOBAL_HOOKS = tuple(getattr(torch.nn.modules.module, f"_global{name}") for name in HOOKS)

_PLAIN = (bool, int, float, str, type(None), torch.dtype, np.generic, Enum)
_CONTAINERS = (tuple, list, dict, np.ndarray)
_BOOKKEEPING = vars(Module()).keys() - {"training"}
#: Containers that are longer than this are taken for data, and are known by their identity alone.
_MOST_ELEMENTS = 1024
_DEEPEST = 4


class _Container:  # noqa: PLW1641
    """It stays the same setting while it is edited in place, since it may well be a log."""

    def __init__(self, value: object) -> None:
        self._value, self._contents = value, _frozen(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Container) and (self._value is other._value or self._contents == other._contents)


def settings_of(module: Module) -> Iterator[object]:
    """To be compared with `==`."""
    for name, value in vars(module).items():
        if name in HOOKS:
            yield tuple(value)
        elif name in _BOOKKEEPING:
            continue
        elif isinstance(value, _CONTAINERS):
            yield name, _Container(value)
        elif (frozen := _frozen(value)) is not None:
            yield name, frozen


def _frozen(value: object, depth: int = _DEEPEST) -> object:
    """None for what is no setting, such as a tensor."""
    if isinstance(value, _PLAIN) or (callable(value) and isinstance(value, Hashable)):
        return type(value), value
    if not isinstance(value, _CONTAINERS) or not depth:
        return None
    if (value.size if isinstance(value, np.ndarray) else len(value)) > _MOST_ELEMENTS:
        return id(value)
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return [_frozen(each, depth - 1) for each in (value.items() if isinstance(value, dict) else value)]
