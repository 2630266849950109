"""The cost model of Winograd convolution: which algorithm each axis takes, and when the filters are transformed.

Costs are counted in multiply-adds of vectors. Larger tiles need fewer of them, but have larger transforms, overhang the
image further, and make larger rounding errors.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from tensorkiln.dtypes import FLOAT32
from tensorkiln.library.cpu.conv.toom_cook import Algorithm, for_doubled_input, in_pieces, toom_cook
from tensorkiln.library.cpu.conv.winograd_tiling import Axis, Tiling
from tensorkiln.ops import Window
from tensorkiln.ops.views import numbers
from tensorkiln.sizes import Shape, guess

#: An algorithm must promise this much more speed than direct convolution, times its error growth to this power.
_MIN_GAIN, _ERROR_PRICE = 1.1, 0.09
#: A little more than that of F(4×6, 3×3), and of F(6×6, 3×3). The second takes fused multiply-adds and short K blocks.
_MAX_ERROR_GROWTH, _MAX_CAREFUL_GROWTH = 12, 21
#: Of one phase of a stride. The guard has a bit for each output of a tile.
_MAX_POINTS, _MAX_TILE = 10, 8
#: With a single axis, more points than this or than twice the taps would double the error to save an eighth.
_FREE_POINTS = 6
#: A long window, which may have no equal segments, is also tried in pieces. Their transforms are unrolled together.
_MAX_PIECED_TAPS, _PIECED_TILE = 19, 4

#: For each vector of each point: one pass of the input's or the output's transform, and moving it through the caches.
_PASS_COST, _POINT_MOVE_COST = 4, 5
#: For each vector of a filter's point and each block of tiles: fetching it, or transforming it into L2 or into L1.
_FETCH_COST, _L2_FILTER_COST, _L1_FILTER_COST = 2, 9, 3.5
#: Memory delivers a vector no faster than this.
_STREAM_COST = 22
#: What the short K blocks that fit into L1 do to the GEMMs, and their length.
_L1_SLOWDOWN, L1_K_BLOCK = 1.15, 8
#: Finding a tile, its guard and the calls.
_TILE_COST = 150
#: An entry of an indirection buffer, and a direct convolution's moving a vector of its input or its output.
_ADDRESS_COST, _PIXEL_MOVE_COST = 3, 8

#: Filters are stored transformed if they then take no more than the first of these, or than the second while enough
#: tiles share each fetch of them to hide it.
_SMALL_FILTER_BYTES, _LARGE_FILTER_BYTES = 4 << 20, 50 << 20
_FEW_TILES, _MANY_TILES = 24, 48
#: Storing them so must make a layer this many times as fast, to be worth the memory.
_MIN_STORED_GAIN = 1.05
#: How many tiles share the filters' cost.
MAX_BLOCK_TILES = 72
_FEW_CHANNELS = 8
#: The least length that a signal, and an image, of any size is taken to have: as a large one, and as a small one.
_LIKELY_LENGTHS = {1: (256, 128), 2: (28, 16)}


class Filters(Enum):
    """Where the GEMMs find the transformed filters."""

    #: Transformed at compile time.
    STORED = auto()
    #: Transformed as they are needed, in long K blocks of wide panels.
    IN_L2 = auto()
    #: The same, in short K blocks of narrow panels. With few tiles, the trip to L2 would cost as much as the GEMMs.
    IN_L1 = auto()


class Problem(NamedTuple):
    """A convolution, as the cost model sees it. Channels and filters are those of one group."""

    batch: int
    channels: int
    filters: int
    windows: tuple[Window, ...]
    lengths: tuple[int, ...]
    #: For each axis, whether the length is only a guess, and whether the input has each of its elements twice.
    is_guessed: tuple[bool, ...]
    is_doubled: tuple[bool, ...]
    #: Whether the last axis's taps have been counted as channels, because there are too few of those to fill a vector.
    merges_taps: bool
    lanes: int = 16
    has_fma: bool = True
    #: Whether the filters are known now, and may be stored transformed.
    may_pretransform: bool = True

    @staticmethod
    def of(result: Shape, weights: Shape, windows: Sequence[Window], groups: int) -> Problem | None:
        if not windows or not all(isinstance(size, int) and size for size in weights):
            return None
        (filters, channels, *taps), rank = numbers(weights), len(windows)
        is_guessed = tuple(not isinstance(length, int) for length in result[2:])
        lengths = tuple(max(guess(length), 1) for length in result[2:])
        windows = tuple(window._replace(before=guess(window.before), after=0) for window in windows)
        if merges_taps := channels < _FEW_CHANNELS and groups == windows[-1].dilation == 1 and taps[-1] > 1:
            channels, windows = channels * taps[-1], (*windows[:-1], Window(1))
        batch, is_doubled = max(guess(result[0]), 1), (False,) * rank
        return Problem(batch, channels, filters // groups, windows, lengths, is_guessed, is_doubled, merges_taps)


@dataclass(frozen=True)
class Choice:
    algorithms: tuple[Algorithm, ...]
    filters: Filters
    #: How many times as fast as direct convolution it should be.
    gain: float

    def tiling(self, result: Shape, windows: Sequence[Window]) -> Tiling:
        return Tiling(result[0], tuple(map(Axis, windows, result[2:], self.algorithms)))


def gain(result: Shape, weights: Shape, windows: Sequence[Window], groups: int = 1) -> float:
    """How many times as fast as a direct fp32 convolution with these constant weights Winograd's should be, or 1.

    The batch is taken to be one image.
    """
    problem = Problem.of((1, *result[1:]), weights, windows, groups)
    choice = problem and choose(problem)
    return choice.gain if choice else 1


@cache
def choose(problem: Problem) -> Choice | None:
    """The fastest algorithm once its error is priced in, unless that is direct convolution.

    Guesses of lengths are low for most images, so filters are stored if that suits larger ones. If they are too large
    for that, each call pays for them, which matters most on small images.
    """
    large, small = _LIKELY_LENGTHS[min(len(problem.windows), 2)]
    choice = _fastest(_scaled(problem, 2, large))
    return choice if choice and choice.filters is Filters.STORED else _fastest(_scaled(problem, 1, small))


def _scaled(problem: Problem, factor: int, least: int) -> Problem:
    axes = zip(problem.lengths, problem.is_guessed, strict=True)
    return problem._replace(lengths=tuple(max(factor * size, least) if is_guess else size for size, is_guess in axes))


@cache
def _fastest(problem: Problem) -> Choice | None:
    rank = len(problem.windows)
    axes = [list(_candidates(problem, axis)) if axis >= rank - 2 else [toom_cook(1, 1)] for axis in range(rank)]
    best, best_merit = None, _MIN_GAIN
    for algorithms in itertools.product(*axes):
        growth = math.prod(each.error_growth for each in algorithms)
        if not 1 < growth <= _MAX_CAREFUL_GROWTH:
            continue
        choice = _estimate(problem, algorithms)
        is_accurate = growth <= _MAX_ERROR_GROWTH or (problem.has_fma and choice.filters is not Filters.IN_L2)
        if is_accurate and (merit := choice.gain / growth**_ERROR_PRICE) > best_merit:
            best, best_merit = choice, merit
    return best


def _candidates(problem: Problem, axis: int) -> Iterator[Algorithm]:
    size, stride, dilation, before, _ = problem.windows[axis]
    assert isinstance(size, int) and isinstance(before, int)
    yield toom_cook(1, 1)
    if stride > 1 and dilation > 1:
        return
    if stride == 1 and _MAX_POINTS <= size <= _MAX_PIECED_TAPS:
        yield in_pieces(_PIECED_TILE, size, _MAX_POINTS - _PIECED_TILE)
    for taps in (taps for taps in range(stride + 1, min(size, _MAX_POINTS * stride) + 1) if size % taps == 0):
        longest_phase = -(-taps // stride)
        points = _MAX_POINTS if len(problem.windows) > 1 else min(max(_FREE_POINTS, 2 * longest_phase), _MAX_POINTS)
        for tile in range(2, min(points + 1 - longest_phase, _MAX_TILE, problem.lengths[axis] + 1) + 1):
            algorithm = toom_cook(tile, taps, stride)
            starts_alike = taps == size and dilation == 1 and tile * stride % 2 == 0
            yield for_doubled_input(algorithm, before % 2) if problem.is_doubled[axis] and starts_alike else algorithm


def _estimate(problem: Problem, algorithms: tuple[Algorithm, ...]) -> Choice:
    tiles, taps = float(problem.batch), math.prod(numbers([window.size for window in problem.windows]))
    for axis, is_guessed in zip(
        map(Axis, problem.windows, problem.lengths, algorithms), problem.is_guessed, strict=True
    ):
        # A length that is only a guess is as likely to end anywhere in a tile.
        tile = axis.algorithm.tile
        tiles *= (guess(axis.length) + (tile - 1) / 2) / tile if is_guessed else guess(axis.tiles)
    points, passes = math.prod(each.points for each in algorithms), sum(each.points > 1 for each in algorithms)
    segments = taps // math.prod(each.taps for each in algorithms)
    inputs, outputs = -(-problem.channels // problem.lanes), -(-problem.filters // problem.lanes)
    vectors = segments * problem.channels * outputs

    gemms = _gemm_costs(
        problem, tiles, points * vectors, math.prod(each.filter_points for each in algorithms) * vectors
    )
    if tiles > _FEW_TILES or segments * problem.channels % L1_K_BLOCK:
        del gemms[Filters.IN_L1]
    filters = min(gemms, key=lambda mode: gemms[mode] * (_MIN_STORED_GAIN if mode is Filters.STORED else 1))
    transforms = (segments * inputs + outputs) * (passes * _PASS_COST + _POINT_MOVE_COST) + segments * _ADDRESS_COST
    cost = gemms[filters] + tiles * (points * transforms + _TILE_COST)

    direct_pixel = taps * (problem.channels * outputs + _ADDRESS_COST) + (inputs + outputs) * _PIXEL_MOVE_COST
    return Choice(algorithms, filters, problem.batch * math.prod(problem.lengths) * direct_pixel / cost)


def _gemm_costs(problem: Problem, tiles: float, tile_products: int, filter_vectors: int) -> dict[Filters, float]:
    """Of all the GEMMs, with what it takes to bring them their filters."""
    products, fetched = tiles * tile_products, math.ceil(tiles / MAX_BLOCK_TILES) * filter_vectors
    costs = {
        Filters.IN_L2: products + fetched * _L2_FILTER_COST,
        Filters.IN_L1: products * _L1_SLOWDOWN + fetched * _L1_FILTER_COST,
    }
    max_bytes = _LARGE_FILTER_BYTES if tiles >= _MANY_TILES else _SMALL_FILTER_BYTES
    if problem.may_pretransform and filter_vectors * problem.lanes * FLOAT32.itemsize <= max_bytes:
        costs[Filters.STORED] = max(products + fetched * _FETCH_COST, filter_vectors * _STREAM_COST)
    return costs
