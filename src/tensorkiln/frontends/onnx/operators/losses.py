"""Loss functions."""

from __future__ import annotations

from tensorkiln import ops
from tensorkiln.dtypes import INT64
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.node import SourceNode
from tensorkiln.frontends.onnx.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.bounds import in_range
from tensorkiln.ops.layers import widened


@converter("NegativeLogLikelihoodLoss")
def likelihood_loss(node: SourceNode, x: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
    if x.rank < 2 or not labels.dtype.is_integer:
        raise ModelError(f"cannot score {x.type} against the labels {labels.type}")
    wide = widened(x)
    labels = ops.with_shape(ops.cast(labels, INT64), x.shape[:1] + x.shape[2:])
    is_ignored = ops.equal(labels, node.integer("ignore_index")) if node.has("ignore_index") else None

    def counted(values: Tensor) -> Tensor:
        return values if is_ignored is None else ops.select(is_ignored, 0, values)

    classes = in_range(counted(labels), "labels", 0, x.shape[1] - 1)
    chosen = ops.gather(wide, [0, None, *range(1, labels.rank)], [classes], labels.shape)
    if weights is None:
        shares = ops.full(labels.shape, 1, wide.dtype)
    else:
        shares = ops.take(ops.cast(ops.with_shape(weights, [x.shape[1]]), wide.dtype), classes, 0)
    loss = counted(ops.multiply(ops.elementwise("negate", chosen), shares))
    if (reduction := node.choice("reduction", ["none", "sum", "mean"], "mean")) != "none":
        loss, whole = (ops.reshape(ops.reduce("add", y, range(y.rank)), []) for y in (loss, counted(shares)))
        loss = ops.divide(loss, whole) if reduction == "mean" else loss
    return ops.cast(loss, x.dtype)


@converter("SoftmaxCrossEntropyLoss")
def cross_entropy_loss(node: SourceNode, x: Tensor, labels: Tensor, weights: Tensor | None = None) -> list[Tensor]:
    logarithms = ops.softmax(widened(x), 1, is_log=True)
    return [ops.cast(y, x.dtype) for y in (likelihood_loss(node, logarithms, labels, weights), logarithms)]
