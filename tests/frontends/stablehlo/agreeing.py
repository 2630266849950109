"""Functions that are compiled, and held against JAX."""

import jax
import numpy as np

import tensorkiln as kiln


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def integers(*values, dtype="int32"):
    return np.array(values, dtype)


def assert_same(got, wanted, tolerance=2e-5):
    (got, structure), (wanted, wanted_structure) = jax.tree.flatten(got), jax.tree.flatten(wanted)
    assert structure == wanted_structure
    for position, (ours, theirs) in enumerate(zip(map(np.asarray, got), map(np.asarray, wanted), strict=True)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), f"result {position}"
        if theirs.dtype.kind in "biu":
            np.testing.assert_array_equal(ours, theirs, f"result {position}")
        else:
            ours, theirs = (x.astype(complex if x.dtype.kind == "c" else float) for x in (ours, theirs))
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=f"result {position}")


def assert_agrees(function, *examples, others=(), tolerance=2e-5, **options):
    """On the examples, and on each tuple of other arguments."""
    jitted = jax.jit(function)
    model = kiln.compile(jitted, example_inputs=examples, cache=False, **options)
    for arguments in (examples, *others):
        assert_same(model(*arguments), jitted(*arguments), tolerance)
    return model


def dispatches(model):
    return model.specializer.executable.runner.program["dispatches"]


def kinds(model):
    return [each["kind"] for each in dispatches(model)]
