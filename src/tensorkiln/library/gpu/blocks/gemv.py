"""GEMV by block weights, for one row or a few: the weights are read once, and unpacked in registers.

A work-group takes a tile of outputs. Its work-items stand in *slices*, which take turns with the units of the
depth, and whose sums meet in local memory. So nothing depends on the width of a subgroup, and work-items that run
together read the same activations.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from tensorkiln import sizes
from tensorkiln.dtypes import FLOAT32, INT32
from tensorkiln.kernel import KernelBuilder, Value, Variable, multiply_add
from tensorkiln.library.gpu.blocks.activations import UNIT_WORDS, Activations, Int8Unit, dot_bytes
from tensorkiln.library.gpu.blocks.layout import PANEL, UNIT
from tensorkiln.library.gpu.blocks.units import Group, Registers, Segment, apply_gate
from tensorkiln.library.gpu.gemm.tiling import has_many_registers
from tensorkiln.library.gpu.partition import cores_of, power_of_two
from tensorkiln.library.plan import Accessor, Store, preload
from tensorkiln.sizes import Size, ceil_divide, less, minimum, within
from tensorkiln.targets import Gpu

MAX_ROWS = 8
_MAX_ACROSS, _USUAL_ITEMS = 64, 256
#: So many work-items for each lane of the device have loads enough in flight.
_ITEMS_PER_LANE, _MIN_SLICES = 8, 8
#: The most registers that a work-item has weights on their way to.
_MAX_WORDS = 64
_Unpacked = TypeVar("_Unpacked")


class Tile(NamedTuple):
    rows: int
    #: The outputs of a work-item, and the work-items of a slice.
    outputs: int
    across: int
    slices: int
    #: How many units of each output a work-item has in flight.
    ahead: int

    @property
    def width(self) -> int:
        return self.outputs * self.across

    @property
    def items(self) -> int:
        return self.across * self.slices

    @property
    def local_bytes(self) -> int:
        return 4 * self.slices * self.rows * (self.width + 1)


def choose_tile(gpu: Gpu, rows: int, outputs: int, units: int, words: int) -> Tile:
    """`words` are the registers of a unit. The slices do not depend on the rows, and so neither does any result."""
    rows, is_roomy, usual_items = (
        min(power_of_two(rows), MAX_ROWS),
        has_many_registers(gpu),
        min(_USUAL_ITEMS, gpu.max_items),
    )
    to_fill = max(_power_within(_ITEMS_PER_LANE * gpu.lanes // outputs), _MIN_SLICES)
    slices = min(to_fill, usual_items // PANEL, power_of_two(-(-units // 2)))
    # Each load of activations serves all of a work-item's outputs.
    each = 1 if rows == 1 else 4 if is_roomy and words <= _MAX_WORDS // 4 else 2
    # A tenth of the cores may stay idle, since the others can take all the bandwidth.
    width = _power_within(outputs * 10 // (9 * cores_of(gpu)) // (2 if rows == 1 else 1))
    items = min(2 * usual_items, gpu.max_items) if rows == 1 and is_roomy else usual_items
    across = max(min(width // each, _MAX_ACROSS, items // slices), PANEL)
    room = _MAX_WORDS if is_roomy and rows == 1 and across * slices <= _USUAL_ITEMS else _MAX_WORDS // 2
    tile = Tile(rows, each, across, slices, min(_power_within(room // (each * words)), -(-units // slices)))
    while tile.local_bytes > gpu.local_bytes and tile.rows * tile.outputs > 1:
        tile = tile._replace(outputs=tile.outputs // 2) if tile.outputs > 1 else tile._replace(rows=tile.rows // 2)
    return tile


def _power_within(count: int) -> int:
    return 1 << max(count.bit_length() - 1, 0)


class Gemv:
    """One work-group's tile. Each output has its slices' sums added in a fixed order."""

    def __init__(
        self, k: KernelBuilder, tile: Tile, x: Activations, segments: Sequence[Segment], store: Store, gate: str | None
    ) -> None:
        self._k, self._tile, self._x, self._segments, self._store = k, tile, x, segments, store
        self._gate, self._count = gate, sizes.product(x.rows)
        # Tiles of the same weights run together, and meet in the cache.
        self._column, down = k.parallel(sum(map(self._tiles, segments)), ceil_divide(self._count, tile.rows))
        self._item, self._top = k.items(tile.items), down * tile.rows
        self._slice, self._place = self._item // tile.across, self._item % tile.across
        #: Rows past the end repeat the last.
        self._rows = [k.let(minimum(self._top + n, self._count - 1), below=self._count) for n in range(tile.rows)]
        self._held = [[Registers(k, segments) for _ in range(tile.outputs)] for _ in range(tile.ahead)]
        self._sums = [[k.variable(0, FLOAT32) for _ in range(tile.outputs)] for _ in self._rows]

    def quantize_and_multiply(self, sources: tuple[Accessor, ...]) -> None:
        """For one row. Each work-group quantises it for itself, which costs less than a dispatch would."""
        k, x = self._k, self._x
        units = x.quantize(k, self._tile.items, sources, ((0,) * len(x.rows), 0), x.units, self._start)
        self._multiply_int8(lambda _, unit: Int8Unit.at(units + unit * UNIT_WORDS))

    def multiply_int8(self, quantized: Accessor) -> None:
        self._start()
        self._multiply_int8(lambda row, unit: Int8Unit.at(quantized.pointer((row, unit, 0))))

    def multiply_floats(self, x: Accessor) -> None:
        self._start()
        for unit, weights in self._units(Segment.weights):
            for row, sums in zip(self._rows, self._sums, strict=True):
                for number, quads in enumerate(zip(*weights, strict=True)):
                    with self._k.vector(4) as lane:
                        values = x[*sizes.unflatten(row, self._x.rows), unit * UNIT + 4 * number + lane]
                    for total, quad in zip(sums, quads, strict=True):
                        for n in range(4):
                            total.set(multiply_add(values.lane(n), quad.lane(n), total.get()))
        self._finish(None)

    def _multiply_int8(self, load: Callable[[Size, Size], Int8Unit]) -> None:
        k, tile = self._k, self._tile
        squares = [k.variable(0, FLOAT32) for _ in self._rows]
        for unit, held in self._units(Segment.groups):
            for row, sums, own in zip(self._rows, self._sums, squares, strict=True):
                x = load(row, unit)
                own.set(own.get() + x.squares)
                for total, groups in zip(sums, held, strict=True):
                    _add_product(total, groups, x)
        if self._x.epsilon is None:
            self._finish(None)
            return
        shared = k.local(FLOAT32, tile.slices * tile.rows)
        with k.when(less(self._place, 1)):
            for number, own in enumerate(squares):
                shared[number * tile.slices + self._slice] = own.get()
        self._finish(lambda n: self._x.norm_factor(_sum([shared[n * tile.slices + s] for s in range(tile.slices)])))

    def _tiles(self, segment: Segment) -> int:
        return -(-segment.layout.rows // self._tile.width)

    def _in_own_segment(self) -> Iterator[tuple[Segment, Size]]:
        """Branch on the tile's segment, and give the tile's first row there."""
        first = 0
        for segment in self._segments:
            count, own = self._tiles(segment), self._column - first
            with self._k.when(within(own, count)), self._k.confined():
                yield segment, self._k.let(own, below=count) * self._tile.width
            first += count

    def _start(self) -> None:
        for segment, left in self._in_own_segment():
            self._load(segment, left, 0)

    def _unit(self, iteration: Size, number: int) -> Size:
        return (iteration * self._tile.ahead + number) * self._tile.slices + self._slice

    def _load(self, segment: Segment, left: Size, iteration: Size) -> None:
        k, units, rows = self._k, self._x.units, segment.layout.rows
        for number, held in enumerate(self._held):
            with k.when(less(unit := self._unit(iteration, number), units)):
                for output, registers in enumerate(held):
                    row = left + output * self._tile.across + self._place
                    registers.load(segment, minimum(row, rows - 1) if rows % self._tile.width else row, unit)

    def _units(self, unpack: Callable[[Segment, list[Value]], _Unpacked]) -> Iterator[tuple[Size, list[_Unpacked]]]:
        """This work-item's, each with the weights of its outputs. The first must be on their way."""
        k, tile, units = self._k, self._tile, self._x.units
        iterations = -(-units // (tile.slices * tile.ahead))
        for segment, left in self._in_own_segment():
            for iteration in k.loop(iterations, unroll=1):
                for number, held in enumerate(self._held):
                    with k.when(less(unit := self._unit(iteration, number), units)):
                        yield k.let(unit, below=units), [unpack(segment, each.words(segment)) for each in held]
                with k.when(less(iteration + 1, iterations)):
                    self._load(segment, left, k.let(iteration + 1, below=iterations))

    def _finish(self, factor: Callable[[Size], Value] | None) -> None:
        """`factor` takes a row's number in the tile."""
        k, tile, area = self._k, self._tile, self._tile.rows * self._tile.width
        partials = k.local(FLOAT32, tile.slices * area)
        for number, sums in enumerate(self._sums):
            for own, total in enumerate(sums):
                partials[self._slice * area + number * tile.width + own * tile.across + self._place] = total.get()
        k.barrier()
        run = 2 if self._gate else 1
        for step in k.loop(-(-area // (run * tile.items)), unroll=1):
            position = (step * tile.items + self._item) * run
            line, (output, has_output) = position // tile.width, self._output(position % tile.width)
            with k.when(less(position, area) * less(self._top + line, self._count) * has_output):
                row = sizes.unflatten(k.let(self._top + line, below=self._count), self._x.rows)
                finish = preload(self._store, (*row, output // run))
                totals = _sum([partials.load(n * area + position, run) for n in range(tile.slices)])
                totals = totals * factor(line) if factor else totals
                finish(apply_gate(self._gate, totals) if self._gate else totals)

    def _output(self, place: Size) -> tuple[Size, Size]:
        """The product's output at a place in the tile, and whether there is one: a segment's last tile has gaps."""
        position = output = self._column * self._tile.width + place
        is_real: Size = 1
        end = 0
        for segment in self._segments:
            end += self._tiles(segment) * self._tile.width
            if gap := -segment.layout.rows % self._tile.width:
                is_real *= 1 - within(position - end + gap, gap)
                output -= gap * (1 - less(position, end))
        return self._k.let(output, below=sum(each.layout.rows for each in self._segments)), is_real


def _add_product(total: Variable, groups: Sequence[Group], x: Int8Unit) -> None:
    sums, quads = x.half_sums if len(groups) == 2 else [_sum(x.half_sums)], iter(x.quads)
    terms = []
    for group, own in zip(groups, sums, strict=True):
        dot = own * -group.zero if group.zero else own.builder.constant(0, INT32)
        for codes in group.quads:
            dot = dot_bytes(codes, next(quads), dot)
        terms += [(dot, group.scale)] + ([] if group.minimum is None else [(own, group.minimum)])
    product = terms[0][0].to(FLOAT32) * terms[0][1]
    for integer, factor in terms[1:]:
        product = multiply_add(integer.to(FLOAT32), factor, product)
    total.set(multiply_add(product, x.scale, total.get()))


def _sum(terms: Sequence[Value]) -> Value:
    return functools.reduce(operator.add, terms)
