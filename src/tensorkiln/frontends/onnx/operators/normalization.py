"""Softmax, the norms and the cross-entropy losses."""

from __future__ import annotations

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, INT64
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.node import SourceNode, checked_axes
from tensorkiln.frontends.onnx.operators.shapes import as_matrix
from tensorkiln.frontends.onnx.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.data_checks import in_range
from tensorkiln.ops.nn.normalization import affine, batch_norm, channel_affine, group_norm, moments, norm_statistics
from tensorkiln.ops.reduction import vector_norm
from tensorkiln.ops.views import per_channel


@converter("Softmax", "LogSoftmax")
def softmax(node: SourceNode, x: Tensor) -> Tensor:
    is_log = node.op_type == "LogSoftmax"
    axis = node.axis(x.rank, default=-1 if node.opset >= 13 or x.rank == 1 else 1)
    if node.opset >= 13 or all(size == 1 for size in x.shape[axis + 1 :]):
        return ops.softmax(x, axis, is_log=is_log)
    return ops.reshape(ops.softmax(as_matrix(x, axis), 1, is_log=is_log), x.shape)


def _require_channels(x: Tensor) -> None:
    if x.rank < 2:
        raise ModelError(f"needs a tensor with batch and channel axes, but got {x.type}")


@converter("LayerNormalization", ignorable=["stash_type"])
def layer_norm(node: SourceNode, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> list[Tensor]:
    axes, epsilon = range(node.axis(x.rank, default=-1), x.rank), node.number("epsilon", 1e-5)
    y = affine(ops.normalize(x, axes, epsilon), scale, bias)
    if node.output_count == 1:
        return [y]
    return [y, *norm_statistics(x, axes, epsilon, node.dtype("stash_type", FLOAT32), is_centered=True)]


@converter("RMSNormalization", "SimplifiedLayerNormalization", ignorable=["stash_type"])
def rms_norm(node: SourceNode, x: Tensor, scale: Tensor) -> list[Tensor]:
    """ONNX Runtime's optimiser writes the second name into the standard domain."""
    axes, epsilon = range(node.axis(x.rank, default=-1), x.rank), node.number("epsilon", 1e-5)
    y = affine(ops.cast(ops.normalize(x, axes, epsilon, is_centered=False), scale.dtype), scale)
    if node.output_count == 1:
        return [y]
    return [y, norm_statistics(x, axes, epsilon, node.dtype("stash_type", FLOAT32), is_centered=False)[1]]


@converter("InstanceNormalization")
def instance_norm(node: SourceNode, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    _require_channels(x)
    y = ops.normalize(x, range(2, x.rank), node.number("epsilon", 1e-5))
    return channel_affine(y, scale, bias)


@converter("GroupNormalization", ignorable=["stash_type"])
def group_normalization(node: SourceNode, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """Before opset 21 the scale and the bias had an element for each group."""
    _require_channels(x)
    return group_norm(x, node.integer("num_groups"), node.number("epsilon", 1e-5), scale, bias)


@converter("BatchNormalization", ignorable=["momentum", "is_test"])
def batch_normalization(
    node: SourceNode, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor
) -> list[Tensor]:
    computed = ops.upcast(ops.unsqueeze(x, 1) if x.rank == 1 else x)
    _require_channels(computed)

    def broadcast(parameter: Tensor) -> Tensor:
        parameter = ops.cast(parameter, computed.dtype)
        return per_channel(parameter, computed) if node.flag("spatial", True) else ops.unsqueeze(parameter, 0)

    center, used_variance, running = broadcast(mean), broadcast(variance), []
    if node.flag("training_mode") or (node.opset < 14 and node.wants(1)):
        momentum = node.number("momentum", 0.9)
        measured = moments(computed, [0, *range(2, computed.rank)])
        for given, old, new in zip((mean, variance), (center, used_variance), measured, strict=True):
            averaged = ops.add(ops.multiply(old, momentum), ops.multiply(new, 1 - momentum))
            running.append(ops.cast(ops.reshape(averaged, given.shape), given.dtype))
        center, used_variance = measured
    y = batch_norm(computed, center, used_variance, node.number("epsilon", 1e-5), broadcast(scale), broadcast(bias))
    return [ops.reshape(ops.cast(y, x.dtype), x.shape), *running]


@converter("MeanVarianceNormalization")
def mean_variance_norm(node: SourceNode, x: Tensor) -> Tensor:
    """Until opset 9 it had the flags `across_channels` and `normalize_variance`."""
    axes = node.integers("axes", [0, 1, 2, 3] if node.flag("across_channels") else [0, 2, 3])
    mean, variance = moments(ops.upcast(x), checked_axes(axes, x.rank) or range(x.rank))
    centered, deviation = ops.subtract(ops.upcast(x), mean), ops.add(ops.sqrt(variance), node.number("epsilon", 1e-9))
    return ops.cast(ops.divide(centered, deviation) if node.flag("normalize_variance", True) else centered, x.dtype)


@converter("LpNormalization")
def lp_norm(node: SourceNode, x: Tensor) -> Tensor:
    if (order := node.integer("p", 2)) not in (1, 2):
        raise ModelError(f"needs p to be 1 or 2, but it is {order}")
    norm = vector_norm(ops.upcast(x), order, [node.axis(x.rank, default=-1)])
    return ops.cast(ops.select(ops.equal(norm, 0), 0, ops.divide(ops.upcast(x), norm)), x.dtype)


@converter("LRN")
def local_response_norm(node: SourceNode, x: Tensor) -> Tensor:
    _require_channels(x)
    size, computed = node.integer("size"), ops.upcast(x)
    squares = ops.reshape(ops.multiply(computed, computed), [x.shape[0], 1, x.shape[1], sizes.product(x.shape[2:])])
    nearby = ops.pool("add", squares, [ops.Window(size, before=(size - 1) // 2, after=size // 2), ops.Window(1)])
    scaled = ops.multiply(ops.reshape(nearby, x.shape), node.number("alpha", 1e-4) / size)
    base = ops.add(scaled, node.number("bias", 1))
    return ops.cast(ops.divide(computed, ops.elementwise("power", base, node.number("beta", 0.75))), x.dtype)


@converter("NegativeLogLikelihoodLoss")
def nll_loss(node: SourceNode, x: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
    if x.rank < 2 or not labels.dtype.is_integer:
        raise ModelError(f"cannot score {x.type} against the labels {labels.type}")
    computed = ops.upcast(x)
    labels = ops.with_shape(ops.cast(labels, INT64), x.shape[:1] + x.shape[2:])
    is_ignored = ops.equal(labels, node.integer("ignore_index")) if node.has("ignore_index") else None

    def counted(values: Tensor) -> Tensor:
        return values if is_ignored is None else ops.select(is_ignored, 0, values)

    classes = in_range(counted(labels), "labels", 0, x.shape[1] - 1)
    chosen = ops.gather(computed, [0, None, *range(1, labels.rank)], [classes], labels.shape)
    if weights is None:
        class_weights = ops.full(labels.shape, 1, computed.dtype)
    else:
        class_weights = ops.take(ops.cast(ops.with_shape(weights, [x.shape[1]]), computed.dtype), classes, 0)
    loss = counted(ops.multiply(ops.elementwise("negate", chosen), class_weights))
    if (reduction := node.choice("reduction", ["none", "sum", "mean"], "mean")) != "none":
        loss, whole = (ops.reshape(ops.reduce("add", y, range(y.rank)), []) for y in (loss, counted(class_weights)))
        loss = ops.divide(loss, whole) if reduction == "mean" else loss
    return ops.cast(loss, x.dtype)


@converter("SoftmaxCrossEntropyLoss")
def cross_entropy_loss(node: SourceNode, x: Tensor, labels: Tensor, weights: Tensor | None = None) -> list[Tensor]:
    logarithms = ops.softmax(ops.upcast(x), 1, is_log=True)
    return [ops.cast(y, x.dtype) for y in (nll_loss(node, logarithms, labels, weights), logarithms)]
