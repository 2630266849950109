"""The plan for a tree ensemble: tasks are blocks of rows by runs of trees, with deterministic split-K over the runs."""

from __future__ import annotations

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT64
from tensorkiln.graph import Node, TensorType
from tensorkiln.kernel import KernelBuilder
from tensorkiln.library.cpu.partition import Chunk, parallel_for
from tensorkiln.library.cpu.trees import sweep
from tensorkiln.library.cpu.trees.totals import Totals, padded_scores
from tensorkiln.library.cpu.trees.walk import Walk
from tensorkiln.library.plan import Accessor, Epilogue, Plan, Read, SplitK, row_major
from tensorkiln.ops.reduction import identity_of
from tensorkiln.ops.special.trees import TreeEnsemble
from tensorkiln.targets import Target

_WANTED_TASKS = 32
#: The steps down a tree that are worth a task: about a microsecond.
_TASK_STEPS = 1200
#: A task takes each tree from memory once for all its rows, so it has many. Their keys stay in the second-level cache.
_FEWEST_ROWS, _MOST_ROWS = 16, 1024
_COMBINED_ROWS = 256


def plan_trees(node: Node, target: Target) -> Plan:
    ensemble, (x,), result = node.operator, node.inputs, node.output.type
    assert isinstance(ensemble, TreeEnsemble)
    forest, table, combiner = ensemble.forest, ensemble.forest.table, ensemble.forest.combiner
    (groups, trees), width, columns = forest.roots.shape, forest.scores.shape[1], len(table.features)
    rows, targets, keys = x.shape[0], groups * width, table.keys_of(x)
    # A balanced tree is this deep, and the paths of others are mostly longer.
    depth = int(min(np.ceil(np.log2(forest.paths[forest.roots]).mean()), len(forest.levels)))

    operands = [keys, *map(ops.constant, (table.roots, table.nodes, padded_scores(target, forest.scores)))]
    if fewest_swept := sweep.fewest_rows(forest, target):
        block, bundle = sweep.block_rows(target), sweep.BUNDLE
        operands += sweep.sweep_operands(forest, keys, fewest_swept, target)
    else:
        row_bytes = columns * table.nodes.itemsize + width * FLOAT64.itemsize
        block, bundle = min(max(target.l2_bytes // 4 // row_bytes, _FEWEST_ROWS), _MOST_ROWS), 1

    blocks, bundles = sizes.ceil_divide(rows, block), -(-trees // bundle)
    wanted = _WANTED_TASKS // sizes.maximum(blocks * groups, 1)
    affordable = sizes.minimum(rows, block) * trees * depth // _TASK_STEPS
    runs = sizes.maximum(sizes.minimum(wanted, affordable, bundles), 1)

    def build(k: KernelBuilder, epilogue: Epilogue, *sources: Accessor) -> None:
        store, (own_block, group, run) = epilogue(row_major(3)), k.parallel(blocks, groups, runs)
        own_rows, first = Chunk.of(own_block, block, rows), run * bundles // runs
        own = Chunk(first, (run + 1) * bundles // runs - first)
        totals = Totals(k, combiner, block, own_rows.count, width)
        keys, roots, nodes, scores, *swept = (source.pointer((0,) * len(source.shape)) for source in sources)
        is_swept = sizes.at_most(fewest_swept, own_rows.count) if fewest_swept else 0
        with k.when(1 - is_swept):
            start = own.start * bundle
            walk = Walk(keys + own_rows.start * columns, columns, roots + group * trees, nodes, scores, depth)
            walk.run(k, own_rows.count, Chunk(start, sizes.minimum(own.count * bundle, trees - start)), totals)
        if swept:
            with k.otherwise():
                bundled = sweep.Sweep(sources[4].pointer((own_block, 0, 0)), *swept[1:])
                bundled.run(k, own_rows.count, Chunk(group * bundles + own.start, own.count), totals)
        for row in k.loop(own_rows.count):
            for column in k.vectors(width):
                store((run, k.let(own_rows.start + row, below=rows), group * width + column), totals[row, column])

    def combine(k: KernelBuilder, epilogue: Epilogue, partials: Accessor) -> None:
        store = epilogue(row_major(2))
        for (number,) in parallel_for(k, (sizes.ceil_divide(rows, _COMBINED_ROWS),), _COMBINED_ROWS * targets * 32):
            chunk = Chunk.of(number, _COMBINED_ROWS, rows)
            for step in k.vectors(chunk.count * targets):
                index = sizes.unflatten(k.let(chunk.start * targets + step, below=rows * targets), result.shape)
                total = k.variable(identity_of(combiner, FLOAT64), FLOAT64)
                for run in k.loop(runs):
                    total.set(ops.SCALARS[combiner].lower(total.get(), partials[run, *index]))
                store(index, total.get().to(result.dtype))

    split_k = SplitK(TensorType(FLOAT64, (runs, rows, targets)), combine)
    return Plan("trees", list(map(Read.dense, operands)), build, rows * groups * trees * (depth + width), split_k)
