"""What a machine can do, and detecting this one."""

from tensorkiln.targets.catalogue import Target, named, names, preference
from tensorkiln.targets.detection import best_runnable, can_run, host, missing

__all__ = ["Target", "best_runnable", "can_run", "host", "missing", "named", "names", "preference"]
