"""Layout assignment. The graph has no layouts: each stored tensor takes the order of axes that its kernels favour."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from tensorkiln import ops, sizes
from tensorkiln.dtypes import DType
from tensorkiln.graph import Tensor
from tensorkiln.host.program import Alias, Stored
from tensorkiln.kernel import Buffer
from tensorkiln.library.plan import Order, row_major
from tensorkiln.sizes import Index, Shape, Size, Symbol, guess, symbols_of
from tensorkiln.sizes.choices import NonNegative
from tensorkiln.sizes.division import Quotient
from tensorkiln.sizes.polynomial import atoms_of, memoized


def name_of(tensor: Tensor) -> str:
    return tensor.name or (tensor.node.origins[-1] if tensor.node and tensor.node.origins else "")


def new_stored(tensor: Tensor, order: Order, dtype: DType | None = None) -> Stored:
    name = name_of(tensor)
    return Stored(name, Buffer(name, dtype or tensor.dtype, tensor.count), tensor.shape, order)


def with_alias(stored: Stored, alias: Alias | None) -> Stored:
    if alias is None:
        return stored
    aliased = replace(stored, alias=alias)
    return replace(aliased, buffer=Buffer(stored.buffer.name, stored.buffer.dtype, sizes.product(aliased.extents)))


def offset_in(stored: Stored, index: Index) -> Size:
    extents = stored.extents
    return sizes.flatten([index[axis] for axis in stored.order], [extents[axis] for axis in stored.order])


def any_index(shape: Shape) -> Index:
    """An index of fresh symbols."""
    return tuple(0 if size == 1 else Symbol(f"i{axis}", below=size).size for axis, size in enumerate(shape))


def look_through_views(tensor: Tensor, index: Index) -> tuple[Tensor, Index]:
    while tensor.node and isinstance(view := tensor.node.operator, ops.View):
        tensor = tensor.node.inputs[0]
        index = view.source_index(index, tensor.shape)
    return tensor, index


def order_following(index: Index, loops: Index) -> Order:
    """The layout in which an index moves forward through memory, as these loops run, outermost first."""
    depths = {sizes.as_atom(loop): depth for depth, loop in enumerate(loops)}

    def rank(axis: int) -> tuple[int, int]:
        depth = max((depths.get(symbol, -1) for symbol in symbols_of(index[axis])), default=-1)
        return depth, -_coarseness(index[axis])

    return tuple(sorted(range(len(index)), key=rank))


@memoized
def _coarseness(size: Size) -> int:
    """How many steps of a loop one step of this takes."""
    inner = (
        _coarseness(atom.operands[0]) * (guess(atom.operands[1]) if isinstance(atom, Quotient) else 1)
        for atom in atoms_of(size)
        if atom.operands
    )
    return max(inner, default=1)


def stride_along(offset: Size, position: Size) -> Size | None:
    """How far an offset moves for each step of one entry of `any_index`, if it always moves equally far."""
    symbol = sizes.as_atom(position)
    if symbol is None:
        return 0
    stride, rest = sizes.split_linear(offset, symbol)
    return None if symbol in symbols_of(stride, rest) else stride


def is_dense(offset: Size, index: Index, shape: Shape, axes: Order) -> bool:
    """Whether these axes, outermost first, lie in memory with no gaps."""
    expected = sizes.strides_of([shape[axis] for axis in axes])
    pairs = zip(axes, expected, strict=True)
    return all(shape[axis] == 1 or stride_along(offset, index[axis]) == stride for axis, stride in pairs)


@dataclass
class Footprint:
    """The memory that computing one element touches, in terms of that element's index."""

    shape: Shape
    index: Index
    offsets: list[Size] = field(default_factory=list)
    #: The sizes that serve for more than addresses, as in a test for the padding.
    consulted: list[Size] = field(default_factory=list)
    #: The sizes that only an element's own code knows: its loops' counters, and what it has loaded.
    private: list[Size] = field(default_factory=list)

    def depends_on(self, axis: int) -> bool:
        return sizes.as_atom(self.index[axis]) in symbols_of(*self.offsets, *self.consulted)

    def order(self) -> Order:
        """The layout of the largest operand. An axis along which that stands still follows the axis before it."""
        if not self.offsets:
            return row_major(len(self.shape))
        offset = max(self.offsets, key=self._reach)
        steps = [self._likely_step(offset, axis) for axis in range(len(self.shape))]
        order = sorted((axis for axis, step in enumerate(steps) if step), key=lambda axis: -steps[axis])
        for axis, step in enumerate(steps):
            if not step:
                order.insert(order.index(axis - 1) + 1 if axis else 0, axis)
        return tuple(order)

    def is_consulted(self, axis: int) -> bool:
        return sizes.as_atom(self.index[axis]) in symbols_of(*self.consulted)

    def can_coalesce(self, outer: int, inner: int) -> bool:
        """Whether one loop can run over both axes with no division."""
        is_plain = not self.is_consulted(outer) and not self.is_consulted(inner)
        return is_plain and self.gaps(outer, inner, self.shape[inner]) == []

    def gaps(self, outer: int, inner: int, steps: Size, *, skips_uneven: bool = False) -> list[Size] | None:
        """The distances, other than 0, between one step along `outer` and so many along `inner`.

        It is None if an operand starts again at each outer step, or, unless that is skipped, moves unevenly.
        """
        gaps = []
        for offset in self.offsets:
            far, near = stride_along(offset, self.index[outer]), stride_along(offset, self.index[inner])
            if far == 0 and near != 0:
                return None
            if near is not None and far is not None:
                gaps.append(far - near * steps)
            elif not skips_uneven:
                return None
        return [gap for gap in dict.fromkeys(gaps) if gap != 0]

    def borders(self, axis: int) -> list[Size] | None:
        """The positions along an axis at which a test changes its outcome, or None if the axis serves for more."""
        symbol, borders = sizes.as_atom(self.index[axis]), []
        for atom in (atom for size in self.consulted for atom in atoms_of(size) if symbol in atom.symbols):
            if not isinstance(atom, NonNegative):
                return None
            slope = stride_along(atom.operands[0], self.index[axis])
            if slope is None or slope not in (1, -1):
                return None
            rest = atom.operands[0] - slope * self.index[axis]
            if not symbols_of(rest).isdisjoint(symbols_of(*self.index, *self.private)):
                return None
            borders.append(-rest if slope == 1 else rest + 1)
        return sorted(dict.fromkeys(borders), key=guess)

    def _reach(self, offset: Size) -> int:
        moved = (size for size, at in zip(self.shape, self.index, strict=True) if symbols_of(at) <= symbols_of(offset))
        return guess(sizes.product(moved))

    def _likely_step(self, offset: Size, axis: int) -> float:
        if (stride := stride_along(offset, self.index[axis])) is not None:
            return abs(guess(stride))
        (symbol,) = symbols_of(self.index[axis])
        distance = min(max(guess(self.shape[axis]) - 1, 1), 24)
        start, end = (guess(sizes.substitute(offset, {symbol: at})) for at in (0, distance))
        return abs(end - start) / distance
