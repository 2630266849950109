"""Pointers and variables: the parts of the kernel language that hold state."""

from __future__ import annotations

from typing import Literal

from tensorkiln.dtypes import BOOL, INT32, UINT8, DType
from tensorkiln.errors import CompilerError
from tensorkiln.kernel import conversions
from tensorkiln.kernel.interleaving import load_interleaved
from tensorkiln.kernel.ir import ADDRESS, INDEX, Opcode, Type
from tensorkiln.kernel.values import Operand, Value, shuffle, where
from tensorkiln.sizes import Size, bounds, equals, evaluate, recombine, split_linear, substitute, symbols_of
from tensorkiln.sizes.polynomial import from_terms, terms_of


class Variable:
    """A mutable value. Under a mask that is newer than the variable, lanes outside it keep what they had."""

    def __init__(self, initial: Value) -> None:
        self._builder = initial.builder
        self._mask = self._builder.mask
        self._cell = self._builder.effect(Opcode.VARIABLE, initial.type)
        self.set(initial)

    def get(self) -> Value:
        return self._builder.effect(Opcode.READ, self._cell.type, self._cell)

    def set(self, operand: Operand) -> None:
        k, cell = self._builder, self._cell
        value = k.value(operand, cell.dtype).splat(cell.lanes)
        if value.type != cell.type:
            raise CompilerError(f"a variable of type {cell.type} was given a value of type {value.type}")
        if k.mask is not None and k.mask is not self._mask and cell.lanes > 1:
            value = where(k.mask, value, self.get())
        k.effect(Opcode.WRITE, None, cell, value)


class Pointer:
    """Elements in memory. A load upcasts a storage type, and a store downcasts to it."""

    def __init__(self, base: Value, dtype: DType, offset: Size = 0) -> None:
        self._builder = base.builder
        self._base = base
        self._offset = offset
        self.dtype = dtype

    def __add__(self, offset: Size) -> Pointer:
        return Pointer(self._base, self.dtype, self._offset + offset)

    def distance_from(self, other: Pointer) -> Size | None:
        """In elements, if both point into the same memory."""
        return self._offset - other._offset if self._base is other._base else None

    def as_type(self, dtype: DType) -> Pointer:
        """The same bytes as elements of another type. On a GPU they must start where a vector could."""
        return Pointer(self.address, dtype)

    @property
    def raw(self) -> Pointer:
        """The same elements as unsigned integers, which are neither upcast nor downcast."""
        return Pointer(self._base, self.dtype.raw, self._offset)

    @property
    def is_whole_vector(self) -> bool:
        """Whether the current lanes' elements lie side by side, and are aligned as a whole."""
        return self._analyze(0)[1] == 1 and bool(self._is_aligned(0, self._builder.lanes))

    @property
    def address(self) -> Value:
        return self._address(self._offset)

    @property
    def integer(self) -> Value:
        """The address as an int64, which can be stored."""
        return self._builder.pure(Opcode.BITCAST, INDEX, self.address)

    def __getitem__(self, offset: Size) -> Value:
        k = self._builder
        start, stride, offsets = self._analyze(offset)

        def gather() -> Value:
            assert offsets is not None
            is_known = offsets.opcode is Opcode.CONSTANT and isinstance(offsets.detail, tuple)
            if is_known and (held := load_interleaved(start, offsets.detail, self._held(1).dtype)) is not None:
                return held
            return k.effect(Opcode.GATHER, self._held(k.lanes), start, offsets, *self._mask())

        def scalar() -> Value:
            return k.effect(Opcode.LOAD, self._held(1), start)

        def vector() -> Value:
            is_aligned = self._is_aligned(offset, k.lanes)
            return k.effect(Opcode.LOAD, self._held(k.lanes), start, *self._mask(), detail=is_aligned)

        if offsets is None:
            return self._upcast(k.choose(stride, vector, scalar))
        return self._upcast(gather() if k.target.gpu else k.choose(equals(stride, 1), vector, gather))

    def __setitem__(self, offset: Size, operand: Operand) -> None:
        k = self._builder
        value = self._downcast(operand)
        start, stride, offsets = self._analyze(offset)
        if stride == 1 and isinstance(k.active, int) and not (k.target.has_masks or k.target.gpu):
            self._store_first(k.active, start, value.splat(k.lanes))
        elif stride == 1:
            is_aligned = self._is_aligned(offset, k.lanes)
            k.effect(Opcode.STORE, None, start, value.splat(k.lanes), *self._mask(), detail=is_aligned)
        elif offsets is None and stride == 0 and value.lanes == 1:
            k.effect(Opcode.STORE, None, start, value)
        else:
            offsets = self._strided(stride) if offsets is None else offsets
            k.effect(Opcode.SCATTER, None, start, offsets, value.splat(k.lanes), *self._mask())

    def load(self, offset: Size, lanes: int) -> Value:
        """Neighbouring elements, whatever the current lanes and mask are."""
        address, is_aligned = (self + offset).address, self._is_aligned(offset, lanes)
        return self._upcast(self._builder.effect(Opcode.LOAD, self._held(lanes), address, detail=is_aligned))

    def store(self, offset: Size, value: Value) -> None:
        """Write all the value's lanes side by side, whatever the current lanes and mask are."""
        address, is_aligned = (self + offset).address, self._is_aligned(offset, value.lanes)
        self._builder.effect(Opcode.STORE, None, address, self._downcast(value), detail=is_aligned)

    def prefetch(self, offset: Size, level: Literal[1, 2]) -> None:
        """Start to fetch what the first lane points to. That may lie anywhere."""
        self._builder.effect(Opcode.PREFETCH, None, self._analyze(offset)[0], detail=level)

    def atomic(
        self, action: Literal["load", "store", "add", "exchange", "compare_exchange"], *values: Operand
    ) -> Value:
        """Act on the first element. Gives what it held before; "compare_exchange" takes the old value and the new."""
        k = self._builder
        result = None if action == "store" else Type(self.dtype)
        return k.effect(Opcode.ATOMIC, result, self.address, *(k.value(v, self.dtype) for v in values), detail=action)

    def _store_first(self, count: int, start: Value, value: Value) -> None:
        """In plain pieces, since a masked store takes tens of cycles on many CPUs that have no predicate registers."""
        done = 0
        while done < count:
            piece = shuffle(value, value, range(done, done + (1 << (count - done).bit_length() - 1)))
            self._builder.effect(Opcode.STORE, None, Pointer(start, self.dtype, done).address, piece)
            done += piece.lanes

    def _analyze(self, offset: Size) -> tuple[Value, Size, Value | None]:
        """Where lane 0 points, and then either a stride that is 0 or 1, or each lane's own offset from there."""
        k = self._builder
        offset = k.indices.expand(self._offset + offset)
        if not k.indices.varies(offset):
            return self._address(offset), 0, None
        assert k.lane is not None
        offset = substitute(offset, k.indices.assumed) if k.indices.assumed else offset
        stride, start = split_linear(offset, k.lane)
        if k.indices.varies(stride) or k.indices.varies(start):
            offset = recombine(offset)
            stride, start = split_linear(offset, k.lane)
        if k.indices.varies(stride) or k.indices.varies(start):
            varying = from_terms(
                {m: c for m, c in terms_of(offset).items() if any(k.indices.varies(a.size) for a in m)}
            )
            lowest, highest = bounds(varying)
            fits = INT32.lowest <= lowest and highest <= INT32.highest
            if fits and symbols_of(varying) == {k.lane}:
                known = tuple(evaluate(varying, {k.lane: lane}) for lane in range(k.lanes))
                if known == tuple(range(known[0], known[0] + k.lanes)):
                    return self._address(offset - varying + known[0]), 1, None
                return self._address(offset - varying), 0, k.constant(known, INT32)
            return self._address(offset - varying), 0, k.value(varying, INT32 if fits else k.indices.dtype)
        lowest, highest = bounds(stride)
        return self._address(start), stride, None if lowest >= 0 and highest <= 1 else self._strided(stride)

    def _is_aligned(self, offset: Size, lanes: int) -> bool | None:
        """Only a GPU cares, and there every buffer is aligned."""
        k = self._builder
        if lanes == 1 or not k.target.gpu:
            return None
        start = k.indices.expand(self._offset + offset)
        start = split_linear(start, k.lane)[1] if k.lane else start
        return all(coefficient % lanes == 0 for coefficient in terms_of(start).values()) or None

    def _strided(self, stride: Size) -> Value:
        k = self._builder
        if isinstance(stride, int) and abs(stride) * k.lanes <= INT32.highest:
            return k.constant(tuple(lane * stride for lane in range(k.lanes)), INT32)
        return k.constant(tuple(range(k.lanes)), k.indices.dtype) * stride

    def _address(self, offset: Size) -> Value:
        k, address = self._builder, self._base
        constant = terms_of(offset).get((), 0)
        # The constant goes last, where it becomes the instruction's displacement.
        for part in (offset - constant, constant):
            if part != 0:
                steps = k.value(part, k.indices.dtype)
                address = k.pure(Opcode.OFFSET, ADDRESS, address, steps, detail=self.dtype.itemsize)
        return address

    def _mask(self) -> tuple[Value, ...]:
        return () if self._builder.mask is None else (self._builder.mask,)

    def _held(self, lanes: int) -> Type:
        return Type(self.dtype.raw if self.dtype.is_storage or self.dtype is BOOL else self.dtype, lanes)

    def _upcast(self, held: Value) -> Value:
        return conversions.upcast(held, self.dtype) if self.dtype.is_storage else held.to(self.dtype)

    def _downcast(self, operand: Operand) -> Value:
        value = self._builder.value(operand, self.dtype.computed)
        if value.dtype is not self.dtype.computed:
            raise CompilerError(f"a value of type {value.type} was stored as {self.dtype}")
        return (
            conversions.downcast(value, self.dtype)
            if self.dtype.is_storage
            else value.to(UINT8)
            if self.dtype is BOOL
            else value
        )
