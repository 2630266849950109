"""What can be proven about sizes. False means "not proven", never "proven false"."""

from __future__ import annotations

from tensorkiln.sizes.interning import remembered
from tensorkiln.sizes.polynomial import Atom, Size, Terms, atoms_of, bounds, by_age, from_terms, terms_of

_MOST_STEPS = 48


def proves_nonnegative(size: Size) -> bool:
    return size >= 0 if isinstance(size, int) else _proves_nonnegative(size)


@remembered
def _proves_nonnegative(size: Size) -> bool:
    """Eliminate the atoms one by one, youngest first, each by the bound that makes the size smallest."""
    steps = 0

    def prove(claim: Size) -> bool:
        nonlocal steps
        lowest, highest = bounds(claim)
        if lowest >= 0:
            return True
        if highest < 0 or (steps := steps + 1) > _MOST_STEPS:
            return False
        atom = max(atoms_of(claim), key=by_age)
        slope, rest = split_linear(claim, atom)
        if atom in atoms_of(slope):
            return False
        if prove(slope):
            return any(prove(slope * floor + rest) for floor in atom.floors())
        return prove(-slope) and any(prove(slope * ceiling + rest) for ceiling in atom.ceilings())

    return prove(size)


def proves_at_most(left: Size, right: Size) -> bool:
    return proves_nonnegative(right - left)


def proves_within(index: Size, extent: Size) -> bool:
    """Whether `0 <= index < extent`."""
    return proves_nonnegative(extent - 1 - index) and proves_nonnegative(index)


def split_linear(size: Size, atom: Atom) -> tuple[Size, Size]:
    """`(slope, rest)` such that `size == slope * atom + rest`. Either may still hold the atom inside another."""
    slope: Terms = {}
    rest: Terms = {}
    for monomial, coefficient in terms_of(size).items():
        if atom in monomial:
            place = monomial.index(atom)
            slope[monomial[:place] + monomial[place + 1 :]] = coefficient
        else:
            rest[monomial] = coefficient
    return from_terms(slope), from_terms(rest)
