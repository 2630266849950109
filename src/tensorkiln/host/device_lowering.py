"""What is different about the host program of an OpenCL device."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from tensorkiln.host.lowering import HostCode, Lowering, host_code
from tensorkiln.host.memory import fail, pass_failure
from tensorkiln.host.program import Launch, Program, ReadSize
from tensorkiln.host.queueing import CONCLUDE, FETCH, UNSET
from tensorkiln.kernel import ENTROPY, INDEX, STATUS, Buffer, Pointer, greater
from tensorkiln.runtime import abi
from tensorkiln.runtime.abi import Field, Outcome
from tensorkiln.runtime.artifact.program import OpenCLInfo, ProgramInfo
from tensorkiln.sizes import bounds
from tensorkiln.targets import Target


def lower_for_device(program: Program, symbols: Mapping[Launch, str], host: Target, needs: OpenCLInfo) -> HostCode:
    """Whoever makes a context fills the slots that each dispatch's "kernel" and "status" name, and "entropy"."""
    return host_code(_DeviceLowering(program, symbols, host, needs), host)


class _DeviceLowering(Lowering):
    def __init__(self, program: Program, symbols: Mapping[Launch, str], host: Target, needs: OpenCLInfo) -> None:
        super().__init__(program, symbols, host)
        self._needs: OpenCLInfo = (
            {**needs, "entropy": self.frame.addresses[ENTROPY]} if ENTROPY in self._arguments else needs
        )

    def describe(self) -> ProgramInfo:
        return {**super().describe(), "opencl": self._needs}

    def _begin(self) -> None:
        pass

    def _end(self) -> None:
        pass_failure(self._k.call(CONCLUDE, self._context.pointer, result=INDEX))

    def _admit(self, buffers: Iterable[Buffer]) -> None:
        k, frame, most = self._k, self.frame, None
        for count in dict.fromkeys(buffer.count for buffer in buffers):
            if bounds(count)[1] >= abi.MOST_DEVICE_ELEMENTS:
                most = frame.value(count) if most is None else greater(most, frame.value(count))
        if most is not None:
            with k.when(most >= abi.MOST_DEVICE_ELEMENTS):
                fail(self._context, Outcome.TOO_MANY, value=most)

    def _record(self, step: Launch, number: int, moved: int) -> list[int]:
        frame, described = self.frame, self._dispatches[number]
        kernel, arguments = step.kernel, []
        described["kernel"] = frame.add(0)
        for each in kernel.arguments:
            if each is STATUS:
                slot = described["status"] = frame.add(0)
            else:
                slot = frame.addresses[each] if isinstance(each, Buffer) else frame.slot(each)
            arguments += [slot, isinstance(each, Buffer), UNSET, UNSET]
        work = [frame.slot(kernel.tasks), kernel.items, frame.slot(step.flops), moved]
        return [number, len(kernel.arguments), described["kernel"], *work, "status" in described, *arguments]

    def _element(self, read: ReadSize) -> Pointer:
        context, dtype = self._context, read.source.dtype
        address = self.frame.memory_of(read.source)[0] + read.position * dtype.itemsize
        pass_failure(self._k.call(FETCH, context.pointer, address, dtype.itemsize, result=INDEX))
        return (context + Field.VALUE).pointer.as_type(dtype)
