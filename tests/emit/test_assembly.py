import itertools

import numpy as np
import pytest

from tensorkiln import targets
from tensorkiln.emit.assembly import assemble, distinct_kernels
from tensorkiln.emit.llvm import Partitioner
from tensorkiln.errors import CompilerError
from tensorkiln.host.program import Check, If, Merged, ReadSize
from tensorkiln.host.verifier import verify
from tensorkiln.runtime.abi import TimingRecord
from tensorkiln.runtime.hooks import Hook, Instruments, TimingLog
from tensorkiln.sizes import Symbol
from tests.host.handmade import chain, elementwise, like, model, program, size, tensor


def test_kernels_that_are_alike_are_compiled_once_under_telling_names():
    x = tensor("x", size("n"))
    steps = [elementwise(lambda a, c=c: a + c, like("t", x), x, name="add é one") for c in (1, 2, 1)]
    kernels, symbols = distinct_kernels(program([x], [], steps), targets.host())
    assert list(kernels) == ["kiln_add_one_0", "kiln_add_one_1"]
    assert list(symbols.values()) == ["kiln_add_one_0", "kiln_add_one_1", "kiln_add_one_0"]


def test_the_host_function_does_not_grow_with_the_dispatches():
    short, long = (assemble(program(*chain(length)), targets.host()).objects for length in (3, 200))
    assert sum(map(len, long)) < sum(map(len, short)) + 64


@pytest.mark.usefixtures("either_mode")
def test_a_hook_sees_each_dispatch_and_may_stop_the_run():
    add, seen = model(*chain()), []

    class Look(Hook):
        def before(self, dispatch):
            if dispatch.number == 2:
                raise StopIteration

        def after(self, dispatch):
            tensors = {name: array.tolist() for name, array in (*dispatch.reads(), *dispatch.writes())}
            seen.append((dispatch.description["origins"], tensors))

    with pytest.raises(StopIteration):
        add.specializer.run({"x": [5]}, instruments=Instruments([Look()]))
    assert add([5]) == 8
    assert seen == [(["map"], {"x": [5], "t1": [6]}), (["map"], {"t1": [6], "t2": [7]})]


@pytest.mark.usefixtures("either_mode")
def test_the_journal_records_every_dispatch():
    add, timing_log = model(*chain(5)), TimingLog(page_entries=2)
    for length in (50, 1000):
        add.specializer.run({"x": np.zeros(length, np.float32)}, instruments=Instruments(timing_log=timing_log))
    add([1])
    entries = timing_log.entries()
    counts = entries[:, [TimingRecord.DISPATCH, TimingRecord.TASKS, TimingRecord.FLOPS, TimingRecord.BYTES]].tolist()
    assert counts == [[number, tasks, n, 8 * n] for tasks, n in ((1, 50), (10, 1000)) for number in range(5)]
    assert (np.diff(entries[:, [TimingRecord.START, TimingRecord.END]].ravel()) >= 0).all()
    assert (
        entries[:, TimingRecord.BUSY :].max(1) <= entries[:, TimingRecord.END] - entries[:, TimingRecord.START]
    ).all()
    assert entries[5:, TimingRecord.BUSY :].any()


def test_the_verifier_names_what_is_wrong():
    x, late = tensor("x", size("n")), Symbol("late")
    y, other = like("y", x), like("other", x)
    write = elementwise(lambda a: a, y, x)
    for steps, message in [
        ([], "output 'y' reads 'y', which nothing has written"),
        ([If(x.shape[0], [write], [], [])], "nothing has written"),
        ([elementwise(lambda a: a, y, other)], "reads 'other'"),
        ([write, elementwise(lambda a: a, x, y)], "writes 'x', which must not change"),
        ([write, Check(late.size, "", (), ())], "needs {late}"),
        ([write, ReadSize(late, y.buffer)], "floating point"),
        ([If(1, [], [], [Merged(x.buffer, 3, y.buffer)])], "another type"),
    ]:
        with pytest.raises(CompilerError, match=message):
            verify(program([x], [y], steps))


def test_partitions_are_ready_before_the_last_kernel_and_stay_few():
    target, x = targets.host(), tensor("x", size("n"))
    partitioner, function = Partitioner(target), elementwise(lambda a: a + 1, like("t", x), x).kernel.function
    counts = list(itertools.accumulate(len(list(partitioner.add(f"f{n}", function))) for n in range(8000)))
    assert counts[100] > 0
    assert counts[-1] < 60
