"""Masks that become ranges of keys. `Rewritten` holds each result against the graph that was not fused."""

from dataclasses import replace

import numpy as np
import pytest

from tensorkiln import ops
from tensorkiln.dtypes import BOOL, FLOAT16, FLOAT32, INT64
from tensorkiln.graph import Interpreter, Signature
from tensorkiln.ops.nn.attention import mask_step, window_steps
from tensorkiln.ops.nn.key_ranges import KeyRanges
from tensorkiln.passes.recognize import masks
from tests.library.networks import Compiled, random
from tests.passes.rewritten import Rewritten

LOWEST = float(np.finfo(np.float32).min)
HEADS = [(2, 2, "n", 4)] * 3
PADDING = (INT64, (2, "n"))


@pytest.fixture(autouse=True)
def bound_few_queries(monkeypatch):
    monkeypatch.setattr(masks, "_MIN_BOUNDED_QUERIES", 3)


def attend(mask):
    """`mask(scores, *other inputs)` gives the masked scores."""

    def function(queries, keys, values, *others):
        scores = ops.multiply(ops.matmul(queries, ops.move_axis(keys, -1, -2)), 0.5)
        return ops.matmul(ops.softmax(mask(scores, *others), -1), values)

    return function


def is_causal(scores):
    return ops.less_equal(ops.iota(scores.shape[-1]), ops.unsqueeze(ops.iota(scores.shape[-2]), 1))


def is_real(padding):
    return ops.unsqueeze(ops.cast(padding, BOOL), 1, 2)


def as_bias(is_attended, penalty):
    return ops.select(is_attended, ops.scalar(0, FLOAT32), penalty)


def complement(is_attended):
    return ops.subtract(1, ops.cast(is_attended, FLOAT32))


def sliced_buffer(scores):
    length = scores.shape[-1]
    return ops.strided_slice(ops.constant(np.tri(16, dtype=bool)), (0, 0), (1, 1), (length, length))


def inputs(length, *others, gain=1):
    return [gain * random(2, 2, length, 4), *(random(2, 2, length, 4, seed=seed) for seed in (1, 2)), *others]


def ranges_in(rewritten, arrays):
    """The start, the stop and `needs_masks` of each query of the first head of each sequence."""
    (node,) = rewritten.nodes(ops.Attention)
    ends = node.operator.operands(node.inputs).by_query
    fed = zip(rewritten.network.inputs, arrays, strict=True)
    rewritten.graph.outputs, kept = ends, rewritten.graph.outputs
    network = replace(rewritten.network, outputs=[Signature(str(n), x.type, ()) for n, x in enumerate(ends)])
    results = Interpreter().run_network(network, {x.name: np.asarray(array, x.type.dtype.numpy) for x, array in fed})
    rewritten.graph.outputs = kept
    return [x[:, 0, :, 0].tolist() for x in results.values()]


CAUSAL = {
    "select minus infinity": lambda s: ops.select(is_causal(s), s, -np.inf),
    "masked fill": lambda s: ops.select(ops.elementwise("not", is_causal(s)), LOWEST, s),
    "a large negative number": lambda s: ops.select(is_causal(s), s, 0.7 * LOWEST),
    "a sliced buffer": lambda s: ops.select(sliced_buffer(s), s, LOWEST),
    "add": lambda s: ops.add(s, as_bias(is_causal(s), LOWEST)),
    "a multiple of the complement": lambda s: ops.add(s, ops.multiply(complement(is_causal(s)), -1e4)),
    "subtract": lambda s: ops.subtract(s, as_bias(is_causal(s), 1e9)),
    "scaled afterwards": lambda s: ops.multiply(ops.select(is_causal(s), s, -np.inf), 0.25),
    "clamped afterwards": lambda s: ops.maximum(ops.add(s, as_bias(is_causal(s), -np.inf)), LOWEST),
    "capped before": lambda s: ops.select(is_causal(s), ops.multiply(ops.elementwise("tanh", s), 30), LOWEST),
}


@pytest.mark.parametrize("name", CAUSAL)
def test_a_causal_mask_becomes_ranges(name):
    rewritten = Rewritten(attend(CAUSAL[name]), *HEADS)
    assert ranges_in(rewritten, inputs(4)) == [[[0] * 4] * 2, [[1, 2, 3, 4]] * 2, [[False] * 4] * 2]
    rewritten.check(n=0)


def test_a_constant_mask_leaves_nothing_but_its_ranges():
    rewritten = Rewritten(attend(CAUSAL["add"]), *[(2, 2, 40, 4)] * 3)
    (node,) = rewritten.nodes(ops.Attention)
    assert [step.operation for step in node.operator.steps] == ["multiply"]
    assert ranges_in(rewritten, inputs(40))[1][0] == list(range(1, 41))


def test_a_constant_mask_that_is_too_large_to_fold(monkeypatch):
    monkeypatch.setattr(masks, "_MAX_FOLDED", 0)
    compiled = Compiled(attend(CAUSAL["add"]), *[(1, 1100, 4)] * 3)
    compiled.check()
    assert compiled.kinds[-1] == "attention"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("penalty", [-np.inf, LOWEST, -1e4])
def test_a_query_whose_keys_are_all_masked_skips_them_only_after_minus_infinity(penalty):
    def mask(scores, padding):
        return ops.add(scores, as_bias(ops.elementwise("and", is_causal(scores), is_real(padding)), penalty))

    arrays = inputs(4, [[0, 1, 1, 1], [1, 0, 1, 0]])
    starts, stops, needs_masks = ranges_in(Rewritten(attend(mask), *HEADS, PADDING, arrays=arrays), arrays)
    is_finite = penalty != -np.inf
    assert starts == [[0 if is_finite else 4, 1, 1, 1], [0, 0, 0, 0]]
    assert stops == [[4 if is_finite else 0, 2, 3, 4], [1, 1, 3, 3]]
    assert needs_masks == [[is_finite, False, False, False], [False, False, True, True]]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_two_finite_masks_are_judged_together():
    """As in GPT-2, where a query in the padding attends to the real keys of its future."""

    def mask(scores, padding):
        return ops.add(ops.select(sliced_buffer(scores), scores, LOWEST), as_bias(is_real(padding), LOWEST))

    arrays = inputs(3, [[0, 1, 1], [1, 1, 1]])
    assert ranges_in(Rewritten(attend(mask), *HEADS, PADDING, arrays=arrays), arrays)[1] == [[3, 2, 3], [1, 2, 3]]


def test_a_finite_mask_beside_a_given_range():
    def function(queries, keys, values, padding):
        steps = [mask_step(as_bias(is_real(padding), LOWEST), queries), *window_steps(queries, keys, 0, right=0)]
        return ops.attention(queries, keys, values, steps)

    arrays = inputs(3, [[0, 1, 1], [1, 1, 0]])
    starts, stops, _ = ranges_in(Rewritten(function, *HEADS, PADDING, arrays=arrays), arrays)
    assert (starts, stops) == ([[0, 1, 1], [0, 0, 0]], [[1, 2, 3], [1, 2, 2]])


def test_scores_are_bounded_only_for_many_queries():
    compiled = Compiled(attend(CAUSAL["subtract"]), *HEADS)
    for length in (2, 150):
        compiled.check(n=length)
    assert compiled.kinds.count("reduce") == 2


def test_scores_that_could_undo_a_small_penalty_keep_every_key():
    arrays = inputs(4, gain=1e6)
    rewritten = Rewritten(attend(CAUSAL["a multiple of the complement"]), *HEADS, arrays=arrays)
    assert ranges_in(rewritten, arrays)[1:] == [[[4] * 4] * 2, [[True] * 4] * 2]


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16])
def test_a_mask_that_is_an_input(dtype):
    def function(queries, keys, values, bias):
        return ops.attention(queries, keys, values, [mask_step(bias, queries)])

    arrays = inputs(3, np.triu(np.full((3, 3), -dtype.limits.largest), 1))
    rewritten = Rewritten(function, *HEADS, (dtype, ("n", "n")), arrays=arrays)
    assert ranges_in(rewritten, arrays)[1] == [[1, 2, 3]] * 2


@pytest.mark.parametrize(("penalty", "has_ranges"), [(LOWEST, False), (-np.inf, True)])
def test_a_bias_of_activations_might_undo_any_finite_penalty(penalty, has_ranges):
    def mask(scores, x):
        return ops.select(is_causal(scores), ops.add(scores, ops.matmul(x, ops.move_axis(x, -1, -2))), penalty)

    (node,) = Rewritten(attend(mask), *HEADS, HEADS[0]).nodes(ops.Attention)
    assert node.operator.has_ranges == has_ranges


def test_layers_share_one_scan():
    def function(x, padding):
        layer = attend(lambda scores: ops.add(scores, as_bias(is_real(padding), LOWEST)))
        return layer(*[layer(x, x, x)] * 3)

    rewritten = Rewritten(function, HEADS[0], PADDING)
    assert (len(rewritten.nodes(ops.Attention)), len(rewritten.nodes(KeyRanges))) == (2, 1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("fill", [-np.inf, LOWEST, -1e9, -1.0])
@pytest.mark.parametrize("is_inverted", [False, True])
def test_a_mask_that_zeroes_the_weights_too(fill, is_inverted):
    """As in Keras and WeNet. A fill of -1 leaves the masked keys a large share of the softmax."""

    def function(queries, keys, values, padding):
        is_attended = is_real(padding)

        def masked(x, number):
            return ops.select(is_attended, number, x) if is_inverted else ops.select(is_attended, x, number)

        scores = masked(ops.matmul(queries, ops.move_axis(keys, -1, -2)), fill)
        return ops.matmul(masked(ops.softmax(scores, -1), 0), values)

    rewritten = Rewritten(function, *HEADS, PADDING, arrays=inputs(3, [[0, 0, 0], [1, 0, 1]]))
    rewritten.check(*inputs(3, [[1, 1, 1], [0, 1, 0]]))
    (node,) = rewritten.nodes(ops.Attention)
    assert node.operator.has_ranges
    assert node.operator.gives_log_sum_exp == (fill > LOWEST)


def test_a_mask_may_be_broadcast_along_the_keys_at_run_time():
    def function(queries, keys, values, bias):
        return ops.attention(queries, keys, values, [mask_step(bias, queries)], zeroes_masked_rows=True)

    arrays = inputs(3, [[0], [-np.inf], [LOWEST]])
    rewritten = Rewritten(function, *HEADS, ("n", "n"), arrays=arrays)
    assert ranges_in(rewritten, arrays)[1] == [[3, 0, 3]] * 2
