"""A comparison, as `kiln.compare` gives it. Every error is the norm of a difference over the reference's norm."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class DispatchError:
    """The worst over all that a dispatch writes, in all of its calls."""

    number: int
    name: str
    origins: tuple[str, ...]
    kind: str
    #: Against the reference.
    error: float
    #: Against what exact arithmetic makes of the values that the dispatch was really given.
    added: float
    #: The error that it would have even if it were exact.
    inherited: float


@dataclass(frozen=True)
class Divergence:
    node: str
    #: "rounding" if the model's own types lose the result, "precision" if the one that was asked for does,
    #: "compiled code" if only Tensorkiln does, or "randomness".
    cause: str
    message: str
    dispatch: int | None
    origins: tuple[str, ...]


@dataclass(frozen=True)
class Bisection:
    message: str
    #: The rewrite after which the outputs are first wrong, counted from 1. None if no rewrite is at fault.
    number: int | None = None
    rule: str | None = None
    origins: tuple[str, ...] = ()


@dataclass(frozen=True, repr=False)
class Report:
    tolerance: float
    outputs: dict[str, float]
    #: In the order of their first calls. One that only prepares an operand for another is left out.
    dispatches: tuple[DispatchError, ...]
    first_divergence: Divergence | None
    bisection: Bisection | None = None

    @property
    def ok(self) -> bool:
        return self.first_divergence is None

    def __repr__(self) -> str:
        verdict = self.first_divergence.message if self.first_divergence else f"all is within {self.tolerance:g}"
        return f"<tensorkiln comparison of {len(self.dispatches)} dispatches: {verdict}>"
