"""What the schedule fuses, pinned by the dispatches that come out."""

import numpy as np
import pytest

from tensorkiln import InputError, ops, sizes
from tensorkiln.dtypes import FLOAT32, INT64
from tensorkiln.ops import Window
from tests.library.networks import Compiled, random

SAME = [Window(3, before=1, after=1)] * 2


def linear(x, columns, seed=0):
    return ops.matmul(x, ops.constant(random(x.shape[-1], columns, seed=seed) / 8))


def conv(x, filters, seed=0):
    return ops.conv(x, ops.constant(random(filters, x.shape[1], 3, 3, seed=seed) / 12), SAME)


def test_views_and_arithmetic_are_one_dispatch(target):
    def chain(x, y):
        joined = ops.concat([ops.narrow(x, 1, 1, 5, step=2), ops.exp(y)], 1)
        return ops.multiply(ops.transpose(ops.pad(joined, (0, 1, 2), (1, 0, 3), 7), (2, 0, 1)), 3)

    compiled = Compiled(chain, ("a", 11, "b"), ("a", 4, "b"), target=target)
    for a, b in [(0, 0), (1, 1), (3, 19), (18, 40)]:
        compiled.check(a=a, b=b)
    assert compiled.kinds == ["elementwise"]


def test_unrelated_sizes_broadcast_at_run_time(target):
    compiled = Compiled(ops.add, ("a", "b"), ("c", "d"), target=target)
    for a, b, c, d in [(3, 37, 3, 37), (1, 37, 3, 1), (3, 1, 1, 1), (0, 1, 1, 5), (2, 70000, 1, 70000)]:
        compiled.check(a=a, b=b, c=c, d=d)
    with pytest.raises(InputError, match="agree"):
        compiled.check(a=2, b=3, c=2, d=4)


def test_an_epilogue_passes_through_views_and_keeps_several_results(target):
    def layer(x, residual):
        gate = ops.elementwise("sigmoid", linear(x, 48))
        heads = ops.transpose(ops.reshape(gate, (x.shape[0], 3, 16)), (1, 0, 2))
        return gate, ops.multiply(heads, residual)

    compiled = Compiled(layer, (21, 10), (3, 21, 16), target=target)
    compiled.check()
    assert compiled.kinds == ["matmul"]


def test_a_tensor_that_meets_its_own_transpose_is_stored_first(target):
    def symmetric(x):
        square = linear(x, 20)
        return ops.add(square, ops.transpose(square, (1, 0)))

    compiled = Compiled(symmetric, (20, 9), target=target)
    compiled.check()
    assert compiled.kinds == ["matmul", "elementwise"]


def test_a_convolutional_region_changes_layout_only_at_its_entrance(target):
    def network(x):
        first = ops.maximum(conv(x, 32), 0)
        pooled = ops.pool("maximum", ops.add(conv(first, 32, seed=1), first), [Window(2, 2)] * 2)
        return ops.mean(conv(pooled, 16), (2, 3))

    compiled = Compiled(network, ("n", 16, "h", "w"), target=target)
    compiled.check(n=2, h=9, w=12)
    kinds = [kind.removeprefix("winograd ") for kind in compiled.kinds]
    assert kinds == ["copy", "conv", "conv", "pool", "conv", "reduce"]


def test_costly_arithmetic_is_not_repeated_for_each_element_of_a_broadcast():
    compiled = Compiled(lambda x, y: ops.add(x, ops.exp(y)), (50, 30), (30,))
    compiled.check()
    assert compiled.kinds == ["elementwise", "elementwise"]


def test_a_very_long_chain_compiles():
    def chain(x):
        for step in range(600):
            x = ops.maximum(ops.add(x, x if step % 100 == 0 else 0.01), -1)
        return x

    Compiled(chain, (33,)).check()


def test_outputs_never_share_memory():
    def repeats(x):
        y = ops.exp(x)
        return x, y, y, ops.reshape(y, (6,)), ops.constant(np.ones(3, np.float32))

    results = Compiled(repeats, (2, 3)).check()
    assert not any(np.shares_memory(a, b) for i, a in enumerate(results) for b in results[:i])


def test_a_huge_broadcast_of_a_constant_is_not_a_weight():
    def filled(x):
        return ops.add(x, ops.exp(ops.cast(ops.add(ops.full((3000, 1000), 1, INT64), ops.iota(1000)), FLOAT32)))

    assert sum(buffer.nbytes for buffer in Compiled(filled, (3000, 1000)).program.weights) < 1 << 20


def test_scaling_a_large_weight_costs_no_dispatch():
    compiled = Compiled(lambda x: ops.matmul(x, ops.multiply(ops.constant(random(1100, 1000)), 0.5)), (1, 1100))
    assert compiled.kinds == ["matmul"]


def group_norm(x, groups):
    grouped = ops.reshape(x, (x.shape[0], groups, sizes.product(x.shape[1:]) // groups))
    return ops.reshape(ops.normalize(grouped, [2], 1e-5), x.shape)


@pytest.mark.parametrize("shape", [("n", 12, "w"), ("n", 80, "h", "w")])
def test_group_norm_of_values_far_from_zero(target, shape):
    compiled = Compiled(lambda x: group_norm(x, 4), shape, target=target)
    for n, h, w in [(0, 2, 2), (1, 0, 3), (1, 1, 1), (2, 5, 19)]:
        compiled.check(n=n, h=h, w=w)
    compiled.check(40000 + np.round(4 * random(1, shape[1], *(8, 16)[4 - len(shape) :])), tolerance=1e-3)


def test_a_skip_connection_is_never_stored_joined(target):
    def block(x):
        first = conv(x, 64)
        joined = ops.concat([first, conv(first, 128, seed=1)], 1)
        shortcut = ops.conv(joined, ops.constant(random(64, 192, 1, 1) / 12), [Window(1)] * 2)
        return ops.add(conv(ops.elementwise("silu", group_norm(joined, 32)), 64), shortcut)

    compiled = Compiled(block, (1, 16, "h", "w"), target=target)
    compiled.check(h=6, w=7)
    kinds = [kind.removeprefix("winograd ") for kind in compiled.kinds]
    assert sorted(kinds) == sorted(["copy", "copy", "moments", "groupstatistics", "elementwise", *["conv"] * 5])


def test_a_gated_unit_ends_in_an_epilogue(target):
    def gated(x):
        both = ops.add(linear(x, 256), ops.constant(random(256)))
        return ops.multiply(ops.narrow(both, 1, 0, 128), ops.elementwise("gelu", ops.narrow(both, 1, 128, 128)))

    compiled = Compiled(gated, ("rows", 40), target=target)
    compiled.check(rows=9)
    assert compiled.kinds == ["matmul", "matmul"]


def test_a_wide_channels_first_output_is_transposed_and_not_scattered(target):
    def shuffled(x):
        y = conv(x, 4 * 19)
        n, _, h, w = y.shape
        pixels = ops.transpose(ops.reshape(y, (n, 2, 2, 19, h, w)), (0, 3, 4, 1, 5, 2))
        return y, ops.reshape(pixels, (n, 19, 2 * h, 2 * w))

    compiled = Compiled(shuffled, ("n", 16, "h", "w"), target=target)
    compiled.check(n=2, h=5, w=11)
    assert compiled.kinds[2:] == ["copy", "copy"]
