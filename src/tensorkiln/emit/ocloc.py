"""Ahead-of-time compilation for an Intel GPU that is not here, with Intel's offline compiler `ocloc`."""

from __future__ import annotations

import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from tensorkiln.errors import DeviceError
from tensorkiln.runtime.opencl.code import EXACT_DIVISION, LANGUAGE, excerpt
from tensorkiln.runtime.opencl.programs import in_threads


def compile_all(texts: Mapping[str, str], gpu: str) -> dict[str, bytes]:
    """From each kernel's OpenCL C to its binary, by symbol."""
    program = shutil.which("ocloc")
    if program is None:
        raise DeviceError(
            f"the target 'opencl:{gpu}' needs Intel's offline compiler, and there is no `ocloc` on the PATH.\n"
            "Install the package intel-ocloc or intel-opencl-icd, or compile on the GPU itself, with device='opencl'."
        )

    def build(symbol: str) -> bytes:
        with tempfile.TemporaryDirectory(prefix="tensorkiln-ocloc-") as folder:
            Path(folder, "kernel.cl").write_text(texts[symbol], encoding="utf-8")
            command = [program, "compile", "-file", "kernel.cl", "-device", gpu, "-output", "out", "-output_no_suffix"]
            command += ["-options", f"{LANGUAGE} {EXACT_DIVISION}"]
            ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
            # The name depends on the version, and on whether the GPU's name stands for several.
            made = [path for name in ("out", "out.bin", "out.ar") if (path := Path(folder, name)).exists()]
            if ended.returncode or not made:
                raise DeviceError(
                    f"ocloc cannot build the kernel '{symbol}' for {gpu}:{excerpt(ended.stdout + ended.stderr)}\n"
                    "`ocloc compile --help` lists the GPUs that this version knows. A newer one knows more."
                )
            return made[0].read_bytes()

    return dict(zip(texts, in_threads(build, list(texts)), strict=True))
