"""A trace, as `Model.trace` gives it."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum

from tensorkiln.diagnostics.statistics import Summary
from tensorkiln.dtypes import Array

#: Fewer zeros than this may well be chance. A ReLU is expected to give some, so it takes far more to call it dead.
MIN_COLLAPSED, MIN_DEAD = 4, 256


class Kind(StrEnum):
    NAN = "nan"
    INFINITY = "infinity"
    ZEROS = "zeros"


class Cause(StrEnum):
    OVERFLOW = "overflow"
    UNDERFLOW = "underflow"
    DOMAIN = "domain error"
    WEIGHT = "bad weight"
    INPUT = "bad input"
    MASK = "mask"
    DEAD = "dead activation"
    CANCELLATION = "cancellation"
    #: The source nodes give good values, and the code that was made of them does not.
    COMPILER = "compiled code"
    #: Only the source model could tell.
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class DispatchTrace:
    """What a dispatch wrote, in all of its `calls`. In a finding, it is what it wrote in the last of so many."""

    number: int
    name: str
    origins: tuple[str, ...]
    kind: str
    calls: int
    written: Summary


@dataclass(frozen=True)
class Finding:
    kind: Kind
    cause: Cause
    #: The source node at fault. It is None if the compiled code is, or if only the missing source could tell.
    node: str | None
    #: A sentence or two on what happened.
    message: str
    #: The dispatch in which it shows, and all the source nodes of that.
    dispatch: int | None
    origins: tuple[str, ...]
    #: Inside a loop, which iteration of the innermost it was, counted from 0.
    iteration: int | None = None
    #: The last few calls, of which the last is the one that went bad.
    leading_up: tuple[DispatchTrace, ...] = field(default=(), repr=False)


@dataclass(frozen=True, repr=False)
class Trace:
    first_bad: Finding | None
    #: Those that ran, in the order of their first calls.
    dispatches: tuple[DispatchTrace, ...]
    #: The tensors that were asked for. One inside a loop has its value of the last iteration.
    tensors: dict[str, Array]
    #: None if the run did not reach its end.
    outputs: dict[str, Array] | None

    def __repr__(self) -> str:
        verdict = self.first_bad.message if self.first_bad else "nothing goes bad"
        return f"<tensorkiln trace of {len(self.dispatches)} dispatches: {verdict}>"
