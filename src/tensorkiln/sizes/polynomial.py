"""Sizes as polynomials over atoms, in one canonical form so that equal spellings compare equal, and substitution."""

from __future__ import annotations

import itertools
import math
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import lru_cache
from operator import attrgetter
from typing import TypeAlias
from weakref import WeakValueDictionary

from tensorkiln.errors import UnsupportedError

#: No axis of a tensor is longer than this.
LARGEST_AXIS = 2**31 - 1
#: Of a product of sizes. Each squaring doubles the first and squares the second, so a few nodes could take for ever.
_MAX_FACTORS, _MAX_TERMS = 256, 65_536

_serials = itertools.count()
by_age = attrgetter("serial")


class Atom:
    """A factor that is no polynomial: a symbol, a quotient, a minimum. Equal atoms are the same object."""

    __slots__ = ("__weakref__", "_guess", "highest", "lowest", "operands", "serial", "symbols", "witnesses")

    def __init__(self, operands: tuple[Size, ...], lowest: int, highest: int) -> None:
        self.serial = next(_serials)
        self.operands = operands
        self.lowest = lowest
        self.highest = highest
        self.symbols: frozenset[Symbol] = symbols_of(*operands)
        #: Its value at those trial points that the prover has visited, or None where it has none.
        self.witnesses: dict[bool, int | None] = {}
        self._guess: int | None = None

    @property
    def size(self) -> Size:
        return Expression({(self,): 1})

    @property
    def guess(self) -> int:
        if self._guess is None:
            self._guess = guess(self.rebuild(*map(guess, self.operands)))
        return self._guess

    def rebuild(self, *operands: Size) -> Size:
        """The same function of other operands."""
        raise NotImplementedError

    def is_defined(self, *operands: int) -> bool:
        """Whether its bounds hold for these values of its operands."""
        return True

    def lower_bounds(self) -> Iterable[Size]:
        """Sizes that this one is never below, the most telling first."""
        return (self.lowest,)

    def upper_bounds(self) -> Iterable[Size]:
        """Sizes that this one is never above, the most telling first."""
        return (self.highest,)


class Symbol(Atom):
    """An integer known only at run time.

    `lowest` and `below` are facts, which results may depend on. `guess` is for tuning, and results never do.
    """

    __slots__ = ("_size", "below", "name")

    def __init__(self, name: str, *, lowest: int = 0, below: Size = LARGEST_AXIS + 1, guess: int = 64) -> None:
        super().__init__((), lowest, max(lowest, bounds(below)[1] - 1))
        self.symbols = frozenset((self,))
        self.name = name
        self.below = below
        self._guess = min(max(guess, lowest), self.highest)
        self._size = Expression({(self,): 1})
        self._size._symbols = self.symbols

    @property
    def size(self) -> Size:
        """Always the same object, which remembers its hash and its bounds."""
        return self._size

    def upper_bounds(self) -> Iterable[Size]:
        return (self.below - 1,)

    def __repr__(self) -> str:
        return self.name


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = dict[Monomial, int]


class Expression:
    """A size that is not a constant. `==` compares spellings; it never asks whether two values are equal."""

    __slots__ = ("_bounds", "_hash", "_symbols", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash: int | None = None
        self._bounds: tuple[int, int] | None = None
        self._symbols: frozenset[Symbol] | None = None

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Expression) and self.terms == other.terms)

    def __bool__(self) -> bool:
        raise TypeError(f"whether {self} is zero is not known at compile time")

    def __add__(self, other: Size) -> Size:
        return self._plus(other, 1)

    def _plus(self, other: Size, sign: int) -> Size:
        if isinstance(other, Expression):
            added: Iterable[tuple[Monomial, int]] = other.terms.items()
        elif not isinstance(other, int):
            return NotImplemented
        elif other:
            added = [((), other)]
        else:
            return self
        terms = self.terms.copy()
        for monomial, coefficient in added:
            if summed := terms.get(monomial, 0) + sign * coefficient:
                terms[monomial] = summed
            else:
                del terms[monomial]
        return Expression(terms) if len(terms) > (() in terms) else terms.get((), 0)

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int):
            return self if other == 1 else other and Expression({m: c * other for m, c in self.terms.items()})
        if not isinstance(other, Expression):
            return NotImplemented
        if len(self.terms) * len(other.terms) > _MAX_TERMS:
            raise UnsupportedError(f"computes a size of more than {_MAX_TERMS:,} terms, which is the limit")
        terms: Terms = {}
        for (left, a), (right, b) in itertools.product(self.terms.items(), other.terms.items()):
            if len(monomial := _multiply(left, right)) > _MAX_FACTORS:
                raise UnsupportedError(f"multiplies more than {_MAX_FACTORS} dynamic sizes, which is the limit")
            terms[monomial] = terms.get(monomial, 0) + a * b
        return from_terms(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self._plus(other, -1)

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return division.floor_divide(self, other)

    def __rfloordiv__(self, other: int) -> Size:
        return division.floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return division.modulo(self, other)

    def __rmod__(self, other: int) -> Size:
        return division.modulo(other, self)

    def __repr__(self) -> str:
        text = ""
        for monomial, coefficient in ordered_terms(self):
            number = [] if monomial and abs(coefficient) == 1 else [abs(coefficient)]
            text += (" - " if coefficient < 0 else " + ") + "*".join(map(repr, [*number, *monomial]))
        return text[3:] if text.startswith(" + ") else "-" + text[3:]


Size: TypeAlias = int | Expression
Shape: TypeAlias = tuple[Size, ...]
#: A position in a tensor: one size for each axis.
Index: TypeAlias = tuple[Size, ...]


def _multiply(left: Monomial, right: Monomial) -> Monomial:
    if not left or not right:
        return left or right
    # A factor that is 0 or 1 is its own square.
    fresh = (atom for atom in right if not (atom.lowest >= 0 and atom.highest <= 1 and atom in left))
    return tuple(sorted((*left, *fresh), key=by_age))


def terms_of(size: Size) -> Terms:
    if isinstance(size, Expression):
        return size.terms
    return {(): size} if size else {}


def ordered_terms(size: Size) -> list[tuple[Monomial, int]]:
    """The terms, from those of the oldest atoms to the constant."""
    return sorted(terms_of(size).items(), key=lambda term: [atom.serial for atom in term[0]] or [math.inf])


def from_terms(terms: Terms) -> Size:
    if 0 in terms.values():
        terms = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    return Expression(terms) if len(terms) > (() in terms) else terms.get((), 0)


def as_atom(size: Size) -> Atom | None:
    """The atom, if the size is nothing else."""
    if isinstance(size, Expression) and len(size.terms) == 1:
        ((monomial, coefficient),) = size.terms.items()
        if coefficient == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def atoms_of(size: Size) -> Iterator[Atom]:
    """The factors of the terms, not the atoms nested in those."""
    return itertools.chain.from_iterable(terms_of(size))


def symbols_of(*sizes: Size) -> frozenset[Symbol]:
    found: frozenset[Symbol] = frozenset()
    for size in sizes:
        if isinstance(size, Expression):
            if size._symbols is None:
                size._symbols = _union([atom.symbols for term in size.terms for atom in term])
            found = _union([found, size._symbols]) if found else size._symbols
    return found


def _union(sets: list[frozenset[Symbol]]) -> frozenset[Symbol]:
    """One of them itself if it can be, so that the many sizes which follow from a wide one share its set."""
    if len(sets) == 1:
        return sets[0]
    largest = max(sets, key=len)
    others = [each for each in sets if each is not largest and not each <= largest]
    return largest.union(*others) if others else largest


def bounds(size: Size) -> tuple[int, int]:
    """Constants that the size lies between, both included."""
    if not isinstance(size, Expression):
        return size, size
    if size._bounds is None:
        lowest = highest = 0
        for monomial, coefficient in size.terms.items():
            low = high = coefficient
            for atom in monomial:
                if atom.lowest >= 0:
                    low *= atom.lowest if low >= 0 else atom.highest
                    high *= atom.highest if high >= 0 else atom.lowest
                else:
                    corners = (low * atom.lowest, low * atom.highest, high * atom.lowest, high * atom.highest)
                    low, high = min(corners), max(corners)
            lowest, highest = lowest + low, highest + high
        size._bounds = lowest, highest
    return size._bounds


def map_atoms(size: Size, replace: Callable[[Atom], Size | None]) -> Size:
    """Put `replace(atom)` in the place of each factor for which it is not None."""
    kept: Terms = {}
    changed: Size = 0
    for monomial, coefficient in terms_of(size).items():
        replacements = [replace(atom) for atom in monomial]
        if all(replacement is None for replacement in replacements):
            kept[monomial] = coefficient
            continue
        term: Size = coefficient
        for atom, replacement in zip(monomial, replacements, strict=True):
            term = term * (atom.size if replacement is None else replacement)
        changed = changed + term
    return size if len(kept) == len(terms_of(size)) else from_terms(kept) + changed


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def total(sizes: Iterable[Size]) -> Size:
    constant = 0
    terms: Terms = {}
    for size in sizes:
        if isinstance(size, Expression):
            for monomial, coefficient in size.terms.items():
                terms[monomial] = terms.get(monomial, 0) + coefficient
        else:
            constant += size
    if terms:
        terms[()] = terms.get((), 0) + constant
    return from_terms(terms) if terms else constant


_atoms: WeakValueDictionary[Hashable, Atom] = WeakValueDictionary()
_lock = threading.RLock()

#: For costly functions of sizes. A kernel asks the same questions many times, and so does the next layer's.
memoized = lru_cache(maxsize=4096, typed=True)


def _renew_lock() -> None:
    """A child would wait for ever on a lock that another thread held at the fork."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def intern(kind: Callable[..., Atom], *operands: Size, commutative: bool = False) -> Size:
    """Hash-consing: one object for each distinct compound atom, so that polynomials compare factors by identity."""
    key = (kind, frozenset(operands) if commutative else operands)
    with _lock:
        atom = _atoms.get(key)
        if atom is None:
            atom = _atoms[key] = kind(*operands)
    return atom.size


def substitute(size: Size, replacements: Mapping[Atom, Size] | Mapping[Symbol, Size]) -> Size:
    """Replace atoms at any depth, and simplify what results."""
    if isinstance(size, int):
        return size
    known: dict[Atom, Size | None] = {}
    involved = frozenset().union(*[atom.symbols for atom in replacements])

    def replace(atom: Atom) -> Size | None:
        if involved.isdisjoint(atom.symbols):
            return None
        if atom not in known:
            found = replacements.get(atom)  # type: ignore[call-overload]
            if found is None:
                operands = tuple(map_atoms(operand, replace) for operand in atom.operands)
                if operands != atom.operands:
                    found = atom.rebuild(*operands)
            known[atom] = found
        return known[atom]

    return map_atoms(size, replace)


def evaluate(size: Size, values: Mapping[Symbol, int]) -> int:
    result = substitute(size, {symbol: values[symbol] for symbol in symbols_of(size) if symbol in values})
    if not isinstance(result, int):
        raise KeyError(f"no value for {set(symbols_of(result))}")
    return result


def guess(size: Size) -> int:
    """A likely value, to tune for. No result may depend on it."""
    if not isinstance(size, Expression):
        return size
    return sum(math.prod([atom.guess for atom in monomial], start=c) for monomial, c in size.terms.items())


# `//` and `%` build atoms whose rules are written in terms of polynomials, so the two modules need each other.
from tensorkiln.sizes import division  # noqa: E402
