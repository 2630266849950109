"""Index lowering: from symbolic sizes to instructions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tensorkiln.dtypes import BOOL, INT32, INT64, UINT32, DType
from tensorkiln.kernel.ir import Block
from tensorkiln.kernel.values import Value, divide_integers, greater, lesser, where
from tensorkiln.sizes import Atom, Size, Symbol, bounds, proves_nonnegative, split_linear, substitute, symbols_of
from tensorkiln.sizes.choices import BroadcastSize, Maximum, Minimum, NonNegative, NonZero
from tensorkiln.sizes.division import Quotient, Remainder
from tensorkiln.sizes.polynomial import Monomial, Terms, from_terms, memoized, terms_of

if TYPE_CHECKING:
    from tensorkiln.kernel.builder import Builder

_MAX_LANE_STRIDE = 1 << 20


class Indices:
    """The symbols that one function knows: its counters, its lanes, and integers that it has loaded."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._values: dict[Symbol, Value] = {}
        self._definitions: dict[Symbol, Size] = {}
        self._local: set[Symbol] = set()
        self._outer: set[Symbol] = set()
        self._varying: set[Symbol] = set()
        self._lanes: dict[int, Symbol] = {}
        self._computed: dict[tuple[Size, DType, Block], Value] = {}
        #: The sizes whose values the code that is being built has tested for. They simplify its addresses.
        self.assumed: Mapping[Atom, Size] = {}
        #: The type of an offset into a tensor. A GPU is slow with 64 bits, so a tensor there must do with 32.
        self.dtype = INT32 if builder.target.gpu else INT64

    def bind(self, symbol: Symbol, value: Value) -> None:
        if symbol in self._values or symbol in self._outer:
            self._computed.clear()
        self._values[symbol] = value.to(self.type_to_count(symbol.size))
        self._local.add(symbol)
        if value.lanes > 1:
            self._varying.add(symbol)

    def define(self, index: Size, below: Size) -> Size:
        symbol = Symbol("index", below=below)
        self._definitions[symbol] = definition = self.expand(index)
        self._local.add(symbol)
        if self.varies(definition):
            self._varying.add(symbol)
        return symbol.size

    def lane(self, lanes: int) -> Symbol:
        if lanes not in self._lanes:
            self._lanes[lanes] = Symbol("lane", below=lanes)
            self.bind(self._lanes[lanes], self._builder.constant(tuple(range(lanes)) if lanes > 1 else 0, self.dtype))
        return self._lanes[lanes]

    @contextmanager
    def assuming(self, atom: Atom, value: int) -> Iterator[None]:
        outer, self.assumed = self.assumed, {**self.assumed, atom: value}
        yield
        self.assumed = outer

    def varies(self, size: Size) -> bool:
        """Whether the size may differ from lane to lane."""
        return not self._varying.isdisjoint(symbols_of(size))

    def expand(self, size: Size) -> Size:
        """Spell out the defined symbols that vary, so that the lane's part in the size shows."""
        hidden = {s: self._definitions[s] for s in symbols_of(size) & self._varying if s in self._definitions}
        return substitute(size, hidden) if hidden else size

    def type_to_count(self, *counts: Size) -> DType:
        """The type for sizes that count or number the elements of a tensor."""
        return self.dtype if self.dtype is INT64 or all(map(_is_count, counts)) else INT64

    def type_to_hold(self, *sizes: Size) -> DType:
        """The type for sizes that may be anything."""
        return self.dtype if self.dtype is INT64 or all(map(self._is_32_bit, sizes)) else INT64

    def _is_32_bit(self, size: Size) -> bool:
        """Whether it is made of counts and of multiples of indices. An index times a length may not fit 32 bits."""
        variables = (
            [atom for atom in monomial if atom.highest > 1]
            for monomial in terms_of(size)
            if any(not self._local.isdisjoint(atom.symbols) for atom in monomial)
        )
        return _fits(size) or (_is_count(size) and all(len(atoms) <= 1 for atoms in variables))

    def compute(self, size: Size, dtype: DType = INT64) -> Value:
        """The size, wrapped to a type. Terms are summed from the outermost loop in, so LICM hoists partial sums."""
        if isinstance(size, int):
            return self._builder.constant(size, dtype)
        key = size, dtype, self._builder.outermost
        value = self._computed.get(key)
        if value is None:
            value = self._computed[key] = self._compute(self.expand(size), dtype)
        return value

    def _compute(self, size: Size, dtype: DType) -> Value:
        if isinstance(size, int):
            return self.compute(size, dtype)
        if self._local.isdisjoint(symbols := symbols_of(size)):
            self._outer |= symbols
            return self._builder.outer(size).to(dtype)

        factors: dict[Monomial, Terms] = {}
        for monomial, coefficient in size.terms.items():
            local = tuple([atom for atom in monomial if not self._local.isdisjoint(atom.symbols)])
            factors.setdefault(local, {})[tuple([atom for atom in monomial if atom not in local])] = coefficient
        terms = []
        # The order owes nothing to the ages of outer atoms, which differ between kernels that are otherwise alike.
        for local in sorted(factors, key=lambda local: [atom.serial for atom in local]):
            values, factor = [self._atom(atom).to(dtype) for atom in local], from_terms(factors[local])
            if factor != 1 or not local:
                values.append(self.compute(factor, dtype))
            terms.append(_chain(operator.mul, values))
        return _chain(operator.add, terms)

    def condition(self, size: Size) -> Value:
        """Whether the size is not zero, as a bool."""
        size = self.expand(size)
        if isinstance(size, int):
            return self._builder.constant(size != 0, BOOL)
        if not self._local.isdisjoint(symbols_of(size)):
            for candidate, is_negated in ((size, False), (1 - size, True)):
                (monomial, coefficient), *others = terms_of(candidate).items()
                if not others and coefficient == 1 and all(isinstance(a, (NonNegative, NonZero)) for a in monomial):
                    # As in `_compute`, the order owes nothing to the ages of outer atoms.
                    factors = sorted(monomial, key=lambda atom: not self._local.isdisjoint(atom.symbols))
                    holds = _chain(operator.and_, [self._test(atom) for atom in factors])
                    return ~holds if is_negated else holds
        return self._exactly(size)[0].differs(0)

    def _exactly(self, *sizes: Size) -> list[Value]:
        dtype = self.type_to_hold(*sizes)
        return [self.compute(size, dtype) for size in sizes]

    def _test(self, atom: Atom) -> Value:
        lane = self._builder.lane
        if isinstance(atom, NonNegative) and lane is not None:
            # A scalar threshold lets the lanes be compared as int32, which takes one register and not two.
            slope, rest = split_linear(atom.operands[0], lane)
            if isinstance(slope, int) and 0 < abs(slope) < _MAX_LANE_STRIDE and not self.varies(rest):
                steps = tuple(-slope * number for number in range(self._builder.lanes))
                threshold = greater(lesser(self._exactly(rest)[0], max(steps)), min(steps) - 1)
                return self._builder.constant(steps, INT32) <= threshold.to(INT32)
        (operand,) = self._exactly(*atom.operands)
        return operand >= 0 if isinstance(atom, NonNegative) else operand.differs(0)

    def _atom(self, atom: Atom) -> Value:
        match atom:
            case Symbol() if atom in self._values:
                return self._values[atom]
            case Symbol():
                return self.compute(self._definitions[atom], self.type_to_count(atom.size))
            case Quotient() | Remainder():
                return self._divide(*atom.operands, wants_remainder=isinstance(atom, Remainder))
            case Minimum() | Maximum():
                return _chain(lesser if isinstance(atom, Minimum) else greater, self._exactly(*atom.operands))
            case BroadcastSize():
                return functools.reduce(lambda a, b: where(a.equals(1), b, a), self._exactly(*atom.operands))
        return self._test(atom).to(self.dtype)

    def _divide(self, dividend: Size, divisor: Size, *, wants_remainder: bool) -> Value:
        value, by = self._exactly(dividend, divisor)

        def quotient(dtype: DType) -> Value:
            # It may be hoisted out of a loop that an empty tensor never enters, and unused lanes keep no promise.
            safe = divisor if isinstance(divisor, int) else greater(by.to(dtype), 1)
            return divide_integers(value.to(dtype), safe).to(value.dtype)

        if isinstance(divisor, int) and divisor.bit_count() == 1:
            shift, lowest = divisor.bit_length() - 1, bounds(dividend)[0]
            if self._builder.target.gpu and not wants_remainder and -divisor <= lowest < 0:
                # This is how a work-item counts its share of a loop. Intel's CPU runtime runs such a loop too often if
                # the count comes of an arithmetic shift, as in `2 + (8 - item % 16 >> 4)`.
                return ((value + divisor).to(value.dtype.raw) >> shift).to(value.dtype) - 1
            return value & (divisor - 1) if wants_remainder else value >> shift
        if proves_nonnegative(dividend):
            is_short = max(bounds(dividend)[1], bounds(divisor)[1]) <= UINT32.highest
            whole = quotient(UINT32 if is_short else value.dtype.raw)
        else:
            whole = quotient(value.dtype)
            whole = whole - (whole * by > value).to(value.dtype)
        return value - whole * by if wants_remainder else whole


def _fits(size: Size) -> bool:
    lowest, highest = bounds(size)
    return INT32.lowest <= lowest and highest <= INT32.highest


@memoized
def _is_count(size: Size) -> bool:
    """Whether it fits 32 bits, or is made of nothing but the lengths of axes and what is below them."""
    if _fits(size):
        return True
    lengths = (_fits(each.size) or (each.lowest >= 0 and _is_count(each.below)) for each in symbols_of(size))
    return not isinstance(size, int) and all(map(_fits, terms_of(size).values())) and all(lengths)


def _chain(combine: Callable[[Value, Value], Value], values: list[Value]) -> Value:
    """Combine scalars before vectors, and values of outer blocks before those of inner ones."""
    if len(values) == 1:
        return values[0]
    return functools.reduce(combine, sorted(values, key=lambda value: (value.lanes, value.block.depth)))
