"""Floor division and modulo, simplified well enough that a reshape and its inverse cancel in an address.

Both follow Python. A divisor that is not a constant must not be negative. Dividing by zero is allowed, since it
happens in the addresses of empty tensors, but the result means nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from tensorkiln.sizes.polynomial import (
    Atom,
    Expression,
    Monomial,
    Size,
    Terms,
    as_atom,
    atoms_of,
    bounds,
    from_terms,
    intern,
    map_atoms,
    memoized,
    ordered_terms,
    terms_of,
)
from tensorkiln.sizes.prover import proves_nonnegative, proves_within


class _Division(Atom):
    __slots__ = ()

    def is_defined(self, *operands: int) -> bool:
        return operands[1] > 0


class Quotient(_Division):
    __slots__ = ()

    def __init__(self, dividend: Size, divisor: Size) -> None:
        corners = [value // max(by, 1) for value in bounds(dividend) for by in bounds(divisor)]
        lowest = max(min(corners), 0) if proves_nonnegative(dividend) else min(corners)
        super().__init__((dividend, divisor), lowest, max(corners))

    def rebuild(self, *operands: Size) -> Size:
        return floor_divide(*operands)

    def upper_bounds(self) -> Iterable[Size]:
        dividend, divisor = self.operands
        if (atom := as_atom(dividend)) is not None:
            for upper in atom.upper_bounds():
                if (whole := divide_exactly(upper + 1, divisor)) is not None:
                    yield whole - 1
        yield self.highest
        if self.lowest >= 0:
            yield dividend

    def __repr__(self) -> str:
        return "({} // {})".format(*map(_bracketed, self.operands))


class Remainder(_Division):
    __slots__ = ()

    def __init__(self, dividend: Size, divisor: Size) -> None:
        super().__init__((dividend, divisor), 0, max(bounds(divisor)[1] - 1, 0))

    def rebuild(self, *operands: Size) -> Size:
        return modulo(*operands)

    def upper_bounds(self) -> Iterable[Size]:
        return (self.operands[1] - 1,)

    def __repr__(self) -> str:
        return "({} % {})".format(*map(_bracketed, self.operands))


def _bracketed(size: Size) -> str:
    return repr(size) if isinstance(size, int) or as_atom(size) else f"({size})"


@memoized
def floor_divide(dividend: Size, divisor: Size) -> Size:
    if divisor in (0, 1):
        return dividend
    if isinstance(divisor, int) and isinstance(dividend, int):
        return dividend // divisor
    if isinstance(divisor, int) and divisor < 0:
        return floor_divide(-dividend, -divisor)
    whole, rest = _long_divide(dividend, divisor)
    if rest == 0 or proves_within(rest, divisor):
        return whole
    if whole != 0 and isinstance(divisor, int):
        # An unrolled loop asks for many that differ in the whole part alone.
        return whole + floor_divide(rest, divisor)
    for factor, scaled, _ in _common_factors(rest, divisor):
        return whole + floor_divide(scaled, _long_divide(divisor, factor)[0])

    constant = terms_of(rest).get((), 0)
    inner = as_atom(rest - constant)
    if isinstance(inner, Quotient):
        value, by = inner.operands
        return whole + floor_divide(value + constant * by, by * divisor)
    if isinstance(inner, Remainder) and not constant:
        value, period = inner.operands
        if (count := divide_exactly(period, divisor)) is not None:
            return whole + modulo(floor_divide(value, divisor), count)
    return whole + intern(Quotient, rest, divisor)


@memoized
def modulo(dividend: Size, divisor: Size) -> Size:
    if divisor in (0, 1):
        return 0
    if isinstance(divisor, int) and isinstance(dividend, int):
        return dividend % divisor
    if isinstance(divisor, int) and divisor < 0:
        return -modulo(-dividend, -divisor)
    _, rest = _long_divide(dividend, divisor)
    if rest == 0 or proves_within(rest, divisor):
        return rest
    if rest is not dividend and isinstance(divisor, int):
        return modulo(rest, divisor)
    for factor, scaled, small in _common_factors(rest, divisor):
        return modulo(scaled, _long_divide(divisor, factor)[0]) * factor + small
    inner = as_atom(rest)
    if isinstance(inner, Remainder) and divide_exactly(inner.operands[1], divisor) is not None:
        return modulo(inner.operands[0], divisor)
    return intern(Remainder, rest, divisor)


def ceil_divide(dividend: Size, divisor: Size) -> Size:
    return floor_divide(dividend + divisor - 1, divisor)


def round_up(size: Size, multiple: Size) -> Size:
    return ceil_divide(size, multiple) * multiple


def divide_exactly(dividend: Size, divisor: Size) -> Size | None:
    """The quotient, if it is proven that nothing remains."""
    if divisor == 0:
        return None
    whole, rest = _long_divide(dividend, divisor)
    return whole if rest == 0 else None


@memoized
def recombine(size: Size) -> Size:
    """Rejoin digits: `(x // d) * d + x % d` becomes `x`."""
    while True:
        divisions = {atom for atom in atoms_of(size) if isinstance(atom, (Quotient, Remainder))}
        if len(divisions) < 2:
            return size
        for atom in sorted(divisions, key=lambda atom: -atom.serial):
            if isinstance(atom, Remainder):
                value, by = atom.operands
                spelling: dict[Atom, Size] = {atom: value - by * floor_divide(value, by)}
                joined = map_atoms(size, spelling.get)
                if _count_divisions(joined) < _count_divisions(size):
                    size = joined
                    break
        else:
            return size


@memoized
def _count_divisions(size: Size) -> int:
    return sum(
        isinstance(atom, (Quotient, Remainder)) + sum(map(_count_divisions, atom.operands))
        for atom in set(atoms_of(size))
    )


def split_digits(size: Size, base: Size) -> tuple[Size, Size] | None:
    """`(high, low)` such that `size == high * base + low`, if it is proven that `0 <= low < base`."""
    high, low = _long_divide(size, base)
    return (high, low) if proves_within(low, base) else None


def _common_factors(dividend: Size, divisor: Size) -> Iterator[tuple[Size, Size, Size]]:
    """Proper factors of the divisor that split the dividend into digits, each with those digits."""
    divisor_terms = terms_of(divisor)
    content = math.gcd(*divisor_terms.values())
    factors: dict[Size, None] = {}
    for monomial, coefficient in terms_of(dividend).items():
        if monomial and isinstance(divisor, int):
            factors[math.gcd(content, coefficient)] = None
        elif monomial:
            shared = tuple(
                atom for atom in monomial if all(atom in term for term in divisor_terms) and atom.lowest >= 0
            )
            factors[from_terms({tuple(dict.fromkeys(shared)): math.gcd(content, coefficient)})] = None
            factors[math.gcd(content, coefficient)] = None
    for factor in factors:
        if factor not in (1, divisor) and (digits := split_digits(dividend, factor)) is not None:
            yield factor, *digits


def _long_divide(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """`(whole, rest)` such that `dividend == whole * divisor + rest`, taking out the terms that divide evenly."""
    if isinstance(divisor, int):
        terms = terms_of(dividend)
        carried, constant = divmod(terms.get((), 0), divisor)
        even: Terms = {}
        uneven: Terms = {}
        for monomial, coefficient in terms.items():
            if monomial and coefficient % divisor:
                uneven[monomial] = coefficient
            elif monomial:
                even[monomial] = coefficient // divisor
        if not even and not carried:
            return 0, dividend
        return Expression(even) + carried if even else carried, Expression(uneven) + constant if uneven else constant

    leader, scale = max(ordered_terms(divisor), key=lambda term: len(term[0]))
    whole: Size = 0
    rest = dividend
    for monomial, _ in sorted(ordered_terms(dividend), key=lambda term: -len(term[0])):
        coefficient = terms_of(rest).get(monomial, 0)
        cofactor = _without(monomial, leader)
        if coefficient and cofactor is not None and coefficient % scale == 0:
            step = from_terms({cofactor: coefficient // scale})
            reduced = rest - step * divisor
            if terms_of(reduced).keys() <= terms_of(rest).keys():
                whole, rest = whole + step, reduced
    return whole, rest


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    remaining = list(monomial)
    for atom in factors:
        if atom not in remaining:
            return None
        remaining.remove(atom)
    return tuple(remaining)
