"""The loop IR, and the language in which both generated and tuned kernels are written. Start at `builder`."""

from tensorkiln.kernel.builder import Builder
from tensorkiln.kernel.dispatch import KernelBuilder
from tensorkiln.kernel.ir import (
    ADDRESS,
    ENTROPY,
    INDEX,
    MAX_ACCESS_BYTES,
    STATUS,
    THREADS,
    Buffer,
    Function,
    Kernel,
    Opcode,
    Type,
)
from tensorkiln.kernel.memory import Pointer, Variable
from tensorkiln.kernel.values import (
    Value,
    copy_sign,
    divide_integers,
    fold_lanes,
    greater,
    lesser,
    multiply_add,
    pick,
    round_to,
    shuffle,
    sqrt,
    transpose,
    where,
)

__all__ = [
    "ADDRESS",
    "ENTROPY",
    "INDEX",
    "MAX_ACCESS_BYTES",
    "STATUS",
    "THREADS",
    "Buffer",
    "Builder",
    "Function",
    "Kernel",
    "KernelBuilder",
    "Opcode",
    "Pointer",
    "Type",
    "Value",
    "Variable",
    "copy_sign",
    "divide_integers",
    "fold_lanes",
    "greater",
    "lesser",
    "multiply_add",
    "pick",
    "round_to",
    "shuffle",
    "sqrt",
    "transpose",
    "where",
]
