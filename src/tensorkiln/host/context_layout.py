"""Slot allocation: which word of the context holds what, and the code that evaluates sizes into their slots."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tensorkiln.dtypes import FLOAT64, INT64
from tensorkiln.host.memory import FIRST_BLOCK, FOREIGN, BufferRef, MemoryBlock, fail
from tensorkiln.host.primitives import WordPointer
from tensorkiln.kernel import ENTROPY, STATUS, Buffer, Value, greater
from tensorkiln.runtime import abi
from tensorkiln.runtime.abi import Field, RunOutcome
from tensorkiln.sizes import Size, Symbol, bounds, symbols_of
from tensorkiln.sizes.polynomial import Atom, Monomial, from_terms, terms_of

#: A sum of a few products below this cannot overflow.
_MAX_PRODUCT = 1 << 59
_CACHE_LINE_PAIR = 16


class ContextLayout:
    def __init__(self, context: WordPointer, blocks: int) -> None:
        self.context = context
        self.k = context.k
        #: What a new context holds.
        self.image = [0] * (FIRST_BLOCK + blocks * MemoryBlock.END)
        self.image[Field.VERSION], self.image[Field.BLOCKS_END] = abi.VERSION, len(self.image)
        self.image[Field.REVISION], self.image[Field.PAGE_BYTES] = abi.REVISION, abi.MAX_BYTES
        self.image[Field.PERIOD] = self.image[Field.CALLS_LEFT] = abi.TRIM_FIRST_PERIOD
        #: The slot of each buffer's address.
        self.addresses: dict[Buffer, int] = {STATUS: self.add(0), ENTROPY: self.add(0)}
        self.held: set[Buffer] = set()
        self._sizes: dict[Size, int] = {}
        # What is bound, stored or proven small on every path to the code that is being built.
        self._established: ChainMap[object, None] = ChainMap()

    def add(self, *words: int) -> int:
        """Append words to the image, and give the first one's slot."""
        self.image += words
        return len(self.image) - len(words)

    def add_padded(self, count: int) -> int:
        """Slots that other threads read, on cache lines of their own."""
        self.add(*[0] * (-len(self.image) % _CACHE_LINE_PAIR))
        return self.add(*[0] * (count + -count % _CACHE_LINE_PAIR))

    def add_held(self, buffer: Buffer) -> int:
        self.held.add(buffer)
        self.addresses[buffer] = self.add(*[0] * BufferRef.END)
        return self.addresses[buffer]

    def memory_of(self, buffer: Buffer) -> tuple[Value, Value]:
        """A buffer's address, and the slot of the block that it lies in."""
        slot = self.addresses[buffer]
        block = self.context[slot + BufferRef.BLOCK] if buffer in self.held else self.k.value(FOREIGN)
        return self.context[slot], block

    @contextmanager
    def branch(self) -> Iterator[None]:
        """Build code that may not run."""
        self._established = self._established.new_child()
        with self.k.confined():
            yield
        self._established = self._established.parents

    def bind(self, symbol: Symbol, value: Value) -> None:
        self.k.indices.bind(symbol, value)
        self._established[symbol] = None

    def knows(self, *sizes: Size) -> bool:
        return all(symbol in self._established for symbol in symbols_of(*sizes))

    def slot(self, size: Size) -> int:
        """A slot that holds the size from here on."""
        if size not in self._sizes:
            self._sizes[size] = self.add(min(max(size, -(2**63)), 2**63 - 1) if isinstance(size, int) else 0)
        if not isinstance(size, int) and size not in self._established:
            self.context[self._sizes[size]] = self.k.value(size)
            self._established[size] = None
        return self._sizes[size]

    def value(self, size: Size) -> Value:
        return self.context[self.slot(size)]

    def refuse_overflow(self, sizes: Iterable[Size]) -> None:
        """End the run if a product in one of these does not fit in a word. Floating point tells."""
        k, largest = self.k, None
        seen: set[Atom] = set()
        for size in dict.fromkeys(sizes):
            for monomial, coefficient in _risky_terms(size, seen):
                if (key := (*monomial, coefficient)) not in self._established:
                    self._established[key] = None
                    factors = (k.value(atom.size).to(FLOAT64) for atom in monomial)
                    estimate = abs(math.prod(factors, start=k.constant(coefficient, FLOAT64)))
                    largest = estimate if largest is None else greater(largest, estimate)
        if largest is not None:
            with k.when(largest > float(_MAX_PRODUCT)):
                fail(self.context, RunOutcome.OVERFLOW, value=largest.bitcast(INT64))


def _risky_terms(size: Size, seen: set[Atom], *, is_inner: bool = False) -> Iterator[tuple[Monomial, int]]:
    """Each atom is entered once: a chain of slices reaches its first size by exponentially many ways."""
    for monomial, coefficient in terms_of(size).items():
        # A lone factor inside a minimum may well be huge: ONNX spells "to the end" as the largest int64.
        is_product = sum(max(-atom.lowest, atom.highest) > 1 for atom in monomial) > is_inner
        if is_product and max(map(abs, bounds(from_terms({monomial: coefficient})))) > _MAX_PRODUCT:
            yield monomial, coefficient
        for atom in monomial:
            if atom not in seen:
                seen.add(atom)
                for operand in atom.operands:
                    yield from _risky_terms(operand, seen, is_inner=True)
