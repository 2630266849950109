"""Trimming: a context gives back the blocks that its recent calls have left mostly unused.

Each block records the most that was asked of it. After a period of calls, one that is far larger than that is released,
and grows again at its next use. If that soon proves a mistake, the period backs off, so sizes that alternate settle.
"""

from __future__ import annotations

from tensorkiln.host.memory import ARENA, SLACK, Block, ask, give_back, pass_failure, time_in
from tensorkiln.host.words import Words, count, leave_if
from tensorkiln.kernel import INDEX, Builder, Function, Value, greater
from tensorkiln.runtime import trimming
from tensorkiln.runtime.abi import AGE, Field, Outcome
from tensorkiln.targets import Target


def count_call(context: Words) -> None:
    """At the start of a call, when no block holds anything."""
    k = context.k
    context[Field.CALLS_LEFT] = left = context[Field.CALLS_LEFT] - 1
    with k.when(left <= 0):
        pass_failure(k.call(AGE, context.pointer, 0, result=INDEX))
        _ask_if_set(context, Field.AGE_OTHERS, context[Field.PERIOD])


def age_function(target: Target) -> Function:
    k = Builder(target, "age")
    context, calls = Words.parameter(k), k.parameter()
    context[Field.CALLS_LEFT] = left = context[Field.CALLS_LEFT] - calls
    leave_if(left > 0, Outcome.DONE)
    context[Field.CALLS_LEFT] = context[Field.PERIOD]
    largest = k.variable(0)
    for slot in count(k, ARENA, context[Field.BLOCKS_END], Block.END):
        block = context + slot
        capacity = block[Block.CAPACITY]
        with k.when((capacity >= trimming.LEAST_BYTES) & (capacity > block[Block.PEAK] * SLACK)):
            largest.set(greater(largest.get(), capacity))
            give_back(context, block)
        block[Block.PEAK] = 0
    with k.when(largest.get() > 0):
        context[Field.TRIMMED_BYTES], context[Field.TRIMMED_AT] = largest.get(), time_in(context)
        # `RELEASE` has no way to pass on a Ctrl-C that came while it ran.
        _ask_if_set(context, Field.POLL, context.pointer.integer)
    k.leave(Outcome.DONE)
    return k.function


def _ask_if_set(context: Words, function: Field, argument: Value) -> None:
    with context.k.when(context[function].differs(0)):
        ask(context, function, argument)
