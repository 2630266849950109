"""Minimum, maximum, broadcasting and conditions. A condition is a size that is 1 when it holds and 0 otherwise."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from tensorkiln.sizes.division import split_digits
from tensorkiln.sizes.polynomial import Atom, Size, as_atom, bounds, intern, memoized, ordered_terms, product, terms_of
from tensorkiln.sizes.prover import proves_at_most, proves_nonnegative

#: A broadcast of more sizes than this nests, so that one which grows by a size at a time takes linear work.
_MAX_BROADCAST = 32


class Minimum(Atom):
    __slots__ = ()

    def __init__(self, *operands: Size) -> None:
        lows, highs = zip(*map(_tight_bounds, operands), strict=True)
        super().__init__(operands, min(lows), min(highs))

    def rebuild(self, *operands: Size) -> Size:
        return minimum(*operands)

    def upper_bounds(self) -> Iterable[Size]:
        return self.operands

    def __repr__(self) -> str:
        return f"min{self.operands}"


class Maximum(Atom):
    __slots__ = ()

    def __init__(self, *operands: Size) -> None:
        lows, highs = zip(*map(_tight_bounds, operands), strict=True)
        super().__init__(operands, max(lows), max(highs))

    def rebuild(self, *operands: Size) -> Size:
        return maximum(*operands)

    def lower_bounds(self) -> Iterable[Size]:
        return self.operands

    def __repr__(self) -> str:
        return f"max{self.operands}"


class BroadcastSize(Atom):
    """The size that several axes broadcast to: the first that is not 1. All that are not 1 must be equal."""

    __slots__ = ("members",)

    def __init__(self, *operands: Size) -> None:
        super().__init__(operands, 0, max(bounds(operand)[1] for operand in operands))
        #: Its operands, or those of an operand that is a broadcast itself.
        self.members: frozenset[Size] = frozenset().union(*map(_members_of, operands))

    def rebuild(self, *operands: Size) -> Size:
        return broadcast(*operands)

    def __repr__(self) -> str:
        return f"broadcast{self.operands}"


class NonNegative(Atom):
    __slots__ = ()

    def __init__(self, operand: Size) -> None:
        super().__init__((operand,), 0, 1)

    def rebuild(self, *operands: Size) -> Size:
        return at_most(0, *operands)

    def __repr__(self) -> str:
        return f"({self.operands[0]} >= 0)"


class NonZero(Atom):
    __slots__ = ()

    def __init__(self, operand: Size) -> None:
        super().__init__((operand,), 0, 1)

    def rebuild(self, *operands: Size) -> Size:
        return differs(0, *operands)

    def __repr__(self) -> str:
        return f"({self.operands[0]} != 0)"


def _members_of(size: Size) -> frozenset[Size]:
    return atom.members if isinstance(atom := as_atom(size), BroadcastSize) else frozenset((size,))


def _tight_bounds(size: Size) -> tuple[int, int]:
    lowest, highest = bounds(size)
    return (0 if lowest < 0 and proves_nonnegative(size) else lowest), highest


def _flatten(kind: type[Atom], sizes: Iterable[Size]) -> list[Size]:
    found: dict[Size, None] = {}
    for size in sizes:
        atom = as_atom(size)
        found |= dict.fromkeys(atom.operands if isinstance(atom, kind) else (size,))
    return list(found)


def _extreme(kind: type[Atom], sizes: Iterable[Size], beats: Callable[[Size, Size], bool]) -> Size:
    contenders: list[Size] = []
    for size in _flatten(kind, sizes):
        if not any(beats(other, size) for other in contenders):
            contenders = [*(other for other in contenders if not beats(size, other)), size]
    return contenders[0] if len(contenders) == 1 else intern(kind, *contenders, commutative=True)


@memoized
def minimum(*sizes: Size) -> Size:
    return _extreme(Minimum, sizes, proves_at_most)


@memoized
def maximum(*sizes: Size) -> Size:
    return _extreme(Maximum, sizes, lambda left, right: proves_at_most(right, left))


def clamp(size: Size, lowest: Size, highest: Size) -> Size:
    return minimum(maximum(size, lowest), highest)


@memoized
def broadcast(*sizes: Size) -> Size:
    """The size that these broadcast to, given that they can."""
    candidates = [size for size in _flatten(BroadcastSize, sizes) if size != 1]
    for nest in [atom for atom in map(as_atom, candidates) if isinstance(atom, BroadcastSize)]:
        candidates = [size for size in candidates if size not in nest.members]
    for size in sorted(candidates, key=lambda size: not isinstance(size, int)):
        if len(candidates) == 1 or differs(size, 1) == 1:
            return size
    while len(candidates) > _MAX_BROADCAST:
        # Nesting the smallest, as Huffman's code does, keeps the tree shallow.
        candidates.sort(key=lambda size: len(_members_of(size)))
        half = _MAX_BROADCAST // 2
        candidates = [*candidates[half:], intern(BroadcastSize, *candidates[:half], commutative=True)]
    return intern(BroadcastSize, *candidates, commutative=True) if candidates else 1


@memoized
def at_most(left: Size, right: Size) -> Size:
    margin = right - left
    if proves_nonnegative(margin):
        return 1
    if proves_nonnegative(-1 - margin):
        return 0
    # The sign is that of the high digit, so a test on `16 * block + lane` is often the same for every lane.
    for base in sorted({abs(c) for monomial, c in terms_of(margin).items() if monomial} - {1}, reverse=True):
        if (digits := split_digits(margin, base)) is not None:
            return at_most(0, digits[0])
    return intern(NonNegative, margin)


def less(left: Size, right: Size) -> Size:
    return at_most(left + 1, right)


def within(index: Size, extent: Size) -> Size:
    return at_most(0, index) * less(index, extent)


@memoized
def differs(left: Size, right: Size) -> Size:
    gap = left - right
    if isinstance(gap, int):
        return int(gap != 0)
    if proves_nonnegative(gap - 1) or proves_nonnegative(-1 - gap):
        return 1
    common = math.gcd(*(coefficient for monomial, coefficient in gap.terms.items() if monomial))
    if gap.terms.get((), 0) % common:
        return 1
    gap = gap // common
    if ordered_terms(gap)[0][1] < 0:
        gap = -gap
    lowest, highest = bounds(gap)
    if highest - lowest == 1:
        return gap if lowest == 0 else -gap
    return intern(NonZero, gap)


def equals(left: Size, right: Size) -> Size:
    return 1 - differs(left, right)


def all_of(conditions: Iterable[Size]) -> Size:
    return product(differs(condition, 0) for condition in conditions)


def any_of(conditions: Iterable[Size]) -> Size:
    return 1 - product(equals(condition, 0) for condition in conditions)


def select(condition: Size, if_true: Size, if_false: Size) -> Size:
    return if_false + condition * (if_true - if_false)
