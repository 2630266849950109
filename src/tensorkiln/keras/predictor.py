"""The compiled code of one Keras model, which follows its weights and the forms of its inputs.

A model is first compiled with its weights as constants, which are folded and packed. Once they change, it is compiled
a second time with the weights as inputs, and that code serves every later epoch. If they then stay as they are for
long enough to pay for it, they are frozen again: the rule of ski rental.
"""

from __future__ import annotations

import inspect
import re
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import numpy as np

from tensorkiln.api.compile import compile_source
from tensorkiln.api.model import Model
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.frontends.keras import backends
from tensorkiln.frontends.source import Source
from tensorkiln.frontends.structures import distinct_names, filled, named_leaves, with_ports
from tensorkiln.frontends.tracing import Callee, FlatFunction, Spec, size_label
from tensorkiln.keras.weights import Watcher
from tensorkiln.options import CompileOptions, RuntimeConfig
from tensorkiln.runtime.process.locks import Lock

#: Live weights cost some part of each call, so freezing pays once calls have taken this many times as long as it does.
_PATIENCE = 3
_MAX_FORMS = 16


class Settings(NamedTuple):
    options: CompileOptions
    config: RuntimeConfig


class _Code(NamedTuple):
    model: Model
    #: The template of the results.
    results: Any
    #: The variables that it takes as inputs, by name.
    fed: Mapping[str, Any]
    #: How long it took to get.
    seconds: float


@dataclass
class _Form:
    """For inputs of one structure, and of the same types and ranks."""

    specs: list[Spec]
    frozen: _Code | None = None
    live: _Code | None = None
    #: The weights as `live` takes them.
    feeds: dict[str, Any] = field(default_factory=dict)
    has_seen_change: bool = False
    #: In calls since the weights last changed.
    seconds: float = 0.0

    def fits(self, arrays: Sequence[Array]) -> bool:
        pairs = (
            pair for spec, x in zip(self.specs, arrays, strict=True) for pair in zip(spec.shape, x.shape, strict=True)
        )
        return all(isinstance(taken, str) or taken == given for taken, given in pairs)


class Predictor:
    def __init__(self, model: keras.Model, settings: Settings) -> None:
        self.settings, self.replaced, self.has_given_up = settings, model.predict_function, False
        self._model, self._lock = model, Lock()
        self._forms: dict[str, _Form] = {}
        #: Keras's own weights, and by their identities all variables that the code reads, with their places.
        self._weights: list[keras.Variable] = []
        self._places: dict[int, int] = {}
        self._variables: list[Any] = []
        self._watcher: Watcher | None = None

    def refuses(self, x: Any) -> bool:
        """Whether Keras's batches of NumPy arrays would misrepresent the data. If so, it gives up."""
        kinds = [type(leaf) for leaf in keras.tree.flatten(getattr(x, "element_spec", x))]
        if any(re.search("sparse|ragged", f"{kind.__module__}.{kind.__name__}".lower()) for kind in kinds):
            self.give_up("its input is a sparse or a ragged tensor.")
        return self.has_given_up

    def run(self, x: Any, *, checks_weights: bool = True) -> Any:
        """The outputs for one batch, or None if Keras has to compute them. An `Error` says why it cannot compile."""
        if self.refuses(x):
            return None
        leaves = [(name, leaf) for name, leaf in named_leaves(x, "x") if leaf is not None]
        names, arrays = distinct_names(name for name, _ in leaves), [_as_array(leaf) for _, leaf in leaves]
        template = with_ports(x, names)
        feeds = dict(zip(names, arrays, strict=True))
        with self._lock:
            if not self._model.built:
                self._model(filled(template, feeds))
            if checks_weights:
                self._follow_weights()
            form = self._form_for(template, names, arrays)
            code = self._code_for(form, template)
            feeds |= form.feeds
        start = time.perf_counter()
        try:
            return filled(code.results, code.model.run(feeds))
        except InputError:
            return None  # Such as an index out of range, for which each back end has a behaviour of its own.
        finally:
            form.seconds += time.perf_counter() - start

    def give_up(self, reason: str) -> None:
        if not self.has_given_up:
            self.has_given_up, self._forms, self._watcher = True, {}, None
            message = f"'{self._model.name}' runs on Keras, since Tensorkiln cannot compile it: {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=4)

    def _follow_weights(self) -> None:
        if hasattr(self._model, "state_sync") and not getattr(self._model, "_jax_state_synced", True):
            self._model.state_sync()  # JAX's `fit` has the weights.
        weights = self._model.weights
        if self._watcher is None or list(map(id, weights)) != list(map(id, self._weights)):
            self._weights, self._forms, self._variables, self._places = weights, {}, [], {}
            self._watch(list(map(_backend_variable, weights)))
        elif changed := self._watcher.changed():
            # Such a layer works out constants from its weights, which tracing then takes.
            finalized = [layer for layer in backends.layers_in(self._model) if hasattr(layer, "finalize_state")]
            needs_tracing = any(self._place_of(x) in changed for layer in finalized for x in layer.weights)
            for form in self._forms.values():
                form.frozen, form.live = None, None if needs_tracing else form.live
                form.feeds, form.has_seen_change, form.seconds = {}, True, 0.0

    def _watch(self, variables: Sequence[Any]) -> None:
        new = {id(x): x for x in variables if id(x) not in self._places}
        if new or self._watcher is None or not self._variables:
            self._places |= {key: place for place, key in enumerate(new, len(self._variables))}
            self._variables = [*self._variables, *new.values()]
            self._watcher = Watcher(self._variables)

    def _place_of(self, variable: Any) -> int:
        return self._places[id(_backend_variable(variable))]

    def _form_for(self, template: Any, names: Sequence[str], arrays: Sequence[Array]) -> _Form:
        """The batch varies from the start, and any other size once it has been seen to."""
        key = repr((template, [(x.dtype, x.ndim) for x in arrays]))
        if (form := self._forms.get(key)) and form.fits(arrays):
            return form
        if not form and len(self._forms) >= _MAX_FORMS:
            raise UnsupportedError(f"it has been given inputs of more than {_MAX_FORMS} structures, types or ranks.")
        specs = []
        for place, (name, x) in enumerate(zip(names, arrays, strict=True)):
            if x.dtype.kind in "OSU":
                raise UnsupportedError("it takes strings, which are not supported.")
            before = form.specs[place].shape if form else x.shape
            shape = (
                size if axis and size == before[axis] else size_label(name, axis) for axis, size in enumerate(x.shape)
            )
            specs.append(Spec(name, x.dtype.name, tuple(shape), x.shape))
        self._forms[key] = _Form(specs, has_seen_change=bool(form and form.has_seen_change))
        return self._forms[key]

    def _code_for(self, form: _Form, template: Any) -> _Code:
        if not form.frozen and (
            not form.has_seen_change or (form.live and form.seconds > _PATIENCE * form.live.seconds)
        ):
            form.frozen, form.feeds = self._compile(form, template, is_live=False), {}
        if form.frozen:
            return form.frozen
        form.live = form.live or self._compile(form, template, is_live=True)
        if not form.feeds:
            assert self._watcher
            values = {name: self._watcher.value(self._place_of(x)) for name, x in form.live.fed.items()}
            types = {port.name: port.dtype for port in form.live.model.inputs}
            values = {name: x.astype(types[name], copy=False) for name, x in values.items()}
            is_on_cpu = self.settings.config.device == "cpu"
            form.feeds = {name: x if is_on_cpu else form.live.model.to_device(x) for name, x in values.items()}
        return form.live

    def _compile(self, form: _Form, template: Any, *, is_live: bool) -> _Code:
        start, model, (options, config) = time.perf_counter(), self._model, self.settings
        parameter = inspect.Parameter("x", inspect.Parameter.POSITIONAL_ONLY)
        function = FlatFunction(Callee(self._step, [parameter], f"'{model.name}'"), {"x": template}, form.specs)
        traced = backends.trace(model, function, options, is_live=is_live)
        self._watch(traced.variables)
        # The weights of one epoch are of no use to another process.
        config = config._replace(uses_cache=config.uses_cache and (is_live or not form.has_seen_change))
        compiled = compile_source(Source(traced.frontend), options, config)
        return _Code(compiled, function.results, traced.fed, time.perf_counter() - start)

    def _step(self, x: Any) -> Any:
        """A subclass may have its own `predict_step`. On JAX that takes and gives the state too."""
        model = self._model
        if keras.backend.backend() != "jax":
            return model.predict_step((x,))
        if type(model).predict_step is not keras.Model.predict_step:
            raise UnsupportedError("it has a `predict_step` of its own, which is supported on TensorFlow and PyTorch.")
        return model(x, training=False) if "training" in inspect.signature(model.call).parameters else model(x)


def _backend_variable(variable: Any) -> Any:
    is_wrapped = keras.backend.backend() == "tensorflow" and isinstance(variable, keras.Variable)
    return variable.value if is_wrapped else variable


def _as_array(leaf: Any) -> Array:
    return keras.ops.convert_to_numpy(leaf) if keras.ops.is_tensor(leaf) else np.asarray(leaf)
