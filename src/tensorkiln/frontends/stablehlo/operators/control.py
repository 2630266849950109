"""Loops, branches, calls, composites, custom calls, tuples and tokens."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln import ops, sizes
from tensorkiln.dtypes import INT32, INT64
from tensorkiln.frontends.stablehlo.integers import as_index
from tensorkiln.frontends.stablehlo.module import NATIVE_CHLO, Block, Operation
from tensorkiln.frontends.stablehlo.operators.random import as_threefry
from tensorkiln.frontends.stablehlo.registry import converter
from tensorkiln.frontends.stablehlo.translation import Bundle, Call, Value, tensors_in, with_tensors
from tensorkiln.graph import Graph, Tensor
from tensorkiln.ops.constants import SMALL
from tensorkiln.ops.control.bodies import open_body
from tensorkiln.ops.control.if_loop import Iteration, as_condition, branch, loop
from tensorkiln.sizes import Size

#: A loop is unrolled if it has so few operations in all, as the rounds of a random number generator have.
_SHORT_LOOP = 512
#: Or if it is a scan over this many layers at most, whose weights can then be packed.
_MAX_LAYERS = 128


@converter("func.call", is_elementwise=True, takes_any_value=True)
def call_function(call: Call, *arguments: Value) -> list[Value]:
    return as_threefry(call, arguments) or call.inline(call["callee"], arguments)


@converter("composite", is_elementwise=True, takes_any_value=True)
def composite(call: Call, *operands: Value) -> list[Value]:
    if call["name"] in NATIVE_CHLO and all(isinstance(x, Tensor) for x in operands):
        return call.as_operation(call["name"], call.get("composite_attributes", {})).apply(operands)
    return call.inline(call["decomposition"], operands)


@converter("custom_call", is_elementwise=True, takes_any_value=True)
def custom_call(call: Call, *operands: Value) -> list[Value]:
    """Only those whose meaning Tensorkiln knows. A name in a file never leads to code."""
    target, attributes = call["call_target_name"], dict(call.operation.attributes)
    for group in ("mhlo.attributes", "mhlo.backend_config", "backend_config"):
        if isinstance(members := attributes.get(group), dict):
            attributes |= members
    if layouts := call.get("indices_of_shape_operands"):
        operands = tuple(x for position, x in enumerate(operands) if position not in layouts)
    as_chlo = re.sub(r"^mhlo\.", "chlo.", target)
    return call.as_operation(as_chlo if as_chlo in NATIVE_CHLO else f"@{target}", attributes).apply(operands)


@converter("@shape_assertion")
def shape_assertion(call: Call, holds: Tensor, *shown: Tensor) -> list[Value]:
    """JAX's message has `{0}`, `{1}`... for the other operands."""
    text = re.sub(r"[, .]*Please see https:.*", "", call.get("error_message", ""), flags=re.DOTALL).rstrip(". ")
    escaped = re.sub(r"\{(\d+)\}|[{}]", lambda found: _field(found, len(shown)), text)
    values, message = [as_index(x) for x in shown], f"was exported for other sizes. {escaped}"
    test = call.frame.translation.definitions.get(call.operation.operands[0])
    if test and test.name == "compare" and test.attributes["comparison_direction"] == "EQ":
        a, b = (as_index(tensors_in([call.frame.values[value]])[0]) for value in test.operands)
        ops.require(sizes.equals(a, b), message, a, b, *values, is_equality=True)
    else:
        ops.require(as_condition(holds), message, 0, 0, *values)
    return []


def _field(found: re.Match[str], count: int) -> str:
    """The first two fields are for the sizes of an equality."""
    if found[1] and int(found[1]) < count:
        return f"{{{int(found[1]) + 2}}}"
    return found[0].replace("{", "{{").replace("}", "}}")


@converter(
    *("optimization_barrier", "sdy.sharding_constraint", "sdy.reshard"),
    *("@Sharding", "@LayoutConstraint", "@annotate_device_placement", "@xla.sdy.FuncResultSharding"),
    is_elementwise=True,
    takes_any_value=True,
)
def identity(call: Call, *operands: Value) -> list[Value]:
    return list(operands)


@converter("tuple", "after_all", "create_token", is_elementwise=True, takes_any_value=True)
def bundle(call: Call, *members: Value) -> Bundle:
    return Bundle(members if call.name == "tuple" else ())


@converter("get_tuple_element", is_elementwise=True, takes_any_value=True)
def get_tuple_element(call: Call, whole: Bundle) -> list[Value]:
    return [whole.members[call["index"]]]


@converter("replica_id", "partition_id")
def device_number(call: Call) -> Tensor:
    return ops.scalar(0, call.dtype)


@converter("if", "case")
def case(call: Call, chooser: Tensor) -> list[Value]:
    """An index that has no branch takes the last."""
    index = 1 - as_condition(chooser) if call.name == "if" else as_index(chooser)
    return _branches(call, index, call.operation.regions, 0)


def _branches(call: Call, index: Size, regions: Sequence[Block], first: int) -> list[Value]:
    condition = sizes.equals(index, first) if len(regions) > 1 else 1
    if isinstance(condition, int):
        return call.frame.run(regions[0], []) if condition else _branches(call, index, regions[1:], first + 1)
    with open_body(Graph()) as then:
        chosen = call.frame.run(regions[0], [])
    with open_body(Graph()) as otherwise:
        others = _branches(call, index, regions[1:], first + 1)
    pairs = list(zip(tensors_in(chosen), tensors_in(others), strict=True))
    return with_tensors(chosen, branch(condition, then, otherwise, pairs))


class _Counter(NamedTuple):
    """The carried value of a loop that counts up by one."""

    position: int
    start: Size
    trip_count: Size


@converter("while", takes_any_value=True)
def while_loop(call: Call, *initial: Value) -> list[Value]:
    """What the body passes on unchanged is read from outside, so that weights stay constants."""
    (test, body), frame = call.operation.regions, call.frame
    varying = [
        i for i, (given, passed) in enumerate(zip(body.arguments, body.returned, strict=True)) if given != passed
    ]
    counter = _counter_of(call, initial, varying)
    carried = [i for i in varying if not counter or i != counter.position]
    first = [initial[i] for i in carried]

    def state(iteration: Size, tensors: Sequence[Tensor]) -> list[Value]:
        changed = dict(zip(carried, with_tensors(first, tensors), strict=True))
        if counter:
            (given,) = tensors_in([initial[counter.position]])
            changed[counter.position] = ops.from_sizes([counter.start + iteration], (), given.dtype)
        return [changed.get(position, x) for position, x in enumerate(initial)]

    def goes_on(values: Sequence[Value]) -> Size:
        return 1 if counter else as_condition(tensors_in(frame.run(test, values))[0])

    def step(iteration: Size, tensors: list[Tensor]) -> Iteration[Tensor]:
        arguments = state(iteration, tensors)
        # The loop's builder makes counters of its own.
        known = (x.operator for x in tensors if isinstance(x.operator, ops.Sizes))
        frame.translation.counters.update(sizes.symbols_of(iteration), *(operator.symbols for operator in known))
        following = frame.run(body, arguments)
        return Iteration(tensors_in([following[i] for i in carried]), keep_going=goes_on(following))

    tensors, count = tensors_in(first), counter.trip_count if counter else None
    if isinstance(count, int) and _is_worth_unrolling(
        call, count, [x for i, x in enumerate(initial) if i not in varying]
    ):
        for iteration in range(count):
            tensors = list(step(iteration, tensors).following)
    else:
        tensors = loop(step, tensors, count, goes_on(initial))[0]
    return state(0 if count is None else count, tensors)


def _is_worth_unrolling(call: Call, count: int, invariant: Sequence[Value]) -> bool:
    weights = (x for x in tensors_in(invariant) if x.is_constant and x.rank > 2 and x.shape[0] == count)
    has_layers = count <= _MAX_LAYERS and any(sizes.guess(x.count) > SMALL * count for x in weights)
    return has_layers or count * call.frame.translation.inlined_size(call.operation.regions[1]) <= _SHORT_LOOP


def _counter_of(call: Call, initial: Sequence[Value], varying: Sequence[int]) -> _Counter | None:
    """If the loop is `for (i = start; i < end; i += 1)`, as a scan and a `fori_loop` are."""
    (test, body), frame = call.operation.regions, call.frame
    definitions = frame.translation.definitions
    comparison = definitions.get(test.returned[0])
    if not comparison or comparison.name != "compare" or comparison.attributes["comparison_direction"] != "LT":
        return None
    counted, end = comparison.operands
    if counted not in test.arguments or end in _dependent(test, [test.arguments[i] for i in varying]):
        return None
    position = test.arguments.index(counted)
    start, increment = initial[position], definitions.get(body.returned[position])
    if not isinstance(start, Tensor) or start.dtype not in (INT32, INT64) or not increment or increment.name != "add":
        return None
    strides = [definitions.get(value) for value in increment.operands if value != body.arguments[position]]
    if len(strides) != 1 or not _is_one(strides[0]):
        return None
    first, last = as_index(start), as_index(tensors_in(frame.run(test._replace(returned=[end]), initial))[0])
    return _Counter(position, first, sizes.maximum(last - first, 0))


def _is_one(operation: Operation | None) -> bool:
    return operation is not None and operation.name == "constant" and operation.attributes["value"].listed() == 1


def _dependent(block: Block, values: Sequence[int]) -> set[int]:
    """The values, and all that follow from them. A region may read any value."""
    found = set(values)
    for operation in block.operations:
        if operation.regions or not found.isdisjoint(operation.operands):
            found.update(operation.results)
    return found
