"""Constants, shapes, ranges and random tensors. A seeded sequence is repeatable, but unlike other engines'."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.control.strings import Text
from tensorkiln.frontends.onnx.file.protos import AttributeProto
from tensorkiln.frontends.onnx.node import SourceNode, as_scalar, require_rank, required_sizes
from tensorkiln.frontends.onnx.registry import MICROSOFT, converter
from tensorkiln.graph import Tensor
from tensorkiln.ops import ranges
from tensorkiln.ops.checks import as_length
from tensorkiln.ops.special.random import random, random_key, sample_categorical
from tensorkiln.sizes import LARGEST_AXIS, Size

_PLAIN_VALUES = {
    "value_float": (AttributeProto.FLOAT, FLOAT32),
    "value_floats": (AttributeProto.FLOATS, FLOAT32),
    "value_int": (AttributeProto.INT, INT64),
    "value_ints": (AttributeProto.INTS, INT64),
}


@converter("Constant")
def constant(node: SourceNode) -> Tensor | Text:
    for name, (kind, dtype) in _PLAIN_VALUES.items():
        if node.has(name):
            return ops.constant(node.attribute(name, kind), dtype)
    if node.has("sparse_value"):
        storage = node.scope.context.storage
        return ops.constant(storage.dense(node.attribute("sparse_value", AttributeProto.SPARSE_TENSOR)))
    if node.has("value_string"):
        return node.edges.constant(np.array(node.text("value_string"), object))
    return node.scope.constant(node.string_array("value_strings") if node.has("value_strings") else node.array("value"))


@converter("ConstantOfShape")
def constant_of_shape(node: SourceNode, shape: Tensor) -> Tensor:
    value = as_scalar(ops.constant(node.array("value") if node.has("value") else np.float32(0)), "value")
    return ops.broadcast_to(value, [as_length(size, "sizes") for size in required_sizes(node, "shape", shape)])


@converter("Shape")
def shape_of(node: SourceNode, x: Tensor) -> Tensor:
    return ops.from_sizes(x.shape[node.integer("start", 0) : node.integer("end", x.rank)])


@converter("Size")
def size_of(node: SourceNode, x: Tensor) -> Tensor:
    return ops.scalar(x.count, INT64)


@converter("Identity", takes_any_value=True)
def identity(node: SourceNode, value: object) -> list[object]:
    return [value]


@converter("Range", ignorable=["stash_type"])
def arange(node: SourceNode, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    named = {"start": start, "limit": limit, "delta": delta}
    return ranges.arange(*(as_scalar(x, name) for name, x in named.items()))


def _diagonal(x: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's number; and each row's column on the diagonal so far above the main one, or one just outside."""
    rows, columns = x.shape[-2:]
    dtype = INT32 if sizes.proves_at_most(columns, LARGEST_AXIS) else INT64
    own = ops.add(ops.unsqueeze(ops.iota(rows), 1), ops.clip(offset, -rows, columns))
    return ops.cast(ops.iota(columns), dtype), ops.cast(ops.clip(own, -1, columns), dtype)


@converter("EyeLike")
def eye_like(node: SourceNode, x: Tensor) -> Tensor:
    require_rank(x, "an input", 2)
    is_diagonal = ops.equal(*_diagonal(x, ops.scalar(node.integer("k", 0), INT64)))
    return ops.cast(is_diagonal, node.dtype("dtype", x.dtype))


@converter("Trilu", domain=MICROSOFT)
@converter("Trilu")
def trilu(node: SourceNode, x: Tensor, k: Tensor | None = None) -> Tensor:
    if x.rank < 2:
        raise ModelError(f"needs matrices, but got {x.type}")
    columns, border = _diagonal(x, as_scalar(k or ops.scalar(0, INT64), "k"))
    is_kept = ops.less_equal(border, columns) if node.flag("upper", True) else ops.less_equal(columns, border)
    return ops.select(is_kept, x, 0)


def _key(node: SourceNode) -> Tensor:
    read = node.integer if node.op_type == "Dropout" else node.number
    return random_key(read("seed") if node.has("seed") else None, node.scope.context.control.iterations)


def _draw(node: SourceNode, shape: Sequence[Size], dtype: DType) -> Tensor:
    if not dtype.is_float:
        raise ModelError(f"gives floats, but was asked for {dtype}")
    if is_normal := "Normal" in node.op_type:
        start, scale = node.number("mean", 0), node.number("scale", 1)
    else:
        start, scale = node.number("low", 0), node.number("high", 1) - node.number("low", 0)
    return ops.cast(ops.add(ops.multiply(random(_key(node), shape, dtype, is_normal=is_normal), scale), start), dtype)


@converter("RandomNormal", "RandomUniform")
def random_tensor(node: SourceNode) -> Tensor:
    return _draw(node, [as_length(size, "sizes") for size in node.integers("shape")], node.dtype("dtype", FLOAT32))


@converter("RandomNormalLike", "RandomUniformLike")
def random_like(node: SourceNode, x: Tensor) -> Tensor:
    return _draw(node, x.shape, node.dtype("dtype", x.dtype))


@converter("Bernoulli")
def bernoulli(node: SourceNode, probabilities: Tensor) -> Tensor:
    draws = random(_key(node), probabilities.shape, probabilities.dtype)
    return ops.cast(ops.less(draws, ops.cast(probabilities, draws.dtype)), node.dtype("dtype", probabilities.dtype))


@converter("Multinomial")
def multinomial(node: SourceNode, logits: Tensor) -> Tensor:
    require_rank(logits, "log-probabilities", 2)
    count = as_length(node.integer("sample_size", 1), "a sample size")
    return ops.cast(sample_categorical(_key(node), logits, count), node.dtype("dtype", INT32))


@converter("Dropout", ignorable=["ratio", "seed", "is_test"])
def dropout(
    node: SourceNode, x: Tensor, ratio: Tensor | None = None, is_training: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if is_training is None or ops.number_in(is_training) == 0:
        return x, ops.full(x.shape, 1, BOOL if node.opset >= 10 else x.dtype)
    draws = random(_key(node), x.shape, x.dtype)
    ratio = ops.cast(as_scalar(ratio or ops.scalar(0.5, FLOAT32), "ratio"), draws.dtype)
    ratio = ops.select(as_scalar(is_training, "training_mode"), ratio, 0)
    is_kept = ops.less_equal(ratio, draws)
    scales = ops.select(is_kept, ops.divide(1, ops.subtract(1, ratio)), 0)
    return ops.cast(ops.multiply(ops.cast(x, draws.dtype), scales), x.dtype), is_kept
