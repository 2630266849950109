"""Interleaved, branchless tree traversal (Asadi, Lin and de Vries, 2014), over a work list that is compacted.

A step is two dependent loads, so it is all latency, and a gather costs more than its lanes' scalar loads on most CPUs.
Several *walkers*, each a row in a tree, therefore step side by side in scalar registers. They are the rows of one tree
if there are many rows, and the trees of one row if there are few. Paths differ in length, so every few steps the
walkers that have reached a leaf are dropped from the list, with no branch to mispredict.
"""

from __future__ import annotations

from typing import NamedTuple

from tensorkiln import sizes
from tensorkiln.dtypes import INT64, UINT32
from tensorkiln.kernel import KernelBuilder, Pointer, Value
from tensorkiln.library.cpu.partition import Chunk, blocks
from tensorkiln.library.cpu.trees.totals import Totals
from tensorkiln.ops.special.tree_nodes import decode_link
from tensorkiln.sizes import Size

#: More than x86 has registers: a spill costs less than the latency that it hides.
_IN_FLIGHT = 16
_STEPS_PER_PASS = 4
#: The walkers in the list. Their rows of keys and their tree should share the first-level cache.
_LIST = 256


class Walk(NamedTuple):
    """A `NodeTable` in memory, with the keys of a block of rows."""

    keys: Pointer
    columns: int
    roots: Pointer
    nodes: Pointer
    scores: Pointer
    #: How many steps to take before the first look for leaves.
    depth: int

    def run(self, k: KernelBuilder, rows: Size, trees: Chunk, totals: Totals) -> None:
        walkers = k.scratch(INT64, _LIST + _IN_FLIGHT)
        for bundle in blocks(k, trees.count, sizes.maximum(_LIST // sizes.maximum(rows, 1), 1)):
            for run in blocks(k, rows, _LIST):
                for tree in k.loop(bundle.count):
                    root = self.roots[trees.start + bundle.start + tree].to(INT64)
                    for row in k.loop(run.count):
                        walkers[tree * run.count + row] = _walker(root, k.value(run.start + row))
                self._drain(k, walkers, bundle.count * run.count, totals)

    def _drain(self, k: KernelBuilder, walkers: Pointer, count: Size, totals: Totals) -> None:
        arrived = k.scratch(INT64, _LIST + _IN_FLIGHT)
        left, steps = k.variable(count), k.variable(self.depth)
        with k.repeat(lambda: left.get() > 0):
            listed, going = k.size(left.get(), below=_LIST + 1), k.variable(0)
            for spare in range(_IN_FLIGHT):
                walkers[listed + spare] = walkers[listed - 1]
            for group in k.loop(sizes.ceil_divide(listed, _IN_FLIGHT)):
                self._advance(k, walkers + group * _IN_FLIGHT, k.size(steps.get(), lowest=1))
            for position in k.loop(listed):
                walker, kept = walkers[position], k.size(going.get())
                walkers[kept] = arrived[position - kept] = walker
                going.set(going.get() + self.nodes[2 * k.size(_place(walker)) + 1].differs(0).to(INT64))
            for position in k.loop(listed - k.size(going.get())):
                walker = arrived[position]
                totals.add(k.size(_row(walker)), self.scores, [k.size(self.nodes[2 * k.size(_place(walker))])])
            left.set(going.get())
            steps.set(_STEPS_PER_PASS)

    def _advance(self, k: KernelBuilder, group: Pointer, steps: Size) -> None:
        walkers = [group[member] for member in range(_IN_FLIGHT)]
        places = [k.variable(_place(walker)) for walker in walkers]
        keys = [(self.keys + k.size(_row(walker)) * self.columns).as_type(self.keys.dtype) for walker in walkers]
        for _ in k.loop(steps):
            for place, row in zip(places, keys, strict=True):
                node = self.nodes + 2 * k.size(place.get())
                column, distance = decode_link(k, node[1], self.columns, INT64)
                place.set(place.get() + distance + (row[column] > node[0]).to(INT64))
        for member, place in enumerate(places):
            group.as_type(UINT32)[2 * member] = place.get().to(UINT32)


def _walker(place: Value, row: Value) -> Value:
    return row << 32 | place


def _place(walker: Value) -> Value:
    return walker.to(UINT32).to(INT64)


def _row(walker: Value) -> Value:
    return walker >> 32
