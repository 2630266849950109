"""A product's operands, prepared in the graph for its microkernel. What is done to a weight happens at compile time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorkiln import ops
from tensorkiln.dtypes import BFLOAT16, FLOAT32, INT8, INT16, UINT8
from tensorkiln.graph import Node, Tensor
from tensorkiln.library.cpu.gemm.balancing import balance
from tensorkiln.library.cpu.gemm.microkernels import MULTIPLY_ADD, NAMES, Microkernel, gains_by_pairs, microkernels_for
from tensorkiln.library.plan import Accessor, Read, as_stored
from tensorkiln.ops.quantized.int16 import quantize_filters
from tensorkiln.ops.quantized.qdq import with_sign
from tensorkiln.ops.views import numbers
from tensorkiln.targets import Target

#: What balancing costs for each row, for each of its inputs and for each of its results, in multiply-adds. It is
#: counted twice, since several tasks may each pack the same rows.
_ROW_COST, _INPUT_COST, _OUTPUT_COST = 5000, 16, 3


class Terms(NamedTuple):
    """What a GEMM reads beside its operands, if its weights are not the model's own."""

    #: For each column: what to add to its sums, and what to multiply them by.
    compensation: Accessor | None = None
    scales: Accessor | None = None
    #: For each step along the depth: what to multiply the rows by.
    factors: Accessor | None = None


@dataclass(frozen=True)
class RightOperand:
    microkernel: Microkernel
    #: As `[..., depth, columns]`.
    matrices: Tensor
    #: By their names in `Terms`.
    terms: dict[str, Tensor] = field(default_factory=dict)

    @staticmethod
    def of(product: Node, matrices: Tensor, microkernel: Microkernel, target: Target) -> RightOperand:
        """Dense fp32 weights take Winograd's inner product in place of plain FMAs, where that is faster."""
        terms = {}
        if (
            matrices.is_constant
            and microkernel is MULTIPLY_ADD
            and matrices.dtype is FLOAT32
            and gains_by_pairs(product)
        ):
            if (faster := balanced_microkernel(target, *numbers(matrices.shape[-2:]))) and (
                balanced := balance(matrices)
            ):
                terms = balanced._asdict()
                return RightOperand(faster, terms.pop("matrices"), terms)
        elif matrices.is_constant and microkernel.right is BFLOAT16:
            matrices = ops.cast(matrices, BFLOAT16)
        elif microkernel.right is INT16 and matrices.dtype.is_float:
            matrices, terms["scales"] = quantize_filters(matrices)
        has_own_pairs = microkernel.adds_pair_products and not matrices.is_constant
        if not has_own_pairs and (compensation := microkernel.compensation(matrices)):
            terms["compensation"] = compensation
        return RightOperand(microkernel, matrices, terms)

    @property
    def reads(self) -> list[Read]:
        return list(map(Read, self.terms.values()))

    def bind(self, accessors: Sequence[Accessor]) -> Terms:
        """Given one for each of the `reads`."""
        return Terms(**dict(zip(self.terms, accessors, strict=True)))


def balanced_microkernel(target: Target, depth: int, columns: int) -> Microkernel | None:
    """For fp32 weights of that shape, if the target has one that would pay for balancing."""
    cost = _ROW_COST + _INPUT_COST * depth + _OUTPUT_COST * columns
    return next(
        (each for each in microkernels_for(target, FLOAT32) if depth * columns * (1 - 1 / each.rate) > cost), None
    )


def left_operand(x: Tensor, microkernel: Microkernel) -> Tensor:
    """uint8 is converted by whatever makes it. Floats are read as they are stored."""
    if x.dtype is not UINT8:
        return as_stored(x)
    return with_sign(x, INT8) if microkernel.left is INT8 else ops.cast(x, microkernel.left)


def label(microkernel: Microkernel, kind: str) -> str:
    """The kind of a dispatch, which names its arithmetic unless that is float."""
    return f"{NAMES[microkernel.right]} {kind}" if microkernel.right in NAMES else kind
