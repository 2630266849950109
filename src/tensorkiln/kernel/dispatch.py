"""`KernelBuilder`: the function of one dispatch, which gets its buffers and sizes from the host program."""

from __future__ import annotations

from tensorkiln.dtypes import INT32, INT64, UINT8, DType
from tensorkiln.kernel.builder import Builder
from tensorkiln.kernel.ir import ADDRESS, INDEX, MAX_ACCESS_BYTES, STATUS, Buffer, Fault, Kernel, Opcode, Type
from tensorkiln.kernel.memory import Pointer
from tensorkiln.kernel.values import Value, fold_lanes, lesser, where
from tensorkiln.runtime.addresses import ALIGNMENT
from tensorkiln.sizes import Index, Size, product, round_up, unflatten
from tensorkiln.targets import Target


class KernelBuilder(Builder):
    """Builds a kernel. Buffers and sizes become arguments as they are used, so kernels that are alike stay so."""

    def __init__(self, target: Target, name: str) -> None:
        super().__init__(target, name)
        self._table, self._task, self._scratch = map(self.parameter, (ADDRESS, INDEX, ADDRESS))
        self._arguments: dict[Buffer | Size, int] = {}
        self._tasks: Size = 1
        self._scratch_bytes: Size = 0
        self._items, self._local_bytes = 1, 0
        self._faults: list[Fault] = []
        #: The source nodes that a fault reported now is blamed on.
        self.origins: tuple[str, ...] = ()

    def parallel(self, *extents: Size) -> Index:
        """Make one task for each index of this shape, and give this task's. Neighbouring tasks tend to share a core."""
        self._tasks = product(extents)
        index = unflatten(self.size(self._task, below=self._tasks), extents)
        return tuple(self.let(position, below=extent) for position, extent in zip(index, extents, strict=True))

    def buffer(self, buffer: Buffer) -> Pointer:
        return Pointer(self._argument(buffer, ADDRESS), buffer.dtype)

    def outer(self, size: Size) -> Value:
        return self._argument(size, INDEX)

    def scratch(self, dtype: DType, count: Size) -> Pointer:
        """Aligned memory of this task's own, which holds anything. The count must not depend on the task."""
        if self.target.gpu:
            worker = self.size(self._task, below=self._tasks) * self._items + self.items(self._items)
            return self.buffer(Buffer("scratch", dtype, count * self._tasks * self._items)) + worker * count
        start = self._scratch_bytes
        self._scratch_bytes = start + round_up(count * dtype.itemsize, ALIGNMENT)
        return (Pointer(self._scratch, UINT8) + start).as_type(dtype)

    def items(self, count: int) -> Size:
        """On a GPU, have that many work-items share each task, and give this one's number. Each has its own scratch."""
        self._items = count
        return self.size(self.pure(Opcode.INTRINSIC, Type(INT32), detail="item"), below=count) if count > 1 else 0

    def local(self, dtype: DType, count: int) -> Pointer:
        """Memory that a task's work-items share, which holds anything."""
        start = self._local_bytes
        self._local_bytes += -(-count * dtype.itemsize // MAX_ACCESS_BYTES) * MAX_ACCESS_BYTES
        return (Pointer(self._scratch, UINT8) + start).as_type(dtype)

    def barrier(self) -> None:
        """Wait for the task's other work-items, and see what they wrote to local memory. All must come here."""
        self.call("barrier")

    def report(
        self, is_bad: Value, bad_value: Value, message: str, *sizes: Size, overflowed: str | None = None
    ) -> None:
        """Have the run end in an `InputError` if the condition holds. The kernel itself goes on, and must stay safe."""
        fault = Fault(message, sizes, self.origins, overflowed)
        if fault not in self._faults:
            self._faults.append(fault)
        with self.when(is_bad):
            bad_value = bad_value.to(INT64)
            if bad_value.lanes > 1:
                is_reported = is_bad if self.mask is None else self.mask
                bad_value = fold_lanes(where(is_reported, bad_value, INT64.highest), lesser)
            status, number = self.buffer(STATUS), self._faults.index(fault) + 1
            if self.target.gpu:
                with self.when(status.as_type(INT32).atomic("compare_exchange", 0, number).equals(0)):
                    status.store(1, bad_value)
            else:
                status.store(0, self.value(number))
                status.store(1, bad_value)

    def finish(self) -> Kernel:
        self.forget()
        arguments, group = list(self._arguments), (self._items, self._local_bytes)
        return Kernel(self.function, arguments, self._tasks, self._scratch_bytes, self._faults, *group)

    def _argument(self, argument: Buffer | Size, type: Type) -> Value:
        position = self._arguments.setdefault(argument, len(self._arguments))
        return self.pure(Opcode.ARGUMENT, type, self._table, detail=position)
