"""Putting sizes or numbers in the place of symbols."""

from __future__ import annotations

from collections.abc import Mapping

from tensorkiln.sizes.polynomial import Atom, Size, Symbol, map_atoms, symbols_of


def substitute(size: Size, replacements: Mapping[Atom, Size] | Mapping[Symbol, Size]) -> Size:
    """Replace atoms at any depth, and simplify what results."""
    if isinstance(size, int):
        return size
    known: dict[Atom, Size | None] = {}

    def replace(atom: Atom) -> Size | None:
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
    result = substitute(size, values)
    if not isinstance(result, int):
        raise KeyError(f"no value for {set(symbols_of(result))}")
    return result


def guess(size: Size) -> int:
    """A likely value, to tune for. No result may depend on it."""
    return evaluate(size, {symbol: symbol.guess for symbol in symbols_of(size)})
