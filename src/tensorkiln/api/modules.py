"""Compiling a PyTorch module or an exported program. Importing this imports PyTorch."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from tensorkiln import pipeline
from tensorkiln.api.building import artifact_of, keep_in_range, log_progress, with_findings
from tensorkiln.api.feeds import listed
from tensorkiln.api.model import Model
from tensorkiln.api.options import Request
from tensorkiln.api.provenance import Provenance
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError, SourceNeededError
from tensorkiln.frontends.torch import exported
from tensorkiln.frontends.torch.errors import as_in_eager
from tensorkiln.frontends.torch.fingerprint import fingerprint
from tensorkiln.frontends.torch.tensors import as_array, as_tensor
from tensorkiln.graph import Network
from tensorkiln.runtime.artifact.mapped import MappedArtifact


class ModuleModel(Model):
    """Calling it takes the module's own arguments, and gives results in the module's own structure."""

    def __init__(
        self, artifact: MappedArtifact, convention: exported.Convention, threads: int | None, provenance: Provenance
    ) -> None:
        super().__init__(artifact, threads=threads, provenance=provenance)
        self._follow(convention)

    def _packed(self) -> dict[str, Any]:
        arguments = {name: _plain(spec) for name, spec in self._convention.arguments.items()}
        return vars(self._convention) | {"arguments": arguments, "results": _plain(self._convention.results)}

    def _unpacked(self, **extras: Any) -> None:
        arguments = {name: _spec(plain) for name, plain in extras["arguments"].items()}
        extras.update(arguments=arguments, results=_spec(extras["results"]))
        self._follow(exported.Convention(**extras))

    def _follow(self, convention: exported.Convention) -> None:
        self._convention = convention
        self._changed = [name for name in convention.leaves if name + exported.UPDATED in self._output_names]
        self._signature = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in convention.arguments]
        )

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """Gives tensors, unless the inputs are NumPy's arrays."""
        given = self._given(positional, named)
        feeds = {name: _as_input(name, value) for name, value in given.items()}
        for name in self._changed:
            _check_changeable(name, feeds)
        try:
            arrays = self.run(feeds)
        except InputError as error:
            raise as_in_eager(error) from None
        for name in self._changed:
            value, updated = given[name], arrays[name + exported.UPDATED]
            value.detach().copy_(as_tensor(updated)) if torch.is_tensor(value) else np.copyto(value, updated)
        kinds = set(map(type, given.values()))
        is_numpy = np.ndarray in kinds and not any(issubclass(kind, torch.Tensor) for kind in kinds)
        convert: Callable[[Any], Any] = np.asarray if is_numpy else as_tensor
        results = [
            kind if name is None else (kind or convert)(arrays[name]) for name, kind in self._convention.returned
        ]
        return pytree.tree_unflatten(results, self._convention.results)

    def _example_arrays(self, examples: Any) -> Sequence[Array]:
        if examples is None:
            return ()
        given = self._given((), dict(examples)) if isinstance(examples, Mapping) else self._given(tuple(examples), {})
        return super()._example_arrays(given)

    def _given(self, positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        """The leaves of the arguments that are the network's inputs."""
        given = self._leaves(positional, named)
        for name, fixed in self._convention.fixed.items():
            if type(value := given.pop(name)) is not type(fixed) or repr(value) != repr(fixed):
                raise InputError(f"input '{name}' is {value!r}, but the module was compiled for {fixed!r}.")
        return given

    def _leaves(self, positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        arguments = self._convention.arguments
        try:
            bound = self._signature.bind(*positional, **named).arguments
            leaves = [leaf for name, spec in arguments.items() for leaf in spec.flatten_up_to(bound[name])]
        except (TypeError, ValueError) as error:
            raise InputError(f"the module was compiled for the arguments {listed(arguments)}: {error}") from None
        return dict(zip(self._convention.leaves, leaves, strict=True))


def _plain(spec: pytree.TreeSpec) -> Any:
    """Unpickling a `TreeSpec` itself gives a warning for each leaf."""
    return None if spec.is_leaf() else (spec.type, spec.context, list(map(_plain, spec.children())))


def _spec(plain: Any) -> pytree.TreeSpec:
    return pytree.treespec_leaf() if plain is None else pytree.TreeSpec(plain[0], plain[1], list(map(_spec, plain[2])))


def _as_input(name: str, value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    try:
        return as_array(value)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"input '{name}' cannot be read as an array: {error}") from None


def _check_changeable(name: str, feeds: Mapping[str, Any]) -> None:
    """The graph is pure: the new value is copied back, and no other input sees it."""
    subject = f"the module changes input '{name}' in place, but"
    if not isinstance(changed := feeds[name], np.ndarray):
        raise InputError(f"{subject} it is a {type(changed).__name__}. Give a tensor or an array, or use `run`.")
    for other, array in feeds.items():
        if other != name and isinstance(array, np.ndarray) and np.shares_memory(changed, array):
            raise InputError(f"{subject} '{other}' shares its memory. Copy one.")


@dataclass(frozen=True)
class _Tracing:
    """No closure, since it goes into the pickle of a model in fp16."""

    module: Any
    examples: Any
    dynamic_shapes: Any
    request: Request

    def read(self) -> tuple[Network, exported.Convention]:
        if (source := self.module() if isinstance(self.module, weakref.ref) else self.module) is None:
            raise SourceNeededError("the module that was compiled is gone. Keep a reference to it")
        if not isinstance(source, ExportedProgram):
            source = exported.export(source, self.examples, self.dynamic_shapes)
        return exported.read(source, self.request.shapes)

    def network(self) -> Network:
        return self.read()[0]


def _remade(read_again: Callable[[], Network], key: bytes) -> Network:
    if fingerprint(again := read_again()) != key:
        raise SourceNeededError("the module has changed since it was compiled. Compile it again")
    return again


def compile_module(
    module: Any, request: Request, examples: Any, dynamic_shapes: Any, *, threads: int | None, cache: bool
) -> Model:
    if isinstance(module, ExportedProgram) and dynamic_shapes is not None:
        raise InputError("dynamic_shapes is for modules. An ExportedProgram has those that it was exported with.")
    # The model must not keep the module's weights alive, unless an overflow may call for them again.
    tracing = _Tracing(
        module if request.precision == "fp16" else weakref.ref(module), examples, dynamic_shapes, request
    )
    provenance = Provenance(request=request)
    provenance.startup.following(log_progress)("tracing the module")
    network, convention = tracing.read()
    new_model = partial(ModuleModel, convention=convention, threads=threads)
    return compile_network(network, tracing.network, provenance, new_model, cache=cache, examples=examples)


def compile_network(
    network: Network,
    read_again: Callable[[], Network],
    provenance: Provenance,
    new_model: Callable[..., Model],
    *,
    cache: bool,
    examples: Any = None,
) -> Model:
    """Under the provenance's request. The model holds a copy of the weights, and the network is used up."""
    assert provenance.request
    key, progress = fingerprint(network), provenance.startup.following(log_progress)
    content = key if cache else None
    request, findings = with_findings(provenance.request, content)
    provenance.request, provenance.uses_cache = request, cache
    provenance.key, provenance.remake = key, partial(_remade, read_again, key)
    artifact = artifact_of(
        content, request, lambda: pipeline.build(network, request.for_pipeline(), progress), progress
    )
    provenance.startup.stop()
    model = new_model(artifact, provenance=provenance)
    keep_in_range(model, findings, examples)
    return model
