import json

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from tensorkiln.ops.scalars import SCALARS
from tests.diagnostics.planting import FAULTS, negative_logarithm, network, parse, random, spoil_weight, third_turn
from tests.frontends.onnx import spelling

X = random(4, 8)
LOWEST = float(np.finfo(np.float32).min)


def simple(body, **weights):
    return parse(f"simple (float[n, 8] x) => (float[n, 8] y) {{ {body} }}", **weights)


def first_bad(model, **feeds):
    return kiln.compile(model).trace(feeds or {"x": X}).first_bad


@pytest.mark.parametrize("place", ["FIRST", "SECOND"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_traced_to_its_node(fault, place):
    (plant, kind, cause), (model, feeds) = FAULTS[fault], network()
    finding = first_bad(plant(model, place), **feeds)
    assert (finding.node, finding.kind, finding.cause) == ("fault", kind, cause)
    assert finding.iteration == (2 if fault == "loop" else None)
    assert "fault" in finding.origins
    assert finding.leading_up[-1].number == finding.dispatch


def test_a_healthy_model_has_its_figures_and_no_finding():
    model, feeds = network()
    compiled = kiln.compile(model)
    trace = compiled.trace(feeds, keep=["active"])
    active, written = trace.tensors["active"], trace.dispatches[0].written
    assert trace.first_bad is None
    assert (written.minimum, written.maximum, written.zeros) == (0, active.max(), np.sum(active == 0))
    np.testing.assert_array_equal(trace.outputs["y"], compiled(**feeds))


@pytest.mark.parametrize(
    ("body", "weights", "node", "kind", "cause"),
    [
        ("z = Relu(x)  y = Div(one, z)", {"one": 1.0}, "Y", "infinity", "domain error"),
        ("z = Relu(x)  y = Log(z)", {}, "Y", "infinity", "domain error"),
        ("z = Sqrt(x)  y = Tanh(z)", {}, "Z", "nan", "domain error"),
        ("z = Relu(x)  u = Mul(z, k)  v = Mul(u, u)  y = Neg(v)", {"k": 1e30}, "V", "infinity", "overflow"),
        ("z = Mul(x, k)  h = Cast <to = 10> (z)  y = Cast <to = 1> (h)", {"k": 1e5}, "H", "infinity", "overflow"),
        ("z = Sub(x, k)  y = Exp(z)", {"k": 1e3}, "Y", "zeros", "underflow"),
        ("z = Mul(x, k)  u = Mul(z, z)  y = Add(u, x)", {"k": 1e-30}, "U", "zeros", "underflow"),
        ("z = Mul(x, k)  u = Mul(z, z)  y = Div(x, u)", {"k": 1e30}, "U", "infinity", "overflow"),
        ("z = Add(x, k)  y = Mul(z, x)", {"k": np.inf}, "Z", "infinity", "bad weight"),
        ("root = Sqrt(k)  y = Mul(x, root)", {"k": -1.0}, "ROOT", "nan", "domain error"),
        # The first NaN is masked away inside the same dispatch, and must not take the blame.
        ("z = Sqrt(x)  m = IsNaN(z)  u = Where(m, x, z)  y = Log(u)", {}, "Y", "nan", "domain error"),
    ],
)
def test_causes(body, weights, node, kind, cause):
    finding = first_bad(simple(body, **weights))
    assert (finding.node, finding.kind, finding.cause) == (node, kind, cause)


def test_a_bad_input_is_named_with_the_place_of_its_nan():
    model, feeds = network()
    feeds["x"][3, 5] = np.nan
    finding = first_bad(model, **feeds)
    assert (finding.node, finding.cause) == ("FIRST", "bad input")
    assert "the input 'x', which holds NaN in 1 of 256 places, first at [3, 5]" in finding.message


@pytest.mark.parametrize("value", [np.inf, -np.inf])
def test_an_infinite_weight_is_no_mask(value):
    model, feeds = network()
    finding = first_bad(spoil_weight(model, "SECOND", value), **feeds)
    assert (finding.node, finding.cause) == ("fault", "bad weight")


MASKS = {
    "chosen": "keep = Cast <to = 9> (mask)  scores = Where(keep, x, minus)",
    "added": "keep = Cast <to = 9> (mask)  bias = Where(keep, zero, minus)  scores = Add(x, bias)",
    "logarithm": "bias = Log(mask)  scores = Add(x, bias)",
    "twice": "off = Sub(one, mask)  bias = Mul(off, lowest)  once = Add(x, bias)  scores = Add(once, bias)",
}


def masked(kind):
    text = f"""masked (float[n, 8] x, float[n, 8] mask) => (float[n, 8] scores, float[n, 8] y) {{
        {MASKS[kind]}  y = Softmax(scores)
    }}"""
    return kiln.compile(parse(text, minus=-np.inf, zero=0.0, one=1.0, lowest=LOWEST))


@pytest.mark.parametrize("kind", MASKS)
def test_a_mask_of_minus_infinity_is_no_finding_until_it_covers_a_row(kind):
    model, mask = masked(kind), np.tri(4, 8, dtype=np.float32)
    trace = model.trace({"x": X, "mask": mask})
    assert np.isneginf(trace.outputs["scores"]).any()
    assert trace.first_bad is None
    assert model.trace({"x": X, "mask": np.ones_like(mask)}).first_bad is None
    mask[2] = 0
    finding = model.trace({"x": X, "mask": mask}).first_bad
    assert (finding.node, finding.cause) == (("SCORES", "overflow") if kind == "twice" else ("Y", "mask"))


def test_a_relu_is_dead_only_if_a_large_tensor_is_all_zeros():
    model = kiln.compile(simple("z = Sub(x, k)  y = Relu(z)", k=100.0))
    assert model.trace({"x": X}).first_bad is None
    assert model.trace({"x": np.zeros((64, 8), np.float32)}).first_bad is None
    finding = model.trace({"x": random(64, 8)}).first_bad
    assert (finding.node, finding.kind, finding.cause) == ("Y", "zeros", "dead activation")


def test_every_node_finds_what_no_dispatch_stores():
    model = kiln.compile(simple("z = Mul(x, k)  huge = Exp(z)  y = Tanh(huge)", k=1e3))
    assert model.trace({"x": X}).first_bad is None
    assert model.trace({"x": X}, every_node=True).first_bad.node == "HUGE"


def test_a_nan_that_ends_the_run_with_a_bad_index_is_still_reported():
    text = """lookup (float[n, 8] x) => (float[n, 8] z, float[n, 8] y) {
        z = Log(x)  soft = Softmax(z)  lost = IsNaN(soft)  place = Where(lost, far, near)  y = Gather(table, place)
    }"""
    model = kiln.compile(parse(text, far=np.int64(99), near=np.int64(0), table=random(4)))
    with pytest.raises(kiln.InputError):
        model(X)
    trace = model.trace({"x": X})
    assert (trace.first_bad.node, trace.outputs) == ("Z", None)


def test_wrong_code_is_told_from_a_wrong_model(monkeypatch):
    monkeypatch.setitem(SCALARS, "tanh", SCALARS["tanh"]._replace(lower=SCALARS["log"].lower))
    finding = first_bad(simple("y = Tanh(x)"))
    assert (finding.node, finding.cause, finding.origins) == (None, "compiled code", ("Y",))


def test_any_tensor_can_be_kept():
    model, feeds = network()
    weights = {weight.name: onnx.numpy_helper.to_array(weight) for weight in model.graph.initializer}
    kept = kiln.compile(model).trace(feeds, keep=["x", "w1", "first", "active", "second", "y"]).tensors
    np.testing.assert_array_equal(kept["x"], feeds["x"])
    np.testing.assert_array_equal(kept["w1"], weights["w1"])
    np.testing.assert_allclose(kept["first"], feeds["x"] @ weights["w1"], atol=1e-5)
    np.testing.assert_allclose(kept["second"], kept["active"] @ weights["w2"], atol=1e-5)


def test_aliases_shapes_and_tensors_in_loops_can_be_kept():
    model = simple("same = Identity(x)  size = Shape(same)  z = Reshape(same, size)  u = Neg(z)  y = Abs(u)")
    kept = kiln.compile(third_turn(model, "U")).trace({"x": X}, keep=["same", "size", "left", "planted_on"]).tensors
    np.testing.assert_array_equal(kept["same"], X)
    np.testing.assert_array_equal(kept["planted_on"], -X)
    assert (kept["size"].tolist(), kept["left"]) == ([4, 8], -2.5)


def test_an_unknown_name_gets_a_suggestion():
    model, feeds = network()
    with pytest.raises(kiln.InputError, match="Did you mean 'biased'"):
        kiln.compile(model).trace(feeds, keep=["biassed"])
    with pytest.raises(kiln.InputError, match="must be a list"):
        kiln.compile(model).trace(feeds, keep="biased")


def test_a_model_from_the_cache_or_from_large_bytes_finds_its_source(tmp_path, monkeypatch):
    model, feeds = network()
    onnx.save(negative_logarithm(model, "SECOND"), path := tmp_path / "model.onnx")
    kiln.compile(path)
    cached = kiln.compile(path)
    assert "building kernels" not in cached.specializer.executable.startup.seconds
    assert cached.trace(feeds).first_bad.node == "fault"
    monkeypatch.setattr("tensorkiln.runtime.files.snapshots._MAX_IN_MEMORY", 0)
    assert first_bad(model, **feeds).node == "fault"


def test_without_the_source_only_the_dispatch_is_named(tmp_path):
    model, feeds = network()
    onnx.save(negative_logarithm(model, "SECOND"), path := tmp_path / "model.onnx")
    orphan = kiln.compile(path)
    orphan.save(tmp_path / "model.kiln")
    path.unlink()
    for compiled, reason in ((orphan, "has changed or gone"), (kiln.load(tmp_path / "model.kiln"), "machine code")):
        trace = compiled.trace(feeds, keep=["active"])
        assert (trace.first_bad.node, trace.first_bad.kind, trace.first_bad.cause) == (None, "nan", "unknown")
        assert "fault" in trace.first_bad.origins
        assert reason in trace.first_bad.message
        assert trace.tensors["active"].shape == (8, 64)
        with pytest.raises(kiln.InputError, match=f"needs the source model.*{reason}"):
            compiled.trace(feeds, keep=["first"])


def test_a_model_that_specialises_can_be_traced_profiled_and_compared():
    text = "squeezing (float[1, 8] x, int64[k] axes) => (float[] y) { z = Unsqueeze(x, axes)  y = Sqrt(z) }"
    model, feeds = kiln.compile(parse(text)), {"x": X[:1], "axes": [0, 1]}
    assert model.trace(feeds).first_bad.node == "Y"
    assert model.profile(feeds, seconds=0).dispatches[0].name == "Y"
    assert kiln.compare(parse(text), feeds).ok


@pytest.mark.parametrize("fault", FAULTS)
def test_a_dump_is_a_smaller_valid_model_with_the_same_finding(fault, command, tmp_path):
    plant, _, cause = FAULTS[fault]
    whole = plant(network()[0], "SECOND")
    status, text, _ = command("trace", whole, "-i", "x=8x32", "--dump", tmp_path)
    assert status == 1
    assert "node      fault" in text
    small = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(small)
    assert len(small.graph.node) < len(whole.graph.node) - 4
    status, text, _ = command("trace", tmp_path / "model.onnx", "--inputs", tmp_path / "inputs.npz", "--json")
    finding = json.loads(text)["first_bad"]
    assert (status, finding["node"], finding["cause"]) == (1, "fault", cause)


def test_a_dump_brings_the_function_and_the_weights_around_its_node(command, tmp_path):
    model = parse("""calling (float[n, 64] x) => (float[n, 64] y) { z = Softmax(x)  y = own.Layer(z) }
        <domain: "own", opset_import: ["": 18]>
        Layer (a) => (c) { w = Constant <value = float {0}> ()  b = MatMul(a, w)  c = Log(b) }""")
    model.opset_import.add(domain="own", version=1)
    model.functions[0].node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(random(64, 64)))
    assert command("trace", model, "-i", "x=4x64", "--dump", tmp_path)[0] == 1
    status, text, _ = command("trace", tmp_path / "model.onnx", "--inputs", tmp_path / "inputs.npz", "--json")
    assert (status, json.loads(text)["first_bad"]["node"]) == (1, "Y/Log:c")


def test_break_stops_before_a_later_fault_and_dumps_that_dispatch(command, tmp_path):
    model = negative_logarithm(network()[0], "THIRD")
    status, text, _ = command(
        "trace", model, "-i", "x=8x32", "--break", 1, "--keep", "first", "--dump", tmp_path, "--json"
    )
    document = json.loads(text)
    assert (status, [each["number"] for each in document["dispatches"]]) == (0, [0, 1])
    assert {("reads", "active"), ("writes", "joined")} <= {(x["role"], x["name"]) for x in document["tensors"]}
    assert [node.name for node in onnx.load(tmp_path / "model.onnx").graph.node] == ["SECOND", "JOINED"]
    assert np.load(tmp_path / "tensors.npz")["first"].shape == (8, 64)
    status, _, notes = command("trace", model, "-i", "x=8x32", "--break", 99)
    assert (status, "there is no dispatch 99" in notes) == (2, True)


@pytest.mark.on_opencl_too
def test_attention_that_is_split_over_its_keys_gives_no_finding():
    text = """(float[1, 2, 1, 16] q, float[1, 2, n, 16] k, float[1, 2, n, 16] v, bool[1, n] mask)
        => (float[1, 2, 1, 16] y) { y = Attention(q, k, v, mask) }"""
    feeds = {"q": random(1, 2, 1, 16), "k": random(1, 2, 4096, 16), "v": random(1, 2, 4096, 16)}
    trace = kiln.compile(spelling.parse(text, opset=23)).trace(feeds | {"mask": np.arange(4096)[None] < 9})
    assert "split-K combine" in [dispatch.kind for dispatch in trace.dispatches]
    assert trace.first_bad is None
    assert all(dispatch.written.is_finite for dispatch in trace.dispatches)
