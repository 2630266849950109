"""Dynamo and AOTAutograd, as a back end meets them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._dynamo import convert_frame, exc, mark_static, maybe_mark_dynamic
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import Node

__all__ = [
    "aot_autograd",
    "convert_frame",
    "exc",
    "mark_static",
    "maybe_mark_dynamic",
    "min_cut_rematerialization_partition",
]


def source_of(placeholder: Node) -> str:
    """The Python expression that gives an input of Dynamo's graph. It is empty if there is none."""
    source = getattr(placeholder, "_dynamo_source", None)
    return str(source.name) if source else ""


def is_buffer(placeholder: Node) -> bool:
    return "._buffers[" in source_of(placeholder)


def boxed(function: Callable[..., Any]) -> Callable[[list[Any]], Any]:
    """The function in AOTAutograd's calling convention, which passes one list."""

    def call(arguments: list[Any]) -> Any:
        return function(*arguments)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call
