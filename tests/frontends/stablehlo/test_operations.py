"""What JAX writes for each family of operations agrees with XLA, corners included."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special

from tests.frontends.stablehlo.agreeing import assert_agrees, integers, kinds, normal

ODD = np.array([0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, 0.49999997, 8, -27, 3e9, -3e9, np.inf, -np.inf, np.nan], "f")
WHOLE = integers(0, 1, -1, 7, -7, 31, 32, 33, 2**31 - 1, -(2**31))
X = normal(4, 6)


def test_floats_at_their_corners():
    def function(x):
        rounded = [lax.round(x, method) for method in lax.RoundingMethod]
        plain = [f(x) for f in (jnp.floor, jnp.ceil, jnp.sign, jnp.abs, jnp.isfinite, lax.cbrt, lax.rsqrt, jnp.log1p)]
        narrowed = [lax.reduce_precision(x * 1.2345, *bits) for bits in [(5, 10), (8, 7), (4, 0)]]
        pairs = [f(x[:, None], x) for f in (jnp.maximum, jnp.arctan2, jnp.fmod, jnp.less_equal, jnp.not_equal)]
        return rounded, plain, narrowed, pairs, [x.astype(dtype) for dtype in ("int32", "uint8", "uint32", bool)]

    assert_agrees(function, ODD)


def test_elementary_and_special_functions():
    def function(x):
        bounded = jnp.tanh(x) * 0.99
        on_any = (
            jnp.sin,
            jnp.cos,
            jnp.tan,
            jnp.expm1,
            jnp.sinh,
            jnp.cosh,
            jnp.arcsinh,
            jnp.arctan,
            lax.erf,
            lax.logistic,
        )
        on_bounded = jnp.arcsin, jnp.arccos, jnp.arctanh, lax.erf_inv
        on_positive = lax.lgamma, lax.digamma, special.i1e, partial(jnp.power, 1.5), partial(jnp.nextafter, 2.0)
        tail = jnp.log(lax.erfc(jnp.abs(x) + 5))
        return [f(x) for f in on_any], [f(bounded) for f in on_bounded], [f(x * x + 1) for f in on_positive], tail

    assert_agrees(function, X)


@pytest.mark.parametrize("dtype", ["int32", pytest.param("uint8", marks=pytest.mark.extended)])
def test_integers_at_their_corners(dtype):
    def function(x):
        a, b = jnp.broadcast_arrays(x[:, None], x)
        shifts = lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic
        pairs = [f(a, b) for f in (lax.div, lax.rem, jnp.floor_divide, jnp.mod, lax.mul, lax.bitwise_xor, *shifts)]
        return pairs, lax.population_count(x), lax.clz(x), ~x, jnp.sign(x), lax.clamp(x[1], x, x[3]), x**3

    assert_agrees(function, WHOLE.astype(dtype))


def test_bools_and_bitcasts():
    def function(x):
        a, b, pieces = x > 0, x > 1, lax.bitcast_convert_type(x, jnp.uint8)
        return a + b, a * b, a < b, a @ b.T, a.any(0), b.all(), pieces, lax.bitcast_convert_type(pieces, jnp.int32)

    assert_agrees(function, X)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_types_and_their_constants(dtype):
    large, small = jnp.asarray(normal(6, 40), dtype), jnp.asarray([1.5, np.inf, -2], dtype)

    def function(x):
        wide = lax.dot(x, large, preferred_element_type=jnp.float32)
        return wide, jnp.tanh(x @ large), x[:, :3] * small, jnp.sort(x), jnp.argmax(x, 1)

    assert_agrees(function, X.astype(dtype), tolerance=2e-2)


def test_views_and_padding():
    def function(x):
        padded = lax.pad(x, 9.0, [(2, -1, 1), (-3, 1, 2)]), jnp.pad(x, 2, "reflect")
        empty = x[:0] @ x.T, x[:, :0].sum(1), jnp.concatenate([x[:0], x])
        return padded, empty, x[::-1, 1::2].T, jnp.tile(x, (2, 1)).reshape(3, -1), jnp.tril(x), jnp.roll(x, 2)

    assert_agrees(function, X)


@pytest.mark.on_opencl_too
def test_dynamic_slices_are_clamped():
    def function(x, i, j):
        block = lax.dynamic_slice(x, (i, j), (2, 3))
        return block, lax.dynamic_update_slice(x, -block, (j, i)), x[i], x.at[:, j].set(1)

    others = [(X, np.int32(i), np.int32(j)) for i, j in [(3, 5), (-1, -9), (2**31 - 1, -(2**31))]]
    assert_agrees(function, X, np.int32(1), np.int32(2), others=others)


@pytest.mark.on_opencl_too
def test_gathers():
    def function(x, i):
        numbers = lax.GatherDimensionNumbers((0, 2), (), (1, 0))
        windows = lax.gather(x, jnp.stack([i, i[::-1]], 1), numbers, (2, 3), mode="clip")
        batched = jax.vmap(lambda row, k: lax.dynamic_slice(row, (k,), (2,)))(x, i)
        return x[i], x[i, i], jnp.take(x, i, 1), jnp.take_along_axis(x, i[:, None], 1), windows, batched, x[1:3, i]

    assert_agrees(function, X, integers(0, 3, -2, 99))


@pytest.mark.on_opencl_too
def test_scatters_drop_what_is_outside():
    def function(x, i, y):
        at, numbers = x.at[i], lax.ScatterDimensionNumbers((1, 2), (), (1, 0))
        windows = lax.scatter_add(x, jnp.stack([i, i[::-1] - 1], 1), y.reshape(4, 2, 3), numbers, mode="drop")
        batched = jax.vmap(lambda row, k: row.at[k].set(7))(x, i)
        combined = at.add(y), at.subtract(y), at.multiply(y), at.max(y), at.min(y)
        return combined, x.at[i[1:]].set(y[1:]), windows, batched, jax.ops.segment_sum(y, i, 3), at.apply(jnp.sin)

    assert_agrees(function, X, integers(2, 2, -3, 99), normal(4, 6, seed=1), others=[(X, integers(0, 1, 3, 2), X)])


def test_reductions():
    def function(x, n):
        def larger_magnitude(a, b):
            return jnp.where(jnp.abs(a) > jnp.abs(b), a, b)

        plain = x.sum(0), x.prod(), x.max(1), x.min(), x.var(1), lax.reduce(x, 1.0, lax.max, (0,))
        pair = lax.reduce((x, x), (0.0, 1.0), lambda a, b: (a[0] + b[0], a[1] * b[1]), (1,))
        return plain, pair, lax.reduce(x, 0.0, larger_magnitude, (0, 1)), jnp.bitwise_xor.reduce(n)

    assert_agrees(function, X, WHOLE[:7])


def test_argmax_takes_the_first_and_any_nan():
    x = np.array([[1, 3, 3, 0, 0], [1, np.nan, 5, np.nan, -5], [-np.inf] * 5], "f")
    assert_agrees(lambda x: (x.argmax(1), x.argmin(1), x.argmax(), (x > 2).argmax(1)), x)


def test_prefix_scans():
    def function(x):
        scans = lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp
        return [f(x, axis, reverse=axis == 0) for f in scans for axis in range(2)]

    assert_agrees(function, X)


def test_windows():
    def function(x):
        window = partial(lax.reduce_window, x)
        pooled = window(-np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
        spaced = window(
            0.0, lax.add, (2, 2, 2, 1), (1, 1, 2, 1), [(0, 1), (2, -1), (1, 1), (0, 0)], (1, 2, 1, 1), (1, 1, 2, 1)
        )
        floored = window(0.5, lax.max, (1, 1, 2, 2), (1, 1, 1, 1), "SAME")
        general = window(-np.inf, jnp.logaddexp, (1, 2, 3, 1), (1, 1, 2, 1), "SAME")
        gradient = jax.grad(lambda y: lax.reduce_window(y, -np.inf, lax.max, (1, 3, 2, 1), (1, 2, 2, 1), "SAME").sum())(
            x
        )
        return pooled, spaced, floored, general, gradient

    assert_agrees(function, normal(2, 7, 6, 3))


@pytest.mark.on_opencl_too
def test_sorts():
    def function(x, n):
        by_two_keys = lax.sort((n % 3, -n, x[:10]), num_keys=2)
        return jnp.argsort(x), jnp.sort(x, descending=True), lax.top_k(x[::-1], 12), by_two_keys

    assert_agrees(function, ODD, WHOLE)


def test_approximate_top_k_is_exact():
    assert_agrees(lambda x: (lax.approx_max_k(x, 2), lax.approx_min_k(x, 3, reduction_dimension=0)), X)


def test_contractions():
    weights = normal(5, 3, 4)

    def function(x, n):
        equations = "abc,abd->acd", "abc,cbd->da", "abc,dec->adbe", "abc,abc->b", "abc,ade->abcde"
        small = lax.dot(n, n.T, preferred_element_type=jnp.int32)
        return [jnp.einsum(each, x, x) for each in equations], jnp.einsum("dcb,abc->ad", weights, x[:, :, :3]), small

    assert_agrees(function, normal(4, 4, 4), (X * 50).astype("int8"))


GROUPS = {"feature_group_count": 2}
CONVOLUTIONS = {
    "channels last": ((2, 9, 8, 4), (3, 2, 4, 6), ("NHWC", "HWIO", "NHWC"), (2, 1), "SAME", {}),
    "scrambled": ((4, 7, 2, 8), (6, 3, 2, 2), ("CHNW", "OHIW", "WNCH"), (1, 2), [(2, -1), (-1, 3)], GROUPS),
    "transposed": ((2, 4, 5, 4), (6, 2, 3, 4), None, (1, 1), [(2, 2), (0, 5)], {"lhs_dilation": (2, 2)} | GROUPS),
    "dilated twice": ((1, 2, 7), (3, 2, 3), None, (2,), [(-1, 4)], {"lhs_dilation": (3,), "rhs_dilation": (2,)}),
    "groups in the batch": ((4, 3, 6), (6, 3, 2), None, (1,), "VALID", {"batch_group_count": 2}),
    "no window": ((4, 3), (5, 3), None, (), "VALID", {}),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name):
    shape, kernel, numbers, strides, padding, options = CONVOLUTIONS[name]
    convolve = partial(lax.conv_general_dilated, window_strides=strides, padding=padding, dimension_numbers=numbers)
    assert_agrees(lambda x: convolve(x, normal(*kernel), **options), normal(*shape))


def test_triangular_matrices():
    def function(a, b):
        square = a @ a.mT + jnp.eye(5)
        forms = [
            (True, True, False),
            (True, False, True),
            (False, True, True),
            (False, False, False),
            (True, False, False),
        ]
        solve = partial(lax.linalg.triangular_solve, square, b)
        solved = [solve(left_side=left, lower=lower, transpose_a=swapped) for left, lower, swapped in forms]
        return jnp.linalg.cholesky(square), solved, solve(left_side=True, lower=True, unit_diagonal=True)

    assert_agrees(function, normal(2, 5, 5), normal(2, 5, 5, seed=1), tolerance=1e-4)


@pytest.mark.extended
def test_what_jax_builds_from_loops():
    assert_agrees(
        lambda a: (jnp.linalg.inv(a), jnp.searchsorted(jnp.sort(a[0]), a[1]), jnp.median(a, 0)),
        normal(5, 5),
        tolerance=1e-3,
    )


def test_complex_numbers_and_the_fft():
    turns = np.exp(1j * np.arange(6)).astype("complex64")

    def function(x, z):
        spectrum = jnp.fft.rfft2(x)
        arithmetic = z * turns / (z + 1), jnp.exp(z), jnp.log(z), jnp.sqrt(z), z.conj().T @ z, z.sum(0), z == z[::-1]
        functions = jnp.sin(z), jnp.cos(z), jnp.tanh(z), lax.rsqrt(z), z**turns
        return (
            spectrum,
            jnp.abs(spectrum),
            jnp.fft.irfft2(spectrum),
            jnp.fft.ifft(z, axis=0),
            arithmetic,
            z[1:, ::2],
            functions,
        )

    assert_agrees(function, X, X + 1j * normal(4, 6, seed=1))


@pytest.mark.on_opencl_too
def test_random_numbers_are_jaxs_own():
    def function(key):
        first, second = jax.random.split(key)
        return jax.random.bits(first, (9,)), jax.random.normal(second, (3, 5))

    assert len(kinds(assert_agrees(function, jax.random.key(7)))) < 12


def test_a_function_is_not_taken_for_the_generator_by_its_name():
    @jax.jit
    def threefry2x32(a, b, c, d):
        return a + b, c ^ d

    assert_agrees(lambda x: threefry2x32(*x), np.arange(8, dtype="uint32").reshape(4, 2))


def test_a_masked_softmax_is_one():
    x = np.concatenate([X, np.full((1, 6), -2, "f")])
    assert "softmax" in kinds(assert_agrees(lambda x: jax.nn.softmax(x, where=x > -1), x))


def test_sixty_four_bits():
    with jax.enable_x64():
        x, i = X.astype(float), np.array([1, 2**40, -1])
        assert_agrees(lambda x, i: (lax.erfc(x), x[i], x[i[1]], lax.clz(i), x.astype(int)), x, i, tolerance=1e-13)
