"""The result of `kiln.quantize`: the QDQ model, and a report on each layer."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

import onnx
from onnx import checker, external_data_helper

from tensorkiln.errors import InputError
from tensorkiln.runtime.files.atomic import check_destination, replacing

#: The graph itself is left this much of what protobuf can hold.
_MAX_EMBEDDED_BYTES = checker.MAXIMUM_PROTOBUF - (64 << 20)
_MIN_EXTERNAL_BYTES = 1024


@dataclass(frozen=True)
class LayerReport:
    """What became of one convolution or matmul."""

    name: str
    op_type: str
    #: "int8" or "float".
    precision: str
    #: Why it is in float. Empty for a layer in int8.
    reason: str
    #: What int8 does to the layer's own output, in relative norm. None if it was never tried.
    error: float | None
    #: Its sensitivity: the error of the model's outputs with it alone in int8. None unless there was a search.
    harm: float | None
    #: Whether SmoothQuant was applied to its input.
    smoothed: bool


@dataclass(frozen=True)
class Quantization:
    """A quantised model, and an account of it."""

    model: onnx.ModelProto = field(repr=False)
    layers: tuple[LayerReport, ...] = field(repr=False)
    #: False if no layer could be put in int8 within the budget. `model` is then the float one.
    ok: bool
    message: str
    #: Each output's largest error on any validation sample.
    errors: dict[str, float]
    #: How far the metric fell, if there was one.
    drop: float | None
    #: The files that it was made from, which `save` does not write over.
    sources: tuple[Path, ...] = field(default=(), repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an ONNX file. If it would pass 2 GB, its weights go beside it, with `.data` added to the name."""
        file, model = Path(path), self.model
        check_destination(file, self.sources)
        try:
            if sum(len(tensor.raw_data) for tensor in model.graph.initializer) > _MAX_EMBEDDED_BYTES:
                check_destination(data := file.with_name(f"{file.name}.data"), self.sources)
                model = _with_weights_in(data, model)
            with replacing(file) as stream:
                stream.write(model.SerializeToString())
        except OSError as error:
            raise InputError(f"cannot write '{file}': {error.strerror}.") from None


def _with_weights_in(file: Path, whole: onnx.ModelProto) -> onnx.ModelProto:
    model = onnx.ModelProto()
    model.CopyFrom(whole)
    with replacing(file) as stream:
        for tensor in model.graph.initializer:
            if len(content := tensor.raw_data) >= _MIN_EXTERNAL_BYTES:
                external_data_helper.set_external_data(tensor, file.name, stream.tell(), len(content))
                stream.write(content)
                tensor.ClearField("raw_data")
    return model
