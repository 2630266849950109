"""The second dispatch of flash decoding, which combines the results of the splits of the keys."""

from __future__ import annotations

from tensorkiln import sizes
from tensorkiln.dtypes import FLOAT32
from tensorkiln.kernel import KernelBuilder
from tensorkiln.library.attention import Combined, Problem
from tensorkiln.library.gpu.partition import GROUP_ITEMS, in_vectors, lanes_dividing, with_lane
from tensorkiln.library.plan import Accessor, Epilogue, Output, row_major
from tensorkiln.sizes import ceil_divide

#: So many work-items share each vector of the result, if there are more splits than one would take in a single step.
_SHARERS, _UNROLLED = 16, 4


def combine_splits(problem: Problem, k: KernelBuilder, epilogue: Epilogue, partials: Accessor, *others: Output) -> None:
    """The same code must serve a prompt, with many rows and one split, and decoding, with few rows and many splits."""
    shape, lanes = (*partials.shape[1:-1], problem.value_depth), lanes_dividing(problem.value_depth)
    store, vectors = epilogue(row_major(len(shape))), in_vectors(shape, lanes)
    count, is_shared = sizes.product(vectors), sizes.less(_UNROLLED, problem.splits)
    sharers, width = sizes.select(is_shared, _SHARERS, 1), sizes.select(is_shared, GROUP_ITEMS // _SHARERS, GROUP_ITEMS)
    (group,), item = k.parallel(ceil_divide(count, width)), k.items(GROUP_ITEMS)
    sharer = k.let(is_shared * (item // (GROUP_ITEMS // _SHARERS)), below=_SHARERS)
    position = group * width + item - sharer * width
    shared = [k.local(FLOAT32, GROUP_ITEMS * each) for each in (lanes, 1, 1)]

    with k.vector(lanes):
        own = sizes.unflatten(k.let(sizes.minimum(position, count - 1), below=count), vectors)
        *row, column = with_lane(k, own, shape)
        combined = Combined(k, problem)
        for step in k.loop(ceil_divide(problem.splits - sharer, sharers), unroll=_UNROLLED):
            combined.add_split(partials, (k.let(step * sharers + sharer, below=problem.splits), *row), column)
        for memory, value in zip(shared, combined.state, strict=True):
            memory.store(item * value.lanes, value)
        k.barrier()
        with k.when(sizes.less(sharer, 1) * sizes.less(position, count)):
            for number in k.loop(sharers, start=1, unroll=1):
                other = item + number * width
                combined.add(shared[0].load(other * lanes, lanes), shared[1][other], shared[2][other])
            store((*row, column), combined.result())
            for output in others:
                with k.when(sizes.less(own[-1], 1)):
                    output[tuple(row)] = combined.log_sum_exp()
