"""Deferred execution: while kernels are being built, the program runs on, and its operators wait here in order.

Python thus meets all the operators of a pipeline before any has run, and the driver can build their kernels together
and in parallel. Whatever needs a tensor's elements drains the backlog. While it is empty, operators launch at once.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from tensorkiln.torch_internals import privateuse1

#: A program that never looks at a result must still make progress.
_MAX_LENGTH = 1 << 14

#: An action stays here until it has run, so that no other thread can overtake it.
waiting: deque[tuple[Callable[..., object], list[Any]]] = deque()
_draining = threading.Lock()


def submit(action: Callable[..., object], *operands: Any) -> None:
    """Calls the action once all earlier ones have run."""
    if waiting:
        defer(action, *operands)
    else:
        action(*operands)


def defer(action: Callable[..., object], *operands: Any) -> None:
    """The action may use a tensor's memory only through a `Layout`, since all other ways drain the backlog."""
    waiting.append((action, list(map(_snapshot, operands))))
    if len(waiting) > _MAX_LENGTH:
        drain()


def drain() -> None:
    """After Ctrl-C, which comes mostly during a build, the next drain goes on with the same action."""
    if not waiting:
        return
    with _draining:
        while waiting:
            action, operands = waiting[0]
            try:
                action(*operands)
            except Exception as error:
                waiting.popleft()
                error.add_note("This is from an earlier operator on 'ocl', which had been waiting for its kernels.")
                raise
            waiting.popleft()


def _snapshot(operand: Any) -> Any:
    """By the time that it is used, a tensor may have other strides, and one on the CPU other elements."""
    if not isinstance(operand, torch.Tensor):
        return operand
    return operand.detach().clone() if operand.is_cpu else privateuse1.alias_of(operand)
