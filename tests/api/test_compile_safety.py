"""A compile beside forks and Ctrl-C, with little memory or stack, and with any number of worker processes."""

import _thread
import gc
import signal
import subprocess
import sys
import threading
import time
import weakref
from queue import SimpleQueue

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from tensorkiln import pipeline
from tensorkiln.emit.llvm import driver, modules
from tensorkiln.runtime import system
from tensorkiln.runtime.process import workers
from tests.frontends.onnx.spelling import normal, parse

needs_fork = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
needs_limits = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a limit on address space")

WEIGHTS, X = normal(64, 64), normal(5, 64)
NETWORK = "(float[n, 64] x) => (float[n, 64] y) { a = MatMul(x, w) b = Softmax(a) c = MatMul(b, w) y = Tanh(c) }"

PRELUDE = """
import gc, os, signal, sys, threading, time
import numpy as np
import tensorkiln as kiln

def check(model):
    # In plain Python, since a ufunc of NumPy 2.0 overflows the smallest stack by itself.
    pairs = zip(model(np.load("x.npy")).tolist(), np.load("y.npy").tolist(), strict=True)
    assert all(abs(a - b) <= 1e-5 for rows in pairs for a, b in zip(*rows, strict=True))

def compile_and_check(**keywords):
    check(kiln.compile("m.onnx", cache=False, **keywords))

def status_of_child(function):
    if not (child := os.fork()):
        signal.alarm(60)
        try:
            function()
            os._exit(0)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
"""


def expected():
    scores = np.exp(X.astype(np.float64) @ WEIGHTS)
    return np.tanh(scores / scores.sum(1, keepdims=True) @ WEIGHTS)


def compile_and_check():
    model = kiln.compile(parse(NETWORK, w=WEIGHTS), cache=False)
    np.testing.assert_allclose(model(X), expected(), atol=1e-5)
    return model


@pytest.fixture
def fresh_process(tmp_path):
    """Runs a script that has no `__main__` guard. It must succeed, and print nothing."""
    onnx.save(parse(NETWORK, w=WEIGHTS), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", expected())

    def run(script):
        (tmp_path / "script.py").write_text(PRELUDE + script)
        command = [sys.executable, "-W", "ignore::DeprecationWarning", "script.py"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False, timeout=300)
        assert (done.returncode, done.stderr) == (0, ""), done.stderr

    return run


def test_the_code_is_the_same_on_any_number_of_cores_or_with_no_workers(monkeypatch):
    monkeypatch.setattr(modules, "_PARTITION_CHARACTERS", 1 << 30)
    monkeypatch.setattr(modules, "_PARTITION_SHARE", 1 << 30)
    whole = compile_and_check().specializer.executable.runner.variant.objects
    monkeypatch.setattr(modules, "_PARTITION_CHARACTERS", 1000)
    results = []
    for cores, is_frozen in ((1, False), (3, False), (3, True)):
        workers.stop_all()
        monkeypatch.setattr(system, "usable_cores", lambda cores=cores: cores)
        monkeypatch.setattr(sys, "frozen", is_frozen, raising=False)
        results.append(compile_and_check().specializer.executable.runner.variant.objects)
        assert len(workers._workers) == (0 if is_frozen else cores)
    assert results[0] == results[1] == results[2]
    assert len(results[0]) > len(whole) + 2


def test_a_process_that_may_start_no_other_still_compiles(monkeypatch, tmp_path):
    workers.stop_all()
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    compile_and_check()
    assert not workers._workers


def test_a_fatal_error_in_llvm_is_an_exception():
    text = "define void @f() { call void @llvm.aarch64.isb(i32 15) ret void }"
    with pytest.raises(kiln.Error, match=r"(?s)generates machine code.*LLVM ERROR"):
        driver.compile_modules([driver.Module(text, kiln.targets.named("avx2"))])


def test_a_warm_start_needs_no_worker(fresh_process, tmp_path):
    kiln.compile(tmp_path / "m.onnx").save(tmp_path / "m.kiln")
    fresh_process("""
sys.addaudithook(lambda event, arguments: event == "subprocess.Popen" and "-S" in arguments[1] and os._exit(1))
check(kiln.compile("m.onnx"))
check(kiln.load("m.kiln"))
assert "tensorkiln.runtime.process.workers" not in sys.modules
""")


@pytest.mark.parametrize("finalise", [weakref.finalize, lambda x, act: setattr(type(x), "__del__", lambda _: act())])
def test_ctrl_c_in_a_finaliser_ends_the_compile(finalise, monkeypatch):
    optimize, hook, passed = pipeline.passes.optimize, sys.unraisablehook, []

    def interrupted(*arguments):
        finalise(type("Garbage", (), {})(), lambda: signal.raise_signal(signal.SIGINT))
        passed.append(optimize(*arguments))

    monkeypatch.setattr(pipeline.passes, "optimize", interrupted)
    with pytest.raises(KeyboardInterrupt):
        compile_and_check()
    assert not passed
    assert gc.isenabled()
    assert sys.unraisablehook is hook


@needs_fork
def test_a_fork_in_another_threads_import_of_the_compiler(fresh_process):
    fresh_process("""
importing = threading.Event()
def dawdle(frame, event, _):
    if event == "call" and frame.f_globals["__name__"] == "tensorkiln.passes" and not importing.is_set():
        importing.set()
        time.sleep(0.3)
threading.setprofile(dawdle)
(thread := threading.Thread(target=compile_and_check)).start()
importing.wait()
assert status_of_child(compile_and_check) == 0
thread.join()
""")


@needs_fork
def test_a_fork_in_another_threads_phase(fresh_process):
    fresh_process("""
from tensorkiln.graph import Operator
inside, forked, find_symbols = threading.Event(), threading.Event(), Operator.find_symbols
def wait_under_the_lock_of_a_cached_property(operator):
    if not inside.is_set():
        inside.set()
        forked.wait()
    return find_symbols(operator)
Operator.find_symbols = wait_under_the_lock_of_a_cached_property
def in_child():
    assert gc.isenabled()
    compile_and_check()
(thread := threading.Thread(target=compile_and_check)).start()
inside.wait()
status = status_of_child(in_child)
forked.set()
thread.join()
assert status == 0
gc.disable()
assert status_of_child(lambda: gc.isenabled() and os._exit(1)) == 0
""")


def test_a_thread_with_the_smallest_stack(fresh_process):
    fresh_process("""
def work():
    kiln.compile("m.onnx", cache=False).save("m.kiln")
    check(kiln.load("m.kiln"))
    from tensorkiln import ort
    check(lambda x: ort.InferenceSession("m.onnx").run(None, {"x": x})[0])
threading.stack_size(64 << 10 if sys.platform == "win32" else max(32 << 10, os.sysconf("SC_THREAD_STACK_MIN")))
(thread := threading.Thread(target=work)).start()
thread.join()
""")


@needs_limits
def test_little_address_space_is_a_memory_error(fresh_process):
    fresh_process("""
import contextlib, resource, numpy.testing
kiln.compile("m.onnx", cache=False).save("m.kiln")
model = kiln.load("m.kiln")
def with_spare(nbytes, function):
    size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + nbytes,) * 2)
    with contextlib.suppress(MemoryError):
        function()
for nbytes in range(0, 3 << 20, 256 << 10):
    assert status_of_child(lambda: with_spare(nbytes, lambda: check(model))) == 0
for nbytes in (4 << 20, 16 << 20):
    assert status_of_child(lambda: with_spare(nbytes, compile_and_check)) == 0
""")


def test_a_compile_works_after_ctrl_c_has_cut_an_import_short(fresh_process):
    fresh_process("""
def interrupt(frame, event, _):
    if event == "return" and frame.f_code.co_name == "<module>" and ".onnx.operators." in frame.f_globals["__name__"]:
        raise KeyboardInterrupt
try:
    sys.setprofile(interrupt)
    compile_and_check()
    sys.exit("it was not interrupted")
except KeyboardInterrupt:
    compile_and_check()
""")


@needs_fork
def test_a_fork_in_another_threads_import_of_the_linker(fresh_process):
    fresh_process("""
(thread := threading.Thread(target=lambda: kiln.load)).start()
while "tensorkiln.api.compile" not in sys.modules:
    time.sleep(0.001)
assert status_of_child(compile_and_check) == 0
""")


@needs_limits
def test_an_opencl_build_with_little_address_space_and_then_little_stack(fresh_process):
    fresh_process("""
import resource
model, before = kiln.compile("m.onnx", cache=False, device="opencl"), resource.getrlimit(resource.RLIMIT_AS)
model.specializer.device.programs.built.clear()  # So the first call builds them, as it does for a loaded file.
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + (40 << 20), before[1]))
try:
    check(model)
    sys.exit("it had room")
except MemoryError:
    resource.setrlimit(resource.RLIMIT_AS, before)
threading.stack_size(max(32 << 10, os.sysconf("SC_THREAD_STACK_MIN")))
(thread := threading.Thread(target=check, args=(model,))).start()
thread.join()
""")


def test_ctrl_c_does_not_wait_for_an_opencl_build():
    from tensorkiln.runtime.opencl.programs import in_threads

    obeyed, outcome = threading.Event(), SimpleQueue()

    def build(_):
        time.sleep(0.1)
        _thread.interrupt_main()
        outcome.put(obeyed.wait(20))

    with pytest.raises(KeyboardInterrupt):
        list(in_threads(build, ["kernel"]))
    obeyed.set()
    assert outcome.get()
