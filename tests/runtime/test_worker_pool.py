"""The pool of worker processes, on a function of the test's own."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from tensorkiln.runtime.process import workers
from tensorkiln.runtime.process.workers import WorkerError, WorkerPool

HANDLER = """
import os, sys, time
print("a library's greeting " * 10_000, flush=True)

def evaluate(expression, padding=b""):
    return eval(expression)
"""

needs_fork = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")


@pytest.fixture
def handler(tmp_path):
    (path := tmp_path / "handler.py").write_text(HANDLER)
    return str(path)


@pytest.fixture
def pool(handler):
    yield (pool := WorkerPool("evaluates", handler, "evaluate", []))
    pool.stop()


def ask(pool, expression):
    return pool.map([(expression,)], 1)[0]


def eventually(condition):
    deadline = time.monotonic() + 20
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return holds


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_results_come_in_order_whatever_a_worker_prints(pool):
    requests = [(f"print('noise', end='', flush=True) or {number}", bytes(200_000)) for number in range(8)]
    assert pool.map(requests, 2) == list(range(8))


def test_workers_run_side_by_side(pool, tmp_path):
    def meet(mine, other):
        wait = f"any(os.path.exists({str(other)!r}) or time.sleep(0.01) for _ in range(2000))"
        return (f"os.mkdir({str(mine)!r}) or {wait}",)

    assert pool.map([meet(tmp_path / "a", tmp_path / "b"), meet(tmp_path / "b", tmp_path / "a")], 2) == [True, True]


def test_threads_get_their_own_answers(pool):
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda number: ask(pool, f"{number}"), range(40))) == list(range(40))


def test_a_worker_is_reused_until_it_has_been_idle(pool, monkeypatch):
    first = ask(pool, "os.getpid()")
    monkeypatch.setattr(workers, "IDLE_SECONDS", 0.01)
    assert ask(pool, "os.getpid()") == first != os.getpid()
    assert eventually(lambda: has_ended(first))
    assert ask(pool, "os.getpid()") != first


def test_a_worker_imports_little(pool):
    assert not {"tensorkiln", "numpy", "site", "pytest"} & set(ask(pool, "list(sys.modules)"))


@pytest.mark.parametrize(
    ("expression", "error", "message"),
    [
        ("print('last words', flush=True) or os._exit(3)", WorkerError, r"that evaluates ended with status 3.\s+last"),
        ("1 / 0", WorkerError, "ZeroDivisionError"),
        ("bytearray(2**60)", MemoryError, "ran out of memory"),
    ],
)
def test_a_death_is_an_error_and_the_pool_goes_on(pool, expression, error, message):
    with pytest.raises(error, match=message):
        ask(pool, expression)
    assert ask(pool, "7") == 7


def test_ctrl_c_kills_a_busy_worker(pool, tmp_path):
    busy = ask(pool, "os.getpid()")

    def requests():
        yield (f"os.mkdir({str(tmp_path / 'begun')!r}) or time.sleep(600)",)
        assert eventually((tmp_path / "begun").exists)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        pool.map(requests(), 1)
    assert eventually(lambda: has_ended(busy))
    assert ask(pool, "7") == 7


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_daemonic_child_has_workers_of_its_own(pool):
    ours = ask(pool, "os.getpid()")
    assert os.getpgid(ours) != os.getpgid(0), "the terminal's Ctrl-C would reach it"

    def check():
        assert ask(pool, "os.getppid()") == os.getpid()

    (child := multiprocessing.get_context("fork").Process(target=check, daemon=True)).start()
    child.join(60)
    assert child.exitcode == 0
    assert ask(pool, "os.getppid()") == os.getpid()


ABANDONING = """
import os, sys, time
from tensorkiln.runtime.process.workers import WorkerPool
pool, begun = WorkerPool("evaluates", sys.argv[1], "evaluate", []), sys.argv[1] + ".begun"
print(*pool.map([("os.getpid()",)], 1), flush=True)
if hasattr(os, "fork") and not os.fork():
    sys.stdin.read()
    os._exit(0)
def requests():
    yield (f"os.mkdir({begun!r}) or time.sleep(600)",)
    while not os.path.exists(begun):
        time.sleep(0.01)
    os._exit(0)
pool.map(requests(), 1)
"""


def test_a_busy_worker_ends_with_its_parent_though_a_forked_child_lives_on(handler):
    command = [sys.executable, "-c", ABANDONING, handler]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        worker = int(parent.stdout.readline())
        assert parent.wait(60) == 0
        assert eventually(lambda: has_ended(worker))
