"""The time from the start of a process to a model's first result on an OpenCL device.

The first start finds both Tensorkiln's cache and the driver's empty. The error is the distance from ONNX Runtime's
fp32 outputs, in relative norm.
"""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tensorkiln as kiln
from benchmarks import report
from benchmarks.engines import reference_outputs
from benchmarks.workloads import WORKLOADS
from tensorkiln.diagnostics.benchmark import worst_error
from tensorkiln.runtime.executable import opened_device
from tensorkiln.settings import CACHE_FOLDER_VARIABLE

#: Where Tensorkiln and the drivers of NVIDIA, Intel and PoCL keep what they have built.
CACHES = (CACHE_FOLDER_VARIABLE, "CUDA_CACHE_PATH", "NEO_CACHE_DIR", "POCL_CACHE_DIR")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_startup", description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--device", default="opencl", help="(default: %(default)s)")
    parser.add_argument("--precision")
    report.add_record_option(parser)
    arguments = parser.parse_args()
    workload = WORKLOADS[arguments.workload]
    model, feeds = workload.path(), workload.feeds()

    # An installed package has its bytecode compiled, and a checkout may not.
    compileall.compile_dir(Path(kiln.__file__).parent, quiet=2)
    starts = {}
    with tempfile.TemporaryDirectory() as folder:
        inputs, outputs = Path(folder, "inputs.npz"), Path(folder, "outputs.npz")
        np.savez(inputs, **feeds)
        command = [sys.executable, "-m", "tensorkiln", "run", model, "--inputs", inputs, "-o", outputs]
        command += ["--device", arguments.device]
        command += ["--precision", arguments.precision] if arguments.precision else []
        environment = os.environ | {name: tempfile.mkdtemp(dir=folder) for name in CACHES}
        for title in ("Empty caches", "Warm caches"):
            start = time.perf_counter()
            subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
            starts[title] = time.perf_counter() - start, dict(np.load(outputs))
    expected = reference_outputs(model, feeds)
    figures = {
        title: {"median_seconds": seconds, "error": worst_error(got, expected)}
        for title, (seconds, got) in starts.items()
    }
    precision = arguments.precision or "fp32"
    errors = [f"{title}: the error is {each['error']:.0e}." for title, each in figures.items()]
    result = report.Result(f"{workload.name}-{precision}", f"{workload.description}, {precision}", figures, errors)
    gpu = opened_device(arguments.device).info.name
    return report.finish("gpu_startup", __doc__.strip(), [result], peers=[], machine=arguments.record, gpu=gpu)


if __name__ == "__main__":
    sys.exit(main())
