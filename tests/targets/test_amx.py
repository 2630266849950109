"""AMX is used only once the system has granted it, and a trial product has been right."""

import ctypes
import subprocess

import llvmlite.binding as llvm
import pytest

from tensorkiln import targets
from tensorkiln.c_library import header
from tensorkiln.targets import amx, detection
from tests.emulators.machines import emulated_amx

pytestmark = pytest.mark.skipif(targets.host().architecture != "x86-64", reason="needs x86-64")


@pytest.mark.parametrize(("is_granted", "defect", "is_used"), [(True, 0, True), (False, 0, False), (True, 1, False)])
def test_detection(monkeypatch, is_granted, defect, is_used):
    monkeypatch.setattr(
        llvm, "get_host_cpu_features", lambda: {name[1:]: True for name in targets.named("amx").features}
    )
    monkeypatch.setattr(amx, "is_granted", lambda: is_granted)
    with emulated_amx() as emulator:
        products = ctypes.c_long.in_dll(emulator, "amx_products")
        products.value, ctypes.c_int.in_dll(emulator, "amx_defect").value = 0, defect
        features = detection._cpu_features.__wrapped__()
        ctypes.c_int.in_dll(emulator, "amx_defect").value = 0
    assert ("amx-tile" in features, "avx512bf16" in features) == (is_used, True)
    assert products.value == 2 * is_granted


def test_the_c_librarys_trial(tmp_path):
    """Without its request, which this kernel would refuse."""
    runtime = header._runtime().replace("if (status) return false;", "")
    (tmp_path / "trial.c").write_text(f"{runtime}\nint works(void) {{ return kiln_amx_works(); }}\n")
    with emulated_amx() as emulator:
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "trial.c", "-o", "trial.so"], cwd=tmp_path, check=True)
        works, defect = ctypes.CDLL(tmp_path / "trial.so").works, ctypes.c_int.in_dll(emulator, "amx_defect")
        outcomes = []
        for defect.value in (1, 0):
            outcomes.append(works())
    assert outcomes == [0, 1]
