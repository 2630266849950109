"""Jitted functions and exports in memory: pytrees, names, the cache and the diagnostics."""

import pickle
from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import export

import tensorkiln as kiln
from benchmarks.workloads.flax_networks import seeded
from tests.frontends.stablehlo.agreeing import assert_agrees, assert_same, normal

X = normal(2, 3)


class Pair(NamedTuple):
    low: jax.Array
    high: jax.Array


def structured(batch, scale, unused, *, flip):
    total = batch["x"] * scale + batch["rest"][0]
    return {"sum": -total if flip else total, "range": Pair(total.min(1), total.max(1)), "nothing": None}


def test_pytrees_keywords_numbers_and_static_arguments():
    function, batch = jax.jit(structured, static_argnames="flip"), {"x": X, "rest": [normal(3)]}
    examples = {"flip": True, "batch": batch, "scale": 2.0, "unused": X}
    model = kiln.compile(function, example_inputs=examples, dynamic_shapes={"batch": {"x": {0: "n"}}})
    assert [(port.name, port.shape) for port in model.inputs] == [
        *[("batch.rest.0", (3,)), ("batch.x", ("n", 3)), ("scale", ()), ("unused", (2, 3))]
    ]
    assert [(port.name, port.shape[0]) for port in model.outputs] == [
        ("range.low", "n"),
        ("range.high", "n"),
        ("sum", "n"),
    ]

    # NumPy's default types are taken as JAX takes them.
    other = {"x": normal(5, 3, dtype=float), "rest": [normal(3)]}
    for copy in model, pickle.loads(pickle.dumps(model)):
        assert_same(results := copy(other, 0.5, unused=X, flip=True), function(other, 0.5, X, flip=True))
    assert type(results["sum"]) is np.ndarray
    assert isinstance(model(jax.device_put(batch), 1, X, True)["sum"], jax.Array)

    with pytest.raises(kiln.InputError, match="'flip' is False, but is static, and was compiled for True"):
        model(batch, 1, X, flip=False)
    with pytest.raises(kiln.InputError, match="'batch' has the structure"):
        model({"x": X}, 1, X, flip=True)
    with pytest.raises(kiln.InputError, match="compiled for the arguments 'batch', 'scale', 'unused', 'flip'"):
        model(batch)


def test_a_key_goes_in_and_comes_out():
    key, function = jax.random.key(3), jax.jit(jax.random.split)
    result = kiln.compile(function, example_inputs=(key,))(key)
    assert result.dtype == key.dtype
    assert_same(jax.random.key_data(result), jax.random.key_data(function(key)))


def test_an_export_keeps_its_structure_its_symbols_and_the_inputs_that_it_ignores():
    function = jax.jit(lambda pair, ignored, *, bias: {"y": pair[0] @ pair[1] + bias})
    rows = jax.ShapeDtypeStruct(export.symbolic_shape("rows, 3"), "float32")
    exported = export.export(function, platforms=["tpu", "cpu"])((rows, X.T), np.int32(1), bias=normal(2))
    model = kiln.compile(exported, shapes={"rows": 4})
    assert [port.shape for port in model.inputs] == [(4, 3), (3, 2), (), (2,)]
    arguments = (normal(4, 3), X.T), 7
    assert_same(model(*arguments, bias=normal(2)), function(*arguments, bias=normal(2)))
    with pytest.raises(kiln.InputError, match="An Exported has those"):
        kiln.compile(exported, dynamic_shapes=())


def test_the_cache_knows_a_function_by_its_weights_and_not_by_its_lines(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path))
    weights, changed = normal(3, 2000), normal(3, 2000)
    changed[2, 1234] += 1
    functions = [
        lambda x: x @ weights,
        lambda x: x @ weights.copy(),
        lambda x: x @ changed,
    ]
    entries = []
    for function in functions:
        assert_same(kiln.compile(jax.jit(function), example_inputs=(X,))(X), function(X))
        entries.append(len(list(tmp_path.rglob("*.kiln"))))
    assert entries == [1, 1, 2]


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        return jnp.log(nn.Dense(4, name="up")(x))


def test_profiles_and_traces_use_flaxs_names():
    model = kiln.compile(seeded(Block(), X), example_inputs=(X,))
    feeds = {model.inputs[0].name: X}
    (dispatch,) = model.profile(feeds, seconds=0).dispatches
    assert "Block/up/dot_general" in dispatch.origins
    trace = model.trace(feeds, keep=["Block/up/add"])
    assert trace.first_bad.node == "Block/log"
    np.testing.assert_array_equal(np.isnan(model(X)), trace.tensors["Block/up/add"] < 0)


def test_flaxs_own_cache_as_a_stream():
    attention, x = nn.MultiHeadDotProductAttention(2, decode=True), normal(1, 3, 4)
    variables = attention.init(jax.random.key(0), x)

    @jax.jit
    def step(x, cache):
        y, changed = attention.apply(variables | {"cache": cache}, x, mutable="cache")
        return {"x": y, "cache": changed["cache"]}

    model, wanted = kiln.compile(step, example_inputs=(x[:, :1], variables["cache"])), variables
    stream = model.stream({port.name: port.name for port in model.inputs[1:]})
    for token in np.split(x, 3, 1):
        wanted = step(token, wanted["cache"])
        assert_same(stream.run({"x": token})["x"], wanted["x"])


def test_an_nnx_module():
    layers = nnx.Sequential(nnx.Linear(3, 8, rngs=nnx.Rngs(0)), nnx.LayerNorm(8, rngs=nnx.Rngs(0)), nnx.gelu)
    assert_agrees(partial(layers), X)


def bits(key):
    with jax.named_scope("noise"):
        return jax.lax.rng_bit_generator(key, (3,))


def test_an_unsupported_operation_is_named_with_its_line():
    place = r"Node 'noise/rng_bit_generator' \(stablehlo.rng_bit_generator, at .*test_functions.py:\d+\)"
    with pytest.raises(kiln.UnsupportedError, match=place):
        kiln.compile(jax.jit(bits), example_inputs=(np.zeros(4, "uint32"),))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, kiln.InputError, "needs example_inputs"),
        ({"example_inputs": ("text",)}, kiln.InputError, "'x' is of type str.*static_argnames"),
        ({"example_inputs": (X[0],)}, kiln.ModelError, "jax.export cannot trace '<lambda>': Too many indices"),
        ({"example_inputs": (X,), "dynamic_shapes": {"y": "n"}}, kiln.InputError, "for each of the arguments 'x'"),
        ({"example_inputs": (X,), "dynamic_shapes": ("n",)}, kiln.InputError, r"'n' for 'x', whose shape is \(2, 3\)"),
        ({"example_inputs": (X,), "dynamic_shapes": ({2: "n"},)}, kiln.InputError, "for 'x', whose shape is"),
        ({"example_inputs": ([X],), "dynamic_shapes": ({0: "n"},)}, kiln.InputError, "where the example has"),
    ],
)
def test_mistakes(options, error, message):
    with pytest.raises(error, match=message):
        kiln.compile(jax.jit(lambda x: x[0, 1]), **options)
