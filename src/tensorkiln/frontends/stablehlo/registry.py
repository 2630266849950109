"""The table of StableHLO's operations. A new one is one function in any module of `operators/`:

    @converter("transpose", moves=1)
    def transpose(call: Call, x: Tensor) -> Tensor:
        return ops.transpose(x, call["permutation"])

The function gets the operands in order, and returns one result or a list. MLIR has verified their types and the
attributes against each other, except for dynamic sizes. The message of an error continues the words "Node 'name' ".
A custom call or a composite is looked up by its own name, behind an "@".
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeVar

from tensorkiln.frontends.stablehlo import operators

Function = TypeVar("Function", bound=Callable[..., Any])

ALL = 1 << 30


class Converter(NamedTuple):
    function: Callable[..., Any]
    #: Whether a region that applies it to scalars may be run on whole tensors.
    is_elementwise: bool
    #: How many of the first operands it only moves about, so that it serves each part of a complex tensor.
    moves: int
    #: Whether it takes complex tensors, tuples and tokens as they are.
    takes_any_value: bool


_converters: dict[str, Converter] = {}


def converter(
    *names: str, is_elementwise: bool = False, moves: int = 0, takes_any_value: bool = False
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        _converters.update(dict.fromkeys(names, Converter(function, is_elementwise, moves, takes_any_value)))
        return function

    return register


@cache
def converters() -> dict[str, Converter]:
    for module in pkgutil.iter_modules(operators.__path__):
        importlib.import_module(f"{operators.__name__}.{module.name}")
    return _converters
