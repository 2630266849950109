"""Holding a compiled model against TensorFlow or Keras."""

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln.frontends.structures import named_leaves

tf = pytest.importorskip("tensorflow")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def integers(low, high, *shape):
    return np.random.default_rng(shape).integers(low, high, shape, np.int32)


def assert_same(found, expected):
    found, expected = dict(named_leaves(found)), dict(named_leaves(expected))
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], np.asarray(value), 1e-4, 1e-5, err_msg=name, strict=True)


def assert_agrees(function, *inputs, autograph=False):
    """One compilation serves all the inputs, whose sizes vary wherever they differ."""
    shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*(x.shape for x in inputs), strict=True)]
    traced = tf.function(function, input_signature=[tf.TensorSpec(shape, inputs[0].dtype)], autograph=autograph)
    model = kiln.compile(traced)
    for x in inputs:
        assert_same(model(x), traced(x))
    return model


def all_of(cases):
    """One function for many, since each compilation has a fixed cost."""
    return lambda x: {name: case(x) for name, case in cases.items()}


def kinds_in(model):
    return [dispatch["kind"] for dispatch in model.specializer.executable.runner.program["dispatches"]]
