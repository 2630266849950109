"""Files that were quantised elsewhere."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.workloads import text, vision
from benchmarks.workloads.sources import cached, from_hub, from_pytorch


def resnet_path() -> Path:
    def quantize(file: Path) -> None:
        from onnxruntime import quantization

        batches = iter([vision.resnet_feeds(6, 224, 224)])

        class Photographs(quantization.CalibrationDataReader):
            def get_next(self):
                return next(batches, None)

        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            from_pytorch("resnet50"), file, Photographs(), per_channel=True, activation_type=unsigned
        )

    return cached("resnet50-qdq.onnx", quantize)


WORKLOADS = (
    replace(
        text.minilm(128),
        name="minilm-int8",
        description="MiniLM-L6's published int8 file, 128 tokens",
        path=partial(from_hub, text.MINILM, "onnx/model_quantized.onnx"),
        original=text.minilm(128).path,
    ),
    replace(
        vision.sized(
            "resnet50-qdq", "ResNet-50 from ONNX Runtime's quantiser", resnet_path, vision.resnet_feeds, *vision.BATCHES
        ),
        original=partial(from_pytorch, "resnet50"),
    ),
)
