"""Dynamo and AOTAutograd, as a back end meets them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import convert_frame, exc, mark_static, maybe_mark_dynamic
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.pgo import auto_dynamic
from torch._dynamo.variables import builder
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

#: Raised through a back end, these tell Dynamo to trace the frame again, or to leave it.
DYNAMO_SIGNALS = (exc.RestartAnalysis, exc.SkipFrame)
_PLAIN_EFFECTS = (
    operator.setitem,
    torch._assert_async,
    torch._check,
    torch._C._log_api_usage_once,
    torch._C._set_grad_enabled,
    torch.amp.autocast_mode._enter_autocast,
    torch.amp.autocast_mode._exit_autocast,
    torch.ops.aten._assert_scalar.default,
)


def is_plain_effect(node: Node) -> bool:
    """For a node of Dynamo's that gives nothing: whether it sets no mode but those of gradients and autocast."""
    return node.op != "call_function" or node.target in _PLAIN_EFFECTS


def presume_dynamic(backend: str, varying_axis: Callable[[torch.Tensor], int | None]) -> None:
    """When Dynamo traces for that back end, it treats this axis of an input as if its size had changed before.

    So `dynamic=False` and `mark_static` still prevail, and code that needs a fixed size still gets one.
    """
    record = builder.record_automatic_dynamic

    def recording(tx: Any, name: str, e: torch.Tensor) -> Any:
        seen = record(tx, name, e)
        is_ours = getattr(tx.output.compiler_fn, "__name__", None) == backend
        if is_ours and isinstance(seen.size, tuple) and (axis := varying_axis(e)) is not None:
            seen.size = (*seen.size[:axis], auto_dynamic, *seen.size[axis + 1 :])
        return seen

    builder.record_automatic_dynamic = recording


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
