"""The steps that a product can be made of. An instruction set's integer dot product is one entry here.

A step takes `depth` neighbouring elements of a row, as one word that goes to every lane, and as many elements of each
lane's column, which a panel holds side by side. Every step is exact: x86's `pmaddubsw` saturates, and so has none.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tensorkiln import ops
from tensorkiln.dtypes import HALVES, INT8, INT16, INT32, UINT8, DType
from tensorkiln.graph import Node, Tensor
from tensorkiln.kernel import Opcode, Pointer, Value, multiply_add
from tensorkiln.ops.quantization import with_sign
from tensorkiln.ops.quantized_products import IntegerConv, IntegerMatMul
from tensorkiln.targets import Target


@dataclass(frozen=True)
class Dot:
    name: str
    #: `add(row, columns, sums)`, on whole registers.
    add: Callable[[Value, Value, Value], Value]
    #: What a left operand of uint8 is converted to. With None, both operands are of the sums' own type.
    left: DType | None = None

    @property
    def depth(self) -> int:
        return INT32.itemsize // self.left.itemsize if self.left else 1

    def convert(self, left: Tensor) -> Tensor:
        """The left operand as the step reads it. The conversion fuses behind whatever makes the operand."""
        if left.dtype in HALVES:
            return left
        return with_sign(left, INT8) if self.left is INT8 else ops.cast(left, self.left or left.dtype.computed)

    def shortfalls(self, matrices: Tensor) -> list[Tensor]:
        """What `convert` takes away from the sums of each column, if it takes anything."""
        if self.left is not INT8:
            return []
        return [ops.multiply(ops.reduce("add", ops.cast(matrices, INT32), [-2]), -INT8.lowest)]

    def words(self, panel: Pointer) -> Pointer:
        """A panel as one element for each step and column."""
        return panel.as_type(DType.of(f"int{8 * self.depth}")) if self.left else panel

    def label(self, kind: str) -> str:
        return f"int8 {kind}" if self.left else kind


def _intrinsic(name: str, sums: Value, *operands: Value) -> Value:
    return sums.builder.pure(Opcode.INTRINSIC, sums.type, *operands, detail=f"llvm.{name}")


def _add_quads_x86(row: Value, columns: Value, sums: Value) -> Value:
    return _intrinsic(f"x86.avx512.vpdpbusd.{32 * sums.lanes}", sums, sums, row.bitcast(UINT8), columns.bitcast(INT8))


def _add_quads_arm(row: Value, columns: Value, sums: Value) -> Value:
    return _intrinsic("aarch64.neon.sdot.v4i32.v16i8", sums, sums, row.bitcast(INT8), columns.bitcast(INT8))


def _add_pairs_x86(row: Value, columns: Value, sums: Value) -> Value:
    name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[sums.lanes]
    return sums + _intrinsic(f"x86.{name}", sums, row.bitcast(INT16), columns.bitcast(INT8).to(INT16))


def _add_pairs(row: Value, columns: Value, sums: Value) -> Value:
    """In a form that becomes widening multiply-adds, on a target that has them."""
    first = row.to(INT16).to(INT32) * ((columns << 8) >> 8).to(INT32)
    second = (row >> 16).to(INT16).to(INT32) * (columns >> 8).to(INT32)
    return sums + first + second


MULTIPLY_ADD = Dot("multiply", multiply_add)
_QUADS = {"vnni": Dot("vnni", _add_quads_x86, UINT8), "dotprod": Dot("sdot", _add_quads_arm, INT8)}
_PAIRS_X86 = Dot("pmaddwd", _add_pairs_x86, INT16)
_PAIRS = Dot("pairs", _add_pairs, INT16)


def integer_dot(target: Target) -> Dot:
    if target.integer_dot:
        return _QUADS[target.integer_dot]
    return _PAIRS_X86 if target.architecture == "x86-64" else _PAIRS


def dot_for(node: Node, target: Target) -> Dot:
    return integer_dot(target) if isinstance(node.operator, IntegerMatMul | IntegerConv) else MULTIPLY_ADD
