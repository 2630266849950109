"""Expands the smooth parts of the special functions in Chebyshev series, and writes `ops/special/functions/series.py`.

python -m tools.fit_special
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mpmath as mp

from tools.fit_math import Curve, row

OUTPUT = Path(__file__).parents[1] / "src/tensorkiln/ops/special/functions/series.py"
_NODES = 64
_HEAD = '''"""Written by tools/fit_special.py. A Chebyshev series is its variable's range, and its coefficients."""

# fmt: off'''


def _hankel(order: Any, x: Any) -> Any:
    """P + iQ, the slowly varying factor of the Hankel function."""
    return mp.hankel1(order, x) * mp.sqrt(mp.pi * x / 2) * mp.expj(mp.pi * (2 * order + 1) / 4 - x)


def _bessel(n: int) -> Iterator[tuple[str, str, float, float, Curve]]:
    def scaled_i(x: Any) -> Any:
        return mp.besseli(n, x) / mp.exp(x)

    def regular_y(x: Any) -> Any:
        return (mp.bessely(n, x) - 2 / mp.pi * (mp.log(x) * mp.besselj(n, x) - n / x)) / x**n

    def regular_k(x: Any) -> Any:
        return (mp.besselk(n, x) + (-1) ** n * mp.log(x / 2) * mp.besseli(n, x)) * x**n

    over, times, pole = (" / x", " * x", " - 1 / x") if n else ("", "", "")
    yield f"I{n}_NEAR", f"exp(-x) I{n}(x){over}, in x", 0, 8, lambda x: scaled_i(x) / x**n
    yield f"I{n}_FAR", f"sqrt(x) exp(-x) I{n}(x), in 1 / x", 0, 1 / 8, _of_inverse(scaled_i)
    yield f"K{n}_NEAR", f"(K{n}(x) {'+-'[n]} log(x / 2) I{n}(x)){times}, in x**2", 0, 4, _of_square(regular_k)
    yield f"K{n}_FAR", f"sqrt(x) exp(x) K{n}(x), in 1 / x", 0, 1 / 2, _far_k(n)
    yield f"J{n}_NEAR", f"J{n}(x){over}, in x**2", 0, 25, _of_square(lambda x: mp.besselj(n, x) / x**n)
    yield f"Y{n}_NEAR", f"(Y{n}(x) - 2 / pi (log(x) J{n}(x){pole})){over}, in x**2", 0, 25, _of_square(regular_y)
    yield from _asymptotic(str(n), n)


def _asymptotic(name: str, order: Any) -> Iterator[tuple[str, str, float, float, Curve]]:
    meaning = f"Hankel's {{}} of order {mp.nstr(order, 3)}, in 1 / x**2"
    yield f"P{name}", meaning.format("P(x)"), 0, 1 / 25, lambda v: _hankel(order, v**-0.5).real
    yield f"Q{name}", meaning.format("Q(x) * x"), 0, 1 / 25, lambda v: _hankel(order, v**-0.5).imag * v**-0.5


def _of_square(curve: Curve) -> Curve:
    return lambda square: curve(mp.sqrt(square))


def _of_inverse(curve: Curve) -> Curve:
    return lambda inverse: curve(1 / inverse) / mp.sqrt(inverse)


def _far_k(order: Any) -> Curve:
    return _of_inverse(lambda x: mp.besselk(order, x) * mp.exp(x))


def _stirling_error(inverse_square: Any) -> Any:
    x = inverse_square**-0.5
    return (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2) * x


def _erfcx(t: Any) -> Any:
    x = 4 / t - 4
    return mp.erfc(x) * mp.exp(x * x) * (x + 0.5)


def _erfinv(depth: Any) -> Any:
    erf = mp.sqrt(-mp.expm1(-depth))
    return mp.findroot(lambda x: mp.log(mp.erfc(x) * (1 + erf)) + depth, mp.sqrt(depth)) / erf


def _series() -> Iterator[tuple[str, str, float, float, Curve]]:
    third = mp.mpf(1) / 3
    yield "LOG_GAMMA", "lgamma(x) / ((x - 1) (x - 2)), in x", 1, 3, lambda x: mp.loggamma(x) / (x - 1) / (x - 2)
    yield (
        "STIRLING",
        "x times the error of Stirling's formula, in 1 / x**2",
        0,
        1 / 9,
        _stirling_error,
    )
    yield "ERFCX", "(x + 1/2) erfcx(x), in 4 / (4 + x)", 0, 1, _erfcx
    yield "ERFINV_NEAR", "erfinv(x) / x, in w = -log(1 - x**2)", 0, 4, _erfinv
    yield "ERFINV_FAR", "The same, in sqrt(w)", 2, 6, lambda root: _erfinv(root**2)
    yield "ERFINV_FARTHEST", "That over sqrt(w), in 1 / sqrt(w)", 1 / 28, 1 / 6, lambda v: _erfinv(v**-2) * v
    yield from _bessel(0)
    yield from _bessel(1)
    yield "AIRY_NEAR", "Ai(x), in x", -4, 1.5, mp.airyai
    yield (
        "K_THIRD",
        "sqrt(x) exp(x) K(1/3, x), in 1 / x",
        0,
        5 / 6,
        _far_k(third),
    )
    yield from _asymptotic("_THIRD", third)


def expansion(curve: Curve, low: float, high: float) -> list[Any]:
    """By a discrete cosine transform of its values at Chebyshev's nodes, down to what float64 can tell."""
    angles = [mp.pi * (node + mp.mpf(0.5)) / _NODES for node in range(_NODES)]
    values = [curve(low + (mp.mpf(high) - low) * (1 + mp.cos(angle)) / 2) for angle in angles]
    terms = [mp.fdot(values, [mp.cos(n * x) for x in angles]) * (2 if n else 1) / _NODES for n in range(_NODES)]
    count = 1 + max(n for n, term in enumerate(terms) if abs(term) > 2**-56 * max(map(abs, terms)))
    assert count < _NODES, "the series has not converged"
    return terms[:count]


if __name__ == "__main__":
    tables = (
        f"#: {meaning}.\n{name} = {low!r}, {high!r}, (\n{row(expansion(curve, low, high), 64, 4)}\n)"
        for name, meaning, low, high, curve in _series()
    )
    OUTPUT.write_text("\n\n".join([_HEAD, *tables]) + "\n")
