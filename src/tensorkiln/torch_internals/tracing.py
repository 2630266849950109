"""Fake tensors, functionalisation, decompositions and symbolic numbers."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._decomp.decompositions import upsample_compute_output_size
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
    unset_fake_temporarily,
)
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.export import ExportedProgram
from torch.utils._sympy.printers import PythonPrinter

__all__ = [
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "FakeTensor",
    "FakeTensorMode",
    "FunctionalTensorMode",
    "PythonPrinter",
    "UnsupportedOperatorException",
    "core_aten_decompositions",
    "detect_fake_mode",
    "dispatch_functionalize",
    "enable_python_dispatcher",
    "get_decompositions",
    "unset_fake_temporarily",
    "upsample_compute_output_size",
]

sym_log2 = vars(torch)["_sym_log2"]


def original_expression(number: Any) -> Any:
    """Of a symbolic number, before the replacements that its environment has learnt since."""
    return number.node._expr


def guards_source_of(program: ExportedProgram) -> list[str]:
    return program._guards_code


def without_guards_source(program: ExportedProgram) -> ExportedProgram:
    unguarded = copy.copy(program)
    unguarded._guards_code = []
    return unguarded


@contextmanager
def quiet_fake_tensor_log() -> Iterator[None]:
    """PyTorch prints a traceback for each operator that refuses its arguments, before it raises the error."""
    was_disabled, fake_tensor.log.disabled = fake_tensor.log.disabled, True
    try:
        yield
    finally:
        fake_tensor.log.disabled = was_disabled
