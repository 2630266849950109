import gguf
import numpy as np
import pytest

from tensorkiln import ops
from tensorkiln.frontends.decoder.encoding import quantize_blocks
from tensorkiln.graph import Graph, building
from tensorkiln.ops.quantized.formats import FORMATS


def ggml_type(name):
    return gguf.GGMLQuantizationType[name.upper()]


# The `gguf` package has no decoder for q8_1. ONNX's is held against it in test_quantized.py.
@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"q8_1"}))
def test_decoders_agree_with_ggufs(name):
    format = FORMATS[name]
    assert (format.elements, format.size) == gguf.GGML_QUANT_SIZES[ggml_type(name)]
    data = np.random.default_rng(0).integers(0, 255, (7, 5 * format.size), np.uint8)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(format.decode(data), gguf.dequantize(data, ggml_type(name)))


def round_trip(matrix, name):
    with building(Graph()):
        return ops.value_of(quantize_blocks(ops.constant(matrix), FORMATS[name]).decode())


@pytest.mark.parametrize(
    ("name", "rival", "share"),
    [("q4_0", "q4_0", 0.92), ("iq4_nl", "q4_0", 0.8), ("q5_0", "q5_0", 1), ("q8_0", "q8_0", 1)],
)
def test_quantising_errs_less_than_ggufs(name, rival, share):
    matrix = np.random.default_rng(0).standard_t(8, (700, 96)).astype(np.float16)
    theirs = gguf.dequantize(gguf.quantize(matrix.astype(np.float32), ggml_type(rival)), ggml_type(rival))
    assert np.square(round_trip(matrix, name) - matrix).sum() <= share * np.square(theirs - matrix).sum()


@pytest.mark.parametrize("name", ["q4_0", "iq4_nl", "q8_0", "f16"])
def test_quantising_keeps_zeros_and_hides_no_nan(name):
    matrix = np.zeros((3, 32), np.float32)
    matrix[1, 5], matrix[2, 7] = np.nan, np.inf
    result = round_trip(matrix, name)
    assert not result[0].any()
    assert not np.isfinite(result[[1, 2], [5, 7]]).any()
