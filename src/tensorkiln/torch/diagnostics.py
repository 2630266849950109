"""`profile()` and `trace()`, for whatever a block of PyTorch code runs through Tensorkiln."""

from __future__ import annotations

import sys
import time
import traceback
import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Module

from tensorkiln.api.model import Model
from tensorkiln.diagnostics.profiling.profile import Advice, DeviceTimes, DispatchProfile, Profile
from tensorkiln.diagnostics.tracing.trace import Cause, DispatchTrace, Finding, Kind
from tensorkiln.errors import InputError
from tensorkiln.torch.eager import backlog
from tensorkiln.torch.hooks import ExecutionHook, hooks
from tensorkiln.torch_internals.modules import MODULE_CALL, next_sequence_number, running_autograd_node

if TYPE_CHECKING:
    from tensorkiln.runtime.opencl.device import Device

_METHODS = (MODULE_CALL, "step")
_SECONDS_PER_PROGRAM = 0.02
_TOTALS = ("calls", "seconds", "flops", "bytes", "idle_seconds", "arithmetic_seconds", "memory_seconds")
_DEVICE_TOTALS = ("launches", "gap_seconds", "upload_seconds", "upload_bytes", "download_seconds", "download_bytes")
_FUSE = "make fewer calls with tensorkiln.torch.train_step or torch.compile"
#: The general remedies speak of `Model`'s methods.
_REMEDIES = {
    "too small for the device": "Use larger batches, {}or train on the CPU.",
    "launch gaps": "Use larger batches, {}and read values such as the loss less often.",
    "transfers": "Keep the model and the data on 'ocl', {}and move each batch once.",
    "host overhead": "Use larger batches, {}and keep other work, such as loading data, out of the block.",
}


class BlockProfile:
    """Once the block has ended, it has all that `Model.profile` gives, with the whole block as one run."""

    _profile: Profile | None = None
    _why_absent = "the profile is ready only once its `with` block has ended."

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if self._profile is None:
            raise InputError(self._why_absent)
        return getattr(self._profile, name)

    def summary(self, rows: int = 12) -> str:
        """The names that take the most time, and the findings, as text."""
        by_name: defaultdict[str, float] = defaultdict(float)
        for each in self.dispatches:
            by_name[each.name] += each.seconds
        parts = sorted(by_name.items(), key=lambda part: -part[1])[:rows]
        lines = [f"{self.seconds * 1e3:.3f} ms on {self.processor}"]
        for name, seconds in (*parts, ("(outside kernels)", self.overhead * self.seconds)):
            lines.append(f"{seconds * 1e3:10.3f} ms {seconds / self.seconds:5.0%}  {name}")
        return "\n".join([*lines, *(f"{each.message} {each.remedy}" for each in self.findings)])

    def __repr__(self) -> str:
        return repr(self._profile) if self._profile else "<tensorkiln profile: no results>"


@contextmanager
def profile() -> Iterator[BlockProfile]:
    """Says where the time of a block goes, for all that it runs under torch.compile, on "ocl" or by `train_step`."""
    backlog.drain()
    result, recorder = BlockProfile(), _Recorder()
    hooks.append(recorder)
    try:
        yield result
    finally:
        hooks.remove(recorder)
    result._profile = recorder.finish()
    result._why_absent = (
        "the block ran nothing through Tensorkiln: no compiled module, no train_step and no 'ocl' operator."
    )


def with_torch_remedies(profile: Profile, *, is_one_call: bool) -> Profile:
    """With remedies for a PyTorch program."""
    for index, advice in enumerate(profile.findings):
        if remedy := _REMEDIES.get(advice.kind):
            profile.findings[index] = replace(advice, remedy=remedy.format("" if is_one_call else f"{_FUSE}, "))
    return profile


class _Recorder(ExecutionHook):
    """Times each program alone at its first call with given shapes, and counts its calls."""

    def __init__(self) -> None:
        self._locator = _ModuleLocator()
        self._profiles: dict[Hashable, Profile] = {}
        #: By a key of the above, and the name of an eager operator's module.
        self._calls: Counter[tuple[Hashable, str | None]] = Counter()
        self._devices: set[Device] = set()
        self._transfers: defaultdict[str, float] = defaultdict(float)
        self._compiling = self._measuring = 0.0
        self._start = time.perf_counter()

    def before_call(self, model: Model, feeds: dict[str, Any], operator: object) -> None:
        key = model, tuple(x.shape for x in feeds.values())
        if key not in self._profiles and (device := model.specializer.device):
            device.wait()
            self._devices.add(device)
        start = time.perf_counter()
        if key not in self._profiles:
            self._profiles[key] = model.profile(feeds, seconds=_SECONDS_PER_PROGRAM)
        self._calls[key, self._locator.name(operator) if operator else None] += 1
        self._measuring += time.perf_counter() - start

    def after_compiling(self, seconds: float) -> None:
        self._compiling += seconds

    def after_transfer(self, is_upload: bool, nbytes: int, seconds: float) -> None:
        way = "upload" if is_upload else "download"
        self._transfers[f"{way}_seconds"] += seconds
        self._transfers[f"{way}_bytes"] += nbytes

    def finish(self) -> Profile | None:
        from tensorkiln.diagnostics.profiling.advice import advise

        for device in self._devices:
            device.wait()
        seconds = time.perf_counter() - self._start - self._compiling - self._measuring
        if not self._profiles:
            return None
        dispatches = tuple(replace(each, number=number) for number, each in enumerate(self._dispatches()))
        parts = [(self._profiles[key], count) for (key, _), count in self._calls.items()]
        main = max(parts, key=lambda part: (part[0].device is not None, part[0].seconds * part[1]))[0]
        times = main.device and self._device_times(main.device, parts)
        busy = sum(each.seconds for each in dispatches) + (times.transfer_seconds if times else 0)
        whole = replace(main, seconds=max(seconds, busy), runs=1, dispatches=dispatches, device=times, findings=[])
        whole = replace(whole, startup={"compiling": self._compiling}, input_shapes={}, timeline=())
        if self._compiling:
            message = "The block had to compile, which leaves PyTorch's own tracing among the overhead."
            whole.findings.append(
                Advice("compiling", whole.overhead, message, "Run the block once before the profile.")
            )
        whole.findings.extend(advise(whole))
        return with_torch_remedies(whole, is_one_call=len(parts) == 1)

    def _dispatches(self) -> Iterator[DispatchProfile]:
        for (key, name), count in self._calls.items():
            for each in self._profiles[key].dispatches:
                totals: dict[str, Any] = {field: getattr(each, field) * count for field in _TOTALS}
                yield replace(each, **totals, name=name or each.name, origins=(name,) if name else each.origins)

    def _device_times(self, main: DeviceTimes, parts: list[tuple[Profile, int]]) -> DeviceTimes:
        totals: dict[str, Any] = {
            field: self._transfers[field] + sum(getattr(x.device, field) * count for x, count in parts if x.device)
            for field in _DEVICE_TOTALS
        }
        whole: dict[str, Any] = {
            field: total if field.endswith("seconds") else int(total) for field, total in totals.items()
        }
        return replace(main, **whole, transfers=())


class BlockTrace(ExecutionHook):
    """The result of `trace()`. Each program is traced just before it runs, until one has a bad value.

    Attributes:
        first_bad: As in `Model.trace`.
        dispatches: Those that ran, up to the end of the program in which it shows.
    """

    def __init__(self) -> None:
        self.first_bad: Finding | None = None
        self.dispatches: list[DispatchTrace] = []
        self._locator = _ModuleLocator()

    def before_call(self, model: Model, feeds: dict[str, Any], operator: object) -> None:
        if self.first_bad:
            return
        traced, first = model.trace(feeds), len(self.dispatches)
        name = self._locator.name(operator) if operator else None
        for each in traced.dispatches:
            each = replace(each, number=first + each.number)
            self.dispatches.append(replace(each, name=name, origins=(name,)) if name else each)
        if (finding := traced.first_bad) is None or self._is_expected(finding, first, name):
            return
        finding = replace(finding, dispatch=None if finding.dispatch is None else first + finding.dispatch)
        if name:
            message = finding.message.replace(f"'{finding.node}'", f"'{name}' ({operator})", 1)
            finding = replace(finding, node=name, origins=(name,), message=message)
        self.first_bad = finding

    def _is_expected(self, finding: Finding, first: int, name: str | None) -> bool:
        """A program cannot know that an earlier one made a mask, nor one operator whether its zeros matter."""
        if finding.cause is Cause.INPUT and finding.kind is Kind.INFINITY:
            return any(not each.written.is_finite for each in self.dispatches[:first])
        return bool(name) and finding.kind is Kind.ZEROS and finding.cause is not Cause.UNDERFLOW

    def __repr__(self) -> str:
        summary = self.first_bad.message if self.first_bad else "nothing goes bad"
        return f"<tensorkiln trace of {len(self.dispatches)} dispatches: {summary}>"


@contextmanager
def trace() -> Iterator[BlockTrace]:
    """Says where the first NaN, infinity or collapse to zeros comes from, in all that `profile` would cover."""
    backlog.drain()
    hooks.append(result := BlockTrace())
    try:
        yield result
    finally:
        hooks.remove(result)


class _ModuleLocator:
    """Finds the module of an eager operator on the call stack. torch.compile would trace module hooks."""

    def __init__(self) -> None:
        self._paths: weakref.WeakKeyDictionary[Module, dict[int, str]] = weakref.WeakKeyDictionary()
        #: By the sequence number of an autograd node, the path of the module that made it.
        self._forward_paths: dict[int, str] = {}

    def name(self, operator: object) -> str:
        """The path of the innermost module within the outermost, or else the operator's own name."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name in _METHODS)
        owners = [x for frame in frames if isinstance(x := frame.f_locals.get("self"), Module | torch.optim.Optimizer)]
        modules, own_name = [x for x in owners if isinstance(x, Module)], str(operator).split(".")[1]
        if node := running_autograd_node():
            number, node_name = node
            forward_path = self._forward_paths.get(number)
            return f"{forward_path} (backward)" if forward_path else node_name
        if not modules:
            return f"{type(owners[0]).__name__}.step" if owners else own_name
        if (root := modules[-1]) not in self._paths:
            self._paths[root] = {id(module): path for path, module in root.named_modules()}
        is_leaf = next(root.children(), None) is None
        path = type(root).__name__ if is_leaf else next(filter(None, map(self._paths[root].get, map(id, modules))), "")
        if path:
            # Autograd has just made the node for this operator, if it has one.
            self._forward_paths.setdefault(next_sequence_number() - 1, path)
        return path or own_name
