"""Whether an engine gave the right answer."""

from dataclasses import dataclass
from functools import partial

from benchmarks.engines import REFERENCE, reference_outputs
from benchmarks.workloads import TOLERANCE, Feeds, Workload
from tensorkiln.diagnostics import peers
from tensorkiln.diagnostics.benchmark import worst_error

#: On a quantised file, how many times as far from the float model as ONNX Runtime an engine may be.
_MAX_EXTRA_NOISE = 1.1


@dataclass(frozen=True)
class Standard:
    """The outputs to be near, and how near in relative norm."""

    source: str
    outputs: Feeds
    limit: float

    def error(self, outputs: Feeds) -> float:
        return worst_error(outputs, self.outputs)

    def objection(self, error: float) -> str | None:
        if error <= self.limit:
            return None
        return f"its outputs differ from {self.source} by {error:.2g} in relative norm; the limit is {self.limit:.2g}."


def standard_for(workload: Workload, feeds: Feeds) -> Standard:
    """A quantised file is judged by the float model that it was made from.

    Once a last bit tips one rounding, later layers round differently too. So two right engines differ by as much as
    the quantisation noise, and a limit on that difference would hide a fault of the same size.
    """
    theirs = workload.prepare(partial(peers.load, REFERENCE, threads=1), feeds)()
    if not workload.original:
        return Standard("ONNX Runtime's", theirs, TOLERANCE)
    exact = reference_outputs(workload.original(), feeds)
    return Standard("the float model's", exact, _MAX_EXTRA_NOISE * worst_error(theirs, exact))
