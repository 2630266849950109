"""Branches, loops, composites and resource variables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ai_edge_litert import schema_py_generated as schema

from tensorkiln import ops, sizes
from tensorkiln.dtypes import INT32, INT64
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.tflite.file import Declaration, Operation, Subgraph
from tensorkiln.frontends.tflite.node import SourceNode, Value, Variable
from tensorkiln.frontends.tflite.registry import converter
from tensorkiln.frontends.tflite.tensors import is_quantized, stored
from tensorkiln.graph import Graph, Tensor, current_graph
from tensorkiln.ops.control.bodies import open_body
from tensorkiln.ops.control.if_loop import Iteration, LoopVariance, as_condition, branch, loop
from tensorkiln.sizes import Size


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    if len(tensors := [value for value in values if isinstance(value, Tensor)]) != len(values):
        raise UnsupportedError("takes complex numbers or a variable out of a subgraph, which is not supported")
    return tensors


@converter("IF", takes_any_value=True)
def if_(node: SourceNode, condition: Tensor, *inputs: Value) -> list[Value] | list[Tensor]:
    options = node.options("If")
    if isinstance(holds := as_condition(condition), int):
        return node.call(options.thenSubgraphIndex if holds else options.elseSubgraphIndex, inputs)
    with open_body(Graph()) as then:
        first = _tensors(node.call(options.thenSubgraphIndex, inputs))
    with open_body(Graph()) as otherwise:
        second = _tensors(node.call(options.elseSubgraphIndex, inputs))
    if [x.dtype for x in first] != [x.dtype for x in second]:
        raise ModelError(f"has branches that give {[x.type for x in first]} and {[x.type for x in second]}")
    if [x.rank for x in first] != [x.rank for x in second]:
        raise UnsupportedError("has branches whose results differ in rank")
    return branch(holds, then, otherwise, list(zip(first, second, strict=True)))


@converter("WHILE", "STABLEHLO_WHILE", takes_any_value=True)
def while_(node: SourceNode, *initial: Value) -> list[Value]:
    options = node.options("While" if node.type == "WHILE" else "StablehloWhile")
    body = node.subgraph(options.bodySubgraphIndex)
    if not len(initial) == len(body.inputs) == len(body.outputs):
        raise ModelError(f"carries {len(initial)} values, which its body does not take and give")
    # The file passes weights and all else that a body reads from iteration to iteration. Those are captured instead.
    varying = [index for index, (x, y) in enumerate(zip(body.inputs, body.outputs, strict=True)) if x is not y]
    starts = {index: start for index in varying if (start := _counter_start(body, index, initial[index])) is not None}
    carried = [index for index in varying if index not in starts]
    limit = _trip_count(node, options.condSubgraphIndex, initial, starts, varying)

    def completed(iteration: Size, state: Sequence[Tensor]) -> list[Value]:
        changed = dict(zip(carried, state, strict=True))
        for index, like in zip(starts, _tensors([initial[index] for index in starts]), strict=True):
            changed[index] = ops.from_sizes([starts[index] + iteration], like.shape, like.dtype)
        return [changed.get(index, value) for index, value in enumerate(initial)]

    def condition(values: Sequence[Value]) -> Size:
        if limit is not None:
            return 1
        if len(results := _tensors(node.call(options.condSubgraphIndex, values))) != 1:
            raise ModelError(f"needs one condition, but got {len(results)}")
        return as_condition(results[0])

    def step(iteration: Size, state: list[Tensor]) -> Iteration[Tensor]:
        following = node.call(options.bodySubgraphIndex, completed(iteration, state))
        return Iteration(_tensors([following[index] for index in carried]), (), condition(following))

    if limit is None:
        # The loop's builder finds counters too, though it cannot know their range.
        starts, carried = {}, varying
    variance = node.scope.context.loop_variance.setdefault((options.bodySubgraphIndex, *carried), LoopVariance())
    finals, _ = loop(step, _tensors([initial[index] for index in carried]), limit, condition(initial), variance)
    return completed(0 if limit is None else limit, finals)


def _maker(subgraph: Subgraph, tensor: Declaration | None, type: str) -> Operation | None:
    """The operator that gives the tensor, if it is a binary one of that type."""
    makers = (each for each in subgraph.operations if tensor in each.outputs)
    return next((each for each in makers if each.type == type and len(each.inputs) == 2), None)


def _counter_start(body: Subgraph, index: int, initial: Value) -> Size | None:
    """The first value of an integer that the body adds one to, if that is a size."""
    addition = _maker(body, body.outputs[index], "ADD")
    if (
        not addition
        or getattr(addition.options, "fusedActivationFunction", False)
        or body.inputs[index] not in addition.inputs
    ):
        return None
    other = addition.inputs[addition.inputs[0] is body.inputs[index]]
    is_one = other and other.data is not None and other.shape == () and ops.number_in(stored(other)) == 1
    return _only_size(initial) if is_one and not is_quantized(body.inputs[index]) else None


def _only_size(x: Value) -> Size | None:
    return ops.as_sizes(x)[0] if isinstance(x, Tensor) and x.dtype in (INT32, INT64) and x.count == 1 else None


def _trip_count(
    node: SourceNode, test_index: int, initial: Sequence[Value], starts: Mapping[int, Size], varying: Sequence[int]
) -> Size | None:
    """If the condition only says that counters are below fixed ends, as that of a recurrent layer does."""
    test = node.subgraph(test_index)
    if len(test.inputs) != len(initial) or len(test.outputs) != 1:
        return None
    conjunction = _maker(test, test.outputs[0], "LOGICAL_AND")
    comparisons = [_maker(test, x, "LESS") for x in (conjunction.inputs if conjunction else test.outputs)]
    changing = {test.inputs[index] for index in varying}
    for operation in test.operations:
        changing.update(operation.outputs if not changing.isdisjoint(operation.inputs) else ())
    counters = {test.inputs[index]: start for index, start in starts.items()}
    pairs = [
        each.inputs for each in comparisons if each and each.inputs[0] in counters and each.inputs[1] not in changing
    ]
    if len(pairs) != len(comparisons):
        return None
    (scope := node.scope.nested(test, None)).run(initial)
    counts = []
    for counter, end in pairs:
        if not counter or not end or (last := _only_size(scope[end])) is None:
            return None
        counts.append(last - counters[counter])
    return sizes.maximum(sizes.minimum(*counts), 0)


@converter("STABLEHLO_COMPOSITE", takes_any_value=True)
def composite(node: SourceNode, *inputs: Value) -> list[Value]:
    """Its decomposition is its definition, and the passes recognise norms and attention in that."""
    if not isinstance(options := node.operation.options, schema.StableHLOCompositeOptionsT):
        raise ModelError("names no decomposition")
    return node.call(options.decompositionSubgraphIndex, inputs, is_inlined=True)


@converter("CALL_ONCE")
def initialize(node: SourceNode) -> list[Value]:
    """It gives the variables their first values. As no call may change them, it can as well run in every one."""
    return node.call(node.options("CallOnce").initSubgraphIndex, [])


@converter("VAR_HANDLE")
def variable(node: SourceNode) -> Variable:
    options = node.options("VarHandle")
    return Variable(b"/".join(filter(None, [options.container, options.sharedName])).decode(errors="replace"))


@converter("READ_VARIABLE", takes_any_value=True)
def read_variable(node: SourceNode, handle: Variable) -> Value:
    context = node.scope.context
    if handle not in context.variables:
        raise ModelError(f"reads the variable '{handle.name}', which has no value")
    context.read_variables.add(handle)
    return context.variables[handle]


@converter("ASSIGN_VARIABLE", takes_any_value=True)
def assign_variable(node: SourceNode, handle: Variable, value: Value) -> list[Value]:
    context = node.scope.context
    if handle in context.read_variables or current_graph() is not context.graph:
        raise UnsupportedError(
            f"changes the variable '{handle.name}', but a compiled model keeps no state between calls. "
            "Convert the model with its state as inputs and outputs, which a stream then carries"
        )
    context.variables[handle] = value
    return []
