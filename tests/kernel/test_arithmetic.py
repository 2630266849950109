"""The operations on values, against NumPy's."""

import numpy as np
import pytest

from tensorkiln.dtypes import BOOL, DType
from tensorkiln.kernel import copy_sign, greater, lesser, multiply_add, round_to, sqrt, where
from tests.kernel.harness import apply, on_every_target, poisoned, run

pytestmark = [on_every_target, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
WIDE = [dtype for dtype in DType if not dtype.is_storage]


def corners(dtype):
    if dtype.is_float:
        whole = 2.0 ** np.finfo(dtype.numpy).nmant
        sizes = np.array([0, 1e-40, 0.3, 0.5, 1, 1.5, 2.5, 7.7, whole - 0.5, whole + 1, 1e30, np.inf, np.nan])
        return np.concatenate([sizes, -sizes]).astype(dtype.numpy)
    numbers = [dtype.lowest, dtype.lowest + 1, -7, -1, 0, 1, 2, 100, dtype.highest]
    return np.array([number for number in numbers if dtype.lowest <= number <= dtype.highest], dtype.numpy)


def check_all(target, dtype, operations):
    """Each operation is a function of two values, and one of two arrays. They meet every pair of corners."""
    a, b = (each.ravel() for each in np.meshgrid(corners(dtype), corners(dtype)))

    def compute(k, count, out, left, right):
        for index in k.vectors(count):
            for row, (operation, _) in enumerate(operations):
                out[row * count + index] = operation(left[index], right[index]).to(dtype)

    run(target, compute, len(a), out := poisoned((len(operations), len(a)), dtype.numpy), a, b)
    for row, (got, (_, reference)) in enumerate(zip(out, operations, strict=True)):
        expected = reference(a, b).astype(dtype.numpy)
        np.testing.assert_array_equal(got, expected, f"operation {row}")
        np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]), f"operation {row}")


def alike(*functions):
    return [(function, function) for function in functions]


ORDER = [
    *alike(lambda a, b: a < b, lambda a, b: a >= b),
    (lambda a, b: a.equals(b), np.equal),
    (lambda a, b: a.differs(b), np.not_equal),
    (lesser, lambda a, b: np.where(a < b, a, b)),
    (greater, lambda a, b: np.where(a > b, a, b)),
]
RING = alike(lambda a, b: a + b, lambda a, b: 3 - b, lambda a, b: a * b, lambda a, b: -a, lambda a, b: abs(a))
LOGIC = alike(lambda a, b: a & b, lambda a, b: a | b, lambda a, b: a ^ b, lambda a, b: ~a)


@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.FLOAT64], ids=str)
def test_floats(target, dtype):
    modes = {"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "even": np.rint}
    own = [
        *alike(lambda a, b: a / b, lambda a, b: a * 0),
        *[(lambda a, b, mode=mode: round_to(a, mode), lambda a, b, by=by: by(a)) for mode, by in modes.items()],
        (lambda a, b: sqrt(a), lambda a, b: np.sqrt(a)),
        (lambda a, b: multiply_add(a, 2, b), lambda a, b: a * 2 + b),
        (copy_sign, np.copysign),
    ]
    check_all(target, dtype, ORDER + RING + own)


@pytest.mark.parametrize("dtype", [dtype for dtype in WIDE if dtype.is_integer], ids=str)
def test_integers(target, dtype):
    own = [
        *alike(lambda a, b: a << (b & 7), lambda a, b: a >> (b & 7)),
        (lambda a, b: a % where(b > 0, b, 3), lambda a, b: np.fmod(a, np.where(b > 0, b, 3))),
        (lambda a, b: a / 7, lambda a, b: (a - np.fmod(a, 7)) // 7),
    ]
    check_all(target, dtype, ORDER + RING + LOGIC + own)


def test_bools(target):
    check_all(target, BOOL, ORDER + LOGIC)


@pytest.mark.parametrize("old", WIDE, ids=str)
def test_conversions(target, old):
    def convert(k, count, source, *outs):
        for index in k.vectors(count):
            for out in outs:
                out[index] = source[index].to(out.dtype)

    x = corners(old)
    run(target, convert, len(x), x, *(outs := [poisoned(len(x), new.numpy) for new in WIDE]))
    for new, out in zip(WIDE, outs, strict=True):
        fits = (x > new.lowest - 1) & (x < new.highest) if old.is_float and new.is_integer else slice(None)
        np.testing.assert_array_equal(out[fits], x.astype(new.numpy)[fits], str(new))


def test_constants_are_rounded_to_their_type_and_keep_their_sign(target):
    x = np.ones(4, np.float32)

    def scale(x):
        k = x.builder
        return x / k.constant((0.0, 1, 0.1, 1e60), x.dtype) - x / k.constant((-0.0, 1, 0.1, 1e60), x.dtype)

    np.testing.assert_array_equal(apply(target, scale, x, lanes=4), [np.inf, 0, 0, 0])
