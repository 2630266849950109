"""Running one variant of an artifact on a device. A call queues its work, and waits only for what the host needs."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from operator import attrgetter, call
from typing import Any

from tensorkiln.dtypes import Array
from tensorkiln.errors import DeviceError
from tensorkiln.runtime import abi
from tensorkiln.runtime.abi import Field, RunOutcome
from tensorkiln.runtime.artifact.mapped import MappedVariant
from tensorkiln.runtime.context import Context, Shape
from tensorkiln.runtime.failures import amount, explain
from tensorkiln.runtime.guards import GUARD_BYTES
from tensorkiln.runtime.hooks import Instruments, TimingLog
from tensorkiln.runtime.opencl import tensors
from tensorkiln.runtime.opencl.calls import failure, refuse_if_inherited
from tensorkiln.runtime.opencl.context import DeviceContext, DeviceGuards
from tensorkiln.runtime.opencl.device import Device
from tensorkiln.runtime.opencl.memory import Queue
from tensorkiln.runtime.opencl.tensors import DeviceTensor
from tensorkiln.runtime.opencl.variants import DeviceWeights, codes_of, why_no_binaries
from tensorkiln.runtime.overcommit import allocator
from tensorkiln.runtime.runner import Runner

#: Gives a device tensor for the kernels to write, an array to copy the output to, or None.
AnyProvider = Callable[[int, Shape], Any]
Launcher = Callable[[Sequence[DeviceTensor]], list[Any]]

_shape_of, _address_of = attrgetter("shape"), attrgetter("address")


class DeviceRunner(Runner):
    def __init__(
        self,
        variant: MappedVariant,
        device: Device,
        *,
        uses_cache: bool = True,
        is_guarded: bool | None = None,
        progress: Callable[[str], None] | None = None,
    ) -> None:
        super().__init__(variant, 1, is_guarded=is_guarded)
        self.device, enter, lock = device, self._enter, device.memory.lock

        def enter_alone(context: object) -> int:
            with lock:
                return enter(context)

        self._enter = enter_alone
        codes = codes_of(variant, device)
        kernels, from_source = device.programs.build(codes, uses_cache=uses_cache, progress=progress)
        self.kernels = {code.symbol: kernel for code, kernel in zip(codes, kernels, strict=True)}
        for symbol, kernel in self.kernels.items():
            if kernel.lower_limit:
                raise DeviceError(
                    f"{device} allows the kernel '{symbol}' work-groups of only {kernel.lower_limit}, which is less "
                    "than it was compiled for.\nCompile the model on this machine, with device='opencl', or else use "
                    "device='cpu'."
                )
        if from_source and (reason := why_no_binaries(variant, device)):
            warnings.warn(
                f"The start was slow, since {from_source} of the model's kernels had to be built from source: "
                f"{reason}. Later starts on this machine use the cache.",
                RuntimeWarning,
                stacklevel=2,
            )
        self.weights = DeviceWeights(variant, device)

    def run(
        self,
        inputs: Sequence[Any],
        provider: AnyProvider | None = None,
        instruments: Instruments | None = None,
        state_buffers: Mapping[int, Any] | None = None,
        keep: bool = False,
    ) -> list[Any]:
        """As on a CPU, but each input may be a tensor on this device, and with `keep`, so are the outputs.

        A device tensor from `provider` is written in place. It may share memory with an input only if no element of
        that is read after its place has been written, as when the model is one elementwise operator.
        """
        context = self._take_context()
        queue: Queue = context.slots.queue
        try:
            if keep and provider is None and instruments is None and not state_buffers and self._is_plain:
                try:
                    addresses = list(map(_address_of, inputs))
                except AttributeError:
                    pass
                else:
                    return self._enqueue(context, inputs, addresses, None)
            return self._run_fully(context, queue, inputs, provider, instruments, state_buffers, keep)
        except BaseException:
            _recover(context)
            raise
        finally:
            self.idle_contexts.append(context)

    def launcher(self, shapes: tuple[Shape, ...]) -> Launcher | None:
        """`run` with `keep` at its cheapest, for shapes that have run before. It reads only the inputs' addresses."""
        if not self._is_plain or (known := self._shape_cache.get(shapes)) is None:
            return None
        idle, makers, words = self.idle_contexts, known.makers, known.words
        write_ports, ports_at = self._write_ports, self._ports_at

        def launch(inputs: Sequence[DeviceTensor]) -> list[Any]:
            context = self._take_context()
            try:
                outputs = list(map(call, makers))
                write_ports(context.words, ports_at, *map(_address_of, inputs), *map(_address_of, outputs), words)
                if self._enter(context.address):
                    raise self._failure(context)
                return outputs
            except BaseException:
                _recover(context)
                raise
            finally:
                idle.append(context)

        return launch

    @contextmanager
    def with_timing_log(self, timing_log: TimingLog) -> Iterator[Runner]:
        """The twin's calls go through the device's timed queue, and each must be followed by a wait for that."""
        with super().with_timing_log(timing_log) as twin:
            (context,) = twin.idle_contexts
            assert isinstance(context, DeviceContext)
            context.use(self.device.timed_queue)
            yield twin
            context.use(self.device.queue)

    def _run_fully(
        self,
        context: DeviceContext,
        queue: Queue,
        given: Sequence[Any],
        provider: AnyProvider | None,
        instruments: Instruments | None,
        state_buffers: Mapping[int, Any] | None,
        keep: bool,
    ) -> list[Any]:
        inputs = [each if type(each) is DeviceTensor else self._uploaded(each, queue, wait=keep) for each in given]
        results: dict[int, Any] = {}

        def provide(number: int, shape: Shape) -> Any:
            if provider and (destination := provider(number, shape)) is not None:
                results[number] = destination
                return destination if type(destination) is DeviceTensor else None
            return None

        if instruments is None and not state_buffers and self._is_plain:
            outputs = self._run(context, inputs, provider and provide)
        else:
            outputs = self._run_instrumented(context, inputs, provide, instruments, state_buffers)
        if keep and all(type(each) is DeviceTensor for each in results.values()):
            return outputs
        for number, tensor in enumerate(outputs):
            if number not in results:
                results[number] = tensor if keep else allocator(tensor.nbytes)(tensor.shape, tensor.dtype)
            if type(array := results[number]) is not DeviceTensor:
                queue.read(tensor.address, array, wait=False)
        queue.finish()
        return [results[number] for number in range(len(outputs))]

    def _uploaded(self, array: Array, queue: Queue, *, wait: bool) -> DeviceTensor:
        tensor = tensors.empty(self.device, array.shape, array.dtype)
        queue.write(tensor.address, array, wait=wait)
        return tensor

    def _run(self, context: Context, inputs: Sequence[Any], provider: AnyProvider | None) -> list[Any]:
        return self._enqueue(context, inputs, list(map(_address_of, inputs)), provider)

    def _enqueue(
        self, context: Context, inputs: Sequence[Any], addresses: list[int], provider: AnyProvider | None
    ) -> list[Any]:
        shapes = tuple(map(_shape_of, inputs))
        known = self._shape_cache.get(shapes)
        if known is None:
            return self._run_with_callbacks(context, addresses, shapes, provider)
        if provider is None:
            outputs = list(map(call, known.makers))
        else:
            given = map(provider, range(len(known.makers)), known.output_shapes)
            outputs = [make() if each is None else each for each, make in zip(given, known.makers, strict=True)]
        self._write_ports(context.words, self._ports_at, *addresses, *map(_address_of, outputs), known.words)
        if self._enter(context.address):
            raise self._failure(context)
        return outputs

    def _maker(self, number: int, shape: Shape) -> Callable[[], Any]:
        return tensors.maker(self.device, shape, self._dtypes[number])

    def _address(self, output: Any) -> int:
        return int(output.address)

    def _failure(self, context: Context) -> BaseException:
        assert isinstance(context, DeviceContext)
        error, context.call.error = context.call.error, None
        if error:
            return error
        words, device = context.words, self.device
        subject, value = words[Field.SUBJECT], words[Field.VALUE]
        match words[Field.OUTCOME]:
            case RunOutcome.FAULT:
                words[Field.SUBJECT] = context.reporters[subject]
            case RunOutcome.NO_MEMORY | RunOutcome.NO_OUTPUT_MEMORY:
                return tensors.out_of_memory(device, f"this call needs {amount(value)} more")
            case RunOutcome.TOO_LARGE:
                return tensors.too_large(device, "a tensor of this call", value)
            case RunOutcome.TOO_MANY:
                return DeviceError(
                    f"a tensor of this call has {value:,} elements, and kernels for {device} take fewer than "
                    f"{abi.MAX_DEVICE_ELEMENTS:,}.\nGive the model less at a time, or use device='cpu'."
                )
            case RunOutcome.DRIVER:
                launch = subject >= 0 and f"launch the kernel '{self.program['dispatches'][subject]['symbol']}'"
                return failure(device, launch or "run the model", value)
        return explain(self.program, context.slots)

    def _new_guards(
        self, context: Context, inputs: Sequence[Any], in_place: Container[int], provider: AnyProvider | None
    ) -> DeviceGuards:
        assert isinstance(context, DeviceContext)
        return DeviceGuards(self.program, self.device, context.slots, inputs, in_place, provider)

    def _new_context(self) -> DeviceContext:
        refuse_if_inherited()
        context = DeviceContext(self.variant, self.device, self.weights.addresses, self.kernels)
        context.words[Field.GUARD] = GUARD_BYTES if self.is_guarded else 0
        memory, group = self.device.memory, self.group

        def age(calls: int) -> int:
            memory.age(calls)
            return group.age(calls)

        context.serve(Field.AGE_OTHERS, age)
        return context


def _recover(context: DeviceContext) -> None:
    """After a call that failed. Transfers that are still queued name arrays that are about to go."""
    with suppress(DeviceError):
        context.forget_faults()
        context.slots.queue.finish()
