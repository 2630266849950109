"""A Keras model or layer in memory, behind the front-end protocol."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import keras

from tensorkiln.errors import InputError
from tensorkiln.frontends.keras import backends
from tensorkiln.frontends.source import Frontend, Imported
from tensorkiln.frontends.structures import named_leaves
from tensorkiln.frontends.tracing import Callee, FlatFunction, first_that_works
from tensorkiln.options import CompileOptions
from tensorkiln.runtime.artifact.program import Manifest


class KerasFrontend(Frontend):
    """It holds the front end of the model's back end, and adds Keras's way of calling."""

    def __init__(self, model: keras.Layer, options: CompileOptions, example_inputs: Any, dynamic_shapes: Any) -> None:
        callee, declared = _callee_of(model, example_inputs)
        if declared is None and isinstance(example_inputs, Mapping) and callee.parameters[0].name not in example_inputs:
            example_inputs = (example_inputs,)

        def trace(function: FlatFunction) -> None:
            if not model.built:
                raise InputError(f"'{model.name}' is not built, so it has no weights yet. Call it on an input first.")
            self._inner = backends.trace(model, function, options).frontend
            self.fingerprint, self.convention = self._inner.fingerprint, function.convention()

        first_that_works(trace, callee.flattenings(declared, example_inputs, dynamic_shapes))

    def read(self, options: CompileOptions) -> Imported:
        return self._inner.read(options)

    def ports(self, options: CompileOptions) -> Manifest:
        return self._inner.ports(options)

    def as_onnx(self, options: CompileOptions) -> Frontend | None:
        return self._inner.as_onnx(options)

    def retained(self) -> Frontend | None:
        if (inner := self._inner.retained()) is None:
            return None
        kept = copy.copy(self)
        kept._inner = inner
        return kept


def _callee_of(model: keras.Layer, example_inputs: Any) -> tuple[Callee, dict[str, Any] | None]:
    """With the arguments that it declares, if any."""
    parameters = inspect.signature(model.call).parameters
    function = partial(model, training=False) if "training" in parameters else model
    callee, first = Callee(function, list(parameters.values()), f"'{model.name}'"), next(iter(parameters), "inputs")
    if (graph := _functional_of(model)) is not None:
        callee.input_names = [_name_of(path, x) for path, x in named_leaves(graph.input, "")]
        callee.output_names = graph.output_names
        return callee, {first: graph.input}
    if example_inputs is not None:
        return callee, None
    # A subclassed model has only the shapes that it was built with.
    config = model.get_build_config() or {}
    shapes = config.get("shapes_dict") or ({f"{first}_shape": config["input_shape"]} if "input_shape" in config else {})
    required = [each for each in callee.parameters if each.default is each.empty and each.kind < each.VAR_POSITIONAL]
    if not shapes or len(shapes) < len(required):
        raise InputError(f"'{model.name}' does not declare its inputs. Compile the model itself, with example_inputs.")
    return callee, {name.removesuffix("_shape"): _described(shape, model.input_dtype) for name, shape in shapes.items()}


def _functional_of(model: keras.Layer) -> keras.Model | None:
    """A `Sequential` has one inside, once it knows its input."""
    graph = model._functional if isinstance(model, keras.Sequential) else model
    return graph if isinstance(graph, keras.Function) and isinstance(graph, keras.Model) else None


def _name_of(path: str, tensor: keras.KerasTensor) -> str:
    """Its key in a dict, or else the name of its layer."""
    return str(tensor._keras_history.operation.name) if path.partition("_")[0] == "output" else path


def _described(shapes: Any, dtype: str) -> Any:
    """From a shape, or a structure of them. The batch varies."""
    if isinstance(shapes, Mapping):
        return {key: _described(each, dtype) for key, each in shapes.items()}
    if not all(isinstance(size, int | None) for size in shapes):
        return [_described(each, dtype) for each in shapes]
    return keras.KerasTensor([None, *shapes[1:]][: len(shapes)], dtype)
