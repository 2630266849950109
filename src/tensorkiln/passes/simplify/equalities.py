"""Shape constraint propagation: rewrites sizes with the equalities and ranges that `Require` checks establish.

Once a check has shown two sizes to be equal, the rest of the graph needs only one. The checks that stay keep their
own expressions, so that their errors can name the inputs at fault.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from heapq import heappop, heappush

from tensorkiln import ops, sizes
from tensorkiln.graph import Graph, Node, Rewriter, Tensor, TensorType, building
from tensorkiln.ops.control.bodies import with_equal_shape
from tensorkiln.ops.control.if_loop import If
from tensorkiln.ops.matching import operator_of
from tensorkiln.sizes import LARGEST_AXIS, Atom, Size, Symbol
from tensorkiln.sizes.choices import BroadcastSize, Minimum, NonNegative, NonZero
from tensorkiln.sizes.division import Quotient
from tensorkiln.sizes.polynomial import atoms_of, terms_of

#: Whether what a check says of an atom may be used wherever the atom is.
IsUsable = Callable[[Atom], bool]

_MAX_ROUNDS = 4


@dataclass
class Facts:
    #: In order: each applies to the result of those before it.
    _replacements: list[tuple[Atom, Size, IsUsable]] = field(default_factory=list)
    #: For each symbol, the positions of those whose atoms hold it.
    _positions: dict[Symbol, tuple[int, ...]] = field(default_factory=dict)
    #: For an atom whose range has been tightened, a symbol with that range.
    _range_symbols: dict[Atom, Symbol] = field(default_factory=dict)
    #: The symbols of those atoms.
    _ranged: frozenset[Symbol] = frozenset()
    _simplified: dict[Size, Size] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self._replacements or self._range_symbols)

    def copy(self) -> Facts:
        return Facts(self._replacements.copy(), self._positions.copy(), self._range_symbols.copy(), self._ranged)

    def simplify(self, size: Size) -> Size:
        if isinstance(size, int):
            return size
        if size not in self._simplified:
            simplified: Size = size
            for _ in range(_MAX_ROUNDS):
                before, simplified = simplified, self._within_ranges(self._replaced(simplified))
                if simplified == before:
                    break
            self._simplified[size] = simplified
        return self._simplified[size]

    def _replaced(self, size: Size) -> Size:
        pending: list[int] = []
        seen: set[Symbol] = set()
        done = -1
        while True:
            for symbol in (self._positions.keys() & sizes.symbols_of(size)) - seen:
                seen.add(symbol)
                for position in self._positions.get(symbol, ()):
                    heappush(pending, position)
            while pending and pending[0] <= done:
                heappop(pending)
            if not pending:
                return size
            done = heappop(pending)
            size = _substitute(size, *self._replacements[done])

    def _within_ranges(self, size: Size) -> Size:
        """Simplify as if each atom had been declared with its tighter range."""
        if self._ranged.isdisjoint(sizes.symbols_of(size)) or all(isinstance(x, Symbol) for x in atoms_of(size)):
            return size
        present = {atom: self._range_symbols[atom] for atom in all_atoms(size) if atom in self._range_symbols}
        if not present:
            return size
        bounded = sizes.substitute(size, {atom: symbol.size for atom, symbol in present.items()})
        return sizes.substitute(bounded, {symbol: atom.size for atom, symbol in present.items()})

    def replace(self, atom: Atom, value: Size, is_usable: IsUsable = lambda atom: False) -> None:
        for symbol in atom.symbols:
            self._positions[symbol] = (*self._positions.get(symbol, ()), len(self._replacements))
        self._replacements.append((atom, value, is_usable))
        self._simplified.clear()

    def learn(self, condition: Size, is_usable: IsUsable) -> None:
        """Take in each test without which the condition cannot hold."""
        for test in dict.fromkeys(atoms_of(condition)):
            if not isinstance(test, NonZero | NonNegative):
                continue
            slope, if_false = sizes.split_linear(condition, test)
            if if_false != 0 and if_false + slope != 0:
                continue
            holds, operand = if_false == 0, self.simplify(test.operands[0])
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
        known = self._range_symbols.get(atom, atom)
        lowest = max(known.lowest, -(rest // slope)) if slope > 0 else known.lowest
        highest = min(known.highest, rest // -slope) if slope < 0 else known.highest
        if (lowest, highest) == (known.lowest, known.highest) or lowest > highest:
            return
        if isinstance(atom, Quotient) and isinstance(divisor := atom.operands[1], int) and slope > 0:
            self._learn_nonnegative(atom.operands[0] - lowest * divisor, is_usable)
        else:
            self._range_symbols[atom] = Symbol(repr(atom), lowest=lowest, below=highest + 1)
            self._ranged |= atom.symbols
            self._simplified.clear()

    def _learn_zero(self, gap: Size, is_usable: IsUsable) -> None:
        if isinstance(gap, int):
            return
        gap //= math.gcd(*terms_of(gap).values())
        for factor in set(atoms_of(gap)):
            slope, rest = sizes.split_linear(gap, factor)
            if rest == 0 and self._range_symbols.get(factor, factor).lowest > 0:
                gap = slope
        solutions = [(atom, value) for atom, value in _solutions(gap) if is_usable(atom)]
        if solutions:
            atom, value = max(solutions, key=lambda solution: (len(solution[0].operands), solution[0].serial))
            self.replace(atom, value, is_usable)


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


def _walk_atoms(size: Size) -> Iterator[Atom]:
    """The same, lazily, for a search that tends to end near the top."""
    pending, seen = list(atoms_of(size)), set()
    for atom in pending:
        if atom not in seen:
            seen.add(atom)
            yield atom
            pending += (inner for operand in atom.operands for inner in atoms_of(operand))


def _substitute(size: Size, atom: Atom, value: Size, is_usable: IsUsable) -> Size:
    replacements = {atom: value} if atom in all_atoms(size) else {}
    if isinstance(atom, BroadcastSize):
        # Broadcasts are flattened, so one of three sizes holds those of any two without showing them.
        whole = sizes.as_atom(value)
        own, kept = set(atom.operands), set(whole.operands if isinstance(whole, BroadcastSize) else [value])
        for other in all_atoms(size):
            members = set(other.operands) if isinstance(other, BroadcastSize) else set()
            if own <= members or (own & members and kept <= members and is_usable(other)):
                replacements[other] = sizes.broadcast(value, *(x for x in other.operands if x not in own))
    return sizes.substitute(size, replacements) if replacements else size


def assume_equalities(graph: Graph, rewriter: Rewriter) -> bool:
    """Returns whether any size in the graph has changed."""
    before = _snapshot(graph)
    _Scope(graph, rewriter, None).run()
    return _snapshot(graph) != before


def _snapshot(graph: Graph) -> list[object]:
    return [
        (node.operator, [x.type for x in node.inputs]) for body in graph.walk() for node in body.nodes if node.outputs
    ]


class _Scope:
    """One graph or body. A symbol's time is the position of the node that defines it, or -1 if it is known before."""

    def __init__(self, graph: Graph, rewriter: Rewriter, outer: _Scope | None) -> None:
        self.graph = graph
        self.rewriter = rewriter
        self.facts: Facts = outer.facts.copy() if outer else Facts()
        #: Simplifying a broadcast takes for granted that its sizes fit. These facts do not, so they can drop checks.
        self.proven: Facts = outer.proven.copy() if outer else Facts()
        self.checked: set[Size] = outer.checked.copy() if outer else set()
        #: What a body checks holds inside it alone, so its inputs and outputs keep the sizes that they have outside.
        self.border: Facts = outer.facts if outer else self.facts
        self.outer = outer
        #: Whether the checks contradict each other, so that every run fails.
        self.is_infeasible = False
        self.work = [node for node in graph.nodes if not isinstance(node.operator, ops.Require)]
        self.times = {symbol: time for time, node in enumerate(self.work) for symbol in node.operator.defines}

    def run(self, *, is_branch: bool = False) -> None:
        graph = self.graph
        self._merge_reads()
        checks = self._filter_checks()
        if self.is_infeasible:
            # Anything follows from a contradiction, negative sizes included.
            self.facts = self.border = self.outer.facts if self.outer else Facts()
        results = [_simplified_type(tensor.type, self.border) for tensor in graph.outputs]
        graph.nodes = checks[-1]
        with building(graph):
            for tensor in graph.inputs:
                self._retype(tensor, _simplified_type(tensor.type, self.border))
            for time, node in enumerate(self.work):
                graph.nodes.append(node)
                self._rewrite(node)
                graph.nodes += checks.get(time, ())
            # An `If` states its results' types, and takes over their buffers. A retyped one would be copied first.
            graph.outputs = [
                x if is_branch and not isinstance(x.operator, ops.View) else with_equal_shape(x, type.shape)
                for x, type in zip(graph.outputs, results, strict=True)
            ]

    def _time_of(self, symbols: frozenset[Symbol]) -> int:
        return max((self.times[symbol] for symbol in self.times.keys() & symbols), default=-1)

    def _merge_reads(self) -> None:
        """Sizes that are read from one tensor are equal, with no check."""
        first: dict[Tensor, Symbol] = {}
        for node in self.work:
            if isinstance(read := node.operator, ops.ReadSize):
                earlier = first.setdefault(node.inputs[0], read.symbol)
                is_as_tight = read.symbol.lowest <= earlier.lowest and earlier.highest <= read.symbol.highest
                if earlier is not read.symbol and is_as_tight and self.rewriter.admits("merge_reads", node.origins):
                    self.facts.replace(read.symbol, earlier.size)
                    self.proven.replace(read.symbol, earlier.size)

    def _filter_checks(self) -> dict[int, list[Node]]:
        """Learn from the checks, and give those that are needed, by the time at which they run."""
        by_time: dict[int, list[Node]] = defaultdict(list)
        for node in self._with_implied_checks():
            by_time[self._time_of(node.operator.symbols)].append(node)
        for time in sorted(by_time):
            by_time[time] = [node for node in by_time[time] if self._is_needed(node, time)]
            # What came later may have made an earlier check easier to solve.
            for node in by_time[time]:
                self._learn(self.facts, node, time)
        return by_time

    def _with_implied_checks(self) -> list[Node]:
        checks = [node for node in self.graph.nodes if isinstance(node.operator, ops.Require)]
        present = {node.operator for node in checks}
        added = []
        for node in checks:
            for implied in _implied_checks(operator_of(node, ops.Require)):
                is_new = implied not in present and self.proven.simplify(implied.condition) != 1
                if is_new and self.rewriter.admits("sharpen_check", node.origins):
                    present.add(implied)
                    added.append(Node(implied, (), node.origins))
        return added + checks

    def _is_needed(self, node: Node, time: int) -> bool:
        written = operator_of(node, ops.Require).condition
        broadcasts = (atom for atom in _walk_atoms(written) if isinstance(atom, BroadcastSize))
        may_not_fit = any(len(set(map(self.proven.simplify, atom.operands)) - {1}) > 1 for atom in broadcasts)
        condition = written if may_not_fit else self.proven.simplify(written)
        if (condition == 1 or condition in self.checked) and self.rewriter.admits("drop_implied_check", node.origins):
            node.remove()
            return False
        self.checked.add(condition)
        self._learn(self.facts, node, time)
        if not may_not_fit:
            self._learn(self.proven, node, time)
        return True

    def _learn(self, facts: Facts, node: Node, time: int) -> None:
        """An atom that is known before the check runs may have been used by then, and so must stay as it is."""
        condition = facts.simplify(operator_of(node, ops.Require).condition)
        self.is_infeasible |= condition == 0
        if not isinstance(condition, int) and self.rewriter.admits("assume_check", node.origins):
            facts.learn(condition, lambda atom: atom not in self.times and self._time_of(atom.symbols) >= time)

    def _rewrite(self, node: Node) -> None:
        for body in node.operator.graphs:
            _Scope(body, self.rewriter, self).run(is_branch=isinstance(node.operator, If))
            node.operator.forget_symbols()
        if not self.facts or (node.outputs and node.outputs[0].is_constant):
            return
        node.operator = node.operator.map_sizes(self.facts.simplify)
        node.refresh_constancy()
        with building(self.graph, node.origins):
            for tensor, type in zip(node.outputs, node.infer(), strict=True):
                self._retype(tensor, type)

    def _retype(self, tensor: Tensor, type: TensorType) -> None:
        """Give the tensor the type that its producer infers. Its readers get the old one, simplified by the facts."""
        wanted = _simplified_type(tensor.type, self.facts)
        tensor.type = type
        if type != wanted and not all(isinstance(reader.operator, ops.Slice) for reader in tensor.uses):
            tensor.replace_with(with_equal_shape(tensor, wanted.shape))


def _implied_checks(check: ops.Require) -> Iterator[ops.Require]:
    """Checks that fail only where this one does, but give a plainer error and more to learn from."""
    if len(check.bad_values) != 2:
        return
    given, wanted = check.bad_values
    # A size and its minimum with a limit broadcast only if they are equal, as when positions are cut from a table.
    limited, full = sizes.as_atom(given), sizes.as_atom(wanted)
    if isinstance(limited, Minimum) and len(limited.operands) == 2 and isinstance(full, BroadcastSize):
        limit, size = sorted(limited.operands, key=lambda size: not isinstance(size, int))
        if isinstance(limit, int) and limit > 1 and {size, given} <= set(full.operands):
            yield ops.Require(sizes.at_most(size, limit), f"needs a size of at most {limit}, but got {{0}}", (size,))
    if not isinstance(wanted, int) or wanted <= 0:
        return
    is_equal = sizes.equals(given, wanted)
    is_implied = check.condition == sizes.any_of([is_equal, sizes.equals(given, 1)]) and _is_never_one(given)
    if check.is_equality or is_implied:
        # The inferred size of a reshape means nothing if the other sizes hold no elements.
        for atom in atoms_of(given):
            if isinstance(atom, Quotient) and not isinstance(is_defined := sizes.differs(atom.operands[1], 0), int):
                yield ops.Require(is_defined, "cannot infer a size beside {0} elements", atom.operands[1:])
    if is_implied:
        yield ops.Require(is_equal, check.message, check.bad_values, is_equality=True)


def _is_never_one(size: Size) -> bool:
    """Try the two cases of a broadcast inside it: each of its sizes is either the full one, or 1."""
    for atom in all_atoms(size):
        for operand in atom.operands if isinstance(atom, BroadcastSize) else ():
            if own := sizes.as_atom(operand):
                cases = sizes.substitute(size, {atom: operand}), sizes.substitute(size, {own: 1})
                if all(sizes.differs(case, 1) == 1 for case in cases):
                    return True
    return False


def _simplified_type(type: TensorType, facts: Facts) -> TensorType:
    return TensorType(type.dtype, tuple(map(facts.simplify, type.shape)))
