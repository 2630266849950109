"""Choosing a product's tile, and into how many parts to cut its depth. A model decides; nothing is tried."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from tensorkiln.dtypes import FLOAT32
from tensorkiln.library.gpu.gemm.mma import UNITS, Mma, NvidiaUnit, PlainMma, Tile
from tensorkiln.library.gpu.partition import cores_of
from tensorkiln.targets import Gpu

#: The most sums that a work-item holds with no matrix unit. Intel's have half the registers, at their usual width.
_MOST_SUMS = {"nvidia": 64, "amd": 64, "intel": 32, "other": 16}

#: Each tile, with the multiply-adds that it gets from a lane in a cycle.
_PLAIN_TILES = {
    Tile(64, 128, 16, 128): 0.70,
    Tile(128, 64, 16, 128): 0.66,
    Tile(128, 64, 16, 256): 0.63,
    Tile(64, 64, 16, 128): 0.58,
    Tile(64, 64, 32, 256): 0.48,
    Tile(128, 32, 16, 128): 0.48,
    Tile(32, 64, 32, 128): 0.47,
    Tile(64, 32, 32, 128): 0.44,
    Tile(32, 32, 32, 128): 0.33,
    Tile(16, 64, 32, 128): 0.32,
    Tile(128, 8, 16, 128): 0.20,
    Tile(16, 16, 32, 64): 0.19,
    Tile(16, 16, 32, 16): 0.05,
}
_NVIDIA_TILES = {
    Tile(128, 128, 32, 128, 3): 8.0,
    Tile(128, 64, 32, 128, 4): 6.0,
    Tile(64, 128, 32, 128, 4): 6.0,
    Tile(64, 64, 64, 128, 3): 4.0,
    Tile(32, 64, 64, 128, 4): 2.5,
    Tile(128, 16, 32, 128, 4): 1.0,
    Tile(16, 64, 64, 128, 4): 1.5,
}
#: With more than 32 sums in a work-item, Intel's compiler spills registers.
_INTEL_TILES = {
    Tile(128, 128, 32, 512): 3.0,
    Tile(128, 64, 32, 256): 2.6,
    Tile(64, 64, 32, 128): 2.0,
    Tile(32, 64, 32, 128): 1.2,
    Tile(16, 64, 32, 64): 0.8,
    Tile(64, 16, 32, 64): 0.8,
}

# Times are in cycles, and a core is 128 lanes. These and the speeds above are fitted to NVIDIA's Hopper.
_MEMORY_LATENCY = 1300
_START_AND_END = 8000
_JOIN = 12000
_BYTES_IN_A_CYCLE = 20
_SUMS_IN_A_CORE = 128 * 128 * 2
_ITEMS_IN_A_CORE = 1024
#: The least depth of a part.
_LEAST_PART = 64


class Extents(NamedTuple):
    """The likely sizes of a product."""

    batches: int
    rows: int
    columns: int
    depth: int


class _Option(NamedTuple):
    tile: Tile
    speed: float
    #: Of an operand's element in local memory.
    itemsize: int


def has_many_registers(gpu: Gpu) -> bool:
    return _MOST_SUMS[gpu.vendor] >= 64


def multiplier_for(gpu: Gpu, *, is_half: bool) -> type[Mma]:
    return UNITS[gpu.matrix_unit] if is_half and gpu.matrix_unit else PlainMma


@cache
def choose_parts(gpu: Gpu, extents: Extents, *, is_half: bool) -> int:
    options = _options(gpu, is_half=is_half)
    counts = [
        count for power in range(10) for count in (2 << power, 3 << power) if count * _LEAST_PART <= extents.depth
    ]
    return min([1, *counts], key=lambda parts: min(_cycles(gpu, option, extents, parts) for option in options))


def choose_tile(gpu: Gpu, extents: Extents, parts: int, *, is_half: bool) -> Tile:
    return min(_options(gpu, is_half=is_half), key=lambda option: _cycles(gpu, option, extents, parts)).tile


def fitted(kind: type[Mma], tile: Tile, nbytes: int) -> Tile:
    """With fewer stages or shallower blocks, if that much local memory calls for it."""
    while kind(tile, FLOAT32).nbytes > nbytes and (tile.stages > 2 or tile.depth > max(kind.least[2], 4)):
        tile = tile._replace(stages=tile.stages - 1) if tile.stages > 2 else tile._replace(depth=tile.depth // 2)
    return tile


@cache
def _options(gpu: Gpu, *, is_half: bool) -> list[_Option]:
    """The tiles that the device can run."""
    kind = multiplier_for(gpu, is_half=is_half)
    if kind is PlainMma:
        most = _MOST_SUMS[gpu.vendor]
        speeds = {tile: speed for tile, speed in _PLAIN_TILES.items() if tile.rows * tile.columns <= most * tile.items}
    else:
        speeds = _NVIDIA_TILES if kind is NvidiaUnit else _INTEL_TILES
    return [
        _Option(fitted(kind, tile, gpu.local_bytes), speed, 4 if kind is PlainMma else 2)
        for tile, speed in speeds.items()
        if tile.items <= gpu.most_items
    ]


def _cycles(gpu: Gpu, option: _Option, extents: Extents, parts: int) -> float:
    tile, speed, itemsize = option
    cores, area = cores_of(gpu), tile.rows * tile.columns
    groups = extents.batches * parts * -(-extents.rows // tile.rows) * -(-extents.columns // tile.columns)
    blocks = -(-extents.depth // (tile.depth * parts))
    in_turn = -(-groups // cores)
    waves = -(-in_turn // max(min(_SUMS_IN_A_CORE // area, _ITEMS_IN_A_CORE // tile.items), 1))
    busy = tile.depth * max(area / 128 / speed, (tile.rows + tile.columns) * itemsize / _BYTES_IN_A_CYCLE)
    # A group that is alone on its core has nothing to hide its waits behind.
    each_block = max(in_turn * busy, waves * (busy + _MEMORY_LATENCY / max(tile.stages - 1, 1)))
    results = extents.batches * extents.rows * extents.columns
    join = _JOIN + 8 * parts * results / (cores * _BYTES_IN_A_CYCLE) if parts > 1 else 0
    return blocks * each_block + waves * _START_AND_END + join
