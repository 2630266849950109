"""Fits the polynomials of `tensorkiln.kernel.math`, and writes them to its `coefficients.py`.

python tools/fit_math.py
"""

from __future__ import annotations

import itertools
import sys
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import mpmath as mp
import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

Curve = Callable[[Any], Any]
OUTPUT = Path(__file__).parents[1] / "src/tensorkiln/kernel/math/coefficients.py"
PIECES = 32

mp.mp.dps = 60


def minimax(basis: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Lawson's method: least squares, with ever more stress on the points that fit worst."""
    stress = np.ones(len(wanted))
    for _ in range(40):
        root = np.sqrt(stress)
        solution = np.linalg.lstsq(basis * root[:, None], wanted * root, rcond=1e-30)[0]
        stress = stress * np.abs(basis @ solution - wanted) + 1e-300
        stress = np.maximum(stress / stress.max(), 1e-8)
    return solution


def fit(curve: Curve, weight: Curve, low: float, high: float, terms: int, bits: int) -> tuple[list[Any], float]:
    """Coefficients, from the constant up, and their weighted error. As each is rounded, the rest make up for it."""
    nodes = low + (high - low) * (1 - np.cos(np.pi * (np.arange(12 * terms) + 0.5) / (12 * terms))) / 2
    points = np.array([mp.mpf(node) for node in nodes])
    wanted = np.array([curve(point) for point in points])
    weights = np.array([float(weight(point)) for point in points])
    coefficients = np.array([mp.mpf(0)] * terms)

    def residual() -> np.ndarray:
        return (wanted - np.polyval(coefficients[::-1], points)).astype(float) * weights

    free = list(range(terms))
    while free:
        shapes = [Chebyshev.basis(degree, domain=(low, high)) for degree in range(len(free))]
        basis = np.stack([shape(nodes) * nodes ** free[0] * weights for shape in shapes], axis=1)
        for _ in range(3 if bits == 64 else 1):  # Each round gains the digits that float64 has to spare.
            step = Chebyshev(minimax(basis, residual()), domain=(low, high)).convert(kind=Polynomial).coef
            coefficients[free[: len(step)]] += step
        # Far from zero the powers are nearly alike, and the constant can make up for all the others.
        power = free.pop(-1 if low > 0 else 0)
        coefficients[power] = mp.mpf(float(np.dtype(f"float{bits}").type(float(coefficients[power]))))
    return list(coefficients), np.abs(residual()).max()


class Series(NamedTuple):
    meaning: str
    curve: Curve
    #: What turns an error in the curve into the error that matters in the result.
    weight: Curve
    low: float
    high: float
    #: The number of terms for each width of float.
    terms: dict[int, int]


def odd_tail(function: Curve, meaning: str, reach: float, terms: dict[int, int]) -> Series:
    return Series(
        f"({meaning}(x) - x) / x**3, in powers of x**2",
        lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / function(mp.sqrt(z)),
        0,
        reach**2,
        terms,
    )


def normal_tail(x: Any) -> Any:
    return mp.ncdf(-x)


def tanh_tail(x: Any) -> Any:
    return (1 - mp.tanh(mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3))) / 2


def scaled_erfc(t: Any) -> Any:
    x = 2 / t - 2
    return mp.erfc(x) * mp.exp(x**2) / t


HALF_LN2 = 0.3467
QUARTER_PI = 0.786
ATANH_REACH = 0.1716

SERIES = {
    "EXP": Series(
        "(exp(x) - 1) / x",
        lambda x: mp.expm1(x) / x,
        lambda x: abs(x) / mp.exp(x),
        -HALF_LN2,
        HALF_LN2,
        {32: 5, 64: 11},
    ),
    "EXP_STEP": Series(
        "The same, between the entries of POWERS_OF_TWO",
        lambda x: mp.expm1(x) / x,
        abs,
        -HALF_LN2 / PIECES,
        HALF_LN2 / PIECES,
        {32: 2},
    ),
    "EXPM1": Series(
        "(exp(x) - 1 - x) / x**2",
        lambda x: (mp.expm1(x) - x) / x**2,
        lambda x: abs(x**2 / mp.expm1(x)),
        -HALF_LN2,
        HALF_LN2,
        {32: 5, 64: 11},
    ),
    "ATANH": odd_tail(mp.atanh, "atanh", ATANH_REACH, {32: 3, 64: 7}),
    "ATANH_REST": Series(
        "(atanh(x) - x - x**3 / 3) / x**5, in powers of x**2",
        lambda z: (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1 - z / 3) / z**2,
        lambda z: z**2,
        0,
        ATANH_REACH**2,
        {32: 3, 64: 8},
    ),
    "SINH": odd_tail(mp.sinh, "sinh", 1, {32: 3, 64: 7}),
    "SIN": odd_tail(mp.sin, "sin", QUARTER_PI, {32: 3, 64: 6}),
    "COS": Series(
        "(cos(x) - 1) / x**2, in powers of x**2",
        lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
        lambda z: z,
        0,
        QUARTER_PI**2,
        {32: 4, 64: 7},
    ),
    "ASIN": odd_tail(mp.asin, "asin", 0.5, {32: 5, 64: 12}),
    "ATAN": odd_tail(mp.atan, "atan", 1, {32: 8, 64: 20}),
    "ERF": Series(
        "erf(x) / x - 1, in powers of x**2",
        lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
        lambda z: 1,
        0,
        1,
        {32: 7, 64: 13},
    ),
    "LOG_ERFC": Series(
        "log(erfc(1 + x))", lambda x: mp.log(mp.erfc(1 + x)), lambda x: mp.erfc(1 + x) + 1e-10, 0, 5, {32: 7, 64: 18}
    ),
    "SCALED_ERFC": Series(
        "erfc(x) * exp(x**2) / t, in powers of t - 1 / 2, where t is 2 / (2 + x)",
        lambda u: scaled_erfc(u + 0.5),
        lambda u: 1 / scaled_erfc(u + 0.5),
        -0.44,
        0.5,
        {32: 11, 64: 25},
    ),
    # The floor under the weight holds the relative error of a small result to that of `1 + erf` in float32.
    "LOG_NORMAL_TAIL": Series(
        "log(Phi(-x))",
        lambda x: mp.log(normal_tail(x)),
        lambda x: normal_tail(x) * min(1, x + 0.3) + 5e-5,
        0,
        4.5,
        {32: 7},
    ),
}


class Pieces(NamedTuple):
    meaning: str
    curve: Curve
    weight: Curve
    terms: int
    #: Where the last piece starts, which is constant.
    flat_from: float
    #: Where the parabola that numbers the pieces has its top. The nearer it is, the narrower are the first pieces.
    top: float


TABLES = {
    "NORMAL_TAIL_PIECES": Pieces("Phi(-x)", normal_tail, lambda x: 1, 4, 5.45, 6.6),
    "TANH_TAIL_PIECES": Pieces("What gelu_tanh has in place of Phi(-x)", tanh_tail, lambda x: 1, 4, 5.1, 6.2),
    "ERF_PIECES": Pieces("erf(x)", mp.erf, lambda x: 1 / mp.erf(x), 4, 3.9, 4.4),
    "TANH_PIECES": Pieces("tanh(x)", mp.tanh, lambda x: 1 / mp.tanh(x), 5, 8.7, 9.9),
}


def fit_pieces(table: Pieces) -> tuple[float, float, list[tuple[Any, ...]], float]:
    """The parabola's two coefficients, a row for each power, and the worst error."""
    bend = -(PIECES - 1.5) / (table.flat_from * (2 * table.top - table.flat_from))
    slope = -2 * bend * table.top
    edges = [table.top - np.sqrt(table.top**2 + (piece + 0.5) / bend) for piece in range(PIECES - 1)]
    at_zero = table.curve(mp.mpf(0))
    first, worst = fit(
        lambda x: (table.curve(x) - at_zero) / x, lambda x: x * table.weight(x), 0, edges[0], table.terms - 1, 32
    )
    pieces = [[at_zero, *first]]
    for low, high in itertools.pairwise(edges):
        coefficients, error = fit(table.curve, table.weight, low, high, table.terms, 32)
        pieces.append(coefficients)
        worst = max(worst, error)
    pieces.append([mp.nint(table.curve(mp.mpf(100))), *[0] * (table.terms - 1)])
    return slope, bend, list(zip(*pieces, strict=True)), worst


def row(numbers: Any, bits: int, indent: int = 8) -> str:
    listed = " ".join(f"{np.dtype(f'float{bits}').type(float(number))!s}," for number in numbers)
    return textwrap.fill(listed, 120, initial_indent=" " * indent, subsequent_indent=" " * indent)


def lines() -> Iterator[str]:
    yield '"""Written by tools/fit_math.py. Coefficients run from the constant up; keys are the bits of a float."""'
    yield "\n# fmt: off"
    for name, series in SERIES.items():
        yield f"\n#: {series.meaning}, from {series.low:.4g} to {series.high:.4g}.\n{name} = {{"
        for bits, terms in series.terms.items():
            coefficients, error = fit(series.curve, series.weight, series.low, series.high, terms, bits)
            yield f"    {bits}: (  # error {error:.1e}\n{row(coefficients, bits)}\n    ),"
        yield "}"
    powers = [mp.mpf(2) ** (mp.mpf(step) / PIECES) for step in range(PIECES)]
    yield f"\n#: 2 ** (entry / {PIECES}).\nPOWERS_OF_TWO = (\n{row(powers, 32, 4)}\n)"
    yield "\n# Each of these holds: the greatest x; `slope` and `bend`, by which x lies in the piece whose number"
    yield "# is nearest to `slope * x + bend * x**2`; and for each power of x, its coefficient in each piece."
    for name, table in TABLES.items():
        slope, bend, rows, error = fit_pieces(table)
        yield f"\n#: {table.meaning}, with an error of {error:.1e}."
        yield f"{name} = ({table.flat_from + 0.1:.4g}, {np.float32(slope)!s}, {np.float32(bend)!s}, ("
        yield from (f"    (\n{row(numbers, 32)}\n    )," for numbers in rows)
        yield "))"


if __name__ == "__main__":
    OUTPUT.write_text("\n".join(lines()) + "\n")
    sys.stdout.write(f"wrote {OUTPUT}\n")
