"""A program that tries each OpenCL device, and prints what it finds as a line of JSON. A bad driver may kill it."""

import json
import sys
import warnings
from dataclasses import fields

from tensorkiln import targets
from tensorkiln.diagnostics.machine import self_test
from tensorkiln.diagnostics.machine.matrix_trial import objection
from tensorkiln.diagnostics.machine.roofline import device_roofline, roofline
from tensorkiln.errors import Error
from tensorkiln.runtime import system
from tensorkiln.runtime.artifact.format import Json
from tensorkiln.runtime.opencl import discovery
from tensorkiln.runtime.opencl.device import open_device
from tensorkiln.targets import gpus


def main() -> None:
    warnings.simplefilter("ignore")
    devices = discovery.all_devices()
    # All are described before any is tried, so a crash loses only the trials.
    for device in devices:
        facts = {field.name: getattr(device, field.name) for field in fields(device) if field.repr}
        is_best = device is discovery.best(devices)
        _tell(facts | {"vendor": discovery.vendor_of(device), "obstacle": discovery.obstacle(device), "best": is_best})
    for device in devices:
        if not discovery.obstacle(device):
            try:
                _tell({"id": device.id} | _tried(device.id))
            except Error as error:
                _tell({"id": device.id, "failure": str(error)})


def _tried(name: str) -> Json:
    device = open_device(name)
    report = self_test.try_network(device.gpu.target(gpus.PRESENT), name)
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


def _tell(facts: Json) -> None:
    sys.stdout.write(json.dumps(facts) + "\n")
    sys.stdout.flush()


if __name__ == "__main__":
    main()
