"""A product's operands, prepared in the graph for its microkernel. What is done to a weight happens at compile time."""

from __future__ import annotations

from tensorkiln import ops
from tensorkiln.dtypes import BFLOAT16, INT8, UINT8
from tensorkiln.graph import Tensor
from tensorkiln.library.cpu.gemm.microkernels import MULTIPLY_ADD, NAMES, Microkernel
from tensorkiln.library.plan import as_stored
from tensorkiln.ops.quantized.qdq import with_sign


def left_operand(x: Tensor, microkernel: Microkernel) -> Tensor:
    """uint8 is converted by whatever makes it. Floats are read as they are stored."""
    if x.dtype is not UINT8:
        return as_stored(x)
    return with_sign(x, INT8) if microkernel.left is INT8 else ops.cast(x, microkernel.left)


def right_operand(x: Tensor, microkernel: Microkernel) -> Tensor:
    return ops.cast(as_stored(x), BFLOAT16) if microkernel.right is BFLOAT16 and x.is_constant else as_stored(x)


def label(microkernel: Microkernel, kind: str) -> str:
    """The kind of a dispatch, which names its arithmetic unless that is plain."""
    return kind if microkernel is MULTIPLY_ADD else f"{NAMES[microkernel.right]} {kind}"
