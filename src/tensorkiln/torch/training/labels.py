"""Where each node of a step's trace comes from: its module, the user's line, and its checkpoint."""

from __future__ import annotations

import logging
import re
import sysconfig
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path

import torch

from tensorkiln.frontends.torch.translation import LINE
from tensorkiln.torch.training.checkpoints import CHECKPOINT, IS_BACKWARD
from tensorkiln.torch_internals.modules import next_sequence_number, sequence_number

_LABEL = "nn_module_stack"
#: The folders of code that only passes a call on, and of code that the user has installed and not written.
_MACHINERY = (str(Path(__file__).parent), *torch.__path__, *logging.__path__)
_INSTALLED = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), str(Path(torch.__path__[0]).parent))


def users_line(frames: Iterable[tuple[str, int | str | None]]) -> str:
    """Given each frame's file and line, outermost first. A library's line follows if the user's calls one."""
    lines = [f"{file}:{number}" for file, number in frames if not file.startswith(_MACHINERY)]
    own = [line for line in lines if not line.startswith(_INSTALLED)]
    return ", which calls ".join(dict.fromkeys([*own[-1:], *lines[-1:]]))


def frames_in(stack_trace: str) -> list[tuple[str, str]]:
    return re.findall(r'File "(.*)", line (\d+)', stack_trace)


def path_of(stack: Sequence[str], paths: Mapping[int, str]) -> str:
    """Of the innermost module that has one. Dynamo's key for a module is its `id`, and "@2" for its third call."""
    known = (paths.get(int(head)) for key in reversed(stack) if (head := key.partition("@")[0]).isdigit())
    return next(filter(None, known), "")


class Labeller:
    """Labels the nodes of a graph as it is traced. Those of the backward pass take after their forward nodes."""

    def __init__(self, graph: torch.fx.Graph) -> None:
        self._graph, self._path, self._line = graph, "", ""
        #: Autograd numbers its nodes as it makes them. These are the numbers from which each path and line held.
        self._history: list[tuple[int, str, str]] = [(-1, "", "")]
        #: How many checkpoints have begun, and in how many the trace is now.
        self._checkpoints = self._depth = 0
        self._is_backward = False

    def switch(self, path: str, line: str = "") -> None:
        """An empty path leaves nodes with their own names."""
        self._label_new_nodes()
        self._path, self._line = path, line
        self._history.append((next_sequence_number(), path, line))

    def mark_checkpoint(self, is_entered: bool) -> None:
        """One inside another is just a part of it."""
        self._label_new_nodes()
        self._checkpoints += is_entered and not self._depth
        self._depth += 1 if is_entered else -1

    def follow_backward(self, loss: torch.Tensor) -> None:
        """Call it between the two passes."""
        self._label_new_nodes()
        self._is_backward = True
        seen, pending = set(), [loss.grad_fn]
        while pending:
            if (function := pending.pop()) is not None and function not in seen:
                seen.add(function)
                place = bisect_right(self._history, sequence_number(function), key=itemgetter(0)) - 1
                _, path, line = self._history[place]
                function.register_prehook(
                    partial(self._enter_backward, f"{path} (backward)" if path else function.name(), line)
                )
                pending += (earlier for earlier, _ in function.next_functions)

    def _enter_backward(self, path: str, line: str, _: object) -> None:
        self.switch(path, line)

    def _label_new_nodes(self) -> None:
        for node in reversed(self._graph.nodes):
            if _LABEL in node.meta:
                break
            node.meta[_LABEL], node.meta[LINE] = {self._path: (self._path, None)}, self._line
            node.meta[CHECKPOINT] = self._checkpoints if self._depth else None
            node.meta[IS_BACKWARD] = self._is_backward
