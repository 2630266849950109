import numpy as np
import pytest

from tensorkiln import ops
from tensorkiln.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT8, INT32, INT64, UINT8
from tensorkiln.errors import InputError
from tensorkiln.ops import Window, elementwise
from tests.passes.rewritten import Rewritten, weights

SPECIAL = np.array([-np.inf, -4, -0.0, 0, 0.3, 4, np.inf, np.nan], np.float32)


def swapped(x):
    return ops.move_axis(x, -1, -2)


def indices(values):
    return ops.constant(values, INT64)


def keys_as_exported(x):
    joined = swapped(ops.reshape(ops.transpose(x, (0, 2, 1, 3)), (3 * x.shape[0], 4, 6)))
    return swapped(ops.reshape(joined, (x.shape[0], 3, 6, 4)))


def counted_through(x):
    starts = ops.unsqueeze(ops.multiply(ops.iota(x.shape[0]), 4), 1)
    return ops.take(ops.reshape(x, (x.shape[0] * 4, 3, 6)), ops.add(starts, ops.iota(4)), 0)


VIEWS = {
    "transposes cancel": (lambda x: swapped(swapped(x)), []),
    "transposes merge": (lambda x: ops.transpose(swapped(x), (1, 0, 2, 3)), ["transpose"]),
    "reshapes cancel": (lambda x: ops.reshape(ops.reshape(x, [x.count]), x.shape), []),
    "moving an axis of one": (lambda x: swapped(ops.unsqueeze(x, -1)), ["reshape"]),
    "heads joined and parted": (keys_as_exported, ["transpose"]),
    "joining axes that were apart": (lambda x: ops.reshape(swapped(x), (x.shape[0], 4, 18)), ["transpose", "reshape"]),
    "flips cancel": (lambda x: ops.narrow(ops.narrow(x, 3, 5, 6, -1), 3, 5, 6, -1), []),
    "slices merge": (lambda x: ops.narrow(ops.narrow(x, 3, 1, 3, 2), 3, 1, 2), ["slice"]),
    "slice passes a transpose": (lambda x: swapped(ops.narrow(swapped(x), 2, 1, 2)), ["slice"]),
    "slice passes a reshape": (
        lambda x: ops.narrow(ops.reshape(x, (x.shape[0], 12, 6)), 2, 1, 2),
        ["slice", "reshape"],
    ),
    "slice of a broadcast": (
        lambda x: ops.narrow(ops.broadcast_to(ops.unsqueeze(x, 0), (7, *x.shape)), 0, 2, 1),
        ["reshape"],
    ),
    "slice inside one piece": (lambda x: ops.narrow(ops.concat([ops.exp(x), x], 1), 1, 4, 4), []),
    "slice across pieces": (lambda x: ops.narrow(ops.concat([x, x], 1), 1, 3, 4), ["concat", "slice"]),
    "backward slice across pieces": (lambda x: ops.narrow(ops.concat([x, x], 1), 1, 4, 2, -1), ["concat", "slice"]),
    "concats flatten": (lambda x: ops.concat([ops.concat([x, x], 1), x], 1), ["concat"]),
    "pad that only cuts": (lambda x: ops.pad(x, (0, -1, 0, 0), (0, 0, 0, -2)), ["slice"]),
    "pool of one": (lambda x: ops.pool("maximum", x, [Window(1), Window(1, 2)]), ["slice"]),
    "gather of one": (lambda x: ops.take(x, indices(-1), 1), ["slice", "reshape"]),
    "gather of a progression": (lambda x: ops.take(x, indices([5, 3, 1]), 3), ["slice"]),
    "gather of an iota": (lambda x: ops.take(x, ops.iota(x.shape[0]), 0), []),
    "gather that counts through two axes": (counted_through, []),
    "gather of no progression": (lambda x: ops.take(x, indices([0, 1, 3]), 3), ["gather"]),
    "gather across the end": (lambda x: ops.take(x, indices([-1, 0, 1]), 3), ["gather"]),
    "transposes cancel around arithmetic": (
        lambda x: swapped(ops.maximum(ops.add(swapped(x), weights(3)), 0)),
        ["add", "maximum"],
    ),
    "arithmetic before a crop": (
        lambda x: ops.exp(ops.narrow(ops.reshape(x, (x.shape[0], 72)), 1, 1, 71)),
        ["exp", "reshape", "slice"],
    ),
    "no arithmetic before a real slice": (lambda x: ops.exp(ops.narrow(x, 3, 0, 2)), ["slice", "exp"]),
    "nothing is computed for an empty tensor": (lambda x: ops.narrow(ops.exp(x), 1, 0, 0), []),
}


@pytest.mark.parametrize(("function", "names"), VIEWS.values(), ids=VIEWS)
def test_views(function, names):
    rewritten = Rewritten(function, ("n", 4, 3, 6))
    assert rewritten.names == names
    rewritten.check(n=0)
    rewritten.check(n=1)


ALGEBRA = {
    "times one": (lambda x: ops.multiply(1, x), []),
    "times ones": (lambda x: ops.multiply(x, ops.constant(np.ones(8, np.float32))), []),
    "plus zero": (lambda x: ops.add(x, 0), []),
    "plus zero, as a divisor": (lambda x: ops.divide(1, ops.add(x, 0)), ["add", "divide"]),
    "zero minus": (lambda x: ops.subtract(0, x), ["subtract"]),
    "times zero": (lambda x: ops.multiply(x, 0), ["multiply"]),
    "minus itself": (lambda x: ops.subtract(x, x), ["subtract"]),
    "no upper limit": (lambda x: ops.minimum(x, np.inf), []),
    "over a number": (lambda x: ops.divide(x, 3), ["multiply"]),
    "over zero": (lambda x: ops.divide(x, 0), ["divide"]),
    "over a denormal": (lambda x: ops.divide(x, 1e-42), ["divide"]),
    "two scales": (lambda x: ops.multiply(ops.divide(x, 6), 0.3), ["multiply"]),
    "two huge scales": (lambda x: ops.multiply(ops.multiply(x, 1e38), 1e-38), ["multiply", "multiply"]),
    "rounding by a huge number": (lambda x: ops.subtract(ops.add(x, 3 << 22), 3 << 22), ["add", "add"]),
    "double negation": (lambda x: elementwise("negate", elementwise("negate", x)), []),
    "square": (lambda x: elementwise("power", x, 2), ["multiply"]),
    "cube": (lambda x: elementwise("power", x, 3), ["multiply", "multiply"]),
    "inverse": (lambda x: elementwise("power", x, -1), ["divide"]),
    "zeroth power": (lambda x: elementwise("power", x, 0), []),
    "root of a square": (lambda x: elementwise("power", ops.multiply(x, x), 0.5), ["multiply", "sqrt"]),
    "another power": (lambda x: elementwise("power", x, 1.7), ["power"]),
    "known condition": (lambda x: ops.select(ops.constant(False), ops.exp(x), x), []),
    "negated condition": (lambda x: ops.select(elementwise("not", ops.less(x, 1)), x, 2), ["less", "select"]),
    "and true": (lambda x: elementwise("and", ops.less(x, 1), ops.constant(True)), ["less"]),
    "or true": (lambda x: elementwise("or", ops.less(x, 1), ops.constant(True)), []),
    "equal constants merge": (
        lambda x: ops.maximum(ops.add(x, ops.sqrt(ops.scalar(4, FLOAT32))), ops.add(x, 2)),
        ["add", "maximum"],
    ),
}


@pytest.mark.parametrize(("function", "names"), ALGEBRA.values(), ids=ALGEBRA)
def test_algebra_keeps_nans_and_infinities(function, names):
    assert Rewritten(function, (8,), arrays=[SPECIAL]).names == names


@pytest.mark.parametrize("exponent", [0.5, -0.5])
def test_roots_follow_the_power_function(exponent):
    rewritten = Rewritten(lambda x: elementwise("power", x, exponent), (2,), arrays=[[4, 9]])
    (result,) = rewritten.run(rewritten.network, [[-np.inf, -0.0]])
    assert "power" not in rewritten.names
    assert result.tolist() == ([np.inf, 0] if exponent > 0 else [0, np.inf])


def test_a_quotient_that_is_rounded_stays_exact():
    multiples = 41 * np.arange(1, 200)
    rewritten = Rewritten(lambda x: elementwise("floor", ops.divide(x, 41)), (199,), arrays=[multiples])
    assert rewritten.names == ["divide", "floor"]


@pytest.mark.parametrize(
    ("dtypes", "values", "casts"),
    [
        ((FLOAT16, FLOAT32, FLOAT16), [0.1, 7], 0),
        ((FLOAT32, FLOAT64, FLOAT32), [0.1, 7], 0),
        ((INT32, INT64, INT32), [-5, 7], 0),
        ((BOOL, INT64, FLOAT32), [0, 1], 1),
        ((FLOAT32, FLOAT16, FLOAT32), [0.1, 1e6], 2),
        ((FLOAT32, INT32, BOOL), [-0.2, 0.2], 2),
        ((INT64, FLOAT32, INT64), [2**24 + 1, 7], 2),
        ((INT8, UINT8, INT32), [-1, 7], 2),
    ],
)
def test_only_lossless_casts_are_skipped(dtypes, values, casts):
    rewritten = Rewritten(lambda x: ops.cast(ops.cast(x, dtypes[1]), dtypes[2]), (dtypes[0], (2,)), arrays=[values])
    assert rewritten.names == ["cast"] * casts


def test_a_mask_is_computed_at_its_own_size():
    def function(mask):
        spread = ops.broadcast_to(ops.unsqueeze(mask, 1, 2), (mask.shape[0], 12, 7, 7))
        return ops.multiply(ops.subtract(1, ops.cast(spread, FLOAT32)), -1e4)

    rewritten = Rewritten(function, (INT64, ("n", 7)))
    assert {node.output.count for node in rewritten.nodes(ops.Elementwise | ops.Cast)} == {
        rewritten.graph.inputs[0].count
    }


def test_a_gather_that_became_a_slice_still_checks_its_range():
    rewritten = Rewritten(lambda x: ops.take(weights(6, 2), ops.add(ops.iota(x.shape[0]), 1), 0), ("n",))
    assert rewritten.names == ["slice"]
    with pytest.raises(InputError, match="index 6 for an axis of size 6"):
        rewritten.run(rewritten.network, [np.zeros(6)])


@pytest.mark.parametrize(("fill", "names"), [(0, ["conv"]), (1, ["pad", "conv"])])
def test_only_zeros_become_a_convolutions_padding(fill, names):
    def function(x):
        return ops.conv(ops.pad(x, (0, 0, 1), (0, 0, 2), fill), weights(2, 3, 3), [Window(3, 2, before=1)])

    assert Rewritten(function, (1, 3, "n")).names == names


def test_padded_zeros_compete_in_a_max_pool():
    def function(x):
        return ops.pool("maximum", ops.pad(x, (0, 0, 1, 1), (0, 0, 1, 1)), [Window(2, 2)] * 2)

    assert not Rewritten(function, (1, 1, 2, 2), arrays=[-np.ones((1, 1, 2, 2))]).results[0].any()


def test_a_product_over_nothing_is_zeros():
    rewritten = Rewritten(ops.matmul, (4, 0), (0, 4))
    assert rewritten.names == []
    assert rewritten.results[0].shape == (4, 4)


def test_a_convolution_of_single_pixels_is_a_product():
    rewritten = Rewritten(lambda x: ops.conv(x, weights(4, 3, 1, 1), [Window(1)] * 2), ("n", 3, 1, 1))
    assert rewritten.work == ["matmul"]


def test_rows_are_not_flattened_for_a_product():
    def function(x):
        flat = ops.add(ops.matmul(ops.reshape(x, (3 * x.shape[0], 4)), weights(4, 4)), weights(4))
        return ops.add(ops.reshape(flat, x.shape), x)

    assert Rewritten(function, ("n", 3, 4)).names == ["matmul", "add", "add"]


@pytest.mark.parametrize("is_shared", [False, True])
def test_only_the_last_position_is_computed_unless_all_are_needed(is_shared):
    def function(x):
        hidden = ops.normalize(ops.add(x, ops.matmul(x, weights(4, 4))), [-1], 1e-5)
        logits = ops.add(ops.matmul(hidden, weights(4, 9)), weights(9))
        return [ops.take(logits, indices(-1), 1), *[logits] * is_shared]

    rewritten = Rewritten(function, (2, "n", 4))
    assert [node.output.shape[1] == 1 for node in rewritten.nodes(ops.MatMul)] == [not is_shared] * 2


def test_a_slice_of_the_normalised_axis_stays_behind_the_norm():
    assert Rewritten(lambda x: ops.narrow(ops.normalize(x, [1], 0.1), 1, 0, 2), (3, 8)).names == ["normalize", "slice"]


def test_with_channels_last_a_pad_joins_its_conv_and_a_concat_needs_no_transpose():
    def layer(x, seed):
        planes = ops.move_axis(ops.pad(x, (0, 1, 0, 0), (0, 1, 2, 0)), -1, 1)
        return ops.move_axis(ops.conv(planes, weights(4, x.shape[-1], 3, 3, seed=seed), [ops.Window(3)] * 2), 1, -1)

    rewritten = Rewritten(lambda x: layer(ops.concat([layer(x, 0), layer(x, 1)], -1), 2), ("n", 5, 6, 3))
    assert rewritten.names == ["transpose", "conv", "conv", "concat", "conv", "transpose"]
