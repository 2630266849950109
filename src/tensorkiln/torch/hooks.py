"""Execution hooks. Every call from PyTorch into compiled code passes here, for `profile` and `trace` to see."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tensorkiln.api.model import Model
from tensorkiln.errors import InputError
from tensorkiln.frontends.torch.checks import as_in_eager
from tensorkiln.runtime.opencl.device import Device
from tensorkiln.runtime.opencl.runner import AnyProvider


class ExecutionHook:
    def before_call(self, model: Model, feeds: dict[str, Any], operator: object) -> None:
        """`operator` is the eager operator on "ocl". It is None for a graph, whose nodes have their own names."""

    def after_compiling(self, seconds: float) -> None:
        pass

    def after_transfer(self, is_upload: bool, nbytes: int, seconds: float) -> None:
        pass


#: For the whole process, since autograd may run a backward pass on a thread of its own.
hooks: list[ExecutionHook] = []


def execute(
    model: Model,
    inputs: Sequence[Any],
    provider: AnyProvider | None = None,
    *,
    keep: bool = False,
    operator: object = None,
) -> list[Any]:
    for hook in hooks:
        hook.before_call(model, {port.name: x for port, x in zip(model.inputs, inputs, strict=True)}, operator)
    try:
        return model.specializer.execute(inputs, provider, None, keep)
    except InputError as error:
        raise as_in_eager(error) from None


@contextmanager
def compiling() -> Iterator[None]:
    start = time.perf_counter()
    yield
    for hook in hooks:
        hook.after_compiling(time.perf_counter() - start)


@contextmanager
def transferring(device: Device, is_upload: bool, nbytes: int) -> Iterator[None]:
    if hooks:
        device.wait()
    start = time.perf_counter()
    yield
    for hook in hooks:
        hook.after_transfer(is_upload, nbytes, time.perf_counter() - start)
