"""Nodes to which the standard and ONNX Runtime give different shapes.

    Node                                    The standard            ONNX Runtime
    Squeeze with an empty `axes` input      drops no axis           drops every axis of size 1
    A pool with `ceil_mode` and VALID       rounds down             rounds up

A file's writer had one reading in mind, and the shapes that it declares, there or further on, may show which.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import combinations

from tensorkiln.errors import ModelError, NeedsValues, UnsupportedError
from tensorkiln.frontends.onnx.file.protos import GraphProto
from tensorkiln.frontends.onnx.file.source import OnnxSource, open_model
from tensorkiln.frontends.onnx.signatures import labels_of
from tensorkiln.frontends.source import Imported


@dataclass
class Readings:
    """Who is followed in one import of a file."""

    prefers_onnxruntime: bool = False
    #: The disputes in which the other is followed.
    exceptions: tuple[str, ...] = ()
    met: set[str] = field(default_factory=set)

    def follows_onnxruntime(self, dispute: str) -> bool:
        self.met.add(dispute)
        return self.prefers_onnxruntime != (dispute in self.exceptions)


def settled(source: OnnxSource, read: Callable[[Readings], Imported], *, prefers_onnxruntime: bool) -> Imported:
    """The preferred import, unless other readings contradict fewer of the file's declarations."""
    preferred = Readings(prefers_onnxruntime)
    best = _attempt(read, preferred)
    if preferred.met:
        graph, met = open_model(source)[0].graph, sorted(preferred.met)
        for exceptions in (each for count in range(len(met)) for each in combinations(met, count + 1)):
            if faults := _faults(graph, best):
                other = _attempt(read, Readings(prefers_onnxruntime, exceptions))
                best = other if _faults(graph, other) < faults else best
    if isinstance(best, Exception):
        raise best
    return best


def _attempt(read: Callable[[Readings], Imported], readings: Readings) -> Imported | Exception:
    try:
        return read(readings)
    except (ModelError, UnsupportedError) as error:
        if isinstance(error, NeedsValues) or not readings.met:
            raise
        return error


def _faults(graph: GraphProto, imported: Imported | Exception) -> int:
    """How many tensors are not of their declared shapes. An error is worse than all of them."""
    declarations = [*graph.value_info, *graph.output]
    if isinstance(imported, Exception):
        return len(declarations) + 1
    faults = 0
    for declared in declarations:
        x, labels = imported.tensors.get(declared.name), labels_of(declared.name, declared.type)
        if x is not None and labels is not None:
            faults += x.rank != len(labels) or any(
                isinstance(size, int) and isinstance(label, int) and size != label
                for size, label in zip(x.shape, labels, strict=True)
            )
    return faults
