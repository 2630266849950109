"""The table of ONNX operators. A new operator is one function in any module of `operators/`:

    @converter("Gather")
    def gather(node: SourceNode, data: Tensor, indices: Tensor) -> Tensor:
        return ops.take(data, indices, node.axis(data.rank, default=0))

The function gets the node's inputs in order. An optional input has the default None, and the importer checks the
node against the signature. Several outputs are returned as a tuple or a list, in which one that the node does not
ask for may be None. The message of an error continues the words "Node 'name' (Type) ".

A node is refused if it has an attribute that the function did not read, or an optional input that it did not use.
`harmless=` names those that cannot change the result whenever the function passes over them.

`python -m tests.onnx.node_suite [--interpreter] [PATTERN...]` runs ONNX's own cases for an operator.
"""

from __future__ import annotations

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, TypeVar

from tensorkiln.frontends.onnx import operators

MICROSOFT = "com.microsoft"

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    #: Whether inputs may be other things than tensors, such as sequences.
    takes_any_value: bool
    #: What it refuses, as a sentence for the page of operators.
    limits: str
    #: The attributes, and the parameters for optional inputs, that it may pass over.
    harmless: frozenset[str]

    @cached_property
    def inputs(self) -> list[inspect.Parameter]:
        parameters = list(inspect.signature(self.function).parameters.values())[1:]
        return [parameter for parameter in parameters if parameter.kind is not parameter.KEYWORD_ONLY]


_converters: dict[tuple[str, str], Converter] = {}


def converter(
    *op_types: str, domain: str = "", takes_any_value: bool = False, limits: str = "", harmless: Iterable[str] = ()
) -> Callable[[Function], Function]:
    """Register a function for these operators, in every opset. It finds the model's in `node.opset`."""

    def register(function: Function) -> Function:
        for op_type in op_types:
            # A module runs a second time if Ctrl-C has cut its import short.
            earlier = _converters.get((domain, op_type))
            assert not earlier or earlier.function.__code__ == function.__code__, f"{op_type} has two converters"
            _converters[domain, op_type] = Converter(function, takes_any_value, limits, frozenset(harmless))
        return function

    return register


@cache
def converters() -> Mapping[tuple[str, str], Converter]:
    """By domain and operator. The standard domain is the empty string."""
    for module in pkgutil.iter_modules(operators.__path__):
        importlib.import_module(f"{operators.__name__}.{module.name}")
    return _converters
