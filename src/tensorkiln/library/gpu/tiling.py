"""Choosing a product's tile, and into how many parts to cut its depth. A model decides; nothing is tried."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from tensorkiln.dtypes import FLOAT32
from tensorkiln.library.gpu.matrix_units import UNITS, IntelUnit, NvidiaUnit
from tensorkiln.library.gpu.multipliers import Multiplier, PlainMultiplier, Tile
from tensorkiln.library.gpu.work import cores_of
from tensorkiln.targets import Gpu

#: The most sums that a work-item holds with no matrix unit. Intel's have half the registers, at their usual width.
_MOST_SUMS = {"nvidia": 64, "amd": 64, "intel": 32, "other": 16}

#: Each tile, with the share of a core's peak that it reaches.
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


class Extents(NamedTuple):
    """The likely sizes of a product."""

    batches: int
    rows: int
    columns: int
    depth: int


def has_many_registers(gpu: Gpu) -> bool:
    return _MOST_SUMS[gpu.vendor] >= 64


def multiplier_for(gpu: Gpu, *, is_half: bool) -> type[Multiplier]:
    return UNITS[gpu.matrix_unit] if is_half and gpu.matrix_unit else PlainMultiplier


@cache
def choose_parts(gpu: Gpu, kind: type[Multiplier], extents: Extents) -> int:
    counts = [count for power in range(10) for count in (2 << power, 3 << power) if count * 64 <= extents.depth]
    return min([1, *counts], key=lambda parts: min(_cycles(gpu, *each, extents, parts) for each in _tiles(gpu, kind)))


@cache
def choose_tile(gpu: Gpu, kind: type[Multiplier], extents: Extents, parts: int) -> Tile:
    return min(_tiles(gpu, kind), key=lambda each: _cycles(gpu, *each, extents, parts))[0]


def fitted(kind: type[Multiplier], tile: Tile, nbytes: int) -> Tile:
    """With fewer stages or shallower blocks, if that much local memory calls for it."""
    while kind(tile, FLOAT32).nbytes > nbytes and (tile.stages > 2 or tile.depth > max(kind.least[2], 4)):
        tile = tile._replace(stages=tile.stages - 1) if tile.stages > 2 else tile._replace(depth=tile.depth // 2)
    return tile


def _tiles(gpu: Gpu, kind: type[Multiplier]) -> Iterator[tuple[Tile, float, int]]:
    """Those that the device can run, each with its speed and the bytes of an operand's element."""
    is_plain = not issubclass(kind, NvidiaUnit | IntelUnit)
    for tile, speed in (_PLAIN_TILES if is_plain else _NVIDIA_TILES if kind is NvidiaUnit else _INTEL_TILES).items():
        if tile.items <= gpu.most_items and (
            not is_plain or tile.rows * tile.columns <= _MOST_SUMS[gpu.vendor] * tile.items
        ):
            yield fitted(kind, tile, gpu.local_bytes), speed, 4 if is_plain else 2


def _cycles(gpu: Gpu, tile: Tile, speed: float, itemsize: int, extents: Extents, parts: int) -> float:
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
