"""Small trees for many rows: every decision is taken for all rows, one in each byte of a vector.

As in V-QuickScorer (Lucchese et al., 2016), visiting all nodes with vectors beats following paths without them. A
row's state is the number of the leftmost leaf that it can still reach. Decisions come in preorder, and one whose own
leftmost leaf that is moves the rows that go right to the leftmost leaf on the right. A tree may have any shape.

So that a comparison takes a byte, keys are first *binned*: replaced by their ranks among their column's cuts.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import INT8, INT32, INT64, UINT8, Array
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Pointer, where
from tensorkiln.library.cpu.partition import Chunk
from tensorkiln.library.cpu.trees.totals import Totals, padded_scores
from tensorkiln.ops.special.trees import Forest
from tensorkiln.sizes import Index, Shape, Size
from tensorkiln.targets import Target

#: The values of a byte: the most leaves of a tree, and one more than the most cuts of a column of bins.
_BYTE = 256
#: The trees that are swept side by side. With several vectors of rows each, they hide the latency of a decision.
BUNDLE = 4
_SEARCHES_IN_FLIGHT = 16
_MOST_UNFOLDED = 1 << 20
#: In cycles: a decision for a vector of rows; and for one row, a step of a walk, its leaf, a swept leaf, and a bin.
_DECISION, _STEP, _WALKED_LEAF, _SWEPT_LEAF, _BIN = 1.3, 2, 6, 1, 6


def block_rows(target: Target) -> int:
    return 2 * target.vector_bytes


def fewest_rows(forest: Forest, target: Target) -> int | None:
    """From how many rows on a block is swept faster than it is walked. None if no block is."""
    leaves, block = forest.paths[forest.roots], block_rows(target)
    # A subtree that is shared is unfolded, and a small file must not make a vast table that way.
    unfolded = leaves.sum() * (forest.scores.shape[1] + 2)
    if leaves.max() > _BYTE or (leaves.sum() > 2 * len(forest.splits.children) and unfolded > _MOST_UNFOLDED):
        return None
    columns = len(forest.table.features) + leaves.sum() / _BYTE / 4
    saved = (_STEP * np.log2(leaves) + _WALKED_LEAF - _SWEPT_LEAF).sum() - _BIN * columns
    spent = _DECISION * leaves.sum() * block / target.vector_bytes
    return math.ceil(spent / saved) if spent < saved * block else None


def sweep_operands(forest: Forest, keys: Tensor, fewest: int, target: Target) -> list[Tensor]:
    """The tensors of a `Sweep`."""
    columns, ranks, cuts, searches = _bin_columns(forest.table.columns, forest.table.cuts)
    bins = ops.apply(BinKeys(block_rows(target), fewest), keys, ops.constant(cuts), ops.constant(searches, INT32))

    # Trees of like size share a bundle. The last is filled up with -1.
    leaves = forest.paths.clip(max=_BYTE).astype(np.int64)
    roots = np.take_along_axis(forest.roots, np.argsort(-leaves[forest.roots], 1, kind="stable"), 1)
    roots = np.pad(roots, [(0, 0), (0, -roots.shape[1] % BUNDLE)], constant_values=-1).ravel()
    starts = np.append(0, np.cumsum(leaves[roots[::BUNDLE]] - 1))
    # A bundle's trees have one leaf more than they have decisions. Spare decisions send no row right.
    decisions = np.tile([0, INT8.highest, 0, 0], (starts[-1], BUNDLE, 1))
    leaf_numbers = np.full((starts[-1] + len(starts) - 1, BUNDLE), -1)

    (trees,) = np.nonzero(roots >= 0)
    branches, steps, firsts = roots[trees], starts[trees // BUNDLE], np.zeros_like(trees)
    while len(trees):
        is_leaf, bundles = branches < 0, trees // BUNDLE
        leaf_numbers[(starts[bundles] + bundles + firsts)[is_leaf], trees[is_leaf] % BUNDLE] = ~branches[is_leaf]
        trees, at, steps, firsts = (column[~is_leaf] for column in (trees, branches, steps, firsts))
        left, right = forest.splits.children[at].T
        fields = columns[at] * block_rows(target), ranks[at] + INT8.lowest, firsts, firsts + leaves[left]
        decisions[steps, trees % BUNDLE] = np.stack(fields, 1)
        trees, branches = np.tile(trees, 2), np.append(left, right)
        steps, firsts = np.append(steps + 1, steps + leaves[left]), np.append(firsts, firsts + leaves[left])

    # Each byte fills a word, since x86 broadcasts a word as it loads it, and a byte only with a shuffle.
    decisions[..., 1:] = decisions[..., 1:] % _BYTE * 0x01010101
    scores = padded_scores(target, forest.scores)[leaf_numbers.ravel()].astype(np.float64)
    scores[leaf_numbers.ravel() < 0] = forest.identity
    return [bins, ops.constant(starts, INT32), ops.constant(decisions.astype(np.int32)), ops.constant(scores)]


def _bin_columns(columns: Array, cuts: Array) -> tuple[Array, Array, Array, Array]:
    """For each decision its column of bins and its cut's rank there, and then the tables of `BinKeys`."""
    values, numbers = np.unique(cuts, return_inverse=True)
    pairs, numbers = np.unique(columns * len(values) + numbers, return_inverse=True)
    sources, cuts = pairs // len(values), values[pairs % len(values)]
    ranks = (np.arange(len(pairs)) - np.searchsorted(sources, sources)) % (_BYTE - 1)
    (firsts,) = np.nonzero(ranks == 0)
    counts = np.diff(firsts, append=len(pairs))
    depths = np.frexp(counts)[1].astype(np.int64)

    starts = np.cumsum(1 << depths) - (1 << depths)
    owners = np.repeat(np.arange(len(firsts)), 1 << depths)
    places = np.maximum(np.arange(len(owners)) - starts[owners], 1)
    levels = np.frexp(places)[1]
    in_order = ((2 * places + 1 - (1 << levels)) << depths[owners] - levels) - 1
    heaps = cuts[firsts[owners] + np.minimum(in_order, counts[owners] - 1)]
    heaps[in_order >= counts[owners]] = np.iinfo(cuts.dtype).max
    searches = np.stack([sources[firsts], starts, depths], 1)
    return (np.cumsum(ranks == 0) - 1)[numbers], ranks[numbers], heaps, searches


@dataclass(frozen=True)
class BinKeys(ops.Procedure):
    """`[blocks, columns, block]`: how many cuts of a column each key is above, from -128 up.

    After the keys come the cuts, as binary search trees in Eytzinger order, from index 1. Then, for each column of
    bins, its column of keys, where its tree starts, and how deep that is. A block of too few rows is left unwritten.
    """

    block: int
    fewest: int

    def infer(self, keys: TensorType, cuts: TensorType, searches: TensorType) -> TensorType:
        return TensorType(INT8, (sizes.ceil_divide(keys.shape[0], self.block), searches.shape[0], self.block))

    def reference(self, keys: Array, cuts: Array, searches: Array) -> Array:
        keys = np.pad(keys, [(0, -len(keys) % self.block), (0, 0)]).reshape(-1, self.block, keys.shape[1])
        bins = [(keys[..., [at]] > cuts[start + 1 : start + (1 << depth)]).sum(-1) for at, start, depth in searches]
        return np.asarray(np.stack(bins, 1) + INT8.lowest, np.int8)

    def space(self, keys: TensorType, cuts: TensorType, searches: TensorType) -> Shape:
        return self.infer(keys, cuts, searches).shape[:1]

    def run(
        self, k: KernelBuilder, index: Index, operands: Sequence[ops.Operand], results: Sequence[ops.Result]
    ) -> None:
        (block,), (keys, cuts, searches), (bins,) = index, operands, results
        rows = Chunk.of(block, self.block, keys.shape[0])
        with k.when(sizes.at_most(self.fewest, rows.count)):
            for column in k.loop(searches.shape[0]):
                source, start, depth = (searches[column, field].to(INT64) for field in range(3))
                for group in k.loop(sizes.ceil_divide(rows.count, _SEARCHES_IN_FLIGHT)):
                    own = [group * _SEARCHES_IN_FLIGHT + member for member in range(_SEARCHES_IN_FLIGHT)]
                    present = (rows.start + sizes.minimum(row, rows.count - 1) for row in own)
                    wanted = [keys[k.let(row, below=keys.shape[0]), k.size(source)] for row in present]
                    places = [k.variable(1) for _ in own]
                    for _ in k.loop(k.size(depth, lowest=1)):
                        for key, place in zip(wanted, places, strict=True):
                            at = place.get()
                            place.set(at + at + (key > cuts[k.size(start) + k.size(at),]).to(INT64))
                    for row, place in zip(own, places, strict=True):
                        rank = place.get() - (k.value(1) << depth) + INT8.lowest
                        bins[block, column, k.let(row, below=self.block)] = rank.to(INT8)


class Sweep(NamedTuple):
    """The bins of a block of rows, and the bundles of trees."""

    bins: Pointer
    #: Where each bundle's decisions start.
    starts: Pointer
    #: `[steps, BUNDLE, 4]`: where the bins lie, the cut, the leftmost leaf, and the leftmost leaf on the right.
    decisions: Pointer
    #: `[leaves, BUNDLE, width]`.
    scores: Pointer

    def run(self, k: KernelBuilder, rows: Size, bundles: Chunk, totals: Totals) -> None:
        lanes, block = k.target.vector_bytes, block_rows(k.target)
        reached = k.scratch(INT8, BUNDLE * block)
        for bundle in k.loop(bundles.start + bundles.count, start=bundles.start):
            start, stop = (k.size(self.starts[bundle + which].to(INT64)) for which in range(2))
            states = {at: k.variable(0, INT8, lanes=lanes) for at in range(0, BUNDLE * block, lanes)}
            for step in k.loop(stop, start=start):
                for tree in range(BUNDLE):
                    fields = self.decisions + (step * BUNDLE + tree) * 4
                    bins = self.bins + k.size(fields[0].to(INT64))
                    cut, first, right = (fields[field].splat(k.width).bitcast(INT8) for field in (1, 2, 3))
                    for row in range(0, block, lanes):
                        state = states[tree * block + row]
                        leaf = state.get()
                        state.set(where((bins.load(row, lanes) > cut) & leaf.equals(first), right, leaf))
            for at, state in states.items():
                reached.store(at, state.get())
            for own in k.loop(rows):
                leaves = (k.size(reached[tree * block + own].bitcast(UINT8).to(INT64)) for tree in range(BUNDLE))
                totals.add(own, self.scores, [(start + bundle + x) * BUNDLE + tree for tree, x in enumerate(leaves)])
