"""The host program as the schedule hands it over: steps in order, on buffers that have no addresses yet."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from tensorkiln.dtypes import Array
from tensorkiln.kernel import Buffer, Kernel
from tensorkiln.sizes import Shape, Size, Symbol


@dataclass(eq=False)
class Stored:
    """A tensor in memory. `order` lists its axes from the outermost to the one whose elements are neighbours."""

    name: str
    buffer: Buffer
    shape: Shape
    order: tuple[int, ...]


@dataclass(eq=False)
class Launch:
    """One dispatch. A buffer is alive from the first step that writes it to the last that uses it."""

    kernel: Kernel
    #: What sort of kernel it is, as in "matmul" or "elementwise".
    kind: str
    #: The source nodes that it computes, and the graph's operators that were fused into it.
    origins: tuple[str, ...]
    operators: tuple[str, ...]
    reads: list[Stored]
    writes: list[Stored]
    flops: Size = 0
    #: Why it is slower than it might be, or why it exists at all, in plain words.
    remarks: tuple[str, ...] = ()


@dataclass(eq=False)
class Check:
    """End the run with an `InputError` unless the condition holds. `{0}`, `{1}`... in the message are `sizes`."""

    condition: Size
    message: str
    sizes: tuple[Size, ...]
    origins: tuple[str, ...]


@dataclass(eq=False)
class ReadSize:
    """Give a symbol the value of a buffer's one int64. Later steps may depend on it; earlier ones never do."""

    symbol: Symbol
    source: Buffer


Step: TypeAlias = Launch | Check | ReadSize


@dataclass(eq=False)
class Port:
    """An input or an output, in row-major order, in a buffer that no other port shares.

    Each size of an input is a constant or a symbol of its own.
    """

    tensor: Stored
    #: For each axis, its constant size or the name that users know it by.
    labels: tuple[int | str, ...]


@dataclass(eq=False)
class Program:
    inputs: list[Port]
    outputs: list[Port]
    steps: list[Step]
    #: The buffers whose contents are known now. Each function gives them, and may take long.
    weights: dict[Buffer, Callable[[], Array]] = field(default_factory=dict)
