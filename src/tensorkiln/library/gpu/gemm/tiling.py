"""The cost model that chooses a GEMM's tile and its number of K splits. There is no autotuning."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from tensorkiln.dtypes import FLOAT32, HALF_TYPES, INT8, INT32, UINT8, DType
from tensorkiln.library.gpu.gemm.mma import DotMma, FmaMma, GroupTile, Mma, MmaKind
from tensorkiln.library.gpu.gemm.tensor_cores import NvidiaMma, Tf32Mma
from tensorkiln.library.gpu.gemm.wmma import Rdna3Mma, Rdna4Mma
from tensorkiln.library.gpu.gemm.xmx import IntelMma, IntelMma16
from tensorkiln.library.gpu.partition import cores_of
from tensorkiln.targets import Gpu
from tensorkiln.targets.gpus import MatrixUnit

_MATRIX_UNITS: dict[MatrixUnit, type[Mma]] = {
    "mma": NvidiaMma,
    "dpas8": IntelMma,
    "dpas16": IntelMma16,
    "wmma11": Rdna3Mma,
    "wmma12": Rdna4Mma,
}

#: The most sums that a work-item holds with no matrix unit. Intel's have half the registers, at their usual width.
_MAX_SUMS = {"nvidia": 64, "amd": 64, "intel": 32, "other": 16}

#: Each tile, with the multiply-adds that it gets from a lane in a cycle.
_FMA_TILES = {
    GroupTile(64, 128, 16, 128): 0.70,
    GroupTile(128, 64, 16, 128): 0.66,
    GroupTile(128, 64, 16, 256): 0.63,
    GroupTile(64, 64, 16, 128): 0.58,
    GroupTile(64, 64, 32, 256): 0.48,
    GroupTile(128, 32, 16, 128): 0.48,
    GroupTile(32, 64, 32, 128): 0.47,
    GroupTile(64, 32, 32, 128): 0.44,
    GroupTile(32, 32, 32, 128): 0.33,
    GroupTile(16, 64, 32, 128): 0.32,
    GroupTile(128, 8, 16, 128): 0.20,
    GroupTile(16, 16, 32, 64): 0.19,
    GroupTile(16, 16, 32, 16): 0.05,
}
#: All are bound by the bandwidth of local memory. The uneven ones fill a last wave that powers of two do not.
_NVIDIA_TILES = {
    GroupTile(128, 128, 64, 128, 3): 8.0,
    GroupTile(128, 128, 32, 128, 3): 7.5,
    GroupTile(96, 128, 64, 128, 3): 7.35,
    GroupTile(96, 128, 32, 128, 3): 6.55,
    GroupTile(64, 160, 64, 128, 3): 7.1,
    GroupTile(64, 128, 64, 128, 3): 6.75,
    GroupTile(128, 64, 64, 128, 3): 6.6,
    GroupTile(128, 64, 32, 128, 4): 5.9,
    GroupTile(64, 128, 32, 128, 4): 5.8,
    GroupTile(64, 64, 64, 128, 3): 5.25,
    GroupTile(32, 64, 64, 128, 4): 3.35,
    GroupTile(32, 32, 128, 128, 3): 2.7,
    GroupTile(16, 64, 64, 128, 4): 2.25,
    GroupTile(128, 16, 32, 128, 4): 1.7,
}
_TF32_TILES = {
    GroupTile(64, 128, 32, 128, 2): 1.07,
    GroupTile(48, 128, 32, 128, 2): 1.03,
    GroupTile(96, 64, 32, 128, 2): 1.02,
    GroupTile(128, 64, 32, 128, 2): 0.98,
    GroupTile(32, 128, 32, 128, 2): 0.97,
    GroupTile(64, 64, 32, 128, 3): 0.95,
    GroupTile(32, 64, 32, 128, 4): 0.78,
    GroupTile(16, 64, 32, 128, 4): 0.63,
    GroupTile(128, 16, 16, 128, 4): 0.47,
}
#: With more than 32 sums in a work-item, Intel's compiler spills registers.
_INTEL_TILES = {
    GroupTile(128, 128, 32, 512): 3.0,
    GroupTile(128, 64, 32, 256): 2.6,
    GroupTile(64, 64, 32, 128): 2.0,
    GroupTile(32, 64, 32, 128): 1.2,
    GroupTile(16, 64, 32, 64): 0.8,
    GroupTile(64, 16, 32, 64): 0.8,
}
#: Estimates, from RDNA 3's peak of 4 and the traffic in local memory.
_AMD_TILES = {
    GroupTile(128, 128, 32, 256): 2.8,
    GroupTile(128, 64, 32, 128): 2.6,
    GroupTile(64, 64, 32, 128): 2.0,
    GroupTile(32, 64, 32, 128): 1.3,
    GroupTile(16, 64, 32, 128): 0.9,
    GroupTile(64, 16, 32, 128): 0.9,
}


class _Costs(NamedTuple):
    """In cycles of a core, which is 128 lanes. These and the speeds above are fitted to NVIDIA's Hopper."""

    #: Of a K block's way to local memory, as far as the kernel itself does not hide it.
    latency: int
    #: Before and after the main loop: for each wave of work-groups, and for each sum.
    each_wave: int
    each_sum: float
    #: The dispatch that ends a split-K. That is mostly the host's time to launch it.
    combine: int
    each_staged_byte: float
    each_partial_byte: float
    #: For each wave, and each sum of one tile: the waits of an epilogue that takes a few sums at a time.
    each_serial_sum: float = 0


_THROUGH_REGISTERS = _Costs(1300, 8000, 0, 12000, 1 / 20, 1 / 20)
_ASYNCHRONOUS = _Costs(40, 700, 0.15, 9000, 0, 1 / 40, 0.23)
_TF32_COSTS = _Costs(400, 700, 0.23, 9000, 0, 1 / 30, 0.57)


class _Family(NamedTuple):
    speeds: dict[GroupTile, float]
    #: Of the operands that the tiles are given for. Narrower ones go deeper and faster in proportion.
    itemsize: int
    costs: _Costs = _THROUGH_REGISTERS


_FAMILIES: dict[type[Mma], _Family] = {
    FmaMma: _Family(_FMA_TILES, 4),
    DotMma: _Family(_FMA_TILES, 4),
    NvidiaMma: _Family(_NVIDIA_TILES, 2, _ASYNCHRONOUS),
    Tf32Mma: _Family(_TF32_TILES, 4, _TF32_COSTS),
    IntelMma: _Family(_INTEL_TILES, 2),
    IntelMma16: _Family(_INTEL_TILES, 2),
    Rdna3Mma: _Family(_AMD_TILES, 2),
    Rdna4Mma: _Family(_AMD_TILES, 2),
}

_SUMS_PER_CORE = 128 * 128 * 2
_ITEMS_PER_CORE = 1024
#: What NVIDIA's driver reports. A tile that needs more has a twin that does not.
_NVIDIA_LOCAL_BYTES = 48 << 10
#: The least depth of a split.
_MIN_SPLIT_DEPTH = 64


class Extents(NamedTuple):
    """The likely sizes of a product."""

    batches: int
    rows: int
    columns: int
    depth: int


class _Option(NamedTuple):
    tile: GroupTile
    speed: float
    #: Of an operand's element in local memory.
    itemsize: int
    costs: _Costs


def has_many_registers(gpu: Gpu) -> bool:
    return _MAX_SUMS[gpu.vendor] >= 64


def mma_for(gpu: Gpu, sums: DType, left: DType, right: DType) -> MmaKind:
    """The fastest that rounds neither operand, given the types that those are stored in."""
    unit = _MATRIX_UNITS[gpu.matrix_unit] if gpu.matrix_unit else None
    if (sums, left, right) == (INT32, UINT8, INT8):
        return MmaKind(unit or DotMma, INT8)
    if unit and left is right and left in HALF_TYPES:
        return MmaKind(unit, left)
    return MmaKind(Tf32Mma if unit is NvidiaMma and gpu.has_fast_tf32 and sums is FLOAT32 else FmaMma, sums)


@cache
def choose_splits(gpu: Gpu, kind: MmaKind, extents: Extents) -> int:
    options = _options(gpu, kind)
    counts = {factor << power for factor in (2, 3, 5) for power in range(10)}
    possible = [1, *sorted(count for count in counts if count * _MIN_SPLIT_DEPTH <= extents.depth)]
    return min(possible, key=lambda splits: min(_cycles(gpu, option, extents, splits) for option in options))


def choose_tile(gpu: Gpu, kind: MmaKind, extents: Extents, splits: int) -> GroupTile:
    return min(_options(gpu, kind), key=lambda option: _cycles(gpu, option, extents, splits)).tile


def fitted(kind: MmaKind, tile: GroupTile, nbytes: int) -> GroupTile:
    """With fewer stages or shallower blocks, if that much local memory calls for it."""
    while (mma := kind(tile)).nbytes > nbytes and (tile.stages > 2 or tile.depth > mma.min_depth):
        tile = tile._replace(stages=tile.stages - 1) if tile.stages > 2 else tile._replace(depth=tile.depth // 2)
    return tile


@cache
def _options(gpu: Gpu, kind: MmaKind) -> list[_Option]:
    """The tiles that the device can run."""
    (speeds, given_for, costs), itemsize = _FAMILIES[kind.mma], kind.operand.itemsize
    packed = given_for // itemsize
    max_sums = _MAX_SUMS[gpu.vendor] if issubclass(kind.mma, FmaMma) else _SUMS_PER_CORE
    deepened = {tile._replace(depth=tile.depth * packed): speed * packed for tile, speed in speeds.items()}
    return [
        _Option(fitted(kind, tile, gpu.local_bytes), speed, itemsize, costs)
        for tile, speed in deepened.items()
        if tile.items <= gpu.max_items and tile.rows * tile.columns <= max_sums * tile.items
        if kind.mma is not NvidiaMma or kind(tile).nbytes <= max(gpu.local_bytes, _NVIDIA_LOCAL_BYTES)
    ]


def _cycles(gpu: Gpu, option: _Option, extents: Extents, splits: int) -> float:
    tile, speed, itemsize, costs = option
    cores, area = cores_of(gpu), tile.rows * tile.columns
    groups = extents.batches * splits * -(-extents.rows // tile.rows) * -(-extents.columns // tile.columns)
    blocks = -(-extents.depth // (tile.depth * splits))
    groups_per_core = -(-groups // cores)
    resident = min(_SUMS_PER_CORE // area, _ITEMS_PER_CORE // tile.items)
    if not costs.each_staged_byte:
        # A core has twice the local memory that a group may take.
        nbytes = min(tile.stages, max(blocks, 1)) * tile.depth * (tile.rows + tile.columns) * itemsize
        resident = min(resident, 2 * gpu.local_bytes // nbytes)
    waves = -(-groups_per_core // max(resident, 1))
    busy = tile.depth * max(area / 128 / speed, (tile.rows + tile.columns) * itemsize * costs.each_staged_byte)
    # A group that is alone on its core has nothing to hide its waits behind.
    each_block = max(groups_per_core * busy, waves * (busy + costs.latency / max(tile.stages - 1, 1)))
    results = extents.batches * extents.rows * extents.columns
    combine = costs.combine + 8 * splits * results * costs.each_partial_byte / cores if splits > 1 else 0
    each_wave = costs.each_wave + area * costs.each_serial_sum
    return blocks * each_block + waves * each_wave + groups_per_core * area * costs.each_sum + combine
