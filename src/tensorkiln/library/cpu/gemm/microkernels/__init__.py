"""GEMM microkernels: one protocol, its implementations for each instruction set, and the K loop that they share."""

from tensorkiln.library.cpu.gemm.microkernels.bytes import look_up_bytes
from tensorkiln.library.cpu.gemm.microkernels.k_loop import ADD_AT_THE_END, GO_ON, each_height, microkernel, take_steps
from tensorkiln.library.cpu.gemm.microkernels.protocol import (
    CACHE_LINE,
    MULTIPLY_ADD,
    CodeDot,
    Microkernel,
    RegisterTile,
)
from tensorkiln.library.cpu.gemm.microkernels.selection import (
    NAMES,
    can_saturate,
    choose_tile,
    code_dot,
    fp32_rate,
    gains_by_pairs,
    microkernel_of,
    microkernels_for,
    rates_of,
)

__all__ = [
    "ADD_AT_THE_END",
    "CACHE_LINE",
    "GO_ON",
    "MULTIPLY_ADD",
    "NAMES",
    "CodeDot",
    "Microkernel",
    "RegisterTile",
    "can_saturate",
    "choose_tile",
    "code_dot",
    "each_height",
    "fp32_rate",
    "gains_by_pairs",
    "look_up_bytes",
    "microkernel",
    "microkernel_of",
    "microkernels_for",
    "rates_of",
    "take_steps",
]
