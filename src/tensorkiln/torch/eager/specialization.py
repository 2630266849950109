"""What an eager operator's kernels are specialised for. Each constant makes them faster, and makes more of them."""

from __future__ import annotations

import math

from tensorkiln.frontends.torch.declined import is_factorization
from tensorkiln.torch.eager.memory import Order, Shape
from tensorkiln.torch_internals.dispatcher import OpOverload

#: All tensors of fewer than 2 to this power elements share their kernels, since their launches cost more than they do.
_SMALL = 17
_PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm"})
#: The widths of layers are multiples of this, as few batches and lengths are.
_ROUND = 64


def magnitude(shape: Shape) -> int:
    """The same for sizes within a factor of four."""
    return max(math.prod(shape).bit_length() - _SMALL + 1, 0) // 2


def fixed_sizes(overload: OpOverload, name: str, shape: Shape, order: Order) -> tuple[int | None, ...]:
    """For the argument of that name, whose shape is in memory order: the sizes that belong to the model.

    The tuned kernels are built around those, and load whole vectors only from rows that are known to be aligned.
    """
    operator = overload.overloadpacket.__name__
    if name == "weight" and ("conv" in operator or operator == "linear"):
        return shape
    fixed: set[int] = set()
    if "scaled_dot_product" in operator and name in ("query", "key", "value"):
        fixed = {order.index(len(order) - 1)} if order else fixed
    elif is_factorization(overload):
        fixed = {order.index(axis) for axis in range(len(order))[-2:]}
    elif operator in _PRODUCTS and len(shape) > 1 and magnitude(shape):
        # Of a transposed weight, the outer size is the length of the result's rows.
        rows = {len(shape) - 1, order.index(len(order) - 1)} if name in ("mat2", "batch2") else {len(shape) - 1}
        fixed = {axis for axis in rows if not shape[axis] % _ROUND}
    return tuple(size if axis in fixed else None for axis, size in enumerate(shape))
