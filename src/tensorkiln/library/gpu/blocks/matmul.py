"""Matmul by block weights on GPUs. If the number of rows is dynamic, the host chooses among versions by it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT16, FLOAT32, HALF_TYPES, DType
from tensorkiln.graph import Node, Tensor, TensorType
from tensorkiln.kernel import MAX_ACCESS_BYTES, KernelBuilder, Value
from tensorkiln.library.attention import as_stored
from tensorkiln.library.gpu.blocks import gemv
from tensorkiln.library.gpu.blocks.activations import Activations
from tensorkiln.library.gpu.blocks.gemm import right_matrix
from tensorkiln.library.gpu.blocks.layout import UNIT, Layout, PackUnits
from tensorkiln.library.gpu.blocks.units import Segment, apply_gate
from tensorkiln.library.gpu.gemm.loops import Gemm
from tensorkiln.library.gpu.gemm.matmul import left_matrix
from tensorkiln.library.gpu.gemm.staging import Matrix
from tensorkiln.library.gpu.partition import cores_of, gpu_of, parallel_for
from tensorkiln.library.plan import Accessor, Epilogue, Order, Plan, Read, Store, preload, row_major, versioned
from tensorkiln.ops.concatenation import pad_axis
from tensorkiln.ops.indexing import checked_index
from tensorkiln.ops.matching import operator_of
from tensorkiln.ops.quantized.blocks import BlockMatMul, BlockRows
from tensorkiln.ops.views import numbers
from tensorkiln.sizes import Index, Size, guess
from tensorkiln.targets import Target

#: The most rows for which a GEMV beats the matrix unit, and for which the GEMM is tuned as for a short prompt.
_GEMV_ROWS, _SHORT_ROWS = 16, 160
#: How many rows a dynamic GEMM is tuned for.
_LIKELY_SHORT, _LIKELY_LONG = 64, 512
#: The side of a GEMM's tile, and the depth that a split must have for each row to outweigh its partial sums.
_USUAL_TILE, _SPLIT_DEPTH_PER_ROW = 128, 8


def plan_block_matmul(node: Node, target: Target) -> Plan | None:
    product, (left, *others) = operator_of(node, BlockMatMul), node.inputs
    matrices, gains, depth = others[: len(product.formats)], others[len(product.formats) :], guess(left.shape[-1])
    if not all(x.is_constant for x in matrices) or ((product.norm or product.gate) and not product.quantizes):
        return None
    heights = numbers([x.shape[0] for x in matrices])
    layouts = tuple(map(partial(Layout, columns=depth, is_paired=bool(product.gate)), product.formats, heights))
    if not all(each.is_possible for each in layouts):
        return None
    if product.quantizes:
        reads = [Read(_in_units(x), is_once=True) for x in (left, *gains)]
    else:
        reads = [Read(_in_units(as_stored(left)), order=row_major(left.rank), upcasts=True)]
    reads += [Read.dense(ops.apply(PackUnits(layout), x)) for layout, x in zip(layouts, matrices, strict=True)]
    x = Activations(left.shape[:-1], depth, product.norm.epsilon if product.norm else None)
    versions = _Versions(x, layouts, product.gate, target)
    chosen = versions.quantized(reads) if product.quantizes else versions.exact(reads)
    return versioned(sizes.product(x.rows), chosen)


def _in_units(x: Tensor) -> Tensor:
    return pad_axis(x, x.rank - 1, 0, -x.shape[-1] % UNIT)


@dataclass(frozen=True)
class _Versions:
    """Each is given by the most rows that it serves, and by what plans it for a condition."""

    x: Activations
    layouts: tuple[Layout, ...]
    gate: str | None
    target: Target

    def quantized(self, reads: list[Read]) -> Iterator[tuple[int | None, Callable[[Size], Plan]]]:
        """With no matrix unit, packed dot products have several times the rate of a GEMM's multiply-adds."""
        yield 1, partial(self._int8_gemv, reads, 1)
        if not gpu_of(self.target).matrix_unit:
            yield None, partial(self._int8_gemv, reads, gemv.MAX_ROWS)
            return
        yield _GEMV_ROWS, partial(self._int8_gemv, reads, gemv.MAX_ROWS // 2)
        yield _SHORT_ROWS, partial(self._fp16_gemm, reads, _LIKELY_SHORT)
        yield None, partial(self._fp16_gemm, reads, _LIKELY_LONG)

    def exact(self, reads: list[Read]) -> Iterator[tuple[int | None, Callable[[Size], Plan]]]:
        """Codes count as the type of their scales. Plain 16-bit floats follow the type that the rows are stored in."""
        dtypes = tuple(
            dtype
            for dtype in HALF_TYPES
            if all(x.format.scale.dtype is dtype if x.format.codes else x.format.size == 2 for x in self.layouts)
        )
        if dtypes and gpu_of(self.target).matrix_unit:
            reads = [reads[0]._replace(prefers_half=True), *reads[1:]]
        yield 1, lambda _: self._float_gemv(reads, 1)
        yield gemv.MAX_ROWS, lambda _: self._float_gemv(reads, gemv.MAX_ROWS // 2)
        yield None, lambda _: self._gemm(reads, dtypes, _LIKELY_LONG // 2, is_flat=False)

    def _int8_gemv(self, reads: list[Read], rows: int, condition: Size) -> Plan:
        tile = self._tile(rows)
        # Each of the five arrays in local memory may be padded.
        nbytes = self.x.local_bytes() + tile.local_bytes + 5 * MAX_ACCESS_BYTES
        is_fused = rows == 1 and nbytes <= gpu_of(self.target).local_bytes

        def build(k: KernelBuilder, epilogue: Epilogue, *sources: Accessor) -> None:
            kernel = gemv.Gemv(k, tile, self.x, self._segments(sources), epilogue(self._order), self.gate)
            if is_fused:
                kernel.quantize_and_multiply(sources)
            else:
                kernel.multiply_int8(sources[0])

        prologue = None if is_fused else self.x.as_int8(condition)
        return Plan(f"int8 {self._kind}", reads, build, self._flops, prologue=prologue)

    def _float_gemv(self, reads: list[Read], rows: int) -> Plan:
        tile = self._tile(rows)

        def build(k: KernelBuilder, epilogue: Epilogue, *sources: Accessor) -> None:
            gemv.Gemv(k, tile, self.x, self._segments(sources), epilogue(self._order), None).multiply_floats(sources[0])

        return Plan(self._kind, reads, build, self._flops)

    def _fp16_gemm(self, reads: list[Read], likely_rows: int, condition: Size) -> Plan:
        plan, rank = self._gemm(reads, (FLOAT16,), likely_rows, is_flat=True), len(self.x.rows)

        def build(k: KernelBuilder, epilogue: Epilogue, x: Accessor, factors: Accessor, *weights: Accessor) -> None:
            def factor(index: Index) -> Value:
                return factors[(sizes.flatten(index[len(index) - 1 - rank : -1], self.x.rows),)]

            plan.build(k, lambda order: _ScaledStore(k, epilogue(order), factor, self.gate), x, *weights)

        return replace(plan, build=build, prologue=self.x.as_fp16(condition))

    def _gemm(self, reads: list[Read], dtypes: tuple[DType, ...], likely_rows: int, *, is_flat: bool) -> Plan:
        rows, depth = self.x.rows, self.x.units * UNIT

        def operands(batch: Index, x: Accessor, *weights: Accessor) -> tuple[Matrix, Matrix]:
            right = right_matrix(self._segments(weights), x.storage if x.storage in dtypes else FLOAT32)
            return left_matrix(x, batch, depth), right

        def result_index(batch: Index, row: Index, column: Index) -> Index:
            return *(sizes.unflatten(row[0], rows) if is_flat else row), *column

        count = sizes.product(rows)
        gemm = Gemm((), (count,) if is_flat else rows, (self._outputs,), (depth,), operands, result_index, self._order)
        likely_rows = count if isinstance(count, int) else likely_rows
        gemm = replace(gemm, decoded=dtypes, likely_rows=likely_rows, likely_splits=self._splits(likely_rows))
        return gemm.plan(self._kind, Tensor(TensorType(FLOAT32, (*rows, self._outputs))), reads, self.target)

    def _splits(self, rows: int) -> int:
        """A core needs two work-groups, so that one multiplies while the other dequantises. A GLU needs whole sums."""
        tiles = -(-rows // _USUAL_TILE) * -(-self._outputs // _USUAL_TILE)
        worthwhile = self.x.depth // (_SPLIT_DEPTH_PER_ROW * max(rows, _LIKELY_SHORT // 2))
        return 1 if self.gate else max(min(2 * cores_of(gpu_of(self.target)) // tiles, worthwhile), 1)

    def _tile(self, rows: int) -> gemv.Tile:
        rows = min(rows, sizes.bounds(sizes.product(self.x.rows))[1])
        words = max(each.words for each in self.layouts)
        return gemv.choose_tile(gpu_of(self.target), rows, self._outputs, self.x.units, words)

    def _segments(self, sources: Sequence[Accessor]) -> list[Segment]:
        firsts = accumulate((each.rows for each in self.layouts), initial=0)
        memories = (x.pointer((0,)) for x in sources[-len(self.layouts) :])
        return list(map(Segment, self.layouts, firsts, memories))

    @property
    def _outputs(self) -> int:
        return sum(each.rows for each in self.layouts)

    @property
    def _order(self) -> Order:
        return row_major(len(self.x.rows) + 1)

    @property
    def _kind(self) -> str:
        return f"matmul by {' and '.join(dict.fromkeys(each.format.name for each in self.layouts))} weights"

    @property
    def _flops(self) -> Size:
        return 2 * self.x.depth * self._outputs * sizes.product(self.x.rows)


@dataclass
class _ScaledStore:
    """Takes a GEMM's sums, and applies their row's factor and any GLU."""

    k: KernelBuilder
    store: Store
    factor: Callable[[Index], Value]
    gate: str | None

    def __call__(self, index: Index, value: Value) -> None:
        self.preload(index)(value)

    def preload(self, index: Index) -> Callable[[Value], None]:
        k, factor, gate = self.k, self.factor(index), self.gate
        if not gate:
            finish = preload(self.store, index)
            return lambda sums: finish(sums * factor)
        assert k.lane
        first, lanes = sizes.substitute(k.indices.expand(index[-1]), {k.lane: 0}) // 2, k.lanes // 2
        with k.vector(lanes) as lane:
            finish = preload(self.store, (*index[:-1], first + lane))

        def finish_pairs(sums: Value) -> None:
            with k.vector(lanes):
                finish(apply_gate(gate, sums * factor))

        return finish_pairs

    def prefetch_operands(self, index: Index) -> None:
        """A GEMM never asks."""


def plan_block_rows(node: Node, target: Target) -> Plan | None:
    """An embedding. An artifact holds equal weights once, so one that is tied to a product costs no memory."""
    format, (data, indices) = operator_of(node, BlockRows).format, node.inputs
    rows, columns = numbers((data.shape[0], node.output.shape[1]))
    if not data.is_constant or not (layout := Layout(format, rows, columns)).is_possible:
        return None

    def build(k: KernelBuilder, epilogue: Epilogue, packed: Accessor, ids: Accessor) -> None:
        store, segment = epilogue(row_major(2)), Segment(layout, 0, packed.pointer((0,)))
        for number, column in parallel_for(k, (*ids.shape, columns)):
            row, is_inside = checked_index(k, ids[(number,)], rows)
            store((number, column), k.choose(is_inside, lambda: segment.weight(row, column), lambda: 0))

    reads = [Read.dense(ops.apply(PackUnits(layout), data)), Read(indices, is_once=True)]
    return Plan(f"rows of {format.name} weights", reads, build)
