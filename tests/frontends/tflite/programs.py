"""Files of several subgraphs, each with its inputs."""

import numpy as np

from tests.frontends.tflite.writer import ints, new_model, normal, options, schema

INT, BOOL = {"outputs": ["int32"]}, {"outputs": ["bool"]}


def plus(graph, a, b, **result):
    return graph.add("ADD", [a, b], options("Add"), **result)


def branching():
    graph = new_model()
    then, otherwise = graph.another(), graph.another()
    then.gives(then.add("TANH", [then.input(shape=(-1, 4))]))
    otherwise.gives(otherwise.add("TILE", [otherwise.input(shape=(-1, 4)), ints(2, 1)]))
    x = graph.input(shape=(-1, 4))
    is_positive = graph.add("GREATER", [graph.add("SUM", [x, ints(0, 1)], options("Reducer")), np.float32(0)], **BOOL)
    graph.gives(graph.add("IF", [is_positive, x], options("If", thenSubgraphIndex=1, elseSubgraphIndex=2)))
    return graph, [np.abs(normal(3, 4))], [-np.abs(normal(2, 4))]


def recurrent(family="While"):
    """A simple RNN as Keras writes it: each step's result is spliced between two slices of all the results."""
    graph, types = new_model(), [("int32", ()), ("float32", (1, 8)), ("float32", (-1, 1, 8)), ("float32", (-1, 1, 8))]
    test, body = graph.another(), graph.another()

    time, _, _, frames = (test.input(*type) for type in types)
    steps = test.add(
        "GATHER",
        [test.add("SHAPE", [frames], options("Shape", outType=2), **INT), np.int32(0)],
        options("Gather"),
        **INT,
    )
    test.gives(test.add("LESS", [time, steps], **BOOL))

    time, state, results, frames = (body.input(*type) for type in types)
    mixed = body.add("FULLY_CONNECTED", [state, normal(8, 8) / 3, None], options("FullyConnected"))
    state = body.add("TANH", [plus(body, mixed, body.add("GATHER", [frames, time], options("Gather")))])
    following = plus(body, time, np.int32(1), **INT)
    count, start = (
        body.add("PACK", [first, np.int32(rest), np.int32(rest)], options("Pack", valuesCount=3), **INT)
        for first, rest in ((time, -1), (following, 0))
    )
    before, after = (
        body.add("SLICE", [results, ints(0, 0, 0), count]),
        body.add("SLICE", [results, start, ints(-1, -1, -1)]),
    )
    pieces = [before, body.add("RESHAPE", [state, ints(1, 1, 8)]), after]
    body.gives(following, state, body.add("CONCATENATION", pieces, options("Concatenation")), frames)

    frames = graph.input(shape=(-1, 1, 8))
    initial = [np.int32(0), np.zeros((1, 8), np.float32), graph.add("ZEROS_LIKE", [frames]), frames]
    table, results = options(family, condSubgraphIndex=1, bodySubgraphIndex=2), [graph.tensor(*type) for type in types]
    graph.add("WHILE" if family == "While" else "STABLEHLO_WHILE", initial, table, results)
    return graph.gives(*results[:3]), [normal(5, 1, 8)], [normal(1, 1, 8)]


def doubling():
    """Its trip count depends on data, and may be zero."""
    graph = new_model()
    test, body = graph.another(), graph.another()
    largest = test.add("REDUCE_MAX", [test.input(shape=(3,)), ints(0)], options("Reducer"))
    test.gives(test.add("LESS", [largest, np.float32(50)], **BOOL))
    x = body.input(shape=(3,))
    body.gives(plus(body, x, x))
    graph.gives(
        graph.add("WHILE", [graph.input(shape=(3,))], options("While", condSubgraphIndex=1, bodySubgraphIndex=2))
    )
    return graph, [np.float32([0.1, -1, 2])], [np.float32([60, 1, 2])]


def composite():
    graph = new_model()
    inner = graph.another()
    x = inner.input(shape=(3, 16))
    variance = inner.add("MEAN", [inner.add("SQUARE", [x]), ints(1)], options("Reducer", keepDims=True))
    inner.gives(inner.add("MUL", [x, inner.add("RSQRT", [plus(inner, variance, np.float32(1e-5))])], options("Mul")))
    table = schema.StableHLOCompositeOptionsT("example.rms_norm", 1, np.zeros(0, np.uint8))
    graph.gives(graph.add("STABLEHLO_COMPOSITE", [graph.input(shape=(3, 16))], table, name="block/norm"))
    return graph, [normal(3, 16)]


def with_variable(is_changed=False):
    graph = new_model()
    first, named = graph.another(), options("VarHandle", container="", sharedName="total")
    first.add("ASSIGN_VARIABLE", [first.add("VAR_HANDLE", [], named, ["resource"]), normal(4)], outputs=[])
    graph.add("CALL_ONCE", [], options("CallOnce", initSubgraphIndex=1), [])
    handle = graph.add("VAR_HANDLE", [], named, ["resource"])
    total = plus(graph, graph.input(shape=(4,)), graph.add("READ_VARIABLE", [handle]))
    if is_changed:
        graph.add("ASSIGN_VARIABLE", [handle, total], outputs=[])
    return graph.gives(total), [normal(4, seed=1)], [normal(4, seed=2)]


PROGRAMS = [branching, recurrent, doubling, composite, with_variable]
