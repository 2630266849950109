"""Tensor lists, which is what a `tf.TensorArray` is in a graph. Each becomes its elements, stacked.

tf2onnx takes any write in a loop for the next element of a scan output, whatever its index.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from tensorkiln.errors import UnsupportedError
from tensorkiln.frontends.tensorflow.flat_graph import TfNode, Value, handler


@dataclass(frozen=True)
class TensorList:
    dtype: tf.DType
    length: tf.Tensor
    #: None until something is written, since only that shows the shape of an element.
    data: tf.Tensor | None = None

    @staticmethod
    def of(data: tf.Tensor) -> TensorList:
        return TensorList(data.dtype, tf.shape(data)[0], data)

    def stacked(self, element_shape: Value = None) -> tf.Tensor:
        """Elements that were never written are zeros."""
        if self.data is not None:
            return self.data
        if element_shape is None:
            raise UnsupportedError("reads a TensorArray before anything shows the shape of its elements")
        return tf.zeros(tf.concat([[self.length], tf.cast(element_shape, tf.int32)], 0), self.dtype)


@dataclass(frozen=True)
class ScanOutput:
    """Stands for a list inside a loop, in the hope that each iteration writes one element and reads none."""

    #: Among the loop's variables.
    place: int
    element: tf.Tensor | None = None
    #: None for a write behind the last element.
    index: tf.Tensor | None = None


class NoScanError(Exception):
    """That hope has failed."""

    def __init__(self, scan: ScanOutput) -> None:
        self.scan = scan


@handler("TensorListReserve")
def reserve(node: TfNode, element_shape: Value, length: Value) -> TensorList:
    return TensorList(tf.as_dtype(node.attributes["element_dtype"].type), node.flat.tensor(length))


@handler("EmptyTensorList")
def empty(node: TfNode, element_shape: Value, capacity: Value) -> TensorList:
    return reserve(node, element_shape, np.array(0, np.int32))


@handler("TensorListFromTensor")
def from_tensor(node: TfNode, data: Value, element_shape: Value) -> TensorList:
    return TensorList.of(node.flat.tensor(data))


@handler("TensorListLength")
def length(node: TfNode, items: Value) -> tf.Tensor:
    return whole(items).length


@handler("TensorListStack")
def stack(node: TfNode, items: Value, element_shape: Value) -> tf.Tensor:
    return _stacked(items, element_shape)


@handler("TensorListGetItem", "TensorListGather")
def get_item(node: TfNode, items: Value, index: Value, element_shape: Value) -> tf.Tensor:
    return tf.raw_ops.GatherV2(params=_stacked(items, element_shape), indices=node.flat.tensor(index), axis=0)


@handler("TensorListConcatV2")
def concatenate(node: TfNode, items: Value, element_shape: Value, leading_sizes: Value) -> list[tf.Tensor]:
    data = _stacked(items, element_shape)
    shape = tf.shape(data)
    return [tf.reshape(data, tf.concat([[shape[0] * shape[1]], shape[2:]], 0)), tf.fill(shape[:1], shape[1])]


@handler("TensorListSetItem")
def set_item(node: TfNode, items: Value, index: Value, element: Value) -> Value:
    index, element = node.flat.tensor(index), node.flat.tensor(element)
    if isinstance(items, ScanOutput) and items.element is None:
        return replace(items, element=element, index=index)
    data = whole(items).stacked(tf.shape(element))
    if node.attributes["resize_if_index_out_of_bounds"].b:
        data = pad_rows(data, 0, index + 1 - items.length)
    return TensorList.of(tf.tensor_scatter_nd_update(data, tf.reshape(index, [1, 1]), tf.expand_dims(element, 0)))


@handler("TensorListPushBack")
def push_back(node: TfNode, items: Value, element: Value) -> Value:
    element = node.flat.tensor(element)
    if isinstance(items, ScanOutput) and items.element is None:
        return replace(items, element=element)
    return TensorList.of(tf.concat([whole(items).stacked(tf.shape(element)), tf.expand_dims(element, 0)], 0))


def pad_rows(data: tf.Tensor, before: Value, after: Value) -> tf.Tensor:
    """With zeros along the first axis. A negative number of rows is none."""
    amounts = [before, tf.maximum(after, 0)]
    if all(tf.get_static_value(amount) == 0 for amount in amounts):
        return data
    return tf.pad(data, [amounts, *[[0, 0]] * (data.shape.rank - 1)])


def whole(items: Value) -> TensorList:
    if isinstance(items, ScanOutput):
        raise NoScanError(items)
    if not isinstance(items, TensorList):
        raise UnsupportedError("takes a list that was made in a way that is not supported")
    return items


def _stacked(items: Value, element_shape: Value) -> tf.Tensor:
    is_known = not isinstance(element_shape, np.ndarray) or bool((element_shape >= 0).all())
    return whole(items).stacked(element_shape if is_known else None)
