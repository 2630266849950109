"""Strings and maps during import. The graph sees only tensors of numbers, and `runtime.edges` says how that works."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import INT32, INT64, Array, DType
from tensorkiln.graph import Graph, Signature, Tensor, TensorType
from tensorkiln.runtime.artifact.program import EdgeInfo, PortInfo, StepInfo
from tensorkiln.runtime.text import FUNCTIONS
from tensorkiln.sizes import Size, Symbol

_GUESSED_STRINGS = 128


@dataclass(frozen=True)
class Pool:
    name: str
    size: Size


@dataclass(frozen=True)
class Text:
    """A tensor of strings: each one's place in the pools, which are laid end to end."""

    places: Tensor
    pools: tuple[Pool, ...]

    @staticmethod
    def of(pool: Pool, shape: Sequence[Size]) -> Text:
        """All its strings, in order."""
        return Text(ops.reshape(ops.iota(pool.size), shape), (pool,))

    @property
    def pooled(self) -> Size:
        return sizes.total(pool.size for pool in self.pools)

    @property
    def is_in_order(self) -> bool:
        """Whether it is known to be all the strings of its pools, in their order."""
        places = self.places
        while places.node and isinstance(places.operator, ops.Reshape):
            (places,) = places.node.inputs
        return places.operator == ops.Iota(self.pooled)

    def read(self, table: Tensor) -> Tensor:
        """Each string's entry in a table that has one for each place."""
        return ops.take(table, self.places, 0)


@dataclass(frozen=True)
class MapValue:
    """Two vectors of one length."""

    keys: Tensor | Text
    values: Tensor | Text


@dataclass(frozen=True)
class MapSequence:
    """A map for each row of a matrix."""

    keys: list[int] | list[str]
    rows: Tensor


def is_edge_value(value: object) -> bool:
    return isinstance(value, Text | MapValue | MapSequence)


def with_shared_pools(texts: Sequence[Text]) -> list[Text]:
    """The same strings, as places in the same pools, so that the places may be mixed."""
    pools = tuple(dict.fromkeys(pool for text in texts for pool in text.pools))

    def starts(pools: Sequence[Pool]) -> dict[Pool, Size]:
        return dict(zip(pools, accumulate((pool.size for pool in pools), initial=0), strict=False))

    def moved(text: Text, new: dict[Pool, Size]) -> Tensor:
        places = text.places
        shift: Size = 0
        for number, (pool, start) in enumerate(starts(text.pools).items()):
            if new[pool] - start != shift:
                shifted, shift = ops.add(text.places, new[pool] - start), new[pool] - start
                places = ops.select(ops.less(text.places, start), places, shifted) if number else shifted
        return places

    shared = starts(pools)
    return [Text(moved(text, shared), pools) for text in texts]


class EdgeBuilder:
    """Records what is to happen in Python before a call. Each table that this gives is a further input of the graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.tables: list[Signature] = []
        self._constants: dict[str, list[str]] = {}
        self._vocabulary: dict[str, int] = {}
        self._steps: list[StepInfo] = []
        #: What each step gave. A body may be translated many times, and many nodes may look up one pool.
        self._results: dict[str, list[Any]] = {}
        #: The strings of an input arrive as their numbers in the vocabulary.
        self._inputs: dict[Pool, Tensor] = {}
        self._names = 0

    def input(self, numbers: Tensor) -> Text:
        pool = Pool(numbers.name, numbers.count)
        self._inputs[pool] = numbers
        return Text.of(pool, numbers.shape)

    def constant(self, strings: Array | Sequence[str]) -> Text:
        array = np.asarray(strings, object)
        return Text.of(self._constant_pool(array.ravel().tolist()), array.shape)

    def numbers_of(self, strings: Iterable[str]) -> Array:
        """Their numbers in the vocabulary, which gains those that it lacks."""
        return np.array([self._vocabulary.setdefault(string, len(self._vocabulary)) for string in strings], np.int64)

    def look_up(self, text: Text) -> Tensor:
        """Each string's number in the vocabulary, or -1."""
        return ops.cast(text.read(ops.concat(list(map(self._numbers_in, text.pools)), 0)), INT64)

    def run(self, function: str, texts: Sequence[Text], gives: Sequence[DType | Size | None], **keywords: Any) -> Any:
        """The results of a function of `runtime.text` on the pools of these texts.

        For each, `gives` has a vector's type, or else the size of a new pool, or None if only the call will show that.
        """
        reads = [[pool.name for pool in text.pools] for text in texts]
        if all(name in self._constants for read in reads for name in read):
            arguments = ([string for name in read for string in self._constants[name]] for read in reads)
            results = FUNCTIONS[function](*arguments, **keywords)
            return [self._constant_pool(each) if isinstance(each, list) else ops.constant(each) for each in results]
        return self._step(function, reads, gives, keywords)

    def describe(self, inputs: list[PortInfo], outputs: list[PortInfo], values: Sequence[object]) -> EdgeInfo:
        """Given the ports as users see them, and the value of each output."""
        named = [(port["name"], value) for port, value in zip(outputs, values, strict=True)]
        return {
            "inputs": inputs,
            "outputs": outputs,
            "pools": self._constants,
            "vocabulary": list(self._vocabulary),
            "steps": self._steps,
            "strings": {name: [pool.name for pool in x.pools] for name, x in named if isinstance(x, Text)},
            "keys": {name: x.keys for name, x in named if isinstance(x, MapSequence)},
        }

    def _step(
        self, function: str, reads: list[list[str]], gives: Sequence[DType | Size | None], keywords: dict[str, Any]
    ) -> list[Any]:
        if (key := json.dumps([function, reads, keywords])) not in self._results:
            names = [self._new_name(function) for _ in gives]
            self._steps.append({"function": function, "reads": reads, "keywords": keywords, "gives": names})
            self._results[key] = list(map(self._result, names, gives))
        return self._results[key]

    def _result(self, name: str, kind: DType | Size | None) -> Tensor | Pool:
        if isinstance(kind, DType):
            table = Tensor(TensorType(kind, (Symbol(name, guess=_GUESSED_STRINGS).size,)), name=name)
            self._graph.inputs.append(table)
            self.tables.append(Signature(name, table.type, (f"{name}[0]",)))
            return table
        pool = Pool(name, 0 if kind is None else kind)
        return replace(pool, size=self._numbers_in(pool).count) if kind is None else pool

    def _numbers_in(self, pool: Pool) -> Tensor:
        if pool.name in self._constants:
            return ops.constant(self.numbers_of(self._constants[pool.name]), INT32)
        if pool in self._inputs:
            return ops.reshape(self._inputs[pool], [pool.size])
        numbers: Tensor = self._step("look_up", [[pool.name]], [INT32], {})[0]
        return numbers

    def _constant_pool(self, strings: list[str]) -> Pool:
        name = self._new_name("constant")
        self._constants[name] = strings
        return Pool(name, len(strings))

    def _new_name(self, role: str) -> str:
        self._names += 1
        name = f"<{role} {self._names}>"
        return self._new_name(role) if any(x.name == name for x in self._graph.inputs) else name
