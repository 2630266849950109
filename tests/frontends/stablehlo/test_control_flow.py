"""Loops, branches and dynamic sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import tensorkiln as kiln
from tests.frontends.stablehlo.agreeing import assert_agrees, dispatches, kinds, normal

WEIGHTS = normal(8, 8) / 3


@pytest.mark.on_opencl_too
@pytest.mark.parametrize("is_reversed", [False, True])
def test_a_scan_of_any_length_collects_its_results_with_no_copies(is_reversed):
    def function(x):
        def step(state, element):
            state = jnp.tanh(state @ WEIGHTS + element @ WEIGHTS.T)
            return state, state

        return lax.scan(step, jnp.zeros_like(x[0]), x, reverse=is_reversed)

    others = [(normal(1, 3, 8),), (normal(40, 1, 8),)]
    model = assert_agrees(function, normal(5, 2, 8), others=others, dynamic_shapes=("length, batch, _",))
    steps = model.profile({"x": normal(5, 2, 8)}, seconds=0).dispatches
    assert sorted(
        each.calls
        for each in steps
        if any(name.endswith("dot_general") or "dot_general_" in name for name in each.origins)
    ) == [1, 5]
    assert not any("dynamic_update_slice" in name for each in steps for name in each.origins)


@pytest.mark.on_opencl_too
def test_a_while_loop_ends_by_its_data():
    def function(x):
        return lax.while_loop(lambda state: state[0].sum() < 100, lambda state: (state[0] * 1.5, state[1] + 1), (x, 0))

    assert_agrees(function, np.ones(3, "f"), others=[(np.full(3, 50, "f"),)])


def test_a_counted_loop_may_be_empty_and_its_counter_wraps():
    def function(x, start, end):
        return lax.fori_loop(start, end, lambda i, y: y.at[i].add((i * 1103515245 + 12345) % 7), x)

    assert_agrees(
        function, np.zeros(9, "int32"), 2, 8, others=[(np.ones(9, "int32"), 5, -3), (np.ones(9, "int32"), -4, 20)]
    )


def test_a_loop_that_replaces_only_some_rows_keeps_the_others():
    def function(x):
        some = lax.fori_loop(0, 60, lambda i, y: lax.dynamic_update_index_in_dim(y, x[i] * 2, i, 0), x)
        return some, lax.fori_loop(0, 70, lambda i, y: lax.dynamic_update_index_in_dim(y, y[i - 1] + 1, i, 0), x)

    assert_agrees(function, normal(70, 2))


def put(y, block, *starts):
    return lax.dynamic_update_slice(y, block, starts)


#: Each gives a loop's next state, and whether its first tensor can then be changed in place.
STEPS = {
    "a row": (lambda i, y, z: (y := put(y, z[:1] + i, i, 0), y[::-1] * 0.5), True),
    "a block": (lambda i, y, z: (put(y, z[:2, :3] * i, i, 5 - i), z), True),
    "a scatter": (lambda i, y, z: (y.at[jnp.stack([i, i * i])].add(z[:2]), z), True),
    "what a matmul has made of it": (lambda i, y, z: (put(y, jnp.tanh(y[:1] @ WEIGHTS), i, 0), z), True),
    "its own rows, moved": (lambda i, y, z: (put(y, lax.dynamic_slice(y, (i, 0), (4, 8)), i + 1, 0), z), False),
    "with the old one kept": (lambda i, y, z: (put(y, z[:1] + 1, i, 0), y), False),
    "with the new one kept twice": (lambda i, y, z: (y := put(y, jnp.tanh(z[:1] @ WEIGHTS), i, 0), y), False),
    "with the old one read later": (lambda i, y, z: (new := put(y, z[:1] + 1, i, 0), jnp.tanh(new @ y) - y), False),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_carried_tensor_is_updated_in_place_if_nothing_needs_the_old_one(name):
    (step, is_in_place), x = STEPS[name], normal(8, 8)
    model = assert_agrees(lambda x, end: lax.fori_loop(0, end, lambda i, state: step(i, *state), (x, x)), x, 5)
    np.testing.assert_array_equal(x, normal(8, 8))
    assert ("stored because the loop changes it in place" in str(dispatches(model))) == is_in_place


def test_nested_loops_and_branches():
    def function(x, choice):
        def inner(total, row):
            return lax.cond(
                row.sum() > 0, lambda: lax.fori_loop(0, choice, lambda i, y: y + row * i, total), lambda: -total
            ), total

        branches = [jnp.sin, lambda y: lax.scan(inner, y[0], y)[1], jnp.negative]
        return lax.switch(choice - 2, branches, x)

    x = normal(50, 3)
    assert_agrees(function, x, 3, others=[(x, -5), (x, 4), (x, 99)])


def test_a_scan_over_layers_is_unrolled_so_that_its_weights_are_packed():
    layers = normal(12, 40, 40) / 6

    def function(x):
        return lax.scan(lambda y, weights: (jax.nn.gelu(jax.nn.standardize(y) @ weights), None), x, layers)[0]

    model = assert_agrees(function, normal(3, 40), tolerance=1e-4)
    assert kinds(model).count("matmul") == 12


def test_sizes_stay_symbolic():
    def function(x, y):
        batch, length = x.shape
        views = x.reshape(-1), x[:, 1:], x[::2, ::-1], jnp.pad(x, ((0, length), (1, 0))), y.reshape(2, batch), x[:, -1]
        made = jnp.arange(length) / length, jnp.tril(jnp.ones((length, length))), jnp.concatenate([x, x.sum(0)[None]])
        ordered = x.cumsum(1), x.argmax(1), jnp.sort(x, 0), lax.top_k(x, length)[1], lax.cumlogsumexp(x, 1)
        convolved = lax.conv(x[:, None], normal(2, 1, 3), (2,), "SAME")
        pooled = lax.reduce_window(x, -np.inf, lax.max, (1, 3), (1, 2), "SAME")
        return views, made, ordered, convolved, pooled, x.mean(1), x[:, jnp.array([0, 2])], x.at[0].set(1)

    others = [(normal(1, 1), normal(2)), (normal(4, 18), normal(8))]
    model = assert_agrees(function, normal(3, 5), normal(6), others=others, dynamic_shapes=("b, t", "2 * b"))
    assert [port.shape for port in model.inputs] == [("b", "t"), ("2*b",)]
    with pytest.raises(kiln.InputError, match=r"(?s)'y'.*\(7,\)"):
        model(normal(3, 5), normal(7))


def test_constraints_are_checked_at_each_call():
    table = jnp.asarray(normal(16))
    (length,) = export.symbolic_shape("length", constraints=["length <= 16"])
    model = assert_agrees(
        lambda x: x + table[: x.shape[0]], normal(4), others=[(normal(16),)], dynamic_shapes=[[length]]
    )
    with pytest.raises(kiln.InputError, match="length <= 16"):
        model(normal(17))
