"""Flash attention on GPUs (Dao et al., "FlashAttention", NeurIPS 2022), with one block of scores in local memory.

A work-group takes a block of rows. For each block of keys, one GEMM makes the scores, online softmax turns them into
weights, and a second GEMM adds the weighted values to the rescaled sums. Both GEMMs are the main loop of `staging`, so
every MMA serves.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import sizes
from tensorkiln.dtypes import FLOAT32, UINT8
from tensorkiln.kernel import KernelBuilder, Pointer
from tensorkiln.library import online_softmax
from tensorkiln.library.attention import KeySpan, Problem
from tensorkiln.library.gpu.attention import decoding
from tensorkiln.library.gpu.attention.head import GpuHead
from tensorkiln.library.gpu.attention.shared_rows import SharedRows
from tensorkiln.library.gpu.gemm import tiling
from tensorkiln.library.gpu.gemm.epilogue import SUMS_PADDING, results, slab_rows, spill
from tensorkiln.library.gpu.gemm.mma import FmaMma, GroupTile, Mma, MmaKind
from tensorkiln.library.gpu.gemm.staging import Matrix, accumulate
from tensorkiln.library.gpu.gemm.tensor_cores import NvidiaMma
from tensorkiln.library.gpu.partition import GROUP_ITEMS, cores_of, gpu_of, power_of_two
from tensorkiln.library.plan import Accessor, Epilogue
from tensorkiln.sizes import ceil_divide, guess
from tensorkiln.targets import Gpu

_KEYS = 64
_PITCH = _KEYS + SUMS_PADDING
#: The rows that a group may take, and the fewest bytes of local memory that each choice calls for.
_ROWS = {64: 32 * 1024, 32: 20 * 1024, 16: 0}
#: The local memory that a tile of more than 128 columns calls for.
_WIDE_BYTES = 48 * 1024


def build(k: KernelBuilder, epilogue: Epilogue, problem: Problem, kind: MmaKind, sources: Sequence[Accessor]) -> None:
    gpu = gpu_of(k.target)
    tile = _choose_tile(gpu, kind, problem)
    # Wider values are shared between groups, each of which makes the scores for itself.
    parts = sizes.maximum(ceil_divide(problem.value_depth, tile.columns), 1)
    head = GpuHead(k, problem, tile.rows, epilogue, sources, parts)
    fixed = SharedRows.NBYTES + 4 * tile.rows * _PITCH
    qk, pv = _mmas(head, kind, tile, gpu.local_bytes - fixed)
    few_rows = decoding.tile_rows(gpu, problem)
    memory = k.local(UINT8, max(fixed + max(qk.nbytes, pv.nbytes), few_rows and decoding.nbytes(problem, few_rows)))
    span = head.own_span(decoding.KEYS if few_rows else _KEYS, memory)
    if not few_rows:
        _attend(head, qk, pv, span, memory)
        return
    with k.when(sizes.less(few_rows, problem.row_count)), k.confined():
        _attend(head, qk, pv, span, memory)
    with k.otherwise(), k.when(sizes.less(head.part, 1)), k.confined():
        decoding.attend(head, few_rows, span, memory)


def _choose_tile(gpu: Gpu, kind: MmaKind, problem: Problem) -> GroupTile:
    """Of the sums: as wide as the registers allow, and with as many rows as still give every core work."""
    has_many_registers, length = tiling.has_many_registers(gpu), guess(problem.row_count)
    is_roomy, is_nvidia_unit = gpu.local_bytes >= _WIDE_BYTES, kind.mma is NvidiaMma
    widest = 64 if not has_many_registers else 128 if not is_roomy else 512 if is_nvidia_unit else 256
    width = min(max(power_of_two(guess(problem.value_depth)), 64), widest)
    heads = guess(sizes.product(problem.heads) * problem.splits * ceil_divide(problem.value_depth, width))
    limit, groups = (32, cores_of(gpu) // 2) if width > 128 else (64 if has_many_registers else 32, 2 * cores_of(gpu))
    fitting = [count for count, nbytes in _ROWS.items() if nbytes <= gpu.local_bytes and count <= limit]
    rows = next((n for n in fitting if n < 2 * length and heads * -(-length // n) >= groups), fitting[-1])
    return GroupTile(rows, width, _KEYS, GROUP_ITEMS, 2 if is_nvidia_unit and is_roomy else 1)


def _mmas(head: GpuHead, kind: MmaKind, tile: GroupTile, nbytes: int) -> tuple[Mma, Mma]:
    """For the scores, and for the sums. Blocks end in zeros where they overhang the depth, so few should."""
    depth, steps = guess(head.problem.depth), (32, 16, 8) if kind.mma is FmaMma else (64, 32)
    step = min(steps, key=lambda step: -depth % step)
    qk, pv = (tiling.fitted(kind, each, nbytes) for each in (tile._replace(columns=_KEYS, depth=step), tile))
    queries, keys, values = map(head.is_along_depth, (head.queries, head.keys, head.values))
    return kind(qk, (queries, keys)), kind(pv, (True, not values))


def _attend(head: GpuHead, qk: Mma, pv: Mma, span: KeySpan, memory: Pointer) -> None:
    k, item, problem, tile = head.k, head.item, head.problem, pv.tile
    softmax, first_column = SharedRows(head, tile.rows, memory), head.part * tile.columns
    scores = (memory + SharedRows.NBYTES).as_type(FLOAT32)
    stages = memory + SharedRows.NBYTES + 4 * tile.rows * _PITCH
    weights = Matrix((tile.rows,), (_KEYS,), lambda row, key: (scores + row[0] * _PITCH + key[0], 1), FLOAT32, True)
    own_keys = [(vector * softmax.items + softmax.place) * 4 for vector in range(_KEYS // softmax.items // 4)]
    own_scores = scores + softmax.row * _PITCH

    pv.start(k, item)
    for block in k.loop(ceil_divide(span.count, _KEYS), unroll=1):
        first_key = span.start + block * _KEYS
        qk.start(k, item)
        operands, steps = (head.query_matrix(), head.key_matrix()), ceil_divide(problem.depth, qk.tile.depth)
        accumulate(k, item, qk, stages, operands, (head.first_row, first_key), (0, steps))
        spill(k, qk, scores, 0, tile.rows)

        products = [own_scores.load(key, 4) for key in own_keys]
        for key, weight in zip(own_keys, softmax.weights(products, own_keys, span, (first_key, _KEYS)), strict=True):
            own_scores.store(key, weight)
        k.barrier()

        for cell in pv.cells:
            cell.sums.set(cell.sums.get() * softmax.factors[cell.row])
        operands = weights, head.block_of_values(first_key, _KEYS, span)
        accumulate(k, item, pv, stages, operands, (0, first_column), (0, _KEYS // tile.depth))

    softmax.finish()
    slab, shapes = slab_rows(tile, 4 * tile.rows * _PITCH), (problem.rows, (problem.value_depth,))
    for row, index, (column,), sums in results(k, item, pv, scores, slab, (head.first_row, first_column), shapes):
        head.store(head.index_of(index), column, online_softmax.normalize(head.attention, sums, softmax.factors[row]))
