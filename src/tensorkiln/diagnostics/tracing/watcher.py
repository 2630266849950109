"""The hooks of a trace. They need nothing but the artifact."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from tensorkiln.diagnostics.naming import principal_node
from tensorkiln.diagnostics.statistics import Summary, is_float
from tensorkiln.diagnostics.tracing.trace import FEWEST_COLLAPSED, FEWEST_DEAD, DispatchTrace, Kind
from tensorkiln.dtypes import Array
from tensorkiln.errors import Code
from tensorkiln.runtime.hooks import Dispatch, Hook

_LEADING_UP = 6
_PARTS = 32
_SIGNS = {"nans": Kind.NAN, "plus_infinities": Kind.INFINITY, "minus_infinities": Kind.INFINITY}


class StopRun(Exception):  # noqa: N818
    """A hook has seen all that it needs."""


@dataclass(frozen=True)
class Suspect:
    """A call that wrote something bad which it had not read. It may yet prove to be a mask, or an expected zero."""

    kind: Kind
    #: How many calls came before it.
    moment: int
    writes: tuple[str, ...]
    leading_up: tuple[DispatchTrace, ...]
    #: Whether it counts as a fault if the source cannot be asked.
    is_likely: bool

    @property
    def dispatch(self) -> DispatchTrace:
        return self.leading_up[-1]


class Watcher(Hook):
    def __init__(self, stop_after: int | None = None) -> None:
        self._stop_after = stop_after
        self.dispatches: dict[int, DispatchTrace] = {}
        self.suspects: list[Suspect] = []
        #: How many calls there have been.
        self.moment = 0
        #: What the dispatch at which the run was stopped read and wrote, but for weights.
        self.at_stop: dict[str, list[tuple[str, tuple[int, ...], Summary]]] = {}
        self._first_written: dict[str, int] = {}
        self._not_finite: set[str] = set()
        self._signs_seen: set[str] = set()
        self._suspected: set[tuple[int, str]] = set()
        self._recent: deque[DispatchTrace] = deque(maxlen=_LEADING_UP)

    def written_before(self, moment: int, *, only_finite: bool = False) -> set[str]:
        names = {name for name, first in self._first_written.items() if name and first < moment}
        return names - self._not_finite if only_finite else names

    def after(self, dispatch: Dispatch) -> None:
        writes = [(name, array, Summary.of(array)) for name, array in dispatch.writes()]
        self._note(dispatch, sum((summary for _, _, summary in writes), Summary()))
        for name, array, summary in writes:
            self._first_written.setdefault(name, self.moment)
            if not summary.is_finite:
                self._not_finite.add(name)
                self._check_finite(dispatch, summary)
            elif summary.is_all_zeros and summary.count >= FEWEST_COLLAPSED and is_float(array):
                self._check_zeros(dispatch, summary)
        if self.dispatches[dispatch.number].calls == 1 and self._may_hide_collapse(dispatch):
            self._suspect(dispatch, "factor", Kind.ZEROS, is_likely=False)
        self.moment += 1
        if dispatch.number == self._stop_after:
            for role, tensors in (("reads", dispatch.activations()), ("writes", dispatch.writes())):
                self.at_stop[role] = [(name, array.shape, Summary.of(array)) for name, array in tensors]
            raise StopRun

    def _note(self, dispatch: Dispatch, written: Summary) -> None:
        number, description = dispatch.number, dispatch.description
        so_far = self.dispatches.get(number) or DispatchTrace(
            number, principal_node(description), tuple(description["origins"]), description["kind"], 0, Summary()
        )
        self._recent.append(replace(so_far, calls=so_far.calls + 1, written=written))
        self.dispatches[number] = replace(self._recent[-1], written=so_far.written + written)

    def _check_finite(self, dispatch: Dispatch, written: Summary) -> None:
        read = sum((Summary.of(array) for _, array in dispatch.activations()), Summary())
        for sign, kind in _SIGNS.items():
            # Until some dispatch has written such a value, one that is read comes from an input.
            if getattr(written, sign) and not (sign in self._signs_seen and getattr(read, sign)):
                self._suspect(dispatch, sign, kind, is_likely=sign != "minus_infinities")
                break
        self._signs_seen.update(sign for sign in _SIGNS if getattr(written, sign))

    def _check_zeros(self, dispatch: Dispatch, written: Summary) -> None:
        reads = [Summary.of(array) for _, array in dispatch.activations()]
        if any(read.is_varied for read in reads):
            is_expected = dispatch.description["kind"] == "copy" or any(read.is_all_zeros for read in reads)
            is_few = written.count < FEWEST_DEAD and "maximum" in dispatch.description["operators"]
            self._suspect(dispatch, "zeros", Kind.ZEROS, is_likely=not is_expected and not is_few)

    def _suspect(self, dispatch: Dispatch, sign: str, kind: Kind, *, is_likely: bool) -> None:
        if (dispatch.number, sign) not in self._suspected:
            self._suspected.add((dispatch.number, sign))
            writes = tuple(tensor["name"] for tensor in dispatch.description["writes"] if tensor["name"])
            self.suspects.append(Suspect(kind, self.moment, writes, tuple(self._recent), is_likely))

    def _may_hide_collapse(self, dispatch: Dispatch) -> bool:
        """Whether it has a factor of zero, as a number or in a weight. A bias or a residual would cover the zeros."""
        weights = [x for _, x in dispatch.weights() if is_float(x)]
        if "multiply" not in dispatch.description["operators"]:
            weights = [x for x in weights if x.size > max(x.shape, default=1)]  # Any vector is a bias.
        # Merged layers lie one after another in a weight. The first elements spare nearly every part a full pass.
        parts = (part for x in weights for part in np.array_split(x.ravel("K"), min(_PARTS, x.size // 256 + 1)))
        has_blank = any(not part[:256].any() and not part.any() for part in parts)
        return has_blank or Code.VANISHING_FACTOR in dispatch.description["remark_codes"]


class Keeper(Hook):
    """Copies tensors by name, and ends the run after so many calls."""

    def __init__(self, names: Collection[str], calls: int | None = None) -> None:
        self._names, self._calls_left = names, calls
        self.tensors: dict[str, Array] = {}

    def before(self, dispatch: Dispatch) -> None:
        if self._calls_left == 0:
            raise StopRun
        if self._calls_left:
            self._calls_left -= 1

    def after(self, dispatch: Dispatch) -> None:
        self.tensors |= {name: array.copy() for name, array in dispatch.writes() if name in self._names}
