"""A test of a device's matrix unit (MMA, DPAS or WMMA), before any model relies on it."""

from __future__ import annotations

import logging
import warnings
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tensorkiln import settings
from tensorkiln.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, UINT8, Array, DType
from tensorkiln.errors import DeviceError
from tensorkiln.options import CompileOptions
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.runtime.cache.artifacts import compiler_identity
from tensorkiln.runtime.cache.folder import CacheFolder
from tensorkiln.runtime.failures import OutOfMemoryError
from tensorkiln.runtime.opencl.device import Device
from tensorkiln.runtime.opencl.runner import DeviceRunner
from tensorkiln.targets import gpus
from tensorkiln.targets.gpus import Gpu, MatrixUnit

_log = logging.getLogger(__name__)

#: Several tiles each way, and a last one that is part empty.
_ROWS, _DEPTH, _COLUMNS = 136, 112, 120
#: The types of the operands of each product that a unit is used for.
_OPERANDS = [(FLOAT16, FLOAT16), (BFLOAT16, BFLOAT16), (UINT8, INT8)]
#: The results are integers, but a unit need not round as IEEE 754 does, and may leave a trace where terms cancel.
_SLACK = 1 / 64


def objection(device: Device, unit: MatrixUnit) -> str | None:
    """Why the unit cannot be used, or None. The cache remembers it, so that a warm start needs no compiler.

    If the trial passes with local memory that the driver does not report, the device is credited with that.
    """
    folder, roomy, subject = CacheFolder(settings.cache_folder()), at_best(device), _subject(device, unit)
    if (note := folder.notes.recall(subject)) is None:
        has_room = roomy != device.gpu and not _try(device, roomy, unit)
        note = {"objection": None if has_room else _try(device, device.gpu, unit), "has_room": has_room}
        with suppress(OSError):
            folder.prepare()
            folder.notes.remember(subject, note)
        if note["objection"]:
            message = f"The matrix unit of {device} is left unused, so products are slower than they might be"
            warnings.warn(f"{message}: {note['objection']}", RuntimeWarning, stacklevel=2)
    device.gpu = roomy if note["has_room"] else device.gpu
    return str(note["objection"]) if note["objection"] else None


def at_best(device: Device) -> Gpu:
    """Its description, but for the unit itself, if the trial passes in full."""
    return replace(device.gpu, local_bytes=max(device.gpu.local_bytes, device.unreported_local_bytes))


def is_remembered(device: Device, unit: MatrixUnit) -> bool:
    return CacheFolder(settings.cache_folder()).notes.recall(_subject(device, unit)) is not None


def _subject(device: Device, unit: MatrixUnit) -> str:
    return f"trial of {unit} on {device.identity}, {at_best(device)}, by {compiler_identity()}"


def _try(device: Device, gpu: Gpu, unit: MatrixUnit) -> str | None:
    types = _OPERANDS + [(FLOAT32, FLOAT32)] * (unit == "mma")
    pairs = [_operands(*each) for each in types]
    try:
        variant = _products(gpu, unit, types).variant(gpus.PRESENT)
        if variant.program["opencl"]["matrix_unit"] != unit:
            return "the kernels for it do not fit this device's limits."
        runner = DeviceRunner(variant, device, uses_cache=False, is_guarded=False)
        results = runner.run([operand for pair in pairs for operand in pair])
    except OutOfMemoryError:
        raise
    except DeviceError as error:
        _log.info("The trial of the matrix unit failed: %s", error)
        return str(error).splitlines()[0]
    for (left, right), result in zip(pairs, results, strict=True):
        expected = (left.astype(np.float64) @ right.astype(np.float64)).astype(result.dtype).astype(np.float64)
        if wrong := np.count_nonzero(~(abs(result.astype(np.float64) - expected) <= _SLACK)):
            return f"a trial product in {right.dtype} had {wrong:,} wrong elements of {result.size:,}."
    return None


def _operands(left: DType, right: DType) -> tuple[Array, Array]:
    """Their products and the sums of those are exact in any order, so a single element in a wrong lane shows."""
    generator = np.random.default_rng(0)
    # Bytes need their top bit, and fp32 needs more digits than TF32 has.
    lowest, highest = {UINT8: (0, 255), FLOAT32: (-9999, 9999)}.get(left, (-3, 3))
    return (
        generator.integers(lowest, highest + 1, (_ROWS, _DEPTH)).astype(left.numpy),
        generator.integers(-3, 4, (_DEPTH, _COLUMNS)).astype(right.numpy),
    )


def _products(gpu: Gpu, unit: MatrixUnit, types: list[tuple[DType, DType]]) -> MappedArtifact:
    from tensorkiln import ops, pipeline
    from tensorkiln.graph import Graph, Network, Signature, Tensor, TensorType, building
    from tensorkiln.ops.quantized.matmul import IntegerMatMul

    inputs = [
        Signature(f"{side} {dtype}", TensorType(dtype, shape), shape)
        for pair in types
        for side, dtype, shape in zip(("left", "right"), pair, ((_ROWS, _DEPTH), (_DEPTH, _COLUMNS)), strict=True)
    ]
    graph = Graph(Tensor(each.type, name=each.name) for each in inputs)
    with building(graph, ("trial",)):
        pairs = zip(graph.inputs[::2], graph.inputs[1::2], strict=True)
        graph.outputs = [ops.apply(IntegerMatMul() if b.dtype is INT8 else ops.MatMul(), a, b) for a, b in pairs]
    outputs = [Signature(f"product {y.dtype}", y.type, (_ROWS, _COLUMNS)) for y in graph.outputs]
    # A file that was compiled for another device may hold TF32 products, so they are tried even where they are slow.
    # A device of one core gets large tiles, which show whether the driver grants all the local memory that they need.
    target = replace(gpu, matrix_unit=unit, has_fast_tf32=True, lanes=128).target(gpus.PRESENT)
    return MappedArtifact.in_memory(pipeline.build(Network(graph, inputs, outputs), CompileOptions([target])))
