"""Operators that never reach tf2onnx: those on resources, and those that are better spelled with others."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.context import eager_mode

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.tensorflow.flat_graph import Table, TfNode, Value, Variable, handler, placeholder

_MAX_RESIZED_LENGTH = 4096


def _value_of(node: TfNode, handle: Value) -> Value:
    if not isinstance(handle, Variable):
        raise UnsupportedError("reads a variable whose value cannot be found")
    return node.flat.read(handle)


def _direct(node: TfNode, op_type: str, inputs: list[Value], like: tf.Tensor, **attributes: Any) -> tf.Tensor:
    """One ONNX operator, whose result has the type and the shape of `like`."""
    result = placeholder(like.dtype, like.shape)
    node.flat.direct(op_type, list(map(node.flat.tensor, inputs)), [result], **attributes)
    return result


@handler("ReadVariableOp")
def read_variable(node: TfNode, handle: Value) -> Value:
    return _value_of(node, handle)


@handler("VariableShape")
def variable_shape(node: TfNode, handle: Value) -> Value:
    return np.array(list(_value_of(node, handle).shape), tf.as_dtype(node.attributes["out_type"].type).as_numpy_dtype)


@handler("ResourceGather")
def resource_gather(node: TfNode, handle: Value, indices: Value) -> tf.Tensor:
    data, indices = map(node.flat.tensor, (_value_of(node, handle), indices))
    batch_dims = node.attributes["batch_dims"].i
    return tf.raw_ops.GatherV2(params=data, indices=indices, axis=batch_dims, batch_dims=batch_dims)


@handler("ResourceGatherNd")
def resource_gather_nd(node: TfNode, handle: Value, indices: Value) -> tf.Tensor:
    return tf.gather_nd(*map(node.flat.tensor, (_value_of(node, handle), indices)))


@handler("LookupTableFindV2")
def look_up(node: TfNode, table: Value, keys: Value, default: Value) -> tf.Tensor:
    if not isinstance(table, Table) or not isinstance(default, np.ndarray) or default.size != 1:
        raise UnsupportedError("reads a table that is mutable, or is filled from a file")
    if table.keys.dtype.kind not in "iu" or table.values.dtype.kind not in "iuf":
        raise UnsupportedError("looks up strings, which are not supported. Take that step out of the model")
    keys, kind = tf.cast(node.flat.tensor(keys), tf.int64), "float" if table.values.dtype.kind == "f" else "int64"
    attributes = {"keys_int64s": table.keys.tolist(), f"values_{kind}s": table.values.tolist()}
    like = placeholder(tf.float32 if kind == "float" else tf.int64, keys.shape)
    found = _direct(node, "ai.onnx.ml.LabelEncoder", [keys], like, **attributes, **{f"default_{kind}": default.item()})
    return tf.cast(found, table.values.dtype)


@handler("Placeholder")
def unfed(node: TfNode) -> None:
    raise ModelError("is needed, but is not among the signature's inputs")


@handler("PlaceholderWithDefault", "EnsureShape")
def first_input(node: TfNode, value: Value) -> Value:
    if not isinstance(value, tf.Tensor):
        return value
    result = tf.identity(value)
    result.set_shape(node.attributes["shape"].shape)
    return result


@handler("IdentityN")
def identities(node: TfNode, *values: Value) -> list[Value]:
    return list(values)


@handler("ShapeN")
def shapes(node: TfNode, *values: Value) -> list[Value]:
    return [tf.shape(node.flat.tensor(value), node.attributes["out_type"].type) for value in values]


@handler("Sum", "Mean", "Max", "Min", "Prod", "All", "Any")
def reduction(node: TfNode, x: Value, axes: Value) -> Value:
    """No axes are none to TensorFlow, and all to ONNX."""
    return x if axes.shape == (0,) else None


@handler("OneHot")
def one_hot(node: TfNode, *inputs: Value) -> tf.Tensor:
    """A negative index gives no one at all, where ONNX would count from the end."""
    indices, depth, on, off = map(node.flat.tensor, inputs)
    rank = indices.shape.rank + 1
    axis = node.attributes["axis"].i % rank
    positions = tf.reshape(tf.range(depth), [-1, *[1] * (rank - axis - 1)])
    indices = indices if indices.dtype == tf.int64 else tf.cast(indices, tf.int32)
    return tf.where(tf.equal(tf.expand_dims(indices, axis), tf.cast(positions, indices.dtype)), on, off)


@handler("ScatterNd")
def scatter_sums(node: TfNode, *inputs: Value) -> tf.Tensor:
    """tf2onnx keeps only the last update of each place."""
    indices, updates, shape = map(node.flat.tensor, inputs)
    return tf.tensor_scatter_nd_add(tf.zeros(shape, updates.dtype), indices, updates)


@handler("L2Loss")
def half_sum_of_squares(node: TfNode, x: Value) -> tf.Tensor:
    return tf.reduce_sum(tf.square(node.flat.tensor(x))) / 2


@handler("LowerBound", "UpperBound")
def search_sorted(node: TfNode, rows: Value, values: Value) -> tf.Tensor:
    rows, values = tf.expand_dims(node.flat.tensor(rows), 1), tf.expand_dims(node.flat.tensor(values), 2)
    is_before = rows < values if node.op == "LowerBound" else rows <= values
    return tf.reduce_sum(tf.cast(is_before, node.attributes["out_type"].type), 2)


@handler("ResizeArea", "ResizeBicubic", "ScaleAndTranslate")
def separable_resize(node: TfNode, images: Value, *constants: Value) -> tf.Tensor | None:
    """One product for each axis. Its matrix is what TensorFlow's own kernel makes of the identity."""
    images = tf.cast(node.flat.tensor(images), tf.float32)
    sizes = images.shape[1:3]
    is_known = sizes.is_fully_defined() and all(isinstance(each, np.ndarray) for each in constants)
    if not is_known or max(*sizes, *constants[0]) > _MAX_RESIZED_LENGTH:
        if node.op == "ResizeBicubic":
            return None
        raise UnsupportedError(f"needs heights and widths that are fixed, and at most {_MAX_RESIZED_LENGTH}")
    attributes = {name: x.s if x.HasField("s") else x.b for name, x in node.attributes.items() if name != "T"}
    for axis, length in enumerate(sizes):
        # The matrix's rows are along the height. Its width is 1, which stays 1 with a scale of 1 and no translation.
        own = zip(("size", "scale", "translation"), constants, (1, 1, 0), strict=False)
        arguments = {name: np.array([pair[axis], neutral], pair.dtype) for name, pair, neutral in own}
        with eager_mode():
            identity = np.eye(length, dtype=np.float32)[None, :, None]
            matrix = getattr(tf.raw_ops, node.op)(images=identity, **arguments, **attributes).numpy()[0, :, 0]
        images = tf.einsum(["ih,nhwc->niwc", "jw,nhwc->nhjc"][axis], node.flat.tensor(matrix), images)
    return images


class Complex(NamedTuple):
    """ONNX has no complex numbers. These go only from a Fourier transform to their parts or their magnitude."""

    real: tf.Tensor
    imaginary: tf.Tensor


@handler("RFFT")
def real_fft(node: TfNode, signal: Value, length: Value) -> Complex:
    signal, length = node.flat.tensor(signal), node.flat.tensor(length)
    count = None if (known := tf.get_static_value(length)) is None else int(known[0]) // 2 + 1
    like = placeholder(signal.dtype, [*signal.shape[:-1], count, 2])
    inputs = [tf.expand_dims(signal, -1), tf.cast(length[0], tf.int64)]
    return Complex(*tf.unstack(_direct(node, "DFT", inputs, like, axis=signal.shape.rank - 1, onesided=1), axis=-1))


@handler("Real", "Imag", "ComplexAbs")
def complex_part(node: TfNode, z: Value) -> tf.Tensor | None:
    if not isinstance(z, Complex):
        return None
    return tf.sqrt(tf.square(z.real) + tf.square(z.imaginary)) if node.op == "ComplexAbs" else z[node.op == "Imag"]


@handler("BatchToSpaceND")
def dilated_convolution(node: TfNode, x: Value, block: Value, crops: Value) -> tf.Tensor | None:
    """`tf.nn.convolution` writes one as a plain convolution between `SpaceToBatchND` and this."""
    if not isinstance(x, tf.Tensor) or not isinstance(block, np.ndarray):
        return None
    is_1d = x.op.type == "Squeeze" and block.size == 1 and x.op.get_attr("squeeze_dims") in ([1], [-3])
    conv = x.op.inputs[0].op if is_1d else x.op
    if conv.type not in ("Conv2D", "Conv3D", "DepthwiseConv2dNative") or conv.get_attr("padding") != b"VALID":
        return None
    if {*conv.get_attr("strides"), *conv.get_attr("dilations")} != {1} or conv.get_attr("data_format")[-1:] != b"C":
        return None
    batching = conv.inputs[0].op
    if is_1d and batching.type == "ExpandDims" and tf.get_static_value(batching.inputs[1]) in (1, -3):
        batching = batching.inputs[0].op
    if batching.type != "SpaceToBatchND" or not np.array_equal(tf.get_static_value(batching.inputs[1]), block):
        return None
    image, _, paddings = batching.inputs
    if image.shape.rank != block.size + 2:
        return None
    # What rounds the image up to whole blocks is cropped again.
    if isinstance(crops, np.ndarray) and (known := tf.get_static_value(paddings)) is not None:
        margins = tf.constant(np.pad(known - crops, [(1, 1), (0, 0)]))
    else:
        margins = tf.concat([[[0, 0]], paddings - crops, [[0, 0]]], 0)
    padded = tf.pad(image, margins)
    padded.set_shape([image.shape[0], *[None] * block.size, image.shape[-1]])
    attributes = dict(conv.node_def.attr)
    attributes["dilations"].list.i[:] = [1, *[1] * is_1d, *block.tolist(), 1]
    inputs = [tf.expand_dims(padded, 1) if is_1d else padded, conv.inputs[1]]
    (result,) = node.flat.graph.create_op(conv.type, inputs, attrs=attributes).outputs
    return tf.squeeze(result, [1]) if is_1d else result
