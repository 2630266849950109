"""Rules for `If` and `Loop`. The driver itself applies every other rule inside their bodies."""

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
    needs_no_input,
    respelled,
)
from tensorkiln.ops.control.operators import Control, If, Loop
from tensorkiln.passes.matching import operator_of
from tensorkiln.sizes import symbols_of

#: These cannot fail, so they may run although the loop that they came from has no turn.
_HARMLESS = (ops.View, ops.Elementwise, ops.Cast, ops.Concat, ops.MatMul, ops.Reduce, ops.Constant, ops.Sizes, ops.Iota)


@rule(If)
def take_known_branch(node: Node) -> Replacement:
    operator = operator_of(node, If)
    if not isinstance(operator.condition, int):
        return None
    body = operator.then if operator.condition else operator.otherwise
    copies = {inner: respelled(outer, inner.shape) for inner, outer in zip(body.inputs, node.inputs, strict=True)}
    copy_nodes(current_graph(), body.nodes, copies)
    for symbol, size in zip(operator.merged, body.exports, strict=True):
        add_node(ops.ReadSize(symbol), ops.scalar(size, INT64))
    node.remove()
    return [respelled(copies[inner], outer.shape) for inner, outer in zip(body.outputs, node.outputs, strict=True)]


@rule(If, Loop)
def drop_needless_captures(node: Node) -> Replacement:
    """Those that no body reads, that come twice, or that have become constants."""
    operator = operator_of(node, Control)
    first = operator.carried if isinstance(operator, Loop) else 0
    captures = node.inputs[first:]
    for body in operator.graphs:
        inner: dict[Tensor, Tensor] = {}
        for outer, own in zip(captures, body.inputs[first:], strict=True):
            twin = inner.get(outer) or (copy_into(body, outer, {}) if needs_no_input(outer) and own.uses else own)
            if twin is not own and twin.type == own.type:
                own.replace_with(twin)
            inner.setdefault(outer, own if own.uses else twin)
        body.tidy()
    kept = drop_unused_inputs(operator.graphs, captures)
    return None if len(kept) == len(captures) else _renewed(node, replace(operator), [*node.inputs[:first], *kept])


@rule(If, Loop)
def sink_views(node: Node) -> Replacement:
    """A captured view would be copied. Inside, it is part of an address. Only a transposed copy pays off in a loop."""
    operator = operator_of(node, Control)
    first = operator.carried if isinstance(operator, Loop) else 0
    kinds = (ops.Slice, ops.Broadcast, ops.Reshape) if isinstance(operator, Loop) else ops.View
    inputs = list(node.inputs)
    for place, outer in enumerate(node.inputs[first:], first):
        if outer.node and isinstance(outer.operator, kinds):
            inputs[place] = source = outer.node.inputs[0]
            for body in operator.graphs:
                own, body.inputs[place] = body.inputs[place], Tensor(source.type, name=source.name)
                with building(body):
                    own.replace_with(respelled(copy_into(body, outer, {source: body.inputs[place]}), own.shape))
                body.tidy()
    return None if inputs == node.inputs else _renewed(node, replace(operator), inputs)


@rule(If)
def drop_needless_results(node: Node) -> Replacement:
    """Those that nothing reads, and those that both branches pass through."""
    operator = operator_of(node, If)
    passed = {
        result: respelled(outer, result.shape)
        for result, *pair in zip(node.outputs, operator.then.outputs, operator.otherwise.outputs, strict=True)
        for outer, *twins in zip(node.inputs, operator.then.inputs, operator.otherwise.inputs, strict=True)
        if pair == twins and result.uses and symbols_of(*result.shape).isdisjoint(operator.merged)
    }
    gone = {place for place, result in enumerate(node.outputs) if result in passed or not result.uses}
    return {**_without_results(node, operator, node.inputs, gone), **passed} if gone else None


@rule(Loop)
def drop_unused_stacks(node: Node) -> Replacement:
    loop = operator_of(node, Loop)
    gone = {place for place, result in enumerate(node.outputs) if place >= loop.carried and not result.uses}
    # The host program measures sizes as it stacks.
    if not gone or loop.measured:
        return None
    return _without_results(node, loop, node.inputs, gone)


@rule(Loop)
def stop_carrying(node: Node) -> Replacement:
    """What never changes becomes a capture, and what nothing depends on goes."""
    loop = operator_of(node, Loop)
    for place, (current, following) in enumerate(
        zip(loop.body.inputs[: loop.carried], loop.body.outputs, strict=False)
    ):
        is_fixed = current is following and symbols_of(*current.shape).isdisjoint(loop.varying)
        if is_fixed or (not node.outputs[place].uses and not _matters(loop.body, place)):
            start, final = node.inputs[place], node.outputs[place]
            inputs = _as_capture(node, loop, place)
            results = _without_results(node, replace(loop, carried=loop.carried - 1), inputs, {place})
            return {**results, final: respelled(start, final.shape)} if is_fixed else results
    return None


@rule(Loop)
def stack_instead_of_appending(node: Node) -> Replacement:
    """Appending to a carried tensor copies all of it in each turn. Stacking the pieces copies each of them once."""
    loop = operator_of(node, Loop)
    body, inner = loop.body, loop.varying | defined_in(loop.body)
    for place, (current, following) in enumerate(zip(body.inputs[: loop.carried], body.outputs, strict=False)):
        joining, start, final = following.node, node.inputs[place], node.outputs[place]
        if not joining or not isinstance(concat := joining.operator, ops.Concat) or len(joining.inputs) != 2:
            continue
        (front, piece), axis = joining.inputs, concat.axis
        is_only_grown = front is current and len(current.uses) == len(following.uses) == 1
        if not is_only_grown or symbols_of(*piece.shape) & inner:
            continue
        body.outputs = [*body.outputs, piece]
        stacks = (*loop.results, TensorType(piece.dtype, (loop.turns.size, *piece.shape)))
        operator = replace(loop, carried=loop.carried - 1, results=stacks)
        results = _without_results(node, operator, _as_capture(node, loop, place), {place})
        stack = ops.move_axis(current_graph().nodes[-1].outputs[-1], 0, axis)
        added = ops.reshape(stack, ops.with_axis(piece.shape, axis, loop.turns.size * piece.shape[axis]))
        start = respelled(start, ops.with_axis(piece.shape, axis, start.shape[axis]))
        return {**results, final: respelled(ops.concat([start, added], axis), final.shape)}
    return None


@rule(Loop)
def lift_invariant_work(node: Node) -> Replacement:
    loop = operator_of(node, Loop)
    body = loop.body
    captures = dict(zip(body.inputs[loop.carried :], node.inputs[loop.carried :], strict=True))
    invariant, checks = _invariants(loop)
    lifted = [
        tensor
        for tensor in invariant
        if tensor.node and not isinstance(tensor.operator, ops.View) and not needs_no_input(tensor)
    ]
    if not lifted:
        return None
    copy_nodes(current_graph(), checks, {})
    copies = {inner: respelled(outer, inner.shape) for inner, outer in captures.items()}
    inputs = [*node.inputs, *(copy_into(current_graph(), tensor, copies) for tensor in lifted)]
    for tensor in lifted:
        body.inputs.append(Tensor(tensor.type))
        tensor.replace_with(body.inputs[-1])
    body.tidy()
    return _renewed(node, replace(loop), inputs)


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
        is_safe = isinstance(node.operator, ops.Map if surely_runs else _HARMLESS) and unchecked.isdisjoint(relied_on)
        if all(x.is_constant for x in node.outputs) or (is_safe and all(x in found for x in node.inputs)):
            found |= dict.fromkeys(node.outputs)
    return found, checks if surely_runs else []


def _matters(body: Graph, place: int) -> bool:
    """Whether anything but its own next value depends on a carried tensor."""
    roots = [tensor for other, tensor in enumerate(body.outputs) if other != place]
    makers = [*(x.node for x in roots if x.node), *(node for node in body.nodes if node.operator.defines)]
    needed = in_order(makers, lambda node: [x.node for x in node.inputs if x.node])
    return body.inputs[place] in roots or any(body.inputs[place] in node.inputs for node in needed)


def _as_capture(node: Node, loop: Loop, place: int) -> list[Tensor]:
    """Move a carried input to the end, in the body. Gives the node's inputs in that order."""
    loop.body.inputs.append(loop.body.inputs.pop(place))
    return [*node.inputs[:place], *node.inputs[place + 1 :], node.inputs[place]]


def _without_results(
    node: Node, operator: Control, inputs: Sequence[Tensor], gone: Collection[int]
) -> Mapping[Tensor, Tensor]:
    for body in operator.graphs:
        body.outputs = [tensor for place, tensor in enumerate(body.outputs) if place not in gone]
        body.tidy()
    types = tuple(type for place, type in enumerate(operator.results) if place not in gone)
    return _renewed(node, replace(operator, results=types), inputs, gone)


def _renewed(
    node: Node, operator: Control, inputs: Sequence[Tensor], gone: Collection[int] = ()
) -> Mapping[Tensor, Tensor]:
    """The old node is removed here, since the driver keeps any that defines a symbol."""
    results = add_node(operator, *inputs).outputs
    node.remove()
    return dict(zip((old for place, old in enumerate(node.outputs) if place not in gone), results, strict=False))


RULES = (
    take_known_branch,
    drop_needless_captures,
    sink_views,
    drop_needless_results,
    drop_unused_stacks,
    stop_carrying,
    stack_instead_of_appending,
    lift_invariant_work,
)
