"""The table of TFLite's operators. A new operator is one function in any module of `operators/`:

    @converter("SOFTMAX")
    def softmax(node: SourceNode, x: Tensor) -> Tensor:
        return ops.softmax(ops.multiply(x, node.options("Softmax").beta), -1)

The function gets the node's inputs in order, with None for one that is left out. It computes with real numbers: a
quantised input arrives dequantised, and a result is rounded to its tensor's codes afterwards. That is QDQ form, from
which the passes recover integer kernels. The message of an error continues the words "Node 'name' (TYPE) ".
"""

from __future__ import annotations

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple, TypeVar

from tensorkiln.frontends.tflite import operators

Function = TypeVar("Function", bound=Callable[..., Any])


class Converter(NamedTuple):
    function: Callable[..., Any]
    signature: inspect.Signature
    #: Whether it only moves elements, so that its results need no rounding and it serves complex numbers too.
    only_moves: bool
    #: Whether inputs may be other things than real tensors, such as variables.
    takes_any_value: bool


_converters: dict[str, Converter] = {}


def converter(*types: str, only_moves: bool = False, takes_any_value: bool = False) -> Callable[[Function], Function]:
    """Register a function for these operators: built-in ones by the schema's names, and custom ones by their own."""

    def register(function: Function) -> Function:
        entry = Converter(function, inspect.signature(function), only_moves, takes_any_value)
        _converters.update(dict.fromkeys(types, entry))
        return function

    return register


@cache
def converters() -> Mapping[str, Converter]:
    for module in pkgutil.iter_modules(operators.__path__):
        importlib.import_module(f"{operators.__name__}.{module.name}")
    return _converters
