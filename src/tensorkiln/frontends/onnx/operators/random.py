"""Random tensors. A node with a seed gives a repeatable sequence, though not that of other engines."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import ops
from tensorkiln.dtypes import BOOL, FLOAT32, INT32, DType
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.arguments import as_scalar
from tensorkiln.frontends.onnx.node import SourceNode, require_rank
from tensorkiln.frontends.onnx.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.checks import as_length
from tensorkiln.ops.special.random import draw_classes, random, random_key
from tensorkiln.sizes import Size


def _key(node: SourceNode) -> Tensor:
    read = node.integer if node.op_type == "Dropout" else node.number
    return random_key(read("seed") if node.has("seed") else None, node.scope.model.paths.turns)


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
def bernoulli(node: SourceNode, chances: Tensor) -> Tensor:
    draws = random(_key(node), chances.shape, chances.dtype)
    return ops.cast(ops.less(draws, ops.cast(chances, draws.dtype)), node.dtype("dtype", chances.dtype))


@converter("Multinomial")
def multinomial(node: SourceNode, logits: Tensor) -> Tensor:
    require_rank(logits, "log-probabilities", 2)
    count = as_length(node.integer("sample_size", 1), "a sample size")
    return ops.cast(draw_classes(_key(node), logits, count), node.dtype("dtype", INT32))


@converter("Dropout", harmless=["ratio", "seed", "is_test"])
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
