"""Tracing a `tf.function`, and reading the concrete function that results."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tensorkiln.dtypes import Array
from tensorkiln.errors import Error, ModelError
from tensorkiln.frontends.tensorflow.conversion import Input, Program
from tensorkiln.frontends.tensorflow.flat_graph import Table, Value, Variable, without_bfloat16
from tensorkiln.frontends.tensorflow.graph_def import Function, Library
from tensorkiln.frontends.tracing import FlatFunction


def trace(
    function: FlatFunction, rename: Callable[[str], str] = str, *, is_live: bool = False
) -> tuple[Program, list[tuple[Variable, tf.Variable]]]:
    """Gives the variables that it reads too. If `is_live`, each becomes a weight, however small it is."""

    def tensors(*inputs: tf.Tensor) -> list[tf.Tensor]:
        return list(map(tf.convert_to_tensor, function(*inputs).values()))

    specs = function.specs
    signature = [tf.TensorSpec([x if isinstance(x, int) else None for x in spec.shape], spec.dtype) for spec in specs]
    try:
        concrete = tf.function(tensors, autograph=False).get_concrete_function(*signature)
    except Error:
        raise
    except Exception as error:  # It runs the user's code.
        raise ModelError(f"TensorFlow cannot trace {function.what}: {error}") from error

    graph = concrete.graph
    graph_def = graph.as_graph_def(add_shapes=True)
    main = Function(
        {node.name: node for node in graph_def.node},
        [x.op.name for x in graph.inputs],
        [x.name for x in graph.outputs],
        [each.name for each in graph.control_outputs],
    )
    by_handle = {id(variable.handle): variable for variable in concrete.variables}
    captures = [(_captured(x, by_handle.get(id(x)), is_live), by_handle.get(id(x))) for x in concrete.captured_inputs]
    inputs = [Input(spec.name, tf.as_dtype(spec.dtype), spec.shape) for spec in specs]
    program = Program(main, Library(graph_def), inputs, function.outputs, [x for x, _ in captures], rename=rename)
    return program, [(capture, variable) for capture, variable in captures if variable is not None]


def view_of(tensor: tf.Tensor) -> Array:
    """No copy, on a CPU. While the view lives, TensorFlow writes a variable's next value elsewhere."""
    return np.asarray(memoryview(tensor) if _is_plain(tensor) else tensor)


def keras_name(name: str) -> str:
    """Without the scope of the model itself, as in "dense/MatMul"."""
    return name.partition("/")[2] if name.count("/") > 1 else name


def _is_plain(tensor: tf.Tensor) -> bool:
    return bool(tensor.dtype in (tf.float32, tf.float64, tf.float16) or tensor.dtype.is_integer)


def _captured(tensor: tf.Tensor, variable: tf.Variable | None, is_live: bool) -> Value:
    """None for a resource that cannot be read, which is an error only if it is needed."""
    if variable is not None:
        value = view_of(variable.value())
        return Variable(variable.name.partition(":")[0], lambda: value, is_live)
    if tensor.dtype not in (tf.resource, tf.variant):
        return without_bfloat16(view_of(tensor))
    for key_type in tf.int64, tf.int32, tf.string:
        for value_type in tf.int64, tf.int32, tf.float32, tf.string:
            try:
                keys, values = tf.raw_ops.LookupTableExportV2(table_handle=tensor, Tkeys=key_type, Tvalues=value_type)
            except tf.errors.OpError:
                continue
            return None if _is_mutable(tensor, keys) else Table(keys.numpy(), values.numpy())
    return None


def _is_mutable(table: tf.Tensor, keys: tf.Tensor) -> bool:
    """Only such a table lets keys be removed, even none."""
    try:
        tf.raw_ops.LookupTableRemoveV2(table_handle=table, keys=keys[:0])
    except tf.errors.UnimplementedError:
        return False
    return True
