import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tensorkiln.api.devices import target_of
from tensorkiln.runtime.opencl import discovery

OCLGRIND = next(Path("/usr/lib").glob("**/oclgrind/liboclgrind-rt-icd.so"), None)


@pytest.fixture
def tensor_cores():
    if discovery.claimed_matrix_unit(discovery.named("opencl")) != "mma":
        pytest.skip("needs NVIDIA's tensor cores")
    return target_of("opencl").gpu


@pytest.fixture
def oclgrind(tmp_path):
    """Runs statements on the cases in a process whose device is Oclgrind's, and gives what that complains of."""
    if not OCLGRIND or sys.platform != "linux":
        pytest.skip("needs Oclgrind")
    (tmp_path / "oclgrind.icd").write_text(str(OCLGRIND))
    checks = {f"OCLGRIND_{name}": "1" for name in ("DATA_RACES", "UNIFORM_WRITES", "MAX_ERRORS")}
    environment = os.environ | checks | {"OCL_ICD_VENDORS": str(tmp_path), "OCLGRIND_LOCAL_MEM_SIZE": "65536"}

    def run(statements):
        start = "from tests.library.gpu import direct; from tests.library.gpu.kernel_cases import *"
        program = f"{start}\nassert 'Oclgrind' in direct.discovery.named('opencl').name\n{statements}"
        # Its compiler remarks on the hints to unroll that it declines, in spite of -w. Those are no findings.
        command = [sys.executable, "-W", "ignore:Non-empty compiler output", "-c", program]
        root = Path(__file__).parents[3]
        ended = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, check=False)
        return re.sub(r"\d+ warnings? generated\.\n", "", ended.stderr)[:3000] or ended.returncode or None

    return run
