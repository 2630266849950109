"""Kernels that do nothing but arithmetic, or nothing but move data, run by the same host code and pool as any model."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle

import numpy as np

from tensorkiln.dtypes import FLOAT32, Array
from tensorkiln.emit.assembly import assemble, manifest
from tensorkiln.host.program import Launch, Port, Program, Stored
from tensorkiln.kernel import Buffer, KernelBuilder, Pointer, Value, multiply_add
from tensorkiln.runtime import system
from tensorkiln.runtime.abi import Entry
from tensorkiln.runtime.addresses import fresh_pages
from tensorkiln.runtime.artifact.format import Artifact
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.runtime.hooks import Journal, Watch
from tensorkiln.runtime.runner import Runner
from tensorkiln.sizes import Size, Symbol, product
from tensorkiln.targets import Target

#: A task streams this many floats at a time, in so many streams side by side.
_BLOCK, _STREAMS = 8192, 4
_MEMORY_FOOTPRINT = 256 << 20
_CACHE_FOOTPRINTS = (64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, 32 << 20, 64 << 20)
#: Each thread has about this much to do in one call, which is well within a scheduler's time slice.
_STEPS, _BYTES = 60_000, 8 << 20
#: The probes take turns, so that a slow spell of the machine costs each only some of its bursts.
_ROUNDS, _BURST_SECONDS = 6, 0.012

#: Builds one task's work, from its part of the data, the floats in that part and how often to pass over them.
Body = Callable[[KernelBuilder, Pointer, Size, Size], Value]
#: The fields of a `Roofline`.
Peaks = tuple[float, tuple[tuple[int, float], ...], bool]


@dataclass
class _Probe:
    runner: Runner
    #: What each call gets. Much data is cut into windows that take turns, which keeps every call short.
    windows: Iterator[Array]
    passes: int
    #: The operations or bytes of one call.
    work: float
    best_rate: float = 0.0
    #: How many threads were at work, on average, in the best call.
    concurrency: float = 0.0

    def burst(self) -> None:
        passes, journal = np.empty((self.passes, 0), np.float32), Journal(page_entries=256)
        deadline = time.perf_counter() + _BURST_SECONDS
        # The first call only wakes the threads and fills the caches.
        self.runner.run([next(self.windows), passes])
        while not journal.count or time.perf_counter() < deadline:
            self.runner.run([next(self.windows), passes], watch=Watch(journal=journal))
        entries = journal.entries()
        durations = np.maximum(entries[:, Entry.END] - entries[:, Entry.START], 1)
        # The quickest call of a burst may have found its window left in a cache.
        best = durations.argsort()[len(durations) // 2]
        if (rate := float(self.work / durations[best] * 1e9)) > self.best_rate:
            self.best_rate, self.concurrency = rate, float(entries[best, Entry.BUSY :].sum() / durations[best])


def measure_roofline(target: Target, threads: int) -> Peaks:
    """The best of several short bursts, each judged by its median call."""
    memory = fresh_pages(max(_MEMORY_FOOTPRINT, threads * _BLOCK * 4)).view(np.float32)
    memory[:] = 0.5

    def windows_of(footprint: int) -> Array:
        blocks = max(min(footprint // threads, _BYTES) // (_BLOCK * 4), 1)
        count = max(footprint // (threads * blocks * _BLOCK * 4), 1)
        return memory[: count * threads * blocks * _BLOCK].reshape(count, threads, blocks, _BLOCK)

    operations = threads * _STEPS * _chains(target) * (target.vector_bytes // 4) * 2
    arithmetic = _Probe(_runner(_multiply_add, target, threads), cycle(windows_of(0)), _STEPS, operations)
    reading, copying = (_runner(body, target, threads) for body in (_read, _copy))
    streaming: dict[int, list[_Probe]] = {}
    for data in map(windows_of, (*_CACHE_FOOTPRINTS, _MEMORY_FOOTPRINT)):
        passes, windows = max(threads * _BYTES // data[0].nbytes, 1), cycle(data)
        streaming[data.nbytes] = [_Probe(each, windows, passes, passes * data[0].nbytes) for each in (reading, copying)]

    for _ in range(_ROUNDS):
        for probes in streaming.values():
            for probe in (arithmetic, *probes):
                probe.burst()
    bandwidths = tuple((size, max(probe.best_rate for probe in probes)) for size, probes in streaming.items())
    is_reliable = arithmetic.concurrency > 0.8 * min(threads, system.usable_cores())
    return arithmetic.best_rate, bandwidths, is_reliable


def _runner(body: Body, target: Target, threads: int) -> Runner:
    """The second input holds nothing: its first size says how many passes to make."""
    tasks, blocks, passes = (Symbol(name).size for name in ("tasks", "blocks", "passes"))
    k = KernelBuilder(target, body.__name__)
    data, counter, sums = (
        float_port("data", tasks, blocks, _BLOCK),
        float_port("passes", passes, 0),
        float_port("sums", tasks, k.width),
    )
    (task,) = k.parallel(tasks)
    total = body(k, k.buffer(data.tensor.buffer) + task * blocks * _BLOCK, blocks * _BLOCK, passes)
    k.buffer(sums.tensor.buffer).store(task * k.width, total)
    program = Program([data, counter], [sums], [Launch(k.finish(), "probe", (), (), [data.tensor], [sums.tensor])])
    return Runner(probe_artifact(program, target).best_variant(), threads, is_guarded=False)


def probe_artifact(program: Program, target: Target) -> MappedArtifact:
    return MappedArtifact.in_memory(Artifact(manifest(program, {}), [assemble(program, target)]))


def float_port(name: str, *shape: Size) -> Port:
    tensor = Stored(name, Buffer(name, FLOAT32, product(shape)), shape, tuple(range(len(shape))))
    return Port(tensor, tuple(size if isinstance(size, int) else str(size) for size in shape))


def _chains(target: Target) -> int:
    """Enough independent sums to hide the latency of every unit, and few enough to stay in registers."""
    return target.vector_registers * 3 // 4


def _multiply_add(k: KernelBuilder, data: Pointer, count: Size, passes: Size) -> Value:
    half = data.load(0, k.width)
    sums = [k.variable(data.load(chain * k.width, k.width)) for chain in range(_chains(k.target))]
    for _ in k.loop(passes):
        for total in sums:
            total.set(multiply_add(total.get(), half, half))
    return sum((total.get() for total in sums), half)


def _read(k: KernelBuilder, data: Pointer, count: Size, passes: Size) -> Value:
    sums = [[k.variable(0, FLOAT32, lanes=k.width) for _ in range(2)] for _ in range(_STREAMS)]
    length = count // _STREAMS
    for _, step in k.loops((passes, length // (2 * k.width))):
        for stream, pair in enumerate(sums):
            for place, total in enumerate(pair):
                total.set(total.get() + data.load(stream * length + (2 * step + place) * k.width, k.width))
    first, *rest = (total.get() for pair in sums for total in pair)
    return sum(rest, first)


def _copy(k: KernelBuilder, data: Pointer, count: Size, passes: Size) -> Value:
    for _, step in k.loops((passes, count // (8 * k.width))):
        for place in range(4):
            offset = (4 * step + place) * k.width
            data.store(count // 2 + offset, data.load(offset, k.width))
    return data.load(0, k.width)
