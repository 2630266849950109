"""The dispatch loop of an OpenCL device, which enqueues launches and copies. It is the same for every model.

An address there is a page and an offset, as `runtime.opencl.memory` explains. The host waits for the device only to
read: a size, or the faults that kernels have reported.
"""

from __future__ import annotations

from enum import IntEnum

from tensorkiln.dtypes import INT32, INT64
from tensorkiln.host.cpu_dispatch import DISPATCH, POLL, advance_timing_log, call_hook, count_work, poll_function
from tensorkiln.host.memory import COPY, age_function, fail, memory_functions, reserve_function, return_if_failed
from tensorkiln.host.primitives import WordPointer, count, leave_if
from tensorkiln.kernel import INDEX, Builder, Function, Pointer, Value, greater, lesser, where
from tensorkiln.kernel.values import Operand
from tensorkiln.runtime import abi
from tensorkiln.runtime.abi import Field, Link, Pace, Page, RunOutcome, TimingRecord
from tensorkiln.targets import Target

FETCH = "kiln_fetch"
FINISH = "kiln_finish"
_CHECK_FAULTS = "kiln_check_faults"

#: What an argument is remembered as before it is first set. No size, offset or serial number has this value.
UNSET = -(2**63)
_NO_DISPATCH = -1
#: About how many operations a GPU does while it moves a byte.
_WORK_OF_A_BYTE = 32


class DeviceDispatch(IntEnum):
    """One dispatch. `KERNEL`, `TASKS`, `FLOPS`, `BYTES` and `PACE` are slots."""

    NUMBER = 0
    ARGUMENT_COUNT = 1
    KERNEL = 2
    TASKS = 3
    ITEMS = 4
    FLOPS = 5
    BYTES = 6
    PACE = 7
    CAN_FAULT = 8
    ARGUMENTS = 9


class Argument(IntEnum):
    SLOT = 0
    KIND = 1
    #: What the kernel object holds: a size or an offset, and the serial number of the buffer.
    VALUE = 2
    SERIAL = 3
    END = 4


class ArgumentKind(IntEnum):
    SIZE = 0
    BUFFER = 1
    #: Of a kernel that shares buffers, as `emit.opencl.kernels` explains.
    SHARED_BUFFER = 2


def opencl_support_functions(target: Target) -> dict[str, Function]:
    """All that the host program of a device calls. `target` is the host's."""
    return {
        DISPATCH: _dispatch(target),
        POLL: poll_function(target),
        COPY: _copy(target),
        FETCH: _fetch(target),
        FINISH: _finish(target),
        _CHECK_FAULTS: _check_faults(target),
        abi.AGE: age_function(target),
        **memory_functions(target, reserve_function(target)),
    }


class _Driver:
    def __init__(self, context: WordPointer) -> None:
        self.context, self.link = context, WordPointer(context[Field.LINK])

    def call(self, function: Link, *arguments: Operand | Pointer, subject: Operand = _NO_DISPATCH) -> None:
        status = self.link.call(function, *arguments).to(INT32).to(INT64)
        with self.context.k.when(status.differs(0)):
            fail(self.context, RunOutcome.DRIVER, subject=subject, value=status)

    def locate(self, address: Value) -> tuple[WordPointer, Value]:
        """The page, and the offset in it."""
        page_bytes = self.context[Field.PAGE_BYTES]
        number = address / page_bytes
        return WordPointer(self.link[Link.PAGES]) + number * Page.END, address - number * page_bytes

    def read(self, address: Value, nbytes: Value, destination: Value) -> None:
        page, offset = self.locate(address)
        self.call(Link.READ, self.link[Link.QUEUE], page[Page.BUFFER], 1, offset, nbytes, destination, 0, 0, 0)
        self.link[Link.UNFLUSHED] = 0

    def flush(self) -> None:
        self.call(Link.FLUSH, self.link[Link.QUEUE])
        self.link[Link.UNFLUSHED] = 0

    def check_faults(self) -> None:
        return_if_failed(self.context.k.call(_CHECK_FAULTS, self.context.pointer, result=INDEX))


def _dispatch(target: Target) -> Function:
    """Queue the records between two slots."""
    k = Builder(target, "dispatch")
    context, first, stop = WordPointer.parameter(k), k.parameter(), k.parameter()
    driver, cursor = _Driver(context), k.variable(first)
    with k.repeat(lambda: cursor.get() < stop):
        record = context + cursor.get()
        cursor.set(cursor.get() + record[DeviceDispatch.ARGUMENT_COUNT] * Argument.END + DeviceDispatch.ARGUMENTS)
        number, kernel = record[DeviceDispatch.NUMBER], context[record[DeviceDispatch.KERNEL]]
        tasks = greater(context[record[DeviceDispatch.TASKS]], 0)
        # A version that is not chosen has no tasks. A hook would find garbage, and a profile bytes that never moved.
        with k.when(tasks > 0):
            call_hook(context, number * 2)
            _open_entry(context, record, tasks)
            _set_arguments(driver, record, kernel)
            _launch(driver, record, kernel, tasks)
            with k.when(context[Field.TIMING_LOG].differs(0)):
                advance_timing_log(context)
            call_hook(context, number * 2 + 1)
            with k.when(context[Field.HOOK].differs(0)):
                driver.check_faults()
        count_work(context, 1)
    k.leave(RunOutcome.DONE)
    return k.function


def _set_arguments(driver: _Driver, record: WordPointer, kernel: Value) -> None:
    """Only those that have changed. A new buffer may lie where an old one did, so it is known by a serial number."""
    context, k = driver.context, record.k
    position, word = k.variable(0), driver.link + Link.WORD
    first, latest = k.variable(UNSET), k.variable(UNSET)

    def set_to(source: WordPointer) -> None:
        driver.call(
            Link.SET_ARGUMENT, kernel, position.get(), abi.WORD, source.pointer, subject=record[DeviceDispatch.NUMBER]
        )

    for index in count(k, 0, record[DeviceDispatch.ARGUMENT_COUNT]):
        argument = record + (index * Argument.END + DeviceDispatch.ARGUMENTS)
        word[0] = context[argument[Argument.SLOT]]
        with k.when(argument[Argument.KIND].differs(ArgumentKind.SIZE)):
            page, offset = driver.locate(word[0])
            serial, may_share = page[Page.SERIAL], argument[Argument.KIND].equals(ArgumentKind.SHARED_BUFFER)
            is_first = may_share & serial.equals(first.get())
            # Page 0 has the null buffer, and the serial number 0.
            is_null = is_first | (may_share & serial.equals(latest.get())) | serial.equals(0)
            first.set(where(first.get().equals(UNSET), serial, first.get()))
            latest.set(where(is_null, latest.get(), serial))
            page = WordPointer(where(is_null, driver.link[Link.PAGES], page.pointer.integer))
            word[0] = where(is_first, ~offset, offset)
            with k.when(page[Page.SERIAL].differs(argument[Argument.SERIAL])):
                set_to(page + Page.BUFFER)
                argument[Argument.SERIAL] = page[Page.SERIAL]
            position.set(position.get() + 1)
        with k.when(word[0].differs(argument[Argument.VALUE]) | word[0].equals(UNSET)):
            set_to(word)
            argument[Argument.VALUE] = word[0]
        position.set(position.get() + 1)


def _launch(driver: _Driver, record: WordPointer, kernel: Value, tasks: Value) -> None:
    """Long work is cut into ranges of tasks, each flushed apart, since a watchdog times what is submitted together."""
    context, link, k = driver.context, driver.link, record.k
    pace, items = context + record[DeviceDispatch.PACE], record[DeviceDispatch.ITEMS]
    work = context[record[DeviceDispatch.FLOPS]] + context[record[DeviceDispatch.BYTES]] * _WORK_OF_A_BYTE
    parts = greater(work, 0) / pace[Pace.MAX_WORK] + 1
    step, first = greater((tasks + parts - 1) / parts, pace[Pace.MIN_ITEMS] / items), k.variable(0)
    with k.repeat(lambda: first.get() < tasks):
        pace[Pace.UNFLUSHED_WORK] += work / parts
        with k.when(pace[Pace.UNFLUSHED_WORK] >= pace[Pace.MAX_WORK]):
            driver.flush()
            pace[Pace.UNFLUSHED_WORK] = work / parts
        # A kernel adds the global offset to the number of its work-group.
        pace[Pace.FIRST_TASK] = start = first.get()
        first.set(stop := lesser(start + step, tasks))
        link[Link.WORD] = (stop - start) * items
        ranges = [each.pointer for each in (pace + Pace.FIRST_TASK, link + Link.WORD, record + DeviceDispatch.ITEMS)]
        event, number = _place_of_event(context, start.equals(0), stop.equals(tasks)), record[DeviceDispatch.NUMBER]
        driver.call(Link.LAUNCH, link[Link.QUEUE], kernel, 1, *ranges, 0, 0, event, subject=number)
        link[Link.UNCHECKED] |= record[DeviceDispatch.CAN_FAULT]
        link[Link.UNFLUSHED] += 1
    with k.when(link[Link.UNFLUSHED] >= link[Link.FLUSH_EVERY]):
        driver.flush()


def _open_entry(context: WordPointer, record: WordPointer, tasks: Value) -> None:
    k, entry = context.k, WordPointer(context[Field.TIMING_LOG])
    with k.when(context[Field.TIMING_LOG].differs(0)):
        entry[TimingRecord.DISPATCH], entry[TimingRecord.TASKS] = record[DeviceDispatch.NUMBER], tasks
        entry[TimingRecord.FLOPS], entry[TimingRecord.BYTES] = (
            context[record[DeviceDispatch.FLOPS]],
            context[record[DeviceDispatch.BYTES]],
        )
        entry[TimingRecord.START] = entry[TimingRecord.END] = entry[TimingRecord.BUSY] = 0


def _place_of_event(context: WordPointer, is_first: Value, is_last: Value) -> Value:
    """Where a launch leaves its event, or 0. Whoever drains the timing log makes the events into times."""
    entry = WordPointer(context[Field.TIMING_LOG])
    place = where(is_first, (entry + TimingRecord.START).pointer.integer, (entry + TimingRecord.END).pointer.integer)
    return where(context[Field.TIMING_LOG].differs(0) & (is_first | is_last), place, 0)


def _check_faults(target: Target) -> Function:
    """Wait for the kernels that may have reported a fault, and fail with the first that has."""
    k = Builder(target, "check_faults")
    context = WordPointer.parameter(k)
    driver = _Driver(context)
    link = driver.link
    leave_if(link[Link.UNCHECKED].equals(0), RunOutcome.DONE)
    link[Link.UNCHECKED] = 0
    driver.read(link[Link.STATUS], link[Link.REPORTERS] * (abi.STATUS_WORDS * abi.WORD), link[Link.STATUS_COPY])
    for place in count(k, 0, link[Link.REPORTERS]):
        status = WordPointer(link[Link.STATUS_COPY]) + place * abi.STATUS_WORDS
        with k.when(status[0].differs(0)):
            context[Field.FAULT], context[Field.BAD_VALUE] = status[0], status[1]
            fail(context, RunOutcome.FAULT, subject=place)
    k.leave(RunOutcome.DONE)
    return k.function


def _fetch(target: Target) -> Function:
    """Bring at most a word from the device into `Field.VALUE`."""
    k = Builder(target, "fetch")
    context, address, nbytes = WordPointer.parameter(k), k.parameter(), k.parameter()
    driver = _Driver(context)
    driver.check_faults()
    driver.read(address, nbytes, (context + Field.VALUE).pointer.integer)
    k.leave(RunOutcome.DONE)
    return k.function


def _copy(target: Target) -> Function:
    k = Builder(target, "copy")
    context, destination, source, nbytes = WordPointer.parameter(k), *(k.parameter() for _ in range(3))
    leave_if((nbytes <= 0) | destination.equals(source), RunOutcome.DONE)
    driver = _Driver(context)
    (to, to_offset), (of, of_offset) = driver.locate(destination), driver.locate(source)
    buffers = of[Page.BUFFER], to[Page.BUFFER]
    driver.call(Link.COPY, driver.link[Link.QUEUE], *buffers, of_offset, to_offset, nbytes, 0, 0, 0)
    driver.link[Link.UNFLUSHED] += 1
    k.leave(RunOutcome.DONE)
    return k.function


def _finish(target: Target) -> Function:
    """End a call, with no wait unless a kernel could have reported a fault."""
    k = Builder(target, "conclude")
    driver = _Driver(WordPointer.parameter(k))
    driver.check_faults()
    with k.when(driver.link[Link.UNFLUSHED] > 0):
        driver.flush()
    k.leave(RunOutcome.DONE)
    return k.function
