"""Symbolic shapes: PyTorch's `SymInt` and `SymBool` become sizes, and its `SymFloat` a scalar tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import sympy
import torch

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, FLOAT64, INT64
from tensorkiln.errors import UnsupportedError
from tensorkiln.graph import Tensor
from tensorkiln.sizes import Shape, Size

SYMBOLIC = (torch.SymInt, torch.SymBool, torch.SymFloat)

#: By the names of SymPy's and PyTorch's classes.
_ON_SIZES: dict[str, Callable[..., Size]] = {
    "Add": lambda *terms: sizes.total(terms),
    "Mul": lambda *factors: sizes.product(factors),
    "FloorDiv": lambda a, b: a // b,
    "CleanDiv": lambda a, b: a // b,
    "Mod": lambda a, b: a % b,
    "PythonMod": lambda a, b: a % b,
    "Max": sizes.maximum,
    "Min": sizes.minimum,
    "Abs": lambda a: sizes.maximum(a, -a),
    "Equality": sizes.equals,
    "Unequality": sizes.differs,
    "StrictLessThan": sizes.less,
    "LessThan": sizes.at_most,
    "StrictGreaterThan": lambda a, b: sizes.less(b, a),
    "GreaterThan": lambda a, b: sizes.at_most(b, a),
    "And": lambda *conditions: sizes.all_of(conditions),
    "Or": lambda *conditions: sizes.any_of(conditions),
    "Not": lambda condition: 1 - condition,
    "Where": sizes.select,
    "Identity": lambda a: a,
}


def _truncated(x: Tensor) -> Tensor:
    return ops.cast(ops.cast(x, INT64), FLOAT64)


_ON_FLOATS: dict[str, Callable[..., Tensor]] = {
    "Add": lambda *terms: reduce(ops.add, terms),
    "Mul": lambda *factors: reduce(ops.multiply, factors),
    "Max": lambda *values: reduce(ops.maximum, values),
    "Min": lambda *values: reduce(ops.minimum, values),
    "ToFloat": lambda x: x,
    **dict.fromkeys(["FloatTrueDiv", "IntTrueDiv"], ops.divide),
    **dict.fromkeys(["Pow", "FloatPow", "PowByNatural"], lambda a, b: ops.elementwise("power", a, b)),
    **dict.fromkeys(["TruncToInt", "TruncToFloat"], _truncated),
    **dict.fromkeys(["FloorToInt", "floor"], lambda x: ops.elementwise("floor", x)),
    **dict.fromkeys(["CeilToInt", "ceiling"], lambda x: ops.elementwise("ceil", x)),
    "RoundToInt": lambda x: ops.elementwise("round", x),
    "Abs": lambda x: ops.elementwise("absolute", x),
    "Equality": ops.equal,
    "Unequality": lambda a, b: ops.elementwise("not", ops.equal(a, b)),
    "StrictLessThan": ops.less,
    "LessThan": ops.less_equal,
    "StrictGreaterThan": lambda a, b: ops.less(b, a),
    "GreaterThan": lambda a, b: ops.less_equal(b, a),
}
_OPAQUE = "OpaqueUnaryFn_"


def expression_of(number: Any) -> Any:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def is_fixed(numbers: Iterable[Any]) -> bool:
    return not any(isinstance(number, SYMBOLIC) and expression_of(number).free_symbols for number in numbers)


def guess_of(number: int | torch.SymInt) -> int:
    """PyTorch's hint: its value while it was traced, where it had one."""
    hint = number if isinstance(number, int) else number.node.hint
    return 64 if hint is None else int(hint)


class Symbols:
    """What each of PyTorch's symbols stands for in the graph that is being built."""

    def __init__(self) -> None:
        self._sizes: dict[Any, Size] = {}
        self._floats: dict[Any, Tensor] = {}

    def copy(self) -> Symbols:
        copied = Symbols()
        copied._sizes, copied._floats = dict(self._sizes), dict(self._floats)
        return copied

    def knows(self, expression: Any) -> bool:
        return expression in self._sizes or all(x in self._sizes or x in self._floats for x in expression.free_symbols)

    def bind(self, number: Any, value: Size | Tensor) -> None:
        """Learn that a number has this value. A multiple of one new symbol, plus a constant, gives that symbol."""
        expression = expression_of(number)
        if self.knows(expression):
            return
        if isinstance(value, Tensor):
            self._floats[expression] = value
            return
        if isinstance(expression, sympy.Equality) and expression.rhs == 1:
            expression = expression.lhs  # PyTorch spells a bool from data as "an integer equals 1".
        offset, term = expression.as_coeff_Add()
        factor, symbol = term.as_coeff_Mul()
        if symbol.is_Symbol and offset.is_Integer and factor.is_Integer and factor > 0:
            self._sizes[symbol] = (
                sizes.maximum((value - int(offset)) // int(factor), 0) if offset else value // int(factor)
            )
        else:
            self._sizes[expression] = value

    def value(self, number: Any) -> Size | Tensor:
        expression = expression_of(number)
        return self._float(expression) if isinstance(number, torch.SymFloat) else self.size(expression)

    def shape(self, numbers: Any) -> Shape:
        return tuple(n if isinstance(n, int) else self.size(expression_of(n)) for n in numbers)

    def size(self, expression: Any) -> Size:
        if expression not in self._sizes:
            self._sizes[expression] = self._evaluate(expression)
        return self._sizes[expression]

    def _evaluate(self, expression: Any) -> Size:
        kind, operands = type(expression).__name__, expression.args
        if expression.is_Integer or kind in ("BooleanTrue", "BooleanFalse"):
            return int(expression) if expression.is_Integer else int(bool(expression))
        if expression.is_Symbol:
            raise UnsupportedError("needs a size that no input gives")
        if kind in ("Pow", "PowByNatural") and operands[1].is_Integer and operands[1] >= 0:
            return sizes.product([self.size(operands[0])] * int(operands[1]))
        if kind == "Piecewise":
            cases = [(self.size(condition), self.size(value)) for value, condition in reversed(operands)]
            return reduce(lambda rest, case: sizes.select(case[0], case[1], rest), cases[1:], cases[0][1])
        if kind in _ON_SIZES and all(map(_is_integer, operands)):
            return _ON_SIZES[kind](*map(self.size, operands))
        if kind in ("FloorToInt", "CeilToInt", "TruncToInt") and (ratio := self._ratio(operands[0])):
            down, up = ratio[0] // ratio[1], sizes.ceil_divide(*ratio)
            return {"FloorToInt": down, "CeilToInt": up}.get(kind, sizes.select(sizes.less(ratio[0], 0), up, down))
        return ops.as_sizes(ops.cast(self._compute(expression), INT64))[0]

    def _ratio(self, expression: Any) -> tuple[Size, int] | None:
        """A float as a fraction, if computing it in floats cannot round it across a whole number."""
        kind, operands = type(expression).__name__, expression.args
        if kind == "IntTrueDiv" and operands[1].is_Integer and operands[1] > 0:
            return self.size(operands[0]), int(operands[1])
        factor, rest = expression.as_coeff_Mul()
        up, down = float(factor).as_integer_ratio()
        if type(rest).__name__ == "ToFloat" and max(abs(up), down) <= 1 << 16:
            return up * self.size(rest.args[0]), down
        return None

    def _float(self, expression: Any) -> Tensor:
        if expression in self._floats:
            return self._floats[expression]
        if expression.is_Number:
            return ops.scalar(float(expression), FLOAT64)
        return ops.scalar(self.size(expression), FLOAT64) if _is_integer(expression) else self._compute(expression)

    def _compute(self, expression: Any) -> Tensor:
        kind, operands = type(expression).__name__, map(self._float, expression.args)
        if kind in _ON_FLOATS:
            return _ON_FLOATS[kind](*operands)
        if kind.removeprefix(_OPAQUE) in ops.SCALARS:
            return ops.elementwise(kind.removeprefix(_OPAQUE), *operands)
        raise UnsupportedError(f"computes the number {expression}, which is not supported")


def as_scalar(number: Any, value: Size | Tensor) -> Tensor:
    """The value of a symbolic number, as a tensor of rank 0."""
    return (
        value if isinstance(value, Tensor) else ops.scalar(value, BOOL if isinstance(number, torch.SymBool) else INT64)
    )


def _is_integer(expression: Any) -> bool:
    return bool(expression.is_Boolean or expression.is_Relational or expression.is_integer)


def example_of(node: torch.fx.Node) -> Any:
    """The node's example value: a fake tensor, a symbolic number, or a tuple of such."""
    return node.meta.get("val")
