"""Run-time shape checks, and data-dependent sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln import sizes
from tensorkiln.dtypes import INT64, Array
from tensorkiln.errors import InputError, ModelError, code_of
from tensorkiln.graph import Interpreter, Operator, TensorType, add_node
from tensorkiln.sizes import LARGEST_AXIS, Size, Symbol


@dataclass(frozen=True)
class Require(Operator):
    """Ends the run with an error unless a condition on sizes holds. It runs as soon as its sizes are known."""

    has_effect = True

    condition: Size
    #: Continues "Node 'name' ", as in "needs a size of {0} to be even". `{0}`, `{1}`... are the `bad_values`.
    message: str
    bad_values: tuple[Size, ...]
    #: Whether the condition says that the first two `bad_values` are equal, which passes may then assume.
    is_equality: bool = False

    def infer(self) -> Sequence[TensorType]:
        return ()

    def interpret(self, interpreter: Interpreter, *inputs: Array) -> Sequence[Array]:
        if not interpreter.evaluate(self.condition):
            origins = interpreter.node.origins if interpreter.node else ()
            problem = self.message.format(*map(interpreter.evaluate, self.bad_values))
            raise InputError(f"Node {', '.join(map(repr, origins))} {problem}.", code=code_of(self.message))
        return ()


@dataclass(frozen=True)
class ReadSize(Operator):
    """Gives a symbol the value of a tensor of one integer or bool, which must lie within the symbol's bounds."""

    symbol: Symbol

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return (self.symbol,)

    def infer(self, x: TensorType) -> Sequence[TensorType]:
        self.expect(not x.dtype.is_float and x.count == 1, "one integer", x)
        return ()

    def interpret(self, interpreter: Interpreter, *inputs: Array) -> Sequence[Array]:
        interpreter.sizes[self.symbol] = int(inputs[0].item())
        return ()


def require(condition: Size, message: str, *bad_values: Size, is_equality: bool = False) -> None:
    """Check at run time, or now if the answer is known. See `Require` for the message."""
    if condition == 0:
        raise ModelError(message.format(*bad_values))
    if not isinstance(condition, int):
        add_node(Require(condition, message, bad_values, is_equality))


def require_equal(size: Size, other: Size, message: str = "needs the sizes {0} and {1} to agree") -> None:
    require(sizes.equals(size, other), message, size, other, is_equality=True)


def any_integer(name: str, guess: int = 64) -> Symbol:
    """A symbol with the whole range of int64."""
    return Symbol(name, lowest=math.floor(INT64.lowest), below=math.floor(INT64.highest) + 1, guess=guess)


def divide_evenly(size: Size, parts: Size) -> Size:
    require(sizes.less(0, parts), "cannot split an axis into {0} parts", parts)
    require(sizes.equals(size % parts, 0), "cannot split an axis of size {0} into {1} equal parts", size, parts)
    return size // parts


def as_length(size: Size, what: str) -> Size:
    """A size from the model or its data, checked to be a valid length for an axis."""
    if not isinstance(size, int) and not is_from_data(size):
        require(sizes.at_most(0, size), f"needs {what} of 0 or more, but got {{0}}", size)
        return size
    require(sizes.within(size, LARGEST_AXIS + 1), f"needs {what} from 0 to {LARGEST_AXIS}, but got {{0}}", size)
    return sizes.clamp(size, 0, LARGEST_AXIS)


def is_from_data(size: Size) -> bool:
    """Whether it depends on an element of a tensor, which may be any number, and not only on sizes."""
    return any(symbol.lowest < 0 for symbol in sizes.symbols_of(size))


def require_groups(size: Size, groups: int, what: str) -> None:
    require(sizes.equals(size % groups, 0), f"cannot split {{0}} {what} into {{1}} groups", size, groups)
