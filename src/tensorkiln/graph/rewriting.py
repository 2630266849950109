"""The one driver that applies every rewrite."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tensorkiln.errors import CompilerError
from tensorkiln.graph.building import building, merge_origins
from tensorkiln.graph.operator import Operator
from tensorkiln.graph.structure import Graph, Node, Tensor

#: What takes the place of the node's results, or of any tensors; None leaves the graph as it is.
Replacement: TypeAlias = Tensor | Sequence[Tensor] | Mapping[Tensor, Tensor] | None

_MOST_SWEEPS = 200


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

    def run(self, graph: Graph, rules: Sequence[Rule]) -> None:
        """Apply the rules, in the graph and every body inside it, until none applies. Equal nodes merge on the way."""
        for _ in range(_MOST_SWEEPS):
            if not self._sweep(graph, rules):
                return
        raise CompilerError(f"the rewrites do not settle; the last were {self.history[-4:]}")

    def _sweep(self, graph: Graph, rules: Sequence[Rule]) -> bool:
        graph.tidy()
        pending, graph.nodes = graph.nodes[::-1], []
        seen: dict[tuple[object, ...], Node] = {}
        rules_for: dict[object, list[Rule]] = {}
        has_changed = False
        budget = _MOST_SWEEPS * (len(pending) + 1)
        while pending:
            node = pending.pop()
            if node.is_removed:
                continue
            kind = node.operator.kind
            if kind not in rules_for:
                rules_for[kind] = [rule for rule in rules if rule.concerns(node.operator)]
            for body in node.operator.graphs:
                self.run(body, rules)
                node.operator.forget_symbols()
            node.refresh_constancy()
            if _merge_with_twin(node, seen):
                has_changed = True
                continue
            for rule in rules_for[kind]:
                if (added := self._apply(rule, node, graph)) is not None:
                    # New nodes are shown to the rules at once, so a chain of rewrites takes one sweep.
                    pending += [node, *reversed(added)]
                    has_changed = True
                    if (budget := budget - 1) < 0:
                        raise CompilerError(f"the rewrites do not settle; the last were {self.history[-4:]}")
                    break
            else:
                graph.nodes.append(node)
                seen[node.operator, *node.inputs] = node
        graph.tidy()
        return has_changed

    def _apply(self, rule: Rule, node: Node, graph: Graph) -> list[Node] | None:
        if self.has_stopped:
            return None
        start = len(graph.nodes)
        with building(graph, node.origins):
            replacement = rule.rewrite(node)
        added = graph.nodes[start:]
        del graph.nodes[start:]
        if replacement is None:
            for unused in reversed(added):
                unused.remove()
            return None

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
        absorbed = [gone.origins for gone in reversed(removed) if not all(t.is_constant for t in gone.outputs)]
        origins = merge_origins(*absorbed, node.origins)
        for new_node in added:
            # A node that was moved out of a body keeps its own.
            if new_node.origins == node.origins:
                new_node.origins = origins
        self.history.append(Application(rule.name, origins))
        return added


def _merge_with_twin(node: Node, seen: Mapping[tuple[object, ...], Node]) -> bool:
    twin = seen.get((node.operator, *node.inputs))
    if twin is None or twin is node or twin.is_removed or twin.inputs != node.inputs:
        return False
    for old, new in zip(node.outputs, twin.outputs, strict=True):
        old.replace_with(new)
    if not all(tensor.is_constant for tensor in twin.outputs):
        twin.origins = merge_origins(twin.origins, node.origins)
    node.remove()
    return True


def _remove_unused(candidates: Iterable[Node]) -> list[Node]:
    """Remove nodes that nothing reads, and then what only they read, so that rules see true counts of uses."""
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
