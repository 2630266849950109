"""The native code that manages a context's memory, the same for every model.

Memory comes in blocks that the context keeps from call to call. One is the arena, in which each segment lays out the
buffers that live and die in it. One is scratch. The others hold a buffer each, for those that outlive a segment. They
count their holders, so a branch or a loop hands a tensor on by copying two words.

Each function that can fail gives an `Outcome`, and has then set the fields that explain it.
"""

from __future__ import annotations

from enum import IntEnum

from tensorkiln.host.words import Words, count, leave_if, now
from tensorkiln.kernel import Builder, Function, Value, greater, lesser, where
from tensorkiln.kernel.values import Operand
from tensorkiln.runtime import abi, trimming
from tensorkiln.runtime.abi import Field, Outcome
from tensorkiln.runtime.addresses import ALIGNMENT
from tensorkiln.targets import Target

LAY_OUT = "kiln_lay_out"
HOLD = "kiln_hold"
APPEND = "kiln_append"
CLAIM = "kiln_claim_output"
#: `(context, destination, source, bytes)`
COPY = "kiln_copy"

#: A block is trimmed if it has over this many times what is asked of it. Growing leaves up to three times.
SLACK = 4


class Block(IntEnum):
    ADDRESS = 0
    CAPACITY = 1
    HOLDERS = 2
    #: The most bytes that were asked of it in this period of `host.trimming`.
    PEAK = 3
    END = 4


#: The slots of the first blocks. `FOREIGN` stands for the memory of inputs, outputs and weights, and is never free.
ARENA, SCRATCH, FOREIGN, FIRST_BLOCK = (Field.END + number * Block.END for number in range(4))


class Held(IntEnum):
    """The slots of a buffer that a block holds."""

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


def fail(context: Words, outcome: Outcome, *, subject: Operand = 0, value: Operand = 0) -> None:
    context[Field.SUBJECT], context[Field.VALUE] = subject, value
    context.k.leave(outcome)


def pass_failure(outcome: Value) -> None:
    leave_if(outcome.differs(Outcome.DONE), outcome)


def ask(context: Words, function: Field, argument: Value) -> None:
    leave_if(context.call(function, argument).equals(0), Outcome.STOPPED)


def time_in(context: Words) -> Value:
    return now(context, Field.CLOCK, context + Field.TIME)


def copy(context: Words, destination: Value, source: Value, nbytes: Value) -> None:
    pass_failure(context.k.call(COPY, context.pointer, destination, source, nbytes, result=nbytes.type))


def add_holders(context: Words, block: Value, change: int) -> None:
    context[block + Block.HOLDERS] += change


def forget_holders(context: Words) -> None:
    """Free the blocks that the last call still held, if it failed."""
    for block in count(context.k, FIRST_BLOCK, context[Field.BLOCKS_END], Block.END):
        context[block + Block.HOLDERS] = 0


def padded(context: Words, nbytes: Value) -> Value:
    """The room for a buffer and its guards. A size past the limit stays past it, and cannot overflow."""
    aligned = (lesser(greater(nbytes, 0), 1 << 62) + (ALIGNMENT - 1)) & -ALIGNMENT
    return aligned + context[Field.GUARD] * 2


def make_room(context: Words, slot: int | Value, needed: Value, reserve: Function) -> None:
    """See that a block has so many bytes. What it held may be lost."""
    with context.k.when((context + slot)[Block.CAPACITY] < needed):
        pass_failure(context.k.call(reserve, context.pointer, slot, needed))
    _note_use(context + slot, needed)


def give_back(context: Words, block: Words) -> None:
    with context.k.when(block[Block.ADDRESS].differs(0)):
        context.call(Field.RELEASE, block[Block.ADDRESS])
        block[Block.ADDRESS] = block[Block.CAPACITY] = 0


def reserve_function(target: Target) -> Function:
    """Replace a block's memory with at least so many bytes. What it held is lost."""
    k = Builder(target, "reserve")
    context, slot, needed = Words.parameter(k), k.parameter(), k.parameter()
    block = context + slot
    _refuse_beyond_limit(context, needed)
    _back_off(context, needed)
    # Pages that are never touched cost nothing, and what has grown once tends to grow again.
    ample = greater(needed, block[Block.CAPACITY] + (block[Block.CAPACITY] >> 1))
    give_back(context, block)
    for nbytes in (ample, needed):
        address = context.call(Field.ALLOCATE, greater(nbytes, ALIGNMENT))
        with k.when(address.differs(0)):
            block[Block.ADDRESS], block[Block.CAPACITY] = address, greater(nbytes, ALIGNMENT)
            k.leave(Outcome.DONE)
    fail(context, Outcome.NO_MEMORY, value=needed)
    return k.function


def _lay_out(target: Target, reserve: Function) -> Function:
    """Give addresses in the arena to the placements between two slots, which come from the lowest to the highest."""
    k = Builder(target, "lay_out")
    context, first, stop = Words.parameter(k), k.parameter(), k.parameter()
    cursor, highest = k.variable(first), k.variable(ALIGNMENT)

    def next_placement() -> Words:
        placement = context + cursor.get()
        cursor.set(cursor.get() + placement[Placement.BELOW_COUNT] + Placement.BELOW)
        return placement

    with k.repeat(lambda: cursor.get() < stop):
        placement, bottom = next_placement(), k.variable(0)
        for index in count(k, 0, placement[Placement.BELOW_COUNT]):
            bottom.set(greater(bottom.get(), context[placement[index + Placement.BELOW]]))
        room = padded(context, context[placement[Placement.BYTES_SLOT]])
        _refuse_beyond_limit(context, bottom.get() + room)
        with k.when(bottom.get() + room > context[Field.PAGE_BYTES]):
            _refuse_beyond_page(context, room)
            page = context[Field.PAGE_BYTES]
            next_page = (bottom.get() / page + 1) * page
            bottom.set(where(bottom.get() + room > next_page, next_page, bottom.get()))
        top = bottom.get() + room
        context[placement[Placement.ADDRESS_SLOT]], placement[Placement.TOP] = bottom.get(), top
        highest.set(greater(highest.get(), top))

    make_room(context, ARENA, highest.get(), reserve)
    base = context[ARENA + Block.ADDRESS] + context[Field.GUARD]
    cursor.set(first)
    with k.repeat(lambda: cursor.get() < stop):
        context[next_placement()[Placement.ADDRESS_SLOT]] += base
    k.leave(Outcome.DONE)
    return k.function


def _hold(target: Target, reserve: Function) -> Function:
    """Give a buffer the smallest free block that is large enough. If none is, the largest free one grows."""
    k = Builder(target, "hold")
    context, slot, nbytes = Words.parameter(k), k.parameter(), k.parameter()
    needed = greater(padded(context, nbytes), ALIGNMENT)
    _refuse_beyond_limit(context, needed)
    _refuse_beyond_page(context, needed)
    chosen, least_misfit = k.variable(0), k.variable(abi.MOST_BYTES * 4)
    for block in count(k, FIRST_BLOCK, context[Field.BLOCKS_END], Block.END):
        capacity = context[block + Block.CAPACITY]
        misfit = where(capacity >= needed, capacity, abi.MOST_BYTES * 3 - capacity)
        with k.when(context[block + Block.HOLDERS].equals(0) & (misfit < least_misfit.get())):
            chosen.set(block)
            least_misfit.set(misfit)

    block = chosen.get()
    make_room(context, block, needed, reserve)
    context[block + Block.HOLDERS] = 1
    context[slot + Held.ADDRESS] = context[block + Block.ADDRESS] + context[Field.GUARD]
    context[slot + Held.BLOCK] = block
    k.leave(Outcome.DONE)
    return k.function


def _append(target: Target) -> Function:
    """Copy bytes to the end of the `used` bytes of a held buffer, which moves to a larger block when it must."""
    k = Builder(target, "append")
    context, slot, used, source, nbytes = Words.parameter(k), *(k.parameter() for _ in range(4))
    address, block = context[slot + Held.ADDRESS], context[slot + Held.BLOCK]
    page = context[Field.PAGE_BYTES]
    with k.when(lesser(context[block + Block.CAPACITY], page) < padded(context, used + nbytes)):
        ample = greater(lesser(used * 2 + nbytes, page - padded(context, k.value(0))), used + nbytes)
        pass_failure(k.call(HOLD, context.pointer, slot, ample, result=nbytes.type))
        copy(context, context[slot + Held.ADDRESS], address, used)
        add_holders(context, block, -1)
    _note_use(context + context[slot + Held.BLOCK], used + nbytes)
    copy(context, context[slot + Held.ADDRESS] + used, source, nbytes)
    k.leave(Outcome.DONE)
    return k.function


def _claim_output(target: Target) -> Function:
    """See that the slot of an output's address names enough memory."""
    k = Builder(target, "claim_output")
    context, output, slot, capacity, nbytes = Words.parameter(k), *(k.parameter() for _ in range(4))
    leave_if(nbytes <= capacity, Outcome.DONE)
    _refuse_beyond_limit(context, nbytes)
    with k.when(context[Field.PROVIDE].differs(0)):
        context[Field.VALUE] = nbytes
        context[slot] = address = context.call(Field.PROVIDE, output)
        leave_if(address.differs(0), Outcome.DONE)
    fail(context, Outcome.NO_ROOM, subject=output, value=nbytes)
    return k.function


def _release(target: Target) -> Function:
    k = Builder(target, "release")
    context = Words.parameter(k)
    for block in count(k, ARENA, context[Field.BLOCKS_END], Block.END):
        give_back(context, context + block)
    return k.function


def _note_use(block: Words, nbytes: Value) -> None:
    block[Block.PEAK] = greater(block[Block.PEAK], nbytes)


def _back_off(context: Words, needed: Value) -> None:
    """If a block's growth undoes the last trim, the period changes as `runtime.trimming` says."""
    trimmed = context[Field.TRIMMED_BYTES]
    with context.k.when((trimmed > 0) & (needed * SLACK >= trimmed)):
        is_soon = time_in(context) - context[Field.TRIMMED_AT] < trimming.SOON_NANOSECONDS
        longer = lesser(context[Field.PERIOD] * trimming.BACKOFF, trimming.LONGEST_PERIOD)
        context[Field.PERIOD] = context[Field.CALLS_LEFT] = where(is_soon, longer, trimming.FIRST_PERIOD)
        context[Field.TRIMMED_BYTES] = 0


def _refuse_beyond_page(context: Words, nbytes: Value) -> None:
    with context.k.when(nbytes > context[Field.PAGE_BYTES]):
        fail(context, Outcome.TOO_LARGE, value=nbytes)


def _refuse_beyond_limit(context: Words, nbytes: Value) -> None:
    with context.k.when(nbytes > abi.MOST_BYTES):
        fail(context, Outcome.NO_MEMORY, value=nbytes)
