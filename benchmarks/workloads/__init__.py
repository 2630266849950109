"""Real models with real inputs, for the benchmarks and the large tests.

>>> workload = WORKLOADS["resnet50"]
>>> tensorkiln.compile(workload.path()).run(workload.feeds())
"""

from benchmarks.workloads import conformer, diffusion, quantized, speech, text, translation, vision
from benchmarks.workloads.sources import UnavailableError
from benchmarks.workloads.workload import TOLERANCE, Feeds, Workload

_MODULES = (text, translation, vision, speech, conformer, diffusion, quantized)
WORKLOADS = {workload.name: workload for module in _MODULES for workload in module.WORKLOADS}

__all__ = ["TOLERANCE", "WORKLOADS", "Feeds", "UnavailableError", "Workload"]
