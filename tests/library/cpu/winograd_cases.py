"""Convolutions that cover the forms of Winograd's algorithm, each held to its own whatever the cost model thinks."""

from typing import NamedTuple

from tensorkiln import ops
from tensorkiln.library.cpu.conv import winograd
from tensorkiln.library.cpu.conv.toom_cook import for_doubled_input, in_pieces, toom_cook
from tensorkiln.library.cpu.conv.winograd_cost import Choice, Filters
from tensorkiln.ops import Window
from tensorkiln.ops.nn.resize import CoordinateMap, ResizeNearest
from tests.library.networks import Compiled, network_of, random

SAME, HALVING = Window(3, 1, 1, 1, 1), Window(3, 2, 1, 1, 1)


class Case(NamedTuple):
    windows: list[Window]
    #: The tile and the taps of each axis's algorithm.
    algorithms: list[tuple[int, int]]
    mode: Filters = Filters.STORED
    channels: int = 24
    filters: int = 35
    groups: int = 1
    is_upsampled: bool = False


CASES = {
    "6x6": Case([SAME, SAME], [(6, 3), (6, 3)], channels=64),
    "4x6": Case([SAME, Window(3, after=2)], [(4, 3), (6, 3)], Filters.IN_L2, channels=133),
    "4x7": Case([SAME, SAME], [(4, 3), (7, 3)]),
    "5x5": Case([SAME, SAME], [(5, 3), (5, 3)], Filters.IN_L1),
    "stride 2": Case([HALVING, HALVING], [(4, 3), (7, 3)]),
    "stride 2, in L2": Case([HALVING, Window(5, 2, 1, 0, 3)], [(4, 3), (3, 5)], Filters.IN_L2),
    "stride 2, in L1": Case([HALVING, HALVING], [(7, 3), (2, 3)], Filters.IN_L1),
    "dilated": Case([Window(3, 1, 2, 2, 2), Window(5, 1, 3, 6, 6)], [(3, 3), (4, 5)]),
    "upsampled": Case([SAME, SAME], [(6, 3), (6, 3)], is_upsampled=True),
    "upsampled, in L2": Case([SAME, SAME], [(2, 3), (6, 3)], Filters.IN_L2, is_upsampled=True),
    "1x3": Case([Window(2, 2), SAME], [(1, 1), (4, 3)]),
    "a stem": Case([Window(7, 2, 1, 3, 3)] * 2, [(7, 7), (1, 1)], channels=3),
    "3-D": Case([SAME, SAME, SAME], [(1, 1), (2, 3), (4, 3)], channels=9),
    "1-D": Case([Window(7, 1, 12, 36, 36)], [(4, 7)], filters=70),
    "1-D, in pieces": Case([Window(11, 1, 3, 15, 15)], [(4, 11)]),
    "1-D, stride 3": Case([Window(7, 3)], [(5, 7)], Filters.IN_L2),
    "1-D, long and grouped": Case([Window(32, 1, 1, 16, 15)], [(5, 4)], channels=60, filters=51, groups=3),
    "1-D, deep": Case([Window(8, 2, 1, 4, 0)], [(5, 4)], channels=300),
}


def compiled_case(name, monkeypatch, **options):
    """A model of dynamic sizes, an input of a fair size, and the weights, which the model's reference takes too."""
    case = CASES[name]
    rank = len(case.windows)

    def choose(problem):
        algorithms = []
        for window, is_doubled, (tile, taps) in zip(case.windows, problem.is_doubled, case.algorithms, strict=True):
            assert is_doubled == case.is_upsampled
            stride = window.stride if tile > 1 else 1
            algorithm = in_pieces(tile, taps, 6) if taps > 10 else toom_cook(tile, taps, stride)
            algorithms.append(for_doubled_input(algorithm, window.before % 2) if is_doubled else algorithm)
        return Choice(tuple(algorithms), case.mode, 2)

    def layer(x, weights):
        for axis in range(2, x.rank) if case.is_upsampled else ():
            x = ops.apply(ResizeNearest(axis, CoordinateMap(2 * x.shape[axis], 1, 0, 2)), x)
        return ops.conv(x, weights, case.windows, case.groups)

    monkeypatch.setattr(winograd, "choose", choose)
    weights = random(case.filters, case.channels // case.groups, *(window.size for window in case.windows)) / 16
    types = ("n", case.channels, *"dhw"[-rank:]), weights.shape
    compiled = Compiled(lambda x, _: layer(x, ops.constant(weights)), *types, **options)
    compiled.reference = network_of(layer, *types)
    assert "winograd conv" in compiled.kinds
    return compiled, random(2, case.channels, *{1: [13 * 17], 2: [18, 23], 3: [3, 9, 14]}[rank]), weights
