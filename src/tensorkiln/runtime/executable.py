"""`Executable`: an artifact, loaded on a device. It never compiles. Only a device brings OpenCL's modules in."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tensorkiln.options import RuntimeConfig
from tensorkiln.runtime.artifact.mapped import MappedArtifact, MappedVariant
from tensorkiln.runtime.hooks import Instruments
from tensorkiln.runtime.io import Port, arrays_for, as_device_tensor, checked_outputs
from tensorkiln.runtime.process.locks import Lock, made_once
from tensorkiln.runtime.process.threads import interruptible, on_large_stack, require_address_space
from tensorkiln.runtime.runner import Runner, RunnerGroup

if TYPE_CHECKING:
    from tensorkiln.runtime.edges import Edges
    from tensorkiln.runtime.opencl.device import Device

#: What LLVM's linker may allocate: this much, and this many times the size of the code.
_LINKER_BYTES, _LINKER_FACTOR = 2 << 20, 8


class Stopwatch:
    """The seconds of each phase of a start. A phase lasts until the next begins."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._phase: str | None = None
        self._since = 0.0

    def begin(self, phase: str | None) -> None:
        now = time.perf_counter()
        if self._phase:
            self.seconds[self._phase] = self.seconds.get(self._phase, 0.0) + now - self._since
        self._phase, self._since = phase, now

    def stop(self) -> None:
        self.begin(None)

    def following(self, progress: Callable[[str], None]) -> Callable[[str], None]:
        def step(phase: str) -> None:
            self.begin(phase.partition(":")[0])  # A count may follow.
            progress(phase)

        return step


class Executable:
    """Several threads may run it at once. A call that its code cannot serve raises `ReshapeError` or `RangeError`.

    The device is opened and the code linked on first use, so one for another machine can still be described and saved.
    """

    def __init__(
        self,
        artifact: MappedArtifact,
        config: RuntimeConfig,
        group: RunnerGroup | None = None,
        startup: Stopwatch | None = None,
    ) -> None:
        self.artifact, self.config = artifact, config
        self.group, self.startup = group or RunnerGroup(), startup or Stopwatch()
        self.inputs = tuple(map(Port.of, artifact.manifest["inputs"]))
        self.outputs = tuple(map(Port.of, artifact.manifest["outputs"]))
        self._output_names = [port.name for port in self.outputs]
        #: If the model has strings or maps. `run` and the ports above know only what stands for those.
        self.edges = edges_of(artifact)
        self._lock = Lock()
        #: Is told how far a driver has got, if it has to build kernels from source.
        self.progress: Callable[[str], None] | None = None

    @made_once
    def device(self) -> Device | None:
        """None for the CPU."""
        return opened_device(self.config.device)

    @made_once
    def runner(self) -> Runner:
        self.startup.begin("building for the device" if self.device else "linking")
        runner = _runner_for(self.artifact, self.device, self.config, self.progress)
        runner.group = self.group
        self.startup.stop()
        return runner

    def run(
        self,
        feeds: Mapping[str, Any],
        outputs: Sequence[str] | None = None,
        out: Mapping[str, Any] | None = None,
        instruments: Instruments | None = None,
        keep: bool = False,
    ) -> dict[str, Any]:
        """As `Model.run`. `instruments` observe the call, or may cancel it."""
        device = self.device
        if outputs is None and out is None and not keep:
            if instruments is None and type(feeds) is dict and (by_name := self.runner.try_run(feeds)) is not None:
                return by_name  # type: ignore[no-any-return]
            arrays = arrays_for(self.inputs, feeds, device)
            return dict(zip(self._output_names, self.runner.run(arrays, None, instruments)))  # noqa: B905
        wanted = checked_outputs(self.outputs, self._output_names if outputs is None else outputs)
        arrays = arrays_for(self.inputs, feeds, device)
        buffers = None
        if out is not None:
            from tensorkiln.runtime.output_buffers import OutputBuffers

            buffers = OutputBuffers(self.outputs, out, arrays, device)
        # In debug mode, kernels write only to memory that has guard bytes.
        donated = buffers.donate(self.runner.program["inputs"]) if buffers and not self.runner.is_guarded else None
        # Outputs that nobody wants are not downloaded.
        is_partial = device is not None and (len(wanted) < len(self.outputs) or bool(donated))
        provider = buffers.provider if buffers else None
        results: list[Any] = self.runner.run(arrays, provider, instruments, donated, keep or is_partial)
        if keep:
            results = list(map(as_device_tensor, results))
        if buffers:
            buffers.fill(results)
        if is_partial and not keep:
            return {
                name: results[number] if name in (out or ()) else results[number].numpy() for name, number in wanted
            }
        return {name: results[number] for name, number in wanted}


def edges_of(artifact: MappedArtifact) -> Edges | None:
    if "edges" not in artifact.manifest:
        return None
    from tensorkiln.runtime.edges import Edges

    return Edges(artifact.manifest["edges"])


def opened_device(name: str) -> Device | None:
    """None for "cpu"."""
    return None if name == "cpu" else _open(name)


@on_large_stack
def _open(name: str) -> Device:
    from tensorkiln.runtime.opencl.device import open_device

    return open_device(name)


def variant_for(artifact: MappedArtifact, device: Device | None) -> MappedVariant:
    """The best that can run there. If none can, the error says what each one needs."""
    if device is None:
        return artifact.best_variant()
    from tensorkiln.runtime.opencl import variants

    return variants.best_for(device, variants.device_variants(artifact), artifact.name)


@on_large_stack
@interruptible()
def _runner_for(
    artifact: MappedArtifact, device: Device | None, config: RuntimeConfig, progress: Callable[[str], None] | None
) -> Runner:
    variant = variant_for(artifact, device)
    require_address_space(_LINKER_BYTES + _LINKER_FACTOR * sum(map(len, variant.objects)), "link the model's code")
    if device is None:
        return Runner(variant, config.threads)
    from tensorkiln.runtime.opencl.runner import DeviceRunner

    return DeviceRunner(variant, device, uses_cache=config.uses_cache, progress=progress)
