"""To search further, set FUZZ_SEEDS to a range such as 1000-50000."""

import os
import random

import pytest

from tensorkiln import ops, passes, sizes
from tensorkiln.graph import Interpreter, Rewriter, verify
from tests.library.networks import TARGETS, Compiled
from tests.passes.random_graphs import assert_agree, random_case, random_network, random_runs


def seeds(count):
    return range(*map(int, os.environ.get("FUZZ_SEEDS", f"0-{count}").split("-")))


def assert_unchanged(seed, rewriter):
    network = random_network(seed)
    passes.optimize(network.graph, rewriter)
    verify(network.graph)
    for feeds, expected, largest in random_runs(seed, random_network(seed)):
        assert_agree(Interpreter(in_fp64=True).run_network(network, feeds), expected, largest)


def test_most_random_graphs_accept_their_feeds():
    assert sum(len(list(random_runs(seed, random_network(seed), 2))) for seed in range(30)) > 45


@pytest.mark.parametrize("seed", seeds(200))
def test_optimising_changes_no_result(seed):
    assert_unchanged(seed, Rewriter())


def accepts(graph, lengths):
    checks = (node.operator for node in graph.nodes if isinstance(node.operator, ops.Require))
    return all(sizes.evaluate(check.condition, lengths) for check in checks)


@pytest.mark.parametrize("seed", seeds(100))
def test_optimising_changes_no_refusal(seed):
    network, rng = random_network(seed), random.Random(seed)
    symbols = [sizes.as_atom(size) for x in network.inputs for size in x.type.shape if not isinstance(size, int)]
    trials = [{symbol: rng.choice([0, 1, 1, 2, 2, 2, 3, 4]) for symbol in symbols} for _ in range(30)]
    before = [accepts(network.graph, lengths) for lengths in trials]
    passes.optimize(network.graph, Rewriter())
    assert [accepts(network.graph, lengths) for lengths in trials] == before


@pytest.mark.parametrize("seed", seeds(8))
def test_the_graph_is_right_wherever_the_rewrites_stop(seed):
    passes.optimize(random_network(seed).graph, whole := Rewriter())
    for limit in range(len(whole.history)):
        assert_unchanged(seed, stopped := Rewriter(limit))
        assert stopped.history == whole.history[:limit]


@pytest.mark.parametrize("seed", seeds(40))
def test_compiling_changes_no_result(seed):
    model = Compiled(*random_case(seed), target=TARGETS[seed % len(TARGETS)], threads=1 + seed % 2).model
    for feeds, expected, largest in random_runs(seed, random_network(seed)):
        assert_agree(model.run(feeds), expected, largest)
