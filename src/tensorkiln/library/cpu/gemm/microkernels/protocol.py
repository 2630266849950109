"""The microkernel protocol, and the register tile that a microkernel accumulates.

A microkernel keeps a tile of the result in registers and adds one outer product to it for each step along K, which is
called the depth here (Goto and van de Geijn, "Anatomy of High-Performance Matrix Multiplication", ACM TOMS, 2008; Van
Zee and van de Geijn, "BLIS", ACM TOMS, 2015).

A step reads one *word* of each row and of each column: one element, or as many neighbours along the depth as an
instruction multiplies at once. A row is its words in order. A panel is, for each step, the words of its columns.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeAlias

from tensorkiln.dtypes import FLOAT32, INT32, DType
from tensorkiln.graph import Tensor
from tensorkiln.kernel import Builder, KernelBuilder, Opcode, Pointer, Type, Value, Variable, multiply_add
from tensorkiln.sizes import Size
from tensorkiln.targets import Target

CACHE_LINE = 64

Accumulators: TypeAlias = list[list[Variable]]
#: `add(row, columns, sums)`: one multiply-accumulate, on whole registers.
Add: TypeAlias = Callable[[Value, Value, Value], Value]


class TileShape(NamedTuple):
    rows: int
    vectors: int
    #: The share of the peak rate that its ratio of loads to arithmetic allows.
    efficiency: float = 1


class CodeDot(NamedTuple):
    """How a word of int8, each within ±127, is multiplied by words of a block format's codes. All values are int32."""

    add: Add
    #: The height of the tile, which is two vectors wide. Unpacking the codes takes registers too.
    rows: int
    #: Whether codes of eight bits must be int8, and not uint8.
    is_signed: bool = False
    #: If `add` keeps pairs of int16: for how many steps those cannot overflow, and what makes int32 of them.
    run: int | None = None
    widen: Callable[[Value], Value] | None = None
    #: How many words of a row are loaded at once, if the instruction can pick one from a register.
    words: int = 1


@dataclass(frozen=True)
class Microkernel(ABC):
    """How one instruction set multiplies one pair of types. Every integer step is exact."""

    name: str
    left: DType
    right: DType
    #: The elements in a word.
    word: int
    #: How many times as fast as with the same target's FMAs a large GEMM runs.
    rate: float

    #: The steps that `accumulate` likes to take at once. K blocks start at multiples of it.
    span: ClassVar[int] = 1
    #: Tiles are built for heights that are multiples of this.
    row_multiple: ClassVar[int] = 1
    #: Whether rows must be packed, evenly spaced and with zeros up to whole spans. If not, each may lie anywhere.
    packs_rows: ClassVar[bool] = False
    #: Whether each sum is too large by the `pair_products` of its row.
    adds_pair_products: ClassVar[bool] = False

    @property
    def sums(self) -> DType:
        return FLOAT32 if self.left.is_float else INT32

    def unrolls(self, target: Target) -> bool:
        """Whether LLVM keeps the tile in registers if several steps are unrolled."""
        return False

    @abstractmethod
    def shapes(self, target: Target) -> Sequence[TileShape]:
        """The tiles that fit the registers."""

    def compensation(self, matrices: Tensor) -> Tensor | None:
        """What to add to each column's sums, as `[..., 1, columns]`."""
        return None

    def code_dot(self, target: Target, bits: int) -> CodeDot | None:
        """For codes of so many bits, if it suits sums that are scaled every few steps."""
        return None

    @contextmanager
    def configured(self, k: KernelBuilder) -> Iterator[None]:
        """Set up the thread that runs a task, for as long as it does."""
        yield

    def zeros(self, k: Builder, tile: RegisterTile) -> Accumulators:
        return tile.zeros(k)

    def load(self, k: Builder, tile: RegisterTile, sums: Accumulators, memory: Pointer, stride: Size) -> None:
        tile.load(sums, memory, stride)

    def store(self, k: Builder, tile: RegisterTile, sums: Accumulators, memory: Pointer, stride: Size) -> None:
        tile.store(sums, memory, stride)

    @abstractmethod
    def accumulate(
        self, k: Builder, tile: RegisterTile, sums: Accumulators, rows: Sequence[Pointer], panel: Pointer, steps: int
    ) -> None:
        """Take one step, or `span` of them, from the words that these point to."""


@dataclass(frozen=True)
class Dot(Microkernel):
    """Broadcasts a word of a row, and multiplies it by a vector of a panel: by an FMA, or by a dot product."""

    add: Add
    #: If that takes several instructions: their temporary registers, and as many again for each vector of the panel.
    temporaries: int = 0

    def unrolls(self, target: Target) -> bool:
        # LLVM regroups steps that take several instructions, and on AArch64 it hoists their loads.
        return target.architecture == "x86-64" and target.has_fma and not self.temporaries

    def shapes(self, target: Target) -> Sequence[TileShape]:
        # Each row takes a general register for its address, which is why tiles of few vectors are no taller.
        if target.vector_registers >= 32:
            shapes = [(6, 4, 1.0), (8, 3, 0.99), (8, 2, 0.92), (8, 1, 0.65)]
        elif target.has_fma:
            shapes = [(4, 3, 1.0), (6, 2, 0.98), (8, 1, 0.65)]
        else:  # Each product needs a register on its way to the sum.
            shapes = [(6, 2, 1.0), (3, 3, 0.9), (8, 1, 0.65)]
        spare = self.temporaries
        return [TileShape(*each) for each in shapes if (each[0] + spare) * each[1] + spare < target.vector_registers]

    def accumulate(
        self, k: Builder, tile: RegisterTile, sums: Accumulators, rows: Sequence[Pointer], panel: Pointer, steps: int
    ) -> None:
        tile.step(sums, lambda row: rows[row][0], lambda vector: panel.load(vector * tile.lanes, tile.lanes), self.add)


#: It serves any type of 32 bits or 64, which is then the tile's.
MULTIPLY_ADD = Dot("multiply", FLOAT32, FLOAT32, 1, 1, multiply_add)


@dataclass(frozen=True)
class RegisterTile:
    """`rows` by `vectors` accumulators: MR by NR, in BLIS's terms. A step broadcasts a row's element to each vector."""

    dtype: DType
    lanes: int
    rows: int
    vectors: int
    microkernel: Microkernel = MULTIPLY_ADD

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def left(self) -> DType:
        return self.dtype if self.microkernel is MULTIPLY_ADD else self.microkernel.left

    def word_of(self, dtype: DType) -> DType:
        """The type of a word of such elements."""
        return dtype if self.microkernel.word == 1 else DType.of(f"int{dtype.bits * self.microkernel.word}")

    def words(self, elements: Pointer) -> Pointer:
        return elements if self.microkernel.word == 1 else elements.as_type(self.word_of(elements.dtype))

    def cells(self) -> Iterator[tuple[int, int]]:
        return ((row, vector) for row in range(self.rows) for vector in range(self.vectors))

    def zeros(self, k: Builder) -> Accumulators:
        return [[k.variable(0, self.dtype, lanes=self.lanes) for _ in range(self.vectors)] for _ in range(self.rows)]

    def load(self, sums: Accumulators, memory: Pointer, stride: Size) -> None:
        for row, vector in self.cells():
            sums[row][vector].set(memory.load(row * stride + vector * self.lanes, self.lanes))

    def store(self, sums: Accumulators, memory: Pointer, stride: Size) -> None:
        for row, vector in self.cells():
            memory.store(row * stride + vector * self.lanes, sums[row][vector].get())

    def step(
        self,
        sums: Accumulators,
        load_left: Callable[[int], Value],
        load_right: Callable[[int], Value],
        add: Add = multiply_add,
    ) -> None:
        """Add one outer product. The loaders hide the layout, so matmul, conv and attention share this."""
        right = [load_right(vector) for vector in range(self.vectors)]
        for row, row_sums in enumerate(sums):
            left = load_left(row).splat(self.lanes)
            for total, vector in zip(row_sums, right, strict=True):
                total.set(add(left, vector, total.get()))

    def multiply(
        self, k: Builder, depth: Size, load_left: Callable[..., Value], load_right: Callable[..., Value]
    ) -> Accumulators:
        """The whole K loop in FMAs, over `load_left(row, step)` and `load_right(step, vector)`."""
        sums = self.zeros(k)
        for step in k.loop(depth):
            self.step(sums, lambda row: load_left(row, step), lambda vector: load_right(step, vector))
        return sums


def steps_in_int16(bits: int) -> int:
    """For codes of so many bits, a power of two of steps whose pairs of products an int16 can sum."""
    return 1 << max(7 - bits, 0)


def intrinsic(name: str, result: Type, *operands: Value) -> Value:
    return operands[0].builder.pure(Opcode.INTRINSIC, result, *operands, detail=f"llvm.{name}")
