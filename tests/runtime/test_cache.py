"""The cache's keys, eviction and defences, with a stand-in for the compiler."""

import errno
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

from tensorkiln.errors import ArtifactError, NeedsValues
from tensorkiln.runtime.artifact.format import Artifact, Variant, Weight
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.runtime.cache import artifacts
from tensorkiln.runtime.cache.folder import CacheFolder
from tensorkiln.runtime.files import sources
from tensorkiln.runtime.files.snapshots import Identity
from tensorkiln.runtime.files.sources import SourceFiles

# Python warns of a fork beside threads, and so does JAX, which other tests may have started.
pytestmark = pytest.mark.filterwarnings("error", "ignore:.*fork.*:DeprecationWarning", "ignore:os.fork:RuntimeWarning")
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork, or mode bits")


class Copier:
    """Makes an artifact whose one weight is its source's bytes, and then its external files'."""

    def __init__(self):
        self.builds = 0

    def __call__(self, source, options="", external=(), on_build=lambda: None, on_write=lambda: None):
        files = source if isinstance(source, bytes) else SourceFiles(source)

        def build():
            self.builds += 1
            on_build()
            parts = [source] if isinstance(source, bytes) else [files.read(path) for path in (source, *external)]
            content = Weight(sum(map(len, parts)), lambda: np.frombuffer(b"".join(parts), np.uint8))
            return Artifact({}, [Variant("avx2", [], {}, [Weight(0, lambda: on_write() or np.zeros(0)), content])])

        return artifacts.find_or_build(files, options, build, lambda step: None).variant("avx2").weight(1).tobytes()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path / "my caché"))
    return CacheFolder(tmp_path / "my caché")


@pytest.fixture
def copier(folder):
    return Copier()


def written(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    return path


def settle(path):
    while not Identity.of(path.stat()).is_settled():
        time.sleep(0.02)


def overwrite_unseen(path, position=0):
    """Changes one byte, and keeps the size, the inode and the modification time."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(position)
        file.write(b"!")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_the_key_is_the_content_the_options_and_the_compiler(copier, tmp_path, monkeypatch):
    for source in (b"model", written(tmp_path / "a", b"model"), written(tmp_path / "b", b"model")):
        assert copier(source) == b"model"
    assert copier.builds == 1
    copier(b"other")
    copier(b"model", options="avx2")
    monkeypatch.setattr(artifacts, "compiler_identity", lambda: "a later release")
    copier(b"model")
    assert copier.builds == 4


@pytest.mark.parametrize("size", [10, 2 << 20])
@pytest.mark.parametrize("changed", ["model", "data"])
def test_a_file_changed_in_place(copier, tmp_path, changed, size):
    model, data = written(tmp_path / "model", b"m" * size), written(tmp_path / "data", b"d" * size)
    settle(data)
    for _ in range(2):
        copier(model, external=[data])
    overwrite_unseen(tmp_path / changed)
    assert copier(model, external=[data]) == model.read_bytes() + data.read_bytes()
    assert copier.builds == 2


@pytest.mark.parametrize("changed", ["model", "data"])
def test_a_file_changed_during_the_compile_is_not_confused_with_its_old_self(copier, tmp_path, changed):
    model, data = written(tmp_path / "model", b"m"), written(tmp_path / "data", b"d")
    assert copier(model, external=[data], on_write=lambda: overwrite_unseen(tmp_path / changed)) == b"md"
    assert copier(model, external=[data]) == model.read_bytes() + data.read_bytes() != b"md"


@pytest.mark.parametrize("stays_mapped", [True, False])
@pytest.mark.parametrize("where", ["on the disk", "/dev/shm"])
def test_edits_through_a_memory_map(copier, tmp_path, where, stays_mapped):
    """They need not move a file's times: on a disk if the page is dirty already, and in tmpfs if it was read first."""
    with tempfile.TemporaryDirectory(dir=where if Path(where).is_dir() else tmp_path) as folder:
        model = written(Path(folder, "model"), bytes(2 << 20))
        mapped = np.memmap(model, np.uint8, "r+") if stays_mapped else None
        for value in (1, 2, 3):
            (mapped if stays_mapped else np.memmap(model, np.uint8, "r+"))[:1] += 1
            settle(model)
            assert copier(model)[0] == value
        del mapped


def test_models_that_differ_only_in_their_external_data(copier, tmp_path):
    for name in "abab":
        model, data = written(tmp_path / name / "model", b"m"), written(tmp_path / name / "data", name.encode())
        assert copier(model, external=[data]) == b"m" + name.encode()
    assert copier.builds == 2


def test_large_files_are_hashed_and_checked_once(copier, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(artifacts, "_CHECKED_ONCE_FROM", 1 << 20)
    model = written(tmp_path / "model", bytes(2 << 20))
    copier(model)
    (entry,) = folder.entries()
    settle(entry.path)
    copier(model)
    with monkeypatch.context() as unreadable:
        unreadable.delattr(SourceFiles, "read")
        if MappedArtifact.open(entry.path).is_dated:
            unreadable.delattr(MappedArtifact, "check_weights")
        assert copier(model) == model.read_bytes()
    assert copier.builds == 1
    overwrite_unseen(entry.path, 1 << 20)
    settle(entry.path)
    with pytest.raises(ArtifactError, match="weights do not match"):
        artifacts.open_checked(entry.path)


@pytest.mark.parametrize("suffix", [".kiln", ".note"])
@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:-3] + b"x" + data[-2:], bytes.upper]
)
def test_a_damaged_entry_is_built_again(copier, folder, suffix, damage):
    copier(b"model")
    (path,) = folder.path.rglob(f"*{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert [copier(b"model"), copier(b"model")] == [b"model", b"model"]
    assert copier.builds == 2


def test_the_least_recently_used_goes_first(copier, folder, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE_LIMIT", "250kB")
    for letter in (b"a", b"b", b"a", b"c", b"a"):
        copier(letter * 100_000)
        time.sleep(0.02)
        assert sum(entry.nbytes for entry in folder.entries()) <= 250_000
    assert copier.builds == 3
    with pytest.warns(RuntimeWarning, match="larger than TENSORKILN_CACHE_LIMIT"):
        assert copier(b"d" * 300_000) == b"d" * 300_000
    assert len(folder.entries()) == 2


def test_clearing_while_an_entry_is_in_use(folder):
    artifact = Artifact({}, [Variant("avx2", [], {}, [Weight.of(np.arange(99, dtype=np.uint8))])])
    live = artifacts.find_or_build(b"model", "", lambda: artifact, lambda step: None)
    folder.clear()
    assert folder.entries() == []
    assert live.variant("avx2").weight(0).tolist() == list(range(99))
    assert artifacts.find_or_build(b"model", "", lambda: artifact, lambda step: None).path == live.path


def test_clearing_spares_other_files(copier, folder):
    copier(b"model")
    others = [written(folder.path / name, b"mine") for name in ("mine.kiln", "models/mine.kiln", "notes/my.note")]
    folder.clear()
    assert {path for path in folder.path.rglob("*") if path.is_file() and path.suffix != ".lock"} == set(others)


@posix_only
def test_the_cache_is_private(copier, folder):
    previous = os.umask(0)
    try:
        copier(b"model")
    finally:
        os.umask(previous)
    assert {path.stat().st_mode & 0o077 for path in [folder.path, *folder.path.rglob("*")]} == {0}


@posix_only
def test_what_others_could_have_written_is_not_run(copier, folder):
    copier(b"model")
    folder.entries()[0].path.chmod(0o666)
    copier(b"model")
    (folder.path / "models").chmod(0o777)
    with pytest.warns(RuntimeWarning, match="Other users can write to it"):
        copier(b"model")
    assert copier.builds == 3


def test_a_folder_that_cannot_be_made(copier, folder):
    written(folder.path, b"a file is in the way")
    with pytest.warns(RuntimeWarning, match="TENSORKILN_CACHE_DIR chooses another"):
        assert copier(b"model") == b"model"


def test_a_read_only_folder_still_serves(copier, folder, monkeypatch):
    copier(b"old")
    real_open = os.open

    # Mode bits would not stop root, who often runs the tests.
    def read_only_open(path, flags, *rest, **options):
        if flags & (os.O_WRONLY | os.O_RDWR) and Path(path).is_relative_to(folder.path):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return real_open(path, flags, *rest, **options)

    monkeypatch.setattr(os, "open", read_only_open)
    assert (copier(b"old"), copier.builds) == (b"old", 1)
    with pytest.warns(RuntimeWarning, match="Read-only file system"):
        assert copier(b"new") == b"new"


def in_children(action, count=1):
    children = [multiprocessing.get_context("fork").Process(target=action, daemon=True) for _ in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join(120)
    return [child.exitcode for child in children]


@posix_only
def test_a_folder_that_fills_during_the_write(copier, folder):
    def compile_with_little_room():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        with pytest.warns(RuntimeWarning, match="cannot be kept"):
            assert copier(b"m" * 100_000) == b"m" * 100_000

    assert in_children(compile_with_little_room) == [0]
    assert list((folder.path / "models").iterdir()) == []


@posix_only
def test_a_kill_in_the_middle_of_a_write(copier, folder):
    model = b"m" * 100_000
    assert in_children(lambda: copier(model, on_write=lambda: os.kill(os.getpid(), signal.SIGKILL))) == [-9]
    assert [path.suffix for path in (folder.path / "models").iterdir()] == [".unfinished"]
    assert copier(model) == model
    assert [path.suffix for path in (folder.path / "models").iterdir()] == [".kiln"]


@posix_only
def test_eight_processes_build_once(copier, tmp_path):
    together = multiprocessing.get_context("fork").Barrier(8)

    def compile_with_the_others():
        together.wait()
        assert (
            copier(b"m", on_build=lambda: written(tmp_path / f"{os.getpid()}.built", b"") and time.sleep(0.2)) == b"m"
        )

    assert in_children(compile_with_the_others, 8) == [0] * 8
    assert len(list(tmp_path.glob("*.built"))) == 1


def test_that_a_model_needs_values_is_remembered(copier):
    def need_values():
        raise NeedsValues(["axes"])

    for _ in range(2):
        with pytest.raises(NeedsValues, match="'axes'"):
            copier(b"model", on_build=need_values)
    assert copier.builds == 1


def test_the_compiler_is_loaded_early_only_for_a_model_that_cannot_be_there(folder):
    events = []

    def find_or_build(content):
        artifact = Artifact({}, [Variant("avx2", [], {}, [])])
        build, prepare = lambda: events.append("build") or artifact, lambda: events.append("prepare")
        artifacts.find_or_build(content, "", build, lambda step: None, prepare)

    for content in (bytes(2 << 20), bytes(2 << 20), b"\1" * (2 << 20), b"small"):
        find_or_build(content)
    assert events == ["prepare", "build", "build", "build"]


def test_a_digest_covers_every_leaf_on_any_number_of_cores(monkeypatch):
    monkeypatch.setattr(sources, "_LEAF_BYTES", 4)
    contents = [b"", b"abcd", b"abcdefghi", b"abcdefghj", b"efghabcdi", b"abcdxfghi"]
    digests = []
    for cores in (1, 3):
        monkeypatch.setattr(sources.system, "usable_cores", lambda cores=cores: cores)
        digests.append(list(map(sources.tree_digest, contents)))
    assert digests[0] == digests[1]
    assert len(set(digests[0])) == len(contents)


def test_code_that_arrives_after_the_weights_counts_towards_the_limit(folder, monkeypatch):
    def store(name, nbytes):
        artifact = Artifact({}, [Variant("avx2", [bytes(nbytes)], {}, [])])
        return artifacts.find_or_build(name, "", lambda: artifact, lambda step: None)

    monkeypatch.setenv("TENSORKILN_CACHE_LIMIT", "300000")
    store(b"old", 200_000)
    new = store(b"new", 200_000)
    with pytest.warns(RuntimeWarning, match="larger than"):
        store(b"huge", 400_000)
    assert [entry.path for entry in folder.entries()] == [new.path]
