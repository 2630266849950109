"""Spells equal sizes alike. Once a `Require` has checked that two are equal, the rest of the graph needs only one.

The checks that stay keep their own spelling, so that their errors can name the inputs at fault.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from tensorkiln import ops, sizes
from tensorkiln.graph import Graph, Node, Rewriter, Tensor, TensorType, building
from tensorkiln.passes.facts import Facts, all_atoms
from tensorkiln.sizes import Size, Symbol
from tensorkiln.sizes.choices import Broadcast, Minimum
from tensorkiln.sizes.division import Quotient
from tensorkiln.sizes.polynomial import atoms_of


def assume_equalities(graph: Graph, rewriter: Rewriter) -> bool:
    """Says whether any node has been given another spelling."""
    before = _spelling_of(graph)
    _Scope(graph, rewriter, None).run()
    return _spelling_of(graph) != before


def _spelling_of(graph: Graph) -> list[object]:
    return [
        (node.operator, [x.type for x in node.inputs]) for body in graph.walk() for node in body.nodes if node.outputs
    ]


class _Scope:
    """One graph or body. A symbol's time is the place of the node that defines it, or -1 if it is known before."""

    def __init__(self, graph: Graph, rewriter: Rewriter, outer: _Scope | None) -> None:
        self.graph = graph
        self.rewriter = rewriter
        self.facts: Facts = outer.facts.copy() if outer else Facts()
        #: Simplifying a broadcast takes for granted that its sizes fit. These facts do not, so they can drop checks.
        self.proven: Facts = outer.proven.copy() if outer else Facts()
        self.checked: set[Size] = outer.checked.copy() if outer else set()
        #: What a body checks holds inside it alone, so its inputs and outputs are spelled as around it.
        self.border: Facts = outer.facts if outer else self.facts
        self.work = [node for node in graph.nodes if not isinstance(node.operator, ops.Require)]
        self.times = {symbol: time for time, node in enumerate(self.work) for symbol in node.operator.defines}

    def run(self) -> None:
        graph = self.graph
        self._merge_reads()
        checks = self._sift_checks()
        results = [_spelled(tensor.type, self.border) for tensor in graph.outputs]
        graph.nodes = checks[-1]
        with building(graph):
            for tensor in graph.inputs:
                self._retype(tensor, _spelled(tensor.type, self.border))
            for time, node in enumerate(self.work):
                graph.nodes.append(node)
                self._respell(node)
                graph.nodes += checks.get(time, ())
            graph.outputs = [_as_type(tensor, type) for tensor, type in zip(graph.outputs, results, strict=True)]

    def _time_of(self, symbols: Iterable[Symbol]) -> int:
        return max((self.times.get(symbol, -1) for symbol in symbols), default=-1)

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

    def _sift_checks(self) -> dict[int, list[Node]]:
        """Learn from the checks, and give those that are needed, by the time at which they run."""
        by_time: dict[int, list[Node]] = defaultdict(list)
        for node in self._with_sharper_checks():
            by_time[self._time_of(node.operator.symbols)].append(node)
        for time in sorted(by_time):
            by_time[time] = [node for node in by_time[time] if self._is_needed(node, time)]
            # What came later may have made an earlier check easier to solve.
            for node in by_time[time]:
                self._learn(self.facts, node, time)
        return by_time

    def _with_sharper_checks(self) -> list[Node]:
        checks = [node for node in self.graph.nodes if isinstance(node.operator, ops.Require)]
        present = {node.operator for node in checks}
        added = []
        for node in checks:
            for sharper in _sharper_checks(_check_of(node)):
                is_new = sharper not in present and self.proven.spell(sharper.condition) != 1
                if is_new and self.rewriter.admits("sharpen_check", node.origins):
                    present.add(sharper)
                    added.append(Node(sharper, (), node.origins))
        return added + checks

    def _is_needed(self, node: Node, time: int) -> bool:
        written = _check_of(node).condition
        broadcasts = (atom for atom in all_atoms(written) if isinstance(atom, Broadcast))
        may_not_fit = any(len(set(map(self.proven.spell, atom.operands)) - {1}) > 1 for atom in broadcasts)
        condition = written if may_not_fit else self.proven.spell(written)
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
        condition = facts.spell(_check_of(node).condition)
        if not isinstance(condition, int) and self.rewriter.admits("assume_check", node.origins):
            facts.learn(condition, lambda atom: atom not in self.times and self._time_of(atom.symbols) >= time)

    def _respell(self, node: Node) -> None:
        for body in node.operator.graphs:
            _Scope(body, self.rewriter, self).run()
            node.operator.forget_symbols()
        if not self.facts or (node.outputs and node.outputs[0].is_constant):
            return
        node.operator = node.operator.map_sizes(self.facts.spell)
        node.refresh_constancy()
        with building(self.graph, node.origins):
            for tensor, type in zip(node.outputs, node.infer(), strict=True):
                self._retype(tensor, type)

    def _retype(self, tensor: Tensor, type: TensorType) -> None:
        """Give the tensor the type that its maker infers. Its readers get the old one, spelled by the facts."""
        wanted = _spelled(tensor.type, self.facts)
        tensor.type = type
        if type != wanted and not all(isinstance(reader.operator, ops.Slice) for reader in tensor.uses):
            tensor.replace_with(_as_type(tensor, wanted))


def _check_of(node: Node) -> ops.Require:
    assert isinstance(node.operator, ops.Require)
    return node.operator


def _sharper_checks(check: ops.Require) -> Iterator[ops.Require]:
    """Checks that fail only where this one does, but give a plainer error and more to learn from."""
    if len(check.culprits) != 2:
        return
    given, wanted = check.culprits
    # A size and its minimum with a limit broadcast only if they are equal, as when positions are cut from a table.
    limited, full = sizes.as_atom(given), sizes.as_atom(wanted)
    if isinstance(limited, Minimum) and len(limited.operands) == 2 and isinstance(full, Broadcast):
        limit, size = sorted(limited.operands, key=lambda size: not isinstance(size, int))
        if isinstance(limit, int) and limit > 1 and {size, given} <= set(full.operands):
            yield ops.Require(sizes.at_most(size, limit), f"needs a size of at most {limit}, but got {{0}}", (size,))
    if not isinstance(wanted, int) or wanted <= 0:
        return
    is_equal = sizes.equals(given, wanted)
    is_implied = check.condition == sizes.any_of([is_equal, sizes.equals(given, 1)]) and _is_never_one(given)
    if check.is_equality or is_implied:
        # The open size of a reshape means nothing if the other sizes hold no elements.
        for atom in atoms_of(given):
            if isinstance(atom, Quotient) and not isinstance(is_defined := sizes.differs(atom.operands[1], 0), int):
                yield ops.Require(is_defined, "cannot work out an open size beside {0} elements", atom.operands[1:])
    if is_implied:
        yield ops.Require(is_equal, check.message, check.culprits, is_equality=True)


def _is_never_one(size: Size) -> bool:
    """Try the two cases of a broadcast inside it: each of its sizes is either the full one, or 1."""
    for atom in all_atoms(size):
        for operand in atom.operands if isinstance(atom, Broadcast) else ():
            if own := sizes.as_atom(operand):
                cases = sizes.substitute(size, {atom: operand}), sizes.substitute(size, {own: 1})
                if all(sizes.differs(case, 1) == 1 for case in cases):
                    return True
    return False


def _spelled(type: TensorType, facts: Facts) -> TensorType:
    return TensorType(type.dtype, tuple(map(facts.spell, type.shape)))


def _as_type(tensor: Tensor, type: TensorType) -> Tensor:
    return ops.strided_slice(tensor, (0,) * type.rank, (1,) * type.rank, type.shape)
