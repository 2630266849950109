"""The `If` and `Loop` operators, which `ops.control.builders` adds to a graph.

A body gets every tensor as an input, and sees the symbols around it. Its own symbols are gone when it ends: a size
leaves it through `Graph.exports`, and is known outside by a fresh symbol that the operator defines.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple, Self

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.graph import Graph, Interpreter, Operator, TensorType
from tensorkiln.ops.control.bodies import with_sizes
from tensorkiln.sizes import Size, Symbol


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
    turns: Symbol = field(repr=False)

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return (self.body,)

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return (self.turns, *(size.final for size in self.carried_sizes), *self.measured)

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
            interpreter.sizes[self.iteration] = interpreter.sizes[self.turns] = iteration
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
