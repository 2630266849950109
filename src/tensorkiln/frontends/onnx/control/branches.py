"""The two sides of an `If`, and what is done when they do not give the same kinds of value.

Ranks are fixed when a model is compiled, yet TorchScript writes `squeeze` as an `If` whose branches differ in rank.
The rest of the graph is then translated once after each branch. Usually it can accept only one of them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorkiln.errors import ModelError, NeedsValues, UnsupportedError
from tensorkiln.frontends.onnx.control.containers import Layout, Value, assemble, shared_layout, take_apart
from tensorkiln.graph import Graph, Tensor, add_node, building, current_graph
from tensorkiln.ops import Require
from tensorkiln.ops.control.bodies import defined_in, discard, drafting, splice
from tensorkiln.ops.control.builders import branch
from tensorkiln.sizes import Size

#: Each fork that keeps both sides doubles the rest of the graph.
_MOST_DOUBLINGS = 3
#: A fault after many forks would otherwise be met once for each way through them.
_MOST_DEAD_ENDS = 256
#: A body may be translated several times for each time that the body around it is.
_MOST_BODIES = 20_000


@dataclass
class Paths:
    """What the bodies of one file share."""

    #: The conditions that surely hold, or surely do not, at the place that is being translated.
    assumed: dict[Size, int] = field(default_factory=dict)
    #: The turn that each loop around that place is in, from the outermost.
    turns: tuple[Size, ...] = ()
    bodies: int = 0
    doublings: int = 0
    dead_ends: int = 0

    def count_body(self) -> None:
        self.bodies += 1
        if self.bodies > _MOST_BODIES:
            raise UnsupportedError(f"lies in loops and branches that unfold to more than {_MOST_BODIES:,} bodies")

    @contextmanager
    def in_turn(self, iteration: Size) -> Iterator[None]:
        self.turns += (iteration,)
        try:
            yield
        finally:
            self.turns = self.turns[:-1]

    @contextmanager
    def assuming(self, condition: Size) -> Iterator[None]:
        outer = self.assumed
        self.assumed = outer | {condition: 1, 1 - condition: 0}
        try:
            yield
        finally:
            self.assumed = outer


class Side(NamedTuple):
    """An open body, and what it gives."""

    body: Graph
    values: Sequence[Value]


@dataclass
class Fork:
    """A converter returns this in the place of results that depend on the side taken."""

    paths: Paths
    name: str
    condition: Size
    #: Each translates one branch into the graph that is being built.
    builders: tuple[Callable[[], Sequence[Value]], Callable[[], Sequence[Value]]]
    #: Whether the condition is expected to hold. It is asked only if both sides are valid and one must go.
    is_expected: Callable[[], bool]

    def merge(self) -> Sequence[Value] | None:
        """The results, or None if the branches give different kinds."""
        then, otherwise = self._draft(0, list), self._draft(1, list)
        for side, other in ((then, otherwise), (otherwise, then)):
            if isinstance(side, UnsupportedError):
                if isinstance(other, Side):
                    discard(other.body)
                raise side
        if isinstance(then, Side) and isinstance(otherwise, Side) and self._layouts(then, otherwise) is None:
            discard(then.body)
            discard(otherwise.body)
            return None
        return self._join(then, otherwise)

    def follow(
        self, rest: Callable[[Sequence[Value]], Sequence[Value]], ranks: Sequence[int | None]
    ) -> Sequence[Value]:
        """What `rest` makes of the results of whichever branch runs. The file declares those `ranks` for that."""

        def misfits(side: Side) -> int:
            pairs = zip(side.values, ranks, strict=True)
            return sum(isinstance(x, Tensor) and rank not in (None, x.rank) for x, rank in pairs)

        then = self._draft(0, rest)
        if isinstance(then, Side) and self.paths.doublings >= _MOST_DOUBLINGS and not misfits(then):
            return self._join(then, _other_ranks())
        otherwise = self._draft(1, rest)
        if isinstance(then, Side) and isinstance(otherwise, Side):
            if self.paths.doublings < _MOST_DOUBLINGS and self._layouts(then, otherwise) is not None:
                self.paths.doublings += 1
            elif misfits(then) > misfits(otherwise) or (misfits(then) == misfits(otherwise) and not self.is_expected()):
                discard(then.body)
                then = _other_ranks()
            else:
                discard(otherwise.body)
                otherwise = _other_ranks()
        return self._join(then, otherwise)

    def _draft(self, side: int, rest: Callable[[Sequence[Value]], Sequence[Value]]) -> Side | Exception:
        try:
            with self.paths.assuming(1 - self.condition if side else self.condition), drafting(Graph()) as body:
                return Side(body, rest(self.builders[side]()))
        except (ModelError, UnsupportedError) as error:
            self.paths.dead_ends += 1
            if isinstance(error, NeedsValues) or self.paths.dead_ends > _MOST_DEAD_ENDS:
                raise
            return error

    def _layouts(self, then: Side, otherwise: Side) -> list[Layout] | None:
        if len(then.values) != len(otherwise.values):
            raise ModelError(f"has branches with {len(then.values)} and {len(otherwise.values)} outputs")
        inner = defined_in(then.body, otherwise.body)
        try:
            return [shared_layout(pair, inner) for pair in zip(then.values, otherwise.values, strict=True)]
        except UnsupportedError:
            return None

    def _join(self, then: Side | Exception, otherwise: Side | Exception) -> Sequence[Value]:
        with building(current_graph(), (self.name,)):
            if isinstance(then, Exception):
                if isinstance(otherwise, Exception):
                    raise otherwise if isinstance(otherwise, UnsupportedError) else then
                return _only(otherwise, 1 - self.condition, then)
            if isinstance(otherwise, Exception):
                return _only(then, self.condition, otherwise)
            layouts = self._layouts(then, otherwise) or []
            tensors = []
            for side in (then, otherwise):
                with drafting(side.body):
                    tensors.append(take_apart(layouts, side.values))
            pairs = list(zip(*tensors, strict=True))
            return assemble(layouts, branch(self.condition, then.body, otherwise.body, pairs))


def _only(side: Side, condition: Size, fault: Exception) -> Sequence[Value]:
    """Go on with one side, and make the other's fault an error of the runs that would take it."""
    reason = str(fault).rstrip(".").replace("{", "{{").replace("}", "}}")
    add_node(Require(condition, f"takes a branch that cannot run: {reason}", ()))
    splice(side.body)
    return side.values


def _other_ranks() -> Exception:
    return UnsupportedError("its results have other ranks than the model was compiled for. Fix the sizes with shapes=")
