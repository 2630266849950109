"""`profile()`. Each program is timed alone at its first call with some shapes, and its calls are counted."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tensorkiln.api.model import Model
from tensorkiln.diagnostics.profiling.profile import Advice, DeviceTimes, DispatchProfile, Profile
from tensorkiln.errors import InputError
from tensorkiln.torch.diagnosing.callers import Callers
from tensorkiln.torch.observing import Observer, observers

if TYPE_CHECKING:
    from tensorkiln.runtime.opencl.device import Device

_SECONDS_FOR_EACH = 0.02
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
    _absence = "the profile is ready only once its `with` block has ended."

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if self._profile is None:
            raise InputError(self._absence)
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
    result, recorder = BlockProfile(), _Recorder()
    observers.append(recorder)
    try:
        yield result
    finally:
        observers.remove(recorder)
    result._profile = recorder.finish()
    result._absence = (
        "the block ran nothing through Tensorkiln: no compiled module, no train_step and no 'ocl' operator."
    )


def reworded(profile: Profile, *, is_one_call: bool) -> Profile:
    """With remedies for a PyTorch program."""
    for place, advice in enumerate(profile.findings):
        if remedy := _REMEDIES.get(advice.kind):
            profile.findings[place] = replace(advice, remedy=remedy.format("" if is_one_call else f"{_FUSE}, "))
    return profile


class _Recorder(Observer):
    def __init__(self) -> None:
        self._callers = Callers()
        self._profiles: dict[Hashable, Profile] = {}
        #: By a key of the above, and the name of an eager operator's module.
        self._calls: Counter[tuple[Hashable, str | None]] = Counter()
        self._devices: set[Device] = set()
        self._moved: defaultdict[str, float] = defaultdict(float)
        self._compiling = self._measuring = 0.0
        self._start = time.perf_counter()

    def before_call(self, model: Model, feeds: dict[str, Any], operator: object) -> None:
        key = model, tuple(x.shape for x in feeds.values())
        if key not in self._profiles and (device := model.specializer.device):
            device.wait()
            self._devices.add(device)
        start = time.perf_counter()
        if key not in self._profiles:
            self._profiles[key] = model.profile(feeds, seconds=_SECONDS_FOR_EACH)
        self._calls[key, self._callers.name(operator) if operator else None] += 1
        self._measuring += time.perf_counter() - start

    def after_compiling(self, seconds: float) -> None:
        self._compiling += seconds

    def after_transfer(self, is_upload: bool, nbytes: int, seconds: float) -> None:
        way = "upload" if is_upload else "download"
        self._moved[f"{way}_seconds"] += seconds
        self._moved[f"{way}_bytes"] += nbytes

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
        return reworded(whole, is_one_call=len(parts) == 1)

    def _dispatches(self) -> Iterator[DispatchProfile]:
        for (key, name), count in self._calls.items():
            for each in self._profiles[key].dispatches:
                totals: dict[str, Any] = {field: getattr(each, field) * count for field in _TOTALS}
                yield replace(each, **totals, name=name or each.name, origins=(name,) if name else each.origins)

    def _device_times(self, main: DeviceTimes, parts: list[tuple[Profile, int]]) -> DeviceTimes:
        totals: dict[str, Any] = {
            field: self._moved[field] + sum(getattr(x.device, field) * count for x, count in parts if x.device)
            for field in _DEVICE_TOTALS
        }
        whole: dict[str, Any] = {
            field: total if field.endswith("seconds") else int(total) for field, total in totals.items()
        }
        return replace(main, **whole, transfers=())
