"""Lowering a host program, for a CPU or an OpenCL device, to a function, a first context and their description."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from tensorkiln.dtypes import BOOL, INT64, Array
from tensorkiln.errors import code_of
from tensorkiln.host.context_layout import ContextLayout
from tensorkiln.host.control import build_if, build_loop
from tensorkiln.host.cpu_dispatch import DISPATCH, reset_polling
from tensorkiln.host.memory import (
    HOLD,
    LAY_OUT,
    Placement,
    add_references,
    clear_references,
    count_call,
    fail,
    return_if_failed,
)
from tensorkiln.host.memory_plan import (
    ControlStage,
    LiveRange,
    Segment,
    StepList,
    currents_of,
    own_buffers,
    plan_arena,
    results_of,
    segment_program,
)
from tensorkiln.host.opencl_dispatch import FETCH, FINISH, UNSET, ArgumentKind
from tensorkiln.host.ports import Ports
from tensorkiln.host.primitives import WordPointer, set_float_mode, use_default_floats
from tensorkiln.host.program import CALL, Check, If, Launch, Program, ReadSize, Stored
from tensorkiln.host.teams import leave_pool
from tensorkiln.kernel import (
    ADDRESS,
    ENTROPY,
    INDEX,
    STATUS,
    THREADS,
    Buffer,
    Builder,
    Function,
    Opcode,
    Pointer,
    greater,
)
from tensorkiln.kernel.ir import Fault
from tensorkiln.runtime import abi
from tensorkiln.runtime.abi import Field, RunOutcome
from tensorkiln.runtime.artifact.program import CheckInfo, DispatchInfo, FaultInfo, OpenCLInfo, ProgramInfo, TensorInfo
from tensorkiln.sizes import Size, Symbol, bounds, minimum, product, symbols_of, total
from tensorkiln.targets import Target


@dataclass(frozen=True)
class HostCode:
    run: Function
    image: Array
    description: ProgramInfo
    #: The weights that the program uses, in the order of their slots.
    weights: list[Buffer]


def lower(program: Program, symbols: Mapping[Launch, str], target: Target) -> HostCode:
    """`symbols` names each launch's kernel, which is in another object."""
    return _host_code(_Lowering(program, symbols, target), target)


def _host_code(lowering: _Lowering, target: Target) -> HostCode:
    steps = lowering.build()

    k = Builder(target, abi.RUN)
    context = WordPointer.parameter(k)
    mode = use_default_floats(context + Field.FLOAT_MODE)
    context[Field.OUTCOME] = outcome = k.call(steps, context.pointer)
    leave_pool(context)
    set_float_mode(context + Field.FLOAT_MODE, mode)
    k.leave(outcome)
    return HostCode(k.function, np.array(lowering.layout.image, "<i8"), lowering.describe(), lowering.weights)


class _Lowering:
    """For a CPU. `_DeviceLowering` replaces the methods from `_begin` on."""

    def __init__(self, program: Program, symbols: Mapping[Launch, str], target: Target) -> None:
        self._top, self._symbols = segment_program(program), symbols
        self._arguments = {each for launch in symbols for each in launch.kernel.arguments}
        self._k = Builder(target, "steps")
        self._context = WordPointer.parameter(self._k)
        self.layout = layout = ContextLayout(self._context, _max_blocks(self._top))
        self._ports = Ports(layout, program)
        self.weights = list(program.weights)
        self._first_weight = len(layout.image)
        layout.addresses |= {weight: layout.add(0) for weight in self.weights}
        self._kernels: dict[str, int] = {}
        self._given = [*self.weights, *(port.tensor.buffer for port in program.inputs)]
        self._read_only = {STATUS, ENTROPY, *self._given} - {x.tensor.buffer for x in program.inputs if x.is_donated}
        self._dispatches: list[DispatchInfo] = []
        self._checks: list[CheckInfo] = []

    def build(self) -> Function:
        k, context, layout = self._k, self._context, self.layout
        clear_references(context)
        count_call(context)
        reset_polling(context)
        context[Field.FAULT] = 0
        self._begin()
        layout.bind(THREADS, context[Field.THREADS])
        layout.bind(CALL, context[Field.CALL])
        self._ports.take_inputs()
        self._check_indexable(self._given)
        self.scope(self._top, self._ports.copy_remaining_outputs)
        self._end()
        if not self._arguments.isdisjoint((CALL.size, ENTROPY)):
            layout.image[Field.IS_RANDOM] = 1
            context[Field.CALL] += 1
        k.leave(RunOutcome.DONE)
        return k.function

    def describe(self) -> ProgramInfo:
        inputs, outputs = self._ports.describe()
        return {
            "abi": abi.VERSION,
            "inputs": inputs,
            "outputs": outputs,
            "weights": self._first_weight,
            "dispatches": self._dispatches,
            "checks": self._checks,
        }

    def scope(self, scope: StepList, yield_results: Callable[[], None]) -> None:
        for stage in scope.stages:
            if isinstance(stage, Segment):
                self._segment(stage)
            else:
                self._control(stage)
            self._release(stage.freed)
        yield_results()
        self._release(scope.kept)

    def check(self, check: Check) -> None:
        if isinstance(check.condition, int) and check.condition:
            return
        # Outside the branch, which could not use what earlier checks have computed of its sizes.
        self._checks.append(_describe_check(check, self.layout, self._ports.sources))
        with self._k.when(~self._k.value(check.condition, BOOL)), self.layout.branch():
            fail(self._context, RunOutcome.FAILED_CHECK, subject=len(self._checks) - 1)

    def _control(self, control: ControlStage) -> None:
        results = results_of(control.step)
        # Each may be another name for an input, a weight, or the start of a larger buffer.
        self._read_only.update(results, currents_of(control.step))
        self._allocate([buffer for buffer in control.allocated if buffer not in results])
        if isinstance(control.step, If):
            build_if(self, control.step, control.scopes)
        else:
            build_loop(self, control.step, control.scopes)
            self._check_indexable(stacked.result for stacked in control.step.stacked)

    def _segment(self, segment: Segment) -> None:
        layout = self.layout
        for check in segment.checks:
            self.check(check)
        scratch = [step.kernel.scratch_bytes for step in segment.dispatches]
        layout.refuse_overflow([*(buffer.nbytes for buffer in segment.lifetimes), *scratch])
        self._check_indexable(segment.lifetimes)
        self._allocate(segment.allocated)
        self._call_on_records(LAY_OUT, self._placements(plan_arena(segment.lifetimes)))
        fresh = {*segment.allocated, *segment.lifetimes}
        self._call_on_records(DISPATCH, [self._dispatch(step, fresh) for step in segment.dispatches])
        for read in segment.reads:
            self._read(read)

    def _allocate(self, buffers: list[Buffer]) -> None:
        layout = self.layout
        layout.refuse_overflow(buffer.nbytes for buffer in buffers)
        self._check_indexable(buffers)
        for buffer in buffers:
            if not self._ports.claim(buffer):
                slot, nbytes = layout.add_held(buffer), layout.value(buffer.nbytes)
                return_if_failed(self._k.call(HOLD, self._context.pointer, slot, nbytes, result=INDEX))

    def _release(self, buffers: list[Buffer]) -> None:
        for buffer in buffers:
            if buffer in self.layout.held:
                add_references(self._context, self.layout.memory_of(buffer)[1], -1)

    def _placements(self, live_ranges: list[LiveRange]) -> list[list[int]]:
        layout = self.layout
        layout.addresses |= {live.buffer: layout.add(0) for live in live_ranges}
        sizes = [layout.slot(live.buffer.nbytes) for live in live_ranges]
        # Nothing more may be added to the image before the records are.
        records, start = [], len(layout.image)
        tops: dict[LiveRange, int] = {}
        for live, size in zip(live_ranges, sizes, strict=True):
            below = [tops[other] for other in live.below]
            records.append([layout.addresses[live.buffer], size, 0, len(below), *below])
            tops[live] = start + Placement.TOP
            start += len(records[-1])
        return records

    def _dispatch(self, step: Launch, fresh: set[Buffer]) -> list[int]:
        layout, number, used = self.layout, len(self._dispatches), own_buffers(step)
        writable = [buffer for buffer in used if buffer not in self._read_only]
        fresh.difference_update(tensor.buffer for tensor in step.writes if tensor.alias)
        self._dispatches.append(_describe_dispatch(step, layout, self._symbols, writable, fresh))
        fresh.difference_update(used)
        return self._record(step, number, layout.slot(_bytes_moved(step)))

    def _call_on_records(self, function: str, records: list[list[int]]) -> None:
        if records:
            first = self.layout.add(*(word for record in records for word in record))
            return_if_failed(self._k.call(function, self._context.pointer, first, len(self.layout.image), result=INDEX))

    def _read(self, read: ReadSize) -> None:
        layout, symbol, dtype = self.layout, read.symbol, read.source.dtype
        value = self._element(read).load(0, 1).to(INT64)
        if symbol.lowest > dtype.lowest or symbol.highest < dtype.highest:
            lowest, highest = max(symbol.lowest, -(2**63)), min(symbol.highest, 2**63 - 1)
            fits, given = Symbol("fits", below=2), Symbol("given", lowest=-(2**63), below=2**63)
            layout.bind(fits, ((value >= lowest) & (value <= highest)).to(INT64))
            layout.bind(given, value)
            name = read.source.name.replace("{", "{{").replace("}", "}}")
            self.check(
                Check(
                    fits.size, f"needs '{name}' to lie from {lowest} to {highest}, but it is {{0}}", (given.size,), ()
                )
            )
        layout.bind(symbol, value)

    def _begin(self) -> None:
        k, context, layout = self._k, self._context, self.layout
        context[layout.addresses[STATUS]] = (context + Field.FAULT).pointer.integer
        context[layout.addresses[ENTROPY]] = (context + Field.ENTROPY).pointer.integer
        for symbol in dict.fromkeys(self._symbols.values()):
            self._kernels[symbol] = slot = layout.add(0)
            context[slot] = Pointer(k.pure(Opcode.FUNCTION_ADDRESS, ADDRESS, detail=symbol), INT64).integer

    def _end(self) -> None:
        max_arguments = max((len(launch.kernel.arguments) for launch in self._symbols), default=0)
        self.layout.image[Field.ARGUMENTS] = self.layout.add_padded(max_arguments)

    def _check_indexable(self, buffers: Iterable[Buffer]) -> None:
        """End the run if kernels cannot index one of these. A CPU's can index any."""

    def _record(self, step: Launch, number: int, moved: int) -> list[int]:
        layout = self.layout
        kernel = step.kernel
        arguments = [
            layout.addresses[each] if isinstance(each, Buffer) else layout.slot(each) for each in kernel.arguments
        ]
        sizes = map(layout.slot, (kernel.tasks, kernel.scratch_bytes, step.flops))
        return [number, len(arguments), self._kernels[self._symbols[step]], *sizes, moved, *arguments]

    def _element(self, read: ReadSize) -> Pointer:
        """Where the host finds the element."""
        return self._k.pointer(self.layout.memory_of(read.source)[0], read.source.dtype) + read.position


def _bytes_moved(step: Launch) -> Size:
    tensors = {tensor.buffer: tensor for tensor in (*step.reads, *step.writes)}
    counts = {buffer: product(tensor.shape) for buffer, tensor in tensors.items()}
    if step.touched is not None:
        counts = {buffer: minimum(count, step.touched) for buffer, count in counts.items()}
    elif "blockrows" in step.operators or (
        step.kind in ("elementwise", "copy") and {"gather", "slice"} & {*step.operators}
    ):
        # It reads no more of a table than it writes.
        counts = {buffer: minimum(count, product(step.writes[0].shape)) for buffer, count in counts.items()}
    return total(count * buffer.dtype.itemsize for buffer, count in counts.items())


def _max_blocks(scope: StepList) -> int:
    """No fewer than the buffers that are held at once. A stack holds two blocks while it moves."""
    most = held = 0
    for stage in scope.stages:
        held += len(stage.allocated)
        inner = 0
        if isinstance(stage, ControlStage):
            inner = len(currents_of(stage.step)) + 1 + max(map(_max_blocks, stage.scopes))
        most = max(most, held + inner)
        held -= len(stage.freed)
    return most


def lower_for_device(
    program: Program, symbols: Mapping[Launch, str], host: Target, needs: OpenCLInfo, sharers: Container[str]
) -> HostCode:
    """Whoever makes a context fills the slots that each dispatch's "kernel" and "status" name, and "entropy".

    `sharers` are the symbols of the kernels that share buffers.
    """
    return _host_code(_DeviceLowering(program, symbols, host, needs, sharers), host)


class _DeviceLowering(_Lowering):
    def __init__(
        self, program: Program, symbols: Mapping[Launch, str], host: Target, needs: OpenCLInfo, sharers: Container[str]
    ) -> None:
        super().__init__(program, symbols, host)
        self._sharers = sharers
        self._needs: OpenCLInfo = {**needs, "pace": self.layout.add(abi.MAX_BYTES, *[0] * (abi.Pace.END - 1))}
        if ENTROPY in self._arguments:
            self._needs["entropy"] = self.layout.addresses[ENTROPY]

    def describe(self) -> ProgramInfo:
        return {**super().describe(), "opencl": self._needs}

    def _begin(self) -> None:
        pass

    def _end(self) -> None:
        return_if_failed(self._k.call(FINISH, self._context.pointer, result=INDEX))

    def _check_indexable(self, buffers: Iterable[Buffer]) -> None:
        k, layout, most = self._k, self.layout, None
        for count in dict.fromkeys(buffer.count for buffer in buffers):
            if bounds(count)[1] >= abi.MAX_DEVICE_ELEMENTS:
                most = layout.value(count) if most is None else greater(most, layout.value(count))
        if most is not None:
            with k.when(most >= abi.MAX_DEVICE_ELEMENTS):
                fail(self._context, RunOutcome.TOO_MANY, value=most)

    def _record(self, step: Launch, number: int, moved: int) -> list[int]:
        layout, described = self.layout, self._dispatches[number]
        kernel, arguments = step.kernel, []
        described["kernel"] = layout.add(0)
        of_buffers = ArgumentKind.SHARED_BUFFER if described["symbol"] in self._sharers else ArgumentKind.BUFFER
        for each in kernel.arguments:
            if each is STATUS:
                slot = described["status"] = layout.add(0)
            else:
                slot = layout.addresses[each] if isinstance(each, Buffer) else layout.slot(each)
            arguments += [slot, of_buffers if isinstance(each, Buffer) else ArgumentKind.SIZE, UNSET, UNSET]
        work = [layout.slot(kernel.tasks), kernel.items, layout.slot(step.flops), moved, self._needs["pace"]]
        return [number, len(kernel.arguments), described["kernel"], *work, "status" in described, *arguments]

    def _element(self, read: ReadSize) -> Pointer:
        context, dtype = self._context, read.source.dtype
        address = self.layout.memory_of(read.source)[0] + read.position * dtype.itemsize
        return_if_failed(self._k.call(FETCH, context.pointer, address, dtype.itemsize, result=INDEX))
        return (context + Field.VALUE).pointer.as_type(dtype)


def _describe_dispatch(
    step: Launch, layout: ContextLayout, symbols: Mapping[Launch, str], writable: list[Buffer], fresh: set[Buffer]
) -> DispatchInfo:
    """`writable` are its buffers that cannot be an input or a weight. Those in `fresh` hold nothing yet."""
    return {
        "name": step.kernel.function.name,
        "kind": step.kind,
        "symbol": symbols[step],
        "origins": step.origins,
        "anchors": step.anchors,
        "operators": step.operators,
        "remarks": step.remarks,
        "remark_codes": list(map(code_of, step.remarks)),
        "reads": [_tensor(tensor, layout) for tensor in step.reads],
        "writes": [_tensor(tensor, layout) for tensor in step.writes],
        "buffers": [(each.name, layout.addresses[each], layout.slot(each.nbytes), each in fresh) for each in writable],
        "flops": layout.slot(step.flops),
        "scratch": layout.slot(step.kernel.scratch_bytes),
        "tasks": layout.slot(step.kernel.tasks),
        "faults": [_fault(fault, layout) for fault in step.kernel.faults],
    }


def _describe_check(check: Check, layout: ContextLayout, sources: Mapping[Symbol, int]) -> CheckInfo:
    involved = symbols_of(check.condition, *check.sizes)
    return {
        "code": code_of(check.message),
        "message": check.message,
        "sizes": list(map(layout.slot, check.sizes)),
        "origins": check.origins,
        "inputs": sorted({sources[symbol] for symbol in involved if symbol in sources}),
    }


def _fault(fault: Fault, layout: ContextLayout) -> FaultInfo:
    sizes = list(map(layout.slot, fault.sizes))
    described = FaultInfo(code=code_of(fault.message), message=fault.message, sizes=sizes, origins=fault.origins)
    return described if fault.overflowed is None else {**described, "overflowed": fault.overflowed}


def _tensor(tensor: Stored, layout: ContextLayout) -> TensorInfo:
    described: TensorInfo = {
        "name": tensor.name,
        "dtype": tensor.buffer.dtype.label,
        "order": tensor.order,
        "address": layout.addresses[tensor.buffer],
        "sizes": list(map(layout.slot, tensor.shape)),
    }
    return {**described, "extents": list(map(layout.slot, tensor.extents))} if tensor.alias else described
