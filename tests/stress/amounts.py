"""Each stress test has a small share in the default suite, and its whole amount under `make stress`."""

import os
import signal
from contextlib import contextmanager

import pytest


def amounts(share, whole, name="count"):
    return pytest.mark.parametrize(name, [share, pytest.param(whole, marks=pytest.mark.stress)])


def seeds(count, start=0):
    """STRESS_SEED moves them all on, to search further."""
    first = start + int(os.environ.get("STRESS_SEED", "0"))
    return range(first, first + count)


def check_each(check, seeds):
    """Goes on after a failure, and then names every seed that failed."""
    failures = {}
    for seed in seeds:
        try:
            check(seed)
        except (Exception, Hang) as error:
            failures[seed] = error
            error.add_note(f"seed {seed}")
    if failures:
        raise BaseExceptionGroup(f"seeds {list(failures)} fail", list(failures.values()))


class Hang(BaseException):
    """No `Exception`, so that the code under test cannot turn it into an error of its own."""


@contextmanager
def ending_a_hang(cpu_seconds=30):
    def end(*_):
        raise Hang

    before = signal.signal(signal.SIGPROF, end)
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
