"""A compiled model."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self, SupportsIndex

from tensorkiln.api.destinations import Destinations
from tensorkiln.api.feeds import Port, arrays_for, checked_outputs, listed
from tensorkiln.api.provenance import Provenance
from tensorkiln.api.residents import HostTensor, kept, to_device
from tensorkiln.api.saving import save
from tensorkiln.api.stream import Stream
from tensorkiln.api.variants import Variants
from tensorkiln.api.widening import Widener, warn_of_wide
from tensorkiln.dtypes import Array
from tensorkiln.errors import ArtifactError, DeviceError, InputError, ReshapeError
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.runtime.context import Provider
from tensorkiln.runtime.failures import RangeError
from tensorkiln.runtime.group import RunnerGroup
from tensorkiln.runtime.hooks import Watch
from tensorkiln.runtime.loader import opened_device, runner_for, variant_for
from tensorkiln.runtime.opencl.tensors import DeviceTensor
from tensorkiln.runtime.process.locks import Lock, made_once
from tensorkiln.runtime.randomness import RandomState
from tensorkiln.runtime.runner import Runner
from tensorkiln.runtime.state_buffers import StateBuffer

if TYPE_CHECKING:
    from tensorkiln.diagnostics.profiling.profile import Profile
    from tensorkiln.diagnostics.tracing.trace import Trace
    from tensorkiln.diagnostics.tracing.tracer import Tracer
    from tensorkiln.runtime.opencl.device import Device


class Model:
    """What `kiln.compile` and `kiln.load` give. Several threads may call it at once, and it can be pickled.

    Attributes:
        inputs: Each with a `name`, a `dtype` and a `shape`, whose sizes are ints, or names where they vary.
        outputs: The same, for the outputs.
        metadata: The key-value pairs of the model's file.
    """

    def __init__(
        self,
        artifact: MappedArtifact,
        *,
        threads: int | None = None,
        device: str | None = None,
        provenance: Provenance | None = None,
    ) -> None:
        self._artifact = artifact
        self._provenance = provenance or Provenance()
        self._threads = threads
        request = self._provenance.request
        self._device_name = device or (request.device if request else "cpu")
        self._join(RunnerGroup())
        #: Set if the model is in fp16 and can be compiled again.
        self._widener: Widener | None = None
        self._lock = Lock()
        # An unpickled model may have no device here, which its first call will say.
        with suppress(DeviceError):
            self._device  # noqa: B018
        self.inputs = tuple(map(Port.of, artifact.manifest["inputs"]))
        self.outputs = tuple(map(Port.of, artifact.manifest["outputs"]))
        self.metadata: dict[str, str] = dict(artifact.manifest["metadata"])
        self._input_names = frozenset(port.name for port in self.inputs)
        self._output_names = [port.name for port in self.outputs]

    def run(
        self,
        feeds: Mapping[str, Any],
        outputs: Sequence[str] | None = None,
        *,
        out: Mapping[str, Any] | None = None,
        keep_on_device: bool = False,
    ) -> dict[str, Any]:
        """Runs the model once, and gives its outputs by name. They are the caller's own.

        Args:
            feeds: The inputs by name: arrays of any layout, anything with DLPack or `__array__`, or lists and numbers,
                which take the input's type. An initialiser that the file lists as an input may be among them.
                A tensor on the model's device is read where it is.
            outputs: The outputs to give, in this order. None gives all, in the model's order.
            out: Arrays or device tensors of the right type and shape to write outputs into, by name.
            keep_on_device: Whether to give tensors on the device, whose `numpy()` gives an array. The call may then
                return before the device has finished.
        """
        if outputs is None and out is None and type(feeds) is dict and len(feeds) == len(self.inputs):
            results = self._execute(arrays_for(self.inputs, feeds, self._device), keep=keep_on_device)
            is_wrapped = keep_on_device and not self._device
            return dict(zip(self._output_names, map(kept, results) if is_wrapped else results))  # noqa: B905
        return self._run(feeds, outputs, out, keep=keep_on_device)

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """Runs the model on inputs by position or by name. Gives its one output, or a tuple of them."""
        if len(feeds := self._by_name(positional, named)) != len(self.inputs) and (model := self._overriding(feeds)):
            return model(**feeds)
        results = self._execute(arrays_for(self.inputs, feeds, self._device))
        return results[0] if len(results) == 1 else tuple(results)

    def to_device(self, array: Any) -> DeviceTensor | HostTensor:
        """Copies an array to the model's device, to serve as an input any number of times."""
        return to_device(array, self._device)

    def stream(self, state: Mapping[str, str], initial: Mapping[str, Any] | None = None) -> Stream:
        """Gives a stream, whose `run` feeds outputs back as the next call's inputs, and whose `reset` starts again.

        An output that is its input with new elements behind it along one axis, as a key-value cache is, grows in place.

        Args:
            state: From the name of each such input to the name of its output.
            initial: First values, by input name. The default is zeros, with no elements along an axis that grows. Any
                other size that varies is taken from an input of the first call that gives it the same name.
        """
        program, first = self._runner.program, {} if initial is None else initial
        return Stream(self._execute, program, self.inputs, self.outputs, state, first, self._device)

    def profile(self, feeds: Mapping[str, Any], *, seconds: float = 1.0) -> Profile:
        """Runs the model for about that long, and says where the time of one run goes.

        The result has `dispatches`, each with `name`, `origins`, `calls`, `seconds`, `flops` and `bytes`; `overhead`,
        the share of a run that lies outside them; and `findings`, each with a `message` and a `remedy`.
        On OpenCL, its `device` has the `launches`, `gap_seconds`, `upload_seconds` and `download_seconds` of a run.
        """
        from tensorkiln.diagnostics.profiling.recording import record

        return record(*self._prepared(feeds), seconds)

    def trace(self, feeds: Mapping[str, Any], keep: Sequence[str] = (), *, every_node: bool = False) -> Trace:
        """Runs the model, and says where the first NaN, infinity or collapse to zeros comes from.

        The result's `first_bad` is None, or has a `kind`, a `cause`, a `message`, the `origins` of the dispatch in
        which it shows, and the source `node` at fault. A model from `kiln.load` can name only the dispatch.

        Args:
            feeds: The inputs, as for `run`.
            keep: Names of tensors in the source, whose values the result's `tensors` will hold.
            every_node: Whether to check the results that no dispatch stores as well, by running the model in NumPy.
        """
        return self._tracer(feeds).trace(keep, every_node=every_node)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.kiln` file, which `kiln.load` opens with no compiling."""
        if not isinstance(path, str | os.PathLike):
            raise ArtifactError(f"save takes the path of a .kiln file, but this is of type {type(path).__name__}.")
        is_fresh, uses_cache = self._provenance.request is not None, self._provenance.uses_cache
        save(self._artifact, path, self._device, self._provenance.paths, is_fresh=is_fresh, uses_cache=uses_cache)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, ports)) or "nothing" for ports in (self.inputs, self.outputs))
        return f"<tensorkiln.Model from {inputs} to {outputs}>"

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        from tensorkiln.api.pickling import reduced

        return *reduced(self, int(protocol)), self._group.random

    def __setstate__(self, random: RandomState) -> None:
        self._group.random = random

    def __copy__(self) -> Self:
        """It shares the code and the weights, which never change, and the sequence of random numbers."""
        twin = object.__new__(type(self))
        with self._lock:
            vars(twin).update(vars(self), metadata=dict(self.metadata))
        return twin

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    def _join(self, group: RunnerGroup) -> None:
        """Before the first call. A model that serves some calls of another joins that one's group."""
        self._group = group
        self._variants = Variants(self._provenance, self._threads, group)

    def _packed(self) -> dict[str, Any]:
        """What a subclass adds to a pickle."""
        return {}

    def _unpacked(self, **extras: Any) -> None:
        """Takes that back."""

    @made_once
    def _device(self) -> Device | None:
        """None for the CPU."""
        device = opened_device(self._device_name)
        if device and device.claimed_unit and not device.verdict:
            from tensorkiln.api.devices import try_unit_for

            try_unit_for(self._artifact, device)
        return device

    @made_once
    def _runner(self) -> Runner:
        """Made at the first run, since a model for another machine can still be described and saved."""
        self._provenance.startup.begin("building for the device" if self._device else "linking")
        runner = runner_for(self._artifact, self._device, self._threads, uses_cache=self._provenance.uses_cache)
        runner.group = self._group
        self._provenance.startup.stop()
        return runner

    def _check_runnable(self) -> None:
        variant_for(self._artifact, self._device)

    def _wait(self) -> None:
        """Until the device has done all that it was given."""
        if self._device:
            self._device.wait()

    def _prepared(self, feeds: Mapping[str, Any]) -> tuple[Model, Mapping[str, Any]]:
        """The model whose own code serves these inputs, and what to feed it."""
        if model := self._overriding(feeds):
            return model._prepared(feeds)
        if self._widener:
            # An overflow changes the code, so it must have happened before a tool starts to watch.
            with suppress(InputError):
                self.run(feeds)
        return self, feeds

    def _overriding(self, feeds: Mapping[str, Any]) -> Model | None:
        """The model for inputs that take the place of initialisers, if there are such."""
        return self._variants.overriding(feeds.keys() - self._input_names) if isinstance(feeds, Mapping) else None

    def _execute(
        self,
        arrays: Sequence[Any],
        provider: Provider | None = None,
        watch: Watch | None = None,
        state_buffers: Mapping[int, StateBuffer] | None = None,
        keep: bool = False,
    ) -> list[Any]:
        """`Runner.run`, and again on wider tensors for as long as one overflows."""
        while True:
            runner = self._runner
            try:
                return runner.run(arrays, provider, watch, state_buffers, keep)
            except ReshapeError as error:
                if state_buffers is not None:
                    raise
                return self._variants.after(error)._execute(arrays, provider, watch, None, keep)
            except RangeError as overflow:
                if self._widener is None:
                    raise
                with self._lock:
                    if runner is self._runner:
                        runner.forget_contexts()
                        plain = list(arrays)
                        for number, state_buffer in (state_buffers or {}).items():
                            plain[number] = state_buffer.copy(arrays[number].shape[state_buffer.axis])
                        self._artifact = self._widener.after(overflow.with_traceback(None), self._artifact, plain)
                        del self._runner
                        warn_of_wide(self._artifact)

    def _tracer(self, feeds: Mapping[str, Any], stop_after: int | None = None) -> Tracer:
        from tensorkiln.diagnostics.tracing.tracer import Tracer

        model, feeds = self._prepared(feeds)
        return Tracer(model, model._arrays(feeds), stop_after)

    def _arrays(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        return {port.name: array for port, array in zip(self.inputs, arrays_for(self.inputs, feeds), strict=True)}

    def _example_arrays(self, examples: Any) -> Sequence[Array]:
        """Nothing, unless `example_inputs` has them all."""
        feeds = examples if isinstance(examples, Mapping) else self._by_name(examples or (), {})
        return arrays_for(self.inputs, feeds) if len(feeds) == len(self.inputs) else ()

    def _by_name(self, positional: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
        if len(positional) > len(self.inputs):
            names = listed(port.name for port in self.inputs) or "none"
            raise InputError(
                f"the call gave {len(positional)} inputs, but the model takes {len(self.inputs)}: {names}."
            )
        for port, value in zip(self.inputs, positional):  # noqa: B905
            if port.name in named:
                raise InputError(f"input '{port.name}' was given both by position and by name.")
            named[port.name] = value
        return named

    def _run(
        self,
        feeds: Mapping[str, Any],
        outputs: Sequence[str] | None = None,
        out: Mapping[str, Any] | None = None,
        watch: Watch | None = None,
        keep: bool = False,
    ) -> dict[str, Any]:
        """`run`, for the parts of Tensorkiln that watch a call or may cancel it."""
        if model := self._overriding(feeds):
            return model._run(feeds, outputs, out, watch, keep)
        wanted = checked_outputs(self.outputs, self._output_names if outputs is None else outputs)
        arrays = arrays_for(self.inputs, feeds, self._device)
        destinations = None if out is None else Destinations(self.outputs, out, arrays, self._device)
        # Outputs that nobody wants are not brought back.
        is_partial = self._device is not None and len(wanted) < len(self.outputs)
        results = self._execute(arrays, destinations.provide if destinations else None, watch, None, keep or is_partial)
        if keep:
            results = list(map(kept, results))
        if destinations:
            destinations.fill(results)
        if is_partial and not keep:
            return {
                name: results[number] if name in (out or ()) else results[number].numpy() for name, number in wanted
            }
        return {name: results[number] for name, number in wanted}
