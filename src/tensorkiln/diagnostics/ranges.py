"""Range analysis for fp16: which tensors overflow on given inputs, or come near to it."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.runtime.hooks import Dispatch, Hook, Instruments
from tensorkiln.runtime.runner import Runner

#: A quarter of fp16's range, since the next inputs may well go further than these.
_MAX_IN_FP16 = 16384.0


def checked_tensors(artifact: MappedArtifact) -> set[str]:
    """The names of the tensors that the compiler chose to store as fp16."""
    dispatches = (each for target in artifact.targets for each in artifact.variant(target).program["dispatches"])
    faults = (fault for dispatch in dispatches for fault in dispatch["faults"])
    return {fault["overflowed"] for fault in faults if "overflowed" in fault}


def find_large(runner: Runner, inputs: Sequence[Array], names: Collection[str]) -> list[str]:
    """Those of these tensors that leave fp16's range in one run, or come near to it."""
    finder = _RangeHook(names)
    runner.run(inputs, instruments=Instruments([finder]))
    return list(finder.found)


class _RangeHook(Hook):
    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self.found: dict[str, None] = {}

    def after(self, dispatch: Dispatch) -> None:
        for name, array in dispatch.writes():
            is_open = name in self._names and name not in self.found
            if is_open and array.dtype in (np.float16, np.float32) and _is_large(array):
                self.found[name] = None


def _is_large(array: Array) -> bool:
    """By the bits, since NumPy is slow at fp16. As integers, floats of one sign are in the order of their sizes."""
    signed, unsigned = (array.view(f"{kind}{array.itemsize}") for kind in "iu")
    limit, infinity = map(int, np.array([_MAX_IN_FP16, np.inf], array.dtype).view(signed.dtype))
    magnitude = np.iinfo(signed.dtype).max
    peak = max(int(signed.max(initial=0)), int(unsigned.max(initial=0)) & magnitude)
    if peak < infinity:
        return peak > limit
    sizes = signed & magnitude
    return bool(np.any((sizes > limit) & (sizes < infinity)))
