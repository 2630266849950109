"""The host IR, as the schedule hands it over: steps in order, on buffers that have no addresses yet."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tensorkiln.dtypes import Array
from tensorkiln.kernel import Buffer, Kernel
from tensorkiln.sizes import Shape, Size, Symbol, maximum

#: The number of the call, from 0. Any kernel may use it, as it may `kernel.THREADS`.
CALL = Symbol("call", below=1 << 62)


class Alias(NamedTuple):
    """Donation at run time: an input and the output that updates it may share memory, with spare capacity on one axis.

    The caller chooses `capacity`, and 0 keeps them apart. Both tensors lie as if the axis were at least that long.
    Whenever the output's axis is no longer than that, it lies in the input's memory, and only what changes is written.
    """

    axis: int
    capacity: Symbol
    #: False if the output has the input's shape, so that spare capacity is of no use.
    grows: bool = True


@dataclass(eq=False)
class Stored:
    """A tensor in memory. `order` lists its axes from the outermost to the one whose elements are neighbours."""

    name: str
    buffer: Buffer
    shape: Shape
    order: tuple[int, ...]
    alias: Alias | None = None

    @property
    def extents(self) -> Shape:
        """The shape that decides where each element lies."""
        if self.alias is None:
            return self.shape
        axis, capacity, _ = self.alias
        return (*self.shape[:axis], maximum(self.shape[axis], capacity.size), *self.shape[axis + 1 :])


@dataclass(eq=False)
class Launch:
    """One dispatch. A buffer is alive from the first step that writes it to the last that uses it."""

    kernel: Kernel
    #: A code for the sort of kernel, as in "matmul" or "elementwise".
    kind: str
    #: The source nodes that it computes, and the graph's operators that were fused into it.
    origins: tuple[str, ...]
    operators: tuple[str, ...]
    reads: list[Stored]
    writes: list[Stored]
    flops: Size = 0
    #: Why it is slower than it might be, or why it exists at all, in plain words. One that programs act on is `Coded`.
    remarks: tuple[str, ...] = ()
    #: Those of the `origins` that its heavy node has, if it has one.
    anchors: tuple[str, ...] = ()
    #: For an update in place: no more elements than this are read from any one tensor, or written to it.
    touched: Size | None = None


@dataclass(eq=False)
class Check:
    """End the run with an `InputError` unless the condition holds. `{0}`, `{1}`... in the message are `sizes`."""

    condition: Size
    message: str
    sizes: tuple[Size, ...]
    origins: tuple[str, ...]


@dataclass(eq=False)
class ReadSize:
    """Give a symbol the value of one element of a buffer. Later steps may depend on it; earlier ones never do.

    The buffer holds integers or bools, of any type. A value outside the symbol's bounds ends the run with an
    `InputError`. Reads that stand side by side cost less than reads with dispatches between them.
    """

    symbol: Symbol
    source: Buffer
    position: int = 0


@dataclass(eq=False)
class Merged:
    """A result of an `If` (a phi node): three buffers, or two sizes and a fresh symbol.

    `result` becomes another name for the value of the branch that ran, with no copy, so both branches must lay a
    tensor out in the same order. Either value may come from outside its branch (an input or a weight too) and may serve
    several results. No step writes `result`. Where the branches' shapes differ, merge those sizes as well, and give
    the result a count in terms of the fresh symbols.
    """

    then: Buffer | Size
    otherwise: Buffer | Size
    result: Buffer | Symbol


@dataclass(eq=False)
class If:
    """Run `then` if the condition is not zero, and else `otherwise`.

    Steps inside see every buffer and symbol from outside. Symbols bound inside are gone afterwards. A buffer whose
    count is known before the `If` needs no `Merged`: both branches may simply write it.
    """

    condition: Size
    then: list[Step]
    otherwise: list[Step]
    results: list[Merged]
    origins: tuple[str, ...] = ()


@dataclass(eq=False)
class Carried:
    """A loop-carried value: four buffers, or sizes with fresh symbols for `current` and `final`.

    The body sees `current`, which is `initial` at first and then the last iteration's `following`. After the loop,
    `final` is what `current` would have been in one more iteration. All change at once, with no copy, so `following`
    may be any buffer that the body sees, another's `current` included; all four share one order of axes. No step
    writes `final`, nor `current` unless it `is_mutable`. A tensor that changes its shape carries those sizes as well.
    """

    initial: Buffer | Size
    current: Buffer | Symbol
    following: Buffer | Size
    final: Buffer | Symbol
    #: Whether `initial` is the loop's own copy, which the body changes in place and gives as `following`.
    is_mutable: bool = False


@dataclass(eq=False)
class Stacked:
    """A scan output: what `element` held after each iteration, laid end to end in `result`, which no step writes.

    The count of `result` is `Loop.trip_count` times the element's. `sizes` pairs each size of the element that is known
    only inside the body with a fresh symbol for use after the loop, which is 0 if the body never ran. If one of them
    changes between iterations, the run ends with an `InputError`.
    """

    element: Buffer
    result: Buffer
    sizes: tuple[tuple[Size, Symbol], ...] = ()


@dataclass(eq=False)
class Loop:
    """Run `body` for `iteration` = 0, 1, 2... while it is below `limit` (None for no limit) and `condition` is not 0.

    Both are tested before each iteration, the first too. `condition` may depend on the carried `current` symbols, so a
    body decides whether to go on by reading a flag with `ReadSize` and carrying it. `trip_count` is bound afterwards.
    Steps inside see every buffer and symbol from outside; symbols bound inside are gone afterwards.

    A buffer that only the body uses holds nothing between iterations. One that is also used outside keeps its contents,
    so with a count that is known before the loop, each iteration may write its own part and save a `Stacked`.
    """

    limit: Size | None
    condition: Size
    iteration: Symbol
    trip_count: Symbol
    body: list[Step]
    carried: list[Carried]
    stacked: list[Stacked]
    origins: tuple[str, ...] = ()


Step: TypeAlias = Launch | Check | ReadSize | If | Loop


@dataclass(eq=False)
class Port:
    """An input or an output, in row-major order, in a buffer that no other port shares.

    Each size of an input is a constant or a symbol of its own. An output's buffer may also be a weight or a result of
    an `If` or a `Loop`, at the cost of one copy.
    """

    tensor: Stored
    #: For each axis, its constant size or the name that users know it by.
    labels: tuple[int | str, ...]
    #: Whether it is an input that steps write to.
    is_donated: bool = False


@dataclass(eq=False)
class Program:
    inputs: list[Port]
    outputs: list[Port]
    steps: list[Step]
    #: The buffers whose contents are known now. Each function gives them, and may take long.
    weights: dict[Buffer, Callable[[], Array]] = field(default_factory=dict)
