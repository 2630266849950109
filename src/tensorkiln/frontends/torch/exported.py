"""Importing a module through `torch.export`, as a network that holds the module's weights as constants."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import free_symbols

from tensorkiln import ops, sizes
from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tensorkiln.frontends.torch.builder import INPUT_ORIGINS, UPDATED, NetworkBuilder, axis_labels, input_type
from tensorkiln.frontends.torch.decompositions import decompositions
from tensorkiln.frontends.torch.guards import guards_of
from tensorkiln.frontends.torch.symbols import (
    SYMBOLIC,
    as_scalar,
    example_of,
)
from tensorkiln.frontends.torch.translation import UnsupportedNodesError, unsupported_reason
from tensorkiln.graph import Network, Tensor, TensorType, building
from tensorkiln.runtime.torch_tensors import as_tensor, check_tensor, resolved
from tensorkiln.torch_internals.dispatcher import pytree
from tensorkiln.torch_internals.tracing import without_guards_source


@dataclass(frozen=True)
class CallStructure:
    """How the module's arguments and results relate to the network's inputs and outputs."""

    #: The names of the arguments that it was exported with, and the structure of each.
    arguments: dict[str, pytree.TreeSpec]
    #: For each leaf of the arguments, its name. Those that are no inputs must have the value in `fixed`.
    leaves: list[str]
    fixed: dict[str, Any]
    results: pytree.TreeSpec
    #: For each leaf of the results, the output's name and the Python type that it becomes, or None and its value.
    returned: list[tuple[str | None, Any]]


def export(module: torch.nn.Module, examples: Any, dynamic_shapes: Any) -> ExportedProgram:
    if not isinstance(examples, tuple | list | Mapping):
        raise InputError("a PyTorch module needs example_inputs: a tuple of its arguments, or a dict of them by name.")
    examples = pytree.tree_map_only(
        lambda x: hasattr(x, "__array_interface__"), lambda x: as_tensor(x.copy()), examples
    )
    positional, named = ((), dict(examples)) if isinstance(examples, Mapping) else (tuple(examples), {})
    # Export would take a tensor that is given twice for one input.
    positional, named = pytree.tree_map_only(torch.Tensor, lambda x: resolved(x.detach()), (positional, named))
    try:
        with torch.no_grad():
            return torch.export.export(module, positional, named, dynamic_shapes=dynamic_shapes)
    except Exception as error:
        raise ModelError(
            f"torch.export cannot trace this {type(module).__name__}: {error}\n"
            'A module that cannot be exported may still run through torch.compile(module, backend="tensorkiln").'
        ) from error


def read(program: ExportedProgram, shapes: Mapping[str, int | Sequence[int]]) -> tuple[Network, CallStructure]:
    guards = _guards_on_inputs(program)
    # PyTorch would execute the guards' source while it decomposes, and fails on any that names `**kwargs`.
    unguarded = without_guards_source(program)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            functional = unguarded.run_decompositions(decompositions())
    except RuntimeError as error:
        raise ModelError(f"PyTorch refuses an operator of this module: {error}") from error
    if reasons := {node: reason for node in functional.graph.nodes if (reason := unsupported_reason(node))}:
        raise UnsupportedNodesError(reasons)
    importer = _ProgramImporter(functional, program, shapes)
    with building(importer.builder.graph, INPUT_ORIGINS):
        importer.import_inputs()
        importer.require(guards)
        importer.builder.run(functional.graph.nodes)
        outputs = importer.import_outputs()
    return importer.builder.finish(outputs), importer.structure


class _ProgramImporter:
    def __init__(
        self, program: ExportedProgram, original: ExportedProgram, shapes: Mapping[str, int | Sequence[int]]
    ) -> None:
        self.builder = NetworkBuilder()
        self._program, self._shapes = program, shapes
        self.structure = CallStructure(
            _arguments_of(original), _leaves_of(original), {}, program.call_spec.out_spec, []
        )
        self._input_names: dict[str, str] = {}

    def import_inputs(self) -> None:
        program, builder, names = self._program, self.builder, iter(self.structure.leaves)
        weights = {**program.state_dict, **program.constants}
        tensors: dict[torch.fx.Node, Tensor] = {}
        for spec, node in zip(
            program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True
        ):
            if spec.kind is not InputKind.USER_INPUT:
                if node.users and isinstance(weight := weights.get(spec.target or ""), torch.Tensor):
                    builder.bind_constant(node, weight, spec.target or "")
                continue
            name, example = self._input_names.setdefault(node.name, next(names)), example_of(node)
            if isinstance(example, (torch.Tensor, *SYMBOLIC)):
                tensors[node] = builder.add_input(name, self._input_type(name, example))
            else:
                builder.values[node] = self.structure.fixed[name] = getattr(spec.arg, "value", example)
        if unknown := self._shapes.keys() - {tensor.name for tensor in tensors.values()}:
            known = ", ".join(repr(tensor.name) for tensor in tensors.values())
            raise InputError(f"shapes names {min(unknown)!r}, but the module's inputs are {known}.")
        builder.bind_inputs(tensors)

    def import_outputs(self) -> dict[str, Tensor]:
        specs, (results,) = self._program.graph_signature.output_specs, self._program.graph.output_node().args
        names = iter(_leaf_names(self.structure.results, ""))
        outputs: dict[str, Tensor] = {}
        for spec, result in zip(specs, results, strict=True):
            value = self.builder.value(result)
            if spec.kind is OutputKind.USER_INPUT_MUTATION:
                outputs[self._input_names[str(spec.target)] + UPDATED] = value
            elif spec.kind is OutputKind.USER_OUTPUT:
                name, example = next(names), example_of(result) if isinstance(result, torch.fx.Node) else result
                if isinstance(example, SYMBOLIC):
                    outputs[name] = as_scalar(example, value)
                    self.structure.returned.append((name, example.node.pytype))
                elif isinstance(example, torch.Tensor):
                    outputs[name] = value
                    self.structure.returned.append((name, None))
                else:
                    self.structure.returned.append((None, example))
            elif spec.kind is not OutputKind.TOKEN:
                raise UnsupportedError(
                    f"the module changes its own '{spec.target}', but a compiled module is a snapshot. Call its "
                    '`eval()`, pass the state in and out, or use torch.compile(module, backend="tensorkiln").'
                )
        return outputs

    def _input_type(self, name: str, example: Any) -> TensorType:
        if isinstance(example, SYMBOLIC):
            return TensorType(as_scalar(example, 0).dtype, ())
        try:
            check_tensor(example)
        except UnsupportedError as error:
            raise UnsupportedError(f"at its input '{name}', the module {error}.") from None
        traced = input_type(name, example.dtype, example.shape)
        if (fixed := self._shapes.get(name)) is None:
            return traced
        labels = axis_labels(name, traced)
        if isinstance(fixed, int) or not _fits(fixed, labels):
            raise InputError(f"shapes gives {fixed} for input '{name}', but the module needs {labels}.")
        return input_type(name, example.dtype, fixed)

    def require(self, guards: Sequence[Any]) -> None:
        symbols, lengths = self.builder.symbols, _shape_symbols(_user_inputs(self._program))
        for holds in map(symbols.size, guards):
            ops.require(holds, f"was exported for sizes that pass the test {holds}")
        for expression, bounds in self._program.range_constraints.items():
            if symbols.knows(expression):
                size = symbols.size(expression)
                # Tracing takes every length to be 2 or more, and PyTorch takes its result to hold for 0 and 1 too.
                is_assumed = bounds.lower == 2 and expression.free_symbols.issubset(lengths)
                if bounds.lower > -sizes.LARGEST_AXIS and not is_assumed:
                    message = f"was exported for sizes from {bounds.lower}, but got {{0}}"
                    ops.require(sizes.at_most(int(bounds.lower), size), message, size)
                if bounds.upper < sizes.LARGEST_AXIS:
                    message = f"was exported for sizes up to {bounds.upper}, but got {{0}}"
                    ops.require(sizes.at_most(size, int(bounds.upper)), message, size)


def _fits(shape: Sequence[int], labels: Sequence[int | str]) -> bool:
    pairs = zip(labels, shape, strict=False)
    return len(shape) == len(labels) and all(isinstance(label, str) or label == size for label, size in pairs)


def _guards_on_inputs(program: ExportedProgram) -> list[Any]:
    """Those on strides and on weights say nothing of a call, and those on data are assertions in the graph."""
    inputs = _user_inputs(program)
    given = _shape_symbols(inputs).union(free_symbols([x for x in inputs if isinstance(x, SYMBOLIC)]))
    guards = guards_of(program, dict(zip(_leaves_of(program), inputs, strict=True)))
    return [guard for guard in guards if guard.free_symbols <= given]


def _shape_symbols(examples: Sequence[Any]) -> set[Any]:
    """The symbols in the tensors' shapes."""
    return set(free_symbols([size for x in examples if isinstance(x, torch.Tensor) for size in x.shape]))


def _user_inputs(program: ExportedProgram) -> list[Any]:
    """The example value for each leaf of the arguments."""
    pairs = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)
    return [example_of(node) for spec, node in pairs if spec.kind is InputKind.USER_INPUT]


def _arguments_of(program: ExportedProgram) -> dict[str, pytree.TreeSpec]:
    positional, named = program.call_spec.in_spec.children()
    signature = program.module_call_graph[0].signature
    names = (signature.forward_arg_names if signature else None) or []
    names = [*names[: positional.num_children], *(f"input_{i}" for i in range(len(names), positional.num_children))]
    return dict(zip([*names, *named.context], [*positional.children(), *named.children()], strict=True))


def _leaves_of(program: ExportedProgram) -> list[str]:
    return [name for argument, spec in _arguments_of(program).items() for name in _leaf_names(spec, argument)]


def _leaf_names(spec: pytree.TreeSpec, root: str) -> list[str]:
    """As in "logits" or "past.0.key". Results with no name of their own are "output", or "output_0" and so on."""
    if spec.is_leaf():
        return [f"output_{root}" if root[:1].isdigit() else root or "output"]
    # Dicts and the model libraries' outputs keep their keys as the context; dataclasses as its first part.
    context, count = getattr(spec.context, "_fields", spec.context), spec.num_children
    keys: Any = context[0] if isinstance(context, list) and context and isinstance(context[0], list) else context
    is_named = isinstance(keys, list | tuple) and len(set(map(str, keys))) == len(keys) == count
    paths = (f"{root}.{key}".removeprefix(".") for key in (keys if is_named else range(count)))
    return [name for child, path in zip(spec.children(), paths, strict=True) for name in _leaf_names(child, path)]
