"""Tracing a Keras model with the means of its back end."""

from __future__ import annotations

import inspect
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import keras

from tensorkiln.errors import Error, UnsupportedError
from tensorkiln.frontends.source import Frontend, needing_extra
from tensorkiln.frontends.tracing import FlatFunction, Spec
from tensorkiln.graph import Network, Signature
from tensorkiln.options import CompileOptions

_GUESSED_LENGTH = 128


class Traced(NamedTuple):
    frontend: Frontend
    #: The variables that a call feeds, by the names of their inputs.
    fed: Mapping[str, Any]
    #: Any that it reads, whether or not Keras knows of them.
    variables: Sequence[Any] = ()


def trace(model: keras.Layer, function: FlatFunction, options: CompileOptions, *, is_live: bool = False) -> Traced:
    """If `is_live`, the weights are further inputs."""
    tracers = {"tensorflow": _with_tensorflow, "jax": _with_jax, "torch": _with_torch}
    with needing_extra(backend := checked_backend()), _plain_layers(model):
        return tracers[backend](model, function, options, is_live)


def checked_backend() -> str:
    if (backend := str(keras.backend.backend())) not in ("tensorflow", "jax", "torch"):
        raise UnsupportedError(f"Keras is on its {backend} back end. Set KERAS_BACKEND to tensorflow, jax or torch.")
    return backend


def layers_in(model: keras.Layer) -> list[keras.Layer]:
    """Itself, and those inside at any depth. Keras has no public way to list them."""
    return list(model._flatten_layers())


@contextmanager
def _plain_layers(model: keras.Layer) -> Iterator[None]:
    """While they are traced, some layers have attributes that make their graphs plainer."""
    with ExitStack() as stack:
        for layer in layers_in(model):
            # Where there is a GPU, a recurrent layer would be one opaque operator.
            if hasattr(layer, "use_cudnn"):
                stack.callback(vars(layer).update, use_cudnn=layer.use_cudnn)
                vars(layer).update(use_cudnn=False)
            if type(layer) is keras.layers.TimeDistributed and "call" not in vars(layer):
                stack.callback(vars(layer).pop, "call")
                vars(layer).update(call=partial(_over_all_steps, layer.layer))
        yield


def _over_all_steps(layer: keras.Layer, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
    """Time joins the batch. Keras unrolls a fixed number of steps, and takes the batch size for one that varies."""
    batch, steps = keras.ops.shape(inputs)[:2]

    def joined(x: Any) -> Any:
        return keras.ops.reshape(x, (batch * steps, *keras.ops.shape(x)[2:]))

    given = {"training": training} | ({} if mask is None else {"mask": joined(mask)})
    taken = inspect.signature(layer.call).parameters
    outputs = layer.call(joined(inputs), **{name: value for name, value in given.items() if name in taken})
    return keras.ops.reshape(outputs, (batch, steps, *keras.ops.shape(outputs)[1:]))


def _with_tensorflow(model: keras.Layer, function: FlatFunction, options: CompileOptions, is_live: bool) -> Traced:
    from tensorkiln.frontends.converted import ConvertedInMemory
    from tensorkiln.frontends.tensorflow import functions
    from tensorkiln.frontends.tensorflow.conversion import convert

    program, variables = functions.trace(function, functions.keras_name, is_live=is_live)
    onnx, weights = convert(program)
    fed = {weights[ours]: theirs for ours, theirs in variables if is_live and ours in weights}
    frontend = ConvertedInMemory()
    frontend.hold(onnx.with_inputs(fed), function.specs)
    return Traced(frontend, fed, [theirs for _, theirs in variables])


class _Stateless:
    """The function of its inputs and of the live weights, all by name."""

    def __init__(self, model: keras.Layer, function: FlatFunction, is_live: bool) -> None:
        self._model, self._function = model, function
        self.fed = {f"weight_{number}": weight for number, weight in enumerate(model.weights) if is_live}
        self.specs = [*function.specs, *(Spec(name, x.dtype, tuple(x.shape)) for name, x in self.fed.items())]

    def __call__(self, tensors: Mapping[str, Any]) -> OrderedDict[str, Any]:
        with keras.StatelessScope([(x, tensors[name]) for name, x in self.fed.items()]) as scope:
            before = [scope.get_current_value(x) for x in self._model.variables]
            results = self._function(*(tensors[spec.name] for spec in self._function.specs))
        for variable, value in zip(self._model.variables, before, strict=False):
            if scope.get_current_value(variable) is not value:
                raise UnsupportedError(f"the model changes '{variable.path}', but a compiled model keeps no state.")
        return OrderedDict(results)


def _example_shape(spec: Spec, least: int = 1) -> list[int]:
    guesses = spec.example or [1, *[_GUESSED_LENGTH] * (len(spec.shape) - 1)]
    return [
        size if isinstance(size, int) else max(guess, least) for size, guess in zip(spec.shape, guesses, strict=False)
    ]


def _with_jax(model: keras.Layer, function: FlatFunction, options: CompileOptions, is_live: bool) -> Traced:
    import jax

    from tensorkiln.frontends.stablehlo.jitted import JaxFrontend

    stateless = _Stateless(model, function, is_live)
    examples = {spec.name: jax.ShapeDtypeStruct(_example_shape(spec), spec.dtype) for spec in stateless.specs}

    def export(are_shared: bool) -> Frontend:
        labels = {
            spec.name: {
                axis: _symbol(size, are_shared) for axis, size in enumerate(spec.shape) if isinstance(size, str)
            }
            for spec in stateless.specs
        }
        return JaxFrontend(jax.jit(lambda **tensors: stateless(tensors)), options, examples, labels)

    try:
        return Traced(export(are_shared=False), stateless.fed)
    except Error:
        # JAX must be told that two sizes are equal, as those of a text and its mask are.
        return Traced(export(are_shared=True), stateless.fed)


def _symbol(label: str, are_shared: bool) -> str:
    return re.sub(r"\W", "_", re.sub(r".*\[", "size_", label) if are_shared else label).strip("_")


def _with_torch(model: keras.Layer, function: FlatFunction, options: CompileOptions, is_live: bool) -> Traced:
    import torch

    from tensorkiln.frontends.torch import exported
    from tensorkiln.frontends.torch.frontend import TracedNetwork

    stateless = _Stateless(model, function, is_live)

    class Flat(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, tensors: dict[str, torch.Tensor]) -> Any:
            return stateless(tensors)

    # PyTorch takes a size of 1 for a constant.
    examples = {x.name: torch.zeros(_example_shape(x, 2), dtype=getattr(torch, x.dtype)) for x in stateless.specs}
    labels = {
        spec.name: {axis: torch.export.Dim.AUTO for axis, size in enumerate(spec.shape) if isinstance(size, str)}
        for spec in stateless.specs
    }

    def network() -> Network:
        """With our names for its inputs, in place of their paths in the dict."""
        program = exported.export(Flat(), (examples,), (labels,))
        found, _ = exported.read(program, {f"tensors.{name}": shape for name, shape in options.shapes.items()})
        for place, (spec, tensor) in enumerate(zip(stateless.specs, found.graph.inputs, strict=True)):
            tensor.name, sizes = spec.name, zip(tensor.shape, spec.shape, strict=True)
            shape = tuple(size if isinstance(size, int) else label for size, label in sizes)
            found.inputs[place] = Signature(spec.name, tensor.type, shape)
        return found

    return Traced(TracedNetwork(network(), network), stateless.fed)
