"""Sequences and optionals."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, FLOAT32, INT64
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.onnx.control.containers import Joined, Listed, Maybe, TensorSequence, Value, joining_axis
from tensorkiln.frontends.onnx.control.loops import MOST_UNROLLED, demand_settings, repeat
from tensorkiln.frontends.onnx.node import SourceNode, require_rank
from tensorkiln.frontends.onnx.registry import converter
from tensorkiln.graph import Graph, Tensor
from tensorkiln.ops.control.bodies import discard, drafting
from tensorkiln.ops.control.builders import Turn
from tensorkiln.ops.reduction import Combiner
from tensorkiln.sizes import Size, Symbol

_EVEN = "Where the length or the position is known only at run time, the tensors may differ along one axis only."


@converter("SequenceEmpty")
def sequence_empty(node: SourceNode) -> Listed:
    return Listed(node.dtype("dtype", FLOAT32))


@converter("SequenceConstruct")
def sequence_construct(node: SourceNode, first: Tensor, *others: Tensor) -> Listed:
    return Listed(first.dtype, (first, *(_item(x, first) for x in others)))


@converter("SequenceLength", takes_any_value=True)
def sequence_length(node: SourceNode, sequence: Value) -> Tensor:
    return ops.from_sizes([_sequence(sequence).length], ())


@converter("SequenceAt", takes_any_value=True, limits=_EVEN)
def sequence_at(node: SourceNode, sequence: Value, position: Value) -> Tensor:
    return _at(*_locate(node, _sequence(sequence), position))


@converter("SequenceInsert", takes_any_value=True, limits=_EVEN)
def sequence_insert(node: SourceNode, sequence: Value, item: Value, position: Value | None = None) -> TensorSequence:
    sequence = _sequence(sequence)
    item = _item(item, sequence)
    sequence, place = (sequence, sequence.length) if position is None else _locate(node, sequence, position, item)
    return _replacing(sequence, place, place, item)


@converter("SequenceErase", takes_any_value=True, limits=_EVEN)
def sequence_erase(node: SourceNode, sequence: Value, position: Value | None = None) -> TensorSequence:
    sequence, place = _locate(node, _sequence(sequence), position or ops.constant(-1))
    return _replacing(sequence, place, place + 1, None)


@converter("SplitToSequence", harmless=["keepdims"])
def split_to_sequence(node: SourceNode, x: Tensor, split: Tensor | None = None) -> TensorSequence:
    axis = node.axis(x.rank, default=0)
    whole = x.shape[axis]
    if split is None and not node.flag("keepdims", True):
        stacked = Joined(ops.move_axis(x, axis, 0))
        if isinstance(whole, int) and _is_short(whole):
            return Listed(x.dtype, tuple(map(stacked.at, range(whole))))
        return stacked

    lengths = _split_lengths(split or ops.constant(1), whole)
    if not _is_short(lengths.count):
        return Joined(x, axis, lengths)
    counts = [sizes.maximum(count, 0) for count in ops.as_sizes(lengths)]
    starts = [0, *accumulate(counts)]
    return Listed(x.dtype, tuple(ops.narrow(x, axis, *piece) for piece in zip(starts, counts, strict=False)))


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
        ways: list[Combiner] = ["add", "minimum", "maximum"]
        (total,), (least,), (most,) = (ops.as_sizes(ops.reduce(way, split, [0])) for way in ways)
    ops.require(sizes.at_most(most, whole), "cannot split a piece of size {0} off an axis of size {1}", most, whole)
    ops.require(sizes.at_most(0, least), "cannot split off a piece of size {0}", least)
    ops.require(sizes.equals(total, whole), "needs pieces that add up to {1}, but they add up to {0}", total, whole)
    return split


@converter("ConcatFromSequence", takes_any_value=True)
def concat_from_sequence(node: SourceNode, sequence: Value) -> Tensor:
    sequence, is_new = _sequence(sequence), node.flag("new_axis")
    ops.require(sizes.less(0, sequence.length), "cannot join an empty sequence")
    axis = node.axis(len(sequence.shapes[0]) + is_new)
    if isinstance(sequence, Listed):
        return (ops.stack if is_new else ops.concat)(sequence.items, axis)
    return ops.move_axis(sequence.joined(None).data, 0, axis) if is_new else sequence.concatenated(axis)


@converter("SequenceMap", takes_any_value=True, limits=_EVEN)
def sequence_map(node: SourceNode, first: Value, *others: Value) -> list[Value]:
    body, length = node.graph("body"), _sequence(first).length
    inputs = [x if isinstance(x, Tensor) else _sequence(x) for x in (first, *others)]
    for x in inputs:
        if not isinstance(x, Tensor):
            ops.require_equal(x.length, length, "needs sequences of one length, but got {0} and {1}")

    def results_at(position: Size) -> list[Tensor]:
        with node.scope.model.paths.in_turn(position):
            results = node.run_graph(body, [x if isinstance(x, Tensor) else _at(x, position) for x in inputs])
        return [_item(result, result) for result in results]

    if isinstance(length, int):
        rows = [results_at(position) for position in range(length)]
        empty = [Listed(FLOAT32) for _ in body.output]
        return [Listed(column[0].dtype, column) for column in zip(*rows, strict=True)] or [*empty]

    def step(position: Size, lists: Sequence[Value]) -> Turn[Value]:
        pairs = zip(map(_sequence, lists), results_at(position), strict=True)
        return Turn([_replacing(sequence, sequence.length, sequence.length, item) for sequence, item in pairs])

    with drafting(Graph()) as probe:
        empty = [Listed(result.dtype) for result in results_at(Symbol("position").size)]
    discard(probe)
    return repeat(node, step, empty, length)


@converter("Optional", takes_any_value=True, harmless=["type"])
def optional(node: SourceNode, content: Value | None = None) -> Value:
    return Maybe() if content is None else content


@converter("OptionalHasElement", takes_any_value=True, harmless=["value"])
def optional_has_element(node: SourceNode, value: Value | None = None) -> Tensor:
    return ops.from_sizes([value.is_present if isinstance(value, Maybe) else int(value is not None)], (), BOOL)


@converter("OptionalGetElement", takes_any_value=True)
def optional_get_element(node: SourceNode, value: Value) -> Value:
    if not isinstance(value, Maybe):
        return value
    ops.require(value.is_present, "reads an optional that is empty")
    assert value.content is not None
    return value.content


def _sequence(value: Value) -> TensorSequence:
    if not isinstance(value, Listed | Joined):
        raise ModelError(f"needs a sequence, but got {value.type if isinstance(value, Tensor) else 'an optional'}")
    return value


def _item(value: Value, like: Tensor | TensorSequence) -> Tensor:
    if not isinstance(value, Tensor):
        raise UnsupportedError("needs a sequence of sequences or of optionals")
    if value.dtype is not like.dtype:
        raise ModelError(f"puts {value.dtype} into a sequence of {like.dtype}")
    return value


def _is_short(length: Size) -> bool:
    return isinstance(length, int) and length <= MOST_UNROLLED


def _locate(
    node: SourceNode, sequence: TensorSequence, position: Value, newcomer: Tensor | None = None
) -> tuple[TensorSequence, Size]:
    """The sequence in a form that can be used at the position, and that position, counted from the front."""
    if not isinstance(position, Tensor) or not position.dtype.is_integer or position.count != 1:
        raise ModelError("needs a position of one integer")
    (given,), length = ops.as_sizes(position), sequence.length
    last = length if newcomer else length - 1
    fits = sizes.at_most(-length, given) * sizes.at_most(given, last)
    ops.require(fits, "got the position {0} in a sequence of {1}", given, length)
    if length == 0:
        ops.require(int(newcomer is not None), "needs a sequence that is not empty")
        return sequence, 0
    place = given + sizes.less(given, 0) * length
    if isinstance(sequence, Listed) and not isinstance(place, int):
        try:
            with_newcomer = Listed(sequence.dtype, (*sequence.items, *filter(None, [newcomer])))
            sequence = sequence.joined(joining_axis(with_newcomer.uneven_axes))
        except UnsupportedError:
            demand_settings(node, position)
            raise
    return sequence, place


def _at(sequence: TensorSequence, place: Size) -> Tensor:
    if isinstance(sequence, Listed) and isinstance(place, int):
        return sequence.items[place]
    return sequence.joined(joining_axis(sequence.uneven_axes)).at(place)


def _replacing(sequence: TensorSequence, start: Size, stop: Size, item: Tensor | None) -> TensorSequence:
    if isinstance(sequence, Joined):
        return sequence.replacing(start, stop, item)
    assert isinstance(start, int)
    assert isinstance(stop, int)
    return Listed(sequence.dtype, (*sequence.items[:start], *filter(None, [item]), *sequence.items[stop:]))
