"""Each verdict is also checked by running: three rows together, against each of them alone."""

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from tensorkiln.api.options import checked_config, checked_options
from tensorkiln.frontends.source import Source
from tensorkiln.pipeline import row_dependence

CONSTANTS = """
    zero = Constant<value = int64[1] {0}>()  one = Constant<value = int64[1] {1}>()
    back = Constant<value = int64[1] {-1}>()  far = Constant<value = int64[1] {-99}>()
    first = Constant<value = int64 {0}>()  second = Constant<value = int64 {1}>()
    flat = Constant<value = int64[2] {-1, 4}>()  shape = Shape(x)  count = Gather(shape, first)
    w = Constant<value = float[4, 4] {1, 2, 3, 4, 0, 1, 0, 2, 3, 1, 1, 0, 2, 0, 1, 1}>()
"""
LOOP = """y = Loop({}, "", x) <body = step (int64 i, bool c, float[n, l, 4] a) => (bool d, float[n, l, 4] b) {{
    d = Identity(c)  b = {} }}>"""

INDEPENDENT = {
    "two inputs": "y = Mul(x, z)",
    "attention": "t = Transpose<perm = [0, 2, 1]>(z)  s = MatMul(x, t)  p = Softmax(s)  y = MatMul(p, x)",
    "rows merged into a matrix": "a = Reshape(x, flat)  b = MatMul(a, w)  y = Reshape(b, shape)",
    "the sequence first": """t = Transpose<perm = [1, 0, 2]>(x)  s = Shape(t)  a = Reshape(t, flat)  b = MatMul(a, w)
        c = Softmax(b)  d = Reshape(c, s)  y = Transpose<perm = [1, 0, 2]>(d)""",
    "a scan within rows": "y = CumSum(x, second)",
    "a sort within rows": "y, i = TopK(x, one)",
    "a mean within rows": "y = ReduceMean(x, one)",
    "a loop": "steps = Gather(shape, second)" + LOOP.format("steps", "Softmax(a)"),
    "a mask as transformers indexes it": """l = Gather(shape, second)  f = Reshape(z, flat)
        r = Range(first, count, second)  c = Range(first, l, second)  s = Mul(r, l)  u = Unsqueeze(s, one)
        i = Add(u, c)  g = Gather(f, i)  y = Mul(x, g)""",
    "concatenation within rows": "y = Concat<axis = 1>(x, z)",
}
DEPENDENT = {
    "a mean over rows": "m = ReduceMean(x, zero)  y = Sub(x, m)",
    "softmax over rows": "y = Softmax<axis = 0>(x)",
    "a scan over rows": "y = CumSum(x, first)",
    "a range for the batch": "q, s, p = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, p)",
    "reversed rows": "y = Slice(x, back, far, zero, back)",
    "the first row": "r = Slice(x, zero, one)  y = Add(x, r)",
    "the number of rows": "c = Cast<to = 1>(count)  y = Div(x, c)",
    "a row's position": """r = Range(first, count, second)  c = Cast<to = 1>(r)  t = Transpose(x)  s = Add(t, c)
        y = Transpose(s)""",
    "a reshape that deals rows out": "t = Transpose<perm = [1, 0, 2]>(x)  y = Reshape(t, shape)",
    "a product of all rows": """a = Reshape(x, flat)  t = Transpose(a)  g = MatMul(t, a)  y = MatMul(x, g)""",
    "rows chosen by data": "m = ArgMax<axis = 0, keepdims = 1>(x)  e = Expand(m, shape)  y = GatherElements(z, e)",
    "a loop that mixes": "steps = Gather(shape, second)" + LOOP.format("steps", "Softmax<axis = 0>(a)"),
    "a loop for each row": LOOP.format("count", "Sin(a)"),
    "random numbers": "r = RandomUniformLike<seed = 1.0>(x)  y = Add(x, r)",
    "twice the rows": "y = Concat<axis = 0>(x, z)",
}


def content_of(body, rows="n"):
    head = f'<ir_version: 10, opset_import: ["": 21]> model (float[{rows}, l, 4] x, float[n, l, 4] z) => (float[] y)'
    return onnx.parser.parse_model(f"{head} {{ {CONSTANTS} {body} }}").SerializeToString()


def dependence(content):
    return row_dependence(Source.of(content), checked_options(checked_config("cpu", None)))


@pytest.mark.parametrize("case", INDEPENDENT | DEPENDENT)
def test_the_proof_agrees_with_what_happens(case):
    content = content_of((INDEPENDENT | DEPENDENT)[case])
    model, (x, z) = kiln.compile(content), np.random.default_rng(0).standard_normal((2, 3, 5, 4), np.float32)
    alone = np.concatenate([model(x[row, None], z[row, None]) for row in range(3)])
    assert np.allclose(model(x, z), alone, atol=1e-5) == (case in INDEPENDENT)
    assert (dependence(content) is None) == (case in INDEPENDENT), dependence(content)


def test_the_reason_names_its_place():
    assert dependence(content_of("[spread] y = Softmax<axis = 0>(x)")).startswith("node 'spread' may mix rows")
    assert dependence(content_of("y = Mul(x, z)", rows=1)) == "input 'x' has no first axis that varies"
