"""`If`, `Case` and `While`, as ONNX's `If` and `Loop`.

TensorFlow has only the general loop, which passes even its weights from one iteration to the next. Here invariants
become captures, induction variables become functions of the iteration, tests of those become a trip count, and lists
that are only written become scan outputs. A recurrent layer is then the counted loop that the passes expect.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce

import numpy as np
import tensorflow as tf

from tensorkiln.errors import UnsupportedError
from tensorkiln.frontends.tensorflow.flat_graph import Body, FlatGraph, TfNode, Value, handler, placeholder
from tensorkiln.frontends.tensorflow.tensor_lists import NoScanError, ScanOutput, TensorList, pad_rows, whole

Branch = Callable[[], list[Value]]


@handler("If", "StatelessIf")
def conditional(node: TfNode, condition: Value, *arguments: Value) -> list[Value]:
    then, otherwise = (partial(node.call, node.function(name), arguments) for name in ("then_branch", "else_branch"))
    return _branch(node.flat, condition, then, otherwise, arguments)


@handler("Case", "StatelessCase")
def case(node: TfNode, index: Value, *arguments: Value) -> list[Value]:
    """An index out of range takes the last branch."""
    branches = [partial(node.call, function.name, arguments) for function in node.attributes["branches"].list.func]

    def from_branch(number: int) -> list[Value]:
        if number == len(branches) - 1:
            return branches[number]()
        is_chosen = np.asarray(index == number) if isinstance(index, np.ndarray) else tf.equal(index, number)
        return _branch(node.flat, is_chosen, branches[number], partial(from_branch, number + 1), arguments)

    return from_branch(0)


def _branch(
    flat: FlatGraph, condition: Value, then: Branch, otherwise: Branch, arguments: Sequence[Value]
) -> list[Value]:
    if isinstance(condition, np.ndarray):
        return then() if condition.all() else otherwise()
    pairs = list(zip(then(), otherwise(), strict=True))
    merged = {place: _as_tensors(flat, *pair) for place, pair in enumerate(pairs) if pair[0] is not pair[1]}
    outputs = {
        place: placeholder(a.dtype, a.shape.most_specific_compatible_shape(b.shape)) for place, (a, b) in merged.items()
    }
    flat.direct(
        "If",
        [tf.cast(condition, tf.bool)],
        list(outputs.values()),
        _tensors_in(arguments),
        then_branch=Body([], [a for a, _ in merged.values()]),
        else_branch=Body([], [b for _, b in merged.values()]),
    )
    return [_like(first, outputs[place]) if place in outputs else first for place, (first, _) in enumerate(pairs)]


def _as_tensors(flat: FlatGraph, a: Value, b: Value) -> tuple[tf.Tensor, tf.Tensor]:
    if not isinstance(a, TensorList | ScanOutput):
        return flat.tensor(a), flat.tensor(b)
    written = [items.data for items in (whole(a), whole(b)) if items.data is not None]
    # A list that is still empty has elements like the other's, if their shape can be had outside that branch.
    shape = written[0].shape[1:] if written else tf.TensorShape(None)
    element_shape = shape.as_list() if shape.is_fully_defined() else None
    return whole(a).stacked(element_shape), whole(b).stacked(element_shape)


@handler("While", "StatelessWhile")
def while_loop(node: TfNode, *initial: Value) -> list[Value]:
    state = list(initial)
    varying = [place for place in range(len(state)) if place not in node.passed_through(node.function("body"))]
    scans = {place for place in varying if isinstance(state[place], TensorList) and state[place].data is None}
    while True:
        try:
            return _Loop(node, state, varying, scans).finish()
        except NoScanError as error:
            if error.scan.place not in scans:
                raise
            scans.remove(place := error.scan.place)
            # An iteration on the initial values is dead code, but for the shape of what it writes.
            if (written := node.call(node.function("body"), state)[place].data) is not None:
                state[place] = TensorList.of(state[place].stacked(_element_shape(written)))


class _Loop:
    def __init__(self, node: TfNode, initial: Sequence[Value], varying: Sequence[int], scans: set[int]) -> None:
        self._node, self._flat, self._initial, self._scans = node, node.flat, initial, sorted(scans)
        self._starts = {place: _as_tensor(node.flat, initial[place]) for place in varying if place not in scans}
        self._current = {place: placeholder(x.dtype, self._shape(place)) for place, x in self._starts.items()}
        self._inside = [
            ScanOutput(place) if place in scans else _like(value, self._current.get(place))
            for place, value in enumerate(initial)
        ]
        self._following = node.call(node.function("body"), self._inside)
        #: The stride of each induction variable.
        self._strides = {
            place: stride for place, x in self._current.items() if (stride := _stride(x, self._following[place]))
        }

    def finish(self) -> list[Value]:
        flat, carried = self._flat, [place for place in self._current if place not in self._strides]
        iteration = placeholder(tf.int64, [], "iteration")
        limit = self._trip_count()
        scans = [self._checked_scan(place) for place in self._scans]
        if limit is None:
            first, again = self._test(self._initial), self._test(self._following)
        else:
            first, again = None, tf.constant(True)
        # A scan output of ones counts the iterations.
        elements: list[tf.Tensor] = [
            *(scan.element for scan in scans),
            *([] if limit is not None else [tf.constant(1)]),
        ]
        finals = {place: placeholder(self._current[place].dtype, self._current[place].shape) for place in carried}
        stacks = [placeholder(x.dtype, tf.TensorShape([None]).concatenate(x.shape)) for x in elements]
        for place in self._strides:
            flat.direct("Identity", [self._counter(place, iteration)], [self._current[place]])
        body = Body(
            [iteration, placeholder(tf.bool, [], "keep_going"), *(self._current[place] for place in carried)],
            [again, *(_as_tensor(flat, self._following[place]) for place in carried), *elements],
        )
        inputs = [None if limit is None else tf.cast(limit, tf.int64), first, *(self._starts[x] for x in carried)]
        flat.direct("Loop", inputs, [*finals.values(), *stacks], _tensors_in(self._initial), body=body)

        count = tf.shape(stacks[-1])[0] if limit is None else tf.cast(limit, tf.int32)
        finals |= {place: self._counter(place, count) for place in self._strides}
        results = [_like(value, finals.get(place)) for place, value in enumerate(self._initial)]
        for scan, stack in zip(scans, stacks, strict=False):
            results[scan.place] = TensorList.of(self._placed(scan, stack, count))
        return results

    def _shape(self, place: int) -> tf.TensorShape:
        """The loop's shape invariant. Ranks never change, and a list may grow."""
        start, declared = self._starts[place].shape, self._node.attributes["output_shapes"].list.shape
        if isinstance(self._initial[place], TensorList):
            return tf.TensorShape([None]).concatenate(start[1:])
        shape = tf.TensorShape(declared[place]) if place < len(declared) else tf.TensorShape(None)
        return tf.TensorShape([None] * start.rank) if shape.rank is None and start.rank is not None else shape

    def _test(self, state: Sequence[Value]) -> tf.Tensor:
        (holds,) = self._node.call(self._node.function("cond"), state)
        return tf.cast(self._flat.tensor(holds), tf.bool)

    def _counter(self, place: int, iterations: tf.Tensor) -> tf.Tensor:
        start = self._starts[place]
        return start + tf.cast(iterations, start.dtype) * self._strides[place]

    def _trip_count(self) -> tf.Tensor | None:
        """If the condition is only that some counters stay below invariant bounds."""
        counts = []
        for test in _conjuncts(self._test(self._inside)):
            if tf.get_static_value(test):
                continue
            if test.op.type not in ("Less", "LessEqual") or not self._is_invariant(bound := test.op.inputs[1]):
                return None
            if (place := self._place_of(test.op.inputs[0])) is None or self._strides[place] != 1:
                return None
            counts.append(tf.cast(bound - self._starts[place], tf.int64) + int(test.op.type == "LessEqual"))
        return tf.maximum(reduce(tf.minimum, counts), 0) if counts else None

    def _place_of(self, counter: tf.Tensor | None) -> int | None:
        return next((place for place in self._strides if self._current[place] is counter), None)

    def _is_invariant(self, tensor: tf.Tensor) -> bool:
        upstream = self._flat.upstream([tensor])
        return not any(x.name in upstream for x in self._current.values())

    def _checked_scan(self, place: int) -> ScanOutput:
        """Its elements must be written in a row, or all to one place."""
        scan = self._following[place]
        if not isinstance(scan, ScanOutput) or scan.place != place or scan.element is None:
            raise NoScanError(ScanOutput(place))
        counter = self._place_of(scan.index)
        is_in_a_row = scan.index is None or (counter is not None and abs(self._strides[counter]) == 1)
        if not is_in_a_row and tf.get_static_value(scan.index) is None:
            raise NoScanError(scan)
        return scan

    def _placed(self, scan: ScanOutput, rows: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        """The list after the loop."""
        length = self._initial[scan.place].length
        if scan.index is None:
            first = length
        elif (counter := self._place_of(scan.index)) is None:
            first, rows, count = scan.index, rows[-1:], tf.minimum(count, 1)
        elif self._strides[counter] == 1:
            first = self._starts[counter]
        else:
            first, rows = self._starts[counter] - count + 1, tf.reverse(rows, [0])
        return pad_rows(rows, first, length - first - count)


def _stride(current: tf.Tensor, following: Value) -> int | None:
    is_scalar = current.dtype in (tf.int32, tf.int64) and current.shape.rank == 0
    if not is_scalar or not isinstance(following, tf.Tensor) or following.op.type not in ("Add", "AddV2", "Sub"):
        return None
    base, step = following.op.inputs
    if base is not current or (stride := tf.get_static_value(step)) is None:
        return None
    return -int(stride) if following.op.type == "Sub" else int(stride)


def _conjuncts(test: tf.Tensor) -> Iterator[tf.Tensor]:
    if test.op.type == "LogicalAnd":
        for operand in test.op.inputs:
            yield from _conjuncts(operand)
    else:
        yield test


def _element_shape(data: tf.Tensor) -> Value:
    return data.shape[1:].as_list() if data.shape[1:].is_fully_defined() else tf.shape(data)[1:]


def _as_tensor(flat: FlatGraph, value: Value) -> tf.Tensor:
    if isinstance(value, ScanOutput):
        raise UnsupportedError("moves a TensorArray from one of its variables to another")
    return value.stacked() if isinstance(value, TensorList) else flat.tensor(value)


def _like(value: Value, tensor: tf.Tensor | None) -> Value:
    """The tensor, as a list if the value is one. Without a tensor, the value itself."""
    if tensor is None:
        return value
    return TensorList.of(tensor) if isinstance(value, TensorList) else tensor


def _tensors_in(values: Sequence[Value]) -> list[tf.Tensor]:
    parts = (x for value in values for x in ((value.data, value.length) if isinstance(value, TensorList) else [value]))
    return [x for x in parts if isinstance(x, tf.Tensor)]
