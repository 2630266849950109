"""Each function against the error that it states. The reference is one size of float wider, or mpmath."""

import functools
from math import erf as python_erf
from math import erfc as python_erfc

import mpmath
import numpy as np
import pytest

from tensorkiln.kernel import math
from tests.kernel.harness import apply, on_every_target

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
on_both_floats = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def widen(x):
    if x.dtype == np.float64 and np.finfo(np.longdouble).nmant <= 52:
        pytest.skip("this machine has no float wider than float64")
    return x.astype(np.float64 if x.dtype == np.float32 else np.longdouble)


def erf(x):
    def one(value):
        if not 1e-12 < abs(value) < 7:
            return np.sign(value) if abs(value) > 1 else value * np.longdouble("1.1283791670955125738961589")
        numerator, denominator = value.as_integer_ratio()
        return np.longdouble(str(mpmath.erf(mpmath.mpf(numerator) / denominator)))

    if x.dtype == np.float64:
        return np.vectorize(python_erf)(x)
    with mpmath.workdps(22):
        return np.array([one(value) for value in x])


def erfc(x):
    def one(value):
        if not 1e-20 < abs(value) < 28:
            return 1 - np.sign(value) if not abs(value) < 1 else np.longdouble(1)
        numerator, denominator = value.as_integer_ratio()
        return np.longdouble(str(mpmath.erfc(mpmath.mpf(numerator) / denominator)))

    if x.dtype == np.float64:
        return np.vectorize(python_erfc)(x)
    with mpmath.workdps(22):
        return np.array([one(value) for value in x])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu_tanh(x):
    return np.maximum(x, -99) * sigmoid(np.sqrt(2 / np.arctan(x.dtype.type(1))) * (x + 0.044715 * x**3))


REFERENCES = {
    "erf": erf,
    "erfc": erfc,
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "softplus": lambda x: np.logaddexp(0, x),
    "gelu": lambda x: np.maximum(x, -99) * (1 + erf(x / np.sqrt(x.dtype.type(2)))) / 2,
    "gelu_tanh": gelu_tanh,
    "exp_nonpositive": np.exp,
}
ULP = {
    "exp": 3, "expm1": 2, "log": 1.5, "log1p": 2, "tanh": 4, "erf": 4, "softplus": 4, "sin": 2.5, "cos": 2.5, "tan": 4,
    "asin": 3, "acos": 2, "atan": 2.5, "sinh": 4, "cosh": 3, "asinh": 3, "acosh": 3, "atanh": 3, "erfc": 8,
}  # fmt: skip


def specials(dtype):
    info = np.finfo(dtype)
    sizes = [
        0,
        info.smallest_subnormal,
        info.tiny,
        1e-8,
        0.5,
        1,
        2,
        3,
        200,
        2.0**info.nmant + 1,
        info.max,
        np.inf,
        np.nan,
    ]
    return np.array([*sizes, *(-size for size in sizes)], dtype)


def nearest_to_quarter_turns(dtype):
    """The float of each width that lies nearest to a multiple of π/2, and so is the hardest to reduce."""
    return np.array([np.ldexp(16367173.0, 72) if dtype == np.float32 else np.ldexp(6381956970095103.0, 797)])


@functools.cache
def samples(dtype, count=4000):
    random, info = np.random.default_rng(0), np.finfo(dtype)
    edges = np.log(np.array([info.max, info.tiny, info.smallest_subnormal], np.float64))
    parts = [
        specials(dtype),
        np.frombuffer(random.bytes(count * info.bits // 8), dtype),
        *(random.uniform(-reach, reach, count) for reach in (1, 3, 10, 1.2 * edges[0])),
        *(edge + random.uniform(-2, 2, count // 8) for edge in (*edges, -edges[0])),
        *(centre + random.choice([-1, 1], count) * 2 ** random.uniform(-info.nmant, 0, count) for centre in (0, 1)),
        2 ** random.uniform(0, 40, count),
        np.round(2 ** random.uniform(0, 30, count // 4)) * (np.pi / 2),
        np.ldexp(random.uniform(0.5, 1, info.maxexp), np.arange(info.maxexp)),
        nearest_to_quarter_turns(dtype),
    ]
    return np.concatenate([part.astype(dtype) for part in parts])


@functools.cache
def reference(name, dtype):
    return (REFERENCES.get(name) or getattr(np, name))(widen(samples(dtype)))


def errors_in_ulp(got, exact):
    """Infinite where a NaN, or the sign of a zero, is wrong. An overflow counts as the float after the greatest."""
    info = np.finfo(got.dtype)
    beyond = np.ldexp(exact.dtype.type(1), info.maxexp)
    held = np.clip(exact, -beyond, beyond)
    exponent = np.where(held == 0, info.minexp, np.maximum(np.frexp(held)[1] - 1, info.minexp))
    errors = np.ldexp(np.abs(np.clip(widen(got), -beyond, beyond) - held), info.nmant - exponent)
    errors[np.isnan(got) | np.isnan(exact)] = np.inf
    errors[np.isnan(got) & np.isnan(exact)] = 0
    errors[((exact == 0) | np.isinf(exact)) & ((got != exact) | (np.signbit(got) != np.signbit(exact)))] = np.inf
    return errors


def assert_within(errors, bound, *inputs):
    worst = np.argmax(errors - bound)
    assert np.all(errors <= bound), f"an error of {errors[worst]} at {[x[worst] for x in inputs]}"


@on_every_target
@on_both_floats
@pytest.mark.parametrize("name", ULP)
def test_relative_error(target, dtype, name):
    x = samples(dtype)
    got = apply(target, getattr(math, name), x)
    errors = errors_in_ulp(got, reference(name, dtype))
    if name in ("sin", "cos", "tanh", "erf"):
        assert not np.any(np.abs(got) > 1)
    assert_within(errors, ULP[name], x)


@on_every_target
@on_both_floats
@pytest.mark.parametrize(("name", "near", "far"), [("sigmoid", 5, 8), ("silu", 5, 8), ("exp_nonpositive", 3, 6)])
def test_functions_that_flush_to_zero(target, dtype, name, near, far):
    x, tiny = samples(dtype), np.finfo(dtype).tiny
    got = apply(target, getattr(math, name), x)
    errors = errors_in_ulp(got, reference(name, dtype))
    errors[(got == 0) & (np.exp(widen(x)) < 3 * tiny)] = 0
    if name == "exp_nonpositive":
        errors[x > 0] = 0
        assert not np.any((x <= 0) & (got != 0) & (got < tiny))
        assert np.all(got[x == 0] == 1)
    assert_within(errors, np.where(x < -20, far, near), x)


@on_every_target
@on_both_floats
@pytest.mark.parametrize("name", ["gelu", "gelu_tanh"])
def test_gelu(target, dtype, name):
    x, exact = samples(dtype), reference(name, dtype)
    got = apply(target, getattr(math, name), x)
    np.testing.assert_array_equal(np.isnan(got), np.isnan(x))
    np.testing.assert_array_equal(got[np.abs(x) > 30], np.maximum(x, 0)[np.abs(x) > 30])
    errors = np.nan_to_num(np.abs(got - exact) / np.maximum(1, np.abs(x)))
    assert_within(errors / np.finfo(dtype).eps, 1.6, x)


@on_every_target
@on_both_floats
def test_gelu_keeps_three_digits_of_a_small_result(target, dtype):
    x = np.linspace(-4.25, -2, 64, dtype=dtype)
    np.testing.assert_allclose(apply(target, math.gelu, x), REFERENCES["gelu"](x.astype(float)), rtol=1e-3)


def pairs(dtype):
    random, x = np.random.default_rng(1), samples(dtype)
    grid = np.meshgrid(specials(dtype), specials(dtype))
    whole = np.meshgrid(np.arange(-20, 21), np.arange(-12, 25) / 2)
    reaching = random.uniform(-1.1, 1.1, len(x)) * np.log(np.finfo(dtype).max) / np.log(np.abs(x))
    columns = zip(grid, whole, (x, random.permutation(x)), (np.abs(x), reaching), strict=True)
    return [np.concatenate([part.ravel().astype(dtype) for part in column]) for column in columns]


@on_every_target
@on_both_floats
def test_pow(target, dtype):
    x, y = pairs(dtype)
    x, y = np.where(np.isnan(x), np.nan, x), np.where(np.isnan(y), np.nan, y)  # C is silent on signalling NaNs.
    got, exact = apply(target, math.pow, x, y), np.power(widen(x), widen(y))
    errors = errors_in_ulp(got, exact)
    errors[(got == exact.astype(dtype)) & (np.signbit(got) == np.signbit(exact))] = 0
    assert_within(errors, np.where(exact.astype(dtype) == exact, 0, 1.5), x, y)


@on_every_target
@on_both_floats
def test_fmod_is_exact(target, dtype):
    x, y = pairs(dtype)
    assert_within(errors_in_ulp(apply(target, math.fmod, x, y), widen(np.fmod(x, y))), 0, x, y)


@on_every_target
@pytest.mark.parametrize("lanes", [1, 2, 8, 32])
def test_results_do_not_depend_on_the_lanes(target, lanes):
    def several(x):
        return math.exp(x) + math.gelu(x) + math.tanh(x) + math.sin(x) + math.fmod(x, 0.3)

    x = np.linspace(-6, 6, 101, dtype=np.float32)
    np.testing.assert_array_equal(apply(target, several, x, lanes=lanes), apply(target, several, x))
