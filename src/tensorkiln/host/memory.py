"""The memory allocator of a context, in native code that is the same for every model.

Memory comes in blocks that the context keeps from call to call. One is the arena, in which each segment lays out the
buffers that live and die in it. One is scratch. The others hold a buffer each, for those that outlive a segment. They
are reference-counted, so a branch or a loop hands a tensor on by copying two words.

Trimming: each block records its high-water mark. After a period of calls, one that is far larger than that is released,
and grows again at its next use. If that soon proves a mistake, the period backs off, so sizes that alternate settle.

Each function that can fail gives a `RunOutcome`, and has then set the fields that explain it.
"""

from __future__ import annotations

from enum import IntEnum

from tensorkiln.host.primitives import WordPointer, count, leave_if, now
from tensorkiln.kernel import INDEX, Builder, Function, Value, greater, lesser, where
from tensorkiln.kernel.values import Operand
from tensorkiln.runtime import abi
from tensorkiln.runtime.abi import AGE, Field, RunOutcome
from tensorkiln.runtime.addresses import ALIGNMENT
from tensorkiln.targets import Target

LAY_OUT = "kiln_lay_out"
HOLD = "kiln_hold"
APPEND = "kiln_append"
CLAIM = "kiln_claim_output"
#: `(context, destination, source, bytes)`
COPY = "kiln_copy"

#: A block is trimmed if it has over this many times what is asked of it. Growing leaves up to three times.
_SLACK = 4


class MemoryBlock(IntEnum):
    ADDRESS = 0
    CAPACITY = 1
    REFERENCES = 2
    #: The most bytes that were asked of it in this trimming period.
    PEAK = 3
    END = 4


#: The slots of the first blocks. `FOREIGN` stands for the memory of inputs, outputs and weights, and is never free.
ARENA, SCRATCH, FOREIGN, FIRST_BLOCK = (Field.END + number * MemoryBlock.END for number in range(4))


class BufferRef(IntEnum):
    """The slots of a counted reference to a buffer in a block."""

    ADDRESS = 0
    BLOCK = 1
    END = 2


class Placement(IntEnum):
    """One buffer in a segment's layout. It lies just above the highest of those that must be below it."""

    ADDRESS_SLOT = 0
    BYTES_SLOT = 1
    #: Where it ends in the arena, which the layout finds.
    TOP = 2
    BELOW_COUNT = 3
    #: The slots of the others' `TOP`.
    BELOW = 4


def memory_functions(target: Target, reserve: Function) -> dict[str, Function]:
    hold = _hold(target, reserve)
    return {
        LAY_OUT: _lay_out(target, reserve),
        HOLD: hold,
        APPEND: _append(target),
        CLAIM: _claim_output(target),
        abi.RELEASE: _release(target),
    }


def fail(context: WordPointer, outcome: RunOutcome, *, subject: Operand = 0, value: Operand = 0) -> None:
    context[Field.SUBJECT], context[Field.VALUE] = subject, value
    context.k.leave(outcome)


def return_if_failed(outcome: Value) -> None:
    leave_if(outcome.differs(RunOutcome.DONE), outcome)


def call_service(context: WordPointer, function: Field, argument: Value) -> None:
    leave_if(context.call(function, argument).equals(0), RunOutcome.STOPPED)


def time_in(context: WordPointer) -> Value:
    return now(context, Field.CLOCK, context + Field.TIME)


def copy(context: WordPointer, destination: Value, source: Value, nbytes: Value) -> None:
    return_if_failed(context.k.call(COPY, context.pointer, destination, source, nbytes, result=nbytes.type))


def add_references(context: WordPointer, block: Value, change: int) -> None:
    context[block + MemoryBlock.REFERENCES] += change


def clear_references(context: WordPointer) -> None:
    """Free the blocks that the last call still held, if it failed."""
    for block in count(context.k, FIRST_BLOCK, context[Field.BLOCKS_END], MemoryBlock.END):
        context[block + MemoryBlock.REFERENCES] = 0


def padded(context: WordPointer, nbytes: Value) -> Value:
    """The bytes for a buffer and its guards. A size past the limit stays past it, and cannot overflow."""
    aligned = (lesser(greater(nbytes, 0), 1 << 62) + (ALIGNMENT - 1)) & -ALIGNMENT
    return aligned + context[Field.GUARD] * 2


def ensure_capacity(context: WordPointer, slot: int | Value, needed: Value, reserve: Function) -> None:
    """See that a block has so many bytes. What it held may be lost."""
    with context.k.when((context + slot)[MemoryBlock.CAPACITY] < needed):
        return_if_failed(context.k.call(reserve, context.pointer, slot, needed))
    _note_use(context + slot, needed)


def _free_block(context: WordPointer, block: WordPointer) -> None:
    with context.k.when(block[MemoryBlock.ADDRESS].differs(0)):
        context.call(Field.RELEASE, block[MemoryBlock.ADDRESS])
        block[MemoryBlock.ADDRESS] = block[MemoryBlock.CAPACITY] = 0


def reserve_function(target: Target) -> Function:
    """Replace a block's memory with at least so many bytes. What it held is lost."""
    k = Builder(target, "reserve")
    context, slot, needed = WordPointer.parameter(k), k.parameter(), k.parameter()
    block = context + slot
    _refuse_beyond_limit(context, needed)
    _back_off(context, needed)
    # Pages that are never touched cost nothing, and what has grown once tends to grow again.
    generous = greater(needed, block[MemoryBlock.CAPACITY] + (block[MemoryBlock.CAPACITY] >> 1))
    _free_block(context, block)
    for nbytes in (generous, needed):
        address = context.call(Field.ALLOCATE, greater(nbytes, ALIGNMENT))
        with k.when(address.differs(0)):
            block[MemoryBlock.ADDRESS], block[MemoryBlock.CAPACITY] = address, greater(nbytes, ALIGNMENT)
            k.leave(RunOutcome.DONE)
    fail(context, RunOutcome.NO_MEMORY, value=needed)
    return k.function


def _lay_out(target: Target, reserve: Function) -> Function:
    """Give addresses in the arena to the placements between two slots, which come from the lowest to the highest."""
    k = Builder(target, "lay_out")
    context, first, stop = WordPointer.parameter(k), k.parameter(), k.parameter()
    cursor, highest = k.variable(first), k.variable(ALIGNMENT)

    def next_placement() -> WordPointer:
        placement = context + cursor.get()
        cursor.set(cursor.get() + placement[Placement.BELOW_COUNT] + Placement.BELOW)
        return placement

    with k.repeat(lambda: cursor.get() < stop):
        placement, bottom = next_placement(), k.variable(0)
        for index in count(k, 0, placement[Placement.BELOW_COUNT]):
            bottom.set(greater(bottom.get(), context[placement[index + Placement.BELOW]]))
        extent = padded(context, context[placement[Placement.BYTES_SLOT]])
        _refuse_beyond_limit(context, bottom.get() + extent)
        with k.when(bottom.get() + extent > context[Field.PAGE_BYTES]):
            _refuse_beyond_page(context, extent)
            page = context[Field.PAGE_BYTES]
            next_page = (bottom.get() / page + 1) * page
            bottom.set(where(bottom.get() + extent > next_page, next_page, bottom.get()))
        top = bottom.get() + extent
        context[placement[Placement.ADDRESS_SLOT]], placement[Placement.TOP] = bottom.get(), top
        highest.set(greater(highest.get(), top))

    ensure_capacity(context, ARENA, highest.get(), reserve)
    base = context[ARENA + MemoryBlock.ADDRESS] + context[Field.GUARD]
    cursor.set(first)
    with k.repeat(lambda: cursor.get() < stop):
        context[next_placement()[Placement.ADDRESS_SLOT]] += base
    k.leave(RunOutcome.DONE)
    return k.function


def _hold(target: Target, reserve: Function) -> Function:
    """Give a buffer the smallest free block that is large enough. If none is, the largest free one grows."""
    k = Builder(target, "hold")
    context, slot, nbytes = WordPointer.parameter(k), k.parameter(), k.parameter()
    needed = greater(padded(context, nbytes), ALIGNMENT)
    _refuse_beyond_limit(context, needed)
    _refuse_beyond_page(context, needed)
    chosen, best_mismatch = k.variable(0), k.variable(abi.MAX_BYTES * 4)
    for block in count(k, FIRST_BLOCK, context[Field.BLOCKS_END], MemoryBlock.END):
        capacity = context[block + MemoryBlock.CAPACITY]
        mismatch = where(capacity >= needed, capacity, abi.MAX_BYTES * 3 - capacity)
        with k.when(context[block + MemoryBlock.REFERENCES].equals(0) & (mismatch < best_mismatch.get())):
            chosen.set(block)
            best_mismatch.set(mismatch)

    block = chosen.get()
    ensure_capacity(context, block, needed, reserve)
    context[block + MemoryBlock.REFERENCES] = 1
    context[slot + BufferRef.ADDRESS] = context[block + MemoryBlock.ADDRESS] + context[Field.GUARD]
    context[slot + BufferRef.BLOCK] = block
    k.leave(RunOutcome.DONE)
    return k.function


def _append(target: Target) -> Function:
    """Copy bytes to the end of the `used` bytes of a held buffer, which moves to a larger block when it must."""
    k = Builder(target, "append")
    context, slot, used, source, nbytes = WordPointer.parameter(k), *(k.parameter() for _ in range(4))
    address, block = context[slot + BufferRef.ADDRESS], context[slot + BufferRef.BLOCK]
    page = context[Field.PAGE_BYTES]
    with k.when(lesser(context[block + MemoryBlock.CAPACITY], page) < padded(context, used + nbytes)):
        generous = greater(lesser(used * 2 + nbytes, page - padded(context, k.value(0))), used + nbytes)
        return_if_failed(k.call(HOLD, context.pointer, slot, generous, result=nbytes.type))
        copy(context, context[slot + BufferRef.ADDRESS], address, used)
        add_references(context, block, -1)
    _note_use(context + context[slot + BufferRef.BLOCK], used + nbytes)
    copy(context, context[slot + BufferRef.ADDRESS] + used, source, nbytes)
    k.leave(RunOutcome.DONE)
    return k.function


def _claim_output(target: Target) -> Function:
    """See that the slot of an output's address names enough memory."""
    k = Builder(target, "claim_output")
    context, output, slot, capacity, nbytes = WordPointer.parameter(k), *(k.parameter() for _ in range(4))
    leave_if(nbytes <= capacity, RunOutcome.DONE)
    _refuse_beyond_limit(context, nbytes)
    with k.when(context[Field.PROVIDE].differs(0)):
        context[Field.VALUE] = nbytes
        context[slot] = address = context.call(Field.PROVIDE, output)
        leave_if(address.differs(0), RunOutcome.DONE)
    fail(context, RunOutcome.NO_OUTPUT_MEMORY, subject=output, value=nbytes)
    return k.function


def _release(target: Target) -> Function:
    k = Builder(target, "release")
    context = WordPointer.parameter(k)
    for block in count(k, ARENA, context[Field.BLOCKS_END], MemoryBlock.END):
        _free_block(context, context + block)
    return k.function


def _note_use(block: WordPointer, nbytes: Value) -> None:
    block[MemoryBlock.PEAK] = greater(block[MemoryBlock.PEAK], nbytes)


def _back_off(context: WordPointer, needed: Value) -> None:
    """If a block's growth undoes the last trim, the period backs off or starts over."""
    trimmed = context[Field.TRIMMED_BYTES]
    with context.k.when((trimmed > 0) & (needed * _SLACK >= trimmed)):
        is_soon = time_in(context) - context[Field.TRIMMED_AT] < abi.TRIM_SOON_NANOSECONDS
        longer = lesser(context[Field.PERIOD] * abi.TRIM_BACKOFF, abi.TRIM_MAX_PERIOD)
        context[Field.PERIOD] = context[Field.CALLS_LEFT] = where(is_soon, longer, abi.TRIM_FIRST_PERIOD)
        context[Field.TRIMMED_BYTES] = 0


def _refuse_beyond_page(context: WordPointer, nbytes: Value) -> None:
    with context.k.when(nbytes > context[Field.PAGE_BYTES]):
        fail(context, RunOutcome.TOO_LARGE, value=nbytes)


def _refuse_beyond_limit(context: WordPointer, nbytes: Value) -> None:
    with context.k.when(nbytes > abi.MAX_BYTES):
        fail(context, RunOutcome.NO_MEMORY, value=nbytes)


def count_call(context: WordPointer) -> None:
    """At the start of a call, when no block holds anything."""
    k = context.k
    context[Field.CALLS_LEFT] = left = context[Field.CALLS_LEFT] - 1
    with k.when(left <= 0):
        return_if_failed(k.call(AGE, context.pointer, 0, result=INDEX))
        _call_service_if_set(context, Field.AGE_OTHERS, context[Field.PERIOD])


def age_function(target: Target) -> Function:
    k = Builder(target, "age")
    context, calls = WordPointer.parameter(k), k.parameter()
    context[Field.CALLS_LEFT] = left = context[Field.CALLS_LEFT] - calls
    leave_if(left > 0, RunOutcome.DONE)
    context[Field.CALLS_LEFT] = context[Field.PERIOD]
    largest = k.variable(0)
    for slot in count(k, ARENA, context[Field.BLOCKS_END], MemoryBlock.END):
        block = context + slot
        capacity = block[MemoryBlock.CAPACITY]
        with k.when((capacity >= abi.TRIM_MIN_BYTES) & (capacity > block[MemoryBlock.PEAK] * _SLACK)):
            largest.set(greater(largest.get(), capacity))
            _free_block(context, block)
        block[MemoryBlock.PEAK] = 0
    with k.when(largest.get() > 0):
        context[Field.TRIMMED_BYTES], context[Field.TRIMMED_AT] = largest.get(), time_in(context)
        # `RELEASE` has no way to pass on a Ctrl-C that came while it ran.
        _call_service_if_set(context, Field.POLL, context.pointer.integer)
    k.leave(RunOutcome.DONE)
    return k.function


def _call_service_if_set(context: WordPointer, function: Field, argument: Value) -> None:
    with context.k.when(context[function].differs(0)):
        call_service(context, function, argument)
