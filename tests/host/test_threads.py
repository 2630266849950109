import ctypes
import os
import platform
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

from tensorkiln.dtypes import INT64
from tensorkiln.kernel import THREADS
from tensorkiln.runtime import abi, pool
from tensorkiln.runtime.abi import PoolHeader, Team
from tests.host.handmade import chain, elementwise, launch, like, model, size, tensor

pytestmark = pytest.mark.usefixtures("plain")


def counter(threads):
    """Each task adds 1 to its element, and notes its scratch memory, which tells the threads apart."""
    x = tensor("x", size("n"), dtype=INT64)
    counts, scratch, team = like("counts", x), like("scratch", x), tensor("team", dtype=INT64)

    def count(k, counts, scratch, team):
        (task,) = k.parallel(x.shape[0])
        (counts + task).atomic("add", 1)
        scratch[task] = k.scratch(INT64, 1).integer
        team[0] = THREADS.size

    steps = [elementwise(lambda a: a, counts, x), launch("count", count, [], [counts, scratch, team])]
    return model([x], [counts, scratch, team], steps, threads=threads)


@pytest.mark.parametrize("threads", [1, 2, 3, 11])
def test_every_task_runs_once(threads):
    count = counter(threads)
    for tasks in [*range(40), 127, 128, 129, 705, 70_001] * 10:
        counts, scratch, team = count(np.zeros(tasks, np.int64))
        assert (counts == 1).all()
        assert len(set(scratch)) <= threads
        assert not tasks or team == threads


def test_workers_wake_and_keep_to_their_own_shares():
    count, x = counter(2), np.zeros(100_000, np.int64)
    for _ in range(2000):
        time.sleep(0.002)
        scratch = count(x)[1]
        if scratch[0] < scratch[len(x) // 2]:
            # Runs of tasks change hands only by halves.
            assert np.count_nonzero(np.diff(scratch)) < 20
            return
    pytest.fail("no worker ever took its share")


def test_one_task_is_never_shared():
    add = model(*chain())
    add([1])
    team = pool._pools[abi.REVISION]._teams[0]
    before = team[Team.TICKET]
    add([1] * 100)
    assert team[Team.TICKET] == before
    add([1] * 101)
    assert team[Team.TICKET] != before


def test_python_threads_call_one_model_or_several_at_once():
    models = [model(*chain(3), threads=2), model(*chain(4), threads=5)]

    def call(seed):
        for length in np.random.default_rng(seed).integers(0, 5000, 200):
            x = np.full(length, seed, np.float32)
            assert (models[seed % 2](x) == seed + 3 + seed % 2).all()

    with ThreadPoolExecutor(6) as callers:
        list(callers.map(call, range(6)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_runs_in_a_child_while_the_parent_is_in_the_middle_of_calls():
    add, x, going = model(*chain()), np.arange(50_000, dtype=np.float32), [True]

    def keep_busy():
        while going:
            assert_array_equal(add(x), x + 3)

    with ThreadPoolExecutor(1) as caller, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        busy, statuses = caller.submit(keep_busy), []
        for _ in range(5):
            add(x)
            if not (child := os.fork()):
                try:
                    os._exit(0 if (add(-x) == 3 - x).all() and psutil.Process().num_threads() == 2 else 1)
                finally:
                    os._exit(2)
            statuses.append(os.waitpid(child, 0)[1])
        going.clear()
        busy.result()
    assert statuses == [0] * 5


def test_workers_sleep_between_calls():
    add = model(*chain(), threads=4)
    add(np.zeros(10_000, np.float32))
    workers = pool._pools[abi.REVISION]._words[PoolHeader.WORKERS :].reshape(-1, pool.Worker.END)[1:4]
    for _ in range(1000):
        if workers[:, pool.Worker.ASLEEP].all():
            return
        time.sleep(0.01)
    pytest.fail("a worker is still spinning")


def test_the_process_ends_cleanly_with_workers_spinning_and_the_first_model_gone():
    script = """if True:
        import gc
        from tests.host import handmade
        for _ in range(2):
            assert handmade.model(*handmade.chain(), threads=4)([0] * 5000).sum() == 15000
            gc.collect()
    """
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True, check=False
    )
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="knows glibc's fenv_t")
def test_denormals_are_kept_whatever_mode_the_caller_is_in():
    x = tensor("x", size("n"))
    y = like("y", x)
    halve = model([x], [y], [elementwise(lambda a: a * 0.5, y, x)], threads=13)
    libm, environment = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
    libm.fegetenv(environment)
    flushing = (ctypes.c_uint32 * 8)(*environment[:7], environment[7] | 0x8040)
    denormals = np.full(100_000, 8, np.uint32).view(np.float32)
    libm.fesetenv(flushing)
    try:
        halved, still_flushed = halve(denormals), denormals * np.float32(0.5)
    finally:
        libm.fesetenv(environment)
    assert (halved.view(np.uint32) == 4).all()
    assert not still_flushed.view(np.uint32).any()
