"""A run is refused if the system would grant its memory, and then end the process for touching it."""

import sys

import numpy as np
import pytest

from tensorkiln import DeviceError
from tensorkiln.runtime import overcommit, system
from tests.host.handmade import launch, model, size, tensor

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it is Linux that overcommits")

MEGABYTE = 10**6
MEMINFO = "MemTotal: 8000 kB\nMemAvailable: 6000 kB\nSwapFree: {} kB"


@pytest.fixture(autouse=True)
def untouched(monkeypatch):
    """Debugging would fill the memory, which these kernels leave alone."""
    monkeypatch.setenv("TENSORKILN_DEBUG", "0")
    # Pages that earlier tests have freed would be handed out again, already touched.
    system.release_free_memory()


def hungry():
    """Called with two numbers of megabytes, which it needs for working memory and for its output."""
    x = tensor("x", size("working"), size("output"), 0)
    working, y = (tensor(name, x.shape[axis], MEGABYTE // 4) for axis, name in enumerate(["working", "y"]))
    compiled = model([x], [y], [launch("nothing", lambda k, *_: None, [], [working, y])])
    return lambda *megabytes: compiled(np.empty((*megabytes, 0), np.float32))


@pytest.mark.parametrize("megabytes", [(500, 0), (0, 500)])
def test_more_than_is_free_is_refused(megabytes, monkeypatch):
    monkeypatch.setattr(system, "spare_bytes", lambda: 400 * MEGABYTE)
    with pytest.raises(DeviceError, match=r"needs 500 MB .* It has \d+ MB .* left for this process"):
        hungry()(*megabytes)


def test_what_is_granted_counts_until_it_is_touched_or_given_back(monkeypatch):
    monkeypatch.setattr(system, "spare_bytes", lambda: 100 * MEGABYTE)
    with pytest.raises(DeviceError, match="needs 60 MB"):
        hungry()(60, 60)
    run = hungry()
    first = run(0, 60)
    with pytest.raises(DeviceError, match="needs 60 MB"):
        run(0, 60)
    first.fill(0)
    assert overcommit.obtainable_bytes() > 60 * MEGABYTE
    for _ in range(3):
        assert run(0, 60).nbytes == 60 * MEGABYTE


def test_on_this_machine_parts_that_each_fit_are_refused_together():
    most = system.spare_bytes() * 2 // 3 // MEGABYTE
    with pytest.raises(DeviceError, match="the system cannot give that"):
        hungry()(most, most)


VERSION_2 = {
    "memory.max": "1000",
    "memory.current": "900",
    "memory.stat": "anon 600\ninactive_file 200\nactive_file 50",
}
VERSION_1 = {
    "memory/memory.limit_in_bytes": "1000",
    "memory/memory.usage_in_bytes": "900",
    "memory/memory.stat": "inactive_file 7\ntotal_inactive_file 200\ntotal_active_file 50",
}
BOTH = {"memory/memory.memsw.limit_in_bytes": "1500", "memory/memory.memsw.usage_in_bytes": "1000"}


@pytest.mark.parametrize(
    ("swap", "files", "spare"),
    [
        (0, {}, 6000 * 1024),
        (2, {"memory.max": "max", "memory.swap.max": "max"}, 6002 * 1024),
        (0, VERSION_2, 350),
        (2, VERSION_2 | {"memory.swap.max": "0"}, 350),
        (2, VERSION_2 | {"memory.swap.max": "500", "memory.swap.current": "100"}, 750),
        (0, VERSION_1, 350),
        (2, VERSION_1 | BOTH, 750),
    ],
)
def test_what_is_spare_follows_cgroups_and_swap(swap, files, spare, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/meminfo": MEMINFO.format(swap)}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert system.spare_bytes(tmp_path) == spare
