"""The four forms in which operators lower: view, map, procedure and composite. None knows a target."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from tensorkiln.dtypes import Array, DType
from tensorkiln.graph import Operator, Tensor
from tensorkiln.kernel import KernelBuilder, Value
from tensorkiln.sizes import Index, Shape, Size


class Operand(Protocol):
    """A tensor inside a kernel. Reading it may load from memory or compute whatever was fused in front."""

    @property
    def dtype(self) -> DType: ...

    @property
    def shape(self) -> Shape: ...

    def __getitem__(self, index: Index, /) -> Value:
        """The element, as `dtype.computed`. The index must lie inside the shape."""


class Result(Operand, Protocol):
    def __setitem__(self, index: Index, value: Value, /) -> None: ...


@dataclass(frozen=True)
class Map(Operator):
    """One result, whose every element can be computed alone. Such operators fuse, and are vectorised as they are."""

    #: Whether an element costs a loop or many reads. Then the operands are in memory, and the result is stored once.
    is_heavy: ClassVar[bool] = False

    def element(self, k: KernelBuilder, index: Index, *operands: Any, **unused: Any) -> Value:
        """The result at the index, given an `Operand` for each input. It may run on several lanes at once."""
        raise NotImplementedError

    def on_sizes(self, *inputs: Array) -> Array | None:
        """The result for object arrays of sizes, if sizes can express it."""
        if not self.moves_only or self.symbols:
            return None
        result = self.reference(*inputs)
        assert not isinstance(result, Sequence)
        return result

    def cost(self, *inputs: Any, **unused: Any) -> Size:
        """Roughly how many arithmetic operations an element takes, given a `TensorType` for each input."""
        return 1


@dataclass(frozen=True)
class View(Map):
    """Another way to index one tensor. It costs nothing: it becomes part of an address."""

    moves_only = True

    def source_index(self, index: Index, source: Shape) -> Index:
        raise NotImplementedError

    def result_index(self, index: Index, source: Shape) -> Index | None:
        """The inverse of `source_index`, if every element of the source appears exactly once."""
        return None

    def element(self, k: KernelBuilder, index: Index, x: Operand) -> Value:
        return x[self.source_index(index, x.shape)]

    def cost(self, x: object) -> Size:
        return 0


@dataclass(frozen=True)
class Procedure(Operator):
    """Scalar code that writes its results where it likes, once for each index of a space: scan, scatter, sort."""

    #: Whether the first result starts as a copy of the first input. The code then reads that result instead.
    updates_first: ClassVar[bool] = False

    @property
    def is_idempotent(self) -> bool:
        """Whether it updates its first input only by replacing elements, so that a second run would change nothing."""
        return False

    def space(self, *inputs: Any, **unused: Any) -> Shape:
        """The runs that may happen side by side, given a `TensorType` for each input. No two write one element."""
        raise NotImplementedError

    def finest_space(self, *inputs: Any, **unused: Any) -> Shape:
        """For a target that has no vectors. It may end in one more axis, which a run would have taken in vectors."""
        return self.space(*inputs)

    def run(self, k: KernelBuilder, index: Index, operands: Sequence[Operand], results: Sequence[Result]) -> None:
        """One run. It may read what it has written, and use `k.scratch` and `k.vectors`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Composite(Operator):
    """A fused operator with a decomposition, which is used if no tuned kernel takes it."""

    def expand(self, *inputs: Any, **unused: Any) -> Tensor | Sequence[Tensor]:
        """The same results from simpler operators, given a `Tensor` for each input."""
        raise NotImplementedError


@dataclass(frozen=True)
class Folded(Operator):
    """Prepares a weight from constants. Constant folding runs its reference, so it needs no lowering."""
