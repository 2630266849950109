"""Generated kernels on a GPU: each element, or each short vector, has a work-item."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorkiln import ops, sizes
from tensorkiln.graph import Node
from tensorkiln.host.program import Check, Stored
from tensorkiln.kernel import KernelBuilder
from tensorkiln.library.gpu import PLANNERS
from tensorkiln.library.gpu.partition import is_filled_by, lanes_dividing, parallel_for, with_lane
from tensorkiln.library.plan import Store
from tensorkiln.runtime.abi import MAX_DEVICE_ELEMENTS
from tensorkiln.schedule.fusion import ArgumentLimit, concatenate_in_rounds
from tensorkiln.schedule.processor import LoopNest, Processor, extents_of, index_at
from tensorkiln.sizes import Index, Size, ceil_divide

#: A GPU fetches memory in sectors of this many 32-bit elements.
_SECTOR = 8
_TOO_MANY = (
    f"indexes {{0}} elements as one axis, and kernels for OpenCL take fewer than {MAX_DEVICE_ELEMENTS:,}.\n"
    "Give the model less at a time, or use device='cpu'"
)


class GpuProcessor(Processor):
    """Each element of a generated kernel, or each short vector, has a work-item."""

    planners = PLANNERS
    fusion_limit = ArgumentLimit
    rules = (concatenate_in_rounds,)

    def checks_for(self, nodes: Sequence[Node], stored: Sequence[Stored]) -> Iterator[Check]:
        """Indices have 32 bits. The host checks the size of each buffer, but a tensor that is fused away has none."""
        counts = {each.buffer.count for each in stored}
        for node in nodes:
            for extent in _extents(node):
                if extent not in counts and (fits := sizes.less(extent, MAX_DEVICE_ELEMENTS)) != 1:
                    yield Check(fits, _TOO_MANY, (extent,), node.origins)

    def map_elements(self, k: KernelBuilder, nest: LoopNest, store: Store, cost: int) -> None:
        """If loads run across the stores, neighbouring items take a small rectangle, so that both use whole sectors."""
        source, _, loops, load_loop, _ = nest
        if 0 in source.shape:
            return
        loops = [*(loop for loop in loops[:-1] if loop is not load_loop), load_loop or [], *(loops[-1:] or [[]])]
        *outer, height, width = extents_of(source.shape, loops)
        lanes = lanes_dividing(width) if is_filled_by(k.target, sizes.product(source.shape) // 4) else 1
        tile_rows = sizes.minimum(height, _SECTOR) if isinstance(height, int) and height else _SECTOR
        units = (*outer, ceil_divide(height, tile_rows), width // lanes, tile_rows)
        for *position, top, vector, step in parallel_for(k, units):
            with k.when(1 if height % tile_rows == 0 else sizes.less(top * tile_rows + step, height)), k.vector(lanes):
                row = k.let(top * tile_rows + step, below=height)
                index = index_at(source.shape, loops, (*position, row, *with_lane(k, (vector,), (width,))))
                store(index, source[index])

    def procedure_indices(self, k: KernelBuilder, node: Node, procedure: ops.Procedure) -> Iterator[Index]:
        return parallel_for(k, procedure.finest_space(*(tensor.type for tensor in node.inputs)))


def _extents(node: Node) -> Iterator[Size]:
    """The ranges of a node's indices: its axes, and those that it takes together."""
    for tensor in node.outputs:
        yield from tensor.shape
    if isinstance(node.operator, ops.Reduce):
        yield sizes.product(node.inputs[0].shape[axis] for axis in node.operator.axes)
    elif isinstance(node.operator, ops.Reshape):
        source = node.inputs[0].shape
        yield from (sizes.product(source[axes]) for axes, _ in sizes.reshape_groups(source, node.output.shape))
