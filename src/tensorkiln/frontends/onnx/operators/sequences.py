"""Sequences and optionals."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, FLOAT32, INT64
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.onnx.control.containers import (
    DynamicSequence,
    OptionalValue,
    StaticSequence,
    TensorSequence,
    Value,
    packing_axis,
)
from tensorkiln.frontends.onnx.control.loops import MAX_UNROLLED, repeat, specialize_on_inputs
from tensorkiln.frontends.onnx.node import SourceNode, require_rank
from tensorkiln.frontends.onnx.registry import converter
from tensorkiln.graph import Graph, Tensor
from tensorkiln.ops.control.bodies import discard, open_body
from tensorkiln.ops.control.if_loop import Iteration
from tensorkiln.ops.reduction import Combiner
from tensorkiln.sizes import Size, Symbol

_RAGGED_LIMIT = (
    "Where the length or the position is known only at run time, the tensors may differ along one axis only."
)


@converter("SequenceEmpty")
def sequence_empty(node: SourceNode) -> StaticSequence:
    return StaticSequence(node.dtype("dtype", FLOAT32))


@converter("SequenceConstruct")
def sequence_construct(node: SourceNode, first: Tensor, *others: Tensor) -> StaticSequence:
    return StaticSequence(first.dtype, (first, *(_item(x, first) for x in others)))


@converter("SequenceLength", takes_any_value=True)
def sequence_length(node: SourceNode, sequence: Value) -> Tensor:
    return ops.from_sizes([_sequence(sequence).length], ())


@converter("SequenceAt", takes_any_value=True, limits=_RAGGED_LIMIT)
def sequence_at(node: SourceNode, sequence: Value, position: Value) -> Tensor:
    return _at(*_locate(node, _sequence(sequence), position))


@converter("SequenceInsert", takes_any_value=True, limits=_RAGGED_LIMIT)
def sequence_insert(node: SourceNode, sequence: Value, item: Value, position: Value | None = None) -> TensorSequence:
    sequence = _sequence(sequence)
    item = _item(item, sequence)
    sequence, index = (sequence, sequence.length) if position is None else _locate(node, sequence, position, item)
    return _replacing(sequence, index, index, item)


@converter("SequenceErase", takes_any_value=True, limits=_RAGGED_LIMIT)
def sequence_erase(node: SourceNode, sequence: Value, position: Value | None = None) -> TensorSequence:
    sequence, index = _locate(node, _sequence(sequence), position or ops.constant(-1))
    return _replacing(sequence, index, index + 1, None)


@converter("SplitToSequence", ignorable=["keepdims"])
def split_to_sequence(node: SourceNode, x: Tensor, split: Tensor | None = None) -> TensorSequence:
    axis = node.axis(x.rank, default=0)
    whole = x.shape[axis]
    if split is None and not node.flag("keepdims", True):
        stacked = DynamicSequence(ops.move_axis(x, axis, 0))
        if isinstance(whole, int) and _is_short(whole):
            return StaticSequence(x.dtype, tuple(map(stacked.at, range(whole))))
        return stacked

    lengths = _split_lengths(split or ops.constant(1), whole)
    if not _is_short(lengths.count):
        return DynamicSequence(x, axis, lengths)
    counts = [sizes.maximum(count, 0) for count in ops.as_sizes(lengths)]
    starts = [0, *accumulate(counts)]
    return StaticSequence(x.dtype, tuple(ops.narrow(x, axis, *piece) for piece in zip(starts, counts, strict=False)))


def _split_lengths(split: Tensor, whole: Size) -> Tensor:
    require_rank(split, "sizes", 0, 1)
    split = ops.cast(split, INT64)
    if split.rank == 0:
        (chunk,) = ops.as_sizes(split)
        ops.require(sizes.less(0, chunk), "needs pieces of a positive size, but got {0}", chunk)
        chunk = sizes.maximum(chunk, 1)
        return ops.minimum(ops.subtract(whole, ops.multiply(ops.iota(sizes.ceil_divide(whole, chunk)), chunk)), chunk)
    if _is_short(split.count):
        lengths = ops.as_sizes(split)
        total, least, most = sizes.total(lengths), sizes.minimum(0, *lengths), sizes.maximum(0, *lengths)
    else:
        combiners: list[Combiner] = ["add", "minimum", "maximum"]
        (total,), (least,), (most,) = (ops.as_sizes(ops.reduce(combiner, split, [0])) for combiner in combiners)
    ops.require(sizes.at_most(most, whole), "cannot split a piece of size {0} off an axis of size {1}", most, whole)
    ops.require(sizes.at_most(0, least), "cannot split off a piece of size {0}", least)
    ops.require(sizes.equals(total, whole), "needs pieces that add up to {1}, but they add up to {0}", total, whole)
    return split


@converter("ConcatFromSequence", takes_any_value=True)
def concat_from_sequence(node: SourceNode, sequence: Value) -> Tensor:
    sequence, is_new = _sequence(sequence), node.flag("new_axis")
    ops.require(sizes.less(0, sequence.length), "cannot join an empty sequence")
    axis = node.axis(len(sequence.shapes[0]) + is_new)
    if isinstance(sequence, StaticSequence):
        return (ops.stack if is_new else ops.concat)(sequence.items, axis)
    return ops.move_axis(sequence.packed(None).data, 0, axis) if is_new else sequence.concatenated(axis)


@converter("SequenceMap", takes_any_value=True, limits=_RAGGED_LIMIT)
def sequence_map(node: SourceNode, first: Value, *others: Value) -> list[Value]:
    body, length = node.graph("body"), _sequence(first).length
    inputs = [x if isinstance(x, Tensor) else _sequence(x) for x in (first, *others)]
    for x in inputs:
        if not isinstance(x, Tensor):
            ops.require_equal(x.length, length, "needs sequences of one length, but got {0} and {1}")

    def results_at(position: Size) -> list[Tensor]:
        with node.scope.context.control.in_iteration(position):
            results = node.run_graph(body, [x if isinstance(x, Tensor) else _at(x, position) for x in inputs])
        return [_item(result, result) for result in results]

    if isinstance(length, int):
        rows = [results_at(position) for position in range(length)]
        empty = [StaticSequence(FLOAT32) for _ in body.output]
        return [StaticSequence(column[0].dtype, column) for column in zip(*rows, strict=True)] or [*empty]

    def step(position: Size, lists: Sequence[Value]) -> Iteration[Value]:
        pairs = zip(map(_sequence, lists), results_at(position), strict=True)
        return Iteration([_replacing(sequence, sequence.length, sequence.length, item) for sequence, item in pairs])

    with open_body(Graph()) as probe:
        empty = [StaticSequence(result.dtype) for result in results_at(Symbol("position").size)]
    discard(probe)
    return repeat(node, step, empty, length)


@converter("Optional", takes_any_value=True, ignorable=["type"])
def optional(node: SourceNode, content: Value | None = None) -> Value:
    return OptionalValue() if content is None else content


@converter("OptionalHasElement", takes_any_value=True, ignorable=["value"])
def optional_has_element(node: SourceNode, value: Value | None = None) -> Tensor:
    return ops.from_sizes([value.is_present if isinstance(value, OptionalValue) else int(value is not None)], (), BOOL)


@converter("OptionalGetElement", takes_any_value=True)
def optional_get_element(node: SourceNode, value: Value) -> Value:
    if not isinstance(value, OptionalValue):
        return value
    ops.require(value.is_present, "reads an optional that is empty")
    assert value.content is not None
    return value.content


def _sequence(value: Value) -> TensorSequence:
    if not isinstance(value, StaticSequence | DynamicSequence):
        raise ModelError(f"needs a sequence, but got {value.type if isinstance(value, Tensor) else 'an optional'}")
    return value


def _item(value: Value, like: Tensor | TensorSequence) -> Tensor:
    if not isinstance(value, Tensor):
        raise UnsupportedError("needs a sequence of sequences or of optionals")
    if value.dtype is not like.dtype:
        raise ModelError(f"puts {value.dtype} into a sequence of {like.dtype}")
    return value


def _is_short(length: Size) -> bool:
    return isinstance(length, int) and length <= MAX_UNROLLED


def _locate(
    node: SourceNode, sequence: TensorSequence, position: Value, inserted: Tensor | None = None
) -> tuple[TensorSequence, Size]:
    """The sequence in a form that can be used at the position, and that position, counted from the front."""
    if not isinstance(position, Tensor) or not position.dtype.is_integer or position.count != 1:
        raise ModelError("needs a position of one integer")
    (given,), length = ops.as_sizes(position), sequence.length
    last = length if inserted else length - 1
    fits = sizes.at_most(-length, given) * sizes.at_most(given, last)
    ops.require(fits, "got the position {0} in a sequence of {1}", given, length)
    if length == 0:
        ops.require(int(inserted is not None), "needs a sequence that is not empty")
        return sequence, 0
    index = given + sizes.less(given, 0) * length
    if isinstance(sequence, StaticSequence) and not isinstance(index, int):
        try:
            extended = StaticSequence(sequence.dtype, (*sequence.items, *filter(None, [inserted])))
            sequence = sequence.packed(packing_axis(extended.ragged_axes))
        except UnsupportedError:
            specialize_on_inputs(node, position)
            raise
    return sequence, index


def _at(sequence: TensorSequence, index: Size) -> Tensor:
    if isinstance(sequence, StaticSequence) and isinstance(index, int):
        return sequence.items[index]
    return sequence.packed(packing_axis(sequence.ragged_axes)).at(index)


def _replacing(sequence: TensorSequence, start: Size, stop: Size, item: Tensor | None) -> TensorSequence:
    if isinstance(sequence, DynamicSequence):
        return sequence.replacing(start, stop, item)
    assert isinstance(start, int)
    assert isinstance(stop, int)
    return StaticSequence(sequence.dtype, (*sequence.items[:start], *filter(None, [item]), *sequence.items[stop:]))
