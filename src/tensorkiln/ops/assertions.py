"""Assertions on elements, which fuse into the kernel that reads them."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, Array
from tensorkiln.errors import InputError
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Value
from tensorkiln.ops.forms import Map, Operand
from tensorkiln.sizes import Index


@dataclass(frozen=True)
class Asserted(Map):
    """Its first operand. Reading an element where the second is false ends the run with an error."""

    #: Continues "Node 'name' ", as in "divides by zero".
    message: str

    def infer(self, x: TensorType, holds: TensorType) -> TensorType:
        self.expect(holds.dtype is BOOL and holds.shape == x.shape, "a bool for each element", x, holds)
        return x

    def reference(self, x: Array, holds: Array) -> Array:
        if not holds.all():
            raise InputError(self.message)
        return x

    def element(self, k: KernelBuilder, index: Index, x: Operand, holds: Operand) -> Value:
        k.report(~holds[index], k.value(0), self.message)
        return x[index]


def asserted(x: Tensor, holds: Tensor, message: str) -> Tensor:
    """`holds` is broadcast to `x`. No kernel checks one that is true when compiling, or that sizes alone decide."""
    if holds.is_constant and ops.value_of(holds).all():
        return x
    if not holds.is_constant and (known := ops.sizes_in(holds)) is not None:
        ops.require(sizes.any_of([sizes.all_of(known.flat), sizes.equals(x.count, 0)]), message)
        return x
    return ops.apply(Asserted(message), x, ops.broadcast_to(holds, x.shape))
