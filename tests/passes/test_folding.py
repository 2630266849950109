import numpy as np
import pytest

from tensorkiln import ops, passes
from tensorkiln.graph import Interpreter, Rewriter
from tensorkiln.ops import Window
from tests.library.networks import network_of
from tests.passes.rewritten import Rewritten, weights

IMAGE = ("n", 4, 6, 6)


def convolved(x, padding=1, groups=1, seed=0):
    return ops.conv(
        x, weights(16, 4 // groups, 3, 3, seed=seed), [Window(3, before=padding, after=padding)] * 2, groups
    )


def batch_norm(x):
    mean, variance, scale, shift = (weights(x.shape[1], 1, 1, seed=seed) for seed in range(4))
    return ops.add(ops.multiply(ops.divide(ops.subtract(x, mean), ops.exp(variance)), scale), shift)


def linear(x, width=16, seed=0):
    return ops.add(ops.matmul(x, weights(x.shape[-1], width, seed=seed)), weights(width, seed=seed))


def test_a_chain_of_scales_and_shifts_becomes_one_bias():
    assert Rewritten(lambda x: ops.add(ops.multiply(batch_norm(convolved(x)), 0.3), 2), IMAGE).names == ["conv", "add"]
    assert Rewritten(lambda x: ops.add(ops.multiply(linear(x), weights(16)), 2), ("n", 4)).names == ["matmul", "add"]


def test_folding_sees_through_transposes():
    def function(x):
        return ops.add(ops.multiply(ops.transpose(convolved(x), (0, 2, 3, 1)), weights(16)), weights(16))

    assert Rewritten(function, IMAGE).names == ["conv", "add", "transpose"]


def test_folding_sees_through_a_reshape_that_splits_the_channels():
    def function(x):
        return ops.multiply(ops.reshape(convolved(x), (x.shape[0], 4, 4, 6, 6)), weights(4, 1, 1))

    assert Rewritten(function, IMAGE).names == ["conv", "reshape"]


def test_a_result_that_is_read_elsewhere_is_not_scaled():
    def function(x):
        return [y := convolved(x), ops.multiply(y, 3)]

    assert Rewritten(function, IMAGE).names == ["conv", "multiply"]


@pytest.mark.parametrize("scale", [lambda: weights(6), lambda: ops.constant(np.float32(np.inf))])
def test_a_scale_that_is_spatial_or_infinite_stays(scale):
    assert Rewritten(lambda x: ops.multiply(convolved(x), scale()), IMAGE).names == ["conv", "multiply"]


def test_shared_weights_are_not_stored_twice():
    def function(x, y):
        shared = weights(40, 40)
        return [ops.multiply(ops.matmul(x, shared), 3), ops.matmul(y, ops.transpose(shared, (1, 0)))]

    assert "multiply" in Rewritten(function, (2, 40), (2, 40)).names


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize(("padding", "names"), [(0, ["conv", "add"]), (1, ["multiply", "add", "conv"])])
def test_a_shift_moves_behind_a_convolution_only_without_padding(padding, names, groups):
    def function(x):
        return convolved(ops.add(ops.multiply(x, weights(4, 1, 1)), weights(4, 1, 1, seed=1)), padding, groups)

    assert Rewritten(function, IMAGE).names == names


def test_a_large_shift_stays_in_front():
    rewritten = Rewritten(lambda x: linear(ops.subtract(x, 40000)), (1, 4), arrays=[[40000 + np.arange(4)]])
    assert rewritten.names == ["add", "matmul", "add"]


def test_no_pass_computes_weights(monkeypatch):
    def function(x):
        shifted = ops.multiply(linear(ops.add(ops.multiply(x, 3), 1), 64), weights(64))
        return ops.add(linear(ops.multiply(shifted, 0.5), 64, seed=1), 1)

    network, counts, run_node = network_of(function, (2, 64)), [], Interpreter.run_node

    def watched(self, node, inputs):
        counts.extend(tensor.count for tensor in node.outputs)
        return run_node(self, node, inputs)

    monkeypatch.setattr(Interpreter, "run_node", watched)
    passes.optimize(network.graph, Rewriter())
    assert max(counts) <= 64


def test_siblings_merge_with_their_biases():
    def function(x):
        parts = linear(x), ops.matmul(x, weights(8, 32)), linear(x, seed=1)
        return [ops.softmax(part, -1) for part in parts]

    assert Rewritten(function, ("n", 8)).work == ["matmul", "add", "softmax", "softmax", "softmax"]


def test_sibling_convolutions_merge_if_their_windows_are_the_same():
    def function(x):
        return [ops.softmax(y, 1) for y in (convolved(x), convolved(x, seed=1), convolved(x, padding=0, seed=2))]

    assert Rewritten(function, IMAGE).work.count("conv") == 2


@pytest.mark.parametrize(
    "reader",
    [
        lambda x, seed: ops.exp(linear(x, 16, seed)),
        lambda x, seed: linear(x, 16, seed),
        lambda x, seed: ops.softmax(linear(x, 7, seed), -1),
    ],
    ids=["an epilogue", "an output", "an odd width"],
)
def test_siblings_stay_apart_if_they_would_lose(reader):
    assert Rewritten(lambda x: [reader(x, 0), reader(x, 1)], ("n", 8)).work.count("matmul") == 2
