"""Models in the hands of processes, threads and event loops."""

import asyncio
import multiprocessing
import operator
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln import ort
from tests.api.kinds import KINDS, Case, X, assert_close, dense, written
from tests.runtime.opencl.devices import adder, ramp

pytestmark = pytest.mark.filterwarnings("ignore:fp16 has too little range", "ignore:.*fork.*:DeprecationWarning")

PATIENCE = 240
needs_fork = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="there is no fork")


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return [make(tmp_path_factory.mktemp("kind")) for make in KINDS.values()]


def pool(method):
    return ProcessPoolExecutor(1, multiprocessing.get_context(method))


@pytest.mark.parametrize("method", [pytest.param("fork", marks=needs_fork), "spawn"])
def test_every_kind_runs_in_a_pool_of_processes(method, cases, tmp_path):
    session = ort.InferenceSession(written(tmp_path))
    with pool(method) as workers:
        results = [workers.submit(case.model.run, case.feeds) for case in cases]
        for case, result in zip(cases, results, strict=True):
            assert_close(result.result(PATIENCE)["y"], case.expected, case.tolerance)
        assert_close(workers.submit(session.run, None, {"x": X}).result(PATIENCE)[0], dense(X))
        with pytest.raises(kiln.InputError, match="input 'x' has shape"):
            workers.submit(cases[0].model, X.T).result(PATIENCE)
        returned = workers.submit(kiln.compile, tmp_path / "model.onnx").result(PATIENCE)
    assert_close(returned(X), dense(X))


def test_a_device_serves_a_spawned_process():
    with pool("spawn") as workers:
        np.testing.assert_array_equal(workers.submit(adder(), ramp(4), ramp(4)).result(PATIENCE), 2 * ramp(4))


@needs_fork
def test_a_forked_process_is_told_that_it_has_no_device_and_its_pool_lives_on():
    model = adder()
    model(ramp(4), ramp(4))
    with pool("fork") as workers:
        with pytest.raises(kiln.DeviceError, match="spawn"):
            workers.submit(model, ramp(4), ramp(4)).result(PATIENCE)
        assert workers.submit(operator.add, 1, 2).result(PATIENCE) == 3


@needs_fork
def test_a_fork_while_another_thread_is_compiling_or_linking(tmp_path):
    cases = [KINDS[kind](tmp_path / kind) for kind in ("file", "specialising", "overridden", "fp16")]
    is_holding, may_go = threading.Event(), threading.Event()

    owners = [case.model.specializer for case in cases]
    owners += [each.executable for each in owners if each.default]

    def hold(owners):
        """By recursion, since `ExitStack` cannot enter a `Lock`."""
        if owners:
            with owners[0]._lock:
                hold(owners[1:])
        else:
            is_holding.set()
            may_go.wait()

    threading.Thread(target=hold, args=(owners,), daemon=True).start()
    assert is_holding.wait(PATIENCE)
    child = multiprocessing.get_context("fork").Process(target=lambda: [case.check() for case in cases], daemon=True)
    child.start()
    may_go.set()
    child.join(PATIENCE)
    assert child.exitcode == 0


def test_every_kind_serves_an_event_loop_from_its_first_call(tmp_path):
    cases = [make(tmp_path / kind) for kind, make in KINDS.items()]

    async def serve():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(8))
        return await asyncio.gather(*(asyncio.to_thread(Case.check, case) for case in cases for _ in range(8)))

    assert len(asyncio.run(serve())) == 8 * len(cases)
