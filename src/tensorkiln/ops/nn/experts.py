"""Sparse mixture of experts (Shazeer et al., ICLR 2017), with no capacity limit: no token is dropped or padded.

The tokens are sorted by expert, so that each expert is an ordinary network on a run of rows. Its weights are constants
of its own, which are packed or stay quantised like any others, and an expert with no tokens reads none of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkiln import ops, sizes
from tensorkiln.dtypes import INT64
from tensorkiln.graph import Tensor
from tensorkiln.ops.indexing import scatter
from tensorkiln.ops.special.sort import sort
from tensorkiln.sizes import Size, Symbol


def mixture_of_experts(
    x: Tensor, chosen: Tensor, shares: Tensor, experts: Sequence[Callable[[Tensor], Tensor]]
) -> Tensor:
    """For each row of `x`, the sum of its `chosen` experts' results, weighted by `shares`. Both are `[rows, k]`.

    The caller guarantees that each choice is the number of an expert.
    """
    rows, per_row = chosen.shape
    total = rows * per_row
    choices = ops.reshape(chosen, [total])
    _, order = sort(choices, 0)
    repeated = ops.broadcast_to(ops.unsqueeze(x, 1), [rows, per_row, x.shape[1]])
    grouped = ops.take(ops.reshape(repeated, [total, x.shape[1]]), order, 0)

    numbers = ops.unsqueeze(ops.iota(len(experts)), 1)
    starts, counts = (ops.reduce("add", ops.cast(test(choices, numbers), INT64), [1]) for test in (ops.less, ops.equal))

    def read(table: Tensor, number: int, name: str) -> Size:
        guess = max(sizes.guess(total) // len(experts), 1)
        return ops.read_size(ops.narrow(table, 0, number, 1), Symbol(f"{name}{number}", below=total + 1, guess=guess))

    runs = [(read(starts, number, "first"), read(counts, number, "tokens")) for number in range(len(experts))]
    results = ops.concat([expert(ops.narrow(grouped, 0, *run)) for expert, run in zip(experts, runs, strict=True)], 0)
    places = scatter(ops.full([total], 0, INT64), [None], [order], ops.iota(total))
    own = ops.take(results, ops.reshape(places, chosen.shape), 0)
    return ops.squeeze(ops.reduce("add", ops.multiply(own, ops.unsqueeze(shares, 2)), [1]), 1)
