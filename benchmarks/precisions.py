"""int16 and bf16 beside our fp32, the peers' fp32 and OpenVINO as installed, alternating in one process."""

from functools import partial

import tensorkiln as kiln
from benchmarks import speed
from benchmarks.engines import OURS, Options
from benchmarks.report import Result
from benchmarks.workloads import WORKLOADS, Workload

PRECISIONS = ("int16", "bf16")
DEFAULT_WORKLOADS = tuple(workload for workload in WORKLOADS.values() if not workload.is_quantized)
LEGEND = (
    "The median time of a call. int16 is set against the faster peer in fp32, and bf16 against OpenVINO as installed.\n"
    "An error is the distance from ONNX Runtime's outputs in fp32, in relative norm."
)


def measure(workload: Workload, options: Options) -> Result:
    compile = partial(kiln.compile, workload.path(), threads=options.threads, target=options.target)
    return speed.measure(workload, options, {f"{OURS}-{name}": compile(precision=name).run for name in PRECISIONS})
