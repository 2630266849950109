"""Spells equal sizes alike. Once a `Require` has checked that two are equal, the rest of the graph needs only one."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tensorkiln import ops, sizes
from tensorkiln.graph import Graph, Node, Rewriter, Tensor, TensorType, building
from tensorkiln.sizes import Atom, Size, Symbol
from tensorkiln.sizes.choices import Broadcast, Minimum
from tensorkiln.sizes.polynomial import atoms_of, terms_of


@dataclass
class _Facts:
    """What the checks so far have established."""

    #: In order: each is spelled as those before it leave it.
    replacements: list[tuple[Atom, Size]] = field(default_factory=list)
    conditions: set[Size] = field(default_factory=set)
    _spellings: dict[Size, Size] = field(default_factory=dict)

    def copy(self) -> _Facts:
        return _Facts(self.replacements.copy(), self.conditions.copy())

    def replace(self, atom: Atom, size: Size) -> None:
        self.replacements.append((atom, size))
        self._spellings.clear()

    def spell(self, size: Size) -> Size:
        if isinstance(size, int):
            return size
        if size not in self._spellings:
            spelling: Size = size
            for atom, replacement in self.replacements:
                if atom.symbols <= sizes.symbols_of(spelling):
                    spelling = _substitute(spelling, atom, replacement)
            self._spellings[size] = spelling
        return self._spellings[size]

    def spell_type(self, type: TensorType) -> TensorType:
        return TensorType(type.dtype, tuple(map(self.spell, type.shape)))


def assume_equalities(graph: Graph, rewriter: Rewriter) -> None:
    """The checks that stay keep their spelling, so that their errors can name the inputs at fault."""
    _assume(graph, rewriter, None)


def _assume(graph: Graph, rewriter: Rewriter, outer: _Facts | None) -> None:
    facts = outer.copy() if outer else _Facts()
    _check_limits_first(graph, rewriter)
    times = {symbol: time for time, node in enumerate(graph.nodes) for symbol in node.operator.defines}
    checks: dict[int, list[Node]] = {}
    for node in sorted(filter(_is_check, graph.nodes), key=lambda node: _time_of(node.operator.symbols, times)):
        if _learn(node, facts, times, rewriter):
            checks.setdefault(_time_of(node.operator.symbols, times), []).append(node)
        else:
            node.remove()

    # What a body checks holds inside it alone, so its inputs and outputs are spelled as around it.
    border = outer or facts
    results = [border.spell_type(tensor.type) for tensor in graph.outputs]
    nodes, graph.nodes = graph.nodes, checks.get(-1, [])
    with building(graph):
        for tensor in graph.inputs:
            _retype(tensor, border.spell_type(tensor.type), facts)
    for time, node in enumerate(nodes):
        if not _is_check(node):
            graph.nodes.append(node)
            _respell(node, graph, facts, rewriter)
            graph.nodes += checks.get(time, ())
    with building(graph):
        graph.outputs = [_respelled(tensor, type) for tensor, type in zip(graph.outputs, results, strict=True)]


def _check_limits_first(graph: Graph, rewriter: Rewriter) -> None:
    """A size and its minimum with a limit broadcast only if they are equal, as when positions are cut from a table."""
    checks = {node.operator: node for node in graph.nodes if isinstance(node.operator, ops.Require)}
    nodes, graph.nodes = graph.nodes, []
    for check, node in checks.items():
        if len(check.culprits) != 2 or not isinstance(full := sizes.as_atom(check.culprits[1]), Broadcast):
            continue
        if isinstance(limited := sizes.as_atom(check.culprits[0]), Minimum) and len(limited.operands) == 2:
            limit, size = sorted(limited.operands, key=lambda size: not isinstance(size, int))
            if isinstance(limit, int) and limit > 1 and {size, limited.size} <= set(full.operands):
                message = f"needs a size of at most {limit}, but got {{0}}"
                sharper = ops.Require(sizes.at_most(size, limit), message, (size, limited.size), is_equality=True)
                if sharper not in checks and rewriter.admits("check_limit", node.origins):
                    graph.nodes.append(Node(sharper, (), node.origins))
    graph.nodes += nodes


def _is_check(node: Node) -> bool:
    return isinstance(node.operator, ops.Require)


def _time_of(symbols: frozenset[Symbol], times: Mapping[Symbol, int]) -> int:
    """The place of the node after which all these are known, or -1 if they are from the start."""
    return max((times.get(symbol, -1) for symbol in symbols), default=-1)


def _learn(node: Node, facts: _Facts, times: Mapping[Symbol, int], rewriter: Rewriter) -> bool:
    """Add what a check establishes to the facts, and say whether it is needed."""
    check = node.operator
    assert isinstance(check, ops.Require)
    condition = facts.spell(check.condition)
    if condition == 1 or condition in facts.conditions:
        return not rewriter.admits("drop_implied_check", node.origins)
    facts.conditions.add(condition)
    if check.is_equality and condition != 0:
        solutions = _solutions(facts.spell(check.culprits[0]), facts.spell(check.culprits[1]), times)
        best = max(solutions, key=lambda found: (len(found[0].operands), found[0].serial), default=None)
        if best and rewriter.admits("assume_equality", node.origins):
            facts.replace(*best)
    return True


def _solutions(left: Size, right: Size, times: Mapping[Symbol, int]) -> Iterator[tuple[Atom, Size]]:
    """The atoms that the equation can replace, each with what it equals."""
    gap = left - right
    gap //= math.gcd(*terms_of(gap).values())
    for atom in dict.fromkeys(atoms_of(gap)):
        slope, rest = sizes.split_linear(gap, atom)
        if slope not in (1, -1) or atom in times or atom in _all_atoms(rest):
            continue
        value = -slope * rest
        is_in_time = _time_of(sizes.symbols_of(value), times) <= _time_of(atom.symbols, times)
        # With `past = total - new`, nothing could prove any more that `past` is not negative.
        if is_in_time and (value in (left, right) or sizes.proves_nonnegative(value)):
            yield atom, value


def _all_atoms(size: Size) -> Iterator[Atom]:
    for atom in atoms_of(size):
        yield atom
        for operand in atom.operands:
            yield from _all_atoms(operand)


def _substitute(size: Size, atom: Atom, replacement: Size) -> Size:
    replacements = {atom: replacement}
    if isinstance(atom, Broadcast):
        # Broadcasts are flattened, so one of three sizes holds those of any two without showing them.
        for other in _all_atoms(size):
            if isinstance(other, Broadcast) and set(atom.operands) < set(other.operands):
                rest = (operand for operand in other.operands if operand not in atom.operands)
                replacements[other] = sizes.broadcast(replacement, *rest)
    return sizes.substitute(size, replacements)


def _respell(node: Node, graph: Graph, facts: _Facts, rewriter: Rewriter) -> None:
    for body in node.operator.graphs:
        _assume(body, rewriter, facts)
        node.operator.forget_symbols()
    if not facts.replacements or (node.outputs and node.outputs[0].is_constant):
        return
    node.operator = node.operator.map_sizes(facts.spell)
    node.refresh_constancy()
    with building(graph, node.origins):
        for tensor, type in zip(node.outputs, node.infer(), strict=True):
            _retype(tensor, type, facts)


def _retype(tensor: Tensor, type: TensorType, facts: _Facts) -> None:
    """Give the tensor the type that its maker infers. Its readers get the old one, spelled by the facts."""
    wanted = facts.spell_type(tensor.type)
    tensor.type = type
    if type != wanted:
        tensor.replace_with(_respelled(tensor, wanted))


def _respelled(tensor: Tensor, type: TensorType) -> Tensor:
    return ops.strided_slice(tensor, (0,) * type.rank, (1,) * type.rank, type.shape)
