"""Binaries in the cache and in files, building for a GPU that is not here, and the trial of a matrix unit."""

import shutil
import threading
import warnings
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from tensorkiln import cli, pipeline, targets
from tensorkiln.api.devices import target_of, working_unit
from tensorkiln.api.options import checked_config, checked_options
from tensorkiln.diagnostics.machine import matrix_trial
from tensorkiln.emit import opencl
from tensorkiln.frontends.source import Source
from tensorkiln.options import CompileOptions
from tensorkiln.runtime.artifact.format import FORMAT_VERSION
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.runtime.cache.folder import CacheFolder
from tensorkiln.runtime.opencl import variants
from tensorkiln.runtime.opencl.bundles import BundleQueue
from tensorkiln.runtime.opencl.device import open_device
from tensorkiln.runtime.opencl.programs import ProgramCache
from tensorkiln.runtime.opencl.runner import DeviceRunner
from tests.artifacts import models
from tests.frontends.onnx.spelling import peer
from tests.runtime.opencl import freezing
from tests.runtime.opencl.devices import on_device, start_afresh

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
needs_ocloc = pytest.mark.skipif(not shutil.which("ocloc"), reason="needs Intel's ocloc")

FEEDS = {"x": models.sawtooth(3, 8)}


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path / "cache"))
    start_afresh(monkeypatch)
    return CacheFolder(tmp_path / "cache")


@pytest.fixture
def builds(monkeypatch):
    """Grows by one for each kernel that is built from source. A matrix unit's trial would build some too."""
    monkeypatch.setenv("TENSORKILN_OPENCL_LIMITS", "matrix=none")
    symbols, add = [], BundleQueue.add
    monkeypatch.setattr(BundleQueue, "add", lambda self, code: symbols.append(code.symbol) or add(self, code))
    return symbols


def check(model):
    models.assert_right(model.run(FEEDS), models.dense(), FEEDS)


def test_binaries_are_cached_by_device_and_driver(cache, builds, monkeypatch):
    check(on_device(models.dense()))
    count, entries = len(builds), len(cache.binary_entries())
    assert entries > count > 0
    start_afresh(monkeypatch)
    check(on_device(models.dense(scale=1)))
    assert len(builds) == count

    for entry in cache.binary_entries():
        entry.path.write_bytes(entry.path.read_bytes()[:-9])
    start_afresh(monkeypatch)
    check(on_device(models.dense()))
    assert len(builds) == 2 * count

    start_afresh(monkeypatch)
    open_device("opencl").programs._salt += b"a newer driver"
    check(on_device(models.dense()))
    assert len(builds) == 3 * count
    assert len(cache.binary_entries()) >= 2 * entries
    cache.clear()
    assert not cache.binary_entries()


def test_without_the_cache_nothing_is_written(cache):
    check(on_device(models.dense(), cache=False))
    assert not cache.binary_entries()


def test_a_file_holds_binaries_and_loads_without_the_compiler(cache, builds, monkeypatch, tmp_path):
    on_device(models.dense()).save(tmp_path / "dense.kiln")
    builds.clear()
    cache.clear()
    start_afresh(monkeypatch)
    check(kiln.load(tmp_path / "dense.kiln", device="opencl"))
    assert not builds
    script = """import sys, tensorkiln
from tensorkiln.runtime.opencl.device import open_device
open_device("opencl").verdict.append(open_device("opencl").claimed_unit)
tensorkiln.load(sys.argv[1], device="opencl")([[0.0] * 8])
print(*sorted({"onnx", "torch", "tensorkiln.graph", "tensorkiln.kernel"} & set(sys.modules)))"""
    assert models.python(script, tmp_path / "dense.kiln") == "\n"


@pytest.mark.parametrize("reason", ["its binaries are for another GPU, and this is", "refuses its binaries"])
def test_binaries_that_do_not_match_give_a_slow_start_and_a_warning(reason, cache, monkeypatch, tmp_path):
    artifact, built_for = on_device(models.dense()).specializer.executable.artifact, "another GPU"
    if "refuses" in reason:
        built_for = open_device("opencl").identity
    symbols = [code.symbol for code in variants.codes_of(artifact.variant("opencl"), open_device("opencl"))]
    start_afresh(monkeypatch)
    cache.clear()
    foreign = variants.with_binaries(
        artifact.variant("opencl").unmapped(), {variants.BUNDLE + ",".join(symbols): b"?" * 99}, built_for
    )
    artifact.save(tmp_path / "foreign.kiln", foreign)
    with pytest.warns(RuntimeWarning, match=f"built from source: .*{reason}"):
        check(kiln.load(tmp_path / "foreign.kiln", device="opencl"))
    start_afresh(monkeypatch)
    check(model := kiln.load(tmp_path / "foreign.kiln", device="opencl"))
    model.save(tmp_path / "foreign.kiln")
    saved = MappedArtifact.open(tmp_path / "foreign.kiln").variant("opencl")
    assert saved.program["opencl"]["built_for"] == model.specializer.device.identity


@pytest.mark.extended
@needs_ocloc
def test_one_file_for_intel_gpus_and_a_cpu_is_built_with_no_device(monkeypatch, tmp_path, capsys):
    onnx.save(models.dense(), tmp_path / "dense.onnx")
    names = ["opencl:dg2", "opencl:tgllp", targets.host().name]
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as ending:
        patch.setattr("tensorkiln.runtime.opencl.discovery.all_devices", tuple)
        cli.main(["compile", str(tmp_path / "dense.onnx"), "-o", str(tmp_path / "m.kiln"), "--target", ",".join(names)])
    assert ending.value.code == 0, capsys.readouterr().err
    artifact = MappedArtifact.open(tmp_path / "m.kiln")
    assert set(artifact.targets) == set(names)
    for variant in variants.device_variants(artifact):
        binaries = [variant.attachment(name) for name in variant.attachments if name.startswith(variants.BINARY)]
        assert len(binaries) * 2 == len(variant.attachments) > 0
        assert all(binary.startswith((b"\x7fELF", b"!<arch>")) for binary in binaries)
    check(kiln.load(tmp_path / "m.kiln"))
    if open_device("opencl").gpu.vendor != "intel":
        with pytest.warns(RuntimeWarning, match="its binaries are for Intel's"):
            check(kiln.load(tmp_path / "m.kiln", device="opencl"))


@pytest.mark.skipif(not targets.can_run(targets.named("x86-64")), reason="its host program is for x86-64 under Linux")
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_frozen_file_still_runs(version):
    model, x = kiln.load(freezing.FOLDER / f"opencl-{version}.kiln", device="opencl"), models.sawtooth(3, 8)
    for turns in (0, 3):
        feeds = {"x": x, "ids": np.array([2, 0]), "turns": np.array(turns)}
        for ours, theirs in zip(model.run(feeds).values(), peer(freezing.model(), feeds), strict=True):
            np.testing.assert_allclose(ours.ravel(), theirs.ravel(), rtol=1e-5)
    with pytest.raises(kiln.InputError, match="Gather"):
        model(x, [3], 1)


def test_an_intel_target_that_cannot_be_built(monkeypatch):
    with pytest.raises(kiln.DeviceError, match=r"no target 'opencl:dg9'.\n.* dg2,"):
        kiln.compile(models.dense(), target="opencl:dg9")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(kiln.DeviceError, match=r"no `ocloc`.*\nInstall"):
        kiln.compile(models.dense(), target="opencl:dg2")


def test_each_target_of_a_list_is_scheduled_as_if_it_were_alone():
    def kinds(*chosen):
        built = pipeline.build(Source.of(models.varied()), CompileOptions(chosen))
        return [[each["kind"] for each in variant.program["dispatches"]] for variant in built.variants]

    cpu, gpu = targets.host(), target_of("opencl")
    assert kinds(cpu, gpu) == kinds(cpu) + kinds(gpu)


def test_a_file_that_uses_a_matrix_unit_needs_one_that_works(monkeypatch, tmp_path):
    artifact = on_device(models.dense()).specializer.executable.artifact
    variant = artifact.variant("opencl").unmapped()
    variant.program["opencl"]["matrix_unit"] = "dpas8"
    artifact.save(tmp_path / "unit.kiln", variant)
    for objection in ("it is wrong", None):
        start_afresh(monkeypatch)
        open_device("opencl").claimed_unit = "dpas8"
        monkeypatch.setattr(matrix_trial, "objection", lambda *_: objection)
        with pytest.raises(kiln.DeviceError, match="working matrix unit") if objection else nullcontext():
            check(kiln.load(tmp_path / "unit.kiln", device="opencl"))


def test_a_unit_that_does_not_build_is_left_unused_and_not_tried_again(monkeypatch):
    def claiming():
        start_afresh(monkeypatch)
        device = open_device("opencl")
        device.claimed_unit = "dpas8"
        return device

    source_of = opencl.kernel_source
    monkeypatch.setattr(opencl, "kernel_source", lambda *given: source_of(*given)._replace(text="#error no unit"))
    claiming()
    with pytest.warns(RuntimeWarning, match="matrix unit .* is left unused.*cannot build"):
        assert target_of("opencl").gpu.matrix_unit is None
    monkeypatch.setattr(matrix_trial, "_try", None)
    assert working_unit(claiming()) is None


@pytest.mark.parametrize("objection", [None, "it is wrong."])
def test_the_first_compile_goes_on_during_the_trial_and_is_repeated_if_that_fails(objection, monkeypatch):
    units, has_begun = [], threading.Event()

    def build(source, options, *rest, build=pipeline.build):
        units.append(options.targets[0].gpu.matrix_unit)
        has_begun.set()
        return build(source, options, *rest)

    monkeypatch.setattr(pipeline, "build", build)
    monkeypatch.setattr(matrix_trial, "_try", lambda *_: objection if has_begun.wait(60) else "it came first.")
    open_device("opencl").claimed_unit = "dpas8"
    with pytest.warns(RuntimeWarning, match="left unused.*it is wrong") if objection else nullcontext():
        model = on_device(models.dense())
    check(model)
    assert units == ["dpas8", *[None] * bool(objection)]
    assert model.specializer.options.targets == (target_of("opencl"),)


def test_a_diagnostic_build_waits_for_the_trial(monkeypatch):
    start_afresh(monkeypatch)
    monkeypatch.setattr(matrix_trial, "objection", lambda *_: "it is wrong.")
    open_device("opencl").claimed_unit = "dpas8"
    (target,) = checked_options(checked_config("opencl")).targets
    assert target.gpu.matrix_unit is None


@pytest.mark.parametrize("wrong", [None, 0, 1, 2, 3])
def test_a_unit_is_used_only_if_its_product_in_each_type_is_right(wrong, monkeypatch):
    is_right = wrong is None

    def multiply(runner, inputs):
        assert runner.program["opencl"]["matrix_unit"] == "mma"
        products = [a.astype(float) @ b.astype(float) for a, b in zip(inputs[::2], inputs[1::2], strict=True)]
        products[wrong or 0][-1, -1] += 8 * (wrong is not None)
        types = (np.int32 if b.dtype == np.int8 else b.dtype for b in inputs[1::2])
        return [product.astype(dtype) for product, dtype in zip(products, types, strict=True)]

    device = open_device("opencl")
    device.claimed_unit = "mma"
    monkeypatch.setattr(device, "gpu", replace(device.gpu, vendor="nvidia"))
    monkeypatch.setattr(
        ProgramCache, "build", lambda _, codes, **__: ([SimpleNamespace(lower_limit=None)] * len(codes), 0)
    )
    monkeypatch.setattr(DeviceRunner, "run", multiply)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        assert target_of("opencl").gpu.matrix_unit == ("mma" if is_right else None)
    assert ["1 wrong elements" in str(each.message) for each in warned] == ([] if is_right else [True])
