"""What checks establish about sizes, and the simpler spellings that follow from it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from tensorkiln import sizes
from tensorkiln.sizes import LARGEST_AXIS, Atom, Size, Symbol
from tensorkiln.sizes.choices import Broadcast, NonNegative, NonZero
from tensorkiln.sizes.division import Quotient
from tensorkiln.sizes.polynomial import atoms_of, terms_of

#: Whether what a check says of an atom may be used wherever the atom is.
IsUsable = Callable[[Atom], bool]

_MOST_ROUNDS = 4


@dataclass
class Facts:
    #: In order: each is spelled as those before it leave it.
    _replacements: list[tuple[Atom, Size, IsUsable]] = field(default_factory=list)
    #: For an atom whose range has been narrowed, a symbol with that range.
    _stand_ins: dict[Atom, Symbol] = field(default_factory=dict)
    _spellings: dict[Size, Size] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self._replacements or self._stand_ins)

    def copy(self) -> Facts:
        return Facts(self._replacements.copy(), self._stand_ins.copy())

    def spell(self, size: Size) -> Size:
        if isinstance(size, int):
            return size
        if size not in self._spellings:
            spelling: Size = size
            for _ in range(_MOST_ROUNDS):
                before, spelling = spelling, self._within_ranges(self._replaced(spelling))
                if spelling == before:
                    break
            self._spellings[size] = spelling
        return self._spellings[size]

    def _replaced(self, size: Size) -> Size:
        for atom, value, is_usable in self._replacements:
            if not atom.symbols.isdisjoint(sizes.symbols_of(size)):
                size = _substitute(size, atom, value, is_usable)
        return size

    def _within_ranges(self, size: Size) -> Size:
        """Simplify as if each atom had been born with its narrower range."""
        if all(isinstance(atom, Symbol) for atom in atoms_of(size)):
            return size
        present = {atom: self._stand_ins[atom] for atom in all_atoms(size) if atom in self._stand_ins}
        if not present:
            return size
        narrowed = sizes.substitute(size, {atom: symbol.size for atom, symbol in present.items()})
        return sizes.substitute(narrowed, {symbol: atom.size for atom, symbol in present.items()})

    def replace(self, atom: Atom, value: Size, is_usable: IsUsable = lambda atom: False) -> None:
        self._replacements.append((atom, value, is_usable))
        self._spellings.clear()

    def learn(self, condition: Size, is_usable: IsUsable) -> None:
        """Take in each test without which the condition cannot hold."""
        for test in dict.fromkeys(atoms_of(condition)):
            if not isinstance(test, NonZero | NonNegative):
                continue
            slope, if_false = sizes.split_linear(condition, test)
            if if_false != 0 and if_false + slope != 0:
                continue
            holds, operand = if_false == 0, self.spell(test.operands[0])
            if isinstance(test, NonNegative):
                self._learn_nonnegative(operand if holds else -1 - operand, is_usable)
            elif not holds:
                self._learn_zero(operand, is_usable)
            elif len(terms_of(operand)) == 1:
                for factor in atoms_of(operand):
                    if factor.lowest == 0:
                        self._learn_nonnegative(factor.size - 1, is_usable)

    def _learn_nonnegative(self, size: Size, is_usable: IsUsable) -> None:
        atoms = list(atoms_of(size))
        # A number from data is clamped on purpose: the clamp is what tells kernels that it is small.
        if len(atoms) != 1 or not is_usable(atom := atoms[0]) or max(-atom.lowest, atom.highest) > LARGEST_AXIS:
            return
        slope, rest = sizes.split_linear(size, atom)
        assert isinstance(slope, int) and isinstance(rest, int)
        known = self._stand_ins.get(atom, atom)
        lowest = max(known.lowest, -(rest // slope)) if slope > 0 else known.lowest
        highest = min(known.highest, rest // -slope) if slope < 0 else known.highest
        if (lowest, highest) == (known.lowest, known.highest) or lowest > highest:
            return
        if isinstance(atom, Quotient) and isinstance(divisor := atom.operands[1], int) and slope > 0:
            self._learn_nonnegative(atom.operands[0] - lowest * divisor, is_usable)
        else:
            self._stand_ins[atom] = Symbol(repr(atom), lowest=lowest, below=highest + 1)
            self._spellings.clear()

    def _learn_zero(self, gap: Size, is_usable: IsUsable) -> None:
        if isinstance(gap, int):
            return
        gap //= math.gcd(*terms_of(gap).values())
        for factor in set(atoms_of(gap)):
            slope, rest = sizes.split_linear(gap, factor)
            if rest == 0 and self._stand_ins.get(factor, factor).lowest > 0:
                gap = slope
        solutions = [(atom, value) for atom, value in _solutions(gap) if is_usable(atom)]
        if solutions:
            self.replace(
                *max(solutions, key=lambda solution: (len(solution[0].operands), solution[0].serial)), is_usable
            )


def _solutions(gap: Size) -> Iterator[tuple[Atom, Size]]:
    """The atoms that `gap == 0` can be solved for, each with what it equals."""
    for atom in dict.fromkeys(atoms_of(gap)):
        slope, rest = sizes.split_linear(gap, atom)
        if slope not in (1, -1) or atom in all_atoms(rest):
            continue
        # With `past = total - new`, nothing could prove any more that `past` is not negative.
        value = -slope * rest
        if sizes.proves_nonnegative(value) or (not isinstance(value, int) and len(list(atoms_of(value))) == 1):
            yield atom, value


@lru_cache(maxsize=1024)
def all_atoms(size: Size) -> tuple[Atom, ...]:
    """Its factors, and those nested in them."""
    nested = (inner for atom in atoms_of(size) for operand in atom.operands for inner in all_atoms(operand))
    return tuple(dict.fromkeys((*atoms_of(size), *nested)))


def _substitute(size: Size, atom: Atom, value: Size, is_usable: IsUsable) -> Size:
    replacements = {atom: value} if atom in all_atoms(size) else {}
    if isinstance(atom, Broadcast):
        # Broadcasts are flattened, so one of three sizes holds those of any two without showing them.
        whole = sizes.as_atom(value)
        own, kept = set(atom.operands), set(whole.operands if isinstance(whole, Broadcast) else [value])
        for other in all_atoms(size):
            members = set(other.operands) if isinstance(other, Broadcast) else set()
            if own <= members or (own & members and kept <= members and is_usable(other)):
                replacements[other] = sizes.broadcast(value, *(x for x in other.operands if x not in own))
    return sizes.substitute(size, replacements) if replacements else size
