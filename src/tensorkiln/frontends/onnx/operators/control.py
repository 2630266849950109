"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, INT64, DType
from tensorkiln.errors import ModelError, NeedsValues, UnsupportedError
from tensorkiln.frontends.onnx.control.branches import PendingIf
from tensorkiln.frontends.onnx.control.containers import Value
from tensorkiln.frontends.onnx.control.loops import repeat, specialize_on_inputs
from tensorkiln.frontends.onnx.file.protos import ValueInfoProto
from tensorkiln.frontends.onnx.node import SourceNode, checked_axis
from tensorkiln.frontends.onnx.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.control.if_loop import MAX_TRIP_COUNT, Iteration, as_condition
from tensorkiln.sizes import Size


@converter("If", limits="Where the branches give an output of the model different ranks, only one of them can run.")
def if_(node: SourceNode, condition: Tensor) -> Sequence[Value] | PendingIf:
    then, otherwise = (partial(node.run_graph, node.graph(name), []) for name in ("then_branch", "else_branch"))
    control, holds = node.scope.context.control, as_condition(condition)
    if isinstance(holds := control.assumed.get(holds, holds), int):
        return then() if holds else otherwise()
    pending = PendingIf(control, node.name, holds, (then, otherwise), partial(_is_expected, node, holds))
    if (results := pending.merge()) is not None:
        return results
    specialize_on_inputs(node, condition)
    return pending


def _is_expected(node: SourceNode, condition: Size) -> bool:
    """If it asks whether a size of an input is 1, the model is specialised for each answer."""
    context = node.scope.context
    for size in (symbol.size for symbol in sizes.symbols_of(condition) if symbol in context.has_example):
        if condition in (sizes.equals(size, 1), sizes.differs(size, 1)):
            return context.is_one(size) == (condition == sizes.equals(size, 1))
    return True


@converter("Loop", takes_any_value=True, limits="A carried tensor keeps its rank, unless the count is known and small.")
def loop(node: SourceNode, count: Value | None = None, condition: Value | None = None, *initial: Value) -> list[Value]:
    body = node.graph("body")
    if len(body.input) < 2 or len(body.output) < 1 + len(initial):
        raise ModelError(f"carries {len(initial)} values, which its body does not take and give after the condition")
    count, condition = (None if x is None else _tensor(x) for x in (count, condition))

    def step(iteration: Size, state: Sequence[Value]) -> Iteration[Value]:
        # An iteration runs only if the condition holds.
        own = [_scalar_like(body.input[0], iteration, INT64), _scalar_like(body.input[1], 1, BOOL)]
        keep_going, *results = node.run_graph(body, [*own, *state])
        elements = [_tensor(result) for result in results[len(state) :]]
        return Iteration(results[: len(state)], elements, as_condition(_tensor(keep_going)))

    try:
        return repeat(node, step, initial, _limit(count), 1 if condition is None else as_condition(condition))
    except UnsupportedError as error:
        if count is not None and not isinstance(error, NeedsValues):
            specialize_on_inputs(node, count, *filter(None, [condition]))
        raise


def _limit(count: Tensor | None) -> Size | None:
    if count is None:
        return None
    if not count.dtype.is_integer or count.count != 1:
        raise ModelError(f"needs a count of one integer, but got {count.type}")
    (limit,) = ops.as_sizes(count)
    # PyTorch writes `while` as a count of 2**63 - 1.
    return None if isinstance(limit, int) and limit >= MAX_TRIP_COUNT else limit


def _scalar_like(declared: ValueInfoProto, value: Size, dtype: DType) -> Tensor:
    return ops.from_sizes([value], (1,) * len(declared.type.tensor_type.shape.dim), dtype)


def _tensor(value: Value) -> Tensor:
    if not isinstance(value, Tensor):
        raise ModelError("needs tensors for its count, its condition and what it stacks")
    return value


@converter("Scan")
def scan(node: SourceNode, *inputs: Tensor) -> list[Value]:
    lengths, inputs = (inputs[0], inputs[1:]) if node.opset < 9 else (None, inputs)
    scanned = node.integer("num_scan_inputs")
    if not 1 <= scanned <= len(inputs) or any(x is None for x in inputs):
        raise ModelError(f"scans {scanned} inputs, but has {sum(x is not None for x in inputs)}")
    initial, sources = inputs[:-scanned], inputs[-scanned:]
    if node.opset < 9:
        return _scan_batches(node, lengths, initial, sources)

    axes = _per_tensor(node, "scan_input_axes", scanned)
    sources = tuple(ops.move_axis(x, checked_axis(axis, x.rank), 0) for x, axis in zip(sources, axes, strict=True))
    finals, stacks = _scan(node, initial, sources, _per_tensor(node, "scan_input_directions", scanned))
    axes, directions = (_per_tensor(node, f"scan_output_{what}", len(stacks)) for what in ("axes", "directions"))
    stacks = [ops.flip(x, 0) if is_reversed else x for x, is_reversed in zip(stacks, directions, strict=True)]
    return [*finals, *(ops.move_axis(x, 0, checked_axis(axis, x.rank)) for x, axis in zip(stacks, axes, strict=True))]


def _scan(
    node: SourceNode, initial: Sequence[Tensor], sources: Sequence[Tensor], directions: Sequence[int]
) -> tuple[list[Tensor], list[Tensor]]:
    length = _shared_first_size(sources)

    def step(iteration: Size, state: Sequence[Value]) -> Iteration[Value]:
        positions = (length - 1 - iteration if is_reversed else iteration for is_reversed in directions)
        rows = [ops.index_axis(x, 0, position) for x, position in zip(sources, positions, strict=True)]
        results = [_tensor(x) for x in node.run_graph(node.graph("body"), [*state, *rows])]
        if len(results) < len(state):
            raise ModelError(f"carries {len(state)} tensors, but its body gives {len(results)}")
        return Iteration(results[: len(state)], results[len(state) :])

    results = [_tensor(result) for result in repeat(node, step, initial, length)]
    return results[: len(initial)], results[len(initial) :]


def _scan_batches(
    node: SourceNode, lengths: Tensor | None, initial: Sequence[Tensor], sources: Sequence[Tensor]
) -> list[Value]:
    """Until opset 9, every tensor had a batch axis, and each of its sequences a length of its own."""
    directions = _per_tensor(node, "directions", len(sources))

    def step(member: Size, _: Sequence[Value]) -> Iteration[Value]:
        rows = [ops.index_axis(x, 0, member) for x in sources]
        length = longest = _shared_first_size(rows)
        if lengths is not None:
            (given,) = ops.as_sizes(ops.index_axis(lengths, 0, member))
            ops.require(sizes.within(given, longest + 1), "got the length {0} for a sequence of {1}", given, longest)
            length = sizes.clamp(given, 0, longest)
        rows = [ops.narrow(x, 0, 0, length) for x in rows]
        finals, stacks = _scan(node, [ops.index_axis(x, 0, member) for x in initial], rows, directions)
        padded = (ops.pad_axis(x, 0, 0, longest - length) for x in stacks)
        return Iteration([], [*finals, *padded])

    return repeat(node, step, [], _shared_first_size([*initial, *sources, *filter(None, [lengths])]), role="batches")


def _per_tensor(node: SourceNode, name: str, count: int) -> list[int]:
    if len(values := node.integers(name, [0] * count)) != count:
        raise ModelError(f"needs {count} numbers in '{name}', but has {len(values)}")
    return values


def _shared_first_size(tensors: Sequence[Tensor]) -> Size:
    if not all(x.rank for x in tensors):
        raise ModelError("cannot scan a scalar")
    size = min((x.shape[0] for x in tensors), key=lambda size: not isinstance(size, int))
    for x in tensors:
        ops.require_equal(x.shape[0], size)
    return size
