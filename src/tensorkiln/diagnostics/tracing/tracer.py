"""Tracing one run with hooks. The source is read only for a suspect, or for a tensor that no dispatch stores."""

from __future__ import annotations

import difflib
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.diagnostics.naming import counted, principal_node
from tensorkiln.diagnostics.statistics import Summary, is_float
from tensorkiln.diagnostics.tracing.trace import (
    MIN_COLLAPSED,
    MIN_DEAD,
    Cause,
    DispatchTrace,
    Finding,
    Kind,
    Trace,
)
from tensorkiln.dtypes import Array
from tensorkiln.errors import Code, InputError, SourceNeededError
from tensorkiln.frontends.source import Source
from tensorkiln.options import CompileOptions
from tensorkiln.runtime.executable import Executable
from tensorkiln.runtime.hooks import Dispatch, Hook, Instruments
from tensorkiln.runtime.io import arrays_by_name

if TYPE_CHECKING:
    from tensorkiln.diagnostics.replay import SourceGraph, Subgraph
    from tensorkiln.diagnostics.tracing.root_cause import Taint, TaintInterpreter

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
    call_index: int
    writes: tuple[str, ...]
    leading_up: tuple[DispatchTrace, ...]
    #: Whether it counts as a fault if the source cannot be asked.
    is_likely: bool

    @property
    def dispatch(self) -> DispatchTrace:
        return self.leading_up[-1]


class TraceHook(Hook):
    def __init__(self, stop_after: int | None = None) -> None:
        self._stop_after = stop_after
        self.dispatches: dict[int, DispatchTrace] = {}
        self.suspects: list[Suspect] = []
        #: How many calls there have been.
        self.call_index = 0
        #: What the dispatch at which the run was stopped read and wrote, but for weights.
        self.at_stop: dict[str, list[tuple[str, tuple[int, ...], Summary]]] = {}
        self._first_written: dict[str, int] = {}
        self._not_finite: set[str] = set()
        self._signs_seen: set[str] = set()
        self._suspected: set[tuple[int, str]] = set()
        self._recent: deque[DispatchTrace] = deque(maxlen=_LEADING_UP)

    def written_before(self, call_index: int, *, only_finite: bool = False) -> set[str]:
        names = {name for name, first in self._first_written.items() if name and first < call_index}
        return names - self._not_finite if only_finite else names

    def after(self, dispatch: Dispatch) -> None:
        writes = [(name, array, Summary.of(array)) for name, array in dispatch.writes()]
        self._note(dispatch, sum((summary for _, _, summary in writes), Summary()))
        for name, array, summary in writes:
            self._first_written.setdefault(name, self.call_index)
            if not summary.is_finite:
                self._not_finite.add(name)
                self._check_finite(dispatch, summary)
            elif summary.is_all_zeros and summary.count >= MIN_COLLAPSED and is_float(array):
                self._check_zeros(dispatch, summary)
        if self.dispatches[dispatch.number].calls == 1 and self._may_hide_collapse(dispatch):
            self._suspect(dispatch, "factor", Kind.ZEROS, is_likely=False)
        self.call_index += 1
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
            is_few = written.count < MIN_DEAD and "maximum" in dispatch.description["operators"]
            self._suspect(dispatch, "zeros", Kind.ZEROS, is_likely=not is_expected and not is_few)

    def _suspect(self, dispatch: Dispatch, sign: str, kind: Kind, *, is_likely: bool) -> None:
        if (dispatch.number, sign) not in self._suspected:
            self._suspected.add((dispatch.number, sign))
            writes = tuple(tensor["name"] for tensor in dispatch.description["writes"] if tensor["name"])
            self.suspects.append(Suspect(kind, self.call_index, writes, tuple(self._recent), is_likely))

    def _may_hide_collapse(self, dispatch: Dispatch) -> bool:
        """Whether it has a factor of zero, as a number or in a weight. A bias or a residual would cover the zeros."""
        weights = [x for _, x in dispatch.weights() if is_float(x)]
        if "multiply" not in dispatch.description["operators"]:
            weights = [x for x in weights if x.size > max(x.shape, default=1)]  # Any vector is a bias.
        # Merged layers lie one after another in a weight. The first elements spare nearly every part a full pass.
        parts = (part for x in weights for part in np.array_split(x.ravel("K"), min(_PARTS, x.size // 256 + 1)))
        has_blank = any(not part[:256].any() and not part.any() for part in parts)
        return has_blank or Code.VANISHING_FACTOR in dispatch.description["remark_codes"]


class _CaptureHook(Hook):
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


_WRITTEN = {Kind.NAN: "NaN", Kind.INFINITY: "infinity", Kind.ZEROS: "nothing but zeros"}


class Tracer:
    def __init__(
        self,
        executable: Executable,
        feeds: Mapping[str, Any],
        get_source: Callable[[], Source],
        options: CompileOptions,
        stop_after: int | None = None,
    ) -> None:
        self._executable, self._arrays = executable, arrays_by_name(executable.inputs, feeds)
        self._get_source, self._options = get_source, options
        self.descriptions = executable.runner.program["dispatches"]
        if stop_after is not None and not 0 <= stop_after < len(self.descriptions):
            has = counted(len(self.descriptions), "dispatch")
            raise InputError(f"there is no dispatch {stop_after}: the model has {has}, numbered from 0.")
        self.hook = TraceHook(stop_after)

    @cached_property
    def source(self) -> SourceGraph:
        source = self._get_source()
        from tensorkiln.diagnostics.replay import SourceGraph

        return SourceGraph(source, self._options)

    def trace(self, keep: Sequence[str] = (), *, every_node: bool = False) -> Trace:
        if isinstance(keep, str) or not all(isinstance(name, str) for name in keep):
            raise InputError(f"keep must be a list of tensors' names, but it is {keep!r}.")
        capture, outputs, failure = _CaptureHook(keep), None, None
        try:
            outputs = self._executable.run(self._arrays, instruments=Instruments([capture, self.hook]))
        except StopRun:
            pass
        except InputError as error:
            # A bad value often ends as a bad index or size, and is then the more useful thing to report.
            failure = error
        finding = next(filter(None, map(self._investigate, self.hook.suspects)), None)
        if failure and not finding:
            raise failure
        if every_node and not finding:
            finding = self._search_every_node()
        tensors = {name: array.copy() for name, array in {**self._arrays, **(outputs or {})}.items() if name in keep}
        tensors |= capture.tensors
        tensors |= self.values([name for name in keep if name not in tensors])
        return Trace(finding, tuple(self.hook.dispatches.values()), {name: tensors[name] for name in keep}, outputs)

    def values(self, names: Collection[str]) -> dict[str, Array]:
        """Any tensors of the source, each computed from the nearest that the compiled code stores."""
        if not names:
            return {}
        try:
            source = self.source
        except SourceNeededError as error:
            raise InputError(f"no dispatch stores a tensor called '{next(iter(names))}', so {error}") from None
        from tensorkiln.diagnostics.replay import Recorder

        for name in names:
            if name not in source.tensors:
                near = "".join(
                    f" Did you mean '{each}'?" for each in difflib.get_close_matches(name, source.tensors, 1)
                )
                raise InputError(f"no tensor that the model's outputs depend on is called '{name}'.{near}")
        tensors = {name: source.tensors[name] for name in names}
        stored = self.hook.written_before(self.hook.call_index)
        part = source.part(filter(None, map(source.producer_of, tensors.values())), stored)
        values = self._run_keeping({x.name for x in (*part.given, *tensors.values())}, self.hook.call_index)
        recorder = Recorder(tensors.values())
        source.replay(recorder, part, values)
        found = {name: values.get(tensor.name, recorder.arrays.get(tensor)) for name, tensor in tensors.items()}
        for name, array in found.items():
            if array is None:
                raise InputError(f"'{name}' lies in a branch or a loop that these inputs do not enter.")
        return {name: array.copy() for name, array in found.items() if array is not None}

    def _investigate(self, suspect: Suspect) -> Finding | None:
        try:
            source = self.source
        except SourceNeededError as error:
            return self._without_source(suspect, error) if suspect.is_likely else None
        # An infinity that seems benign may yet do harm, so the replay goes back to where each began.
        known = self.hook.written_before(suspect.call_index, only_finite=True)
        producers = (source.producer_of(source.tensors[name]) for name in suspect.writes if name in source.tensors)
        part = source.part([*source.nodes_from(suspect.dispatch.origins), *filter(None, producers)], known)
        interpreter = self._replay(part, suspect.call_index)

        on_writes = [interpreter.by_name[name] for name in suspect.writes if name in interpreter.by_name]
        others = [taint for taint in interpreter.history if (taint.kind is Kind.ZEROS) == (suspect.kind is Kind.ZEROS)]
        taints = on_writes + others if suspect.kind is Kind.ZEROS else on_writes or others
        if faults := [taint for taint in taints if not taint.is_benign]:
            return _finding(next((taint for taint in faults if taint.node), faults[0]), suspect)
        if suspect.kind is Kind.ZEROS:
            is_wrong = suspect.dispatch.written.is_all_zeros and any(map(interpreter.never_zeros.get, suspect.writes))
        else:
            is_wrong = suspect.kind is Kind.NAN or not taints
        problem = "though its source nodes do not, on the same values. `kiln compare --bisect` looks for a rewrite."
        return _unplaced(suspect, Cause.COMPILER, None, problem) if is_wrong else None

    def _without_source(self, suspect: Suspect, error: SourceNeededError) -> Finding:
        origins = suspect.dispatch.origins
        problem = f"for a cause that is not known: {error}"
        return _unplaced(suspect, Cause.UNKNOWN, origins[0] if len(origins) == 1 else None, problem)

    def _search_every_node(self) -> Finding | None:
        interpreter = self._replay(self.source.part(self.source.network.graph.nodes, ()), 0)
        taint = next((taint for taint in interpreter.history if taint.node and not taint.is_benign), None)
        if taint is None:
            return None
        home = next((each for each in self.hook.dispatches.values() if taint.node in each.origins), None)
        message = f"{_sentence(taint)} No dispatch stores that result."
        iteration = taint.loop[1] if taint.loop else None
        number, origins = (home.number, home.origins) if home else (None, (str(taint.node),))
        return Finding(taint.kind, taint.cause, taint.node, message, number, origins, iteration)

    def _replay(self, part: Subgraph, call_index: int) -> TaintInterpreter:
        from tensorkiln.diagnostics.tracing.root_cause import TaintInterpreter

        values, interpreter = self._run_keeping({tensor.name for tensor in part.given}, call_index), TaintInterpreter()
        with suppress(InputError):  # What made the run fail may make the replay fail, after the bad value.
            self.source.replay(interpreter, part, values)
        return interpreter

    def _run_keeping(self, names: Collection[str], calls: int) -> dict[str, Array]:
        """The inputs, and those of these tensors that the first calls write."""
        capture = _CaptureHook(names, calls)
        if names:
            with suppress(StopRun, InputError):
                self._executable.run(self._arrays, instruments=Instruments([capture]))
        return {**capture.tensors, **self._arrays}


def _finding(taint: Taint, suspect: Suspect) -> Finding:
    dispatch = suspect.dispatch
    node = taint.node or dispatch.name
    iteration = taint.loop[1] if taint.loop else None
    message = _sentence(taint, node)
    return Finding(
        taint.kind, taint.cause, node, message, dispatch.number, dispatch.origins, iteration, suspect.leading_up
    )


def _sentence(taint: Taint, node: str | None = None) -> str:
    start = f"In iteration {taint.loop[1]} (counted from 0) of '{taint.loop[0]}', node" if taint.loop else "Node"
    return f"{start} '{node or taint.node}' {taint.action}."


def _unplaced(suspect: Suspect, cause: Cause, node: str | None, problem: str) -> Finding:
    dispatch = suspect.dispatch
    call = f", in its call number {dispatch.calls}" if dispatch.calls > 1 else ""
    message = f"Dispatch {dispatch.number} writes {_WRITTEN[suspect.kind]}{call}, {problem}"
    return Finding(suspect.kind, cause, node, message, dispatch.number, dispatch.origins, None, suspect.leading_up)
