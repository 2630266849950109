"""The rewrite driver: applies rules greedily to a fixed point, with CSE and DCE on the way."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tensorkiln.errors import CompilerError
from tensorkiln.graph.operator import Operator
from tensorkiln.graph.structure import Graph, Node, Tensor, building, merge_origins

#: What takes the place of the node's results, or of any tensors; None leaves the graph as it is.
Replacement: TypeAlias = Tensor | Sequence[Tensor] | Mapping[Tensor, Tensor] | None

_MAX_ITERATIONS = 200


@dataclass(frozen=True)
class Rule:
    name: str
    kinds: tuple[type[Operator] | str, ...]
    rewrite: Callable[[Node], Replacement]

    def concerns(self, operator: Operator) -> bool:
        return any(
            operator.kind == kind if isinstance(kind, str) else isinstance(operator, kind) for kind in self.kinds
        )


def rule(*kinds: type[Operator] | str) -> Callable[[Callable[[Node], Replacement]], Rule]:
    """Make a rule of a function that is shown each node of these kinds, and builds what should replace it."""
    return lambda rewrite: Rule(rewrite.__name__, kinds, rewrite)


class Application(NamedTuple):
    rule: str
    origins: tuple[str, ...]


class Rewriter:
    """Numbers each application of a rule, and can stop after `limit` of them, so that a fault can be bisected."""

    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit
        self.history: list[Application] = []

    @property
    def has_stopped(self) -> bool:
        return self.limit is not None and len(self.history) >= self.limit

    def admits(self, name: str, origins: tuple[str, ...]) -> bool:
        """Number a rewrite that no rule can express, or say that it must not happen."""
        if self.has_stopped:
            return False
        self.history.append(Application(name, origins))
        return True

    def run(self, graph: Graph, rules: Sequence[Rule], cleanup: Sequence[Rule] = ()) -> None:
        """Apply the rules, in the graph and every body inside it, until none applies.

        The rules of `cleanup` have had a run of their own. They go first, but see only the nodes beside a change.
        """
        run = _Run(self, graph, rules, cleanup)
        graph.tidy()
        for _ in range(_MAX_ITERATIONS):
            if not run.iterate():
                return
            graph.tidy()
        raise run.divergence_error()


class _Run:
    """One set of rules at work on one graph."""

    def __init__(self, rewriter: Rewriter, graph: Graph, rules: Sequence[Rule], cleanup: Sequence[Rule]) -> None:
        self.rewriter = rewriter
        self.graph = graph
        self.rules = rules
        self.cleanup = cleanup
        self._rules_for: dict[tuple[object, bool], list[Rule]] = {}
        self._dirty: set[Node] = set()
        #: Most nodes are constants. What lies behind a constant is final, so the rules need to see it only once.
        self._settled: set[Node] = set()

    def divergence_error(self) -> CompilerError:
        return CompilerError(f"the rewrites do not settle; the last were {self.rewriter.history[-4:]}")

    def iterate(self) -> bool:
        """One iteration: show each node to the rules, and say whether anything changed."""
        graph = self.graph
        pending, graph.nodes = graph.nodes[::-1], []
        seen: dict[tuple[object, ...], Node] = {}
        has_changed = False
        budget = _MAX_ITERATIONS * (len(pending) + 1)
        while pending:
            node = pending.pop()
            if node.is_removed:
                continue
            for body in node.operator.graphs:
                self.rewriter.run(body, self.rules, self.cleanup)
                self._dirty.add(node)
                node.operator.forget_symbols()
            key = (node.operator, *node.inputs)
            earlier = seen.setdefault(key, node)
            if earlier is not node and not earlier.is_removed and earlier.inputs == node.inputs:
                _merge(node, earlier)
                self._mark_dirty([*node.inputs, *earlier.outputs])
                has_changed = True
            elif node in self._settled or (added := self._rewrite(node)) is None:
                graph.nodes.append(node)
                seen[key] = node
            else:
                # New nodes are shown to the rules at once, so a chain of rewrites takes one iteration.
                pending += [node, *reversed(added)]
                del seen[key]
                has_changed = True
                if (budget := budget - 1) < 0:
                    raise self.divergence_error()
        return has_changed

    def _rewrite(self, node: Node) -> list[Node] | None:
        """Apply the first rule that applies, and give the nodes that it has built."""
        node.refresh_constancy()
        key = node.operator.kind, node in self._dirty
        if (rules := self._rules_for.get(key)) is None:
            offered = (*self.cleanup, *self.rules) if node in self._dirty else self.rules
            rules = self._rules_for[key] = [rule for rule in offered if rule.concerns(node.operator)]
        if not rules or self.rewriter.has_stopped:
            return None
        nodes, start = self.graph.nodes, len(self.graph.nodes)
        with building(self.graph, node.origins):
            for rule in rules:
                if (replacement := rule.rewrite(node)) is not None:
                    added, nodes[start:] = nodes[start:], []
                    self._apply_replacement(rule, node, replacement, added)
                    return added
                while len(nodes) > start:
                    nodes.pop().remove()
        if node.outputs and node.outputs[0].is_constant:
            self._settled.add(node)
        return None

    def _mark_dirty(self, tensors: Iterable[Tensor]) -> None:
        """Their readers have changed, which may let a rule apply to those that are left."""
        self._dirty.update(*(tensor.uses for tensor in tensors if not tensor.is_constant))

    def _apply_replacement(self, rule: Rule, node: Node, replacement: Replacement, added: list[Node]) -> None:
        assert replacement is not None
        if not isinstance(replacement, Mapping):
            tensors = [replacement] if isinstance(replacement, Tensor) else replacement
            replacement = dict(zip(node.outputs, tensors, strict=True))
        for old, new in replacement.items():
            if old.type != new.type:
                raise CompilerError(f"the rule {rule.name} put a {new.type} in the place of a {old.type}, at {node}")
            old.replace_with(new)
        if not node.outputs:
            node.remove()
        removed = _remove_unused([*added, *(old.node for old in replacement if old.node)])
        self._dirty.update(added, *(new.uses for new in replacement.values()))
        self._mark_dirty(tensor for gone in removed for tensor in gone.inputs)
        absorbed = [gone.origins for gone in reversed(removed) if not all(t.is_constant for t in gone.outputs)]
        origins = merge_origins(*absorbed, node.origins)
        for new_node in added:
            # A node that was moved out of a body keeps its own.
            if new_node.origins == node.origins:
                new_node.origins = origins
        self.rewriter.history.append(Application(rule.name, origins))


def _merge(node: Node, earlier: Node) -> None:
    """CSE: read an earlier node's results in place of an equal one's."""
    for old, new in zip(node.outputs, earlier.outputs, strict=True):
        old.replace_with(new)
    if not all(tensor.is_constant for tensor in earlier.outputs):
        earlier.origins = merge_origins(earlier.origins, node.origins)
    node.remove()


def _remove_unused(candidates: Iterable[Node]) -> list[Node]:
    """DCE: remove nodes that nothing reads, and then what only they read, so that rules see true counts of uses."""
    removed = []
    pending = list(candidates)
    while pending:
        node = pending.pop()
        is_needed = node.operator.has_effect or node.operator.defines or any(tensor.uses for tensor in node.outputs)
        if not node.is_removed and not is_needed:
            node.remove()
            removed.append(node)
            pending += (tensor.node for tensor in node.inputs if tensor.node)
    return removed
