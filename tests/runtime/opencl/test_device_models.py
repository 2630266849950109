"""Whole models on a device, on one with small limits, and through each way in."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorkiln as kiln
from tensorkiln import onnx_backend, ort
from tensorkiln.diagnostics.benchmark import relative_error
from tests.artifacts import models
from tests.frontends.onnx.spelling import assert_agrees, normal, parse, peer
from tests.runtime.opencl.devices import SMALL_DEVICE, on_device, ramp


@pytest.fixture(params=["", SMALL_DEVICE], ids=["whole", "small"])
def limits(request, monkeypatch):
    monkeypatch.setenv("TENSORKILN_OPENCL_LIMITS", request.param)
    monkeypatch.setitem(kiln.compile.__kwdefaults__, "device", "opencl")


def weight(*shape, seed=0):
    fan_in = shape[0] if len(shape) == 2 else np.prod(shape[1:])
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) / np.sqrt(fan_in)).astype(np.float32)


def transformer():
    layers = "".join(
        f"""
        n{n} = LayerNormalization(h{n}, gain)
        q{n} = MatMul(n{n}, wq{n})  k{n} = MatMul(n{n}, wk{n})  v{n} = MatMul(n{n}, wv{n})
        a{n} = Attention<q_num_heads = 2, kv_num_heads = 2, is_causal = 1>(q{n}, k{n}, v{n})
        r{n} = Add(h{n}, a{n})
        u{n} = MatMul(r{n}, wu{n})  g{n} = Gelu(u{n})  d{n} = MatMul(g{n}, wd{n})
        h{n + 1} = Add(r{n}, d{n})"""
        for n in range(2)
    )
    shapes = {"wq": (32, 32), "wk": (32, 32), "wv": (32, 32), "wu": (32, 128), "wd": (128, 32)}
    weights = {
        f"{name}{n}": weight(*shape, seed=n * 9 + place)
        for n in range(2)
        for place, (name, shape) in enumerate(shapes.items())
    }
    graph = f"(int64[batch, length] ids) => (float[batch, length, 32] h2) {{ h0 = Gather(table, ids) {layers} }}"
    return parse(graph, 23, table=normal(50, 32), gain=normal(32), **weights)


def conv_net():
    graph = """(float[n, 3, h, w] x) => (float[n, 10] y) {
        first = Conv<pads = [1, 1, 1, 1]>(x, w1)  active = Relu(first)
        pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(active)
        depthwise = Conv<pads = [1, 1, 1, 1], group = 16>(pooled, w2)
        mixed = Conv(depthwise, w3)  joined = Add(mixed, pooled)
        mean = GlobalAveragePool(joined)  flat = Flatten(mean)
        logits = MatMul(flat, w4)  y = Softmax(logits)
    }"""
    return parse(graph, w1=weight(16, 3, 3, 3), w2=weight(16, 1, 3, 3), w3=weight(16, 16, 1, 1), w4=weight(16, 10))


#: Doubles a vector until its sum passes a limit, negating it in turns whose sum is above 40, and stacks every turn.
CONTROL = """(float[n] x, float limit) => (float[n] y, float[?, n] all) {
    start = Constant<value = bool {1}>()
    y, all = Loop("", start, x) <body = b(int64 i, bool on, float[n] s) => (bool more, float[n] t, float[n] e) {
        t = Add(s, s)  sum = ReduceSum<keepdims = 0>(t)  more = Less(sum, limit)
        forty = Constant<value = float {40}>()  large = Greater(sum, forty)
        e = If(large) <then_branch = a() => (float[n] r) { r = Neg(t) },
                       else_branch = c() => (float[n] r) { r = Identity(s) }>
    }>
}"""


def test_a_transformer(limits):
    ids = np.arange(66).reshape(2, 33) % 50
    assert_agrees(transformer(), {"ids": ids}, {"ids": ids[:1, :1]})


def test_a_conv_net(limits):
    assert_agrees(conv_net(), {"x": normal(2, 3, 18, 22)}, {"x": normal(1, 3, 5, 4)})


def test_a_model_with_branches_and_loops(limits):
    calls = [
        {"x": ramp(count), "limit": np.array(limit, np.float32)} for count, limit in ((4, 0), (3, 999), (900, 2e10))
    ]
    assert_agrees(parse(CONTROL), *calls)


@pytest.mark.parametrize("shape", [(0, 4, 8), (2, 0, 8), (2, 4, 0)])
@pytest.mark.parametrize(
    "nodes",
    [
        "y = Softmax(x)",
        "y = LogSoftmax<axis = 1>(x)",
        "y = ReduceSum(x, last)",
        "y = CumSum(x, one)",
        "t = Transpose<perm = [0, 2, 1]>(x)  y = MatMul(x, t)",
        "t = Transpose<perm = [0, 2, 1]>(x)  s = MatMul(x, t)  p = Softmax(s)  y = MatMul(p, x)",
    ],
)
def test_a_size_that_is_known_to_be_zero(nodes, shape):
    source = parse(f"(float{list(shape)} x) => (float[] y) {{ {nodes} }}", last=[2], one=np.int64(1))
    x = np.zeros(shape, np.float32)
    assert_array_equal(
        on_device(source, cache=False)(x), kiln.compile(source, device="cpu", cache=False)(x), strict=True
    )


def test_weights_and_the_arena_are_spread_over_small_buffers(monkeypatch):
    monkeypatch.setenv("TENSORKILN_OPENCL_LIMITS", SMALL_DEVICE)
    source, feeds = transformer(), {"ids": np.arange(99).reshape(3, 33) % 50}
    model = on_device(source)
    assert_allclose(model.run(feeds)["h2"], peer(source, feeds)[0], rtol=1e-4, atol=1e-5)
    page, runner = model.specializer.device.memory.page_bytes, model.specializer.executable.runner
    assert page == 64 << 10
    assert runner.weights.nbytes > page
    assert max(block.nbytes for block in runner.idle_contexts[0].blocks.values()) > page


def test_weights_are_copied_to_a_device_with_memory_of_its_own(monkeypatch):
    model, feeds = on_device(models.dense()), {"x": models.sawtooth(3, 8)}
    monkeypatch.setattr(model.specializer.device.memory, "is_shared", False)
    models.assert_right(model.run(feeds), models.dense(), feeds)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 2e-3), ("int8", 3e-2)])
def test_other_precisions(precision, tolerance):
    source = parse("(float[n, 256] x) => (float[n, 256] y) { h = MatMul(x, w) y = MatMul(h, w) }", w=weight(256, 256))
    feeds = {"x": normal(40, 256)}
    assert relative_error(on_device(source, precision=precision).run(feeds)["y"], peer(source, feeds)[0]) < tolerance


def test_a_streams_state_never_comes_to_the_host(monkeypatch):
    monkeypatch.setenv("TENSORKILN_DEBUG", "0")
    model = on_device("""(float[2, n] x, float[2, m] past) => (float[2, 1] y, float[2, ?] all) {
        all = Concat<axis = 1>(past, x)  axes = Constant<value = int64[1] {1}>()  y = ReduceSum(all, axes)
    }""")
    stream, queue, moved = model.stream({"past": "all"}), model.specializer.device.queue, []
    transfer = queue._transfer
    monkeypatch.setattr(queue, "_transfer", lambda *given: moved.append(given[3].nbytes) or transfer(*given))
    for turn in range(1, 60):
        assert_array_equal(stream.run({"x": [[1], [2]]})["y"], [[turn], [2 * turn]])
    assert max(moved) == 8
    assert_array_equal(stream.run({"x": [[1], [2]]}, ["all"])["all"], np.repeat([[1], [2]], 60, 1))


def test_a_torch_module():
    torch = pytest.importorskip("torch")
    module, x = torch.nn.Sequential(torch.nn.Linear(8, 6), torch.nn.Tanh()).eval(), torch.randn(3, 8)
    model = kiln.compile(module, device="opencl", example_inputs=(x,))
    assert model.specializer.executable.runner.variant.target == "opencl"
    torch.testing.assert_close(model(x), module(x))
    torch.testing.assert_close(model(model.to_device(x)), module(x))


def test_the_onnx_runtime_and_onnx_backend_interfaces(monkeypatch):
    source, feeds = models.dense(), {"x": models.sawtooth(3, 8)}
    monkeypatch.setenv("TENSORKILN_DEVICE", "opencl")
    session, prepared = ort.InferenceSession(source.SerializeToString()), onnx_backend.prepare(source, "OPENCL")
    assert (
        session._model.specializer.executable.runner.variant.target
        == prepared.model.specializer.executable.runner.variant.target
        == "opencl"
    )
    assert onnx_backend.supports_device("OPENCL")
    assert not onnx_backend.supports_device("OPENCL:99")
    for (y,) in (session.run(None, feeds), prepared.run(feeds)):
        models.assert_right({"y": y}, source, feeds)
