"""From a program to the function that runs it, the first image of its context, and the JSON that describes both."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from tensorkiln.dtypes import BOOL, INT64, Array
from tensorkiln.host.arena import Place, plan_arena
from tensorkiln.host.control import build_if, build_loop
from tensorkiln.host.description import describe_check, describe_dispatch
from tensorkiln.host.dispatching import DISPATCH, reset_polling
from tensorkiln.host.frame import Frame
from tensorkiln.host.memory import HOLD, LAY_OUT, Placement, add_holders, fail, forget_holders, pass_failure
from tensorkiln.host.ports import Ports
from tensorkiln.host.program import CALL, Check, If, Launch, Program, ReadSize
from tensorkiln.host.segments import Control, Scope, Segment, currents_of, divide, own_buffers, results_of
from tensorkiln.host.trimming import count_call
from tensorkiln.host.words import Words, set_float_mode, use_default_floats
from tensorkiln.kernel import ADDRESS, ENTROPY, INDEX, STATUS, THREADS, Buffer, Builder, Function, Opcode, Pointer
from tensorkiln.runtime import abi
from tensorkiln.runtime.abi import Field, Outcome
from tensorkiln.runtime.artifact.program import CheckInfo, DispatchInfo, ProgramInfo
from tensorkiln.sizes import Size, Symbol, minimum, product, total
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
    return host_code(Lowering(program, symbols, target), target)


def host_code(lowering: Lowering, target: Target) -> HostCode:
    steps = lowering.build()

    k = Builder(target, abi.RUN)
    context = Words.parameter(k)
    mode = use_default_floats(context + Field.FLOAT_MODE)
    context[Field.OUTCOME] = outcome = k.call(steps, context.pointer)
    set_float_mode(context + Field.FLOAT_MODE, mode)
    k.leave(outcome)
    return HostCode(k.function, np.array(lowering.frame.image, "<i8"), lowering.describe(), lowering.weights)


class Lowering:
    """For a CPU. `host.device_lowering` replaces the methods from `_begin` on."""

    def __init__(self, program: Program, symbols: Mapping[Launch, str], target: Target) -> None:
        self._top, self._symbols = divide(program), symbols
        self._arguments = {each for launch in symbols for each in launch.kernel.arguments}
        self._k = Builder(target, "steps")
        self._context = Words.parameter(self._k)
        self.frame = frame = Frame(self._context, _most_blocks(self._top))
        self._ports = Ports(frame, program)
        self.weights = list(program.weights)
        self._first_weight = len(frame.image)
        frame.addresses |= {weight: frame.add(0) for weight in self.weights}
        self._kernels: dict[str, int] = {}
        self._given = [*self.weights, *(port.tensor.buffer for port in program.inputs)]
        self._read_only = {STATUS, ENTROPY, *self._given}
        self._dispatches: list[DispatchInfo] = []
        self._checks: list[CheckInfo] = []

    def build(self) -> Function:
        k, context, frame = self._k, self._context, self.frame
        forget_holders(context)
        count_call(context)
        reset_polling(context)
        context[Field.FAULT] = 0
        self._begin()
        frame.bind(THREADS, context[Field.THREADS])
        frame.bind(CALL, context[Field.CALL])
        self._ports.take_inputs()
        self._admit(self._given)
        self.scope(self._top, self._ports.deliver_the_rest)
        self._end()
        if not self._arguments.isdisjoint((CALL.size, ENTROPY)):
            frame.image[Field.IS_RANDOM] = 1
            context[Field.CALL] += 1
        k.leave(Outcome.DONE)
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

    def scope(self, scope: Scope, hand_on: Callable[[], None]) -> None:
        for stage in scope.stages:
            if isinstance(stage, Segment):
                self._segment(stage)
            else:
                self._control(stage)
            self._let_go(stage.dead)
        hand_on()
        self._let_go(scope.kept)

    def check(self, check: Check) -> None:
        if isinstance(check.condition, int) and check.condition:
            return
        with self._k.when(~self._k.value(check.condition, BOOL)), self.frame.branch():
            self._checks.append(describe_check(check, self.frame, self._ports.sources))
            fail(self._context, Outcome.FAILED_CHECK, subject=len(self._checks) - 1)

    def _control(self, control: Control) -> None:
        results = results_of(control.step)
        # Each may be another name for an input, a weight, or the start of a larger buffer.
        self._read_only.update(results, currents_of(control.step))
        self._give_memory([buffer for buffer in control.born if buffer not in results])
        if isinstance(control.step, If):
            build_if(self, control.step, control.scopes)
        else:
            build_loop(self, control.step, control.scopes)
            self._admit(stacked.result for stacked in control.step.stacked)

    def _segment(self, segment: Segment) -> None:
        frame = self.frame
        for check in segment.checks:
            self.check(check)
        scratch = [step.kernel.scratch_bytes for step in segment.dispatches]
        frame.refuse_overflow([*(buffer.nbytes for buffer in segment.lifetimes), *scratch])
        self._admit(segment.lifetimes)
        self._give_memory(segment.born)
        self._call_on_records(LAY_OUT, self._placements(plan_arena(segment.lifetimes)))
        fresh = {*segment.born, *segment.lifetimes}
        self._call_on_records(DISPATCH, [self._dispatch(step, fresh) for step in segment.dispatches])
        for read in segment.reads:
            self._read(read)

    def _give_memory(self, buffers: list[Buffer]) -> None:
        frame = self.frame
        frame.refuse_overflow(buffer.nbytes for buffer in buffers)
        self._admit(buffers)
        for buffer in buffers:
            if not self._ports.claim(buffer):
                slot, nbytes = frame.add_held(buffer), frame.value(buffer.nbytes)
                pass_failure(self._k.call(HOLD, self._context.pointer, slot, nbytes, result=INDEX))

    def _let_go(self, buffers: list[Buffer]) -> None:
        for buffer in buffers:
            if buffer in self.frame.held:
                add_holders(self._context, self.frame.memory_of(buffer)[1], -1)

    def _placements(self, places: list[Place]) -> list[list[int]]:
        frame = self.frame
        frame.addresses |= {place.buffer: frame.add(0) for place in places}
        sizes = [frame.slot(place.buffer.nbytes) for place in places]
        # Nothing more may be added to the image before the records are.
        records, start = [], len(frame.image)
        tops: dict[Place, int] = {}
        for place, size in zip(places, sizes, strict=True):
            below = [tops[other] for other in place.below]
            records.append([frame.addresses[place.buffer], size, 0, len(below), *below])
            tops[place] = start + Placement.TOP
            start += len(records[-1])
        return records

    def _dispatch(self, step: Launch, fresh: set[Buffer]) -> list[int]:
        frame, number, used = self.frame, len(self._dispatches), own_buffers(step)
        writable = [buffer for buffer in used if buffer not in self._read_only]
        fresh.difference_update(tensor.buffer for tensor in step.writes if tensor.room)
        self._dispatches.append(describe_dispatch(step, frame, self._symbols, writable, fresh))
        fresh.difference_update(used)
        return self._record(step, number, frame.slot(_bytes_moved(step)))

    def _call_on_records(self, function: str, records: list[list[int]]) -> None:
        if records:
            first = self.frame.add(*(word for record in records for word in record))
            pass_failure(self._k.call(function, self._context.pointer, first, len(self.frame.image), result=INDEX))

    def _read(self, read: ReadSize) -> None:
        frame, symbol, dtype = self.frame, read.symbol, read.source.dtype
        value = self._element(read).load(0, 1).to(INT64)
        if symbol.lowest > dtype.lowest or symbol.highest < dtype.highest:
            lowest, highest = max(symbol.lowest, -(2**63)), min(symbol.highest, 2**63 - 1)
            fits, given = Symbol("fits", below=2), Symbol("given", lowest=-(2**63), below=2**63)
            frame.bind(fits, ((value >= lowest) & (value <= highest)).to(INT64))
            frame.bind(given, value)
            name = read.source.name.replace("{", "{{").replace("}", "}}")
            self.check(
                Check(
                    fits.size, f"needs '{name}' to lie from {lowest} to {highest}, but it is {{0}}", (given.size,), ()
                )
            )
        frame.bind(symbol, value)

    def _begin(self) -> None:
        k, context, frame = self._k, self._context, self.frame
        context[frame.addresses[STATUS]] = (context + Field.FAULT).pointer.integer
        context[frame.addresses[ENTROPY]] = (context + Field.ENTROPY).pointer.integer
        for symbol in dict.fromkeys(self._symbols.values()):
            self._kernels[symbol] = slot = frame.add(0)
            context[slot] = Pointer(k.pure(Opcode.FUNCTION_ADDRESS, ADDRESS, detail=symbol), INT64).integer

    def _end(self) -> None:
        most_arguments = max((len(launch.kernel.arguments) for launch in self._symbols), default=0)
        self.frame.image[Field.ARGUMENTS] = self.frame.add_apart(most_arguments)

    def _admit(self, buffers: Iterable[Buffer]) -> None:
        """End the run if kernels cannot index one of these. A CPU's can index any."""

    def _record(self, step: Launch, number: int, moved: int) -> list[int]:
        frame = self.frame
        kernel = step.kernel
        arguments = [
            frame.addresses[each] if isinstance(each, Buffer) else frame.slot(each) for each in kernel.arguments
        ]
        sizes = map(frame.slot, (kernel.tasks, kernel.scratch_bytes, step.flops))
        return [number, len(arguments), self._kernels[self._symbols[step]], *sizes, moved, *arguments]

    def _element(self, read: ReadSize) -> Pointer:
        """Where the host finds the element."""
        return self._k.pointer(self.frame.memory_of(read.source)[0], read.source.dtype) + read.position


def _bytes_moved(step: Launch) -> Size:
    tensors = {tensor.buffer: tensor for tensor in (*step.reads, *step.writes)}
    counts = {buffer: product(tensor.shape) for buffer, tensor in tensors.items()}
    if step.kind in ("elementwise", "copy") and {"gather", "slice"} & {*step.operators}:
        # It reads no more of a table than it writes.
        counts = {buffer: minimum(count, product(step.writes[0].shape)) for buffer, count in counts.items()}
    return total(count * buffer.dtype.itemsize for buffer, count in counts.items())


def _most_blocks(scope: Scope) -> int:
    """No fewer than the buffers that are held at once. A stack holds two blocks while it moves."""
    most = held = 0
    for stage in scope.stages:
        held += len(stage.born)
        inner = 0
        if isinstance(stage, Control):
            inner = len(currents_of(stage.step)) + 1 + max(map(_most_blocks, stage.scopes))
        most = max(most, held + inner)
        held -= len(stage.dead)
    return most
