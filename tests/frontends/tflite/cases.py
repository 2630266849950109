"""A file and its inputs for each form of each operator. The fuzzer damages these too."""

import struct
from typing import Any, NamedTuple

import numpy as np
from flatbuffers import flexbuffers

from tests.frontends.tflite.writer import RELU, RELU6, RELU_N1_TO_1, SAME, TANH, VALID, ints, new_model, normal, options


class Fed(NamedTuple):
    """An input of the model. Its first size is dynamic, unless it is `fixed`."""

    array: np.ndarray
    fixed: bool = False


class Case(NamedTuple):
    type: str
    #: A list is a constant of int32, and a tuple is the shape of a variable.
    operands: list[Any]
    table: Any = None
    outputs: tuple[str, ...] = ("float32",)
    #: The one operator of its region, which is subgraph 1, with its options. With no type, the region gives the update.
    region: tuple[str | None, Any] | None = None

    @property
    def inputs(self):
        return [each.array for each in self.operands if isinstance(each, Fed)]

    def graph(self):
        graph = new_model()

        def index(operand):
            if isinstance(operand, Fed):
                array = operand.array
                return graph.input(
                    array.dtype, array.shape if operand.fixed or not array.ndim else (-1, *array.shape[1:])
                )
            if isinstance(operand, tuple):
                return graph.tensor("float32", operand, isVariable=True)
            return np.array(operand, np.int32) if isinstance(operand, list | int) else operand

        if self.region:
            (type, table), inner = self.region, graph.another()
            a, b = inner.input(), inner.input()
            inner.gives(inner.add(type, [a, b], table) if type else b)
        # The interpreter infers every other shape.
        results = [graph.tensor(dtype, (1, 1, 1) if self.type == "STABLEHLO_GATHER" else ()) for dtype in self.outputs]
        graph.add(self.type, list(map(index, self.operands)), self.table, results)
        return graph.gives(*results)


def fed(*shape, seed=0):
    return Fed(normal(*shape, seed=seed))


def floats(*numbers):
    return np.array(numbers, np.float32)


def window(family, padding, stride, **fields):
    return options(family, padding=padding, strideH=stride[0], strideW=stride[1], **fields)


X, Y, IMAGE, CUBE = fed(3, 5), fed(1, 5, seed=1), fed(2, 7, 6, 4), fed(3, 4, 5)
POSITIVE, BOOLS, FLAGS = Fed(np.abs(X.array) + 0.1), Fed(X.array > 0), Fed(Y.array > 0)
WHOLE, DIVISORS = Fed((X.array * 20).astype(np.int32)), Fed(ints(3, -3, 7, -1, 2)[None])
BOOL, INT, LONG = ("bool",), ("int32",), ("int64",)
HALF = np.float32(0.5)

_UNARY = "ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOGISTIC LOG_SOFTMAX NEG RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND SIGN"
_COMPARISONS = "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL"
ARITHMETIC = [
    *(Case(type, [Fed(X.array * 4)]) for type in f"{_UNARY} SIN SQUARE TANH ZEROS_LIKE".split()),
    *(Case(type, [POSITIVE]) for type in ("LOG", "SQRT", "RSQRT")),
    *(Case(type, [X, Y]) for type in ("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "FLOOR_DIV", "FLOOR_MOD", "PRELU")),
    *(Case(type, [WHOLE, DIVISORS], outputs=INT) for type in ("FLOOR_DIV", "FLOOR_MOD", "BITWISE_XOR", "RIGHT_SHIFT")),
    *(Case(type, [Fed(X.array.round()), Fed(Y.array.round())], outputs=BOOL) for type in _COMPARISONS.split()),
    *(Case(type, [BOOLS, FLAGS], outputs=BOOL) for type in ("LOGICAL_AND", "LOGICAL_OR")),
    Case("LOGICAL_NOT", [BOOLS], outputs=BOOL),
    Case("POW", [POSITIVE, Y]),
    Case("ATAN2", [X, fed(3, 5, seed=2)]),
    Case("ADD", [X, Y], options("Add", fusedActivationFunction=RELU)),
    Case("SUB", [X, Y], options("Sub", fusedActivationFunction=RELU_N1_TO_1)),
    Case("MUL", [X, floats(9)], options("Mul", fusedActivationFunction=RELU6)),
    Case("DIV", [X, Y], options("Div")),
    Case("DIV", [WHOLE, DIVISORS], options("Div"), INT),
    Case("ADD_N", [X, POSITIVE, X]),
    *(Case("GELU", [X], options("Gelu", approximate=flag)) for flag in (False, True)),
    Case("LEAKY_RELU", [X], options("LeakyRelu", alpha=1.5)),
    Case("SOFTMAX", [X], options("Softmax", beta=0.7)),
    Case("SELECT", [Fed(np.array([True, False, True])), X, POSITIVE]),
    Case("SELECT_V2", [FLAGS, X, HALF]),
    Case("CAST", [Fed(X.array * 9)], outputs=INT),
    Case("BITCAST", [X], outputs=INT),
    Case("BUCKETIZE", [Fed(X.array.round())], options("Bucketize", boundaries=floats(-1, 0, 0.5)), INT),
    Case("FAKE_QUANT", [X], options("FakeQuant", min=-0.9, max=1.3, numBits=4)),
    *(Case(type, [CUBE, [-1, 0, 2]], options("Reducer")) for type in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")),
    Case("REDUCE_PROD", [CUBE, 1], options("Reducer", keepDims=True)),
    *(Case(type, [BOOLS, 0], options("Reducer"), BOOL) for type in ("REDUCE_ANY", "REDUCE_ALL")),
    Case("ARG_MAX", [CUBE, 1], options("ArgMax", outputType=2), INT),
    Case("ARG_MIN", [CUBE, [-1]], options("ArgMin", outputType=4), LONG),
    Case("TOPK_V2", [CUBE, 2], outputs=("float32", "int32")),
    Case("UNIQUE", [Fed(floats(3, 1, 3, 2, 1))], options("Unique"), ("float32", "int32")),
    Case("CUMSUM", [CUBE, -2], options("Cumsum", exclusive=True, reverse=True)),
]

_DILATED = {"dilationHFactor": 2, "dilationWFactor": 1, "fusedActivationFunction": RELU6}
_VOLUME = options("Conv3D", strideD=2, strideH=1, strideW=2)
LAYERS = [
    Case("FULLY_CONNECTED", [CUBE, normal(7, 5), normal(7)], options("FullyConnected", keepNumDims=True)),
    Case("FULLY_CONNECTED", [CUBE, normal(7, 5), None], options("FullyConnected", fusedActivationFunction=RELU)),
    Case("FULLY_CONNECTED", [CUBE, normal(7, 10), normal(7)], options("FullyConnected")),
    Case("BATCH_MATMUL", [CUBE, fed(1, 6, 4)], options("BatchMatMul", adjX=True, adjY=True)),
    Case("CONV_2D", [IMAGE, normal(5, 3, 2, 4), normal(5)], window("Conv2D", SAME, (2, 3))),
    Case("CONV_2D", [IMAGE, normal(6, 3, 2, 2), normal(6)], window("Conv2D", VALID, (1, 1), **_DILATED)),
    Case(
        "DEPTHWISE_CONV_2D", [IMAGE, normal(1, 3, 3, 8), normal(8)], window("DepthwiseConv2D", SAME, (1, 2), **_DILATED)
    ),
    Case("CONV_3D", [fed(2, 5, 4, 6, 3), normal(2, 3, 3, 3, 4), normal(4)], _VOLUME),
    Case("CONV_3D_TRANSPOSE", [[1, 5, 4, 6, 2], normal(2, 3, 3, 2, 4), fed(1, 3, 4, 3, 4), normal(2)], _VOLUME),
    Case(
        "TRANSPOSE_CONV", [[2, 13, 12, 5], normal(5, 3, 4, 4), IMAGE, normal(5)], window("TransposeConv", SAME, (2, 2))
    ),
    Case("TRANSPOSE_CONV", [[2, 16, 8, 5], normal(5, 3, 3, 4), IMAGE], window("TransposeConv", VALID, (2, 1))),
    *(
        Case(type, [IMAGE], window("Pool2D", padding, (2, 1), filterHeight=3, filterWidth=2))
        for type, padding in (("MAX_POOL_2D", SAME), ("AVERAGE_POOL_2D", SAME), ("L2_POOL_2D", VALID))
    ),
    *(
        Case(type, [IMAGE, [11, 4]], options(family, alignCorners=corners, halfPixelCenters=centers))
        for type, family in (
            ("RESIZE_BILINEAR", "ResizeBilinear"),
            ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
        )
        for corners, centers in ((False, False), (True, False), (False, True))
    ),
    Case("DEPTH_TO_SPACE", [fed(2, 3, 2, 8)], options("DepthToSpace", blockSize=2)),
    Case("SPACE_TO_DEPTH", [fed(2, 4, 6, 3)], options("SpaceToDepth", blockSize=2)),
    Case("L2_NORMALIZATION", [Fed(X.array * floats(1, 0, 1e-9)[:, None])], options("L2Norm")),
    Case(
        "LOCAL_RESPONSE_NORMALIZATION",
        [IMAGE],
        options("LocalResponseNormalization", radius=1, bias=2, alpha=0.3, beta=0.6),
    ),
]


def sliced(begin, end, strides, **masks):
    return Case("STRIDED_SLICE", [CUBE, begin, end, strides], options("StridedSlice", **masks))


SHAPES = [
    Case("SHAPE", [CUBE], options("Shape", outType=4), LONG),
    Case("RANK", [CUBE], outputs=INT),
    Case("RESHAPE", [CUBE, [2, -1, 5]]),
    Case("RESHAPE", [CUBE], options("Reshape", newShape=[-1, 10])),
    Case("RESHAPE", [CUBE, Fed(ints(-1, 6), fixed=True)]),
    *(Case("SQUEEZE", [fed(3, 1, 4, 1)], options("Squeeze", squeezeDims=axes)) for axes in ([], [-1])),
    Case("EXPAND_DIMS", [X, -2]),
    Case("TRANSPOSE", [CUBE, [2, 0, 1]]),
    Case("REVERSE_V2", [CUBE, [0, 1]]),
    Case("BROADCAST_TO", [Y, [2, 3, 5]]),
    Case("BROADCAST_ARGS", [Fed(ints(3, 1), fixed=True), [2, 1, 4]], outputs=INT),
    Case("TILE", [X, [2, 3]]),
    Case("FILL", [Fed(ints(2, 3), fixed=True), HALF]),
    Case("RANGE", [Fed(np.array(9, np.int32)), -2, -3], outputs=INT),
    Case("CONCATENATION", [X, Y], options("Concatenation", axis=-2)),
    Case("PACK", [X, POSITIVE], options("Pack", valuesCount=2, axis=-1)),
    Case("UNPACK", [CUBE], options("Unpack", num=4, axis=1), ("float32",) * 4),
    Case("SPLIT", [1, CUBE], options("Split", numSplits=2), ("float32",) * 2),
    Case("SPLIT_V", [CUBE, [1, -1, 2], -1], options("SplitV", numSplits=3), ("float32",) * 3),
    Case("SLICE", [CUBE, [1, 0, 2], [-1, 3, 2]]),
    Case("SLICE", [CUBE, Fed(ints(1, 0, 2), fixed=True), Fed(ints(-1, 3, 2), fixed=True)]),
    sliced([1, -1, 9], [9, 0, -9], [1, -2, -1]),
    sliced([1, 1, 1], [2, 2, 2], [1, -1, -2], beginMask=3, endMask=6),
    sliced([-1, 0, 0, 1], [0, 0, 0, 3], [1, 1, 1, 1], shrinkAxisMask=1, ellipsisMask=2, newAxisMask=4),
    sliced([1, 1, 2], [1, 2, 2], [1, 1, 1], offset=True),
    Case("PAD", [X, [[1, 0], [2, 3]]]),
    Case("PADV2", [X, [[1, 0], [2, 3]], HALF]),
    *(Case("MIRROR_PAD", [X, [[1, 0], [2, 3]]], options("MirrorPad", mode=mode)) for mode in (0, 1)),
    Case("SPACE_TO_BATCH_ND", [IMAGE, [2, 3], [[0, 1], [2, 1]]]),
    Case("BATCH_TO_SPACE_ND", [fed(12, 2, 3, 2), [2, 3], [[0, 1], [2, 1]]]),
]

INDEXING = [
    Case("GATHER", [CUBE, Fed(ints(3, 0, 3)[None])], options("Gather", axis=1)),
    Case("GATHER", [CUBE, 2], options("Gather", axis=0)),
    Case("GATHER", [CUBE, Fed(ints(4, 0, 1, 1, 2, 3).reshape(3, 2))], options("Gather", axis=2, batchDims=1)),
    Case("EMBEDDING_LOOKUP", [Fed(ints(2, 0, 2)), normal(3, 4)]),
    Case("GATHER_ND", [CUBE, [[2, 1], [0, 3]]]),
    Case("SCATTER_ND", [[[3], [0], [3]], X, [4, 5]]),
    Case("SPARSE_TO_DENSE", [Fed(ints(0, 2, 5)), [7], HALF, np.float32(-1)], options("SparseToDense")),
    *(Case("DYNAMIC_UPDATE_SLICE", [CUBE, fed(2, 4, 2), Fed(ints(*at), True)]) for at in ([1, 0, 2], [5, 1, -4])),
    Case("SEGMENT_SUM", [X, Fed(ints(0, 1, 1))]),
    *(Case(f"UNSORTED_SEGMENT_{name}", [CUBE, Fed(ints(2, -1, 2)), 3]) for name in ("SUM", "PROD", "MAX", "MIN")),
    Case("ONE_HOT", [Fed(ints(2, -1, 0, 9)), 3, HALF, np.float32(-1)], options("OneHot", axis=0)),
    Case("WHERE", [BOOLS], outputs=LONG),
    Case("REVERSE_SEQUENCE", [CUBE, Fed(ints(4, 1, 3))], options("ReverseSequence", seqDim=1, batchDim=0)),
    Case("MATRIX_DIAG", [X]),
    Case("MATRIX_SET_DIAG", [fed(3, 5, 4), fed(3, 4)]),
]


def lstm_weights(seed, *, plain=True):
    """For 5 inputs and 6 cells. The other form has coupled gates, peepholes and a projection to 4."""

    def gates(*shape):
        return [normal(*shape, seed=seed + gate) / 2 if gate or plain else None for gate in range(4)]

    peepholes = [None] * 3 if plain else [None, normal(6, seed=8), normal(6, seed=9)]
    projection = [None, None] if plain else [normal(4, 6), normal(4)]
    return [*gates(6, 5), *gates(6, 6 if plain else 4), *peepholes, *gates(6), *projection]


def rnn_weights(seed):
    return [normal(6, 5, seed=seed), normal(6, 6, seed=seed) / 3, normal(6, seed=seed)]


_TANH, _NORMS = {"fusedActivationFunction": TANH}, [None, *(normal(6, seed=seed) for seed in (20, 21, 22))]
SEQUENCE = Fed(CUBE.array, fixed=True)
RECURRENT = [
    Case("LSTM", [Fed(X.array, fixed=True), *lstm_weights(0), (3, 6), (3, 6)], options("LSTM", **_TANH)),
    Case(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        [SEQUENCE, *lstm_weights(0), (3, 6), (3, 6), *[None] * 4],
        options("UnidirectionalSequenceLSTM", **_TANH),
    ),
    Case(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        [CUBE, *lstm_weights(0, plain=False), (4, 4), (4, 6), *_NORMS],
        options("UnidirectionalSequenceLSTM", timeMajor=True, cellClip=0.8, projClip=1.5, **_TANH),
    ),
    Case(
        "BIDIRECTIONAL_SEQUENCE_LSTM",
        [CUBE, *lstm_weights(0), *lstm_weights(4), *[(4, 6)] * 4, *[None] * 9],
        options("BidirectionalSequenceLSTM", mergeOutputs=True, **_TANH),
    ),
    Case("UNIDIRECTIONAL_SEQUENCE_RNN", [SEQUENCE, *rnn_weights(0), (3, 6)], options("SequenceRNN", **_TANH)),
    Case(
        "BIDIRECTIONAL_SEQUENCE_RNN",
        [SEQUENCE, *rnn_weights(0), (3, 6), *rnn_weights(1), (3, 6), None, None, None],
        options("BidirectionalSequenceRNN", **_TANH),
        ("float32",) * 2,
    ),
]


def detector(**fields):
    fields |= {"max_detections": 12, "num_classes": 3, "nms_iou_threshold": 0.3, "detections_per_class": 5}
    fields |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    anchors = np.abs(normal(30, 4)) / 2 + floats(0, 0, 0.3, 0.3)
    operands = [Fed(normal(1, 30, 4, seed=seed), fixed=True) for seed in (1, 2)]
    return Case(
        "TFLite_Detection_PostProcess", [*operands, anchors], bytes(flexbuffers.Dumps(fields)), ("float32",) * 4
    )


_NMS = [fed(20, 4), fed(20), 15, np.float32(0.2), np.float32(-0.3)]
DETECTION = [
    Case("NON_MAX_SUPPRESSION_V4", _NMS, outputs=("int32", "int32")),
    Case("NON_MAX_SUPPRESSION_V5", [*_NMS, np.float32(0)], outputs=("int32", "float32", "int32")),
    detector(max_classes_per_detection=1, nms_score_threshold=-9.0),
    detector(max_classes_per_detection=2, nms_score_threshold=-9.0),
    detector(max_classes_per_detection=1, nms_score_threshold=0.0, use_regular_nms=True),
    detector(max_classes_per_detection=1, nms_score_threshold=1.3, use_regular_nms=True),
]

_ROWS = {
    "indexVectorDim": 1,
    "updateComputationSubgraphIndex": 1,
    "updateWindowDims": [1, 2],
    "insertedWindowDims": [0],
}
_WINDOW = {
    "windowDimensions": [1, 2, 3],
    "windowStrides": [1, 2, 1],
    "windowDilations": [1, 1, 2],
    "bodySubgraphIndex": 1,
}
STABLEHLO = [
    Case("DILATE", [X, [2, 3], HALF]),
    Case(
        "STABLEHLO_PAD",
        [X, HALF],
        options("StablehloPad", edgePaddingLow=[1, -1], edgePaddingHigh=[0, 2], interiorPadding=[0, 2]),
    ),
    Case(
        "STABLEHLO_GATHER",
        [CUBE, Fed(ints(2, 1, 0, 3).reshape(2, 2))],
        options(
            "StablehloGather",
            offsetDims=[1, 2],
            collapsedSliceDims=[0],
            startIndexMap=[0, 2],
            indexVectorDim=1,
            sliceSizes=[1, 3, 2],
        ),
    ),
    *(
        Case(
            "STABLEHLO_SCATTER",
            [CUBE, [[2, 1], [0, 3]], fed(2, 4, 2)],
            options("StablehloScatter", scatterDimsToOperandDims=[0, 2], **_ROWS),
            region=(type, None),
        )
        for type in (None, "STABLEHLO_ADD")
    ),
    *(
        Case(
            "STABLEHLO_REDUCE_WINDOW",
            [CUBE, HALF],
            options("StablehloReduceWindow", baseDilations=[1, 1, 2], padding=[0, 0, 1, 0, 2, 1], **_WINDOW),
            region=(type, None),
        )
        for type in ("STABLEHLO_MAXIMUM", "STABLEHLO_ADD")
    ),
]
#: The interpreter has no kernel for it.
SORT = Case(
    "STABLEHLO_SORT",
    [CUBE, fed(3, 4, 5, seed=1)],
    options("StablehloSort", dimension=1, comparatorSubgraphIndex=1),
    ("float32",) * 2,
    ("STABLEHLO_COMPARE", options("StablehloCompare", comparisonDirection=3)),
)
#: The interpreter's own kernels do not know it.
MEDIAPIPE = Case("Convolution2DTransposeBias", [IMAGE, normal(3, 2, 2, 4), normal(3)], struct.pack("<3i", 1, 2, 2))

CASES = [*ARITHMETIC, *LAYERS, *SHAPES, *INDEXING, *RECURRENT, *DETECTION, *STABLEHLO]
