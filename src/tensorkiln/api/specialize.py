"""Specialisation: compiling a model again, under other options, for a call that its default code cannot serve.

    Reason                                          Options that are derived
    the call overrides an initialiser               fed_initializers
    a rank or an axis depends on the inputs         fixed_values, fixed_sizes, example_shapes
    an input is a sequence or an optional           fixed_values, which then holds its structure
    a computed shape holds a 0 or a -1              exact_reshapes
    a tensor overflows fp16                         kept_in_fp32

The first three are seen before the call, and the others when it fails. All take the same path: derive the options,
look them up or compile, and run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.api.build import build_runnable, log_progress, prepare_device
from tensorkiln.api.fp16_fallback import OverflowRecord, warn_of_fallback
from tensorkiln.api.provenance import Provenance
from tensorkiln.dtypes import Array
from tensorkiln.errors import Code, DeviceError, InputError, NeedsValues, ReshapeError, SourceNeededError
from tensorkiln.frontends.source import Source
from tensorkiln.options import CompileOptions, RuntimeConfig
from tensorkiln.runtime import io
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.runtime.artifact.program import ANY_RANK, Manifest
from tensorkiln.runtime.context import Provider
from tensorkiln.runtime.executable import Executable, Stopwatch, opened_device
from tensorkiln.runtime.failures import RangeError, format_shape
from tensorkiln.runtime.hooks import Hook, Instruments
from tensorkiln.runtime.process.locks import Lock, made_once
from tensorkiln.runtime.runner import RunnerGroup
from tensorkiln.runtime.state_buffers import StateBuffer

if TYPE_CHECKING:
    from tensorkiln.diagnostics.tracing.tracer import Tracer
    from tensorkiln.runtime.opencl.device import Device

_MAX_SPECIALIZATIONS = 64
_UNKNOWN_OPTIONS = CompileOptions()


@dataclass(frozen=True, slots=True)
class Specialization:
    executable: Executable
    options: CompileOptions
    #: What it is looked up by, or None for the default. It leaves out `kept_in_fp32`, since a fallback is for good.
    key: str | None


class InputDependence:
    """What the compiler has to know of the inputs. It asks for one thing at a time, by `NeedsValues`."""

    def __init__(
        self, manifest: Manifest, values: Iterable[str] = (), axes: Iterable[tuple[str, int]] = (), shapes: bool = False
    ) -> None:
        self.manifest = manifest
        self.inputs, self.outputs = (tuple(map(io.Port.of, manifest[kind])) for kind in ("inputs", "outputs"))
        self.containers = [port.name for port in (*self.inputs, *self.outputs) if port.is_container]
        self._needs = frozenset(values), frozenset(axes), shapes
        self._examples: dict[object, dict[str | int, tuple[int, ...]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return InputDependence, (self.manifest, *self._needs)

    @staticmethod
    def of(need: NeedsValues) -> InputDependence:
        assert need.manifest is not None
        return InputDependence(need.manifest, need.names, need.axes, not need.names and not need.axes)

    def specialize(
        self, options: CompileOptions, arrays: Mapping[str, Array], find: Callable[[CompileOptions], Specialization]
    ) -> Specialization:
        """Fixes more of the inputs until `find` no longer asks for any."""
        shapes: dict[str | int, tuple[int, ...]] = {}
        for port in self.inputs:
            if not port.is_container:
                shapes[port.name] = shape = arrays[port.name].shape
                if port.shape != ANY_RANK and len(port.shape) != len(shape):
                    taken = format_shape(port.shape)
                    raise InputError(f"input '{port.name}' has shape {shape}, but the model takes {taken}.")
        # Ranks follow from the inputs' ranks and from which of their sizes are 1, so one example serves all alike.
        pattern = tuple(tuple(size == 1 for size in shape) for shape in shapes.values())
        while True:
            names, axes, needs_shapes = before = self._needs
            values = {name: np.array(arrays[name]) for name in names}
            sizes = {(x, axis): arrays[x].shape[axis] for x, axis in axes if x in arrays and axis < arrays[x].ndim}
            examples = self._examples.get(pattern, shapes) if needs_shapes else options.example_shapes
            try:
                found = find(replace(options, fixed_values=values, fixed_sizes=sizes, example_shapes=examples))
            except NeedsValues as need:
                needs_shapes |= not need.names and not need.axes
                self._needs = names.union(need.names), axes.union(need.axes), needs_shapes
                if self._needs == before:
                    raise
            else:
                self._examples.setdefault(pattern, shapes)
                return found

    def explain(self) -> str:
        """Why there is no one artifact, and the remedy."""
        values, axes, _ = self._needs
        if self.containers:
            them = io.listed(self.containers)
            return f"that needs inputs and outputs that are only tensors, which {them} are not. Export it with tensors."
        if values:
            return (
                f"a rank or an axis in it depends on the values of {io.listed(sorted(values))}, so it is compiled "
                "anew for each.\nThose values must be fixed: make them constants of the model."
            )
        if axes:
            names = io.listed(sorted({name for name, _ in axes}))
            return f"a rank or an axis in it depends on the sizes of {names}. Fix them with shapes=."
        return "a rank in it depends on the shapes of its inputs. Compile it with example_inputs= or shapes=."


class Specializer:
    """All the executables of one model. Several threads may call it at once.

    Attributes:
        default: What serves ordinary calls. None if nothing can be compiled before the inputs are known.
        dependence: Set in just that case.
        provenance: None for a loaded artifact, which is never specialised.
        overflows: Set under fp16, if there is a provenance.
    """

    def __init__(
        self,
        code: MappedArtifact | InputDependence,
        config: RuntimeConfig,
        options: CompileOptions = _UNKNOWN_OPTIONS,
        provenance: Provenance | None = None,
        overflows: OverflowRecord | None = None,
        startup: Stopwatch | None = None,
    ) -> None:
        self.config, self.options = config, replace(options, kept_in_fp32=())
        self.provenance, self.overflows = provenance, overflows
        self.group, self._lock = RunnerGroup(), Lock()
        self.default = self._load(code, options, None, startup) if isinstance(code, MappedArtifact) else None
        self.dependence = code if isinstance(code, InputDependence) else None
        #: Those of the default executable. With them, `execute` serves no caller's inputs.
        self.edges = self.default.executable.edges if self.default else None
        ports = self.dependence or self.edges or self.executable
        self.inputs, self.outputs = ports.inputs, ports.outputs
        self.metadata: Mapping[str, str] = code.manifest["metadata"]
        self._input_names = frozenset(port.name for port in self.inputs)
        #: By the initialisers that are fed, since those too may decide a rank.
        self._dependences = {tuple(options.fed_initializers): self.dependence} if self.dependence else {}
        self._has_failed_over = False
        #: In the order of their last use.
        self._cache: dict[str, Specialization] = {}
        with suppress(DeviceError):  # The first call will raise it again.
            self.device  # noqa: B018

    @made_once
    def device(self) -> Device | None:
        """None for the CPU."""
        return opened_device(self.config.device)

    @property
    def executable(self) -> Executable:
        """The default one, for a caller that knows it to exist."""
        assert self.default
        return self.default.executable

    def try_execute(self, inputs: object, state_buffers: Mapping[int, StateBuffer] | None = None) -> Any:
        """The fastest path: `Runner.try_run` on the default executable, or None."""
        if self.default and not self._has_failed_over:
            try:
                if self.edges:
                    return self.edges.try_run(self.default.executable.runner, inputs)
                return self.default.executable.runner.try_run(inputs, state_buffers)
            except (ReshapeError, RangeError):
                # `execute` will meet this again and deal with it, which later calls are spared.
                self._has_failed_over = True
        return None

    def execute(
        self,
        arrays: Sequence[Any],
        provider: Provider | None = None,
        state_buffers: Mapping[int, StateBuffer] | None = None,
        keep: bool = False,
    ) -> list[Any]:
        """The fast path: `Runner.run` on the default executable, with inputs that are checked already."""
        current = self.default
        assert current
        while True:
            try:
                return current.executable.runner.run(arrays, provider, None, state_buffers, keep)
            except (ReshapeError, RangeError) as error:
                current = self._after_failure(error, current, arrays, state_buffers)

    def run(
        self,
        feeds: Mapping[str, Any],
        outputs: Sequence[str] | None = None,
        out: Mapping[str, Any] | None = None,
        instruments: Instruments | None = None,
        keep: bool = False,
    ) -> dict[str, Any]:
        """`Executable.run`, for any call."""
        if self.default and type(feeds) is dict and feeds.keys() == self._input_names:
            return self._run(self.default, feeds, outputs, out, instruments, keep)[1]
        if not (self.dependence and self.dependence.containers):
            return self._run(*self._select(feeds), outputs, out, instruments, keep)[1]
        wanted = io.checked_outputs(self.outputs, [port.name for port in self.outputs] if outputs is None else outputs)
        _, flat = self._run(*self._select(feeds), None, out, instruments, False)
        results = {
            name: io.assemble_container(name, flat) if self.outputs[number].is_container else flat[name]
            for name, number in wanted
        }
        return {name: self._upload(value) for name, value in results.items()} if keep else results

    def resolve(self, feeds: Mapping[str, Any]) -> tuple[Specialization, Mapping[str, Any]]:
        """What serves these inputs in the end, and what to feed it. A tool must watch just one executable."""
        current, feeds = self._select(feeds)
        if self.provenance and (self.overflows or _checks_reshapes(current.executable)):
            with suppress(InputError):
                # Under a hook, a run uses up no random numbers.
                current, _ = self._run(current, feeds, None, None, Instruments([Hook()]), False)
            current = self._latest(current)
        edges = current.executable.edges
        return current, edges.encode(feeds, self.device)[0] if edges else feeds

    def tracer(self, feeds: Mapping[str, Any], stop_after: int | None = None) -> Tracer:
        from tensorkiln.diagnostics.tracing.tracer import Tracer

        current, feeds = self.resolve(feeds)
        return Tracer(current.executable, feeds, self.source, current.options, stop_after)

    def source(self) -> Source:
        if self.provenance is None:
            raise SourceNeededError(SourceNeededError.ARTIFACT)
        return self.provenance.source()

    def _run(
        self,
        current: Specialization,
        feeds: Mapping[str, Any],
        outputs: Sequence[str] | None,
        out: Mapping[str, Any] | None,
        instruments: Instruments | None,
        keep: bool,
    ) -> tuple[Specialization, dict[str, Any]]:
        if edges := current.executable.edges:
            edges.check_out(out)
            feeds, pools = edges.encode(feeds, self.device)
        while True:
            try:
                results = current.executable.run(feeds, outputs, out, instruments, keep)
                return current, edges.decode(results, pools) if edges else results
            except (ReshapeError, RangeError) as error:
                arrays = io.arrays_for(current.executable.inputs, feeds, self.device)
                current = self._after_failure(error, current, arrays, None)

    def _select(self, feeds: Mapping[str, Any]) -> tuple[Specialization, Mapping[str, Any]]:
        """By what can be seen before the call."""
        fed = self._fed_initializers(feeds)
        if self.default and not fed:
            return self.default, feeds
        options = replace(self.options, fed_initializers=fed) if fed else self.options
        with self._lock:
            if fed not in self._dependences:
                try:
                    return self._find(options), feeds
                except NeedsValues as need:
                    self._dependences[fed] = InputDependence.of(need)
        dependence, structures = self._dependences[fed], dict[str, Array]()
        if dependence.containers:
            tensors, structures = io.flatten_containers(dependence.inputs, dependence.outputs, feeds)
        else:
            tensors = io.arrays_by_name(dependence.inputs, feeds, self.device)
        with self._lock:
            return dependence.specialize(options, tensors | structures, self._find), tensors

    def _fed_initializers(self, feeds: Mapping[str, Any]) -> tuple[str, ...]:
        if not (self.provenance and isinstance(feeds, Mapping) and (names := feeds.keys() - self._input_names)):
            return ()
        try:
            return tuple(sorted(self._overridable & names))
        except SourceNeededError as error:
            name = min(map(repr, names))
            raise InputError(f"the model has no input {name}. If that is an initialiser, {error}") from None

    @made_once
    def _overridable(self) -> frozenset[str]:
        return self.source().frontend.overridable_initializers()

    def _after_failure(
        self,
        error: ReshapeError | RangeError,
        failed: Specialization,
        arrays: Sequence[Any],
        state_buffers: Mapping[int, StateBuffer] | None,
    ) -> Specialization:
        """The one to try next. Raises the error if there is none."""
        options = failed.options
        if isinstance(error, ReshapeError):
            nodes = tuple(sorted({*options.exact_reshapes, *error.nodes}))
            # A stream's state buffers are laid out for the default program.
            if not self.provenance or state_buffers is not None or nodes == options.exact_reshapes:
                raise error
            return self._find(replace(options, exact_reshapes=nodes, kept_in_fp32=()))
        if not self.overflows:
            raise error
        with self._lock:
            if (latest := self._latest(failed)) is not failed:
                return latest  # Another thread met the overflow first.
            error.with_traceback(None)
            failed.executable.runner.forget_contexts()
            inputs = list(arrays)
            for number, state_buffer in (state_buffers or {}).items():
                inputs[number] = state_buffer.copy(arrays[number].shape[state_buffer.axis])
            try:
                source = self.source()
                self.overflows.add_from_failure(source, options, failed.executable.artifact, inputs, error.tensor)
                replacement = self._store(self._compile(source, options, failed.key))
            except SourceNeededError as reason:
                raise RangeError(error.tensor, error.fault, f"It can be kept in fp32, and {reason}") from None
        warn_of_fallback(replacement.executable.artifact)
        return replacement

    def _latest(self, earlier: Specialization) -> Specialization:
        """It, or what has replaced it after an overflow."""
        return (self.default if earlier.key is None else self._cache.get(earlier.key)) or earlier

    def _find(self, options: CompileOptions) -> Specialization:
        key = options.key()
        with self._lock:
            if found := self._cache.get(key):
                return self._store(found)
            compiled = self._store(self._compile(self.source(), options, key))
        warn_of_fallback(compiled.executable.artifact)
        return compiled

    def _store(self, specialization: Specialization) -> Specialization:
        """As the most recently used. The least recently used is evicted."""
        if (key := specialization.key) is None:
            self.default = specialization
            return specialization
        self._cache.pop(key, None)
        self._cache[key] = specialization
        if len(self._cache) > _MAX_SPECIALIZATIONS:
            del self._cache[next(iter(self._cache))]
        return specialization

    def _compile(self, source: Source, options: CompileOptions, key: str | None) -> Specialization:
        options, startup = self.overflows.applied_to(options) if self.overflows else options, Stopwatch()
        progress = startup.following(log_progress)
        startup.begin("looking in the cache")
        artifact, options = build_runnable(source, options, self.config, progress)
        startup.stop()
        return self._load(artifact, options, key, startup)

    def _load(
        self, artifact: MappedArtifact, options: CompileOptions, key: str | None, startup: Stopwatch | None
    ) -> Specialization:
        prepare_device(artifact, self.config)
        return Specialization(Executable(artifact, self.config, self.group, startup), options, key)

    def _upload(self, value: Any) -> Any:
        """Containers are put together on the host."""
        if type(value) is list:
            return list(map(self._upload, value))
        return None if value is None else io.to_device(value, self.device)


def _checks_reshapes(executable: Executable) -> bool:
    return any(check["code"] == Code.RESHAPE for check in executable.runner.program["checks"])
