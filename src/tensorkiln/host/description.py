"""Describing dispatches and checks for an artifact, in the schema of `runtime.artifact.program`."""

from __future__ import annotations

from collections.abc import Mapping

from tensorkiln.errors import code_of
from tensorkiln.host.frame import Frame
from tensorkiln.host.program import Check, Launch, Stored
from tensorkiln.kernel import Buffer
from tensorkiln.kernel.ir import Fault
from tensorkiln.runtime.artifact.program import CheckInfo, DispatchInfo, FaultInfo, TensorInfo
from tensorkiln.sizes import Symbol, symbols_of


def describe_dispatch(
    step: Launch, frame: Frame, symbols: Mapping[Launch, str], writable: list[Buffer], fresh: set[Buffer]
) -> DispatchInfo:
    """`writable` are its buffers that cannot be an input or a weight. Those in `fresh` hold nothing yet."""
    return {
        "name": step.kernel.function.name,
        "kind": step.kind,
        "symbol": symbols[step],
        "origins": step.origins,
        "anchors": step.anchors,
        "operators": step.operators,
        "remarks": step.remarks,
        "remark_codes": list(map(code_of, step.remarks)),
        "reads": [_tensor(tensor, frame) for tensor in step.reads],
        "writes": [_tensor(tensor, frame) for tensor in step.writes],
        "buffers": [(each.name, frame.addresses[each], frame.slot(each.nbytes), each in fresh) for each in writable],
        "flops": frame.slot(step.flops),
        "scratch": frame.slot(step.kernel.scratch_bytes),
        "faults": [_fault(fault, frame) for fault in step.kernel.faults],
    }


def describe_check(check: Check, frame: Frame, sources: Mapping[Symbol, int]) -> CheckInfo:
    involved = symbols_of(check.condition, *check.sizes)
    return {
        "code": code_of(check.message),
        "message": check.message,
        "sizes": list(map(frame.slot, check.sizes)),
        "origins": check.origins,
        "inputs": sorted({sources[symbol] for symbol in involved if symbol in sources}),
    }


def _fault(fault: Fault, frame: Frame) -> FaultInfo:
    sizes = list(map(frame.slot, fault.sizes))
    described = FaultInfo(code=code_of(fault.message), message=fault.message, sizes=sizes, origins=fault.origins)
    return described if fault.overflowed is None else {**described, "overflowed": fault.overflowed}


def _tensor(tensor: Stored, frame: Frame) -> TensorInfo:
    described: TensorInfo = {
        "name": tensor.name,
        "dtype": tensor.buffer.dtype.label,
        "order": tensor.order,
        "address": frame.addresses[tensor.buffer],
        "sizes": list(map(frame.slot, tensor.shape)),
    }
    return {**described, "extents": list(map(frame.slot, tensor.extents))} if tensor.room else described
