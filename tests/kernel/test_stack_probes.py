"""Kernels whose spilled registers take more than a page of the stack, for which Windows' code calls `__chkstk`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tensorkiln import targets
from tensorkiln.dtypes import FLOAT32
from tests.artifacts.symbols import global_symbols
from tests.kernel.harness import Program, on_every_target

ROWS, COLUMNS = 600, 16


def flip(k, x):
    """Every row is loaded before any is stored."""
    for column in k.vectors(COLUMNS):
        rows = [x[row * COLUMNS + column] for row in range(ROWS)]
        for row, values in enumerate(reversed(rows)):
            x[row * COLUMNS + column] = values


def test_windows_code_probes_the_frame():
    _, needed = global_symbols(Program(targets.named("x86-64-windows"), flip, FLOAT32)._image)
    assert "__chkstk" in needed


@on_every_target
def test_it_runs_on_a_stack_that_has_not_grown_yet(target):
    x = np.arange(ROWS * COLUMNS, dtype=np.float32)
    expected = x.reshape(ROWS, COLUMNS)[::-1].flatten()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(Program(target, flip, FLOAT32), x).result()
    np.testing.assert_array_equal(x, expected)
