import math

import numpy as np
import pytest

from tensorkiln import ops
from tensorkiln.dtypes import BOOL, FLOAT16, FLOAT32
from tensorkiln.ops import add, divide, elementwise, multiply, subtract
from tensorkiln.ops.linalg import einsum
from tests.library.networks import random
from tests.passes.rewritten import Rewritten, weights

ROOT = math.sqrt(2 / math.pi)


def erf_gate(x, divisor=2**0.5):
    return add(elementwise("erf", divide(x, divisor)), 1)


def tanh_gate(x, cubic=0.044715):
    return add(1, elementwise("tanh", multiply(add(x, multiply(elementwise("power", x, 3), cubic)), ROOT)))


def nested_tanh_gate(x):
    return add(1, elementwise("tanh", multiply(multiply(x, ROOT), add(1, multiply(multiply(x, 0.044715), x)))))


@pytest.mark.parametrize(
    ("gate", "name"), [(erf_gate, "gelu"), (tanh_gate, "gelu_tanh"), (nested_tanh_gate, "gelu_tanh")]
)
@pytest.mark.parametrize(
    "product",
    [
        lambda x, gate: multiply(multiply(x, gate), 0.5),
        lambda x, gate: multiply(multiply(0.5, x), gate),
        lambda x, gate: multiply(x, divide(gate, 2)),
    ],
)
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16])
def test_gelu_in_any_order(product, gate, name, dtype):
    assert Rewritten(lambda x: product(x, gate(x)), (dtype, ("n", 7))).names == [name]


def test_gelu_of_a_product_and_through_the_complement():
    def function(x, y):
        z = multiply(x, y)
        return multiply(multiply(z, 0.5), subtract(1, elementwise("erf", multiply(elementwise("negate", z), 0.5**0.5))))

    assert Rewritten(function, (9,), (9,)).names == ["multiply", "gelu"]


@pytest.mark.parametrize(
    "gate", [lambda x: erf_gate(x, 1.4), lambda x: tanh_gate(x, 0.045), lambda x: erf_gate(ops.exp(x))]
)
def test_a_near_miss_is_no_gelu(gate):
    assert not {"gelu", "gelu_tanh"} & set(Rewritten(lambda x: multiply(multiply(x, gate(x)), 0.5), (9,)).names)


def test_gelu_by_erfc():
    def function(x):
        return multiply(multiply(0.5, x), elementwise("erfc", multiply(elementwise("negate", x), 0.5**0.5)))

    assert Rewritten(function, (9,)).names == ["gelu"]


@pytest.mark.parametrize(("far", "names"), [("erfc", ["erfc"]), ("exp", None)])
def test_an_expansion_of_erfc_is_known_by_its_values(far, names):
    def function(x):
        near = subtract(1, elementwise("erf", x))
        return ops.select(ops.less(elementwise("absolute", x), 1), near, elementwise(far, x))

    found = Rewritten(function, (9,)).names
    assert found == names if names else "select" in found


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda x, total: divide(1, total), ["sigmoid"]),
        (lambda x, total: multiply(x, divide(1, total)), ["silu"]),
        (divide, ["silu"]),
        (lambda x, total: divide(2, total), ["negate", "exp", "add", "divide"]),
    ],
)
def test_sigmoid_by_its_formula(function, names):
    assert Rewritten(lambda x: function(x, add(1, ops.exp(elementwise("negate", x)))), (9,)).names == names


def test_silu():
    assert Rewritten(lambda x: multiply(elementwise("sigmoid", x), x), (9,)).names == ["silu"]


@pytest.mark.parametrize("scale", [1, 1.702])
def test_a_gate_that_is_also_an_output_stays(scale):
    def function(x):
        gate = elementwise("sigmoid", multiply(x, scale))
        return [multiply(x, gate), gate]

    assert "silu" not in Rewritten(function, (9,)).names


def norm(x, axes=(-1,), mean=ops.mean, is_centered=True):
    y = subtract(x, mean(x, axes)) if is_centered else x
    return divide(y, ops.sqrt(add(mean(elementwise("power", y, 2), axes), 1e-5)))


@pytest.mark.parametrize("axes", [(2,), (1,), (1, 2), (0,)])
@pytest.mark.parametrize("is_centered", [True, False])
def test_norms(axes, is_centered):
    (node,) = Rewritten(lambda x: norm(x, axes, is_centered=is_centered), ("n", 3, 7)).nodes()
    assert node.operator == ops.Normalize(axes, pytest.approx(1e-5), is_centered)


def test_a_norm_by_an_inverse_root_and_behind_a_transpose():
    def function(x):
        x = ops.transpose(x, (1, 0))
        return multiply(x, elementwise("power", add(ops.mean(multiply(x, x), [1]), 1e-6), -0.5))

    assert Rewritten(function, (7, 3)).work == ["normalize"]


def dropped_mean(x, axes):
    return ops.squeeze(ops.mean(x, axes), *axes)


def two_pass(x, axes):
    difference = subtract(ops.mean(x, axes), x)
    return dropped_mean(x, axes), dropped_mean(multiply(difference, difference), axes)


def one_pass(x, axes):
    mean = dropped_mean(x, axes)
    return mean, ops.maximum(0, subtract(dropped_mean(multiply(x, x), axes), multiply(mean, mean)))


def inverse_root(variance):
    return divide(1, ops.sqrt(add(variance, 1e-3)))


SCALINGS = [
    lambda x, mean, inverse, scale, shift: add(multiply(subtract(x, mean), multiply(inverse, scale)), shift),
    lambda x, mean, inverse, scale, shift: add(multiply(multiply(scale, subtract(x, mean)), inverse), shift),
    lambda x, mean, inverse, scale, shift: add(
        multiply(x, multiply(inverse, scale)), subtract(shift, multiply(mean, multiply(inverse, scale)))
    ),
    lambda x, mean, inverse, scale, shift: add(
        add(multiply(elementwise("negate", mean), multiply(inverse, scale)), shift),
        multiply(multiply(inverse, scale), x),
    ),
]


@pytest.mark.parametrize("moments", [one_pass, two_pass])
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("is_affine", [True, False])
def test_layer_norm_as_flax_keras_and_tensorflow_spell_it(moments, scaling, is_affine):
    def function(x):
        mean, variance = (ops.unsqueeze(statistic, 2) for statistic in moments(x, [2]))
        affine = (weights(7), weights(7, seed=1)) if is_affine else (1, 0)
        return scaling(x, mean, inverse_root(variance), *affine)

    assert Rewritten(function, ("n", 3, 7)).work == ["normalize", "multiply", "add"][: 1 + 2 * is_affine]


@pytest.mark.parametrize("is_repeated_in_place", [True, False])
def test_group_norm_with_channels_last_and_repeated_statistics(is_repeated_in_place):
    def function(x):
        batch = x.shape[0]

        def repeated(statistic):
            spaced = ops.unsqueeze(statistic, 2 if is_repeated_in_place else 1)
            return ops.reshape(ops.broadcast_to(spaced, [batch, 4, 4]), [batch, 1, 1, 16])

        mean, variance = map(repeated, one_pass(ops.reshape(x, [batch, 3, 5, 4, 4]), [1, 2, 4]))
        return SCALINGS[0](x, mean, inverse_root(variance), weights(16), weights(16, seed=1))

    assert ("groupstatistics" in Rewritten(function, ("n", 3, 5, 16)).names) == is_repeated_in_place


def test_a_mean_that_is_added_makes_no_norm():
    def function(x):
        mean, variance = (ops.unsqueeze(statistic, 1) for statistic in two_pass(x, [1]))
        return add(multiply(x, inverse_root(variance)), multiply(mean, inverse_root(variance)))

    assert "normalize" not in Rewritten(function, (3, 7)).names


def test_means_that_lose_their_axis_make_no_norm():
    assert (
        "normalize"
        not in Rewritten(lambda x: norm(x, mean=lambda *given: ops.squeeze(ops.mean(*given), 1)), (4, 4)).names
    )


def test_a_sum_over_another_count_makes_no_norm():
    rewritten = Rewritten(lambda x: norm(x, mean=lambda *given: divide(ops.reduce("add", *given), 6)), (3, 7))
    assert "normalize" not in rewritten.names


def test_a_centred_tensor_may_have_other_readers():
    def function(x):
        return [norm(x), subtract(x, ops.mean(x, [-1]))]

    assert "normalize" in Rewritten(function, (3, 7)).names


def shifted(x, axis=1):
    return subtract(x, ops.reduce("maximum", x, [axis]))


@pytest.mark.parametrize(
    ("function", "is_softmax"),
    [
        (lambda x: divide(ops.exp(shifted(x)), ops.reduce("add", ops.exp(shifted(x)), [1])), True),
        (lambda x: subtract(shifted(x), ops.log(ops.reduce("add", ops.exp(shifted(x)), [1]))), True),
        (lambda x: ops.softmax(shifted(x), 1), True),
        (lambda x: ops.softmax(shifted(x, 0), 1), False),
        (lambda x: divide(ops.exp(shifted(x, 0)), ops.reduce("add", ops.exp(shifted(x, 0)), [1])), False),
        (lambda x: divide(ops.exp(x), ops.reduce("add", ops.exp(x), [1])), False),
    ],
)
def test_softmax(function, is_softmax):
    assert (Rewritten(function, (4, 4)).names == ["softmax"]) == is_softmax


def test_a_softmax_whose_reductions_have_other_axes_of_size_one():
    def function(x):
        terms = ops.exp(ops.squeeze(shifted(ops.unsqueeze(x, 1), 2), 1))
        return divide(terms, ops.squeeze(ops.reduce("add", ops.unsqueeze(terms, 0), [2]), 0))

    assert Rewritten(function, ("n", 4)).work == ["softmax"]


def swapped(x):
    return ops.move_axis(x, -1, -2)


def attend(steps=lambda scores: scores, weigh=lambda scores: ops.softmax(scores, -1)):
    return lambda q, k, v, *extras: ops.matmul(weigh(steps(ops.matmul(q, swapped(k)), *extras)), v)


HEADS = [(2, 4, 4, 4)] * 3


def steps_of(rewritten):
    (node,) = rewritten.nodes(ops.Attention)
    return [step.operation for step in node.operator.steps]


def test_scales_on_queries_keys_and_scores_become_one_step():
    def function(q, k, v):
        scores = ops.matmul(multiply(q, 0.7), multiply(swapped(k), 0.7))
        return ops.matmul(ops.softmax(divide(scores, 3), -1), v)

    rewritten = Rewritten(function, *HEADS)
    assert rewritten.names == ["attention"]
    assert steps_of(rewritten) == ["multiply"]


def test_masks_selects_and_caps_become_steps():
    def steps(scores, bias, mask):
        return ops.select(mask, -1e4, add(bias, multiply(elementwise("tanh", divide(scores, 5)), 5)))

    rewritten = Rewritten(attend(steps), *HEADS, (4, 1, 4), (BOOL, (4, 4)))
    assert steps_of(rewritten) == ["multiply", "tanh", "multiply", "add", "select"]
    assert rewritten.work == ["attention"]


def test_a_mask_may_broadcast_the_batch_at_run_time():
    rewritten = Rewritten(attend(add), *[("n", 3, 4)] * 3, ("m", 1, 3))
    assert rewritten.work == ["attention"]
    rewritten.check(n=1, m=3)
    rewritten.check(n=3, m=1)


def test_batch_and_heads_come_apart_again():
    def function(q, k, v, mask):
        q, k, v = (ops.reshape(ops.transpose(x, (0, 2, 1, 3)), (8, 4, 4)) for x in (q, k, v))
        scores = ops.reshape(add(ops.reshape(ops.matmul(q, swapped(k)), (2, 4, 4, 4)), mask), (8, 4, 4))
        return ops.reshape(ops.matmul(ops.softmax(scores, -1), v), (2, 4, 4, 4))

    assert sorted(Rewritten(function, *HEADS, (2, 1, 1, 4)).names) == ["attention", "broadcast", *["transpose"] * 3]


def test_keys_that_several_heads_share_are_not_copied():
    def function(q, k, v):
        k, v = (ops.reshape(ops.broadcast_to(ops.unsqueeze(x, 2), (2, 2, 3, 4, 4)), q.shape) for x in (k, v))
        return attend()(q, k, v)

    (node,) = Rewritten(function, (2, 6, 4, 4), (2, 2, 4, 4), (2, 2, 4, 4)).nodes(ops.Attention)
    assert all(isinstance(x.operator, ops.Broadcast) for x in node.inputs[1:])


def test_keys_that_are_permuted_in_another_way_are_followed():
    def function(q, k, v):
        return ops.matmul(ops.softmax(ops.matmul(q, ops.transpose(k, (0, 3, 1, 2))), -1), v)

    assert Rewritten(function, *HEADS).names == ["transpose", "attention"]


@pytest.mark.parametrize(
    ("scoring", "weighing", "is_attention"),
    [
        ("btkgh,bskh->bkgts", "bkgts,bskh->btkgh", True),
        ("btkgh,bskh->gbkts", "gbkts,bskh->bktgh", True),
        ("btkgh,bskh->btgks", "btgks,bskh->btkgh", False),
    ],
)
@pytest.mark.parametrize("length", [1, "t"])
def test_einsums_over_groups_of_heads(scoring, weighing, is_attention, length):
    def function(q, k, v):
        scores = einsum(scoring, [q, k])
        return einsum(weighing, [ops.softmax(add(multiply(scores, 0.5), weights(6)), -1), v])

    rewritten = Rewritten(function, (2, length, 2, 3, 4), (2, 6, 2, 4), (2, 6, 2, 4))
    assert rewritten.work == ["attention"] or not is_attention


def test_scores_that_are_computed_with_the_keys_first():
    def function(q, k, v, mask):
        scores = add(einsum("aecd,abcd->acbe", [k, q]), mask)
        return einsum("acbe,aecd->abcd", [ops.softmax(scores, -1), v])

    assert Rewritten(function, (2, 5, 3, 4), (2, 6, 3, 4), (2, 6, 3, 4), (5, 6)).work == ["attention"]


def test_casts_around_the_softmax_go():
    function = attend(weigh=lambda scores: ops.cast(ops.softmax(ops.cast(scores, FLOAT32), -1), FLOAT16))
    assert Rewritten(function, *[(FLOAT16, (2, 4, 4))] * 3).names == ["attention"]


def without_nans(scores):
    result = ops.softmax(scores, -1)
    return ops.select(elementwise("not", ops.equal(result, result)), 0, result)


def safe_softmax(scores):
    return ops.select(ops.reduce("minimum", ops.equal(scores, -np.inf), [-1]), 0, ops.softmax(scores, -1))


@pytest.mark.parametrize(
    ("weigh", "row"), [(lambda scores: ops.softmax(scores, -1), np.nan), (without_nans, 0), (safe_softmax, 0)]
)
def test_a_fully_masked_row_gives_what_the_graph_gave(weigh, row):
    arrays = [*(random(2, 4, seed=seed) for seed in range(3)), [[0, -np.inf], [-np.inf, -np.inf]]]
    rewritten = Rewritten(attend(add, weigh), *[(2, 4)] * 3, (2, 2), arrays=arrays)
    assert rewritten.names == ["attention"]
    np.testing.assert_array_equal(rewritten.results[0][1], np.full(4, row))


def test_a_softmax_over_the_queries_is_no_attention():
    assert "attention" not in Rewritten(attend(weigh=lambda scores: ops.softmax(scores, -2)), *HEADS).names


@pytest.mark.parametrize("exposed", [0, 1])
def test_scores_or_probabilities_that_are_needed_elsewhere_are_kept(exposed):
    def function(q, k, v):
        scores = ops.matmul(q, swapped(k))
        between = scores, ops.softmax(scores, -1)
        return [ops.matmul(between[1], v), between[exposed]]

    assert Rewritten(function, *HEADS).work == ["matmul", "softmax", "matmul"]


def test_a_transformer_layer():
    def linear(x, width, seed):
        return add(ops.matmul(x, weights(x.shape[-1], width, seed=seed)), weights(width, seed=seed))

    def normalized(x):
        return add(multiply(norm(x), weights(16)), weights(16, seed=1))

    def layer(x):
        heads = (ops.reshape(linear(x, 16, seed), (*x.shape[:2], 2, 8)) for seed in range(3))
        attended = attend(lambda scores: divide(scores, 8**0.5))(*(ops.transpose(y, (0, 2, 1, 3)) for y in heads))
        x = normalized(add(linear(ops.reshape(ops.transpose(attended, (0, 2, 1, 3)), x.shape), 16, 3), x))
        wide = linear(x, 32, 4)
        return normalized(add(linear(multiply(multiply(wide, erf_gate(wide)), 0.5), 16, 5), x))

    residual_block = ["matmul", "add", "add", "normalize", "multiply", "add"]
    expected = ["matmul", "add", "attention", *residual_block, "matmul", "add", "gelu", *residual_block]
    assert Rewritten(layer, ("batch", "length", 16)).work == expected
