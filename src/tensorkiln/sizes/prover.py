"""A prover of inequalities between sizes. False means "not proven", never "proven false"."""

from __future__ import annotations

from tensorkiln.sizes.polynomial import (
    Atom,
    Size,
    Symbol,
    Terms,
    atoms_of,
    bounds,
    by_age,
    from_terms,
    memoized,
    terms_of,
)

_MAX_STEPS = 48
_LARGE = 10_007


def proves_nonnegative(size: Size) -> bool:
    lowest, highest = bounds(size)
    return lowest >= 0 or (highest >= 0 and _proves_nonnegative(size))


@memoized
def _proves_nonnegative(size: Size) -> bool:
    """Eliminate the atoms one by one, youngest first, each by the bound that makes the size smallest."""
    steps = 0

    def prove(claim: Size) -> bool:
        nonlocal steps
        lowest, highest = bounds(claim)
        if lowest >= 0:
            return True
        if highest < 0 or (steps := steps + 1) > _MAX_STEPS:
            return False
        atom = max(atoms_of(claim), key=by_age)
        slope, rest = split_linear(claim, atom)
        if atom in atoms_of(slope):
            return False
        if prove(slope):
            return any(prove(slope * lower + rest) for lower in atom.lower_bounds())
        return prove(-slope) and any(prove(slope * upper + rest) for upper in atom.upper_bounds())

    # Most claims are false, and a counterexample is found far sooner than every way to a proof is tried.
    return all((_witness(size, is_high) or 0) >= 0 for is_high in (True, False)) and prove(size)


def _witness(size: Size, is_high: bool) -> int | None:
    """The value at a point where extents are large, and indices at one end of their range."""
    value = 0
    for monomial, term in terms_of(size).items():
        for atom in monomial:
            if is_high not in atom.witnesses:
                atom.witnesses[is_high] = _atom_witness(atom, is_high)
            if (factor := atom.witnesses[is_high]) is None:
                return None
            term *= factor
        value += term
    return value


def _atom_witness(atom: Atom, is_high: bool) -> int | None:
    if isinstance(atom, Symbol):
        below = _witness(atom.below, is_high)
        if below is None or below <= atom.lowest:
            return None
        if isinstance(atom.below, int) and below > _LARGE:
            return max(atom.lowest, _LARGE)
        return below - 1 if is_high else atom.lowest
    operands = [known for operand in atom.operands if (known := _witness(operand, is_high)) is not None]
    value = atom.rebuild(*operands) if len(operands) == len(atom.operands) and atom.is_defined(*operands) else None
    return value if isinstance(value, int) else None


def proves_at_most(left: Size, right: Size) -> bool:
    return proves_nonnegative(right - left)


def proves_within(index: Size, extent: Size) -> bool:
    """Whether `0 <= index < extent`."""
    if isinstance(extent, int) and (ends := bounds(index))[0] >= 0 and ends[1] < extent:
        return True
    return proves_nonnegative(extent - 1 - index) and proves_nonnegative(index)


def split_linear(size: Size, atom: Atom) -> tuple[Size, Size]:
    """`(slope, rest)` such that `size == slope * atom + rest`. Either may still hold the atom inside another."""
    slope: Terms = {}
    rest: Terms = {}
    for monomial, coefficient in terms_of(size).items():
        if atom in monomial:
            position = monomial.index(atom)
            slope[monomial[:position] + monomial[position + 1 :]] = coefficient
        else:
            rest[monomial] = coefficient
    return from_terms(slope), from_terms(rest)
