"""The dispatch loop of a CPU, in native code that is the same for every model.

A dispatch is a record in the context and not code, so a model of thousands takes no longer to compile than a small one.
"""

from __future__ import annotations

from enum import IntEnum

from tensorkiln.host.memory import (
    COPY,
    SCRATCH,
    MemoryBlock,
    age_function,
    call_service,
    ensure_capacity,
    fail,
    memory_functions,
    padded,
    reserve_function,
    return_if_failed,
    time_in,
)
from tensorkiln.host.pool import ENTER, RUN_JOB
from tensorkiln.host.primitives import WordPointer, count, leave_if
from tensorkiln.host.python_entry import python_entry_functions
from tensorkiln.kernel import INDEX, Builder, Function, Value, greater, lesser, where
from tensorkiln.runtime import abi
from tensorkiln.runtime.abi import Field, Job, RunOutcome, TimingRecord
from tensorkiln.runtime.addresses import ALIGNMENT
from tensorkiln.targets import Target

DISPATCH = "kiln_dispatch"
POLL = "kiln_poll"

#: The clock is read after this many tasks or iterations. A poll can cost milliseconds beside a busy Python thread.
_WORK_BETWEEN_CLOCKS = 32
_POLL_EVERY_NANOSECONDS = 150_000_000


class CpuDispatch(IntEnum):
    """One dispatch. All but the first two words are slots."""

    NUMBER = 0
    ARGUMENT_COUNT = 1
    KERNEL = 2
    TASKS = 3
    SCRATCH_BYTES = 4
    FLOPS = 5
    BYTES = 6
    ARGUMENTS = 7


def support_functions(target: Target) -> dict[str, Function]:
    """All that calls a host program or is called by it, besides its kernels and the pool."""
    reserve = reserve_function(target)
    functions = {DISPATCH: _dispatch(target, reserve), POLL: poll_function(target), COPY: _copy(target)}
    return (
        functions | memory_functions(target, reserve) | {abi.AGE: age_function(target)} | python_entry_functions(target)
    )


def reset_polling(context: WordPointer) -> None:
    context[Field.COUNTDOWN], context[Field.DEADLINE] = _WORK_BETWEEN_CLOCKS, 0


def count_work(context: WordPointer, amount: Value | int) -> None:
    """Poll for cancellation, if it is time."""
    context[Field.COUNTDOWN] = left = context[Field.COUNTDOWN] - amount
    with context.k.when(left < 0):
        return_if_failed(context.k.call(POLL, context.pointer, result=left.type))


def poll_function(target: Target) -> Function:
    k = Builder(target, "poll")
    context = WordPointer.parameter(k)
    context[Field.COUNTDOWN] = _WORK_BETWEEN_CLOCKS
    leave_if(context[Field.POLL].equals(0), RunOutcome.DONE)
    time, deadline = time_in(context), context[Field.DEADLINE]
    # A deadline that is too far off means that the clock was set back.
    with k.when((time >= deadline) | (deadline - time > _POLL_EVERY_NANOSECONDS)):
        context[Field.DEADLINE] = time + _POLL_EVERY_NANOSECONDS
        with k.when(deadline.differs(0)):
            call_service(context, Field.POLL, context.pointer.integer)
    k.leave(RunOutcome.DONE)
    return k.function


def _copy(target: Target) -> Function:
    k = Builder(target, "copy")
    _, destination, source, nbytes = WordPointer.parameter(k), *(k.parameter() for _ in range(3))
    k.call("memcpy", destination, source, nbytes)
    k.leave(RunOutcome.DONE)
    return k.function


def _dispatch(target: Target, reserve: Function) -> Function:
    """Carry out the records between two slots."""
    k = Builder(target, "dispatch")
    context, first, stop = WordPointer.parameter(k), k.parameter(), k.parameter()
    cursor = k.variable(first)
    with k.repeat(lambda: cursor.get() < stop):
        record = context + cursor.get()
        cursor.set(cursor.get() + record[CpuDispatch.ARGUMENT_COUNT] + CpuDispatch.ARGUMENTS)
        number = record[CpuDispatch.NUMBER]
        job = _prepare_job(context, record, reserve)
        call_hook(context, number * 2)
        _open_entry(context, record, job)
        # A serial dispatch takes a core too. A caller that found no team asks again.
        with k.when((context[Field.THREADS] > 1) & context[Field.TEAM].equals(0)):
            context[Field.TEAM] = k.call(ENTER, context[Field.POOL], result=INDEX)
        k.call(RUN_JOB, context[Field.TEAM], job.pointer)
        _close_entry(context, job)
        call_hook(context, number * 2 + 1)
        with k.when(context[Field.FAULT].differs(0)):
            fail(context, RunOutcome.FAULT, subject=number)
        count_work(context, job[Job.TASKS])
    k.leave(RunOutcome.DONE)
    return k.function


def _prepare_job(context: WordPointer, record: WordPointer, reserve: Function) -> WordPointer:
    k, job = context.k, context + Field.JOB
    arguments = context + context[Field.ARGUMENTS]
    for index in count(k, 0, record[CpuDispatch.ARGUMENT_COUNT]):
        arguments[index] = context[record[index + CpuDispatch.ARGUMENTS]]
    tasks = greater(context[record[CpuDispatch.TASKS]], 0)
    threads = greater(lesser(tasks, context[Field.THREADS]), 1)
    job[Job.KERNEL], job[Job.ARGUMENTS] = context[record[CpuDispatch.KERNEL]], arguments.pointer.integer
    job[Job.TASKS], job[Job.THREADS], job[Job.SCRATCH_STRIDE] = tasks, threads, 0

    nbytes = context[record[CpuDispatch.SCRATCH_BYTES]]
    with k.when((nbytes > 0) & (tasks > 0)):
        needed = padded(context, nbytes) * where(nbytes > abi.MAX_BYTES, k.value(1), threads)
        ensure_capacity(context, SCRATCH, needed, reserve)
        # Dividing the whole block keeps each thread's part in one place, and so in its own cache.
        job[Job.SCRATCH_STRIDE] = (context[SCRATCH + MemoryBlock.CAPACITY] / threads) & -ALIGNMENT
        job[Job.SCRATCH] = context[SCRATCH + MemoryBlock.ADDRESS] + context[Field.GUARD]
    return job


def _open_entry(context: WordPointer, record: WordPointer, job: WordPointer) -> None:
    k, entry = context.k, WordPointer(context[Field.TIMING_LOG])
    job[Job.BUSY] = 0
    with k.when(context[Field.TIMING_LOG].differs(0)):
        entry[TimingRecord.DISPATCH], entry[TimingRecord.TASKS] = record[CpuDispatch.NUMBER], job[Job.TASKS]
        entry[TimingRecord.FLOPS], entry[TimingRecord.BYTES] = (
            context[record[CpuDispatch.FLOPS]],
            context[record[CpuDispatch.BYTES]],
        )
        for thread in count(k, 0, context[Field.THREADS]):
            entry[thread + TimingRecord.BUSY] = 0
        job[Job.BUSY] = (entry + TimingRecord.BUSY).pointer.integer
        entry[TimingRecord.START] = time_in(context)


def _close_entry(context: WordPointer, job: WordPointer) -> None:
    k, entry = context.k, WordPointer(context[Field.TIMING_LOG])
    with k.when(context[Field.TIMING_LOG].differs(0)):
        entry[TimingRecord.END] = end = time_in(context)
        with k.when(job[Job.THREADS].equals(1)):
            entry[TimingRecord.BUSY] = end - entry[TimingRecord.START]
        advance_timing_log(context)


def advance_timing_log(context: WordPointer) -> None:
    entry = WordPointer(context[Field.TIMING_LOG])
    context[Field.TIMING_LOG] = following = (entry + (context[Field.THREADS] + TimingRecord.BUSY)).pointer.integer
    with context.k.when(following >= context[Field.TIMING_LOG_END]):
        call_service(context, Field.DRAIN, context.pointer.integer)


def call_hook(context: WordPointer, event: Value) -> None:
    with context.k.when(context[Field.HOOK].differs(0)):
        call_service(context, Field.HOOK, event)
