"""The CPU fallback: an operator's tensors are downloaded, PyTorch's own kernel runs, and the results are uploaded."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from tensorkiln.errors import UnsupportedError
from tensorkiln.torch.compiler import FallbackWarning
from tensorkiln.torch.eager import copies, memory
from tensorkiln.torch_internals import privateuse1
from tensorkiln.torch_internals.dispatcher import OpOverload, pytree, schema_of

#: These replace the elements of `self`, whatever they were.
_DRAWS = frozenset(
    {"bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "normal_", "random_", "uniform_"}
)
#: Batch norm changes these, though its schema does not say so.
_STATISTICS = ("running_mean", "running_var")

_warned_of: set[OpOverload] = set()


def warn_once(overload: OpOverload, reason: str) -> None:
    if overload not in _warned_of:
        _warned_of.add(overload)
        message = f"{overload} runs on the CPU and not on 'ocl', since {reason}. Each call copies its tensors."
        warnings.warn(message, FallbackWarning, stacklevel=1)


def run_on_host(
    overload: OpOverload,
    positional: Sequence[Any],
    named: Mapping[str, Any],
    function: Callable[..., Any] | None = None,
) -> Any:
    """`function` is as in `EagerOperator`."""
    #: The tensors that may change, by the identity of their copies, and with those.
    written: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def fetch(value: Any, *, is_written: bool = True, is_read: bool = True) -> Any:
        if not memory.is_on_device(value):
            return torch.device("cpu") if isinstance(value, torch.device) else value
        copy = copies.download(value) if is_read else torch.empty_like(value, device="cpu")
        if is_written:
            written[id(copy)] = value, copy
        return copy

    def fetch_argument(argument: Any, value: Any) -> Any:
        is_written = bool(argument.alias_info and argument.alias_info.is_write) or argument.name in _STATISTICS
        is_read = not (argument.is_out or (is_written and overload.overloadpacket.__name__ in _DRAWS))
        return pytree.tree_map(partial(fetch, is_written=is_written, is_read=is_read), value)

    def send(result: torch.Tensor) -> torch.Tensor:
        if id(result) in written:
            return written[id(result)][0]
        if result.layout is not torch.strided or result.is_nested or result.is_quantized:
            raise UnsupportedError(f"{overload} gives a sparse, nested or quantised tensor, which 'ocl' cannot hold.")
        return result.to(privateuse1.device())

    if function:
        results = function(*map(fetch, positional), **{name: fetch(value) for name, value in named.items()})
        written = written if results is None else {}
    else:
        arguments = {each.name: each for each in schema_of(overload).arguments}
        fetched = {name: fetch_argument(arguments[name], value) for name, value in named.items()}
        results = overload(*map(fetch_argument, arguments.values(), positional), **fetched)
    for original, copy in written.values():
        copies.copy(copy, copies.resize(original, copy.shape))
    return pytree.tree_map_only(torch.Tensor, send, results)
