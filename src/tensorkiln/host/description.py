"""What an artifact says about each dispatch and check. `runtime.hooks` and `runtime.failures` read it.

Every size and address is given as a slot of the context, which holds its value while the dispatch runs.
"""

from __future__ import annotations

from collections.abc import Mapping

from tensorkiln.host.frame import Frame
from tensorkiln.host.program import Check, Launch, Stored
from tensorkiln.kernel import Buffer
from tensorkiln.runtime.artifact.format import Json
from tensorkiln.sizes import Symbol, symbols_of


def describe_dispatch(
    step: Launch, frame: Frame, symbols: Mapping[Launch, str], writable: list[Buffer], fresh: set[Buffer]
) -> Json:
    """`writable` are its buffers that cannot be an input or a weight. Those in `fresh` hold nothing yet."""
    shared = {
        "origins": step.origins,
        "operators": step.operators,
        "remarks": step.remarks,
        "reads": [_tensor(tensor, frame) for tensor in step.reads],
        "writes": [_tensor(tensor, frame) for tensor in step.writes],
        "buffers": [(each.name, frame.addresses[each], frame.slot(each.nbytes), each in fresh) for each in writable],
    }
    kernel = step.kernel
    return {
        "name": kernel.function.name,
        "kind": step.kind,
        "anchors": step.anchors,
        "symbol": symbols[step],
        "flops": frame.slot(step.flops),
        "scratch": frame.slot(kernel.scratch_bytes),
        "faults": [
            {"message": fault.message, "sizes": list(map(frame.slot, fault.sizes)), "origins": fault.origins}
            | ({} if fault.overflowed is None else {"overflowed": fault.overflowed})
            for fault in kernel.faults
        ],
        **shared,
    }


def describe_check(check: Check, frame: Frame, sources: Mapping[Symbol, int]) -> Json:
    involved = symbols_of(check.condition, *check.sizes)
    return {
        "message": check.message,
        "sizes": list(map(frame.slot, check.sizes)),
        "origins": check.origins,
        "inputs": sorted({sources[symbol] for symbol in involved if symbol in sources}),
    }


def _tensor(tensor: Stored, frame: Frame) -> Json:
    described = {
        "name": tensor.name,
        "dtype": tensor.buffer.dtype.label,
        "order": tensor.order,
        "address": frame.addresses[tensor.buffer],
        "sizes": list(map(frame.slot, tensor.shape)),
    }
    return described | ({"extents": list(map(frame.slot, tensor.extents))} if tensor.room else {})
