"""Compiling for CPUs and systems other than this one."""

import json
import shutil

import pytest

import tensorkiln as kiln
from tensorkiln import targets
from tensorkiln.diagnostics.benchmark import worst_error
from tensorkiln.runtime import abi
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.runtime.linking.linker import ALLOWED_IMPORTS, object_platform
from tests.artifacts import models
from tests.artifacts.symbols import global_symbols
from tests.frontends.onnx.spelling import normal, one_node

pytestmark = pytest.mark.usefixtures("cache_folder")


@pytest.mark.extended
@pytest.mark.parametrize("precision", [None, "int8"])
@pytest.mark.parametrize("name", targets.names())
def test_objects_are_emitted_need_little_and_run_where_they_can(name, precision, tmp_path):
    target = targets.named(name)
    if precision:
        source, feeds = one_node("MatMul", [normal(5, 1024), normal(1024, 1024)], constant=[1])
    else:
        source, feeds = models.varied(), models.varied_feeds(9)
    model = kiln.compile(source, target=name, precision=precision, cache=False)
    model.save(tmp_path / "m.kiln")
    if targets.can_run(target):
        assert worst_error(model.run(feeds), models.reference(source, feeds)) < (0.03 if precision else 1e-5)
    variant = MappedArtifact.open(tmp_path / "m.kiln").variant(name)
    assert any("int8" in dispatch["kind"] for dispatch in variant.program["dispatches"]) == bool(precision)
    objects = variant.objects
    assert set(map(object_platform, objects)) == {(target.architecture, target.system)}
    defined, needed = (set().union(*names) for names in zip(*map(global_symbols, objects), strict=True))
    assert defined >= {abi.RUN, abi.POOL_WORK}
    assert needed
    assert needed - defined <= ALLOWED_IMPORTS


def test_a_model_for_another_machine_says_so(tmp_path):
    foreign = "aarch64" if targets.host().architecture == "x86-64" else "avx2"
    model = kiln.compile(models.dense(), target=[foreign, f"{foreign}-macos"])
    model.save(tmp_path / "m.kiln")
    message = rf"holds code for {foreign}, {foreign}-macos, and this machine \({targets.host().name}\) cannot"
    with pytest.raises(kiln.ArtifactError, match=message):
        model(models.sawtooth(1, 8))
    with pytest.raises(kiln.ArtifactError, match=message):
        kiln.load(tmp_path / "m.kiln")


RUN_EACH = """
import json, sys, numpy, tensorkiln as kiln
feeds = {"image": (numpy.arange(324, dtype="float32") % 17 / 8 - 1).reshape(1, 4, 9, 9), "ids": [[1] * 9]}
model = kiln.load(sys.argv[1], threads=2)
outputs = {name: array.tolist() for name, array in model.run(feeds).items()}
try:
    kiln.load(sys.argv[2])
except kiln.ArtifactError as error:
    print(json.dumps([model.specializer.executable.runner.variant.target, outputs, str(error)]))
"""


@pytest.mark.extended
@pytest.mark.skipif(
    targets.host().architecture != "x86-64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user"
)
@pytest.mark.parametrize(("cpu", "best"), [("Haswell", "avx2"), ("Nehalem", "x86-64")])
def test_an_older_cpu_runs_what_it_can_and_refuses_the_rest(cpu, best, tmp_path):
    kiln.compile(models.varied(), target=["x86-64", "avx2", "avx512"]).save(tmp_path / "all.kiln")
    kiln.compile(models.dense(), target="avx512").save(tmp_path / "new.kiln")
    # Left to guess, NumPy's BLAS may pick instructions that the emulated CPU lacks.
    emulator = ["qemu-x86_64", "-cpu", cpu, "-E", f"OPENBLAS_CORETYPE={cpu}"]
    printed = models.python(RUN_EACH, tmp_path / "all.kiln", tmp_path / "new.kiln", emulator=emulator)
    chosen, outputs, refusal = json.loads(printed)
    assert chosen == best
    models.assert_right(outputs, models.varied(), models.varied_feeds(9))
    assert f"holds code for avx512, and this machine ({best}) cannot" in refusal
    assert "avx512f" in refusal
