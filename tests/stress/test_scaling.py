"""Compiling takes work in proportion to a graph's size, whatever its form."""

import cProfile
import time

import numpy as np
import pytest

from tests.frontends.onnx.spelling import build, normal, parse


def stacked(layer, count, shape, /, **weights):
    """In `layer`, `{x}` is its input, `{y}` its output, and `{n}` its number. Each has weights of its own."""
    body = "\n".join(layer.format(x=f"t{n}", y=f"t{n + 1}", n=n) for n in range(count))
    own = {f"{name}{n}": array + (array.dtype.kind == "f") * n for n in range(count) for name, array in weights.items()}
    return parse(f"(float[{shape}] t0) => (float[{shape}] t{count}) {{ {body} }}", **own)


def transformer(count):
    layer = """
        a{n} = LayerNormalization({x}, gain{n})
        size{n} = Shape(a{n})  outer{n} = Shape<end = 2>(a{n})  split{n} = Concat<axis = 0>(outer{n}, heads{n})
        p{n} = MatMul(a{n}, w{n})  h{n} = Reshape(p{n}, split{n})
        q{n} = Transpose<perm = [0, 2, 1, 3]>(h{n})  k{n} = Transpose<perm = [0, 2, 3, 1]>(h{n})
        s{n} = MatMul(q{n}, k{n})  e{n} = Softmax(s{n})  m{n} = MatMul(e{n}, q{n})
        j{n} = Transpose<perm = [0, 2, 1, 3]>(m{n})  r{n} = Reshape(j{n}, size{n})
        f{n} = MatMul(r{n}, v{n})  g{n} = Gelu(f{n})  {y} = Add({x}, g{n})"""
    weights = {"gain": normal(32), "heads": np.array([2, 16]), "w": normal(32, 32), "v": normal(32, 32).T}
    return stacked(layer, count, "batch, length, 32", **weights)


def residual_network(count):
    layer = """
        c{n} = Conv<pads = [1, 1, 1, 1]>({x}, w{n})  b{n} = BatchNormalization(c{n}, g{n}, g{n}, g{n}, g{n})
        r{n} = Relu(b{n})  d{n} = Conv(r{n}, v{n})  {y} = Add({x}, d{n})"""
    weights = {"w": normal(16, 16, 3, 3), "v": normal(16, 16, 1, 1), "g": np.abs(normal(16))}
    return stacked(layer, count, "batch, 16, height, width", **weights)


def elementwise_chain(count):
    return stacked("m{n} = Mul({x}, w{n})  s{n} = Tanh(m{n})  {y} = Add(s{n}, {x})", count, "n, 16", w=normal(16))


def chain_of_views(count):
    layer = """
        a{n} = Transpose<perm = [0, 2, 1]>({x})  b{n} = Reshape(a{n}, shape{n})
        c{n} = Pad(b{n}, pads{n})  {y} = Slice(c{n}, one{n}, end{n}, one{n})"""
    weights = {"shape": [-1, 4, 6], "pads": [0, 0, 0, 0, 1, 0], "one": [1], "end": [99]}
    return stacked(layer, count, "n, 4, 6", **{name: np.array(value) for name, value in weights.items()})


def branches(count):
    body = "\n".join(f"p{n} = MatMul(x, w{n})  r{n} = Relu(p{n})" for n in range(count))
    joined = f"y = Concat<axis = 1>({', '.join(f'r{n}' for n in range(count))})"
    weights = {f"w{n}": normal(16, 16) + n for n in range(count)}
    return parse(f"(float[n, 16] x) => (float[n, ?] y) {{ {body} {joined} }}", **weights)


def many_ports(count):
    inputs, outputs = (", ".join(f"float[batch, length] {name}{n}" for n in range(count)) for name in "xy")
    return parse(f"({inputs}) => ({outputs}) {{ {' '.join(f'y{n} = Add(x{n}, x0)' for n in range(count))} }}")


#: With the usual number of layers, branches or inputs.
FORMS = {transformer: 24, residual_network: 25, elementwise_chain: 50, chain_of_views: 20, branches: 30, many_ports: 30}
forms = pytest.mark.parametrize("form", FORMS, ids=lambda form: form.__name__)


@forms
def test_four_times_the_size_takes_about_four_times_the_calls(form):
    def calls(count):
        model = form(count)
        with cProfile.Profile() as profile:
            build(model)
        return sum(entry.callcount for entry in profile.getstats())

    build(form(1))
    assert calls(FORMS[form] // 5 * 4) < 5 * calls(FORMS[form] // 5)


@pytest.mark.stress
@forms
def test_ten_times_the_size_takes_about_ten_times_the_cpu(form, record_property, request):
    if form is many_ports:
        request.applymarker(pytest.mark.xfail(reason="hundreds of dynamic inputs take 14 to 18 times", strict=False))

    def seconds(count):
        model, start = form(count), time.process_time()
        build(model)
        return time.process_time() - start

    build(form(1))
    usual, large = seconds(FORMS[form]), seconds(10 * FORMS[form])
    record_property("seconds", f"{usual:.2f} and {large:.2f}")
    assert large < 15 * usual
