"""Small models, and faults to plant in any model."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.frontends.onnx import spelling


def parse(text, **weights):
    """Each node, at any depth, is named after its first output."""
    model = spelling.parse(text, 18)
    _name_nodes(model.graph)
    model.graph.initializer.extend(_weights(weights))
    return model


def _name_nodes(graph):
    for node in graph.node:
        node.name = node.output[0].upper()
        for attribute in node.attribute:
            _name_nodes(attribute.g)


def _weights(arrays):
    return [
        numpy_helper.from_array(np.float32(value) if isinstance(value, float) else np.asarray(value), name)
        for name, value in arrays.items()
    ]


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def network():
    """Three layers with a residual, and its inputs."""
    text = """
        small (float[n, 32] x) => (float[n, 32] y) {
            first = MatMul(x, w1)
            biased = Add(first, b1)
            active = Relu(biased)
            second = MatMul(active, w2)
            joined = Add(second, x)
            normed = LayerNormalization(joined, scale, shift)
            third = MatMul(normed, w3)
            y = Tanh(third)
        }
    """
    matrices = {"w1": random(32, 64) / 6, "w2": random(64, 32) / 8, "w3": random(32, 32) / 6}
    return parse(text, **matrices, b1=random(64), scale=random(32), shift=random(32, seed=1)), {"x": random(8, 32)}


def splice(model, after, build, **weights):
    """Pass a node's result through new nodes. `build` gets the names to read and to write."""
    place, node = next((place, node) for place, node in enumerate(model.graph.node) if node.name == after)
    result, node.output[0] = node.output[0], "planted_on"
    for offset, new in enumerate(build("planted_on", result), 1):
        model.graph.node.insert(place + offset, new)
    model.graph.initializer.extend(_weights(weights))
    return model


def _node(operator, inputs, output, name):
    return helper.make_node(operator, inputs, [output], name)


def overflow(model, after):
    """The infinities are made in the middle of a chain, and have turned to NaN by its end."""

    def build(x, y):
        return [
            _node("Mul", [x, "planted_gain"], "planted_large", "before"),
            _node("Exp", ["planted_large"], "planted_huge", "fault"),
            _node("Div", ["planted_huge", "planted_huge"], "planted_ratio", "behind"),
            _node("Mul", ["planted_ratio", x], y, "last"),
        ]

    return splice(model, after, build, planted_gain=1e4)


def negative_logarithm(model, after):
    def build(x, y):
        return [_node("Sub", [x, "planted_shift"], "planted_low", "before"), _node("Log", ["planted_low"], y, "fault")]

    return splice(model, after, build, planted_shift=0.25)


def collapse(model, after):
    return splice(model, after, lambda x, y: [_node("Mul", [x, "planted_zero"], y, "fault")], planted_zero=0.0)


def third_turn(model, after):
    """A loop of five turns that takes the square root of 1.5 less the turn's number."""
    body = onnx.parser.parse_graph("""
        body (int64 turn, bool going, float[] before) => (bool still, float[] following) {
            still = Identity(going)
            number = Cast <to = 1> (turn)
            left = Sub(planted_start, number)
            magnitude = Abs(before)
            scaled = Mul(magnitude, left)
            root = Sqrt(scaled)
            following = Add(root, before)
        }
    """)
    next(node for node in body.node if node.op_type == "Sqrt").name = "fault"

    def build(x, y):
        return [helper.make_node("Loop", ["planted_turns", "", x], [y], "loop", body=body)]

    return splice(model, after, build, planted_turns=np.int64(5), planted_start=1.5)


def spoil_weight(model, at, value=np.nan):
    """Change one element of the first weight of a node, which is then called "fault"."""
    node = next(node for node in model.graph.node if node.name == at)
    weight = next(weight for name in node.input for weight in model.graph.initializer if weight.name == name)
    array = numpy_helper.to_array(weight).copy()
    array.flat[array.size // 3] = value
    weight.CopyFrom(numpy_helper.from_array(array, weight.name))
    node.name = "fault"
    return model


#: How to plant each fault, and the kind and the cause that a trace should give for the node called "fault".
FAULTS = {
    "overflow": (overflow, "infinity", "overflow"),
    "logarithm": (negative_logarithm, "nan", "domain error"),
    "weight": (spoil_weight, "nan", "bad weight"),
    "collapse": (collapse, "zeros", "bad weight"),
    "loop": (third_turn, "nan", "domain error"),
}
