"""Giving each node of a traced step the path of the module that it came from, in the backward pass too."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import partial
from operator import itemgetter

import torch

LOSS = "loss"
_LABEL = "nn_module_stack"


def path_of(stack: Sequence[str], paths: Mapping[int, str]) -> str:
    """Of the innermost module that has one. Dynamo's key for a module is its `id`, and "@2" for its third call."""
    known = (paths.get(int(head)) for key in reversed(stack) if (head := key.partition("@")[0]).isdigit())
    return next(filter(None, known), "")


class Labeller:
    """Labels the nodes that tracing adds to a graph, by what was running at the time."""

    def __init__(self, graph: torch.fx.Graph) -> None:
        self._graph, self.label = graph, ""
        #: Autograd numbers its nodes as it makes them. These are the numbers from which each label held.
        self._history: list[tuple[int, str]] = [(-1, "")]

    def switch(self, label: str) -> None:
        """An empty label leaves nodes with their own names."""
        for node in reversed(self._graph.nodes):
            if _LABEL in node.meta:
                break
            node.meta[_LABEL] = {self.label: (self.label, None)}
        self.label = label
        self._history.append((torch._C._autograd._get_sequence_nr(), label))

    def follow_backward(self, loss: torch.Tensor) -> None:
        seen, pending = set(), [loss.grad_fn]
        while pending:
            if (function := pending.pop()) is not None and function not in seen:
                seen.add(function)
                _, path = self._history[bisect_right(self._history, function._sequence_nr(), key=itemgetter(0)) - 1]
                function.register_prehook(
                    partial(self._enter_backward, f"{path} (backward)" if path else function.name())
                )
                pending += (earlier for earlier, _ in function.next_functions)

    def _enter_backward(self, label: str, _: object) -> None:
        self.switch(label)
