import json

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln import ops, passes
from tensorkiln.graph import rule
from tensorkiln.ops.scalars import SCALARS
from tests.diagnostics.planting import network, parse, random, third_turn
from tests.frontends.onnx.spelling import one_node

X = random(4, 8)


@rule("maximum")
def relu_as_absolute(node):
    return ops.elementwise("absolute", node.inputs[0])


@rule("tanh")
def tanh_as_sigmoid(node):
    """Exact on paper, and in float64 too."""
    return ops.subtract(ops.multiply(ops.elementwise("sigmoid", ops.multiply(node.inputs[0], 2.0)), 2.0), 1.0)


def plant_rule(monkeypatch, wrong):
    monkeypatch.setitem(passes.PHASES, "planted", (wrong,))


def test_a_healthy_model_has_a_small_error_in_every_dispatch():
    report = kiln.compare(*network())
    assert (report.ok, report.first_divergence, report.tolerance) == (True, None, 1e-4)
    assert [each.number for each in report.dispatches] == [0, 1, 2, 3]
    assert all(0 < each.added < 1e-6 for each in report.dispatches)
    assert report.dispatches[0].inherited == 0 < report.dispatches[1].inherited


def test_a_wrong_rewrite_is_placed_and_named(monkeypatch):
    plant_rule(monkeypatch, relu_as_absolute)
    report = kiln.compare(*network(), bisect=True)
    first, *later = report.dispatches
    assert not report.ok
    assert (report.first_divergence.dispatch, report.first_divergence.cause) == (0, "compiled code")
    assert first.added > 0.1
    assert all(each.added < 1e-6 and each.inherited > 0.1 for each in later)
    assert (report.bisection.rule, report.bisection.origins) == ("relu_as_absolute", ("ACTIVE",))


def test_a_rewrite_that_only_loses_precision_is_named(monkeypatch):
    plant_rule(monkeypatch, tanh_as_sigmoid)
    model = parse("tiny (float[n, 8] x) => (float[n, 8] y) { y = Tanh(x) }")
    bisection = kiln.compare(model, {"x": X * 1e-6}, bisect=True).bisection
    assert bisection.rule == "tanh_as_sigmoid"
    assert "exact in float64" in bisection.message


def test_a_wrong_kernel_is_blamed_on_no_rewrite(monkeypatch):
    monkeypatch.setitem(SCALARS, "tanh", SCALARS["tanh"]._replace(lower=SCALARS["erf"].lower))
    report = kiln.compare(*network(), bisect=True)
    assert (report.first_divergence.node, report.first_divergence.cause) == ("Y", "compiled code")
    assert report.bisection.rule is None


def test_rounding_is_traced_to_the_node_that_loses_the_result():
    text = """variance (float[n, 8] x) => (float[n, 1] y) {
        square = Mul(x, x)  mean_square = ReduceMean(square, last)
        mean = ReduceMean(x, last)  square_mean = Mul(mean, mean)
        variance = Sub(mean_square, square_mean)  y = Neg(variance)
    }"""
    divergence = kiln.compare(parse(text, last=np.array([-1])), {"x": X + 1000}).first_divergence
    assert (divergence.node, divergence.cause) == ("VARIANCE", "rounding")


def test_narrow_floats_get_a_wider_tolerance_but_may_not_overflow():
    model = parse("half (float16[n, 8] x) => (float16[n, 8] y) { square = Mul(x, x)  y = Softmax(square) }")
    report = kiln.compare(model, {"x": X.astype(np.float16)})
    assert (report.ok, report.tolerance) == (True, 1e-2)
    assert not kiln.compare(model, {"x": X.astype(np.float16)}, tolerance=1e-6).ok
    model = parse("half (float16[n, 8] x) => (float16[n, 8] y) { y = Mul(x, x) }")
    assert kiln.compare(model, {"x": X.astype(np.float16) * 1000}).first_divergence.node == "Y"


def test_the_error_of_int8_is_put_down_to_the_precision():
    model = parse("wide (float[n, 512] x) => (float[n, 512] y) { y = MatMul(x, w) }", w=random(512, 512))
    feeds = {"x": random(16, 512)}
    assert kiln.compare(model, feeds, precision="int8").ok
    divergence = kiln.compare(model, feeds, precision="int8", tolerance=1e-4).first_divergence
    assert (divergence.node, divergence.cause) == ("Y", "precision")


def test_a_dispatch_inside_a_loop_is_compared_in_every_turn(monkeypatch):
    model, feeds = network()
    third_turn(model, "SECOND").graph.initializer[-1].raw_data = np.float32(9).tobytes()
    assert kiln.compare(model, feeds).ok
    monkeypatch.setitem(SCALARS, "sqrt", SCALARS["sqrt"]._replace(lower=SCALARS["tanh"].lower))
    assert "fault" in kiln.compare(model, feeds).first_divergence.origins


def test_merged_products_are_compared_though_the_source_lacks_their_result():
    text = """siblings (float[n, 8] x) => (float[n, 64] y) {
        a = MatMul(x, p)  b = MatMul(x, q)  left = Softmax(a)  right = Softmax(b)  y = Mul(left, right)
    }"""
    first = kiln.compare(parse(text, p=random(8, 64), q=random(8, 64, seed=1)), {"x": X}).dispatches[0]
    assert (first.number, set(first.origins)) == (0, {"A", "B"})
    assert 0 < first.added < 1e-6


def test_the_command_names_the_rule_and_fails(command, monkeypatch):
    model, _ = network()
    status, text, notes = command("compare", model, "--json")
    assert (status, json.loads(text)["ok"], "Made up input 'x'" in notes) == (0, True, True)
    plant_rule(monkeypatch, relu_as_absolute)
    status, text, _ = command("compare", model, "--bisect")
    assert status == 1
    assert "the rule relu_as_absolute at 'ACTIVE'" in text


def test_an_artifact_or_a_bad_tolerance_is_refused(command, tmp_path):
    model, feeds = network()
    kiln.compile(model).save(tmp_path / "model.kiln")
    status, _, notes = command("compare", tmp_path / "model.kiln")
    assert (status, "needs the source model" in notes) == (2, True)
    with pytest.raises(kiln.InputError, match="tolerance must be"):
        kiln.compare(model, feeds, tolerance=-1)


def test_the_copy_that_a_scatter_starts_from_is_not_held_against_its_result():
    model, feeds = one_node("ScatterElements", [X, np.zeros((1, 8), np.int64), X[1:2]])
    assert kiln.compare(model, feeds).ok
