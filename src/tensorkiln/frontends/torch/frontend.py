"""PyTorch behind the front-end protocol: modules, exported programs, and what `tensorkiln.torch` has traced."""

from __future__ import annotations

import copy
import inspect
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from xxhash import xxh3_128

from tensorkiln import ops
from tensorkiln.errors import InputError, SourceNeededError
from tensorkiln.frontends.source import Frontend, Imported
from tensorkiln.frontends.torch import exported
from tensorkiln.frontends.torch.builder import UPDATED
from tensorkiln.frontends.torch.checks import as_in_eager
from tensorkiln.graph import Network, format_graph
from tensorkiln.options import CompileOptions
from tensorkiln.runtime.io import listed
from tensorkiln.runtime.torch_tensors import as_array, as_tensor
from tensorkiln.torch_internals.dispatcher import pytree


class TracedNetwork(Frontend):
    """The compiler consumes a network, so each read after the first has to trace again."""

    def __init__(self, network: Network, retrace: Callable[[], Network]) -> None:
        self.fingerprint = _fingerprint(network)
        self._network: Network | None = network
        self._retrace = retrace

    def read(self, options: CompileOptions) -> Imported:
        network, self._network = self._network, None
        if network is None:
            network = self._retrace()
            if _fingerprint(network) != self.fingerprint:
                raise SourceNeededError("the module has changed since it was compiled. Compile it again")
        return Imported(network, {})

    def retained(self) -> Frontend:
        without_weights = copy.copy(self)
        without_weights._network = None
        return without_weights


class TorchFrontend(TracedNetwork):
    """A module or an `ExportedProgram`, through `torch.export`."""

    def __init__(self, module: Any, options: CompileOptions, example_inputs: Any, dynamic_shapes: Any) -> None:
        if isinstance(module, ExportedProgram) and dynamic_shapes is not None:
            raise InputError("dynamic_shapes is for modules. An ExportedProgram has those that it was exported with.")
        # The model must not keep the module's weights alive, unless an overflow may call for them again.
        held = module if options.precision == "fp16" else weakref.ref(module)
        export = _Export(held, options, example_inputs, dynamic_shapes)
        network, structure = export.read()
        super().__init__(network, export.network)
        self.convention = _ModuleCallingConvention(structure, [output.name for output in network.outputs])


@dataclass(frozen=True)
class _Export:
    """No closure, since it goes into the pickle of a model in fp16."""

    module: Any
    options: CompileOptions
    example_inputs: Any
    dynamic_shapes: Any

    def read(self) -> tuple[Network, exported.CallStructure]:
        if (source := self.module() if isinstance(self.module, weakref.ref) else self.module) is None:
            raise SourceNeededError("the module that was compiled is gone. Keep a reference to it")
        if not isinstance(source, ExportedProgram):
            source = exported.export(source, self.example_inputs, self.dynamic_shapes)
        return exported.read(source, self.options.shapes)

    def network(self) -> Network:
        return self.read()[0]


class _ModuleCallingConvention:
    """Takes the module's own arguments, and gives results in the module's own pytree."""

    def __init__(self, structure: exported.CallStructure, output_names: list[str]) -> None:
        self._structure = structure
        self._mutated = [name for name in structure.leaves if name + UPDATED in output_names]
        self._signature = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in structure.arguments]
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_structure": _with_specs(self._structure, _plain)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _structure=_with_specs(state["_structure"], _spec))

    def feeds(self, positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        arguments = self._structure.arguments
        try:
            bound = self._signature.bind(*positional, **named).arguments
            leaves = [leaf for name, spec in arguments.items() for leaf in spec.flatten_up_to(bound[name])]
        except (TypeError, ValueError) as error:
            raise InputError(f"the module was compiled for the arguments {listed(arguments)}: {error}") from None
        feeds = dict(zip(self._structure.leaves, leaves, strict=True))
        for name, fixed in self._structure.fixed.items():
            if type(value := feeds.pop(name)) is not type(fixed) or repr(value) != repr(fixed):
                raise InputError(f"input '{name}' is {value!r}, but the module was compiled for {fixed!r}.")
        return feeds

    def call(self, run: Callable[[dict[str, Any]], dict[str, Any]], feeds: dict[str, Any]) -> Any:
        """Returns tensors, unless the inputs are NumPy's arrays."""
        arrays = {name: _as_input(name, value) for name, value in feeds.items()}
        for name in self._mutated:
            _check_mutable(name, arrays)
        try:
            outputs = run(arrays)
        except InputError as error:
            raise as_in_eager(error) from None
        for name in self._mutated:
            value, updated = feeds[name], outputs[name + UPDATED]
            value.detach().copy_(as_tensor(updated)) if torch.is_tensor(value) else np.copyto(value, updated)
        kinds = set(map(type, feeds.values()))
        is_numpy = np.ndarray in kinds and not any(issubclass(kind, torch.Tensor) for kind in kinds)
        convert: Callable[[Any], Any] = np.asarray if is_numpy else as_tensor
        results = [
            kind if name is None else (kind or convert)(outputs[name]) for name, kind in self._structure.returned
        ]
        return pytree.tree_unflatten(results, self._structure.results)


def _with_specs(structure: exported.CallStructure, convert: Callable[[Any], Any]) -> exported.CallStructure:
    arguments = {name: convert(spec) for name, spec in structure.arguments.items()}
    return replace(structure, arguments=arguments, results=convert(structure.results))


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


def _check_mutable(name: str, feeds: Mapping[str, Any]) -> None:
    """The graph is pure: the new value is copied back, and no other input sees it."""
    subject = f"the module changes input '{name}' in place, but"
    if not isinstance(changed := feeds[name], np.ndarray):
        raise InputError(f"{subject} it is a {type(changed).__name__}. Give a tensor or an array, or use `run`.")
    for other, array in feeds.items():
        if other != name and isinstance(array, np.ndarray) and np.shares_memory(changed, array):
            raise InputError(f"{subject} '{other}' shares its memory. Copy one.")


def _fingerprint(network: Network) -> bytes:
    """Covers the weights' contents, and the sizes that the network is tuned for."""
    digest = xxh3_128(f"{network.inputs} {network.outputs} {format_graph(network.graph)}".encode())
    symbols = [*network.graph.free_symbols()]
    for graph in network.graph.walk():
        for node in graph.nodes:
            symbols += node.operator.defines
            if isinstance(node.operator, ops.Constant):
                array = node.operator.array
                # Hashed in memory order, since making it row-major could be a copy.
                order = np.argsort([-abs(stride) for stride in array.strides], kind="stable")
                digest.update(order.tobytes())
                digest.update(np.ascontiguousarray(array.transpose(order)).reshape(-1).view(np.uint8).data)
    digest.update(repr(sorted((each.name, each.lowest, each.highest, each.guess) for each in symbols)).encode())
    return digest.digest()
