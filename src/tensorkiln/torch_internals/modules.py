"""The state of modules, of optimisers and of the autograd engine."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch.nn import Module
from torch.optim.optimizer import Optimizer, _global_optimizer_post_hooks, _global_optimizer_pre_hooks

#: The method that is on the stack while a module runs.
MODULE_CALL = "_call_impl"


def own_attributes(module: Module) -> Iterator[tuple[str, Any]]:
    """Its parameters, buffers and plain attributes, and not those of its children."""
    return chain(module._parameters.items(), module._buffers.items(), vars(module).items())


def uncompiled(module: Module) -> Module:
    """The module that was given to `torch.compile`, if this is its result."""
    return getattr(module, "_orig_mod", module)


def step_hooks_of(optimizer: Optimizer) -> tuple[Mapping[int, Any], ...]:
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return *own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks


def mark_stepped(optimizer: Optimizer) -> None:
    """A scheduler warns unless the optimiser has made a step before it does."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def running_autograd_node() -> tuple[int, str] | None:
    """The sequence number and the name of the node that the backward pass is in."""
    node = torch._C._current_autograd_node()
    return (node._sequence_nr(), str(node.name())) if node else None


def next_sequence_number() -> int:
    """Of the next node that autograd makes on this thread."""
    return torch._C._autograd._get_sequence_nr()


def sequence_number(node: Any) -> int:
    """Autograd numbers the nodes of each thread in the order in which they are made."""
    return node._sequence_nr()  # type: ignore[no-any-return]
