"""int16 and bf16 beside our fp32, the peers' fp32 and OpenVINO as installed, alternating in one process."""

from functools import partial
from pathlib import Path

import tensorkiln as kiln
from benchmarks import speed
from benchmarks.engines import OURS, Options
from benchmarks.report import Result
from benchmarks.workloads import WORKLOADS, Feeds, Workload
from tensorkiln.diagnostics.peers import Runner

PRECISIONS = ("int16", "bf16")
DEFAULT_WORKLOADS = tuple(workload for workload in WORKLOADS.values() if not workload.is_quantized)
LEGEND = (
    "The median time of a call. int16 is set against the faster peer in fp32, and bf16 against OpenVINO as installed.\n"
    "An error is the distance from ONNX Runtime's outputs in fp32, in relative norm."
)


def measure(workload: Workload, options: Options) -> Result:
    def load(precision: str, model: Path, feeds: Feeds) -> Runner:
        return kiln.compile(model, precision=precision, threads=options.threads, target=options.target).run

    return speed.measure(workload, options, {f"{OURS}-{name}": partial(load, name) for name in PRECISIONS})
