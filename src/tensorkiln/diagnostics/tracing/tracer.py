"""Tracing one set of inputs. The source is read only if there is a suspect, or a tensor that no dispatch stores."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tensorkiln.diagnostics.naming import counted
from tensorkiln.diagnostics.tracing.trace import Cause, Finding, Kind, Trace
from tensorkiln.diagnostics.tracing.watcher import Keeper, StopRun, Suspect, Watcher
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError, SourceNeededError
from tensorkiln.frontends.source import Source
from tensorkiln.options import CompileOptions
from tensorkiln.runtime.executable import Executable
from tensorkiln.runtime.hooks import Watch
from tensorkiln.runtime.io import arrays_by_name

if TYPE_CHECKING:
    from tensorkiln.diagnostics.replay import Part, SourceGraph
    from tensorkiln.diagnostics.tracing.blame import Blamer
    from tensorkiln.diagnostics.tracing.causes import Blame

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
        self.watcher = Watcher(stop_after)

    @cached_property
    def source(self) -> SourceGraph:
        source = self._get_source()
        from tensorkiln.diagnostics.replay import SourceGraph

        return SourceGraph(source, self._options)

    def trace(self, keep: Sequence[str] = (), *, every_node: bool = False) -> Trace:
        if isinstance(keep, str) or not all(isinstance(name, str) for name in keep):
            raise InputError(f"keep must be a list of tensors' names, but it is {keep!r}.")
        keeper, outputs, failure = Keeper(keep), None, None
        try:
            outputs = self._executable.run(self._arrays, watch=Watch([keeper, self.watcher]))
        except StopRun:
            pass
        except InputError as error:
            # A bad value often ends as a bad index or size, and is then the more useful thing to report.
            failure = error
        finding = next(filter(None, map(self._investigate, self.watcher.suspects)), None)
        if failure and not finding:
            raise failure
        if every_node and not finding:
            finding = self._search_every_node()
        tensors = {name: array.copy() for name, array in {**self._arrays, **(outputs or {})}.items() if name in keep}
        tensors |= keeper.tensors
        tensors |= self.values([name for name in keep if name not in tensors])
        return Trace(finding, tuple(self.watcher.dispatches.values()), {name: tensors[name] for name in keep}, outputs)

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
        stored = self.watcher.written_before(self.watcher.moment)
        part = source.part(filter(None, map(source.maker_of, tensors.values())), stored)
        values = self._run_keeping({x.name for x in (*part.given, *tensors.values())}, self.watcher.moment)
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
        # An infinity may yet lose its excuse, so the replay goes back to where each began.
        known = self.watcher.written_before(suspect.moment, only_finite=True)
        makers = (source.maker_of(source.tensors[name]) for name in suspect.writes if name in source.tensors)
        part = source.part([*source.nodes_from(suspect.dispatch.origins), *filter(None, makers)], known)
        blamer = self._blame(part, suspect.moment)

        on_writes = [blamer.by_name[name] for name in suspect.writes if name in blamer.by_name]
        others = [blame for blame in blamer.history if (blame.kind is Kind.ZEROS) == (suspect.kind is Kind.ZEROS)]
        blames = on_writes + others if suspect.kind is Kind.ZEROS else on_writes or others
        if faults := [blame for blame in blames if not blame.is_excused]:
            return _finding(next((blame for blame in faults if blame.node), faults[0]), suspect)
        if suspect.kind is Kind.ZEROS:
            is_wrong = suspect.dispatch.written.is_all_zeros and any(map(blamer.never_zeros.get, suspect.writes))
        else:
            is_wrong = suspect.kind is Kind.NAN or not blames
        problem = "though its source nodes do not, on the same values. `kiln compare --bisect` looks for a rewrite."
        return _unplaced(suspect, Cause.COMPILER, None, problem) if is_wrong else None

    def _without_source(self, suspect: Suspect, error: SourceNeededError) -> Finding:
        origins = suspect.dispatch.origins
        problem = f"for a cause that is not known: {error}"
        return _unplaced(suspect, Cause.UNKNOWN, origins[0] if len(origins) == 1 else None, problem)

    def _search_every_node(self) -> Finding | None:
        blamer = self._blame(self.source.part(self.source.network.graph.nodes, ()), 0)
        blame = next((blame for blame in blamer.history if blame.node and not blame.is_excused), None)
        if blame is None:
            return None
        home = next((each for each in self.watcher.dispatches.values() if blame.node in each.origins), None)
        message = f"{_sentence(blame)} No dispatch stores that result."
        iteration = blame.loop[1] if blame.loop else None
        number, origins = (home.number, home.origins) if home else (None, (str(blame.node),))
        return Finding(blame.kind, blame.cause, blame.node, message, number, origins, iteration)

    def _blame(self, part: Part, moment: int) -> Blamer:
        from tensorkiln.diagnostics.tracing.blame import Blamer

        values, blamer = self._run_keeping({tensor.name for tensor in part.given}, moment), Blamer()
        with suppress(InputError):  # What made the run fail may make the replay fail, after the bad value.
            self.source.replay(blamer, part, values)
        return blamer

    def _run_keeping(self, names: Collection[str], calls: int) -> dict[str, Array]:
        """The inputs, and those of these tensors that the first calls write."""
        keeper = Keeper(names, calls)
        if names:
            with suppress(StopRun, InputError):
                self._executable.run(self._arrays, watch=Watch([keeper]))
        return {**keeper.tensors, **self._arrays}


def _finding(blame: Blame, suspect: Suspect) -> Finding:
    dispatch = suspect.dispatch
    node = blame.node or dispatch.name
    iteration = blame.loop[1] if blame.loop else None
    message = _sentence(blame, node)
    return Finding(
        blame.kind, blame.cause, node, message, dispatch.number, dispatch.origins, iteration, suspect.leading_up
    )


def _sentence(blame: Blame, node: str | None = None) -> str:
    start = f"In iteration {blame.loop[1]} (counted from 0) of '{blame.loop[0]}', node" if blame.loop else "Node"
    return f"{start} '{node or blame.node}' {blame.deed}."


def _unplaced(suspect: Suspect, cause: Cause, node: str | None, problem: str) -> Finding:
    dispatch = suspect.dispatch
    call = f", in its call number {dispatch.calls}" if dispatch.calls > 1 else ""
    message = f"Dispatch {dispatch.number} writes {_WRITTEN[suspect.kind]}{call}, {problem}"
    return Finding(suspect.kind, cause, node, message, dispatch.number, dispatch.origins, None, suspect.leading_up)
