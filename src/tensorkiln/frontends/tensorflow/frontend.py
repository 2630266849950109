"""TensorFlow behind the front-end protocol: SavedModels and `tf.function`s."""

from __future__ import annotations

import inspect
from typing import Any

import tensorflow as tf

from tensorkiln.errors import InputError, ModelError
from tensorkiln.frontends.converted import ConvertedFrontend, ConvertedInMemory
from tensorkiln.frontends.onnx.file.source import OnnxSource
from tensorkiln.frontends.tensorflow import functions, saved_model
from tensorkiln.frontends.tensorflow.conversion import convert
from tensorkiln.frontends.tracing import Callee, FlatFunction, first_that_works
from tensorkiln.options import CompileOptions


class SavedModelFrontend(ConvertedFrontend):
    has_signatures = True
    file_name = "saved_model.pb"

    def convert(self, signature: str | None) -> OnnxSource:
        with self.staged() as main:
            try:
                return convert(saved_model.read(main, signature, self.what)).model
            except (ValueError, TypeError, LookupError, AttributeError, AssertionError) as error:
                # TensorFlow and tf2onnx take a graph to be consistent.
                raise ModelError(f"{self.what} is a damaged SavedModel: {type(error).__name__}: {error}") from error


class FunctionFrontend(ConvertedInMemory):
    """A `tf.function` or a concrete function; a loaded SavedModel, for a signature; or a callable `tf.Module`."""

    def __init__(self, model: Any, options: CompileOptions, example_inputs: Any, dynamic_shapes: Any) -> None:
        self.has_signatures = bool(getattr(model, "signatures", None))
        function = _function_of(model, options.signature)
        signature = getattr(function, "function_type", None) or inspect.signature(function.python_function)
        callee = Callee(function, list(signature.parameters.values()), "the function")
        if (declared := _declared_arguments(function, callee)) is None and example_inputs is None:
            raise InputError(
                "a tf.function with no input_signature needs example_inputs: a tuple of its arguments, or a dict of "
                "them by name."
            )
        first_that_works(self._convert, callee.flattenings(declared, example_inputs, dynamic_shapes))

    def _convert(self, function: FlatFunction) -> None:
        self.hold(convert(functions.trace(function)[0]).model, function.specs)
        self.convention = function.convention()


def _function_of(model: Any, signature: str | None) -> Any:
    if signatures := getattr(model, "signatures", None):
        return signatures[saved_model.chosen_signature(list(signatures), signature, "the model")]
    kinds = tf.types.experimental.PolymorphicFunction | tf.types.experimental.ConcreteFunction
    if not callable(model):
        raise InputError("the module has no signature and no `__call__`. Compile one of its functions.")
    return next((each for each in (model, model.__call__) if isinstance(each, kinds)), None) or tf.function(
        model.__call__
    )


def _declared_arguments(function: Any, callee: Callee) -> dict[str, Any] | None:
    """As `tf.TensorSpec`s."""
    positional, named = getattr(function, "structured_input_signature", None) or (None, {})
    positional = getattr(function, "input_signature", None) if positional is None else positional
    return None if positional is None else callee.by_name(positional) | dict(sorted(named.items()))
