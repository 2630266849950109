"""Runs whole models for targets that this machine lacks: AMX by trapping its instructions, and AArch64 under QEMU."""

import ctypes
import io
import math
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln import targets
from tensorkiln.c_library import write_c_library
from tensorkiln.frontends.source import Source
from tensorkiln.options import CompileOptions
from tensorkiln.targets import detection
from tests.native_targets import native

_HERE = Path(__file__).parent
_CROSS_COMPILER, _QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"


@cache
def _amx_emulator():
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "amx.so")
        subprocess.run(["cc", "-O3", "-march=native", "-shared", "-fPIC", _HERE / "amx.c", "-o", library], check=True)
        return ctypes.CDLL(library)


@contextmanager
def emulated_amx():
    """Gives the emulator. The rest of the code runs natively."""
    if sys.platform != "linux" or not shutil.which("cc") or native("amx"):
        pytest.skip("needs Linux, a C compiler, and a CPU on which AMX's instructions trap")
    emulator = _amx_emulator()
    emulator.amx_start()
    try:
        yield emulator
    finally:
        emulator.amx_stop()


@contextmanager
def running(model, target, precision=None, threads=None):
    """Gives a function from feeds to outputs, or skips the test if the target can be neither run nor emulated."""
    options = {"precision": precision, "threads": threads, "cache": False}
    if twins := native(target):
        yield kiln.compile(model, target=twins[0].name, **options).run
    elif target == "amx" and native("avx512-bf16"):
        features = detection._cpu_features() | {feature[1:] for feature in targets.named("amx").features}
        with emulated_amx(), mock.patch.object(detection, "_cpu_features", lambda: features):
            yield kiln.compile(model, target=target, **options).run
    elif target.startswith("aarch64") and shutil.which(_CROSS_COMPILER) and shutil.which(_QEMU):
        with tempfile.TemporaryDirectory() as folder:
            yield _under_qemu(model, targets.named(target), precision, Path(folder))
    else:
        pytest.skip(f"this machine can neither run nor emulate {target}")


def _under_qemu(model, target, precision, folder):
    write_c_library(Source.of(model), CompileOptions([target], precision=precision), folder, "model", lambda _: None)
    sources = [_HERE / "run_library.c", "model.o"]
    subprocess.run(
        [_CROSS_COMPILER, "-static", "-I.", *sources, "-pthread", "-lm", "-o", "run"], cwd=folder, check=True
    )
    ports = kiln.compile(model, target=target.name, precision=precision, cache=False)

    def run(feeds):
        arrays = [feeds[port.name] for port in ports.inputs]
        given = b"".join(np.array(array.shape, np.int64).tobytes() + array.tobytes() for array in arrays)
        result = subprocess.run(
            [_QEMU, "-cpu", "max", "./run"], input=given, capture_output=True, cwd=folder, check=False
        )
        assert result.returncode == 0, result.stderr
        written, outputs = io.BytesIO(result.stdout), {}
        for port in ports.outputs:
            shape, dtype = np.frombuffer(written.read(8 * len(port.shape)), np.int64), np.dtype(port.dtype)
            outputs[port.name] = np.frombuffer(written.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
        return outputs

    return run
