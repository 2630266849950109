"""The interface between a library kernel and the schedule: operands and their layouts, the epilogue, and split-K."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple, Protocol, TypeAlias, runtime_checkable

from tensorkiln.dtypes import FLOAT32, HALF_TYPES, DType
from tensorkiln.graph import Node, Operator, Tensor, TensorType
from tensorkiln.kernel import Pointer, Value
from tensorkiln.ops import Cast, Operand, Result
from tensorkiln.sizes import Index, Shape, Size, less
from tensorkiln.targets import Target

#: A tensor's axes, from the outermost in memory to the one whose elements are neighbours.
Order: TypeAlias = tuple[int, ...]


class Read(NamedTuple):
    """An operand of a kernel, and what the kernel asks of it. The schedule adds a copy if nothing else will do."""

    tensor: Tensor
    #: Whether each element is read about once, so that the arithmetic which makes it may be fused into the load.
    is_once: bool = False
    #: The layout that suits the kernel best, and how many of its innermost axes must really lie so, without gaps.
    order: Order | None = None
    dense_axes: int = 0
    #: Whether a kernel that reads through `pointer` upcasts what it loads, so that fp32 may be stored in 16 bits.
    upcasts: bool = False
    #: Whether it gains so much from 16 bits that what is stored in fp32 is worth a copy, where `precision` allows it.
    prefers_half: bool = False

    @staticmethod
    def dense(tensor: Tensor) -> Read:
        return Read(tensor, order=row_major(tensor.rank), dense_axes=tensor.rank)


class Accessor(Operand, Protocol):
    """An operand, with what a tuned kernel may want to know of it."""

    @property
    def order(self) -> Order:
        """The layout in which reading is likely to be fastest."""

    @property
    def storage(self) -> DType:
        """The type of what `pointer` points to."""

    def depends_on(self, axis: int) -> bool:
        """False if the elements are known to repeat along the axis."""

    def can_coalesce(self, outer: int, inner: int) -> bool:
        """Whether one loop can read along both axes with no division."""

    def pointer(self, index: Index) -> Pointer:
        """Where an element lies. Only for an operand that was read with an `order`."""


class Output(Result, Protocol):
    """A result after the first. It is stored in row-major order."""

    def pointer(self, index: Index) -> Pointer: ...


#: Applies the fused epilogue to one element of the result, and writes the tensors that are stored.
Store: TypeAlias = Callable[[Index, Value], None]


@runtime_checkable
class Prefetching(Protocol):
    """A `Store` or an `Accessor` that can be told of an element ahead of time."""

    def prefetch(self, index: Index) -> None:
        """Start to fetch the memory that storing or loading it will touch. The index may lie anywhere."""


@runtime_checkable
class Preloading(Protocol):
    """A `Store` that loads operands of its own, such as a bias or a residual."""

    def preload(self, index: Index) -> Callable[[Value], None]:
        """Load them for this element now, and give what takes its value later, in this block or in one inside it."""

    def prefetch_operands(self, index: Index) -> None:
        """Start to fetch them."""


def preload(store: Store, index: Index) -> Callable[[Value], None]:
    """Several elements' loads can so be in flight at once, although their stores are behind branches."""
    return store.preload(index) if isinstance(store, Preloading) else partial(store, index)


#: Called once by a kernel, with the order in which it makes its result. Layouts are chosen to suit.
Epilogue: TypeAlias = Callable[[Order], Store]


class SplitK(NamedTuple):
    """A reduction split over several tasks, whose partial results a second dispatch combines in a fixed order."""

    #: The partial results of all the splits. The first dispatch stores them with no epilogue.
    partials: TensorType
    #: `combine(k, epilogue, partials)` makes the node's result from them. An `Output` for each further result follows.
    combine: Callable[..., None]


class Prologue(NamedTuple):
    """A dispatch that converts a kernel's first few operands. The kernel gets its results in their place."""

    kind: str
    operands: int
    results: list[TensorType]
    #: `build(k, sources, *outputs)`, with an `Output` for each result.
    build: Callable[..., None]


@dataclass
class Plan:
    """A kernel that has been chosen for a node."""

    kind: str
    reads: list[Read]
    #: `build(k, epilogue, *sources)`, with a `Accessor` for each of the reads. The epilogue takes the node's first
    #: result. If it has more, an `Output` for each follows the sources.
    build: Callable[..., None]
    flops: Size = 0
    split_k: SplitK | None = None
    prologue: Prologue | None = None
    #: Multi-versioning: where the condition is 0, another plan runs, which has the same reads and layouts.
    condition: Size = 1
    otherwise: Plan | None = None


def versioned(size: Size, versions: Iterable[tuple[int | None, Callable[[Size], Plan]]]) -> Plan:
    """Each version serves up to some value of the size, and the last has no limit. It is planned for its condition."""
    plans = []
    is_left: Size = 1
    for limit, plan in versions:
        is_beyond = 0 if limit is None else less(limit, size)
        if (condition := is_left - is_beyond) != 0:
            plans.append(replace(plan(condition), condition=condition))
        is_left = is_beyond
    return reduce(lambda rest, first: replace(first, otherwise=rest), reversed(plans))


#: The first planner that gives a plan wins. A planner may add nodes to prepare its operands, once it has decided.
Planners: TypeAlias = Mapping[type[Operator], tuple[Callable[[Node, Target], Plan | None], ...]]


def as_stored(weights: Tensor) -> Tensor:
    """Undo an upcast of 16-bit weights to fp32, for a kernel that can upcast them as it loads."""
    if weights.node and weights.is_constant and isinstance(weights.operator, Cast) and weights.dtype is FLOAT32:
        (source,) = weights.node.inputs
        return source if source.dtype in HALF_TYPES else weights
    return weights


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def stacked(order: Order) -> Order:
    """For several tensors of that order, one after another along a new first axis."""
    return (0, *(axis + 1 for axis in order))


def unstacked(order: Order) -> Order:
    """The order that is left without the first axis."""
    return tuple(axis - 1 for axis in order if axis)


def innermost(order: Order, shape: Shape) -> int | None:
    """The last axis of the order whose size is not 1."""
    return next((axis for axis in reversed(order) if shape[axis] != 1), None)
