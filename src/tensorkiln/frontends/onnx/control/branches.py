"""Translation of `If`, with tail duplication where the branches differ in rank or kind.

Ranks are fixed when a model is compiled, yet TorchScript writes `squeeze` as an `If` whose branches differ in rank.
The rest of the graph is then translated once after each branch. Usually it can accept only one of them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorkiln.errors import ModelError, NeedsValues, UnsupportedError
from tensorkiln.frontends.onnx.control.containers import Value, ValueSpec, common_spec, flatten, unflatten
from tensorkiln.graph import Graph, Tensor, add_node, building, current_graph
from tensorkiln.ops import Require
from tensorkiln.ops.control.bodies import defined_in, discard, open_body, splice
from tensorkiln.ops.control.if_loop import branch
from tensorkiln.sizes import Size

#: Each tail duplication doubles the rest of the graph.
_MAX_DUPLICATIONS = 3
#: A fault after many such branches would otherwise be met once for each path through them.
_MAX_FAILED_BRANCHES = 256
#: A body may be translated several times for each time that the body around it is.
_MAX_BODIES = 20_000


@dataclass
class ControlContext:
    """The state of control-flow translation that all bodies of one file share."""

    #: The conditions that surely hold, or surely do not, at the node that is being translated.
    assumed: dict[Size, int] = field(default_factory=dict)
    #: The iteration that each loop around that node is in, from the outermost.
    iterations: tuple[Size, ...] = ()
    bodies: int = 0
    duplications: int = 0
    failed_branches: int = 0

    def count_body(self) -> None:
        self.bodies += 1
        if self.bodies > _MAX_BODIES:
            raise UnsupportedError(f"lies in loops and branches that unfold to more than {_MAX_BODIES:,} bodies")

    @contextmanager
    def in_iteration(self, iteration: Size) -> Iterator[None]:
        self.iterations += (iteration,)
        try:
            yield
        finally:
            self.iterations = self.iterations[:-1]

    @contextmanager
    def assuming(self, condition: Size) -> Iterator[None]:
        outer = self.assumed
        self.assumed = outer | {condition: 1, 1 - condition: 0}
        try:
            yield
        finally:
            self.assumed = outer


class Branch(NamedTuple):
    """An open body, and what it gives."""

    body: Graph
    values: Sequence[Value]


@dataclass
class PendingIf:
    """An `If` whose branches could not be merged. Its converter returns this in place of results."""

    control: ControlContext
    name: str
    condition: Size
    #: Each translates one branch into the graph that is being built.
    builders: tuple[Callable[[], Sequence[Value]], Callable[[], Sequence[Value]]]
    #: Whether the condition is expected to hold. It is asked only if both sides are valid and one must go.
    is_expected: Callable[[], bool]

    def merge(self) -> Sequence[Value] | None:
        """The results, or None if the branches give different kinds."""
        then, otherwise = self._translate(0, list), self._translate(1, list)
        for side, other in ((then, otherwise), (otherwise, then)):
            if isinstance(side, UnsupportedError):
                if isinstance(other, Branch):
                    discard(other.body)
                raise side
        if isinstance(then, Branch) and isinstance(otherwise, Branch) and self._specs(then, otherwise) is None:
            discard(then.body)
            discard(otherwise.body)
            return None
        return self._join(then, otherwise)

    def duplicate_tail(
        self, rest: Callable[[Sequence[Value]], Sequence[Value]], ranks: Sequence[int | None]
    ) -> Sequence[Value]:
        """What `rest` makes of the results of whichever branch runs. The file declares those `ranks` for that."""

        def mismatches(side: Branch) -> int:
            pairs = zip(side.values, ranks, strict=True)
            return sum(isinstance(x, Tensor) and rank not in (None, x.rank) for x, rank in pairs)

        then = self._translate(0, rest)
        if isinstance(then, Branch) and self.control.duplications >= _MAX_DUPLICATIONS and not mismatches(then):
            return self._join(then, _other_ranks())
        otherwise = self._translate(1, rest)
        if isinstance(then, Branch) and isinstance(otherwise, Branch):
            if self.control.duplications < _MAX_DUPLICATIONS and self._specs(then, otherwise) is not None:
                self.control.duplications += 1
            elif mismatches(then) > mismatches(otherwise) or (
                mismatches(then) == mismatches(otherwise) and not self.is_expected()
            ):
                discard(then.body)
                then = _other_ranks()
            else:
                discard(otherwise.body)
                otherwise = _other_ranks()
        return self._join(then, otherwise)

    def _translate(self, side: int, rest: Callable[[Sequence[Value]], Sequence[Value]]) -> Branch | Exception:
        try:
            with self.control.assuming(1 - self.condition if side else self.condition), open_body(Graph()) as body:
                return Branch(body, rest(self.builders[side]()))
        except (ModelError, UnsupportedError) as error:
            self.control.failed_branches += 1
            if isinstance(error, NeedsValues) or self.control.failed_branches > _MAX_FAILED_BRANCHES:
                raise
            return error

    def _specs(self, then: Branch, otherwise: Branch) -> list[ValueSpec] | None:
        if len(then.values) != len(otherwise.values):
            raise ModelError(f"has branches with {len(then.values)} and {len(otherwise.values)} outputs")
        inner = defined_in(then.body, otherwise.body)
        try:
            return [common_spec(pair, inner) for pair in zip(then.values, otherwise.values, strict=True)]
        except UnsupportedError:
            return None

    def _join(self, then: Branch | Exception, otherwise: Branch | Exception) -> Sequence[Value]:
        with building(current_graph(), (self.name,)):
            if isinstance(then, Exception):
                if isinstance(otherwise, Exception):
                    raise otherwise if isinstance(otherwise, UnsupportedError) else then
                return _only(otherwise, 1 - self.condition, then)
            if isinstance(otherwise, Exception):
                return _only(then, self.condition, otherwise)
            specs = self._specs(then, otherwise) or []
            tensors = []
            for side in (then, otherwise):
                with open_body(side.body):
                    tensors.append(flatten(specs, side.values))
            pairs = list(zip(*tensors, strict=True))
            return unflatten(specs, branch(self.condition, then.body, otherwise.body, pairs))


def _only(side: Branch, condition: Size, fault: Exception) -> Sequence[Value]:
    """Keep one branch, and make the other's fault an error of the runs that would take it."""
    reason = str(fault).rstrip(".").replace("{", "{{").replace("}", "}}")
    add_node(Require(condition, f"takes a branch that cannot run: {reason}", ()))
    splice(side.body)
    return side.values


def _other_ranks() -> Exception:
    return UnsupportedError("its results have other ranks than the model was compiled for. Fix the sizes with shapes=")
