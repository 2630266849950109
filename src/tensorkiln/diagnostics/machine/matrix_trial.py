"""A test of a device's matrix unit (MMA or DPAS), before any model relies on it."""

from __future__ import annotations

import logging
import warnings
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tensorkiln import settings
from tensorkiln.dtypes import FLOAT16
from tensorkiln.errors import DeviceError
from tensorkiln.options import CompileOptions
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.runtime.cache.artifacts import compiler_identity
from tensorkiln.runtime.cache.folder import CacheFolder
from tensorkiln.runtime.failures import OutOfMemoryError
from tensorkiln.runtime.opencl.device import Device
from tensorkiln.runtime.opencl.runner import DeviceRunner
from tensorkiln.targets import gpus
from tensorkiln.targets.gpus import MatrixUnit

_log = logging.getLogger(__name__)

#: Several tiles each way, and a last one that is part empty.
_ROWS, _DEPTH, _COLUMNS = 136, 104, 120


def objection(device: Device, unit: MatrixUnit) -> str | None:
    """Why the unit cannot be used, or None. The cache remembers it, so that a warm start needs no compiler."""
    folder = CacheFolder(settings.cache_folder())
    subject = f"trial of {unit} on {device.identity}, {device.gpu}, by {compiler_identity()}"
    if (note := folder.notes.recall(subject)) is None:
        note = {"objection": _try(device, unit)}
        with suppress(OSError):
            folder.prepare()
            folder.notes.remember(subject, note)
        if note["objection"]:
            message = f"The matrix unit of {device} is left unused, so fp16 is slower than it might be"
            warnings.warn(f"{message}: {note['objection']}", RuntimeWarning, stacklevel=2)
    return str(note["objection"]) if note["objection"] else None


def _try(device: Device, unit: MatrixUnit) -> str | None:
    # These products and their sums are exact in any order, so a single element in a wrong lane shows.
    generator = np.random.default_rng(0)
    left, right = (
        generator.integers(-3, 4, shape).astype(np.float16) for shape in ((_ROWS, _DEPTH), (_DEPTH, _COLUMNS))
    )
    try:
        variant = _product(device, unit).variant(gpus.PRESENT)
        if variant.program["opencl"]["matrix_unit"] != unit:
            return "the kernels for it do not fit this device's limits."
        (result,) = DeviceRunner(variant, device, uses_cache=False, is_guarded=False).run([left, right])
    except OutOfMemoryError:
        raise
    except DeviceError as error:
        _log.info("The trial of the matrix unit failed: %s", error)
        return str(error).splitlines()[0]
    wrong = np.count_nonzero(result != left.astype(np.float32) @ right.astype(np.float32))
    return f"a trial product had {wrong:,} wrong elements of {result.size:,}." if wrong else None


def _product(device: Device, unit: MatrixUnit) -> MappedArtifact:
    from tensorkiln import ops, pipeline
    from tensorkiln.graph import Graph, Network, Signature, Tensor, TensorType, building

    shapes = {"left": (_ROWS, _DEPTH), "right": (_DEPTH, _COLUMNS)}
    inputs = [Signature(name, TensorType(FLOAT16, shape), shape) for name, shape in shapes.items()]
    graph = Graph(Tensor(each.type, name=each.name) for each in inputs)
    with building(graph, ("trial",)):
        graph.outputs = [ops.matmul(*graph.inputs)]
    network = Network(graph, inputs, [Signature("product", graph.outputs[0].type, (_ROWS, _COLUMNS))])
    target = replace(device.gpu, matrix_unit=unit).target(gpus.PRESENT)
    return MappedArtifact.in_memory(pipeline.build(network, CompileOptions([target])))
