"""The cost model that chooses a GEMM's tile and its number of K splits. There is no autotuning."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from tensorkiln.dtypes import FLOAT32
from tensorkiln.library.gpu.gemm.mma import MATRIX_UNITS, FmaMma, GroupTile, Mma, NvidiaMma
from tensorkiln.library.gpu.partition import cores_of
from tensorkiln.targets import Gpu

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
_NVIDIA_TILES = {
    GroupTile(128, 128, 32, 128, 3): 8.0,
    GroupTile(128, 64, 32, 128, 4): 6.0,
    GroupTile(64, 128, 32, 128, 4): 6.0,
    GroupTile(64, 64, 64, 128, 3): 4.0,
    GroupTile(32, 64, 64, 128, 4): 2.5,
    GroupTile(128, 16, 32, 128, 4): 1.0,
    GroupTile(16, 64, 64, 128, 4): 1.5,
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

# Times are in cycles, and a core is 128 lanes. These and the speeds above are fitted to NVIDIA's Hopper.
_MEMORY_LATENCY = 1300
_PROLOGUE_AND_EPILOGUE = 8000
_COMBINE = 12000
_BYTES_PER_CYCLE = 20
_SUMS_PER_CORE = 128 * 128 * 2
_ITEMS_PER_CORE = 1024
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


def has_many_registers(gpu: Gpu) -> bool:
    return _MAX_SUMS[gpu.vendor] >= 64


def mma_for(gpu: Gpu, *, is_half: bool) -> type[Mma]:
    return MATRIX_UNITS[gpu.matrix_unit] if is_half and gpu.matrix_unit else FmaMma


@cache
def choose_splits(gpu: Gpu, extents: Extents, *, is_half: bool) -> int:
    options = _options(gpu, is_half=is_half)
    counts = [
        count for power in range(10) for count in (2 << power, 3 << power) if count * _MIN_SPLIT_DEPTH <= extents.depth
    ]
    return min([1, *counts], key=lambda splits: min(_cycles(gpu, option, extents, splits) for option in options))


def choose_tile(gpu: Gpu, extents: Extents, splits: int, *, is_half: bool) -> GroupTile:
    return min(_options(gpu, is_half=is_half), key=lambda option: _cycles(gpu, option, extents, splits)).tile


def fitted(mma_type: type[Mma], tile: GroupTile, nbytes: int) -> GroupTile:
    """With fewer stages or shallower blocks, if that much local memory calls for it."""
    while mma_type(tile, FLOAT32).nbytes > nbytes and (tile.stages > 2 or tile.depth > max(mma_type.min_shape[2], 4)):
        tile = tile._replace(stages=tile.stages - 1) if tile.stages > 2 else tile._replace(depth=tile.depth // 2)
    return tile


@cache
def _options(gpu: Gpu, *, is_half: bool) -> list[_Option]:
    """The tiles that the device can run."""
    mma_type = mma_for(gpu, is_half=is_half)
    if mma_type is FmaMma:
        max_sums = _MAX_SUMS[gpu.vendor]
        speeds = {
            tile: speed for tile, speed in _FMA_TILES.items() if tile.rows * tile.columns <= max_sums * tile.items
        }
    else:
        speeds = _NVIDIA_TILES if mma_type is NvidiaMma else _INTEL_TILES
    return [
        _Option(fitted(mma_type, tile, gpu.local_bytes), speed, 4 if mma_type is FmaMma else 2)
        for tile, speed in speeds.items()
        if tile.items <= gpu.max_items
    ]


def _cycles(gpu: Gpu, option: _Option, extents: Extents, splits: int) -> float:
    tile, speed, itemsize = option
    cores, area = cores_of(gpu), tile.rows * tile.columns
    groups = extents.batches * splits * -(-extents.rows // tile.rows) * -(-extents.columns // tile.columns)
    blocks = -(-extents.depth // (tile.depth * splits))
    groups_per_core = -(-groups // cores)
    waves = -(-groups_per_core // max(min(_SUMS_PER_CORE // area, _ITEMS_PER_CORE // tile.items), 1))
    busy = tile.depth * max(area / 128 / speed, (tile.rows + tile.columns) * itemsize / _BYTES_PER_CYCLE)
    # A group that is alone on its core has nothing to hide its waits behind.
    each_block = max(groups_per_core * busy, waves * (busy + _MEMORY_LATENCY / max(tile.stages - 1, 1)))
    results = extents.batches * extents.rows * extents.columns
    combine = _COMBINE + 8 * splits * results / (cores * _BYTES_PER_CYCLE) if splits > 1 else 0
    return blocks * each_block + waves * _PROLOGUE_AND_EPILOGUE + combine
