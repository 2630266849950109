"""Primitives of the host's native code: pointers to 64-bit words, loops, the clock and the floating-point mode."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tensorkiln.dtypes import BOOL, INT32, INT64, UINT32
from tensorkiln.kernel import ADDRESS, INDEX, Builder, Opcode, Pointer, Value, Variable
from tensorkiln.kernel.values import Operand

_TIME_UTC = 1
#: Round to nearest, mask every exception, keep denormals.
_DEFAULT_MXCSR = 0x1F80


class WordPointer:
    """A record of 64-bit words. An index may be a run-time value."""

    def __init__(self, start: Value) -> None:
        self.k = start.builder
        self.pointer = self.k.pointer(start, INT64)

    @staticmethod
    def parameter(k: Builder) -> WordPointer:
        return WordPointer(k.parameter(ADDRESS))

    def __add__(self, index: int | Value) -> WordPointer:
        step = self.k.value(index)
        return WordPointer(self.k.pure(Opcode.OFFSET, ADDRESS, self.pointer.address, step, detail=INT64.itemsize))

    def __getitem__(self, index: int | Value) -> Value:
        return (self + index).pointer.load(0, 1)

    def __setitem__(self, index: int | Value, word: Operand) -> None:
        (self + index).pointer.store(0, self.k.value(word))

    # Words that other threads write are accessed atomically, with sequential consistency.

    def load(self, index: int) -> Value:
        return (self + index).pointer.atomic("load")

    def store(self, index: int, word: Operand) -> None:
        (self + index).pointer.atomic("store", word)

    def add(self, index: int, change: int) -> None:
        (self + index).pointer.atomic("add", change)

    def swap(self, index: int, old: Operand, new: Operand) -> Value:
        """Compare and swap. Gives whether the word held `old`."""
        return (self + index).pointer.atomic("compare_exchange", old, new).equals(old)

    def call(self, index: int | Value, *arguments: Operand | Pointer) -> Value:
        """Call the function whose address a word holds."""
        return self.k.call(WordPointer(self[index]).pointer.address, *arguments, result=INDEX)


def count(k: Builder, start: Operand, stop: Operand, step: int = 1) -> Iterator[Value]:
    """`for value in range(start, stop, step)`, on values."""
    counter = k.variable(start)
    with k.repeat(lambda: counter.get() < stop):
        value = counter.get()
        counter.set(value + step)
        yield value


@contextmanager
def do_while(k: Builder) -> Iterator[Variable]:
    """Repeat until the body sets the variable to false."""
    again = k.variable(True, BOOL)
    with k.repeat(again.get):
        yield again


def leave_if(condition: Value, result: Operand | None = None) -> None:
    with condition.builder.when(condition):
        condition.builder.leave(result)


def now(owner: WordPointer, clock: int, timespec: WordPointer) -> Value:
    """The time in nanoseconds, from the function in a word of `owner`. `timespec` is two words to work in."""
    owner.call(clock, timespec.pointer, _TIME_UTC)
    # The nanoseconds are a C long, which has 32 bits on Windows.
    return timespec[0] * 1_000_000_000 + timespec[1].to(INT32).to(INT64)


def use_default_floats(word: WordPointer) -> Value:
    """Give this thread IEEE arithmetic, whatever another library has asked for. Gives the mode that it had.

    Denormals are kept, although some CPUs are slow with them: flushing them changes results.
    """
    k = word.k
    if k.target.architecture == "aarch64":
        mode, default = k.call("llvm.aarch64.get.fpcr", result=INDEX), 0
    else:
        k.call("llvm.x86.sse.stmxcsr", word.pointer)
        mode, default = word.pointer.as_type(UINT32).load(0, 1).to(INT64), _DEFAULT_MXCSR
    set_float_mode(word, k.value(default))
    return mode


def set_float_mode(word: WordPointer, mode: Value) -> None:
    if word.k.target.architecture == "aarch64":
        word.k.call("llvm.aarch64.set.fpcr", mode)
    else:
        word[0] = mode
        word.k.call("llvm.x86.sse.ldmxcsr", word.pointer)
