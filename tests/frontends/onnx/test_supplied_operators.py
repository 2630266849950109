"""An operator that is missing, supplied as an ONNX function."""

import textwrap

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from tests.docs import scenes
from tests.frontends.onnx.spelling import build, normal, one_node
from tools.list_operators import PAGE
from tools.manual import Page

X = normal(3, 4)


@pytest.mark.parametrize(
    ("domain", "op_type"), [("", "Novel"), ("ai.onnx", "Novel"), ("com.microsoft", "Novel"), ("my.own", "Relu")]
)
def test_the_outline_in_the_error_needs_only_a_body(domain, op_type):
    model, feeds = one_node(op_type, [X, X + 1], outputs=2, domain=domain, gain=3.0)
    with pytest.raises(kiln.UnsupportedError, match="Supply each as an ONNX function") as refusal:
        build(model)
    outline = textwrap.dedent(str(refusal.value).partition("shows:\n")[2])
    body = "g = Constant<value_float: float = @gain>()  y0 = Mul(x0, g)  y1 = Sub(x1, x0)"
    exec(outline.replace("...", body), {"model": model, "onnx": onnx})
    np.testing.assert_allclose(build(model)(**feeds), [3 * X, np.ones_like(X)], rtol=1e-6)


def test_a_function_replaces_a_standard_operator_and_gets_its_defaults():
    model, _ = one_node("LeakyRelu", [X])
    text = """<domain: "", opset_import: ["": 13]>
        LeakyRelu <alpha> (x) => (y) { a = Constant<value_float: float = @alpha>()  y = Add(x, a) }"""
    model.functions.append(onnx.parser.parse_function(text))
    np.testing.assert_allclose(build(model)(X), X + 0.01, rtol=1e-6)


def test_the_manuals_function_computes_its_operator(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scenes.operators()
    with pytest.raises(kiln.UnsupportedError, match=r"com\.example\.SoftClip"):
        build("custom.onnx")
    names = {"kiln": kiln, "onnx": onnx, "x": scenes.IMAGE}
    (block,) = Page(PAGE).blocks()
    exec(block.text, names)
    np.testing.assert_allclose(names["y"], 0.5 * np.tanh(scenes.IMAGE / 0.5), rtol=1e-5)
