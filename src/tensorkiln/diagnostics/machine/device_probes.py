"""The limits of a device: a kernel that does nothing but arithmetic, one that only moves data, and an empty launch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensorkiln.diagnostics.machine.probes import Peaks, float_port, probe_artifact
from tensorkiln.dtypes import FLOAT32
from tensorkiln.host.program import Launch, Program
from tensorkiln.kernel import KernelBuilder, Pointer, multiply_add
from tensorkiln.runtime.abi import Entry
from tensorkiln.runtime.hooks import Journal
from tensorkiln.runtime.opencl import tensors
from tensorkiln.runtime.opencl.device import Device
from tensorkiln.runtime.opencl.runner import DeviceRunner
from tensorkiln.sizes import Size, Symbol
from tensorkiln.targets import gpus

_ITEMS, _WIDTH, _CHAINS, _UNROLLED = 256, 4, 4, 8
#: So many work-items for each lane hide every latency.
_OVERSUBSCRIPTION = 32
_CACHE_FOOTPRINT, _MEMORY_FOOTPRINT = 16 << 20, 512 << 20
#: Long enough for a GPU to reach its clock speed, and far from what a display's watchdog allows.
_BURST_SECONDS, _CALLS = 0.005, 8
_FLOAT = np.dtype(np.float32)

#: Builds one work-item's work, from where it reads, where it writes and how many passes to make.
Body = Callable[[KernelBuilder, Pointer, Pointer, Size], None]


def measure_device(device: Device) -> Peaks:
    items = min(_ITEMS, device.gpu.max_items)
    room = min(device.memory.page_bytes, device.memory.capacity // 8)

    def tasks_for(nbytes: int) -> int:
        return max(min(nbytes, room) // (items * _WIDTH * _FLOAT.itemsize), 1)

    tasks = tasks_for(device.gpu.lanes * _OVERSUBSCRIPTION * _WIDTH * _FLOAT.itemsize)
    arithmetic, passes = partial(_best_seconds, _runner(_multiply_add, device, items), items, tasks), 16
    while (seconds := arithmetic(passes)) < _BURST_SECONDS:
        passes *= 4
    flops = tasks * items * passes * _UNROLLED * _CHAINS * _WIDTH * 2 / seconds

    copying, bandwidths = _runner(_copy, device, items), {}
    for tasks in (tasks_for(footprint // 2) for footprint in (_CACHE_FOOTPRINT, _MEMORY_FOOTPRINT)):
        moved = 2 * tasks * items * _WIDTH * _FLOAT.itemsize
        bandwidths[moved] = moved / _best_seconds(copying, items, tasks, 1)
    device.memory.trim()
    return flops, tuple(bandwidths.items()), True


def _best_seconds(runner: DeviceRunner, items: int, tasks: int, passes: int) -> float:
    device, journal = runner.device, Journal(page_entries=_CALLS)
    inputs: list[Any] = [tensors.empty(device, shape, _FLOAT) for shape in ((tasks, items, _WIDTH), (passes, 0))]
    device.queue.fill(inputs[0]._address, np.float32(0.5).tobytes(), inputs[0].nbytes)
    with runner.journaling(journal) as twin:
        for _ in range(_CALLS):
            twin.run(inputs, keep=True)
    entries = journal.entries()
    return max(int((entries[:, Entry.END] - entries[:, Entry.START]).min()), 1) * 1e-9


def _runner(body: Body, device: Device, items: int) -> DeviceRunner:
    """The second input holds nothing: its first size says how many passes to make."""
    target, tasks, passes = device.gpu.target(gpus.PRESENT), Symbol("tasks").size, Symbol("passes").size
    data, result = (float_port(name, tasks, items, _WIDTH) for name in ("data", "result"))
    k = KernelBuilder(target, body.__name__)
    (task,) = k.parallel(tasks)
    place = (task * items + k.items(items)) * _WIDTH
    body(k, k.buffer(data.tensor.buffer) + place, k.buffer(result.tensor.buffer) + place, passes)
    launch = Launch(k.finish(), "probe", (), (), [data.tensor], [result.tensor])
    program = Program([data, float_port("passes", passes, 0)], [result], [launch])
    return DeviceRunner(probe_artifact(program, target).variant(target.name), device, is_guarded=False)


def _multiply_add(k: KernelBuilder, data: Pointer, result: Pointer, passes: Size) -> None:
    half = data.load(0, _WIDTH)
    sums = [k.variable(half + k.constant(chain, FLOAT32)) for chain in range(_CHAINS)]
    for _ in k.loop(passes):
        for total in sums * _UNROLLED:
            total.set(multiply_add(total.get(), half, half))
    result.store(0, sum((total.get() for total in sums), half))


def _copy(k: KernelBuilder, data: Pointer, result: Pointer, passes: Size) -> None:
    result.store(0, data.load(0, _WIDTH))
