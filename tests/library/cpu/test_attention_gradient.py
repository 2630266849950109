import numpy as np
import pytest

from tensorkiln.dtypes import BFLOAT16, FLOAT16, FLOAT64
from tensorkiln.graph import Interpreter
from tensorkiln.ops.nn.attention_dropout import reference_factors
from tests.library.attention_gradient_cases import CASES
from tests.library.networks import Compiled, network_of, random

LENGTHS = [(0, 4), (3, 0), (2, 3), (2, 300), (5, 7), (70, 257), (200, 131)]


def check_lengths(name, target=None):
    case = CASES[name]
    compiled = Compiled(case.function, *case.types(), target=target)
    for q, k in LENGTHS:
        compiled.check(*case.arrays(q, k))
    assert "attention gradient" in compiled.kinds
    assert "matmul" not in compiled.kinds


@pytest.mark.parametrize(
    "name", ["plain", "mask", *(pytest.param(x, marks=pytest.mark.extended) for x in ("any ranges", "padding"))]
)
def test_dynamic_lengths(name):
    check_lengths(name)


@pytest.mark.extended
def test_every_target(target):
    check_lengths("window", target)


@pytest.mark.parametrize(("dtype", "tolerance"), [(FLOAT16, 1e-3), (BFLOAT16, 8e-3)])
def test_16_bits(dtype, tolerance):
    case = CASES["window"]
    Compiled(case.function, *case.types(dtype, 70, 70)).check(*case.arrays(70, 70, dtype), tolerance=tolerance)


def test_whole_heads_and_split_ones_give_the_same_bits():
    case = CASES["window"]
    found = [
        Compiled(case.function, *case.types(q=150, k=200), threads=n).check(*case.arrays(150, 200)) for n in (1, 3)
    ]
    for whole, split in zip(*found, strict=True):
        np.testing.assert_array_equal(whole, split)


@pytest.mark.parametrize(("q", "k"), [(0, 5), (5, 0)])
def test_sizes_that_are_known_to_be_zero(q, k):
    case = CASES["plain"]
    Compiled(case.function, *case.types(q=q, k=k)).check(*case.arrays(q, k))


def test_float64_takes_the_expansion():
    case = CASES["window"]
    compiled = Compiled(case.function, *case.types(FLOAT64, 9, 7))
    compiled.check(*case.arrays(9, 7, FLOAT64), tolerance=1e-13)
    assert "attention gradient" not in compiled.kinds


@pytest.mark.parametrize("name", CASES)
def test_the_reference_agrees_with_finite_differences(name):
    case, step = CASES[name], 1e-6
    network, arrays = network_of(case.function, *case.types(FLOAT64)), case.arrays(6, 9, FLOAT64)

    def run(arrays):
        return list(Interpreter().run_network(network, {f"x{n}": x for n, x in enumerate(arrays)}).values())

    for number, gradient in enumerate(run(arrays)[1:]):
        direction = random(*gradient.shape, dtype=np.float64, seed=9)
        up, down = (
            run([x + by * direction if n == number else x for n, x in enumerate(arrays)]) for by in (step, -step)
        )
        assert ((up[0] - down[0]) * arrays[3]).sum() / (2 * step) == pytest.approx((gradient * direction).sum(), 1e-6)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_is_unbiased_and_uncorrelated_even_for_consecutive_seeds(rate):
    factors = reference_factors(rate, np.arange(1024, dtype=np.int32)[:, None], 1024)
    noise = (factors - 1) / np.sqrt(rate / (1 - rate))
    for products in noise, noise[1:] * noise[:-1], noise[:, 1:] * noise[:, :-1], np.triu(noise * noise.T, 1):
        assert abs(products.mean()) < 4 / 1024
