"""Decision trees as a table for branchless traversal, by predication (Asadi, Lin and de Vries, 2014).

Each row is first turned into *keys*: unsigned integers that are ordered as its features are. A feature has a column of
keys for each way in which the trees treat its NaN, and one for each number that they test it against for equality.
Every decision is then `key > cut`, and a node is two words:

    cut     the key to compare with; in a leaf, the leaf's number
    link    in the low bits a column of keys, and in the others how far on the two children lie, side by side

A leaf's link is 0, and so is every key of column 0. A step from a leaf therefore stays there, with no test.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import INT32, INT64, UINT32, UINT64, Array, DType
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Value, where
from tensorkiln.ops.forms import Map, Operand
from tensorkiln.sizes import Index, Size


class Splits(NamedTuple):
    """Decisions as columns. A row goes right if its feature is above the threshold, or under equality is another."""

    features: Array
    thresholds: Array
    is_equality: Array
    missing_goes_right: Array
    #: `[decisions, 2]`: the left and the right branch, each a decision or `~n` for leaf `n`.
    children: Array


@dataclass(frozen=True, eq=False)
class NodeTable:
    #: For each column of keys, its feature and the `Keys` that it is made with.
    features: Array
    recipes: Array
    #: For each decision, its column and its cut.
    columns: Array
    cuts: Array
    #: `[nodes, 2]`, and the place there of each tree's root.
    nodes: Array
    roots: Array

    @staticmethod
    def of(splits: Splits, roots: Array) -> NodeTable:
        """Nodes stay in the source's order, in which a subtree is usually contiguous."""
        keys = _keys_of(splits.thresholds)
        values, value_numbers = np.unique(np.append(keys[splits.is_equality], keys.dtype.type(0)), return_inverse=True)
        kinds = (splits.features * 2 + splits.missing_goes_right) * len(values)
        kinds[splits.is_equality] += value_numbers[:-1]
        kinds, columns = np.unique(np.append(kinds, -1), return_inverse=True)
        columns, (kinds, value_numbers) = columns[:-1], np.divmod(np.maximum(kinds, 0), len(values))
        highest = np.full(len(kinds), np.iinfo(keys.dtype).max, keys.dtype)
        recipes = np.stack([highest * (kinds % 2 == 1), values[value_numbers], highest])
        recipes[2, 0], cuts = 0, np.where(splits.is_equality, 0, keys)

        # A root has a pair to itself, in front of its children's.
        is_root = np.zeros(len(columns), bool)
        is_root[roots] = True
        pairs = 2 * np.cumsum(1 + is_root) - 2
        places = np.append(pairs[:, None] + [0, 1], pairs[is_root] - 2)
        held = np.append(splits.children, np.flatnonzero(is_root))
        is_leaf, decision = held < 0, np.maximum(held, 0)
        links = np.where(is_leaf, 0, (pairs[decision] - places) << _column_bits(len(kinds)) | columns[decision])
        dtype = keys.dtype if np.abs(links).max() <= INT32.highest else UINT64.numpy
        nodes = np.zeros((pairs[-1] + 2, 2), dtype)
        nodes[places, 0], nodes[places, 1] = np.where(is_leaf, (~held).astype(dtype), cuts[decision]), links
        return NodeTable(kinds // 2, recipes, columns, cuts.astype(dtype), nodes, (pairs[roots] - 2).astype(np.int32))

    def keys_of(self, x: Tensor) -> Tensor:
        """`[rows, columns]`."""
        keys = ops.apply(Keys(), x, ops.constant(self.features, INT32), ops.constant(self.recipes))
        return ops.cast(keys, DType.of(self.nodes.dtype))

    def leaves_of(self, x: Tensor) -> Tensor:
        """For each row and each root, the number of the leaf that it ends in."""
        return ops.apply(TreeTraversal(), self.keys_of(x), ops.constant(self.roots), ops.constant(self.nodes))


def _column_bits(columns: Size) -> int:
    assert isinstance(columns, int)
    return (columns - 1).bit_length()


def decode_link(k: KernelBuilder, link: Value, columns: Size, dtype: DType) -> tuple[Size, Value]:
    """The column, and the distance to the left child, in that signed type."""
    bits, signed = _column_bits(columns), link.bitcast(INT32).to(dtype) if link.dtype is UINT32 else link.bitcast(INT64)
    return k.size(signed & (1 << bits) - 1, below=columns), (signed >> bits).to(dtype)


def _keys_of(x: Array) -> Array:
    """Both zeros have one key. None is 0, and only a NaN's is the highest."""
    bits, top = x.view(f"u{x.itemsize}"), 1 << 8 * x.itemsize - 1
    size = bits & top - 1
    return np.where(np.isnan(x), 2 * top - 1, np.where(bits >= top, top - size, top + size))


@dataclass(frozen=True)
class Keys(Map):
    """`[rows, columns]` of keys, given the rows, each column's feature, and `[3, columns]` of recipes.

    A recipe is the key for a NaN; one to XOR the others with, which leaves 0 just where they equal it; and a mask.
    """

    def infer(self, x: TensorType, features: TensorType, recipes: TensorType) -> TensorType:
        self.expect(recipes == TensorType(x.dtype.raw, (3, *features.shape)), "a recipe for each", features, recipes)
        return TensorType(recipes.dtype, (x.shape[0], *features.shape))

    def reference(self, x: Array, features: Array, recipes: Array) -> Array:
        seen, (missing, wanted, mask) = x[:, features].astype(f"f{recipes.itemsize}"), recipes
        keys = _keys_of(seen) ^ wanted
        return np.asarray(np.where(np.isnan(seen), missing, keys) & mask)

    def element(self, k: KernelBuilder, index: Index, x: Operand, features: Operand, recipes: Operand) -> Value:
        row, column = index
        missing, wanted, mask = (recipes[part, column] for part in range(3))
        seen, top = x[row, k.size(features[column,], below=x.shape[1])], 1 << recipes.dtype.bits - 1
        bits = seen.bitcast(recipes.dtype)
        key = where(bits >= top, top - (bits & top - 1), bits + top)
        return where(seen.is_nan(), missing, key ^ wanted) & mask

    def cost(self, *inputs: TensorType) -> Size:
        return 12


@dataclass(frozen=True)
class TreeTraversal(Map):
    """For each row of keys and each root, the number of the leaf that it ends in. Every path must end."""

    is_heavy = True

    def infer(self, keys: TensorType, roots: TensorType, nodes: TensorType) -> TensorType:
        self.expect(keys.dtype is nodes.dtype and nodes.shape[1:] == (2,), "nodes of the keys' type", keys, nodes)
        return TensorType(INT32, (keys.shape[0], *roots.shape))

    def reference(self, keys: Array, roots: Array, nodes: Array) -> Array:
        bits, links = _column_bits(keys.shape[1]), nodes[:, 1].view(f"i{nodes.itemsize}")
        rows, places = np.arange(len(keys)).reshape(-1, *[1] * roots.ndim), np.repeat(roots[None], len(keys), 0)
        while (link := links[places]).any():
            places = places + (link >> bits) + (keys[rows, link & (1 << bits) - 1] > nodes[places, 0])
        return np.asarray(nodes[places, 0], np.int32)

    def element(self, k: KernelBuilder, index: Index, keys: Operand, roots: Operand, nodes: Operand) -> Value:
        place = k.variable(roots[index[1:]])

        def word(which: int) -> Value:
            return nodes[k.size(place.get(), below=nodes.shape[0]), which]

        with k.repeat(lambda: word(1).differs(0)):
            column, distance = decode_link(k, word(1), keys.shape[1], INT32)
            place.set(place.get() + distance + (keys[index[0], column] > word(0)).to(INT32))
        return word(0).to(INT32)

    def cost(self, *inputs: TensorType) -> Size:
        return 200
