"""Very long chains compile, and what lies past a limit is a clear error."""

import numpy as np
import pytest

import tensorkiln as kiln
from tests.frontends.onnx.spelling import assert_agrees, build, normal, parse
from tests.stress.amounts import ending_a_hang


def stacked(layer, count, shape, /, **weights):
    """In `layer`, `{x}` is its input, `{y}` its output, and `{n}` its number. Each has weights of its own."""
    body = "\n".join(layer.format(x=f"t{n}", y=f"t{n + 1}", n=n) for n in range(count))
    own = {f"{name}{n}": array + (array.dtype.kind == "f") * n for n in range(count) for name, array in weights.items()}
    return parse(f"(float[{shape}] t0) => (float[{shape}] t{count}) {{ {body} }}", **own)


def chain(layer, count, shape, **weights):
    model = stacked(layer, count, shape, **{name: np.array(value) for name, value in weights.items()})
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (chain("{y} = Sin({x})", 500, "n"), (3,)),
        (chain("a{n} = Transpose({x})  {y} = Reshape(a{n}, s{n})", 130, "4, 6", s=[4, 6]), (4, 6)),
        (chain("{y} = Slice({x}, a{n}, b{n})", 60, "n", a=[1], b=[2**62]), (100,)),
        (chain("{y} = Unsqueeze({x}, a{n})", 63, "n", a=[0]), (3,)),
    ],
    ids=["arithmetic", "views", "sizes that each follow from the last", "axes"],
)
def test_a_long_chain(model, shape):
    with ending_a_hang():
        assert_agrees(model, {"t0": normal(*shape)})


SQUARING = "s{n} = Shape({x})  {y} = Tile({x}, s{n})"
THINNING = "c{n} = Concat<axis = 0>({x}, {x}, t0)  {y} = Slice(c{n}, a{n}, b{n}, z{n}, s{n})"
PAST_A_LIMIT = {
    "'t0' has 65 axes. The limit is 64": chain("{y} = Relu({x})", 1, ", ".join(["1"] * 65)),
    "Unsqueeze.* 65 axes. The limit is 64": chain("{y} = Unsqueeze({x}, a{n})", 64, "n", a=[0]),
    "Tile.* more than 256 dynamic sizes": chain(SQUARING, 40, "n"),
    "nests too deeply.*\n.*shapes=": chain(THINNING, 400, "n", a=[1], b=[10**6], z=[0], s=[3]),
}


@pytest.mark.parametrize("message", PAST_A_LIMIT)
def test_past_a_limit(message):
    with ending_a_hang(), pytest.raises(kiln.UnsupportedError, match=message):
        build(PAST_A_LIMIT[message])


def test_a_size_of_too_many_terms():
    model = chain("p{n} = Pad({x}, one{n})  s{n} = Shape(p{n})  {y} = Tile(p{n}, s{n})", 40, "n", one=[0, 1])
    with ending_a_hang(), pytest.raises(kiln.UnsupportedError, match="which is the limit"):
        build(model)


def test_a_transposed_convolution_of_an_enormous_stride_is_refused():
    graph = "(float[1, 2, 3] x) => (float[1, 2, ?] y) { y = ConvTranspose<strides = [1000000]>(x, w) }"
    with ending_a_hang(5), pytest.raises(kiln.UnsupportedError, match="limit is 4,096"):
        kiln.compile(parse(graph, w=normal(2, 2, 3)))
