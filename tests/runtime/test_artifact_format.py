"""The container, with made-up contents."""

import io
import os
import tracemalloc
from functools import partial

import numpy as np
import pytest

from tensorkiln import targets
from tensorkiln.errors import ArtifactError
from tensorkiln.runtime.artifact.format import (
    HEADER_BYTES,
    WEIGHT_SLACK,
    Artifact,
    Header,
    Variant,
    Weight,
    write_artifact,
)
from tensorkiln.runtime.artifact.mapped import MappedArtifact

HERE = targets.host().name
FOREIGN = "aarch64" if targets.host().architecture == "x86-64" else "avx2"


def artifact(*arrays, for_targets=(HERE,)):
    weights = [Weight.of(array) for array in arrays]
    variants = [Variant(name, [b"first", name.encode()], {"for": name}, weights) for name in for_targets]
    return Artifact({"naïve name": [1, None]}, variants)


def saved(path, *arrays, **options):
    MappedArtifact.in_memory(artifact(*arrays, **options)).save(path)
    return path


@pytest.mark.parametrize("on_disk", [False, True])
def test_what_goes_in_comes_out_aligned(tmp_path, on_disk):
    arrays = [np.arange(3, dtype=np.int8), np.zeros((0, 4)), np.array(True), np.arange(60_000.0).reshape(3, -1).T]
    opened = MappedArtifact.in_memory(artifact(*arrays))
    if on_disk:
        opened.save(tmp_path / "é b.kiln")
        opened = MappedArtifact.open(tmp_path / "é b.kiln")
    variant = opened.best_variant()
    assert opened.manifest == {"naïve name": [1, None]}
    assert (variant.objects, variant.program) == ([b"first", HERE.encode()], {"for": HERE})
    assert [variant.weight(index).tobytes() for index in range(4)] == [array.tobytes() for array in arrays]
    assert [address % 64 for address in variant.weight_addresses()] == [0] * 4
    assert variant.weight_addresses()[3] % 4096 == 0
    assert sum(variant.weights[3]) + WEIGHT_SLACK <= opened.nbytes
    assert not variant.image.flags.writeable


def test_equal_weights_are_stored_once_across_targets():
    weight = np.arange(100_000.0)
    opened = MappedArtifact.in_memory(artifact(weight, weight.copy(), for_targets=["avx2", "aarch64"]))
    assert opened.nbytes < 1.1 * weight.nbytes
    assert len({*opened.variant("avx2").weights, *opened.variant("aarch64").weights}) == 1


def test_one_weight_at_a_time_stands_in_memory(tmp_path):
    size = 1 << 20
    weights = [Weight(size, lambda value=value: np.full(size, value, np.uint8)) for value in range(16)]
    tracemalloc.start()
    with (tmp_path / "m.kiln").open("wb") as file:
        write_artifact(Artifact({}, [Variant(HERE, [], {}, weights)]), file)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * size


def test_the_best_variant_is_chosen_and_unknown_targets_are_passed_over():
    runnable = [name for name in targets.names() if targets.can_run(targets.named(name))]
    opened = MappedArtifact.in_memory(artifact(for_targets=[FOREIGN, "riscv64", *reversed(runnable)]))
    assert opened.best_variant().target == HERE


def test_with_no_variant_to_run_the_error_names_both_sides():
    opened = MappedArtifact.in_memory(artifact(for_targets=[FOREIGN, "riscv64"]))
    with pytest.raises(ArtifactError, match=rf"{FOREIGN}, riscv64, and this machine \({HERE}\)") as caught:
        opened.best_variant()
    assert f"{FOREIGN} needs an {targets.named(FOREIGN).architecture} CPU" in str(caught.value)


def test_any_flipped_bit_is_refused(tmp_path):
    path = saved(tmp_path / "m.kiln", np.arange(5.0), np.arange(3))
    intact = path.read_bytes()
    for position in [*range(200), *range(200, len(intact) - 400, 97), *range(len(intact) - 400, len(intact))]:
        damaged = bytearray(intact)
        damaged[position] ^= 1 << position % 8
        path.write_bytes(damaged)
        with pytest.raises(ArtifactError, match=r"damaged|not a Tensorkiln artifact|newer"):
            MappedArtifact.open(path)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:5], "cut short, at 5 bytes"),
        (lambda data: data[:100], "cut short, at 100 of"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data + b"\0", "but was written with"),
        (lambda data: data[:64] + b"\xff" + data[65:], "weights do not match"),
        (lambda data: data.replace(b"first", b"worst"), "code or its manifest does not match"),
        (
            lambda data: Header.unpack(data)._replace(version=99).pack() + data[HEADER_BYTES:],
            "format 99, which is newer",
        ),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"\x08\x08\x12\x07pytorch", "looks like an ONNX model"),
    ],
)
def test_a_bad_file_is_refused_with_the_reason(tmp_path, change, reason):
    path = saved(tmp_path / "m.kiln", np.arange(5.0))
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ArtifactError, match=reason):
        MappedArtifact.open(path)


def test_what_is_no_file(tmp_path):
    with pytest.raises(ArtifactError, match=r"No such file|not found|cannot find"):
        MappedArtifact.open(tmp_path / "absent.kiln")
    with pytest.raises(ArtifactError, match="is a folder"):
        MappedArtifact.open(tmp_path)
    with pytest.raises(ArtifactError, match=r"cannot write .*No such file"):
        saved(tmp_path / "absent" / "m.kiln")
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
        with pytest.raises(ArtifactError, match="not a regular file"):
            saved(tmp_path / "pipe")


def test_saving_over_a_file_in_use_leaves_its_reader_alone(tmp_path):
    path = saved(tmp_path / "m.kiln", np.full(2 << 20, 7, np.uint8))
    in_use = MappedArtifact.open(path)
    in_use.save(path)
    saved(path, np.full(3, 9, np.uint8))
    assert (in_use.best_variant().weight(0) == 7).all()
    assert MappedArtifact.open(path).best_variant().weight(0).tolist() == [9, 9, 9]
    del in_use
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(os.name == "nt", reason="needs links and mode bits")
def test_saving_keeps_a_link_and_a_mode(tmp_path):
    real, link = saved(tmp_path / "real.kiln"), tmp_path / "link.kiln"
    real.chmod(0o640)
    link.symlink_to(real)
    saved(link, np.arange(3))
    assert link.is_symlink()
    assert real.stat().st_mode & 0o777 == 0o640
    assert len(MappedArtifact.open(real).best_variant().weights) == 1


def test_threads_make_a_large_models_weights_in_order_and_only_a_little_ahead(monkeypatch):
    monkeypatch.setattr("tensorkiln.runtime.artifact.format._BYTES_AHEAD", 3 * 1024)
    monkeypatch.setattr("tensorkiln.runtime.system.usable_cores", lambda: 4)
    sink, leads = io.BytesIO(), []

    def produce(number):
        leads.append(number - sink.tell() // 4096)
        return np.full(4096, number, np.uint8)

    weights = [Weight(4096, partial(produce, number)) for number in range(40)]
    write_artifact(Artifact({}, [Variant(HERE, [], {}, weights)]), sink)
    assert sink.getvalue()[HEADER_BYTES:][: 40 * 4096] == np.arange(40, dtype=np.uint8).repeat(4096).tobytes()
    assert max(leads) < 3
