"""Targets: what a CPU or a GPU can do, and detecting this machine's CPU."""

from tensorkiln.targets.catalogue import Target, baseline, named, names, preference
from tensorkiln.targets.detection import best_runnable, can_run, host, missing
from tensorkiln.targets.gpus import Gpu

__all__ = ["Gpu", "Target", "baseline", "best_runnable", "can_run", "host", "missing", "named", "names", "preference"]
