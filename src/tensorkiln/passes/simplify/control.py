"""Simplification of `If` and `Loop`: inlining, DCE and LICM. The driver applies all other rules inside bodies."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from tensorkiln import ops, sizes
from tensorkiln.dtypes import INT64
from tensorkiln.graph import (
    Graph,
    Node,
    Replacement,
    Tensor,
    TensorType,
    add_node,
    building,
    current_graph,
    in_order,
    rule,
)
from tensorkiln.ops.control.bodies import (
    copy_into,
    copy_nodes,
    defined_in,
    drop_unused_inputs,
    is_rematerializable,
    with_equal_shape,
)
from tensorkiln.ops.control.if_loop import Control, If, Loop
from tensorkiln.ops.matching import inputs_of, only_reader, operator_of, source_of
from tensorkiln.sizes import Size, symbols_of

#: These cannot fail, so they may run although the loop that they came from runs no iteration.
_SPECULATABLE = (
    ops.View,
    ops.Elementwise,
    ops.Cast,
    ops.Concat,
    ops.MatMul,
    ops.Reduce,
    ops.Constant,
    ops.Sizes,
    ops.Iota,
)


@rule(If)
def inline_known_branch(node: Node) -> Replacement:
    operator = operator_of(node, If)
    if not isinstance(operator.condition, int):
        return None
    body = operator.then if operator.condition else operator.otherwise
    copies = {
        inner: with_equal_shape(outer, inner.shape) for inner, outer in zip(body.inputs, node.inputs, strict=True)
    }
    copy_nodes(current_graph(), body.nodes, copies)
    for symbol, size in zip(operator.merged, body.exports, strict=True):
        add_node(ops.ReadSize(symbol), ops.scalar(size, INT64))
    node.remove()
    return [with_equal_shape(copies[x], outer.shape) for x, outer in zip(body.outputs, node.outputs, strict=True)]


@rule(If, Loop)
def drop_unused_captures(node: Node) -> Replacement:
    """Those that no body reads, that come twice, or that have become constants."""
    operator = operator_of(node, Control)
    first = operator.carried if isinstance(operator, Loop) else 0
    captures = node.inputs[first:]
    for body in operator.graphs:
        inner: dict[Tensor, Tensor] = {}
        for outer, own in zip(captures, body.inputs[first:], strict=True):
            twin = inner.get(outer) or (copy_into(body, outer, {}) if is_rematerializable(outer) and own.uses else own)
            if twin is not own and twin.type == own.type:
                own.replace_with(twin)
            inner.setdefault(outer, own if own.uses else twin)
        body.tidy()
    kept = drop_unused_inputs(operator.graphs, captures)
    return None if len(kept) == len(captures) else _rebuilt(node, replace(operator), [*node.inputs[:first], *kept])


@rule(If, Loop)
def sink_views(node: Node) -> Replacement:
    """A captured view would be copied. Inside, it is part of an address. Only a transposed copy pays off in a loop."""
    operator = operator_of(node, Control)
    first = operator.carried if isinstance(operator, Loop) else 0
    kinds = (ops.Slice, ops.Broadcast, ops.Reshape) if isinstance(operator, Loop) else ops.View
    inputs = list(node.inputs)
    for index, outer in enumerate(node.inputs[first:], first):
        if outer.node and isinstance(outer.operator, kinds):
            inputs[index] = source = outer.node.inputs[0]
            for body in operator.graphs:
                own, body.inputs[index] = body.inputs[index], Tensor(source.type, name=source.name)
                with building(body):
                    own.replace_with(with_equal_shape(copy_into(body, outer, {source: body.inputs[index]}), own.shape))
                body.tidy()
    return None if inputs == node.inputs else _rebuilt(node, replace(operator), inputs)


@rule(If)
def drop_unused_results(node: Node) -> Replacement:
    """Those that nothing reads, and those that both branches pass through."""
    operator = operator_of(node, If)
    passed = {
        result: with_equal_shape(outer, result.shape)
        for result, *pair in zip(node.outputs, operator.then.outputs, operator.otherwise.outputs, strict=True)
        for outer, *twins in zip(node.inputs, operator.then.inputs, operator.otherwise.inputs, strict=True)
        if pair == twins and result.uses and symbols_of(*result.shape).isdisjoint(operator.merged)
    }
    gone = {index for index, result in enumerate(node.outputs) if result in passed or not result.uses}
    return {**_without_results(node, operator, node.inputs, gone), **passed} if gone else None


@rule(Loop)
def drop_unused_scan_outputs(node: Node) -> Replacement:
    loop = operator_of(node, Loop)
    gone = {index for index, result in enumerate(node.outputs) if index >= loop.carried and not result.uses}
    # The host program measures sizes as it stacks.
    if not gone or loop.measured:
        return None
    return _without_results(node, loop, node.inputs, gone)


@rule(Loop)
def drop_unused_carries(node: Node) -> Replacement:
    """An invariant carried tensor becomes a capture, and a dead one is removed."""
    loop = operator_of(node, Loop)
    for index in range(loop.carried):
        current, following = loop.body.inputs[index], loop.body.outputs[index]
        is_fixed = current is following and symbols_of(*current.shape).isdisjoint(loop.varying)
        if is_fixed or (not node.outputs[index].uses and not _is_live(loop.body, index)):
            start, final = node.inputs[index], node.outputs[index]
            inputs = _as_capture(node, loop, index)
            results = _without_results(node, replace(loop, carried=loop.carried - 1), inputs, {index})
            return {**results, final: with_equal_shape(start, final.shape)} if is_fixed else results
    return None


@rule(Loop)
def append_to_scan_output(node: Node) -> Replacement:
    """Appending to a carried tensor copies all of it in each iteration. A scan output copies each piece once."""
    loop = operator_of(node, Loop)
    body, inner = loop.body, loop.varying | defined_in(loop.body)
    for index, (current, following) in enumerate(zip(body.inputs[: loop.carried], body.outputs, strict=False)):
        joining, start, final = following.node, node.inputs[index], node.outputs[index]
        if not joining or not isinstance(concat := joining.operator, ops.Concat) or len(joining.inputs) != 2:
            continue
        (front, piece), axis = joining.inputs, concat.axis
        is_only_grown = front is current and len(current.uses) == len(following.uses) == 1
        if not is_only_grown or symbols_of(*piece.shape) & inner:
            continue
        body.outputs = [*body.outputs, piece]
        stacks = (*loop.results, TensorType(piece.dtype, (loop.trip_count.size, *piece.shape)))
        operator = replace(loop, carried=loop.carried - 1, results=stacks)
        results = _without_results(node, operator, _as_capture(node, loop, index), {index})
        stack = ops.move_axis(current_graph().nodes[-1].outputs[-1], 0, axis)
        added = ops.reshape(stack, ops.with_axis(piece.shape, axis, loop.trip_count.size * piece.shape[axis]))
        start = with_equal_shape(start, ops.with_axis(piece.shape, axis, start.shape[axis]))
        return {**results, final: with_equal_shape(ops.concat([start, added], axis), final.shape)}
    return None


@rule(Loop)
def updates_to_scan_output(node: Node) -> Replacement:
    """XLA and TensorFlow collect results by replacing one slice of a carried tensor, which would copy all of it."""
    loop = operator_of(node, Loop)
    body, iteration = loop.body, loop.iteration.size
    for index, (current, following) in enumerate(zip(body.inputs[: loop.carried], body.outputs, strict=False)):
        if not isinstance(concat := following.operator, ops.Concat) or len(inputs_of(following)) != 3:
            continue
        (front, piece, back), axis, final = inputs_of(following), concat.axis, node.outputs[index]
        position, length = front.shape[axis], current.shape[axis]
        is_each_replaced = (loop.limit, loop.condition, piece.shape[axis]) == (length, 1, 1)
        if not is_each_replaced or not _visits_each(loop, position) or len(current.uses) != 2:
            continue
        if not all(map(only_reader, (front, back, following))) or symbols_of(*current.shape) & loop.varying:
            continue
        if not _is_slice(front, current, axis, 0) or not _is_slice(back, current, axis, position + 1):
            continue
        with building(body, node.origins):
            body.outputs = [*body.outputs, element := ops.squeeze(piece, axis)]
        stacks = (*loop.results, TensorType(piece.dtype, (length, *element.shape)))
        operator = replace(loop, carried=loop.carried - 1, results=stacks)
        results = _without_results(node, operator, _as_capture(node, loop, index), {index})
        stack = ops.move_axis(current_graph().nodes[-1].outputs[-1], 0, axis)
        return {
            **results,
            final: with_equal_shape(stack if position == iteration else ops.flip(stack, axis), final.shape),
        }
    return None


def _is_slice(part: Tensor, whole: Tensor, axis: int, start: Size) -> bool:
    view = ops.Slice(ops.with_axis((0,) * whole.rank, axis, start), (1,) * whole.rank, part.shape)
    return part.operator == view and source_of(part) is whole


@rule(Loop)
def hoist_projection(node: Node) -> Replacement:
    """A layer that takes each step of a sequence in turn becomes one GEMM before the loop, as in an LSTM's kernel."""
    loop = operator_of(node, Loop)
    body, captures = loop.body, dict(zip(loop.body.inputs[loop.carried :], node.inputs[loop.carried :], strict=True))
    for product in (each for each in body.nodes if isinstance(each.operator, ops.MatMul) and loop.condition == 1):
        x, weights = product.inputs
        step = source_of(x) if isinstance(x.operator, ops.Reshape) else x
        if not weights.is_constant or weights.rank != 2 or not isinstance(view := step.operator, ops.Slice):
            continue
        whole, axis = source_of(step), next((axis for axis, start in enumerate(view.starts) if start != 0), 0)
        position, length = view.starts[axis], whole.shape[axis]
        if whole not in captures or length != loop.limit or not _visits_each(loop, position):
            continue
        if step.shape != ops.with_axis(whole.shape, axis, 1) or not _is_slice(step, whole, axis, position):
            continue
        if symbols_of(*x.shape) & (loop.varying | defined_in(body)):
            continue
        steps = ops.reshape(ops.move_axis(with_equal_shape(captures[whole], whole.shape), axis, 0), (length, *x.shape))
        with building(current_graph(), product.origins):
            projected = ops.matmul(steps, copy_into(current_graph(), weights, {}))
        body.inputs.append(Tensor(projected.type))
        with building(body, product.origins):
            product.output.replace_with(ops.index_axis(body.inputs[-1], 0, position))
        body.tidy()
        return _rebuilt(node, replace(loop), [*node.inputs, projected])
    return None


def _visits_each(loop: Loop, position: Size) -> bool:
    """Whether the position runs through all those below the loop's limit, forwards or backwards."""
    return loop.limit is not None and position in (loop.iteration.size, loop.limit - 1 - loop.iteration.size)


@rule(Loop)
def hoist_loop_invariants(node: Node) -> Replacement:
    loop = operator_of(node, Loop)
    body = loop.body
    captures = dict(zip(body.inputs[loop.carried :], node.inputs[loop.carried :], strict=True))
    invariant, checks = _invariants(loop)
    hoisted = [x for x in invariant if x.node and not isinstance(x.operator, ops.View) and not is_rematerializable(x)]
    if not hoisted:
        return None
    copy_nodes(current_graph(), checks, {})
    copies = {inner: with_equal_shape(outer, inner.shape) for inner, outer in captures.items()}
    inputs = [*node.inputs, *(copy_into(current_graph(), tensor, copies) for tensor in hoisted)]
    for tensor in hoisted:
        body.inputs.append(Tensor(tensor.type))
        tensor.replace_with(body.inputs[-1])
    body.tidy()
    return _rebuilt(node, replace(loop), inputs)


def _invariants(loop: Loop) -> tuple[dict[Tensor, None], list[Node]]:
    """The tensors that may be computed before the loop, and the checks that must then come before it too."""
    body, inner = loop.body, loop.varying | defined_in(loop.body)
    steady = [node for node in body.nodes if node.operator.symbols.isdisjoint(inner)]
    checks = [node for node in steady if isinstance(node.operator, ops.Require)]
    at_start = sizes.substitute(loop.condition, {size.current: size.initial for size in loop.carried_sizes})
    surely_runs = at_start == 1 and (loop.limit is None or sizes.proves_at_most(1, loop.limit))
    unchecked = set() if surely_runs else {symbol for node in checks for symbol in node.operator.symbols}
    found = dict.fromkeys(body.inputs[loop.carried :])
    for node in steady:
        relied_on = node.operator.symbols | symbols_of(*(size for x in node.inputs for size in x.shape))
        can_move = isinstance(node.operator, ops.Map if surely_runs else _SPECULATABLE)
        is_safe = can_move and unchecked.isdisjoint(relied_on)
        if all(x.is_constant for x in node.outputs) or (is_safe and all(x in found for x in node.inputs)):
            found |= dict.fromkeys(node.outputs)
    return found, checks if surely_runs else []


def _is_live(body: Graph, index: int) -> bool:
    """Whether anything but its own next value depends on a carried tensor."""
    roots = [tensor for other, tensor in enumerate(body.outputs) if other != index]
    producers = [*(x.node for x in roots if x.node), *(node for node in body.nodes if node.operator.defines)]
    needed = in_order(producers, lambda node: [x.node for x in node.inputs if x.node])
    return body.inputs[index] in roots or any(body.inputs[index] in node.inputs for node in needed)


def _as_capture(node: Node, loop: Loop, index: int) -> list[Tensor]:
    """Move a carried input to the end, in the body. Gives the node's inputs in that order."""
    loop.body.inputs.append(loop.body.inputs.pop(index))
    return [*node.inputs[:index], *node.inputs[index + 1 :], node.inputs[index]]


def _without_results(
    node: Node, operator: Control, inputs: Sequence[Tensor], gone: Collection[int]
) -> Mapping[Tensor, Tensor]:
    for body in operator.graphs:
        body.outputs = [tensor for index, tensor in enumerate(body.outputs) if index not in gone]
        body.tidy()
    types = tuple(type for index, type in enumerate(operator.results) if index not in gone)
    return _rebuilt(node, replace(operator, results=types), inputs, gone)


def _rebuilt(
    node: Node, operator: Control, inputs: Sequence[Tensor], gone: Collection[int] = ()
) -> Mapping[Tensor, Tensor]:
    """The old node is removed here, since the driver keeps any that defines a symbol."""
    results = add_node(operator, *inputs).outputs
    node.remove()
    return dict(zip((old for index, old in enumerate(node.outputs) if index not in gone), results, strict=False))


RULES = (
    inline_known_branch,
    drop_unused_captures,
    sink_views,
    drop_unused_results,
    drop_unused_scan_outputs,
    drop_unused_carries,
    append_to_scan_output,
    updates_to_scan_output,
    hoist_projection,
    hoist_loop_invariants,
)
