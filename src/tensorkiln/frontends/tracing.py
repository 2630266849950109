"""What tracing needs, whatever the framework: a Python callable as a function from flat tensors to named ones."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from tensorkiln.errors import Error, InputError, ModelError, UnsupportedError
from tensorkiln.frontends.structures import (
    NestedConvention,
    Port,
    distinct_names,
    filled,
    named_leaves,
    ports_in,
    values_for,
    with_ports,
)
from tensorkiln.runtime.io import listed

Result = TypeVar("Result")


class Spec(NamedTuple):
    """One input."""

    name: str
    dtype: str
    #: A name for each size that varies.
    shape: tuple[int | str, ...]
    #: The shape to tune for.
    example: tuple[int, ...] | None = None


@dataclass
class Callee:
    function: Callable[..., Any]
    parameters: Sequence[inspect.Parameter]
    #: The object of an error's sentence.
    what: str
    #: For the leaves of its arguments and of its results, in place of their paths.
    input_names: Sequence[str] = ()
    output_names: Sequence[str] = ()

    def by_name(self, arguments: Any) -> dict[str, Any]:
        """From a tuple or a dict, in the order of the parameters."""
        if isinstance(arguments, Mapping):
            return {each.name: arguments[each.name] for each in self.parameters if each.name in arguments} | {
                **arguments
            }
        if not isinstance(arguments, tuple | list):
            raise InputError(f"example_inputs must be a tuple or a dict, but it is of type {type(arguments).__name__}.")
        if len(names := self._positional_names(len(arguments))) < len(arguments):
            raise InputError(f"example_inputs gives {len(arguments)} values, but {self.what} takes {len(names)}.")
        return dict(zip(names, arguments, strict=True))

    def call(self, arguments: Mapping[str, Any]) -> Any:
        positional, named = [], dict(arguments)
        for name in self._positional_names(len(arguments)):
            if name not in named:
                break
            positional.append(named.pop(name))
        return self.function(*positional, **named)

    def flattenings(
        self, declared: Mapping[str, Any] | None, example_inputs: Any, dynamic_shapes: Any
    ) -> Iterator[FlatFunction]:
        """The ways to trace it, the most general first. The arguments are as declared, or else like the examples.

        A size varies if it is None or if `dynamic_shapes` lists it. With neither, each first size does if it can.
        """
        arguments = self.by_name(example_inputs) if declared is None else dict(declared)
        leaves = [pair for name, tree in arguments.items() for pair in named_leaves(tree, name) if _is_tensor(pair[1])]
        names = distinct_names(self.input_names or [name for name, _ in leaves])
        template = with_ports(arguments, names, _is_tensor)
        tensors = examples = {name: leaf for name, (_, leaf) in zip(names, leaves, strict=True)}
        if declared is not None and example_inputs is not None:
            split = ((), dict(example_inputs)) if isinstance(example_inputs, Mapping) else (tuple(example_inputs), {})
            examples = NestedConvention(template, None).feeds(*split)
        choices = [_dynamic_axes(template, dynamic_shapes)]
        if dynamic_shapes is None:
            first_sizes = {name: {0: None} for name, x in tensors.items() if _has_values(x) and len(x.shape)}
            choices = [first_sizes, {}] if first_sizes else [{}]
        for axes in choices:
            yield FlatFunction(self, template, [_spec(x, tensors[x], examples[x], axes.get(x, {})) for x in names])

    def _positional_names(self, count: int) -> list[str]:
        names = [each.name for each in self.parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        rest = [each.name for each in self.parameters if each.kind is each.VAR_POSITIONAL]
        return [*names, *(f"{name}.{index}" for name in rest for index in range(count))][:count]


@dataclass
class FlatFunction:
    """Takes a tensor for each spec, and gives tensors by name. A call notes those names, and the results' structure."""

    callee: Callee
    #: The template of the arguments.
    arguments: dict[str, Any]
    specs: Sequence[Spec]
    outputs: list[str] = field(default_factory=list)
    results: Any = None

    @property
    def what(self) -> str:
        return self.callee.what

    def __call__(self, *tensors: Any) -> dict[str, Any]:
        inputs = {spec.name: x for spec, x in zip(self.specs, tensors, strict=True)}
        results = self.callee.call(filled(self.arguments, inputs))
        if not (leaves := [(name, leaf) for name, leaf in named_leaves(results) if leaf is not None]):
            raise ModelError(f"{self.what} returns no tensor.")
        for name, leaf in leaves:
            _check_dense(f"output '{name}'", leaf)
        has_names = len(self.callee.output_names) == len(leaves) and not isinstance(results, Mapping)
        self.outputs = distinct_names(self.callee.output_names if has_names else [x for x, _ in leaves], taken=inputs)
        self.results = with_ports(results, self.outputs)
        return {name: leaf for name, (_, leaf) in zip(self.outputs, leaves, strict=True)}

    def convention(self) -> NestedConvention:
        return NestedConvention(self.arguments, self.results)


def first_that_works(trace: Callable[[FlatFunction], Result], functions: Iterable[FlatFunction]) -> Result:
    """The error is that of the last, which asks the least."""
    *general, last = functions
    for function in general:
        try:
            return trace(function)
        except Error:
            continue
    return trace(last)


def _is_tensor(leaf: Any) -> bool:
    """An array of any framework, or the description of one. A Python number is fixed when tracing."""
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def _has_values(tensor: Any) -> bool:
    return not type(tensor).__name__.endswith(("Spec", "KerasTensor", "ShapeDtypeStruct"))


def _check_dense(what: str, tensor: Any) -> None:
    is_marked = any(getattr(tensor, mark, None) is True for mark in ("sparse", "ragged"))
    if is_marked or type(tensor).__name__.startswith(("Ragged", "Sparse")):
        raise UnsupportedError(f"the model's {what} is a sparse or a ragged tensor, which is not supported.")


def _spec(name: str, tensor: Any, example: Any, dynamic: Mapping[Any, Any]) -> Spec:
    _check_dense(f"input '{name}'", tensor)
    seen = tuple(map(int, example.shape)) if _is_tensor(example) and _has_values(example) else None
    if getattr(tensor.shape, "rank", 0) is not None:
        sizes = list(tensor.shape)
    elif seen is None:
        raise InputError(f"the model's input '{name}' has no declared rank. Give example_inputs.")
    else:
        sizes = [None] * len(seen)
    for axis, label in dynamic.items():
        if not isinstance(axis, int) or not -len(sizes) <= axis < len(sizes):
            raise InputError(f"dynamic_shapes names the axis {axis!r} of '{name}', which has {len(sizes)} axes.")
        sizes[axis] = label if isinstance(label, str) else getattr(label, "__name__", None)
    shape = tuple(size_label(name, axis) if size is None else size for axis, size in enumerate(sizes))
    return Spec(name, str(getattr(tensor.dtype, "name", tensor.dtype)).removeprefix("torch."), shape, seen)


def size_label(name: str, axis: int) -> str:
    """For a size that varies, which these frameworks have no names for."""
    return f"{name}[{axis}]" if axis else "batch"


def _dynamic_axes(template: dict[str, Any], dynamic_shapes: Any) -> Mapping[str, Mapping[Any, Any]]:
    """As in `torch.export`: for each tensor None, a dict by axis, or a tuple with None for each fixed size."""
    if isinstance(dynamic_shapes, list | tuple):
        dynamic_shapes = dict(zip(template, dynamic_shapes, strict=False))
    if dynamic_shapes is not None and not isinstance(dynamic_shapes, Mapping):
        raise InputError(f"dynamic_shapes must be a dict by input, or a tuple, but it is {dynamic_shapes!r}.")
    axes, ports = {}, {name: Port(name) for name in ports_in(template)}
    for key, tree in (dynamic_shapes or {}).items():
        if (part := template.get(key, ports.get(key))) is None:
            raise InputError(f"dynamic_shapes names {key!r}, but the inputs are {listed(ports)}.")
        for name, own in ({} if tree is None else values_for(part, tree, f"dynamic_shapes[{key!r}]")).items():
            if not isinstance(own, Mapping | tuple | list | None):
                raise InputError(f"dynamic_shapes gives {own!r} for '{name}'. Give a dict such as {{0: 'batch'}}.")
            by_axis = own if isinstance(own, Mapping) else dict(enumerate(own or ()))
            axes[name] = {axis: label for axis, label in by_axis.items() if label is not None}
    return axes
