"""Reading a SavedModel: the graph of a signature, and the values of its variables and tables.

`tf.saved_model.load` would run the file's own functions for restoring and initialising, which may hold any operator.
Here those are only searched, for the key that each variable has in the checkpoint and for the contents of each table.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tensorkiln.frontends.structures import distinct_names
from tensorkiln.frontends.tensorflow.conversion import Input, Program
from tensorkiln.frontends.tensorflow.flat_graph import Table, Value, Variable
from tensorkiln.frontends.tensorflow.functions import keras_name
from tensorkiln.frontends.tensorflow.graph_def import Function, Library, Reference, array_of
from tensorkiln.runtime.io import listed

_DEFAULT_SIGNATURE = "serving_default"
_MAX_DEPTH, _MAX_CALLS = 8, 4096


def read(main: Path, signature: str | None, what: str) -> Program:
    """The variables are read from beside `main` when the program is converted."""
    meta_graph = _meta_graph(main, what)
    chosen = meta_graph.signature_def[chosen_signature(meta_graph.signature_def, signature, what)]
    if not chosen.outputs:
        raise ModelError(f"the signature of {what} has no outputs.")
    inputs, outputs = (dict(sorted(ports.items())) for ports in (chosen.inputs, chosen.outputs))
    for name, port in (*inputs.items(), *outputs.items()):
        if not port.name:
            raise UnsupportedError(f"'{name}' of {what} is a sparse or a ragged tensor, which is not supported.")
    function = Function(
        {node.name: node for node in meta_graph.graph_def.node},
        [port.name.partition(":")[0] for port in inputs.values()],
        [port.name for port in outputs.values()],
    )
    library = Library(meta_graph.graph_def)
    # Only Keras 3's exporter writes this attribute.
    root = meta_graph.object_graph_def.nodes[:1]
    is_from_keras = any(child.local_name == "_all_variables" for node in root for child in node.children)
    return Program(
        function,
        library,
        [_input(name, port) for name, port in inputs.items()],
        distinct_names(outputs, taken=inputs),
        resources=_resources(function, library, _Checkpoint(main.parent / "variables" / "variables", what)),
        rename=keras_name if is_from_keras else str,
    )


def _meta_graph(main: Path, what: str) -> Any:
    try:
        meta_graphs = SavedModel.FromString(main.read_bytes()).meta_graphs
    except DecodeError:
        raise ModelError(f"{what} is a SavedModel that is cut off or damaged. Export or download it again.") from None
    if not meta_graphs:
        raise ModelError(f"{what} is a SavedModel with no graph.")
    # One with further tags is for a TPU or a GPU.
    return next((each for each in meta_graphs if list(each.meta_info_def.tags) == ["serve"]), meta_graphs[0])


def chosen_signature(names: Iterable[str], name: str | None, what: str) -> str:
    if not (names := sorted(each for each in names if not each.startswith("__"))):
        raise ModelError(
            f"{what} has no signature. Save it with `signatures=`, or load it and compile one of its functions."
        )
    chosen = name if name is not None else names[0] if len(names) == 1 else _DEFAULT_SIGNATURE
    if chosen not in names:
        raise InputError(f"{what} has no signature '{chosen}'. Choose among {listed(names)}, with `signature`.")
    return chosen


def _input(name: str, port: Any) -> Input:
    sizes = [axis.size for axis in port.tensor_shape.dim]
    shape = [size if size >= 0 else f"{name}[{axis}]" if axis else "batch" for axis, size in enumerate(sizes)]
    try:
        return Input(name, tf.as_dtype(port.dtype).base_dtype, None if port.tensor_shape.unknown_rank else shape)
    except TypeError:
        raise ModelError(f"the model's input '{name}' has no known type.") from None


class _Checkpoint:
    def __init__(self, prefix: Path, what: str) -> None:
        self._reader, self._what = cache(partial(tf.train.load_checkpoint, str(prefix))), what
        self._index = prefix.with_suffix(".index")

    def read(self, key: str, node: Any) -> Array:
        if not self._index.is_file():
            raise ModelError(f"needs variables/variables.index, which is not beside {self._what}")
        try:
            array = np.asarray(self._reader().get_tensor(key))
        except (tf.errors.OpError, ValueError, RuntimeError, IndexError) as error:
            cause = str(getattr(error, "message", error)).replace(str(self._index.parents[1]), "").splitlines()[0]
            raise ModelError(f"reads the variable '{node.name}', whose files are missing or damaged: {cause}") from None
        if not tf.TensorShape(node.attr["shape"].shape).is_compatible_with(array.shape):
            raise ModelError(f"reads the variable '{node.name}', to which the checkpoint gives the shape {array.shape}")
        return array


class _Found(NamedTuple):
    """An output of a node, in some function that the main graph calls."""

    node: Any
    output: int
    frame: _Frame


class _Frame(NamedTuple):
    function: Function
    arguments: Mapping[str, _Found | None]

    def inputs_of(self, node: Any) -> list[_Found | None]:
        return [self._find(self.function.origin(reference)) for reference in self.function.inputs_of(node)]

    def _find(self, reference: Reference) -> _Found | None:
        if reference.source in self.function.parameters:
            return self.arguments.get(reference.source)
        return _Found(self.function.nodes[reference.source], reference.output, self)


def _resources(main: Function, library: Library, checkpoint: _Checkpoint) -> dict[str, Value]:
    resources: dict[str, Value] = {}
    for node, frame in _writers(main, library):
        target, *sources = [*frame.inputs_of(node), None]
        if target is None or target.frame.function is not main:
            continue
        if node.op.startswith("Assign") and (key := _checkpoint_key(sources[0])) is not None:
            resources[target.node.name] = Variable(target.node.name, partial(checkpoint.read, key, target.node))
        elif target.node.op == "HashTableV2":
            keys, values = (_constant(source) for source in [*sources, None][:2])
            if keys is not None and values is not None:
                resources[target.node.name] = Table(keys, values)
    return resources


def _writers(main: Function, library: Library) -> Iterator[tuple[Any, _Frame]]:
    """The nodes that give a variable or a table its value."""
    waiting, calls = [(_Frame(main, {}), 0)], 0
    while waiting:
        frame, depth = waiting.pop()
        for node in frame.function.nodes.values():
            if node.op in ("Assign", "AssignVariableOp", "LookupTableImportV2", "InitializeTableV2"):
                yield node, frame
            elif (name := library.callee(node)) and depth < _MAX_DEPTH and (calls := calls + 1) <= _MAX_CALLS:
                arguments = dict(zip(library[name].parameters, frame.inputs_of(node), strict=False))
                waiting.append((_Frame(library[name], arguments), depth + 1))


def _checkpoint_key(value: _Found | None) -> str | None:
    """If it is a whole tensor of the checkpoint."""
    if value is None or value.node.op != "RestoreV2" or len(inputs := value.frame.inputs_of(value.node)) != 3:
        return None
    keys, slices = map(_constant, inputs[1:])
    if keys is None or slices is None or value.output >= min(keys.size, slices.size) or slices.flat[value.output]:
        return None
    return str(tf.compat.as_text(keys.flat[value.output]))


def _constant(value: _Found | None) -> Array | None:
    return array_of(value.node.attr["value"].tensor) if value and value.node.op == "Const" else None
