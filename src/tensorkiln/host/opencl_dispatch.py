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
from tensorkiln.kernel import INDEX, Builder, Function, Pointer, Value, greater, where
from tensorkiln.kernel.values import Operand
from tensorkiln.runtime import abi
from tensorkiln.runtime.abi import Field, Link, Page, RunOutcome, TimingRecord
from tensorkiln.targets import Target

FETCH = "kiln_fetch"
FINISH = "kiln_finish"
_CHECK_FAULTS = "kiln_check_faults"

#: What an argument is remembered as before it is first set. No size, offset or serial number has this value.
UNSET = -(2**63)
_NO_DISPATCH = -1


class DeviceDispatch(IntEnum):
    """One dispatch. `KERNEL`, `TASKS`, `FLOPS` and `BYTES` are slots."""

    NUMBER = 0
    ARGUMENT_COUNT = 1
    KERNEL = 2
    TASKS = 3
    ITEMS = 4
    FLOPS = 5
    BYTES = 6
    CAN_FAULT = 7
    ARGUMENTS = 8


class Argument(IntEnum):
    SLOT = 0
    IS_BUFFER = 1
    #: What the kernel object holds: a size or an offset, and the serial number of the buffer.
    VALUE = 2
    SERIAL = 3
    END = 4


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
        call_hook(context, number * 2)
        event = _open_entry(context, record, tasks)
        with k.when(tasks > 0):
            _set_arguments(driver, record, kernel)
            _launch(driver, record, kernel, tasks, event)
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

    def set_to(source: WordPointer) -> None:
        driver.call(
            Link.SET_ARGUMENT, kernel, position.get(), abi.WORD, source.pointer, subject=record[DeviceDispatch.NUMBER]
        )

    for index in count(k, 0, record[DeviceDispatch.ARGUMENT_COUNT]):
        argument = record + (index * Argument.END + DeviceDispatch.ARGUMENTS)
        word[0] = context[argument[Argument.SLOT]]
        with k.when(argument[Argument.IS_BUFFER].differs(0)):
            page, word[0] = driver.locate(word[0])
            with k.when(page[Page.SERIAL].differs(argument[Argument.SERIAL])):
                set_to(page + Page.BUFFER)
                argument[Argument.SERIAL] = page[Page.SERIAL]
            position.set(position.get() + 1)
        with k.when(word[0].differs(argument[Argument.VALUE]) | word[0].equals(UNSET)):
            set_to(word)
            argument[Argument.VALUE] = word[0]
        position.set(position.get() + 1)


def _launch(driver: _Driver, record: WordPointer, kernel: Value, tasks: Value, event: Value) -> None:
    link = driver.link
    link[Link.WORD] = tasks * record[DeviceDispatch.ITEMS]
    sizes = (link + Link.WORD).pointer, (record + DeviceDispatch.ITEMS).pointer
    driver.call(Link.LAUNCH, link[Link.QUEUE], kernel, 1, 0, *sizes, 0, 0, event, subject=record[DeviceDispatch.NUMBER])
    link[Link.UNCHECKED] |= record[DeviceDispatch.CAN_FAULT]
    link[Link.UNFLUSHED] += 1
    with record.k.when(link[Link.UNFLUSHED] >= link[Link.FLUSH_EVERY]):
        driver.flush()


def _open_entry(context: WordPointer, record: WordPointer, tasks: Value) -> Value:
    """Gives where a launch leaves its event, or 0. Whoever drains the timing log makes that into times."""
    k, entry = context.k, WordPointer(context[Field.TIMING_LOG])
    is_kept = context[Field.TIMING_LOG].differs(0)
    with k.when(is_kept):
        entry[TimingRecord.DISPATCH], entry[TimingRecord.TASKS] = record[DeviceDispatch.NUMBER], tasks
        entry[TimingRecord.FLOPS], entry[TimingRecord.BYTES] = (
            context[record[DeviceDispatch.FLOPS]],
            context[record[DeviceDispatch.BYTES]],
        )
        entry[TimingRecord.START] = entry[TimingRecord.END] = entry[TimingRecord.BUSY] = 0
    return where(is_kept, (entry + TimingRecord.START).pointer.integer, 0)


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
