"""The layers of neural networks: pools, norms, convolutions, resampling, attention and recurrence."""

import numpy as np

from benchmarks.operators.form import Form, const, drawn, integers, normal, pixels, uniform, weight

_MAP, _TOKENS = "1? 64 56? 56?", "1? 128? 768"
_HALVING = {"kernel_shape": [2, 2], "strides": [2, 2]}
_REGIONS = drawn("300? 4", lambda generator, shape: np.sort(generator.uniform(0, 49, shape)))
_NUMBERED_REGIONS = drawn("100? 5", lambda generator, shape: np.sort(generator.uniform(0, 49, shape)) * [0, 1, 1, 1, 1])
_BINS = {"output_height": 7, "output_width": 7}

POOLS = (
    Form("MaxPool", normal("1? 64 112? 112?"), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    Form("MaxPool", normal("1 128 56 56"), **_HALVING),
    Form("MaxPool", normal("1 256 20 20"), kernel_shape=[5, 5], pads=[2] * 4),
    Form("MaxPool", normal("1? 1? 500? 512?"), kernel_shape=[9, 9], pads=[4] * 4),
    Form("MaxPool", normal("1 1 200000"), kernel_shape=[101]),
    Form("MaxPool", normal("1? 64 8000?"), kernel_shape=[3], strides=[3]),
    Form("MaxPool", normal("1 16 16 56 56"), kernel_shape=[2, 2, 2], strides=[2, 2, 2]),
    Form("MaxPool", pixels("1? 32 112? 112?"), **_HALVING),
    Form("MaxPool", normal("1 32 112 112"), outputs=2, **_HALVING),
    Form("MaxPool", normal("32 100 60 1"), kernel_shape=[60, 1]),
    Form("AveragePool", normal("1? 192 35? 35?"), kernel_shape=[3, 3], pads=[1] * 4),
    Form("AveragePool", normal("1 128 56 56"), **_HALVING),
    Form("AveragePool", normal("1 3 256 256"), kernel_shape=[11, 11], pads=[5] * 4, count_include_pad=1),
    Form("AveragePool", normal("1? 256 60? 60?"), kernel_shape=[20, 20], strides=[20, 20]),
    Form("AveragePool", normal("32? 7 720?"), kernel_shape=[25]),
    Form("LpPool", normal("1 32 64 64"), kernel_shape=[3, 3]),
    Form("GlobalAveragePool", normal("1 2048 7 7")),
    Form("GlobalAveragePool", normal("1? 32 112? 112?")),
    Form("GlobalAveragePool", normal("8? 1280? 4? 4?")),
    Form("GlobalMaxPool", normal("1? 512 14? 14?")),
    Form("GlobalLpPool", normal("1 256 28 28")),
    Form("LRN", normal("1 96 55 55"), size=5),
)

NORMS = (
    Form("Softmax", normal("1 150000")),
    Form("Softmax", normal("1? 12 128? 128?")),
    Form("Softmax", normal("8 1500 1500")),
    Form("Softmax", normal("1? 1000")),
    Form("Softmax", normal("100000? 2")),
    Form("Softmax", normal("1? 21 128? 128?"), axis=1),
    Form("Softmax", normal("1 8400 4 16")),
    Form("Softmax", normal("256 512", np.float64)),
    Form("LogSoftmax", normal("100? 5000")),
    Form("LayerNormalization", normal(_TOKENS), weight("768"), weight("768")),
    Form("LayerNormalization", normal("1 3136 96"), weight("96"), weight("96")),
    Form("LayerNormalization", normal("20000? 10"), weight("10"), weight("10")),
    Form("LayerNormalization", normal("128 768", np.float16), weight("768", np.float16), tolerance=2e-3),
    Form("RMSNormalization", normal("1? 1? 4096"), weight("4096"), opset=23),
    Form("InstanceNormalization", normal("1? 32 128? 128?"), weight("32"), weight("32")),
    Form("GroupNormalization", normal("1? 320 32? 32?"), weight("320"), weight("320"), num_groups=32),
    Form("BatchNormalization", normal(_MAP), *[const(uniform("64"))] * 4),
    Form("BatchNormalization", normal("4096? 20"), *[const(uniform("20"))] * 4),
    Form("MeanVarianceNormalization", normal("4 32 56 56")),
    Form("LpNormalization", normal("1000? 384")),
    Form("ms.SkipLayerNormalization", normal(_TOKENS), normal(_TOKENS), weight("768"), weight("768")),
    Form("SoftmaxCrossEntropyLoss", normal("256? 1000"), integers("256?", 1000)),
    Form("NegativeLogLikelihoodLoss", uniform("4 21 64 64"), integers("4 64 64", 21)),
    Form("Dropout", normal(_TOKENS)),
)

CONVOLUTIONS = (
    Form("Conv", normal(_MAP), weight("64 64 3 3"), pads=[1] * 4),
    Form("Conv", normal("1 3 224 224"), weight("32 3 3 3"), strides=[2, 2], pads=[1] * 4),
    Form("Conv", normal("1? 1 512? 512?"), weight("1 1 5 5"), pads=[2] * 4),
    Form("Conv", normal("1 128 28 28"), weight("128 4 3 3"), group=32, pads=[1] * 4),
    Form("Conv", normal("1? 104 56? 56?"), weight("104 8 3 3"), group=13, strides=[2, 2], pads=[1] * 4),
    Form("Conv", normal("1? 256 500?"), weight("256 1 31"), group=256, pads=[15, 15]),
    Form("Conv", normal("1 8 16 32 32"), weight("16 8 3 3 3"), pads=[1] * 6),
    Form("ConvTranspose", normal("1? 64? 80? 32?"), weight("64 1 4 4"), strides=[2, 2], pads=[1] * 4, group=64),
    Form("ConvTranspose", normal("1 128 28 28"), weight("128 64 2 2"), strides=[2, 2]),
    Form("ConvTranspose", normal("1? 64 32? 32?"), weight("64 32 3 3"), strides=[2, 2], pads=[1] * 4),
    Form("ConvTranspose", normal("1? 128 200?"), weight("128 64 16"), strides=[8], pads=[4, 4]),
    Form("DeformConv", normal("1 32 32 32"), weight("32 32 3 3"), normal("1 18 32 32"), pads=[1] * 4),
    Form("ConvInteger", pixels("1 32 28 28"), const(pixels("32 32 3 3")), np.uint8(128), pads=[1] * 4),
    Form("MatMulInteger", pixels("128? 512"), const(integers("512 512", 63, np.int8)), np.uint8(128)),
)

RESAMPLING = (
    Form("Resize", normal("1? 128 40? 40?"), None, [1.0, 1.0, 2.0, 2.0], mode="nearest"),
    Form("Resize", normal("1 3 480 640"), None, None, [1, 3, 224, 224], mode="nearest"),
    Form("Resize", normal("1? 3? 200? 300?"), None, [1.0, 1.0, 1.5, 1.5], mode="nearest"),
    Form("Resize", normal("1? 64? 40? 40?"), None, None, [1, 64, 80, 80], mode="nearest"),
    Form("Resize", pixels("1? 240? 320? 3"), None, [1.0, 2.0, 2.0, 1.0], mode="nearest"),
    Form("Resize", normal("1? 21 64? 64?"), None, [1.0, 1.0, 4.0, 4.0], mode="linear"),
    Form("Resize", normal("1? 3 720? 1280?"), None, None, [1, 3, 224, 224], mode="linear"),
    Form("Resize", pixels("1 480 640 3"), None, None, [1, 320, 320, 3], mode="linear", tolerance=1e-2),
    Form("Resize", normal("1 3 128 128"), None, [1.0, 1.0, 2.0, 2.0], mode="cubic"),
    Form("Resize", normal("1 3 480 640"), None, None, [1, 3, 224, 224], mode="linear", antialias=1, tolerance=1e-1),
    Form("Resize", normal("1 8 16 32 32"), None, [1.0, 1.0, 2.0, 2.0, 2.0], mode="linear"),
    Form("GridSample", normal("1? 3 256? 256?"), uniform("1? 256? 256? 2", -1, 1)),
    Form("GridSample", normal("8 32 40 40"), uniform("8 300 4 2", -1, 1)),
    Form("GridSample", normal("1 16 64 64"), uniform("1 64 64 2", -1, 1), mode="nearest", padding_mode="border"),
    Form("AffineGrid", normal("4 2 3"), [4, 3, 224, 224]),
    Form("RoiAlign", normal("1 256 50 50"), _REGIONS, integers("300?", 1), sampling_ratio=0, **_BINS),
    Form("RoiAlign", normal("1 256 50 50"), _REGIONS, integers("300?", 1), sampling_ratio=2, **_BINS),
    Form("MaxRoiPool", normal("1 64 50 50"), _NUMBERED_REGIONS, pooled_shape=[7, 7]),
)

SEQUENCES = (
    Form("Attention", *[normal("1? 12 128? 64")] * 3, is_causal=1, opset=23),
    Form("ms.MultiHeadAttention", normal("1? 1? 512"), *[normal("1? 500? 512")] * 2, num_heads=8),
    Form("RotaryEmbedding", normal("1? 16 256? 64"), *[normal("1? 256? 32")] * 2, opset=23),
    Form("RotaryEmbedding", normal("1 16 256 64"), *[normal("1 256 32")] * 2, interleaved=1, opset=23),
    Form("LSTM", normal("100? 1? 128"), weight("1 512 128"), weight("1 512 128"), hidden_size=128),
    Form("GRU", normal("50 8 64"), weight("2 192 64"), weight("2 192 64"), hidden_size=64, direction="bidirectional"),
    Form("RNN", normal("200? 1 32"), weight("1 32 32"), weight("1 32 32"), hidden_size=32),
)

FORMS = (*POOLS, *NORMS, *CONVOLUTIONS, *RESAMPLING, *SEQUENCES)
