"""`trace()`. Each program is traced just before it runs, until one goes bad."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tensorkiln.api.model import Model
from tensorkiln.diagnostics.tracing.trace import Cause, DispatchTrace, Finding, Kind
from tensorkiln.torch.diagnosing.callers import Callers
from tensorkiln.torch.observing import Observer, observers


class BlockTrace(Observer):
    """What `trace()` gives.

    Attributes:
        first_bad: As in `Model.trace`.
        dispatches: Those that ran, up to the end of the program in which it shows.
    """

    def __init__(self) -> None:
        self.first_bad: Finding | None = None
        self.dispatches: list[DispatchTrace] = []
        self._callers = Callers()

    def before_call(self, model: Model, feeds: dict[str, Any], operator: object) -> None:
        if self.first_bad:
            return
        traced, first = model.trace(feeds), len(self.dispatches)
        name = self._callers.name(operator) if operator else None
        for each in traced.dispatches:
            each = replace(each, number=first + each.number)
            self.dispatches.append(replace(each, name=name, origins=(name,)) if name else each)
        if (finding := traced.first_bad) is None or self._is_expected(finding, first, name):
            return
        finding = replace(finding, dispatch=None if finding.dispatch is None else first + finding.dispatch)
        if name:
            message = finding.message.replace(f"'{finding.node}'", f"'{name}' ({operator})", 1)
            finding = replace(finding, node=name, origins=(name,), message=message)
        self.first_bad = finding

    def _is_expected(self, finding: Finding, first: int, name: str | None) -> bool:
        """A program cannot know that an earlier one made a mask, nor one operator whether its zeros matter."""
        if finding.cause is Cause.INPUT and finding.kind is Kind.INFINITY:
            return any(not each.written.is_finite for each in self.dispatches[:first])
        return bool(name) and finding.kind is Kind.ZEROS and finding.cause is not Cause.UNDERFLOW

    def __repr__(self) -> str:
        verdict = self.first_bad.message if self.first_bad else "nothing goes bad"
        return f"<tensorkiln trace of {len(self.dispatches)} dispatches: {verdict}>"


@contextmanager
def trace() -> Iterator[BlockTrace]:
    """Says where the first NaN, infinity or collapse to zeros comes from, in all that `profile` would watch."""
    observers.append(result := BlockTrace())
    try:
        yield result
    finally:
        observers.remove(result)
