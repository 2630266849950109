"""The registry of ATen converters. A new operator is one function in any module of `operators/`:

    @converter("index_select")
    def index_select(call: Call, x: Tensor, axis: int, indices: Tensor) -> Tensor:
        return ops.take(x, indices, axis)

A name without a dot is the default overload. The function gets as many of the schema's positional arguments as it
declares, with defaults filled in, and those keyword-only ones that it names. Results are cast to the types that
PyTorch gives them; one that nothing `wants` may be None. An error's message continues the words "Node 'name' ".

An operator without a function is decomposed if PyTorch has a decomposition for it (see `decompositions`).
"""

from __future__ import annotations

import importlib
import inspect
import operator
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, TypeVar

import torch

from tensorkiln.frontends.torch import operators
from tensorkiln.torch_internals.dispatcher import OpOverload, schema_of

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Converter:
    overload: OpOverload
    function: Callable[..., Any]
    #: If it is to be called once for each part of complex tensors, the positions of the arguments that have parts.
    linear_arguments: tuple[int, ...] | None = None

    @cached_property
    def _declared(self) -> tuple[int, list[str]]:
        specification = inspect.getfullargspec(self.function)
        return len(specification.args) - 1, specification.kwonlyargs

    def arguments(self, node: torch.fx.Node) -> tuple[list[Any], dict[str, Any]]:
        count, keywords = self._declared
        positional, named = [], {}
        for index, parameter in enumerate(schema_of(self.overload).arguments):
            default = parameter.default_value
            value = node.args[index] if index < len(node.args) else node.kwargs.get(parameter.name, default)
            if parameter.name in keywords:
                named[parameter.name] = value
            elif index < count and not parameter.kwarg_only:
                positional.append(value)
        return positional, named


_converters: dict[object, Converter] = {}
_complex_converters: dict[object, Converter] = {}
_linear_arguments: dict[object, tuple[int, ...]] = {}
#: The names that were asked for in vain, so that a test can tell a misspelt one from one that PyTorch has dropped.
absent: set[str] = set()


def overload_named(name: str) -> OpOverload:
    namespace, _, name = name.rpartition("::")
    packet, _, overload_name = name.partition(".")
    overload: OpOverload = operator.attrgetter(f"{namespace or 'aten'}.{packet}.{overload_name or 'default'}")(
        torch.ops
    )
    return overload


def overloads_named(names: Iterable[str]) -> Iterator[OpOverload]:
    """Those that this release of PyTorch has."""
    for name in names:
        try:
            yield overload_named(name)
        except AttributeError:
            absent.add(name)


def _register(table: dict[object, Converter], *names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for overload in overloads_named(names):
            # A module runs a second time if Ctrl-C has cut its import short.
            earlier = table.get(overload)
            assert not earlier or earlier.function.__code__ == function.__code__, f"{overload} has two converters"
            table[overload] = Converter(overload, function)
        return function

    return register


def converter(*names: str) -> Callable[[Function], Function]:
    return _register(_converters, *names)


def complex_converter(*names: str) -> Callable[[Function], Function]:
    """For calls that take or give a complex tensor, which is a `Complex`."""
    return _register(_complex_converters, *names)


def by_parts(names: str, *positions: int) -> None:
    """These operators are linear in their arguments at those positions, so their real converters serve each part."""
    _linear_arguments.update(dict.fromkeys(overloads_named(names.split()), positions))


@cache
def converters() -> Mapping[object, Converter]:
    for module in pkgutil.iter_modules(operators.__path__):
        importlib.import_module(f"{operators.__name__}.{module.name}")
    return _converters


@cache
def complex_converters() -> Mapping[object, Converter]:
    real = converters()
    return _complex_converters | {x: replace(real[x], linear_arguments=at) for x, at in _linear_arguments.items()}
