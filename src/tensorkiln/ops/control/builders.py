"""Builders of `If` and `Loop`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from tensorkiln import sizes
from tensorkiln.dtypes import BOOL, INT32, INT64, UINT64
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.graph import Graph, Tensor, TensorType, add_node
from tensorkiln.ops.arithmetic import Cast, Elementwise
from tensorkiln.ops.checks import require_equal
from tensorkiln.ops.constants import from_sizes, sizes_in
from tensorkiln.ops.control.bodies import close, defined_in, discard, drafting
from tensorkiln.ops.control.operators import CarriedSize, If, Loop
from tensorkiln.ops.data_checks import as_sizes, read_size
from tensorkiln.ops.forms import View
from tensorkiln.ops.scalars import SCALARS
from tensorkiln.ops.views import Slice, reshape, unsqueeze
from tensorkiln.sizes import Size, Symbol, symbols_of

#: Operations whose arithmetic on sizes cannot overflow into a wrong answer, whatever the data.
_EXACT_TESTS = ("equal", "not", "and", "or", "xor")
_DEEPEST_TEST = 6


def as_condition(x: Tensor) -> Size:
    """1 if the one element of a bool tensor is true, and 0 if not."""
    if x.dtype is not BOOL or (isinstance(x.count, int) and x.count != 1):
        raise ModelError(f"needs a condition of one bool, but got {x.type}")
    require_equal(x.count, 1, "needs a condition of one element, but got {0}")
    if _tests_inputs(x, _DEEPEST_TEST):
        return _as_size(x)
    return _read_flag(x)


def _read_flag(x: Tensor) -> Size:
    x.read_as = x.read_as or (read_size(reshape(x, ()), Symbol(x.name or "condition", below=2, guess=1)),)
    return x.read_as[0]


def _tests_inputs(x: Tensor, depth: int) -> bool:
    """Whether it only compares sizes and a graph's own integers, which the host program does with no dispatch."""
    if sizes_in(x) is not None:
        return True
    if x.count != 1 or x.dtype.is_float or x.dtype is UINT64 or not depth:
        return False
    if x.node is None:
        return True
    operator = x.operator
    is_exact = isinstance(operator, Elementwise) and operator.operation in _EXACT_TESTS and x.dtype is BOOL
    is_same = (isinstance(operator, View) and not isinstance(operator, Slice)) or operator == Cast(BOOL)
    return (is_exact or is_same) and all(_tests_inputs(source, depth - 1) for source in x.node.inputs)


def _as_size(x: Tensor) -> Size:
    if x.node is None or sizes_in(x) is not None:
        return _read_flag(x) if x.node is None and x.dtype is BOOL else as_sizes(x)[0]
    operands = [_as_size(source) for source in x.node.inputs]
    if isinstance(x.operator, Elementwise):
        combine = SCALARS[x.operator.operation].on_sizes
        result = combine(*operands) if combine else None
        return _read_flag(x) if result is None else result
    return sizes.differs(operands[0], 0) if x.operator == Cast(BOOL) else operands[0]


def branch(condition: Size, then: Graph, otherwise: Graph, pairs: Sequence[tuple[Tensor, Tensor]]) -> list[Tensor]:
    """Of each pair, the first if the condition is 1 and the second if it is 0. The open bodies compute them.

    The tensors of a pair have one type and one rank, and may differ in size.
    """
    inner = defined_in(then, otherwise)
    own = {tensor for body in (then, otherwise) for node in body.nodes for tensor in node.outputs}
    merged: dict[tuple[Size, Size], Symbol] = {}

    def merge(a: Size, b: Size) -> Size:
        if a == b:
            return a
        if (a, b) not in merged:
            merged[a, b] = Symbol(f"merged{len(merged)}", guess=max(sizes.guess(a), sizes.guess(b)))
        return merged[a, b].size

    def outside(a: Tensor, b: Tensor) -> Tensor | None:
        """The result, if it needs no branch. Sizes that a model picks in a branch so stay sizes."""
        if a is b and a not in own:
            return a
        if a.shape != b.shape or a.dtype.is_float or (first := sizes_in(a)) is None or (second := sizes_in(b)) is None:
            return None
        if symbols_of(*first.flat, *second.flat) & inner or a.dtype.is_narrow or a.dtype is UINT64:
            return None
        chosen = (sizes.select(condition, *pair) for pair in zip(first.flat, second.flat, strict=True))
        return from_sizes(chosen, a.shape, a.dtype)

    results = [outside(a, b) for a, b in pairs]
    needed = [pair for pair, result in zip(pairs, results, strict=True) if result is None]
    if not needed and not any(node.operator.has_effect for node in (*then.nodes, *otherwise.nodes)):
        discard(then)
        discard(otherwise)
        return [result for result in results if result]

    types = tuple(TensorType(a.dtype, tuple(map(merge, a.shape, b.shape))) for a, b in needed)
    for side, body in enumerate((then, otherwise)):
        body.outputs = [pair[side] for pair in needed]
        body.exports = [pair[side] for pair in merged]
    captures = close(then, otherwise)
    computed = iter(add_node(If(types, condition, then, otherwise, tuple(merged.values())), *captures).outputs)
    return [result or next(computed) for result in results]


#: No loop lives to run more turns than this, and a counter's arithmetic has room to spare in 64 bits.
MOST_TURNS = 2**48
_LARGEST_STEP = 2**12


Carried = TypeVar("Carried", covariant=True)


class Turn(NamedTuple, Generic[Carried]):
    #: What the next turn gets.
    following: Sequence[Carried]
    #: What is stacked.
    elements: Sequence[Tensor] = ()
    #: 1 or 0: whether another turn may run.
    goes_on: Size = 1


#: Builds a turn, given its number and the carried tensors. It may be called several times.
Step: TypeAlias = Callable[[Size, list[Tensor]], Turn[Tensor]]


@dataclass
class Changes:
    """How carried tensors, named by their places, were found to change. Kept, it spares nested loops their trials."""

    #: The place and the axis of each size that changes.
    axes: set[tuple[int, int]] = field(default_factory=set)
    #: Integers that do more than count.
    data: set[int] = field(default_factory=set)


def loop(
    step: Step, initial: Sequence[Tensor], limit: Size | None, condition: Size = 1, changes: Changes | None = None
) -> tuple[list[Tensor], list[Tensor]]:
    """The carried tensors after the last turn, and the stacked elements. `condition` is 1 if a first turn may run.

    A turn is built on the hope that no size changes and that each integer scalar is a counter, which the host program
    keeps with no dispatch. It is built again until what it hoped for is true.
    """
    if limit == 1 and condition == 1:
        only = step(0, list(initial))
        return list(only.following), [unsqueeze(element, 0) for element in only.elements]
    changes = changes or Changes()
    while not (trial := _Trial(step, initial, limit, changes)).confirms(changes):
        discard(trial.body)
    return trial.finish(limit, condition)


class _Trial:
    def __init__(self, step: Step, initial: Sequence[Tensor], limit: Size | None, changes: Changes) -> None:
        self.initial = initial
        self.iteration = Symbol("iteration", below=MOST_TURNS if limit is None else limit, guess=0)
        self.counters = {
            place: _carried("counter", start, lowest=-(2**62), below=2**62)
            for place, x in enumerate(initial)
            if place not in changes.data and (start := _as_counter(x)) is not None
        }
        self.axes = {
            (place, axis): _carried("carried", size)
            for place, x in enumerate(initial)
            for axis, size in enumerate(x.shape)
            if (place, axis) in changes.axes
        }
        self.places = [place for place in range(len(initial)) if place not in self.counters]
        self.body = Graph(Tensor(self._type(place, "current")) for place in self.places)
        with drafting(self.body):
            self.turn = step(self.iteration.size, self._state(self.body.inputs, "current"))

    def confirms(self, changes: Changes) -> bool:
        """Whether the turn keeps to the changes. If not, they grow."""
        before = len(changes.axes), len(changes.data)
        for place, (first, following) in enumerate(zip(self.initial, self.turn.following, strict=True)):
            if first.dtype is not following.dtype:
                raise ModelError(f"carries a tensor that starts as {first.type} and then becomes {following.type}")
            if first.rank != following.rank:
                raise UnsupportedError(f"carries a tensor whose rank changes, from {first.rank} to {following.rank}")
            changes.axes.update((place, axis) for axis, size in enumerate(first.shape) if size != following.shape[axis])
            if place in self.counters:
                value = _as_counter(following)
                stride = None if value is None else value - self.counters[place].current.size
                if not isinstance(stride, int) or abs(stride) > (_LARGEST_STEP if first.dtype is INT64 else 1):
                    changes.data.add(place)
        return before == (len(changes.axes), len(changes.data))

    def finish(self, limit: Size | None, condition: Size) -> tuple[list[Tensor], list[Tensor]]:
        body, turn = self.body, self.turn
        carried = [(size, turn.following[place].shape[axis]) for (place, axis), size in self.axes.items()]
        carried += [(size, _counter_in(turn.following[place])) for place, size in self.counters.items()]
        turns = Symbol("turns", guess=64 if limit is None else min(sizes.guess(limit), 1024))
        count = turns.size
        if turn.goes_on != 1:
            carried.append((_carried("goes_on", condition, below=2), turn.goes_on))
            condition = carried[-1][0].current.size
        elif limit is not None:
            count = condition * sizes.maximum(limit, 0)

        inner = defined_in(body) | {self.iteration, *(size.current for size, _ in carried)}
        unknown = (size for x in turn.elements for size in x.shape if symbols_of(size) & inner)
        measured = {size: Symbol("measured", guess=sizes.guess(size)) for size in unknown}
        stacks = [
            TensorType(x.dtype, (count, *(measured[size].size if size in measured else size for size in x.shape)))
            for x in turn.elements
        ]
        body.outputs = [*(turn.following[place] for place in self.places), *turn.elements]
        body.exports = [*(following for _, following in carried), *measured]
        captures = close(body)
        operator = Loop(
            results=(*(self._type(place, "final") for place in self.places), *stacks),
            limit=limit,
            condition=condition,
            body=body,
            carried=len(self.places),
            carried_sizes=tuple(size for size, _ in carried),
            measured=tuple(measured.values()),
            iteration=self.iteration,
            turns=turns,
        )
        results = add_node(operator, *(self.initial[place] for place in self.places), *captures).outputs
        return self._state(results, "final"), results[len(self.places) :]

    def _type(self, place: int, moment: str) -> TensorType:
        x = self.initial[place]
        changing = {axis: getattr(size, moment).size for (owner, axis), size in self.axes.items() if owner == place}
        return TensorType(x.dtype, tuple(changing.get(axis, size) for axis, size in enumerate(x.shape)))

    def _state(self, tensors: Sequence[Tensor], moment: str) -> list[Tensor]:
        """All that is carried, given the part that is not counters."""
        rest = iter(tensors)
        return [
            from_sizes([getattr(self.counters[place], moment).size], x.shape, x.dtype)
            if place in self.counters
            else next(rest)
            for place, x in enumerate(self.initial)
        ]


def _carried(name: str, initial: Size, lowest: int = 0, below: int = sizes.LARGEST_AXIS + 1) -> CarriedSize:
    guess = max(sizes.guess(initial), 16)
    return CarriedSize(initial, *(Symbol(name, lowest=lowest, below=below, guess=guess) for _ in range(2)))


def _as_counter(x: Tensor) -> Size | None:
    if x.dtype not in (INT32, INT64) or x.count != 1 or sizes_in(x) is None:
        return None
    value = _counter_in(x)
    return None if isinstance(value, int) and abs(value) >= 2**30 else value


def _counter_in(x: Tensor) -> Size:
    known = sizes_in(x)
    assert known is not None
    value: Size = known.flat[0]
    return value
