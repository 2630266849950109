"""The self-test: a program that compiles a small network, runs it, and compares the result with float64.

With the argument "opencl" it tries each OpenCL device, and prints what it finds as lines of JSON.
"""

import json
import sys
import warnings
from dataclasses import fields

import numpy as np
import onnx.parser

from tensorkiln import targets
from tensorkiln.diagnostics.comparison import Report, compare
from tensorkiln.diagnostics.machine.doctor import CANNOT_LINK
from tensorkiln.diagnostics.machine.matrix_trial import objection
from tensorkiln.diagnostics.machine.roofline import device_roofline, roofline
from tensorkiln.diagnostics.replay import DebugBuild
from tensorkiln.errors import ArtifactError, Error
from tensorkiln.frontends.source import Source
from tensorkiln.options import CompileOptions
from tensorkiln.runtime import system
from tensorkiln.runtime.artifact.format import Json
from tensorkiln.runtime.opencl import discovery
from tensorkiln.runtime.opencl.device import open_device
from tensorkiln.targets import gpus

_NETWORK = """
<ir_version: 8, opset_import: ["": 17]>
self_test (float[n, 8, 32, 32] x, float[16, 8, 3, 3] w, float[32, 24] v) => (float[n, 16, 32, 24] y) {
    features = Conv <pads = [1, 1, 1, 1]> (x, w)
    active = Tanh(features)
    scores = MatMul(active, v)
    y = Softmax(scores)
}
"""
_SHAPES = {"x": (4, 8, 32, 32), "w": (16, 8, 3, 3), "v": (32, 24)}


def try_network(target: targets.Target, device: str = "cpu") -> Report:
    generator = np.random.default_rng(0)
    feeds = {name: generator.standard_normal(shape, np.float32) for name, shape in _SHAPES.items()}
    build = DebugBuild(Source.of(onnx.parser.parse_model(_NETWORK)), CompileOptions([target]), device=device)
    return compare(build, feeds, threads=None, tolerance=None, bisects=False)


def try_cpu() -> None:
    try:
        report = try_network(targets.host())
    except ArtifactError as error:
        sys.stderr.write(f"{error}\n")
        sys.exit(CANNOT_LINK)
    if report.first_divergence:
        sys.exit(report.first_divergence.message)
    sys.stdout.write(f"compiled and ran a small network, to within {report.outputs['y']:.0e} of float64\n")


def try_devices() -> None:
    warnings.simplefilter("ignore")
    devices = discovery.all_devices()
    # All are described before any is tried, so a crash loses only the trials.
    for device in devices:
        facts = {field.name: getattr(device, field.name) for field in fields(device) if field.repr}
        is_best = device is discovery.best(devices)
        _print_json(
            facts | {"vendor": discovery.vendor_of(device), "obstacle": discovery.obstacle(device), "best": is_best}
        )
    for device in devices:
        if not discovery.obstacle(device):
            try:
                _print_json({"id": device.id} | _try_device(device.id))
            except Error as error:
                _print_json({"id": device.id, "failure": str(error)})


def _try_device(name: str) -> Json:
    device = open_device(name)
    report = try_network(device.gpu.target(gpus.PRESENT), name)
    if report.first_divergence:
        return {"failure": f"{report.first_divergence.message}\nUpdate its driver, and do not trust its results."}
    limits, cpu = device_roofline(device), roofline(targets.host().name, system.usable_cores())
    return {
        "failure": None,
        "has_fp64": device.gpu.has_fp64,
        "buffer_bytes": device.memory.page_bytes,
        "flops": limits.flops,
        "bandwidth": limits.memory_bandwidth,
        "cpu_flops": cpu.flops,
        "matrix_unit": device.claimed_unit,
        "objection": device.claimed_unit and objection(device, device.claimed_unit),
    }


def _print_json(facts: Json) -> None:
    sys.stdout.write(json.dumps(facts) + "\n")
    sys.stdout.flush()


if __name__ == "__main__":
    try_devices() if sys.argv[1:] == ["opencl"] else try_cpu()
