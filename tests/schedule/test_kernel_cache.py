"""Kernels that are alike are built once, and those that differ in anything never share code."""

from dataclasses import dataclass
from functools import partial, reduce
from types import SimpleNamespace

import numpy as np
import pytest

from tensorkiln import ops, pipeline, targets
from tensorkiln.errors import CompilerError
from tensorkiln.frontends.source import Source
from tensorkiln.graph import add_node
from tensorkiln.host.program import Launch
from tensorkiln.library.cpu import PLANNERS
from tensorkiln.library.plan import Plan, Read
from tensorkiln.ops.forms import Map
from tensorkiln.options import CompileOptions
from tensorkiln.schedule import new_context
from tests.frontends.onnx.spelling import assert_agrees, build, normal, parse
from tests.library.gpu.direct import Scheduled
from tests.library.gpu.kernel_cases import ONE_CORE
from tests.library.networks import Compiled, random


def built(compiled):
    """For each dispatch, the number of the function that it was given."""
    functions = [step.kernel.function for step in compiled.program.steps if isinstance(step, Launch)]
    return [list(dict.fromkeys(functions)).index(function) for function in functions]


def layer(x, seed, finish=lambda y: y):
    return finish(
        ops.add(ops.matmul(x, ops.constant(random(32, 32, seed=seed) / 6)), ops.constant(random(32, seed=seed)))
    )


def test_layers_share_code_and_keep_their_own_weights():
    def network(x):
        for seed in range(6):
            x = layer(x, seed, partial(ops.elementwise, "tanh"))
        return x

    compiled = Compiled(network, ("n", 32))
    assert built(compiled) == [0, 0, 0, 0, 0, 1]
    compiled.check(n=7)


def test_inlined_numbers_tell_kernels_apart():
    def network(x):
        return [layer(x, seed, lambda y, c=c: ops.elementwise("maximum", y, c)) for seed, c in enumerate((1, 2, 1))]

    compiled = Compiled(network, ("n", 32))
    assert built(compiled) == [0, 1, 0]
    compiled.check(n=3)


def test_one_buffer_read_twice_is_not_two_buffers():
    compiled = Compiled(lambda x, y: [ops.add(x, x), ops.add(x, y), ops.add(y, y), ops.subtract(y, x)], (9,), (9,))
    assert built(compiled) == [0, 1, 0, 2]
    compiled.check()


def test_sizes_are_compared_up_to_renaming():
    compiled = Compiled(lambda *xs: [layer(x, seed) for seed, x in enumerate(xs)], ("a", 32), ("b", 32), ("c", 32))
    assert built(compiled) == [0, 0, 0]
    compiled.check(a=50, b=1, c=301)
    compiled.check(a=0, b=200, c=7)


def test_renaming_keeps_which_sizes_are_the_same():
    def network(x, y):
        return [ops.matmul(a, ops.transpose(b, (1, 0))) for a, b in ((x, y), (y, x), (x, x), (y, y))]

    compiled = Compiled(network, ("a", 8), ("b", 8))
    assert built(compiled) == [0, 0, 1, 1]
    compiled.check(a=5, b=70)


@pytest.mark.on_opencl_too
def test_reused_kernels_have_their_own_scratch_memory_and_sizes():
    ports = "(float[a, 40] x, float[b, 40] y) => (float[a, 3] p, float[b, 3] q, float[a, 40] r, float[b, 40] s)"
    model = parse(ports + "{ p, i = TopK(x, k)  q, j = TopK(y, k)  r = Softmax(x)  s = Softmax(y) }", k=[3])
    assert_agrees(model, {"x": normal(2, 40), "y": normal(90, 40)}, {"x": normal(33, 40), "y": normal(1, 40)})


@pytest.mark.on_opencl_too
def test_each_fault_names_its_own_node_and_sizes():
    ports = "(float[a] x, float[b] w, int64[2] i, int64[2] j) => (float[2] y, float[2] z)"
    model = build(parse(ports + "{ [first] y = Gather(x, i)  [second] z = Gather(w, j) }"))
    with pytest.raises(Exception, match=r"second.* 9\b.* 7\b"):
        model(normal(4), normal(7), np.array([0, 1]), np.array([0, 9]))


def test_kernels_that_report_an_overflow_share_code_and_name_their_own_tensors():
    layers = " ".join(f"h{n} = MatMul(r{n - 1}, w{n}) [relu{n}] r{n} = Relu(h{n})" for n in range(1, 6))
    weights = {f"w{n}": normal(64, 64) + n for n in range(1, 6)}
    source = Source.of(parse(f"(float[n, 64] r0) => (float[n, 64] r5) {{ {layers} }}", **weights))
    compilation, options = pipeline.Compilation(), CompileOptions([targets.host()], precision="fp16")
    network = compilation.optimize(compilation.read(source, options))
    program = compilation.schedule(network, new_context(targets.host()))
    assert built(SimpleNamespace(program=program)) == [0, 1, 1, 1, 2]
    faults = [fault for step in program.steps if isinstance(step, Launch) for fault in step.kernel.faults]
    assert [(x.overflowed, x.origins, x.message.split()[1]) for x in faults] == [
        (f"r{n}", (f"relu{n}",), f"'r{n}'") for n in range(1, 5)
    ]


@pytest.mark.parametrize("width", [16, 3])
def test_on_a_gpu_the_readers_of_many_slices_share_a_kernel(width):
    def network(x):
        parts = (ops.apply(ops.Slice((0, n * width), (1, 1), (x.shape[0], width)), x) for n in range(1, 16, 2))
        return [ops.softmax(part, 1) for part in parts]

    scheduled = Scheduled(network, ("n", 16 * width), gpu=ONE_CORE)
    assert built(scheduled) == [0] * 8
    scheduled.check(n=5)


def test_one_kernel_that_reads_many_slices_takes_few_of_their_starts_as_arguments():
    def network(x):
        return reduce(ops.add, (ops.apply(ops.Slice((n,), (1,), (4,)), x) for n in range(40)))

    scheduled = Scheduled(network, (44,), gpu=ONE_CORE)
    assert all(len(launch.kernel.arguments) <= 8 for launch in scheduled.launches)
    scheduled.check()


@dataclass(frozen=True)
class Scale(Map):
    """By the first element of a constant."""

    is_heavy = True

    def infer(self, x, factors):
        return x

    def reference(self, x, factors):
        return x * factors[0]


def scaled_by(planner, monkeypatch, *factors):
    def plan(node, target):
        factor = planner(node)

        def build(k, epilogue, x):
            store = epilogue((0,))
            for at in k.loop(x.shape[0]):
                store((at,), x[(at,)] * factor())

        return Plan("scale", [Read(node.inputs[0])], build)

    def network(x):
        constants = (ops.constant(np.array([factor, 7 + n], np.float32)) for n, factor in enumerate(factors))
        return [add_node(Scale(), x, constant).output for constant in constants]

    monkeypatch.setitem(PLANNERS, Scale, (plan,))
    return Compiled(network, (5,), target=targets.host())


def first_factor(node):
    return float(ops.value_of(node.inputs[1])[0])


class Opaque:
    def __init__(self, node):
        self.factor = first_factor(node)

    def __call__(self):
        return self.factor


@pytest.mark.parametrize(
    ("planner", "expected"),
    [
        (lambda node: (lambda factor: lambda: factor)(first_factor(node)), [0, 1, 0, 2, 3]),
        (lambda node: partial(float, first_factor(node)), [0, 1, 0, 2, 3]),
        (lambda node: partial(np.ndarray.item, np.array([first_factor(node)])), [0, 1, 0, 2, 3]),
        (Opaque, [0, 1, 2, 3, 4]),
    ],
    ids=["a closure", "a partial", "an array", "an object of no known kind"],
)
def test_what_a_planner_has_captured_is_compared(planner, expected, monkeypatch):
    compiled = scaled_by(planner, monkeypatch, 2, 3, 2, 0.0, -0.0)
    assert built(compiled) == expected
    compiled.check()


def test_debug_mode_catches_a_kernel_that_looks_into_the_graph(monkeypatch):
    with pytest.raises(CompilerError, match="look into the graph"):
        scaled_by(lambda node: partial(first_factor, node), monkeypatch, 2, 3)
