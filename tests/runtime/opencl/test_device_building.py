"""Building kernels: in bundles, in worker processes, and again if the driver allows one too small a work-group."""

import ctypes
import logging
import time

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln import cli
from tensorkiln.api.devices import target_of
from tensorkiln.emit import opencl
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.runtime.opencl import bundles, programs, variants
from tensorkiln.runtime.opencl.calls import calls
from tensorkiln.runtime.opencl.programs import ProgramCache
from tensorkiln.runtime.process import workers
from tests.frontends.onnx.spelling import normal, parse
from tests.runtime.opencl.devices import on_device, start_afresh

OPERATORS = {"Neg": np.negative, "Abs": np.abs, "Floor": np.floor}


@pytest.fixture(autouse=True)
def compiled_here(monkeypatch, tmp_path):
    """The texts of the programs that this process builds from source."""
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TENSORKILN_OPENCL_LIMITS", "matrix=none")
    start_afresh(monkeypatch)
    texts, build = [], ProgramCache.from_source
    monkeypatch.setattr(ProgramCache, "from_source", lambda self, *given: texts.append(given[0]) or build(self, *given))
    return texts


def separate_kernels(*names):
    """Each converts fp16, and so needs the same definitions."""
    ports = [", ".join(f"float16[n{name}] {side}{name}" for name in names) for side in "xy"]
    return on_device(f"({ports[0]}) => ({ports[1]}) {{ {' '.join(f'y{x} = {x}(x{x})' for x in names)} }}")


def check(model):
    x = normal(5).astype(np.float16)
    for name, y in model.run({port.name: x for port in model.inputs}).items():
        np.testing.assert_array_equal(y, OPERATORS[name[1:]](x))


def test_small_kernels_share_a_program_and_are_cached_each_for_itself(compiled_here, monkeypatch):
    check(separate_kernels("Neg", "Abs"))
    start_afresh(monkeypatch)
    check(separate_kernels("Floor", "Abs"))
    assert [text.count(b"__kernel") for text in compiled_here] == [2, 1]


def test_a_file_holds_no_kernel_of_another_model(compiled_here, monkeypatch, tmp_path):
    separate_kernels("Neg", "Abs", "Floor")
    separate_kernels("Neg", "Abs").save(path := tmp_path / "model.kiln")
    assert [text.count(b"__kernel") for text in compiled_here] == [3, 2]
    assert (
        sum(name.startswith(variants.BUNDLE) for name in MappedArtifact.open(path).variant("opencl").attachments) == 1
    )
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path / "empty"))
    start_afresh(monkeypatch)
    check(kiln.load(path, device="opencl"))
    assert len(compiled_here) == 2


def test_a_file_with_a_program_for_each_kernel_is_loaded_from_those(compiled_here, monkeypatch, tmp_path):
    """Older files have them, and so have those that `ocloc` builds."""
    specializer = separate_kernels("Neg", "Abs").specializer
    artifact, device = specializer.executable.artifact, specializer.device
    binaries = {
        variants.BINARY + code.symbol: device.programs.from_source(code.text, code.symbol).binary()
        for code in variants.codes_of(artifact.variant("opencl"), device)
    }
    changed = variants.with_binaries(artifact.variant("opencl").unmapped(), binaries, device.identity)
    artifact.save(path := tmp_path / "model.kiln", changed)
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path / "empty"))
    start_afresh(monkeypatch)
    compiled_here.clear()
    check(model := kiln.load(path, device="opencl"))
    assert not compiled_here
    model.save(again := tmp_path / "again.kiln")
    start_afresh(monkeypatch)
    check(kiln.load(again, device="opencl"))


def test_an_error_in_a_bundle_names_the_kernel_that_has_it(monkeypatch):
    def damaged(*given, source_of=opencl.kernel_source):
        source = source_of(*given)
        return source._replace(text=source.text.replace("fabs", "no such luck"))

    monkeypatch.setattr(opencl, "kernel_source", damaged)
    with pytest.raises(kiln.DeviceError, match=r"cannot build the kernel 'kiln_elementwise_1'"):
        check(separate_kernels("Neg", "Abs", "Floor"))


def test_workers_build_while_the_compiler_goes_on_and_progress_is_counted(compiled_here, monkeypatch, caplog):
    def submit(batch, request, submit=bundles.Batch.submit):
        if isinstance(request[1], bytes) and b"__kernel" in request[1]:
            logging.getLogger("tensorkiln").info("submitted")
        submit(batch, request)

    monkeypatch.setattr(bundles.Batch, "submit", submit)
    monkeypatch.setattr(bundles, "processes_for", lambda *_: 2)
    monkeypatch.setattr(bundles, "_FULL_BUNDLE", 0)
    monkeypatch.setattr(programs, "_PROGRESS_SECONDS", 0)
    with caplog.at_level(logging.INFO, "tensorkiln"):
        check(model := separate_kernels("Neg", "Abs"))
    assert not compiled_here
    # They have been told to end. Left idle, they would stay for `IDLE_SECONDS`.
    deadline = time.monotonic() + workers.IDLE_SECONDS / 2
    while bundles._pool()._supervisors and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not bundles._pool()._supervisors
    assert caplog.messages[caplog.messages.index("building kernels") + 1 :] == [
        *["submitted"] * 2,
        "generating machine code",
        "packing weights",
        "building for the device",
        *(f"building for the device: {done} of 2 kernels" for done in (1, 2)),
    ]
    assert not any(":" in phase for phase in model.specializer.executable.startup.seconds)


def test_a_command_shows_progress_on_a_file_that_has_no_binaries(monkeypatch, tmp_path, capsys):
    separate_kernels("Neg", "Abs").specializer.executable.artifact.save(path := tmp_path / "model.kiln")
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.setattr(programs, "_PROGRESS_SECONDS", 0)
    monkeypatch.setattr("tensorkiln.cli.output._LONG_SECONDS", 0)
    start_afresh(monkeypatch)
    with pytest.raises(SystemExit):
        cli.main(["run", str(path), "--device", "opencl", "--input", "xNeg=3", "--input", "xAbs=3"])
    assert "building for the device: 2 of 2 kernels" in capsys.readouterr().err


def allow_work_groups_of(items, monkeypatch):
    ask = calls().GetKernelWorkGroupInfo

    def answer(kernel, device, question, nbytes, result, _):
        status = ask(kernel, device, question, nbytes, result, None)
        if nbytes == ctypes.sizeof(ctypes.c_size_t):
            result[0] = items
        return status

    monkeypatch.setattr(calls(), "GetKernelWorkGroupInfo", answer)
    monkeypatch.setattr(programs, "vendor_of", lambda _: "other")
    start_afresh(monkeypatch)


def test_a_kernel_that_is_allowed_a_smaller_work_group_gets_a_smaller_tile(monkeypatch, tmp_path):
    x, w = normal(4096, 16), normal(16, 512)
    product = parse("(float[4096, 16] x) => (float[4096, 512] y) { y = MatMul(x, w) }", w=w)
    on_device(product).save(path := tmp_path / "large.kiln")
    assert MappedArtifact.open(path).variant("opencl").program["opencl"]["items"] > 96

    allow_work_groups_of(96, monkeypatch)
    model = on_device(product)
    assert model.specializer.executable.runner.program["opencl"]["items"] <= 64
    np.testing.assert_allclose(model(x), x @ w, atol=1e-4)
    assert model.trace({"x": x}).first_bad is None
    assert target_of("opencl").gpu.max_items > 96
    with pytest.raises(kiln.DeviceError, match=r"allows the kernel 'kiln_matmul_0' work-groups of only 96.*\nCompile"):
        kiln.load(path, device="opencl")(x)


def test_a_limit_that_no_tile_meets_is_an_error(monkeypatch):
    allow_work_groups_of(1, monkeypatch)
    with pytest.raises(kiln.DeviceError, match="work-groups of only 1,"):
        check(separate_kernels("Neg"))
