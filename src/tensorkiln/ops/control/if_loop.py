"""The `If` and `Loop` operators, and their builders.

A body gets every tensor as an input, and sees the symbols around it. Its own symbols are gone when it ends: a size
leaves it through `Graph.exports`, and is known outside by a fresh symbol that the operator defines.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Generic, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

from tensorkiln import sizes
from tensorkiln.dtypes import BOOL, INT32, INT64, UINT64, Array
from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tensorkiln.graph import Graph, Interpreter, Operator, Tensor, TensorType, add_node
from tensorkiln.ops.arithmetic import Cast, Elementwise
from tensorkiln.ops.checks import require_equal
from tensorkiln.ops.constants import from_sizes, sizes_in
from tensorkiln.ops.control.bodies import close, defined_in, discard, open_body, with_sizes
from tensorkiln.ops.data_checks import as_sizes, read_size
from tensorkiln.ops.forms import View
from tensorkiln.ops.scalars import SCALARS
from tensorkiln.ops.views import Slice, reshape, unsqueeze
from tensorkiln.sizes import Size, Symbol, symbols_of


@dataclass(frozen=True)
class Control(Operator):
    #: Passes may rewrite a size differently inside a body, so the results' types are stated, not inferred.
    results: tuple[TensorType, ...] = field(repr=False)

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        for body in self.graphs:
            takes = [(x.dtype, x.rank) for x in body.inputs]
            self.expect(takes == [(x.dtype, x.rank) for x in inputs], "what its body takes", *inputs)
        return self.results

    def map_sizes(self, change: Callable[[Size], Size]) -> Self:
        bodies = {
            name: with_sizes(body, change)
            for name, body in vars(self).items()
            if isinstance(body, Graph) and any(change(symbol.size) != symbol.size for symbol in body.free_symbols())
        }
        return replace(super().map_sizes(change), **bodies)  # type: ignore[arg-type]


@dataclass(frozen=True)
class If(Control):
    """Runs `then` if the condition is not zero, and else `otherwise`. Both take all of the node's inputs."""

    condition: Size
    then: Graph = field(repr=False)
    otherwise: Graph = field(repr=False)
    #: One for each of the sizes that a branch exports.
    merged: tuple[Symbol, ...]

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return self.then, self.otherwise

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return self.merged

    def interpret(self, interpreter: Interpreter, *inputs: Array) -> Sequence[Array]:
        branch = self.then if interpreter.evaluate(self.condition) else self.otherwise
        results = interpreter.run(branch, inputs)
        _assign(interpreter, self.merged, branch.exports)
        return results


class CarriedSize(NamedTuple):
    initial: Size
    #: Its name inside the body, and after the loop.
    current: Symbol
    final: Symbol


@dataclass(frozen=True)
class Loop(Control):
    """Runs its body while `iteration` is below the limit and the condition, which may test carried sizes, holds.

    The node's first `carried` inputs are loop-carried, and the body's first `carried` outputs update them.
    The other inputs are captures. The other outputs are scan outputs, which are stacked along a new first axis.
    The body exports the next value of each carried size, and then a size for each of `measured`.
    """

    limit: Size | None
    condition: Size
    body: Graph = field(repr=False)
    carried: int
    carried_sizes: tuple[CarriedSize, ...]
    #: Sizes of scan outputs that are known only inside. They must not change, and are 0 if no iteration runs.
    measured: tuple[Symbol, ...]
    iteration: Symbol = field(repr=False)
    #: How many iterations have run.
    trip_count: Symbol = field(repr=False)

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return (self.body,)

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return (self.trip_count, *(size.final for size in self.carried_sizes), *self.measured)

    @property
    def varying(self) -> frozenset[Symbol]:
        """The symbols that it gives new values before each iteration."""
        return frozenset([self.iteration, *(size.current for size in self.carried_sizes)])

    def find_symbols(self) -> frozenset[Symbol]:
        return super().find_symbols() - self.varying

    def interpret(self, interpreter: Interpreter, *inputs: Array) -> Sequence[Array]:
        state, captures = list(inputs[: self.carried]), inputs[self.carried :]
        stacks: list[list[Array]] = [[] for _ in self.results[self.carried :]]
        current = [size.current for size in self.carried_sizes]
        _assign(interpreter, current, [size.initial for size in self.carried_sizes])
        _assign(interpreter, self.measured, [0] * len(self.measured))
        for iteration in count():
            interpreter.sizes[self.iteration] = interpreter.sizes[self.trip_count] = iteration
            is_over = self.limit is not None and iteration >= interpreter.evaluate(self.limit)
            if is_over or not interpreter.evaluate(self.condition):
                break
            results = interpreter.run(self.body, [*state, *captures])
            state = results[: self.carried]
            for stack, element in zip(stacks, results[self.carried :], strict=True):
                if stack and stack[0].shape != element.shape:
                    raise InputError(f"A loop stacks tensors of the shapes {stack[0].shape} and {element.shape}.")
                stack.append(element)
            _assign(interpreter, [*current, *self.measured], self.body.exports)
        _assign(interpreter, [size.final for size in self.carried_sizes], [symbol.size for symbol in current])
        shapes = [tuple(map(interpreter.evaluate, type.shape)) for type in self.results[self.carried :]]
        return [*state, *(np.reshape(stack, shape) for stack, shape in zip(stacks, shapes, strict=True))]


def _assign(interpreter: Interpreter, symbols: Sequence[Symbol], sizes: Sequence[Size]) -> None:
    """All at once: one of the sizes may be in terms of another of the symbols."""
    interpreter.sizes.update(zip(symbols, [interpreter.evaluate(size) for size in sizes], strict=True))


#: Operations whose arithmetic on sizes cannot overflow into a wrong answer, whatever the data.
_EXACT_TESTS = ("equal", "not", "and", "or", "xor")
_MAX_TEST_DEPTH = 6


def as_condition(x: Tensor) -> Size:
    """1 if the one element of a bool tensor is true, and 0 if not."""
    if x.dtype is not BOOL or (isinstance(x.count, int) and x.count != 1):
        raise ModelError(f"needs a condition of one bool, but got {x.type}")
    require_equal(x.count, 1, "needs a condition of one element, but got {0}")
    if _tests_inputs(x, _MAX_TEST_DEPTH):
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
        """The result, if it needs no branch. Sizes that a branch selects then stay symbolic."""
        if a is b and a not in own:
            return a
        if a.shape != b.shape or a.dtype.is_float or (first := sizes_in(a)) is None or (second := sizes_in(b)) is None:
            return None
        if symbols_of(*first.flat, *second.flat) & inner or a.dtype.is_storage or a.dtype is UINT64:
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


#: No loop lives to reach this, and below it a counter's arithmetic cannot overflow 64 bits.
MAX_TRIP_COUNT = 2**48
_MAX_STRIDE = 2**12


Carried = TypeVar("Carried", covariant=True)


class Iteration(NamedTuple, Generic[Carried]):
    #: The loop-carried values for the next iteration.
    following: Sequence[Carried]
    #: One element of each scan output.
    elements: Sequence[Tensor] = ()
    #: 1 or 0: whether another iteration may run.
    keep_going: Size = 1


#: Builds an iteration, given its number and the carried tensors. It may be called several times.
Step: TypeAlias = Callable[[Size, list[Tensor]], Iteration[Tensor]]


@dataclass
class LoopVariance:
    """What is known to vary among the carried tensors, by index. Reusing it saves nested loops their retries."""

    #: The index and the axis of each size that changes.
    axes: set[tuple[int, int]] = field(default_factory=set)
    #: Integer scalars that are not induction variables.
    data: set[int] = field(default_factory=set)


def loop(
    step: Step, initial: Sequence[Tensor], limit: Size | None, condition: Size = 1, variance: LoopVariance | None = None
) -> tuple[list[Tensor], list[Tensor]]:
    """The loop-carried tensors after the last iteration, and the scan outputs. `condition` is 1 if the first may run.

    The body is built speculatively: no size varies, and each integer scalar is an induction variable, which the host
    program keeps with no dispatch. It is rebuilt with fewer assumptions until all of them hold.
    """
    if limit == 1 and condition == 1:
        only = step(0, list(initial))
        return list(only.following), [unsqueeze(element, 0) for element in only.elements]
    variance = variance or LoopVariance()
    while not (attempt := _Speculation(step, initial, limit, variance)).holds(variance):
        discard(attempt.body)
    return attempt.finish(limit, condition)


class _Speculation:
    def __init__(self, step: Step, initial: Sequence[Tensor], limit: Size | None, variance: LoopVariance) -> None:
        self.initial = initial
        self.iteration = Symbol("iteration", below=MAX_TRIP_COUNT if limit is None else limit, guess=0)
        self.counters = {
            index: _carried("counter", start, lowest=-(2**62), below=2**62)
            for index, x in enumerate(initial)
            if index not in variance.data and (start := _as_counter(x)) is not None
        }
        self.axes = {
            (index, axis): _carried("carried", size)
            for index, x in enumerate(initial)
            for axis, size in enumerate(x.shape)
            if (index, axis) in variance.axes
        }
        self.tensor_indices = [index for index in range(len(initial)) if index not in self.counters]
        self.body = Graph(Tensor(self._type(index, "current")) for index in self.tensor_indices)
        with open_body(self.body):
            self.result = step(self.iteration.size, self._state(self.body.inputs, "current"))

    def holds(self, variance: LoopVariance) -> bool:
        """Whether the body varies no more than was assumed. If it does, `variance` grows."""
        before = len(variance.axes), len(variance.data)
        for index, (first, following) in enumerate(zip(self.initial, self.result.following, strict=True)):
            if first.dtype is not following.dtype:
                raise ModelError(f"carries a tensor that starts as {first.type} and then becomes {following.type}")
            if first.rank != following.rank:
                raise UnsupportedError(f"carries a tensor whose rank changes, from {first.rank} to {following.rank}")
            variance.axes |= {(index, axis) for axis, size in enumerate(first.shape) if size != following.shape[axis]}
            if index in self.counters:
                value = _as_counter(following)
                stride = None if value is None else value - self.counters[index].current.size
                if not isinstance(stride, int) or abs(stride) > (_MAX_STRIDE if first.dtype is INT64 else 1):
                    variance.data.add(index)
        return before == (len(variance.axes), len(variance.data))

    def finish(self, limit: Size | None, condition: Size) -> tuple[list[Tensor], list[Tensor]]:
        body, result = self.body, self.result
        carried = [(size, result.following[index].shape[axis]) for (index, axis), size in self.axes.items()]
        carried += [(size, _counter_in(result.following[index])) for index, size in self.counters.items()]
        trip_count = Symbol("trip_count", guess=64 if limit is None else min(sizes.guess(limit), 1024))
        count = trip_count.size
        if result.keep_going != 1:
            carried.append((_carried("keep_going", condition, below=2), result.keep_going))
            condition = carried[-1][0].current.size
        elif limit is not None:
            count = condition * sizes.maximum(limit, 0)

        inner = defined_in(body) | {self.iteration, *(size.current for size, _ in carried)}
        unknown = (size for x in result.elements for size in x.shape if symbols_of(size) & inner)
        measured = {size: Symbol("measured", guess=sizes.guess(size)) for size in unknown}
        stacks = [
            TensorType(x.dtype, (count, *(measured[size].size if size in measured else size for size in x.shape)))
            for x in result.elements
        ]
        body.outputs = [*(result.following[index] for index in self.tensor_indices), *result.elements]
        body.exports = [*(following for _, following in carried), *measured]
        captures = close(body)
        operator = Loop(
            results=(*(self._type(index, "final") for index in self.tensor_indices), *stacks),
            limit=limit,
            condition=condition,
            body=body,
            carried=len(self.tensor_indices),
            carried_sizes=tuple(size for size, _ in carried),
            measured=tuple(measured.values()),
            iteration=self.iteration,
            trip_count=trip_count,
        )
        results = add_node(operator, *(self.initial[index] for index in self.tensor_indices), *captures).outputs
        return self._state(results, "final"), results[len(self.tensor_indices) :]

    def _type(self, index: int, moment: str) -> TensorType:
        x = self.initial[index]
        changing = {axis: getattr(size, moment).size for (owner, axis), size in self.axes.items() if owner == index}
        return TensorType(x.dtype, tuple(changing.get(axis, size) for axis, size in enumerate(x.shape)))

    def _state(self, tensors: Sequence[Tensor], moment: str) -> list[Tensor]:
        """All that is carried, given the part that is not counters."""
        rest = iter(tensors)
        return [
            from_sizes([getattr(self.counters[index], moment).size], x.shape, x.dtype)
            if index in self.counters
            else next(rest)
            for index, x in enumerate(self.initial)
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
