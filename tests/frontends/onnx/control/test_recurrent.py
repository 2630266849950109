import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import tensorkiln as kiln
from tests.frontends.onnx.control.scripts import agree, assert_same, outline, random

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
WIDTH, HIDDEN = 5, 7


def layer(kind, *, steps="T", lengths=False, states=False, peepholes=False, **attributes):
    directions = 2 if attributes.get("direction") == "bidirectional" else 1
    rows = GATES[kind] * HIDDEN
    weights = {"w": (rows, WIDTH), "r": (rows, HIDDEN), "b": (2 * rows,)} | ({"p": (3 * HIDDEN,)} if peepholes else {})
    state_names = ["h", "c"][: 1 + (kind == "LSTM")]
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, [steps, "B", WIDTH])]
    inputs += [helper.make_tensor_value_info("lengths", TensorProto.INT32, ["B"])] * lengths
    inputs += [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * 3) for name in state_names] * states
    given = ["x", "w", "r", "b", "lengths" * lengths, *(name * states for name in state_names), *["p"] * peepholes]
    outputs = ["y", *(f"last_{name}" for name in state_names)]
    graph = helper.make_graph(
        [helper.make_node(kind, given, outputs, hidden_size=HIDDEN, **attributes)],
        kind,
        inputs,
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(random(directions, *shape) / 2, name) for name, shape in weights.items()],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 22)])


def feeds_for(model, steps, lengths):
    directions, batch = model.graph.initializer[0].dims[0], len(lengths)
    feeds = {"x": random(steps, batch, WIDTH), "lengths": np.array(lengths, np.int32)}
    feeds |= {name: random(directions, batch, HIDDEN, seed=seed) for seed, name in enumerate("hc")}
    return {declared.name: feeds[declared.name] for declared in model.graph.input}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("RNN", {}),
        ("RNN", {"direction": "bidirectional", "lengths": True, "activations": ["Relu", "Softsign"], "clip": 1.5}),
        ("GRU", {"direction": "reverse", "states": True, "clip": 0.8}),
        ("GRU", {"direction": "bidirectional", "lengths": True, "states": True, "linear_before_reset": 1}),
        (
            "GRU",
            {"activations": ["HardSigmoid", "LeakyRelu"], "activation_alpha": [0.3, 0.1], "activation_beta": [0.4]},
        ),
        ("LSTM", {"direction": "bidirectional", "lengths": True, "states": True, "peepholes": True}),
        ("LSTM", {"clip": 0.7, "input_forget": 1, "states": True}),
        (
            "LSTM",
            {"activations": ["Sigmoid", "ScaledTanh", "Elu"], "activation_alpha": [1.5, 0.5], "activation_beta": [0.7]},
        ),
    ],
)
def test_every_form_agrees_with_onnx_runtime(kind, options):
    model = layer(kind, **options)
    agree(model, feeds_for(model, 1, [1]), feeds_for(model, 6, [6, 2, 0]))


def test_batch_first_is_time_first_transposed():
    usual, swapped = (layer("LSTM", direction="bidirectional", states=True, layout=layout) for layout in (0, 1))
    feeds = feeds_for(usual, 4, [4, 4, 4])
    y, *states = agree(usual).run(feeds).values()
    results = kiln.compile(swapped, cache=False).run({name: x.swapaxes(0, 1) for name, x in feeds.items()})
    assert_same(list(results.values()), [np.moveaxis(y, 2, 0), *(state.swapaxes(0, 1) for state in states)])


def test_no_steps_give_the_initial_state():
    model = layer("GRU", direction="reverse", states=True)
    feeds = feeds_for(model, 0, [0, 0])
    y, last = kiln.compile(model, cache=False)(**feeds)
    assert y.shape == (0, 1, 2, HIDDEN)
    assert_same(last, feeds["h"])


@pytest.mark.parametrize("length", [-1, 4])
def test_a_length_outside_the_sequence_is_refused(length):
    model = layer("RNN", lengths=True)
    with pytest.raises(kiln.InputError, match="length to be from 0 to 3"):
        kiln.compile(model, cache=False).run(feeds_for(model, 3, [1, length]))


@pytest.mark.parametrize(
    ("kind", "options", "most"), [("RNN", {}, 1), ("GRU", {"linear_before_reset": 1}, 2), ("LSTM", {}, 3)]
)
def test_input_products_are_one_matmul_and_a_step_is_few_dispatches(kind, options, most):
    steps = outline(layer(kind, direction="bidirectional", **options))
    bodies = [step[1] for step in steps if isinstance(step, tuple)]
    assert steps.count("matmul") == 1
    assert [(body.count("matmul"), len(body) <= most) for body in bodies] == [(1, True)] * 2


def test_one_step_needs_no_loop():
    model = layer("LSTM", steps=1, states=True)
    agree(model, feeds_for(model, 1, [1, 1]))
    assert all(isinstance(step, str) for step in outline(model))
