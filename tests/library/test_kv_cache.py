"""Attention on a donated cache of slots, and the cache at run time."""

import sys
from functools import cache
from itertools import pairwise

import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorkiln as kiln
from tensorkiln import targets
from tensorkiln.api.devices import target_of
from tensorkiln.dtypes import INT16
from tensorkiln.errors import CompilerError
from tensorkiln.graph import Interpreter
from tensorkiln.runtime.abi import TimingRecord
from tensorkiln.runtime.hooks import Instruments, TimingLog
from tensorkiln.runtime.io import to_device
from tensorkiln.runtime.kv_cache import KVCache
from tensorkiln.schedule import new_context, schedule
from tests.library.kv_cache_cases import Layer

#: The slots, the starts and the number of new tokens.
CALLS = [([2, 0], [700, 3], 1), ([1], [0], 70), ([1, 2], [5, 600], 2), ([0], [290], 5), ([], [], 1), ([0], [4], 0)]
LAYERS = {
    "three to a head": Layer(6, 2, 64, arithmetic=INT16),
    "a window and a cap": Layer(2, 2, 24, window=300, softcap=2),
    "seven to a head": pytest.param(Layer(7, 1, 96), marks=pytest.mark.extended),
    "five to a head": pytest.param(Layer(10, 2, 128), marks=pytest.mark.extended),
    "deep": pytest.param(Layer(4, 2, 256, window=40, arithmetic=INT16), marks=pytest.mark.extended),
}
USUAL = LAYERS["three to a head"]


@pytest.fixture(scope="module")
def compiled():
    @cache
    def on(device, threads=2):
        return USUAL.compile(target_of("opencl") if device == "opencl" else None, threads)

    yield on
    on.cache_clear()


def check(layer, executable):
    """Past each sequence's end the caches hold NaN, which must be neither read nor overwritten."""
    for slots, starts, length in CALLS:
        feeds, caches = layer.feeds(slots, starts, length), layer.caches(3, 711, dict(zip(slots, starts, strict=True)))
        own = {name: to_device(x, executable.device) if executable.device else x.copy() for name, x in caches.items()}
        (y,) = executable.run(feeds | own).values()
        assert_allclose(y, layer.expected(feeds, caches), atol=2e-3 if layer.arithmetic else 1e-5)
        for name, expected in caches.items():
            assert_array_equal(np.asarray(own[name]), expected)


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_attends_to_each_sequences_own_slot(layer, target, compiled):
    check(layer, compiled("cpu") if layer is USUAL and target == targets.host() else layer.compile(target))


def test_attends_on_a_device(compiled):
    check(USUAL, compiled("opencl"))


@pytest.mark.extended
@pytest.mark.parametrize(
    "layer", [Layer(2, 2, 24, 300, 2, INT16), Layer(18, 2, 256, window=40, arithmetic=INT16)], ids=["one", "nine"]
)
def test_other_heads_on_a_device(layer):
    check(layer, layer.compile(target_of("opencl")))


def test_the_reference_and_the_decomposition_agree():
    layer = LAYERS["a window and a cap"]
    feeds, caches = layer.feeds([2, 0], [3, 1], 2), layer.caches(3, 8, {2: 3, 0: 1})
    network, context = layer.network(), new_context(targets.host())
    results = [Interpreter().run_network(network, feeds | caches)["y"]]
    context.processor.planners = {}
    schedule(network, context)
    assert "attention" not in {node.operator.name for node in network.graph.nodes}
    results.append(Interpreter().run_network(network, feeds | caches)["y"])
    assert_allclose(results, [layer.expected(feeds, caches)] * 2, atol=1e-5)


@pytest.mark.parametrize("length", [1, 40])
@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_a_result_does_not_depend_on_neighbours_slot_capacity_or_threads(device, length, compiled):
    feeds, caches = USUAL.feeds([3, 0, 1], [20, 1700, 600], length), USUAL.caches(4, 1801, {3: 20, 0: 1700, 1: 600})

    def run(executable, feeds, caches):
        place = (lambda x: to_device(x, executable.device)) if executable.device else np.array
        return executable.run(feeds | {name: place(x) for name, x in caches.items()})["y"]

    alone = {name: x[2:] for name, x in feeds.items()} | {"slots": [0]}
    small = {name: x[1:2, :, :640] for name, x in caches.items()}
    together = run(compiled(device), feeds, caches)
    assert_array_equal(run(compiled(device, 1) if device == "cpu" else compiled(device), alone, small), together[2:])


@pytest.mark.parametrize("arithmetic", [None, INT16])
def test_a_prompt_may_be_cut_anywhere(arithmetic):
    layer = Layer(6, 2, 32, window=150, arithmetic=arithmetic)
    executable, feeds = layer.compile(), layer.feeds([0], [0], 400)

    def run(*cuts):
        caches = layer.caches(1, 400, {})
        for start, stop in pairwise((0, *cuts, 400)):
            part = {name: feeds[name][:, :, start:stop] for name in ("queries", "keys", "values")}
            yield executable.run(feeds | part | caches | {"starts": [start]})["y"]

    assert_array_equal(np.concatenate([*run(2, 7, 201, 204, 333)], 2), *run())


@pytest.mark.parametrize(
    ("length", "kinds"), [(1, ["scatter", "attention", "split-K combine"]), (512, ["scatter", "attention"])]
)
def test_a_layer_has_no_copy_and_tasks_for_sixteen_threads(length, kinds, compiled):
    executable, log = compiled("cpu", 16), TimingLog()
    executable.run(
        USUAL.feeds([0], [2000], length) | USUAL.caches(1, 2600, {0: 2000}), None, None, Instruments((), log)
    )
    dispatches, entries = executable.runner.program["dispatches"], log.entries()[2:]
    tasks = {
        dispatches[number]["kind"].removeprefix("int16 "): count
        for number, count in entries[:, [TimingRecord.DISPATCH, TimingRecord.TASKS]]
        if count
    }
    assert list(tasks) == kinds
    assert tasks["attention"] >= 16


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_a_cache_grows_and_copies_a_prefix(device, compiled):
    executable, expected = compiled(device), USUAL.caches(3, 50, {})
    kv = KVCache(executable)

    def step(slots, starts, length):
        feeds = USUAL.feeds(slots, starts, length, seed=starts[0])
        assert_allclose(kv.run(executable, feeds)["y"], USUAL.expected(feeds, expected), atol=2e-3)

    kv.reserve(2, 10)
    step([1], [0], 10)
    kv.reserve(3, 50, {1: 13})
    kv.reserve(1, 1)
    kv.copy(1, 2, 6)
    for each in expected.values():
        each[2, :, :6] = each[1, :, :6]
    step([2, 1], [6, 10], 3)
    assert (kv.slots, kv.capacity, kv.nbytes) == (3, 50, 2 * expected["key_cache"].nbytes)
    with pytest.raises(kiln.InputError, match="3 slots of 50"):
        kv.copy(0, 3, 1)
    for slots, starts, message in ([3], [0], "slots from 0 to 2, but got 3"), ([0], [49], "starts from 0 to 48"):
        with pytest.raises(kiln.InputError, match=message):
            step(slots, starts, 2)
    step([1, 2], [13, 9], 1)


@pytest.mark.usefixtures("either_mode")
def test_a_donated_array_must_be_writable_in_place():
    executable, feeds, caches = USUAL.compile(), USUAL.feeds([0], [0], 1), USUAL.caches(1, 4, {})
    fixed = caches["key_cache"].copy()
    fixed.flags.writeable = False
    for bad in fixed, USUAL.caches(1, 8, {})["key_cache"][:, :, ::2]:
        with pytest.raises(kiln.InputError, match="'key_cache' is updated in place"):
            executable.run(feeds | caches | {"key_cache": bad})


def test_a_donation_that_cannot_be_in_place_is_refused():
    network = USUAL.network()
    network.donated = {"key_cache": "new_values"}
    with pytest.raises(CompilerError, match="cannot become"):
        schedule(network, new_context(targets.host()))


@pytest.mark.skipif(sys.platform != "linux", reason="it counts resident pages")
def test_one_long_sequence_takes_no_memory_in_the_other_slots(compiled):
    kv = KVCache(compiled("cpu"))
    kv.reserve(16, 1 << 14, dict.fromkeys(range(16), 8))
    before = psutil.Process().memory_info().rss
    kv.reserve(16, 1 << 15, dict.fromkeys(range(16), 8) | {0: 1 << 15})
    assert psutil.Process().memory_info().rss - before < kv.nbytes / 8
