"""`kiln.compile` of a `tf.function`."""

import pickle
from collections import namedtuple

import numpy as np
import pytest

import tensorkiln as kiln
from tests.frontends.tensorflow.agreement import assert_same, normal, tf

Pair = namedtuple("Pair", "sum product")


@tf.function(autograph=False)
def nested(x, state, *, scale, is_negated=False):
    y = x * scale + state["bias"]
    return {"pair": Pair(y + state["past"][0], y * state["past"][1]), "x": -y if is_negated else y, "none": None}


def arguments(rows):
    state = {"bias": normal(3), "past": [normal(rows, 3), normal(rows, 1)]}
    return {"x": normal(rows, 3), "state": state, "scale": 2.0, "is_negated": True}


def test_structures_go_in_and_come_out():
    model = pickle.loads(pickle.dumps(kiln.compile(nested, example_inputs=arguments(2))))
    assert [port.name for port in model.inputs] == ["x", "state.bias", "state.past.0", "state.past.1"]
    assert [port.name for port in model.outputs] == ["pair.sum", "pair.product", "x_1"]
    for rows in 0, 1, 5:
        given = arguments(rows)
        expected, found = nested(**given), model(tf.constant(given.pop("x")), **given)
        assert isinstance(found["pair"], Pair)
        assert found.pop("none") is expected.pop("none")
        assert_same(found, expected)
    with pytest.raises(kiln.InputError, match=r"scale is 3\.0, but the model was compiled for 2\.0"):
        model(**arguments(2) | {"scale": 3.0})
    with pytest.raises(kiln.InputError, match="state must be a dict with the keys 'bias', 'past'"):
        model(**arguments(2) | {"state": {}})


def test_which_sizes_vary():
    def shape_of(function, **options):
        return (
            kiln.compile(tf.function(function, autograph=False), example_inputs=(normal(2, 3),), **options)
            .inputs[0]
            .shape
        )

    assert shape_of(lambda x: x + 1) == ("batch", 3)
    assert shape_of(lambda x: x / x.shape[0]) == (2, 3)
    assert shape_of(lambda x: x + 1, dynamic_shapes={"x": {1: "width"}}) == (2, "width")
    assert shape_of(lambda x: x + 1, shapes={"batch": 4}) == (4, 3)


def test_variables_are_copied_and_the_cache_tells_them_apart():
    weights, x = tf.Variable(normal(3, 4)), normal(2, 3)
    function = tf.function(lambda x: x @ weights, input_signature=[tf.TensorSpec([None, 3])], autograph=False)
    first, expected = kiln.compile(function), function(x)
    weights.assign_add(tf.ones((3, 4)))
    assert_same(kiln.compile(function)(x), function(x))
    assert_same(first(x), expected)
    assert first.trace({"x": x}, every_node=True).first_bad is None
    assert kiln.compare(function, {"x": x}).ok


def test_a_module_and_a_method():
    class Scaling(tf.Module):
        gain = tf.Variable(normal(3))

        def __call__(self, x):
            return x * self.gain

        @tf.function(autograph=False)
        def undo(self, y):
            return y / self.gain

    module, x = Scaling(), normal(2, 3)
    for function in module, module.undo:
        assert_same(kiln.compile(function, example_inputs=(x,))(x), function(x))


def test_a_function_that_keeps_state_is_refused():
    calls = tf.Variable(0, name="calls")
    inner = tf.function(lambda: calls.assign_add(1), autograph=False)
    with pytest.raises(kiln.UnsupportedError, match="changes a variable"):
        kiln.compile(tf.function(lambda x: (inner(), x)[1], autograph=False), example_inputs=(normal(2),))
    assert calls.numpy() == 0
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
    with pytest.raises(kiln.UnsupportedError, match="mutable"):
        kiln.compile(tf.function(table.lookup, autograph=False), example_inputs=(np.arange(2),))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, kiln.InputError, "needs example_inputs"),
        ({"example_inputs": (np.ones(2), np.ones(2))}, kiln.InputError, "gives 2 values, but the function takes 1"),
        ({"example_inputs": (np.ones(2),)}, kiln.ModelError, "TensorFlow cannot trace the function"),
        ({"example_inputs": (np.ones(2),), "dynamic_shapes": {"y": {0: "n"}}}, kiln.InputError, "names 'y'"),
    ],
)
def test_mistakes(options, error, message):
    with pytest.raises(error, match=message):
        kiln.compile(tf.function(lambda x: x @ x, autograph=False), **options)
