"""The steps that a product can be made of. An instruction set's integer dot product is one entry here.

A step takes `depth` neighbouring elements of a row, as one word that goes to every lane, and as many elements of each
lane's column, which a panel holds side by side. Every step is exact. x86's `pmaddubsw` saturates, so it serves only
for weights that are too small to make it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import HALVES, INT8, INT16, INT32, UINT8, DType
from tensorkiln.graph import Node, Tensor
from tensorkiln.kernel import Opcode, Pointer, Type, Value, multiply_add
from tensorkiln.ops.quantization import with_sign
from tensorkiln.ops.quantized_products import LARGEST_SAFE_PAIR, IntegerConv, IntegerMatMul
from tensorkiln.targets import Target


@dataclass(frozen=True)
class Dot:
    name: str
    #: `add(row, columns, sums)`, on whole registers.
    add: Callable[[Value, Value, Value], Value]
    #: What a left operand of uint8 is converted to. With None, both operands are of the sums' own type.
    left: DType | None = None
    #: If it takes several instructions: the registers for their results, and as many for each vector of the panel.
    spares: int = 0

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


def _intrinsic(name: str, result: Type, *operands: Value) -> Value:
    return operands[0].builder.pure(Opcode.INTRINSIC, result, *operands, detail=f"llvm.{name}")


def _add_quads_x86(row: Value, columns: Value, sums: Value) -> Value:
    name = f"x86.avx512.vpdpbusd.{32 * sums.lanes}"
    return _intrinsic(name, sums.type, sums, row.bitcast(UINT8), columns.bitcast(INT8))


def _add_quads_arm(row: Value, columns: Value, sums: Value) -> Value:
    return _intrinsic("aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, row.bitcast(INT8), columns.bitcast(INT8))


def _multiply_pairs_x86(a: Value, b: Value) -> Value:
    name = {8: "sse2.pmadd.wd", 16: "avx2.pmadd.wd", 32: "avx512.pmaddw.d.512"}[a.lanes]
    return _intrinsic(f"x86.{name}", Type(INT32, a.lanes // 2), a, b)


def _add_pairs_x86(row: Value, columns: Value, sums: Value) -> Value:
    return sums + _multiply_pairs_x86(row.bitcast(INT16), columns.bitcast(INT8).to(INT16))


def _add_small_quads_x86(row: Value, columns: Value, sums: Value) -> Value:
    name = {8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}[sums.lanes]
    pairs = _intrinsic(f"x86.{name}", Type(INT16, 2 * sums.lanes), row.bitcast(UINT8), columns.bitcast(INT8))
    return sums + _multiply_pairs_x86(pairs, sums.builder.constant(1, INT16, pairs.lanes))


def _add_pairs(row: Value, columns: Value, sums: Value) -> Value:
    """In a form that becomes widening multiply-adds, on a target that has them."""
    first = row.to(INT16).to(INT32) * ((columns << 8) >> 8).to(INT32)
    second = (row >> 16).to(INT16).to(INT32) * (columns >> 8).to(INT32)
    return sums + first + second


MULTIPLY_ADD = Dot("multiply", multiply_add)
_QUADS = {"vnni": Dot("vnni", _add_quads_x86, UINT8), "dotprod": Dot("sdot", _add_quads_arm, INT8)}
_PAIRS_X86 = Dot("pmaddwd", _add_pairs_x86, INT16, spares=1)
_PAIRS = Dot("pairs", _add_pairs, INT16, spares=2)
_SMALL_QUADS_X86 = Dot("pmaddubsw", _add_small_quads_x86, UINT8, spares=1)


def _cannot_saturate(weights: Tensor, axis: int) -> bool:
    """Whether each pair of neighbours along the depth is small enough for `pmaddubsw`, whatever it is multiplied by."""
    if not weights.is_constant:
        return False
    levels = np.moveaxis(ops.value_of(weights), axis, 0)
    pairs = levels[:-1:2].astype(np.int16) + levels[1::2]
    return bool(np.abs(pairs).max(initial=0) <= LARGEST_SAFE_PAIR)


def integer_dot(target: Target, weights: Tensor, depth_axis: int) -> Dot:
    if target.integer_dot:
        return _QUADS[target.integer_dot]
    if "+avx2" in target.features and _cannot_saturate(weights, depth_axis):
        return _SMALL_QUADS_X86
    return _PAIRS_X86 if target.architecture == "x86-64" else _PAIRS


def dot_for(node: Node, target: Target) -> Dot:
    if not isinstance(node.operator, IntegerMatMul | IntegerConv):
        return MULTIPLY_ADD
    return integer_dot(target, node.inputs[1], 1 if isinstance(node.operator, IntegerConv) else -2)
