"""Models in ONNX's text format, held against ONNX Runtime."""

import numpy as np

import tensorkiln as kiln
from tensorkiln import pipeline, targets
from tensorkiln.frontends.source import Source
from tensorkiln.graph import Interpreter, verify
from tensorkiln.host.program import If, Launch, Loop
from tensorkiln.options import CompileOptions
from tensorkiln.schedule import new_context
from tests.frontends.onnx.spelling import session_for


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def assert_same(actual, expected):
    if expected is None:
        assert actual is None
    elif isinstance(expected, list):
        assert isinstance(actual, list)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-5, strict=True)


def as_arrays(feeds):
    return {name: x if x is None or isinstance(x, list) else np.asarray(x) for name, x in feeds.items()}


def agree(model, *calls):
    """Check the compiled model, and the references on the rewritten graph, for each dict of inputs."""
    session, compiled, network = session_for(model), kiln.compile(model, cache=False), optimized(model)
    for feeds in map(as_arrays, calls):
        expected = session.run(None, feeds)
        assert_same(list(Interpreter().run_network(network, feeds).values()), expected)
        assert_same(list(compiled.run(feeds).values()), expected)
    return compiled


def optimized(model):
    compilation = pipeline.Compilation()
    network = compilation.read(Source.of(model), CompileOptions([targets.host()]))
    verify(network.graph)
    verify(compilation.optimize(network).graph)
    return network


def outline(model):
    """The kind of each dispatch, with a tuple for an `If` or a `Loop`."""

    def listed(steps):
        for step in steps:
            if isinstance(step, Launch):
                yield step.kind
            elif isinstance(step, If):
                yield "if", list(listed(step.then)), list(listed(step.otherwise))
            elif isinstance(step, Loop):
                yield "loop", list(listed(step.body))

    return list(listed(pipeline.Compilation().schedule(optimized(model), new_context(targets.host())).steps))
