"""Which module an eager operator belongs to. Hooks would tell too, but torch.compile would trace them."""

from __future__ import annotations

import sys
import traceback
import weakref

import torch
from torch.nn import Module

_METHODS = ("_call_impl", "step")


class Callers:
    def __init__(self) -> None:
        self._paths: weakref.WeakKeyDictionary[Module, dict[int, str]] = weakref.WeakKeyDictionary()
        #: By the numbers of autograd's nodes, where each was made.
        self._makers: dict[int, str] = {}

    def name(self, operator: object) -> str:
        """The path of the innermost module within the outermost, or else the operator's own name."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name in _METHODS)
        owners = [x for frame in frames if isinstance(x := frame.f_locals.get("self"), Module | torch.optim.Optimizer)]
        modules, own_name = [x for x in owners if isinstance(x, Module)], str(operator).split(".")[1]
        if node := torch._C._current_autograd_node():
            maker = self._makers.get(node._sequence_nr())
            return f"{maker} (backward)" if maker else str(node.name())
        if not modules:
            return f"{type(owners[0]).__name__}.step" if owners else own_name
        if (root := modules[-1]) not in self._paths:
            self._paths[root] = {id(module): path for path, module in root.named_modules()}
        is_leaf = next(root.children(), None) is None
        path = type(root).__name__ if is_leaf else next(filter(None, map(self._paths[root].get, map(id, modules))), "")
        if path:
            # Autograd has just made the node for this operator, if it has one.
            self._makers.setdefault(torch._C._autograd._get_sequence_nr() - 1, path)
        return path or own_name
