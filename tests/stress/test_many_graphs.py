"""Seeded random graphs, compiled for every target that runs here and held against the float64 reference."""

import itertools

import pytest

from tensorkiln import targets
from tensorkiln.api.devices import target_of
from tests.library.gpu.direct import Scheduled
from tests.library.gpu.kernel_cases import MANY_CORES, ONE_CORE, SMALL
from tests.library.networks import Compiled
from tests.passes.random_graphs import assert_agree, random_case, random_network, random_runs
from tests.stress.amounts import amounts, check_each, ending_a_hang, seeds

CPUS = [target for target in map(targets.named, targets.names()) if targets.can_run(target)]
GPUS = {"large tiles": ONE_CORE, "many cores": MANY_CORES, "small": SMALL}
#: The seeds below are those of tests/passes. Each target has its own above.
STRIDE = 1_000_000


def hold(runner_for, seeds, record_property):
    runs = itertools.count()

    def check(seed):
        with ending_a_hang(120):
            run = runner_for(seed)
            for feeds, expected, largest in random_runs(seed, random_network(seed)):
                assert_agree(run(feeds), expected, largest)
                next(runs)

    check_each(check, seeds)
    record_property("graphs", len(seeds))
    record_property("runs", total := next(runs))
    assert total > 0


@amounts(4, 500)
@pytest.mark.parametrize("target", CPUS, ids=lambda target: target.name)
def test_on_a_cpu(target, count, record_property):
    def runner_for(seed):
        return Compiled(*random_case(seed), target=target, threads=1 + seed % 3).model.run

    hold(runner_for, seeds(count, STRIDE * (1 + CPUS.index(target))), record_property)


def test_borders_whose_slopes_are_symbolic(record_property):
    chosen = [1000104, 3000132, 5000076, 5000388]
    hold(lambda seed: Compiled(*random_case(seed), target=targets.host()).model.run, chosen, record_property)


@amounts(2, 60)
def test_on_opencl(count, record_property):
    target = target_of("opencl")
    hold(lambda seed: Compiled(*random_case(seed), target=target).model.run, seeds(count, 20 * STRIDE), record_property)


@amounts(1, 20)
@pytest.mark.parametrize("gpu", GPUS)
def test_with_the_tiles_of_a_gpu(gpu, count, record_property):
    def runner_for(seed):
        scheduled = Scheduled(*random_case(seed), gpu=GPUS[gpu])
        return lambda feeds: {f"y{n}": y for n, y in enumerate(scheduled.run(list(feeds.values())))}

    hold(runner_for, seeds(count, STRIDE * (21 + list(GPUS).index(gpu))), record_property)


@amounts(10, 600)
def test_kernels_can_be_written_for_any_gpu(count, record_property):
    """Running them takes far longer. Each kernel is verified, and held to its device's limits."""
    gpus = list(GPUS.values())
    check_each(lambda seed: Scheduled(*random_case(seed), gpu=gpus[seed % len(gpus)]), seeds(count, 30 * STRIDE))
    record_property("graphs", count)
