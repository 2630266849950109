"""Several callers share the pool's workers, and no more threads are awake than there are cores."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorkiln.dtypes import INT64
from tensorkiln.kernel import Opcode
from tensorkiln.runtime import abi, pool, system
from tensorkiln.runtime.abi import PoolHeader, Team, Worker
from tensorkiln.runtime.addresses import address_of
from tests.host.handmade import launch, like, model, size, tensor
from tests.host.test_threads import counter
from tests.stress.amounts import amounts

pytestmark = pytest.mark.usefixtures("plain")

#: Some seconds of spinning, after which a task stops waiting for the others.
PATIENCE = 300_000_000


@pytest.fixture
def cores(monkeypatch):
    """Gives the test a pool of its own, on a machine of so many cores."""
    monkeypatch.setattr(pool, "_pools", {})
    return lambda count: monkeypatch.setattr(system, "usable_cores", lambda: count)


def barrier(threads):
    """Each task counts itself into a word that several calls may share, and waits until that reaches a number."""
    x, meeting = tensor("x", size("n"), dtype=INT64), tensor("meeting", 2, dtype=INT64)
    met = like("met", x)

    def wait(k, meeting, met):
        (task,) = k.parallel(x.shape[0])
        arrivals, spins = k.pointer(meeting[0], INT64), k.variable(0)
        arrivals.atomic("add", 1)
        with k.repeat(lambda: (arrivals.atomic("load") < meeting[1]) & (spins.get() < PATIENCE)):
            k.effect(Opcode.PAUSE, None)
            spins.set(spins.get() + 1)
        met[task] = arrivals.atomic("load")

    built = model([x, meeting], [met], [launch("wait", wait, [meeting], [met])], threads=threads)
    return lambda tasks, word, wanted: (built(np.zeros(tasks, np.int64), [address_of(word), wanted]) >= wanted).all()


def until(holds):
    for _ in range(5000):
        if holds():
            return
        time.sleep(0.002)
    pytest.fail("it never came about")


def assert_comes_to_rest():
    own = pool._pools[abi.REVISION]
    workers = own._words[PoolHeader.WORKERS :].reshape(-1, Worker.END)[1 : own._words[PoolHeader.THREADS]]
    until(workers[:, Worker.ASLEEP].all)
    until(lambda: own._words[PoolHeader.LOAD] == sum(team[Team.STATE] != 0 for team in own._teams))
    assert not any(team[Team.MEMBERS] for team in own._teams)


def test_each_of_two_callers_gets_its_workers(cores):
    cores(5)
    two, three, word = barrier(2), barrier(3), np.zeros(1, np.int64)
    with ThreadPoolExecutor(1) as other:
        first = other.submit(two, 2, word, 5)
        assert three(3, word, 5)
        assert first.result()
    assert_comes_to_rest()


def test_no_worker_is_woken_while_callers_fill_the_cores_and_one_is_afterwards(cores):
    cores(2)
    wait, count, word = barrier(2), counter(2), np.zeros(1, np.int64)
    with ThreadPoolExecutor(1) as other:
        serial = other.submit(wait, 1, word, 2)
        until(word.any)
        for _ in range(10):
            counts, scratch, _ = count(np.zeros(50_000, np.int64))
            assert (counts == 1).all()
            assert (scratch == scratch[0]).all()
        word += 1
        assert serial.result()
    time.sleep(0.002)
    assert wait(2, word, 4)
    assert_comes_to_rest()


@amounts(30, 20_000)
def test_no_wake_up_is_lost(cores, count):
    """Each job needs its worker, and begins at about the moment when that goes to sleep."""
    cores(2)
    wait, word = barrier(2), np.zeros(1, np.int64)
    for number, pause in enumerate(np.random.default_rng(0).uniform(570e-6, 620e-6, count), 1):
        assert wait(2, word, 2 * number)
        deadline = time.perf_counter() + pause
        while time.perf_counter() < deadline:
            pass
    assert_comes_to_rest()


def exclusive(threads):
    """Each task adds 1 to its element, unless another thread has used its scratch memory meanwhile."""
    x = tensor("x", size("n"), dtype=INT64)
    counts = like("counts", x)

    def clear(k, counts):
        counts[k.parallel(x.shape[0])[0]] = 0

    def count(k, counts):
        (task,) = k.parallel(x.shape[0])
        own = k.scratch(INT64, 1)
        own.atomic("store", task)
        for _ in k.loop(task % 8):
            k.effect(Opcode.PAUSE, None)
        (counts + task).atomic("add", own.atomic("load").equals(task).to(INT64))

    steps = [launch("clear", clear, [], [counts]), *(launch("count", count, [], [counts]) for _ in range(20))]
    return model([x], [counts], steps, threads=threads)


@amounts(100, 10_000)
@pytest.mark.parametrize(("count_of_cores", "callers"), [(2, 3), (7, 3), (16, 5)])
def test_every_task_runs_once_while_callers_come_and_go(cores, count_of_cores, callers, count):
    cores(count_of_cores)
    models = [exclusive(2), exclusive(count_of_cores)]

    def call(seed):
        generator = np.random.default_rng(seed)
        for tasks in (2 ** generator.uniform(0, 9, count)).astype(int):
            assert (models[generator.integers(2)](np.zeros(tasks, np.int64)) == 20).all()
            if generator.random() < 0.2:
                time.sleep(generator.uniform(0, 1e-3))

    with ThreadPoolExecutor(callers) as executor:
        list(executor.map(call, range(callers)))
    assert_comes_to_rest()
