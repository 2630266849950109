"""Synthetic ONNX graphs that grow along one dimension each, to show how compile time scales."""

from collections.abc import Callable, Iterable

import numpy as np
import onnx.parser
from onnx import ModelProto, numpy_helper


def _model(inputs: str, outputs: str, body: str, /, **weights: object) -> ModelProto:
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> g ({inputs}) => ({outputs}) {{ {body} }}'
    )
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items())
    return model


def _normal(*shape: int) -> np.ndarray:
    """Small enough that hundreds of layers do not amplify rounding errors."""
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / np.float32(np.sqrt(np.prod(shape)))


def _rotation(size: int) -> np.ndarray:
    """Under which a signal neither grows nor fades."""
    return np.ascontiguousarray(np.linalg.qr(_normal(size, size)).Q)


def feeds_for(model: ModelProto) -> dict[str, np.ndarray]:
    """Every dynamic size is 3."""
    generator = np.random.default_rng(0)
    shapes = {x.name: [axis.dim_value or 3 for axis in x.type.tensor_type.shape.dim] for x in model.graph.input}
    return {name: generator.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def _each(text: str, numbers: int | Iterable[int], between: str = ", ") -> str:
    """In `text`, `{n}` is a number and `{m}` the next."""
    return between.join(text.format(n=n, m=n + 1) for n in (range(numbers) if isinstance(numbers, int) else numbers))


def _numbered(count: int, **weights: np.ndarray) -> dict[str, np.ndarray]:
    """A copy of each for every layer. Floats are made to differ, or they would be merged."""
    scaled = (
        (name, n, x * np.float32(1 + n / 4096) if x.dtype.kind == "f" else x)
        for n in range(count)
        for name, x in weights.items()
    )
    return {f"{name}{n}": x for name, n, x in scaled}


def _stacked(layer: str, count: int, shape: str, /, **weights: np.ndarray) -> ModelProto:
    """A layer makes `t{m}` of `t{n}`, and has weights of its own."""
    ports = f"float[{shape}] t0", f"float[{shape}] t{count}"
    return _model(*ports, _each(layer, count, "\n"), **_numbered(count, **weights))


def transformer(count: int) -> ModelProto:
    """Transformer layers"""
    layer = """
        a{n} = LayerNormalization(t{n}, gain{n})
        size{n} = Shape(a{n})  outer{n} = Shape<end = 2>(a{n})  split{n} = Concat<axis = 0>(outer{n}, heads{n})
        p{n} = MatMul(a{n}, w{n})  h{n} = Reshape(p{n}, split{n})
        q{n} = Transpose<perm = [0, 2, 1, 3]>(h{n})  k{n} = Transpose<perm = [0, 2, 3, 1]>(h{n})
        s{n} = MatMul(q{n}, k{n})  e{n} = Softmax(s{n})  m{n} = MatMul(e{n}, q{n})
        j{n} = Transpose<perm = [0, 2, 1, 3]>(m{n})  r{n} = Reshape(j{n}, size{n})
        f{n} = MatMul(r{n}, v{n})  g{n} = Gelu(f{n})  t{m} = Add(t{n}, g{n})"""
    weights = {"gain": _normal(32), "heads": np.array([2, 16]), "w": _normal(32, 32), "v": _normal(32, 32).T}
    return _stacked(layer, count, "batch, length, 32", **weights)


def residual_network(count: int) -> ModelProto:
    """Residual blocks of convolutions"""
    layer = """
        c{n} = Conv<pads = [1, 1, 1, 1]>(t{n}, w{n})  b{n} = BatchNormalization(c{n}, g{n}, g{n}, g{n}, g{n})
        r{n} = Relu(b{n})  d{n} = Conv(r{n}, v{n})  t{m} = Add(t{n}, d{n})"""
    weights = {"w": _normal(16, 16, 3, 3), "v": _normal(16, 16, 1, 1), "g": np.abs(_normal(16))}
    return _stacked(layer, count, "batch, 16, height, width", **weights)


_ELEMENTWISE = "m{n} = Mul(t{n}, w{n})  s{n} = Tanh(m{n})  t{m} = Add(s{n}, t{n})"


def elementwise_chain(count: int) -> ModelProto:
    """Elementwise residual steps"""
    return _stacked(_ELEMENTWISE, count, "n, 16", w=_normal(16))


def long_epilogue(count: int) -> ModelProto:
    """Elementwise steps behind a matmul"""
    body = "t0 = MatMul(x, v) " + _each(_ELEMENTWISE, count, "\n")
    return _model("float[n, 16] x", f"float[n, 16] t{count}", body, v=_rotation(16), **_numbered(count, w=_normal(16)))


def chain_of_views(count: int) -> ModelProto:
    """Transposes, reshapes, pads and slices in a chain"""
    layer = """
        a{n} = Transpose<perm = [0, 2, 1]>(t{n})  b{n} = Reshape(a{n}, shape{n})
        c{n} = Pad(b{n}, pads{n})  t{m} = Slice(c{n}, one{n}, end{n}, one{n})"""
    weights = {"shape": [-1, 4, 6], "pads": [0, 0, 0, 0, 1, 0], "one": [1], "end": [99]}
    return _stacked(layer, count, "n, 4, 6", **{name: np.array(value) for name, value in weights.items()})


def branches(count: int) -> ModelProto:
    """Matmuls of one input, concatenated"""
    body = _each("p{n} = MatMul(x, w{n})  r{n} = Relu(p{n})", count, "\n")
    body += f" y = Concat<axis = 1>({_each('r{n}', count)})"
    return _model("float[n, 16] x", "float[n, ?] y", body, **_numbered(count, w=_rotation(16)))


def many_ports(count: int) -> ModelProto:
    """Dynamic inputs, each with an output"""
    inputs, outputs = (_each(f"float[batch, length] {name}{{n}}", count) for name in "xy")
    return _model(inputs, outputs, _each("y{n} = Add(x{n}, x0)", count, "\n"))


def many_outputs(count: int) -> ModelProto:
    """Layers whose results are all outputs"""
    body = _each("p{n} = MatMul(t{n}, w)  t{m} = Tanh(p{n})", count, "\n")
    return _model("float[n, 16] t0", _each("float[n, 16] t{m}", count), body, w=_rotation(16))


def wide_concat(count: int) -> ModelProto:
    """Inputs of one column, concatenated"""
    body = f"c = Concat<axis = 1>({_each('x{n}', count)})  y = MatMul(c, w)"
    return _model(_each("float[8, 1] x{n}", count), "float[8, 8] y", body, w=_normal(count, 8))


def dynamic_concat(count: int) -> ModelProto:
    """Inputs of any length, concatenated"""
    return _model(_each("float[?, 4] x{n}", count), "float[?, 4] y", f"y = Concat<axis = 0>({_each('x{n}', count)})")


def tabular(count: int) -> ModelProto:
    """Inputs of one column and any batch, embedded and concatenated"""
    body = _each("e{n} = MatMul(x{n}, w{n})", count, "\n") + f" y = Concat<axis = 1>({_each('e{n}', count)})"
    return _model(_each("float[batch, 1] x{n}", count), "float[batch, ?] y", body, **_numbered(count, w=_normal(1, 4)))


def dynamic_sum(count: int) -> ModelProto:
    """Dynamic inputs, broadcast and summed"""
    return _model(_each("float[?, 4] x{n}", count), "float[?, 4] y", f"y = Sum({_each('x{n}', count)})")


def dense_network(count: int) -> ModelProto:
    """Layers that each read all those before, as in DenseNet"""
    layer = "c{n} = Concat<axis = 1>({earlier})  p{n} = MatMul(c{n}, w{n})  t{m} = Tanh(p{n})"
    body = "\n".join(layer.format(n=n, m=n + 1, earlier=_each("t{n}", n + 1)) for n in range(count))
    weights = {f"w{n}": _normal(8 * n + 8, 8) for n in range(count)}
    return _model("float[8, 8] t0", f"float[8, 8] t{count}", body, **weights)


def unrolled_recurrence(count: int) -> ModelProto:
    """Steps of a recurrence over the parts of a split, stacked"""
    body = f"{_each('x{n}', count)} = Split<axis = 1, num_outputs = {count}>(x)\n"
    body += _each("p{n} = MatMul(t{n}, w)  s{n} = Add(p{n}, x{n})  t{m} = Tanh(s{n})", count, "\n")
    body += f" y = Concat<axis = 1>({_each('t{m}', count)})"
    return _model(f"float[n, {16 * count}] x, float[n, 16] t0", "float[n, ?] y", body, w=_rotation(16))


def summed_slices(count: int) -> ModelProto:
    """Slices of one tensor, summed"""
    body = _each("s{n} = Slice(x, at{n}, at{m}, at1)", count, "\n") + f" y = Sum({_each('s{n}', count)})"
    return _model(f"float[n, {count}] x", "float[n, 1] y", body, **{f"at{n}": [n] for n in range(count + 1)})


def skip_connections(count: int) -> ModelProto:
    """Layers down and up with a skip between each pair, as in a U-Net"""
    body = _each("p{n} = MatMul(t{n}, w)  t{m} = Relu(p{n})", count, "\n") + f" u{count} = Neg(t{count})\n"
    body += _each("q{n} = MatMul(u{m}, w)  u{n} = Add(q{n}, t{n})", reversed(range(count)), "\n")
    return _model("float[n, 16] t0", "float[n, 16] u0", body, w=_rotation(16))


def conditionals(count: int) -> ModelProto:
    """Ifs in a chain"""
    layer = """
        s{n} = ReduceSum<keepdims = 0>(t{n})  c{n} = Greater(s{n}, limit{n})
        t{m} = If(c{n}) <
            then_branch = yes{n} () => (float[n, 16] a{n}) {{ a{n} = MatMul(t{n}, w{n}) }},
            else_branch = no{n} () => (float[n, 16] b{n}) {{ b{n} = Tanh(t{n}) }}>"""
    return _stacked(layer, count, "n, 16", w=_rotation(16), limit=_normal())


def data_dependent_sizes(count: int) -> ModelProto:
    """Filters in a chain, each with a size that depends on data"""
    return _stacked("c{n} = Greater(t{n}, limit{n})  t{m} = Compress(t{n}, c{n})", count, "?", limit=np.float32(-1))


def kv_caches(count: int) -> ModelProto:
    """Layers that each extend and read a cache"""
    layer = """
        p{n} = MatMul(t{n}, w{n})  present{n} = Concat<axis = 1>(past{n}, p{n})
        k{n} = Transpose<perm = [0, 2, 1]>(present{n})  s{n} = MatMul(t{n}, k{n})  e{n} = Softmax(s{n})
        t{m} = MatMul(e{n}, present{n})"""
    inputs = "float[1, new, 16] t0, " + _each("float[1, old, 16] past{n}", count)
    outputs = f"float[1, new, 16] t{count}, " + _each("float[1, all, 16] present{n}", count)
    return _model(inputs, outputs, _each(layer, count, "\n"), **_numbered(count, w=_rotation(16)))


#: Each with a count that is large for a real model.
FORMS: dict[Callable[[int], ModelProto], int] = {
    transformer: 24,
    residual_network: 25,
    elementwise_chain: 50,
    long_epilogue: 50,
    chain_of_views: 20,
    branches: 60,
    many_ports: 60,
    many_outputs: 100,
    wide_concat: 250,
    dynamic_concat: 50,
    tabular: 60,
    dynamic_sum: 100,
    dense_network: 25,
    unrolled_recurrence: 50,
    summed_slices: 100,
    skip_connections: 100,
    conditionals: 40,
    data_dependent_sizes: 25,
    kv_caches: 8,
}
