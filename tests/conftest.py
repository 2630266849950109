import gc
import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest

import tensorkiln as kiln
from tensorkiln import targets
from tests.pretending import pretend

# Every model that a test runs gets poisoned memory, and guard bytes around its buffers.
os.environ.setdefault("TENSORKILN_DEBUG", "1")
# Importing ONNX Runtime would start its uploader of usage events.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# A shell starts a background job with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)
# For this process and those that it starts. Its one module says why.
if sys.platform == "linux":
    sys.path.insert(0, str(Path(__file__).parent / "pocl_workaround"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [sys.path[0], os.environ.get("PYTHONPATH")]))
# An option would come too late for the other conftest files, which list the targets as they are imported.
if "PRETEND_TARGET" in os.environ:
    pretend(os.environ["PRETEND_TARGET"])

pytest_plugins = ["tests.fixtures"]


@pytest.fixture(autouse=True, scope="session")
def scratch_cache():
    """The tests neither fill the user's compile cache nor take anything from it."""
    with (
        tempfile.TemporaryDirectory(prefix="tensorkiln-tests-", ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("TENSORKILN_CACHE_DIR", folder)
        yield


@pytest.fixture(autouse=True, scope="session")
def skip_without_opencl():
    """A test is skipped when it asks for a device that is not there. Not on Linux, where CI must have PoCL."""
    with pytest.MonkeyPatch.context() as patch:
        if sys.platform != "linux" and not kiln.devices():
            patch.setattr("tensorkiln.runtime.opencl.discovery.named", lambda _: pytest.skip("no OpenCL device"))
        yield


@pytest.fixture(autouse=True)
def default_device(request, monkeypatch):
    """Where `kiln.compile` and `kiln.load` run a model if a test does not say."""
    device = getattr(request, "param", request.config.option.device)
    if device != "cpu":
        for function in (kiln.compile, kiln.load):
            monkeypatch.setitem(function.__kwdefaults__, "device", device)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="run the models of tests that name no device on this one")


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("on_opencl_too") and metafunc.config.option.device == "cpu":
        metafunc.parametrize("default_device", ["cpu", "opencl"], indirect=True)


def is_for_another_cpu(item):
    """Whether the test is given a `target` whose vectors are not this machine's own."""
    target, host = item.callspec.params.get("target") if hasattr(item, "callspec") else None, targets.host()
    target = targets.named(target) if isinstance(target, str) and target in targets.names() else target
    is_cpu = isinstance(target, targets.Target) and not target.gpu
    return is_cpu and (target.triple, target.vector_bytes) != (host.triple, host.vector_bytes)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if is_for_another_cpu(item) or item.path.parent.name == "stress":
            item.add_marker(pytest.mark.extended)


def pytest_ignore_collect(collection_path, config):
    """The tests of real models import packages that only `make test-large` installs."""
    is_unwanted = "not large" in config.option.markexpr
    return (is_unwanted and collection_path == config.rootpath / "tests" / "large") or None


def pytest_collection_finish():
    # Each compilation ends with a collection of garbage, which would otherwise walk all the tests every time.
    gc.freeze()
