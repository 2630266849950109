"""A profile, as `Model.profile` gives it, and the diff of two."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from tensorkiln.diagnostics.machine.roofline import Roofline
from tensorkiln.runtime.artifact.format import Json

Shape = tuple[int, ...]


@dataclass(frozen=True)
class DispatchProfile:
    """One dispatch in one run of the model. Times, operations and bytes are totals over its `calls`."""

    number: int
    #: The source node that stands for it, and all that it computes.
    name: str
    origins: tuple[str, ...]
    kind: str
    operators: tuple[str, ...]
    #: What the compiler noted of it, and the `errors.Code` of each remark that has one.
    remarks: tuple[str, ...]
    remark_codes: tuple[str | None, ...]
    #: The kernel's symbol, as `perf` and `kiln inspect --stage asm` show it.
    symbol: str
    #: The shapes in its last call.
    reads: tuple[Shape, ...]
    writes: tuple[Shape, ...]
    #: More than 1 inside a loop, and 0 in a branch that was not taken.
    calls: int
    seconds: float
    flops: int
    bytes: int
    #: Into how many pieces a call is cut, and the part of `seconds` that a thread spent waiting, on average.
    tasks: int
    idle_seconds: float
    #: The least time that this machine could take over its arithmetic, and over its memory traffic.
    arithmetic_seconds: float
    memory_seconds: float

    @property
    def flops_per_second(self) -> float:
        return self.flops / self.seconds if self.seconds else 0.0

    @property
    def bytes_per_second(self) -> float:
        return self.bytes / self.seconds if self.seconds else 0.0

    @property
    def bound(self) -> str:
        """Which of the machine's limits is the tighter."""
        return "arithmetic" if self.arithmetic_seconds >= self.memory_seconds else "memory"

    @property
    def least_seconds(self) -> float:
        return max(self.arithmetic_seconds, self.memory_seconds)

    @property
    def roofline_share(self) -> float:
        """How near it comes to the machine's limits, as a share of 1."""
        return self.least_seconds / self.seconds if self.seconds else 0.0


@dataclass(frozen=True)
class Advice:
    """A finding in plain words, and what to do about it."""

    kind: str
    #: The share of the run's time that it concerns.
    share: float
    message: str
    remedy: str
    #: The numbers of the dispatches that it concerns, from the slowest down.
    dispatches: tuple[int, ...] = ()


class Event(NamedTuple):
    """One call of a dispatch. Times are in seconds from the first call's start."""

    dispatch: int
    start: float
    seconds: float
    #: How long each thread worked.
    busy: tuple[float, ...]


class Transfer(NamedTuple):
    """An input on its way to a device, or an output on its way back. Times are as in `Event`."""

    is_upload: bool
    bytes: int
    start: float
    seconds: float


@dataclass(frozen=True)
class DeviceTimes:
    """The part of one run's overhead that an OpenCL device accounts for."""

    name: str
    launches: int
    #: For how long the device was idle between one kernel's end and the next one's start.
    gap_seconds: float
    upload_seconds: float
    upload_bytes: int
    download_seconds: float
    download_bytes: int
    #: Those of the run that the timeline shows.
    transfers: tuple[Transfer, ...]

    @property
    def transfer_seconds(self) -> float:
        return self.upload_seconds + self.download_seconds


@dataclass(frozen=True, repr=False)
class Profile:
    """Times are means over the middle half of the runs, so `kernel_seconds` and the overhead add up to `seconds`."""

    #: The wall time of one run, as its caller sees it.
    seconds: float
    runs: int
    #: The share of those runs' time for which other work had the caller's core.
    interrupted: float
    dispatches: tuple[DispatchProfile, ...]
    #: The seconds that each phase of compiling or loading this model took.
    startup: dict[str, float]
    input_shapes: dict[str, Shape]
    processor: str
    #: The instruction set that every kernel uses.
    target: str
    threads: int
    roofline: Roofline
    #: The run of median length, call by call.
    timeline: tuple[Event, ...]
    findings: list[Advice] = field(default_factory=list)
    #: None on the CPU.
    device: DeviceTimes | None = None

    @property
    def kernel_seconds(self) -> float:
        return sum(dispatch.seconds for dispatch in self.dispatches)

    @property
    def overhead(self) -> float:
        """The share of a run that is spent outside every dispatch: in Python, the host program and transfers."""
        return max(1 - self.kernel_seconds / self.seconds, 0.0)

    @property
    def imbalance(self) -> float:
        """The share of a run that a thread spends waiting for the others, on average."""
        return sum(dispatch.idle_seconds for dispatch in self.dispatches) / self.seconds

    @property
    def roofline_share(self) -> float:
        return sum(dispatch.least_seconds for dispatch in self.dispatches) / self.seconds

    def as_json(self) -> Json:
        derived = ("flops_per_second", "bytes_per_second", "bound", "roofline_share")
        plain = (
            "seconds",
            "runs",
            "interrupted",
            "kernel_seconds",
            "overhead",
            "imbalance",
            "roofline_share",
            "startup",
        )
        return {
            **{name: getattr(self, name) for name in (*plain, "input_shapes", "processor", "target", "threads")},
            "roofline": asdict(self.roofline),
            "device": self.device and {key: x for key, x in vars(self.device).items() if key != "transfers"},
            "findings": list(map(asdict, self.findings)),
            "dispatches": [vars(each) | {name: getattr(each, name) for name in derived} for each in self.dispatches],
        }

    def __repr__(self) -> str:
        return (
            f"<tensorkiln profile: {self.seconds * 1e3:.3g} ms a run, {len(self.dispatches)} dispatches, "
            f"{self.overhead:.1%} overhead, {len(self.findings)} findings>"
        )


@dataclass
class DispatchDiff:
    """The dispatches on each side that do the same part of the model. Either side may have none."""

    name: str
    kinds: tuple[list[str], list[str]] = field(default_factory=lambda: ([], []))
    seconds: list[float] = field(default_factory=lambda: [0.0, 0.0])

    @property
    def change(self) -> float:
        return self.seconds[1] - self.seconds[0]


def diff_profiles(first: Sequence[Json], second: Sequence[Json]) -> list[DispatchDiff]:
    """Matches the "dispatches" of two profiles' JSON by source node, with union-find. The greatest change is first."""
    leaders: dict[str, str] = {}

    def leader(name: str) -> str:
        while name in leaders:
            name = leaders[name]
        return name

    # Only a dispatch's principal node joins it to another: a mask's nodes are among the origins of every layer.
    for own, other in ((second, first), (first, second)):
        homes = {origin: each["name"] for each in reversed(other) for origin in each["origins"]}
        homes |= {each["name"]: each["name"] for each in other}
        for each in own:
            name, home = leader(each["name"]), leader(homes.get(each["name"]) or each["name"])
            if name != home:
                leaders[name] = home

    diffs: dict[str, DispatchDiff] = {}
    for side, dispatches in enumerate((first, second)):
        for each in dispatches:
            if each["calls"]:
                diff = diffs.setdefault(leader(each["name"]), DispatchDiff(each["name"]))
                diff.kinds[side].append(each["kind"])
                diff.seconds[side] += each["seconds"]
    return sorted(diffs.values(), key=lambda diff: -abs(diff.change))
