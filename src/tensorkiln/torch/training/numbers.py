"""The Python numbers that change between steps. The host computes with them, and the program gets the results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

from tensorkiln.frontends.torch.symbols import SYMBOLIC, expression_of

#: Takes the values of a capture's inputs.
Evaluator = Callable[[Sequence[Any]], list[Any]]


def is_known_on_host(value: object, inputs: Mapping[int, Any]) -> bool:
    """Whether it is a number that follows from those among a capture's inputs, and from no tensor's elements."""
    known = {number.node._expr for number in inputs.values()}
    return isinstance(value, (*SYMBOLIC, bool, int, float)) and expression_of(value).free_symbols <= known


def evaluator(numbers: Sequence[Any], inputs: Mapping[int, Any]) -> Evaluator:
    """Computes these symbolic numbers from those among a capture's inputs, which are given by their places."""
    printer = _Printer(
        {
            number.node._expr: f"inputs[{place}]{'.item()' if isinstance(number, torch.SymFloat) else ''}"
            for place, number in inputs.items()
        }
    )
    terms = (
        f"{each.node.pytype.__name__}({printer.doprint(expression_of(each))})"
        if isinstance(each, SYMBOLIC)
        else repr(each)
        for each in numbers
    )
    evaluate: Evaluator = eval(f"lambda inputs: [{', '.join(terms)}]", dict(SYMPY_INTERP))
    return evaluate


class _Printer(PythonPrinter):
    def __init__(self, spellings: Mapping[Any, str]) -> None:
        super().__init__()
        self._spellings = spellings

    def _print_Symbol(self, expr: Any) -> str:  # noqa: N802
        return self._spellings[expr]

    def _print_Float(self, expr: Any) -> str:  # noqa: N802
        """SymPy would round it to 15 digits."""
        return repr(float(expr))
