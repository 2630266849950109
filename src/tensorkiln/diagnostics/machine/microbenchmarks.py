"""Microbenchmarks of peak FLOP/s and bandwidth, on a CPU or a device. They run on the same host code as any model."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from tensorkiln.dtypes import FLOAT32, Array
from tensorkiln.emit.assembly import assemble, manifest
from tensorkiln.host.program import Launch, Port, Program, Stored
from tensorkiln.kernel import Buffer, KernelBuilder, Pointer, Value, multiply_add
from tensorkiln.runtime import system
from tensorkiln.runtime.abi import TimingRecord
from tensorkiln.runtime.addresses import fresh_pages
from tensorkiln.runtime.artifact.format import Artifact
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.runtime.hooks import Instruments, TimingLog
from tensorkiln.runtime.opencl import tensors
from tensorkiln.runtime.opencl.device import Device
from tensorkiln.runtime.opencl.runner import DeviceRunner
from tensorkiln.runtime.runner import Runner
from tensorkiln.sizes import Size, Symbol, product
from tensorkiln.targets import Target, gpus

#: A task streams this many floats at a time, in so many streams side by side.
_BLOCK, _STREAMS = 8192, 4
_MEMORY_FOOTPRINT = 256 << 20
_CACHE_FOOTPRINTS = (64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, 32 << 20, 64 << 20)
#: Each thread has about this much to do in one call, which is well within a scheduler's time slice.
_STEPS, _BYTES = 60_000, 8 << 20
#: The benchmarks are interleaved, so that a slow spell of the machine costs each only some of its bursts.
_ROUNDS, _BURST_SECONDS = 6, 0.012

#: Builds one task's work, from its part of the data, the floats in that part and how often to pass over them.
Body = Callable[[KernelBuilder, Pointer, Size, Size], Value]
#: The fields of a `Roofline`.
Peaks = tuple[float, tuple[tuple[int, float], ...], bool]


@dataclass
class _Benchmark:
    runner: Runner
    #: What each call gets. Much data is cut into windows that are used in rotation, which keeps every call short.
    windows: Iterator[Array]
    passes: int
    #: The operations or bytes of one call.
    work: float
    best_rate: float = 0.0
    #: How many threads were at work, on average, in the best call.
    concurrency: float = 0.0

    def burst(self) -> None:
        passes, timing_log = np.empty((self.passes, 0), np.float32), TimingLog(page_entries=256)
        deadline = time.perf_counter() + _BURST_SECONDS
        # The first call only wakes the threads and fills the caches.
        self.runner.run([next(self.windows), passes])
        while not timing_log.count or time.perf_counter() < deadline:
            self.runner.run([next(self.windows), passes], instruments=Instruments(timing_log=timing_log))
        entries = timing_log.entries()
        durations = np.maximum(entries[:, TimingRecord.END] - entries[:, TimingRecord.START], 1)
        # The quickest call of a burst may have found its window left in a cache.
        best = durations.argsort()[len(durations) // 2]
        if (rate := float(self.work / durations[best] * 1e9)) > self.best_rate:
            self.best_rate, self.concurrency = rate, float(entries[best, TimingRecord.BUSY :].sum() / durations[best])


def measure_roofline(target: Target, threads: int) -> Peaks:
    """The best of several short bursts, each judged by its median call."""
    memory = fresh_pages(max(_MEMORY_FOOTPRINT, threads * _BLOCK * 4)).view(np.float32)
    memory[:] = 0.5

    def windows_of(footprint: int) -> Array:
        blocks = max(min(footprint // threads, _BYTES) // (_BLOCK * 4), 1)
        count = max(footprint // (threads * blocks * _BLOCK * 4), 1)
        return memory[: count * threads * blocks * _BLOCK].reshape(count, threads, blocks, _BLOCK)

    operations = threads * _STEPS * _chains(target) * (target.vector_bytes // 4) * 2
    arithmetic = _Benchmark(_runner(_multiply_add, target, threads), cycle(windows_of(0)), _STEPS, operations)
    reading, copying = (_runner(body, target, threads) for body in (_read, _copy))
    streaming: dict[int, list[_Benchmark]] = {}
    for data in map(windows_of, (*_CACHE_FOOTPRINTS, _MEMORY_FOOTPRINT)):
        passes, windows = max(threads * _BYTES // data[0].nbytes, 1), cycle(data)
        streaming[data.nbytes] = [
            _Benchmark(each, windows, passes, passes * data[0].nbytes) for each in (reading, copying)
        ]

    for _ in range(_ROUNDS):
        for benchmarks in streaming.values():
            for benchmark in (arithmetic, *benchmarks):
                benchmark.burst()
    bandwidths = tuple(
        (size, max(benchmark.best_rate for benchmark in benchmarks)) for size, benchmarks in streaming.items()
    )
    is_reliable = arithmetic.concurrency > 0.8 * min(threads, system.usable_cores())
    return arithmetic.best_rate, bandwidths, is_reliable


def _runner(body: Body, target: Target, threads: int) -> Runner:
    """The second input holds nothing: its first size says how many passes to make."""
    tasks, blocks, passes = (Symbol(name).size for name in ("tasks", "blocks", "passes"))
    k = KernelBuilder(target, body.__name__)
    data, counter, sums = (
        _float_port("data", tasks, blocks, _BLOCK),
        _float_port("passes", passes, 0),
        _float_port("sums", tasks, k.width),
    )
    (task,) = k.parallel(tasks)
    total = body(k, k.buffer(data.tensor.buffer) + task * blocks * _BLOCK, blocks * _BLOCK, passes)
    k.buffer(sums.tensor.buffer).store(task * k.width, total)
    program = Program([data, counter], [sums], [Launch(k.finish(), "benchmark", (), (), [data.tensor], [sums.tensor])])
    return Runner(artifact_of(program, target).best_variant(), threads, is_guarded=False)


def artifact_of(program: Program, target: Target) -> MappedArtifact:
    return MappedArtifact.in_memory(Artifact(manifest(program, {}), [assemble(program, target)]))


def _float_port(name: str, *shape: Size) -> Port:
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


_ITEMS, _WIDTH, _CHAINS, _UNROLLED = 256, 4, 4, 8
#: So many work-items for each lane hide every latency.
_OVERSUBSCRIPTION = 32
_DEVICE_CACHE_FOOTPRINT, _DEVICE_MEMORY_FOOTPRINT = 16 << 20, 512 << 20
#: Long enough for a GPU to reach its clock speed, and far from what a display's watchdog allows.
_DEVICE_BURST_SECONDS, _CALLS = 0.005, 8
_FLOAT = np.dtype(np.float32)

#: Builds one work-item's work, from where it reads, where it writes and how many passes to make.
DeviceBody = Callable[[KernelBuilder, Pointer, Pointer, Size], None]


def measure_device(device: Device) -> Peaks:
    items = min(_ITEMS, device.gpu.max_items)
    limit = min(device.memory.page_bytes, device.memory.capacity // 8)

    def tasks_for(nbytes: int) -> int:
        return max(min(nbytes, limit) // (items * _WIDTH * _FLOAT.itemsize), 1)

    tasks = tasks_for(device.gpu.lanes * _OVERSUBSCRIPTION * _WIDTH * _FLOAT.itemsize)
    arithmetic, passes = partial(_best_seconds, _device_runner(_device_multiply_add, device, items), items, tasks), 16
    while (seconds := arithmetic(passes)) < _DEVICE_BURST_SECONDS:
        passes *= 4
    flops = tasks * items * passes * _UNROLLED * _CHAINS * _WIDTH * 2 / seconds

    copying, bandwidths = _device_runner(_device_copy, device, items), {}
    for tasks in (tasks_for(footprint // 2) for footprint in (_DEVICE_CACHE_FOOTPRINT, _DEVICE_MEMORY_FOOTPRINT)):
        moved = 2 * tasks * items * _WIDTH * _FLOAT.itemsize
        bandwidths[moved] = moved / _best_seconds(copying, items, tasks, 1)
    device.memory.trim()
    return flops, tuple(bandwidths.items()), True


def _best_seconds(runner: DeviceRunner, items: int, tasks: int, passes: int) -> float:
    device, timing_log = runner.device, TimingLog(page_entries=_CALLS)
    inputs: list[Any] = [tensors.empty(device, shape, _FLOAT) for shape in ((tasks, items, _WIDTH), (passes, 0))]
    device.queue.fill(inputs[0].address, np.float32(0.5).tobytes(), inputs[0].nbytes)
    with runner.with_timing_log(timing_log) as twin:
        for _ in range(_CALLS):
            twin.run(inputs, keep=True)
    entries = timing_log.entries()
    return max(int((entries[:, TimingRecord.END] - entries[:, TimingRecord.START]).min()), 1) * 1e-9


def _device_runner(body: DeviceBody, device: Device, items: int) -> DeviceRunner:
    """The second input holds nothing: its first size says how many passes to make."""
    target, tasks, passes = device.gpu.target(gpus.PRESENT), Symbol("tasks").size, Symbol("passes").size
    data, result = (_float_port(name, tasks, items, _WIDTH) for name in ("data", "result"))
    k = KernelBuilder(target, body.__name__)
    (task,) = k.parallel(tasks)
    place = (task * items + k.items(items)) * _WIDTH
    body(k, k.buffer(data.tensor.buffer) + place, k.buffer(result.tensor.buffer) + place, passes)
    launch = Launch(k.finish(), "benchmark", (), (), [data.tensor], [result.tensor])
    program = Program([data, _float_port("passes", passes, 0)], [result], [launch])
    return DeviceRunner(artifact_of(program, target).variant(target.name), device, is_guarded=False)


def _device_multiply_add(k: KernelBuilder, data: Pointer, result: Pointer, passes: Size) -> None:
    half = data.load(0, _WIDTH)
    sums = [k.variable(half + k.constant(chain, FLOAT32)) for chain in range(_CHAINS)]
    for _ in k.loop(passes):
        for total in sums * _UNROLLED:
            total.set(multiply_add(total.get(), half, half))
    result.store(0, sum((total.get() for total in sums), half))


def _device_copy(k: KernelBuilder, data: Pointer, result: Pointer, passes: Size) -> None:
    result.store(0, data.load(0, _WIDTH))
