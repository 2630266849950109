"""Values of the kernel language, and the arithmetic on them.

A number or a size that meets a value takes its type, and a scalar that meets a vector fills every lane.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from tensorkiln.dtypes import BOOL, FLOAT32, FLOAT64, UINT8, DType
from tensorkiln.errors import CompilerError
from tensorkiln.kernel.ir import Block, Opcode, Type
from tensorkiln.sizes import Expression

if TYPE_CHECKING:
    from tensorkiln.kernel.builder import Builder


class Value:
    """An instruction and its result. `==` is identity; `equals` compares at run time."""

    __slots__ = ("block", "builder", "detail", "dtype", "lanes", "opcode", "operands", "type")

    def __init__(
        self, builder: Builder, block: Block, opcode: Opcode, type: Type, operands: tuple[Value, ...], detail: Any
    ) -> None:
        self.builder = builder
        self.block = block
        self.opcode = opcode
        self.type = type
        self.dtype, self.lanes, _ = type
        self.operands = operands
        self.detail = detail

    @property
    def number(self) -> float | None:
        """What every lane holds, if that is a constant."""
        return self.detail if self.opcode is Opcode.CONSTANT and not isinstance(self.detail, tuple) else None

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is known only at run time: use `when` or `choose`")

    def __add__(self, other: Operand) -> Value:
        return _binary(Opcode.ADD, self, other)

    def __sub__(self, other: Operand) -> Value:
        return _binary(Opcode.SUBTRACT, self, other)

    def __rsub__(self, other: Operand) -> Value:
        return _binary(Opcode.SUBTRACT, other, self)

    def __mul__(self, other: Operand) -> Value:
        return _binary(Opcode.MULTIPLY, self, other)

    def __truediv__(self, other: Operand) -> Value:
        """For integers, as in C."""
        return _binary(Opcode.DIVIDE, self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return _binary(Opcode.DIVIDE, other, self)

    def __mod__(self, other: Operand) -> Value:
        """For integers, as in C."""
        return _binary(Opcode.REMAINDER, self, other)

    def __and__(self, other: Operand) -> Value:
        return _binary(Opcode.AND, self, other)

    def __or__(self, other: Operand) -> Value:
        return _binary(Opcode.OR, self, other)

    def __xor__(self, other: Operand) -> Value:
        return _binary(Opcode.XOR, self, other)

    __radd__, __rmul__, __rand__, __ror__, __rxor__ = __add__, __mul__, __and__, __or__, __xor__

    def __lshift__(self, other: Operand) -> Value:
        return _binary(Opcode.SHIFT_LEFT, self, other)

    def __rshift__(self, other: Operand) -> Value:
        return _binary(Opcode.SHIFT_RIGHT, self, other)

    def __invert__(self) -> Value:
        return self ^ (-1 if self.dtype.kind == "signed" else self.dtype.highest)

    def __neg__(self) -> Value:
        return self.builder.pure(Opcode.NEGATE, self.type, self)

    def __abs__(self) -> Value:
        return self.builder.pure(Opcode.ABSOLUTE, self.type, self) if self.dtype.lowest < 0 else self

    def __lt__(self, other: Operand) -> Value:
        return _compare("<", self, other)

    def __le__(self, other: Operand) -> Value:
        return _compare("<=", self, other)

    def __gt__(self, other: Operand) -> Value:
        return _compare("<", other, self)

    def __ge__(self, other: Operand) -> Value:
        return _compare("<=", other, self)

    def equals(self, other: Operand) -> Value:
        return _compare("==", self, other)

    def differs(self, other: Operand) -> Value:
        return _compare("!=", self, other)

    def is_nan(self) -> Value:
        return self.differs(self)

    def to(self, dtype: DType) -> Value:
        if dtype is self.dtype:
            return self
        if dtype is BOOL:
            return self.differs(0)
        return self.builder.pure(Opcode.CONVERT, Type(dtype, self.lanes), self)

    def bitcast(self, dtype: DType) -> Value:
        """The same bits as another type. A type of another width changes the number of lanes."""
        if dtype is self.dtype:
            return self
        return self.builder.pure(Opcode.BITCAST, Type(dtype, self.lanes * self.dtype.bits // dtype.bits), self)

    def splat(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        if self.lanes != 1:
            raise CompilerError(f"a value of {self.lanes} lanes met one of {lanes}")
        if self.opcode is Opcode.CONSTANT:
            return self.builder.constant(self.detail, self.dtype, lanes)
        if self.dtype is BOOL and lanes > self.builder.width and self.builder.target.has_masks:
            # LLVM would build so long a predicate bit by bit.
            return self.to(UINT8).splat(lanes).differs(0)
        return self.builder.pure(Opcode.SPLAT, Type(self.dtype, lanes), self)

    def lane(self, lane: int) -> Value:
        return self if self.lanes == 1 else self.builder.pure(Opcode.EXTRACT, Type(self.dtype), self, detail=lane)

    def any(self) -> Value:
        return self if self.lanes == 1 else self.builder.pure(Opcode.ANY, Type(BOOL), self)


Operand: TypeAlias = Value | Expression | float


def unify(*operands: Operand, lanes: int = 1) -> tuple[Value, ...]:
    """Give the operands, of which at least one is a value, the same type and at least that many lanes."""
    model = None
    for operand in operands:
        if isinstance(operand, Value):
            if model is not None and operand.type.dtype is not model.type.dtype:
                raise CompilerError(f"a value of type {model.type} met one of type {operand.type}")
            model, lanes = operand, max(lanes, operand.type.lanes)
    if model is None:
        raise CompilerError("no operand has a type")
    value, dtype = model.builder.value, model.type.dtype
    return tuple([value(operand, dtype).splat(lanes) for operand in operands])


def _binary(opcode: Opcode, left: Operand, right: Operand) -> Value:
    if isinstance(left, Value) and isinstance(right, Value) and left.type == right.type:
        return left.builder.pure(opcode, left.type, left, right)
    a, b = unify(left, right)
    return a.builder.pure(opcode, a.type, a, b)


def _compare(relation: str, left: Operand, right: Operand) -> Value:
    a, b = unify(left, right)
    return a.builder.pure(Opcode.COMPARE, Type(BOOL, a.lanes), a, b, detail=relation)


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    a, b = unify(if_true, if_false, lanes=condition.lanes)
    return a.builder.pure(Opcode.SELECT, a.type, condition, a, b)


def lesser(a: Operand, b: Operand) -> Value:
    """`a if a < b else b`: one instruction, which passes on a NaN in `b` and drops one in `a`."""
    return _binary(Opcode.MINIMUM, a, b)


def greater(a: Operand, b: Operand) -> Value:
    """`a if a > b else b`: one instruction, which passes on a NaN in `b` and drops one in `a`."""
    return _binary(Opcode.MAXIMUM, a, b)


def multiply_add(a: Operand, b: Operand, c: Operand) -> Value:
    x, y, z = unify(a, b, c)
    return x.builder.pure(Opcode.MULTIPLY_ADD, x.type, x, y, z) if x.dtype.is_float else x * y + z


def divide_integers(dividend: Value, divisor: Operand) -> Value:
    """`dividend / divisor`. No CPU divides vectors of integers, but floats with a bit to spare truncate to the same."""
    a, b = unify(dividend, divisor)
    k, dtype = a.builder, a.dtype
    # LLVM multiplies by a constant's reciprocal up to 32 bits. Only AVX-512 converts 64-bit vectors and gains by it.
    if k.target.gpu or a.lanes == 1 or (b.number is not None if dtype.bits < 64 else not k.target.has_masks):
        return a / b
    exact = FLOAT32 if dtype.bits < 32 else FLOAT64
    quotient = (a.to(exact) / b.to(exact)).to(dtype)
    if dtype.bits < 64:
        return quotient
    return k.where_rarely(abs(a).bitcast(dtype.raw) >= 1 << 52, lambda: [a / b], (quotient,))[0]


def sqrt(x: Value) -> Value:
    return x.builder.pure(Opcode.SQUARE_ROOT, x.type, x)


def round_to(x: Value, mode: Literal["floor", "ceil", "trunc", "even"]) -> Value:
    if not x.dtype.is_float:
        return x
    if x.builder.target.has_rounding:
        return x.builder.pure(Opcode.ROUND, x.type, x, detail=mode)
    # From here on floats are whole, so adding this number rounds away the fraction of a smaller one.
    whole_from = 2.0 ** (23 if x.dtype.bits == 32 else 52)
    magnitude = abs(x)
    nearest = where(magnitude < whole_from, magnitude + whole_from - whole_from, magnitude)
    if mode == "trunc":
        nearest = where(nearest > magnitude, nearest - 1, nearest)
    nearest = copy_sign(nearest, x)
    if mode == "floor":
        return where(nearest > x, nearest - 1, nearest)
    return copy_sign(where(nearest < x, nearest + 1, nearest), x) if mode == "ceil" else nearest


def copy_sign(magnitude: Value, sign: Value) -> Value:
    """The float with the magnitude of one and the sign of the other."""
    raw = magnitude.dtype.raw
    top = 1 << (raw.bits - 1)
    return ((magnitude.bitcast(raw) & (top - 1)) | (sign.bitcast(raw) & top)).bitcast(magnitude.dtype)


def shuffle(a: Value, b: Value, lanes: Sequence[int]) -> Value:
    """The given lanes of the two, laid end to end."""
    if len(lanes) == 1:
        return (a, b)[lanes[0] // a.lanes].lane(lanes[0] % a.lanes)
    return a.builder.pure(Opcode.SHUFFLE, Type(a.dtype, len(lanes)), a, b, detail=tuple(lanes))


def pick(vectors: Sequence[Value], lanes: Sequence[int]) -> Value:
    """Like `shuffle`, for any number of vectors of one type."""
    while len(vectors) > 2:
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [shuffle(a, b, range(2 * a.lanes)) for a, b in pairs]
    return shuffle(vectors[0], vectors[-1], lanes)


def fold_lanes(x: Value, combine: Callable[[Value, Value], Value], lanes: int = 1) -> Value:
    """A horizontal reduction: combine all lanes into a scalar, or into so many, by halves."""
    if x.lanes == lanes:
        return x
    half = x.lanes // 2
    folded = fold_lanes(combine(shuffle(x, x, range(half)), shuffle(x, x, range(half, 2 * half))), combine, lanes)
    return combine(folded, x.lane(x.lanes - 1)) if x.lanes % 2 else folded


def fold_each(vectors: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Lane `n` is the horizontal reduction of vector `n`. There are as many vectors as lanes.

    Each round combines neighbours. The first two have most of the work, and stay within four lanes, where shuffles are
    quick.
    """
    lanes = len(vectors)
    run = min(lanes, 4)
    within = [side + start + n for start in range(0, lanes, run) for side in (0, lanes) for n in range(0, run, 2)]
    across = [lane for lane in range(2 * lanes) if not lane & run]
    for number in range(lanes.bit_length() - 1):
        low, apart = (within, 1) if number < 2 else (across, run)
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [combine(shuffle(a, b, low), shuffle(a, b, [lane + apart for lane in low])) for a, b in pairs]
    return vectors[0]


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Transpose a square of vectors, whose side is a power of two."""
    side = len(rows)
    square = list(rows)
    # Every target interleaves within 128 bits in one instruction, and a few rounds of that transpose blocks so wide.
    step = min(side, 128 // rows[0].dtype.bits)
    half = step // 2
    zipped = [lane - lane % step + lane % step // 2 + lane % 2 * side for lane in range(side)]
    for _ in range(half.bit_length()):
        square = [
            shuffle(square[row], square[row + half], [lane + start for lane in zipped])
            for row in range(side)
            if not row & half
            for start in (0, half)
        ]
    while step < side:
        # Swap the off-diagonal blocks of side `step`.
        low = [lane + side - step if lane & step else lane for lane in range(side)]
        high = [lane + side if lane & step else lane + step for lane in range(side)]
        for row in range(side):
            if not row & step:
                a, b = square[row], square[row + step]
                square[row], square[row + step] = shuffle(a, b, low), shuffle(a, b, high)
        step *= 2
    return square
