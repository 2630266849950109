"""Inlining, freezing and constant folding in one pass, which copies a TensorFlow function into the flat graph.

Only what a result needs is copied. Nothing of the model runs, except pure arithmetic on small constants.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.tensor_util import constant_value_as_shape, try_evaluate_constant

from tensorkiln.errors import Error, ModelError, UnsupportedError
from tensorkiln.frontends.operands import NODE_PREFIX
from tensorkiln.frontends.tensorflow import control, lowerings, tensor_lists  # noqa: F401
from tensorkiln.frontends.tensorflow.flat_graph import (
    HANDLERS,
    FlatGraph,
    TfNode,
    Value,
    is_inline,
    valid_name,
    without_bfloat16,
)
from tensorkiln.frontends.tensorflow.graph_def import IDENTITIES, Function, Library, Reference, array_of, schema_of

_MAX_DEPTH, _MAX_NODES = 48, 200_000
_MAX_FOLDED_ELEMENTS = 64
_OF_SHAPES = ("Shape", "Size", "Rank")

#: Why an operator is refused even where no result needs it, by a pattern for its name.
_REFUSALS = {
    r"(Eager)?PyFunc(Stateless)?": "calls Python, which a compiled model never does",
    r"(Read|Write)File|MatchingFiles|ImmutableConst|(Save|Restore)\w*|MergeV2Checkpoints|\w+FromTextFile\w*": (
        "reads or writes files, which a compiled model never does"
    ),
    r"Assign\w*|Resource(Scatter|Apply|StridedSliceAssign)\w*|Scatter(Nd)?(Update|Add|Sub)|RngReadAndSkip": (
        "changes a variable, but a compiled model keeps no state. Make the state an input and an output"
    ),
    r"(Ref)?(Switch|Merge|Enter|Exit|NextIteration)": "is TensorFlow 1's control flow. Export it with version 2",
    r"XlaCallModule": "holds StableHLO, as JAX's SavedModels do. Compile the JAX function or the Keras model itself",
}
_REFUSED = re.compile("|".join(f"(?P<_{number}>{pattern})" for number, pattern in enumerate(_REFUSALS)))


class Inliner:
    """
    Args:
        pure_ops: The operators that may be run on constants.
        resources: What stands for each node that makes a variable or a table.
        rename: From a node's name to the one that the user knows.
    """

    def __init__(
        self,
        flat: FlatGraph,
        library: Library,
        pure_ops: Collection[str],
        resources: Mapping[str, Value],
        rename: Callable[[str], str],
    ) -> None:
        self._flat, self._library, self._pure_ops, self._resources = flat, library, pure_ops, resources
        self._rename = rename
        self._depth = self._count = 0

    def inline(self, function: Function, arguments: Sequence[Value], scope: str = "") -> list[Value]:
        if len(arguments) != len(function.parameters):
            raise ModelError(f"gives {len(arguments)} values to a function that takes {len(function.parameters)}")
        if self._depth >= _MAX_DEPTH:
            raise UnsupportedError(f"is recursive, or nests functions more than {_MAX_DEPTH} deep")
        values = {name: [value] for name, value in zip(function.parameters, arguments, strict=True)}
        results = [function.reference(text) for text in function.results]
        self._depth += 1
        try:
            for node, inputs in _in_order(function, results):
                with self._blaming(node, scope):
                    values[node.name] = self._copy(node, [values[name][index] for name, index in inputs], scope)
        finally:
            self._depth -= 1
        for name in function.effects:
            for node in self._library.nested(function.nodes[name]) if name not in values else ():
                with self._blaming(node, scope):
                    _check_allowed(node)
        return [values[name][index] for name, index in results]

    def _copy(self, node: Any, inputs: list[Value], scope: str) -> list[Value]:
        self._count += 1
        if self._count > _MAX_NODES:
            raise UnsupportedError(f"takes the model past {_MAX_NODES:,} nodes, which is the limit")
        _check_allowed(node)
        if node.op == "Const":
            return [without_bfloat16(array_of(node.attr["value"].tensor))]
        if not scope and self._depth == 1 and node.name in self._resources:
            # A variable of TensorFlow 1 has no handle: it stands for its value.
            resource = self._resources[node.name]
            return [self._flat.read(resource) if node.op in ("Variable", "VariableV2") else resource]
        if callee := self._library.callee(node):
            return self._call(f"{scope}{node.name.rpartition('/')[0]}/".lstrip("/"), callee, inputs)
        name, attributes = valid_name(self._rename(scope + node.name)), _attributes_of(node)
        outputs = inputs[:1] if node.op in IDENTITIES else None
        if handler := HANDLERS.get(node.op):
            source = TfNode(node.op, attributes, self._flat, partial(self._call, scope), self._passed_through)
            with self._flat.graph.name_scope(f"{name}/"):
                outputs = handler(source, *inputs)
        if outputs is None:
            outputs = self._create(node.op, name, attributes, inputs)
        outputs = outputs if isinstance(outputs, list) else [outputs]
        # These hold what `set_shape` has said. Those of a handle describe the handle.
        for output, shape in zip(outputs, node.attr["_output_shapes"].list.shape, strict=False):
            if isinstance(output, tf.Tensor) and not output.shape.is_fully_defined() and self._is_own(output, inputs):
                output.set_shape(shape)
        return outputs

    def _is_own(self, output: tf.Tensor, inputs: Sequence[Value]) -> bool:
        """What holds for an identity in a branch need not hold for its input outside. A rank is safe to take."""
        return output.shape.rank is None or all(output is not x for x in inputs)

    def _create(self, op: str, name: str, attributes: Mapping[str, Any], inputs: list[Value]) -> list[Value]:
        graph = self._flat.graph
        with graph.name_scope(None):
            outputs = graph.create_op(op, list(map(self._flat.tensor, inputs)), name=name, attrs=attributes).outputs
        if op in _OF_SHAPES or (op in self._pure_ops and inputs and all(map(_may_be_known, inputs))):
            return [_folded(output) for output in outputs]
        return list(outputs)

    def _call(self, scope: str, function: str, arguments: Sequence[Value]) -> list[Value]:
        return self.inline(self._library[function], arguments, scope)

    def _passed_through(self, name: str) -> set[int]:
        function = self._library[name]
        origins = (function.origin(function.reference(text)) for text in function.results)
        pairs = zip(origins, function.parameters, strict=False)
        return {place for place, (origin, parameter) in enumerate(pairs) if origin.source == parameter}

    @contextmanager
    def _blaming(self, node: Any, scope: str) -> Iterator[None]:
        try:
            yield
        except (Error, ValueError, TypeError, LookupError, AttributeError, tf.errors.OpError) as error:
            if str(error).startswith(NODE_PREFIX):
                raise
            place = f"{NODE_PREFIX}{self._rename(scope + node.name)}' ({node.op})"
            if isinstance(error, Error):
                raise type(error)(f"{place} {str(error).rstrip('.')}.") from None
            raise ModelError(f"{place} is malformed: {str(error).splitlines()[0]}") from error


def _in_order(function: Function, results: Sequence[Reference]) -> Iterator[tuple[Any, list[Reference]]]:
    """The nodes that the results need, each after its inputs, and with them."""
    done, open_nodes = set(function.parameters), dict[str, list[Reference]]()
    waiting = [(name, False) for name, _ in reversed(results)]
    while waiting:
        name, is_ready = waiting.pop()
        if is_ready:
            done.add(name)
            yield function.nodes[name], open_nodes.pop(name)
        elif name in open_nodes:
            raise UnsupportedError(
                f"{NODE_PREFIX}{name}' depends on itself, as in a loop of TensorFlow 1. Export it with TensorFlow 2."
            )
        elif name not in done:
            open_nodes[name] = inputs = function.inputs_of(function.nodes[name])
            waiting += [(name, True), *((source, False) for source, _ in reversed(inputs))]


def _check_allowed(node: Any) -> None:
    if match := _REFUSED.fullmatch(node.op):
        raise UnsupportedError(list(_REFUSALS.values())[int(str(match.lastgroup)[1:])])
    if node.op == "PrintV2" and node.attr["output_stream"].s.startswith(b"file:"):
        raise UnsupportedError("writes a file, which a compiled model never does")


def _attributes_of(node: Any) -> dict[str, Any]:
    attributes = {}
    for declared in schema_of(node).attr:
        if declared.name in node.attr or declared.HasField("default_value"):
            value = node.attr.get(declared.name, declared.default_value)
            is_bfloat16 = value.type == tf.bfloat16.as_datatype_enum
            attributes[declared.name] = type(value)(type=tf.float32.as_datatype_enum) if is_bfloat16 else value
    return attributes


def _may_be_known(value: Value) -> bool:
    """Some entries of a shape may be known though others vary."""
    return is_inline(value) if isinstance(value, np.ndarray) else value.op.type == "Shape"


def _folded(output: tf.Tensor) -> Value:
    if (count := output.shape.num_elements()) is None or count > _MAX_FOLDED_ELEMENTS:
        return output
    is_part_of_shape = output.op.type == "StridedSlice" and output.op.inputs[0].op.type == "Shape"
    if is_part_of_shape and output.shape.rank == 1 and (sizes := constant_value_as_shape(output)).is_fully_defined():
        return np.array(sizes.as_list(), output.dtype.as_numpy_dtype)
    return output if (value := try_evaluate_constant(output)) is None else np.asarray(value)
