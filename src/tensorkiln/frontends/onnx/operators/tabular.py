"""The preprocessing operators of `ai.onnx.ml`: scaling, imputing, encoding categories, and maps."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, FLOAT64, INT64, Array
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.onnx.control.string_operators import parsed
from tensorkiln.frontends.onnx.control.strings import MapSequence, MapValue, Text, with_shared_pools
from tensorkiln.frontends.onnx.node import SourceNode, require_rank
from tensorkiln.frontends.onnx.registry import MICROSOFT, converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.checks import as_length
from tensorkiln.ops.data_checks import asserted, in_range
from tensorkiln.ops.indexing import one_hot, scatter
from tensorkiln.ops.reduction import vector_norm
from tensorkiln.ops.special.lookup import lookup
from tensorkiln.ops.special.sort import equal_or_both_nan
from tensorkiln.ops.special.svm import squared_distances

ml_converter = partial(converter, domain="ai.onnx.ml")


def as_rows(x: Tensor) -> Tensor:
    """A vector of features is one row."""
    require_rank(x, "features", 1, 2)
    return x if x.rank == 2 else ops.unsqueeze(x, 0)


def one_column_of(node: SourceNode, **names: str) -> Array:
    """Whichever attribute is given, of those named as `ints`, `floats`, `strings` and `tensor`. Others may be empty."""
    readers: dict[str, Callable[[str], Array]]
    readers = {
        "ints": node.integer_array,
        "floats": node.float_array,
        "strings": node.string_array,
        "tensor": node.array,
    }
    columns = [readers[kind](name).ravel() for kind, name in names.items() if node.has(name)]
    if not columns or sum(len(column) > 0 for column in columns) > 1:
        raise ModelError(f"needs exactly one of the attributes {', '.join(map(repr, names.values()))}")
    return max(columns, key=len)


def as_numbers(node: SourceNode, keys: Array, x: Tensor | Text) -> tuple[Array, Tensor]:
    """Keys and what is looked up among them, with strings as their numbers in the model's vocabulary."""
    if isinstance(x, Text) != keys.dtype.hasobject:
        raise ModelError("looks up strings among numbers, or numbers among strings")
    return (node.edges.numbers_of(keys), node.edges.look_up(x)) if isinstance(x, Text) else (keys, x)


def _position_among(node: SourceNode, keys: Array, x: Tensor | Text, default: int) -> Tensor:
    keys, wanted = as_numbers(node, keys, x)
    return lookup(keys, np.arange(len(keys)), wanted, default)


@ml_converter("ArrayFeatureExtractor")
def extract_features(node: SourceNode, x: Tensor, features: Tensor) -> Tensor:
    x = x if x.rank > 1 else ops.reshape(x, [1, x.count])
    return ops.take(x, in_range(ops.reshape(features, [features.count]), "features", 0, x.shape[-1] - 1), -1)


@ml_converter("Binarizer")
def binarize(node: SourceNode, x: Tensor) -> Tensor:
    return ops.cast(ops.less(node.number("threshold", 0), x if x.dtype.is_float else ops.cast(x, FLOAT32)), x.dtype)


@ml_converter("Scaler")
def scale(node: SourceNode, x: Tensor) -> Tensor:
    x = x if x.dtype is FLOAT64 else ops.cast(x, FLOAT32)
    centered = ops.subtract(x, ops.constant(node.numbers("offset", [0]), x.dtype))
    return ops.cast(ops.multiply(centered, ops.constant(node.numbers("scale", [1]), x.dtype)), FLOAT32)


@ml_converter("Normalizer")
def normalize_rows(node: SourceNode, x: Tensor) -> Tensor:
    require_rank(x, "features", 1, 2)
    x, norm = ops.cast(x, FLOAT32), node.choice("norm", ("MAX", "L1", "L2"), "MAX")
    size = ops.reduce("maximum", x, [-1]) if norm == "MAX" else vector_norm(x, 1 if norm == "L1" else 2, [-1])
    return ops.divide(x, ops.select(ops.equal(size, 0), 1, size))


@ml_converter(
    "Imputer",
    ignorable=["replaced_value_float", "replaced_value_int64", "imputed_value_floats", "imputed_value_int64s"],
)
def impute(node: SourceNode, x: Tensor) -> Tensor:
    gap = node.number("replaced_value_float", 0) if x.dtype.is_float else node.integer("replaced_value_int64", 0)
    fillers = node.numbers("imputed_value_floats") if x.dtype.is_float else node.integers("imputed_value_int64s")
    return ops.select(equal_or_both_nan(x, ops.scalar(gap, x.dtype)), ops.constant(fillers, x.dtype), x)


def _translated(node: SourceNode, x: Tensor | Text, keys: Array, values: Array) -> Tensor | Text:
    if len(keys) != len(values):
        raise ModelError(f"has {len(keys)} keys for {len(values)} values")
    if node.has("default_tensor"):
        default = node.array("default_tensor").item()
    elif values.dtype.hasobject:
        default = node.text("default_string", "_Unused")
    else:
        default = node.number("default_float", -0.0) if values.dtype.kind == "f" else node.integer("default_int64", -1)
    if values.dtype.hasobject:
        return Text(_position_among(node, keys, x, len(keys)), node.edges.constant([*values, default]).pools)
    keys, wanted = as_numbers(node, keys, x)
    return lookup(keys, values, wanted, default)


_DEFAULTS = ["default_float", "default_int64", "default_string"]


@ml_converter("LabelEncoder", takes_strings=True, ignorable=_DEFAULTS)
def encode_labels(node: SourceNode, x: Tensor | Text) -> Tensor | Text:
    if node.has("classes_strings"):
        classes = node.string_array("classes_strings")
        return _either_way(node, x, classes, np.arange(len(classes)))
    keys, values = (
        one_column_of(node, ints=f"{x}_int64s", floats=f"{x}_floats", strings=f"{x}_strings", tensor=f"{x}_tensor")
        for x in ("keys", "values")
    )
    return _translated(node, x, keys, values)


@ml_converter("CategoryMapper", takes_strings=True, ignorable=_DEFAULTS)
def map_categories(node: SourceNode, x: Tensor | Text) -> Tensor | Text:
    return _either_way(node, x, node.string_array("cats_strings"), node.integer_array("cats_int64s"))


def _either_way(node: SourceNode, x: Tensor | Text, strings: Array, numbers: Array) -> Tensor | Text:
    return _translated(node, x, strings, numbers) if isinstance(x, Text) else _translated(node, x, numbers, strings)


@ml_converter("OneHotEncoder", takes_strings=True)
def encode_one_hot(node: SourceNode, x: Tensor | Text) -> Tensor:
    categories = one_column_of(node, ints="cats_int64s", strings="cats_strings")
    found = _position_among(node, categories, x if isinstance(x, Text) else ops.cast(x, INT64), -1)
    if not node.flag("zeros", True):
        found = asserted(found, ops.less_equal(0, found), "got a category that it does not know")
    return ops.cast(one_hot(ops.unsqueeze(found, found.rank), len(categories), found.rank), FLOAT32)


@ml_converter("FeatureVectorizer")
def join_features(node: SourceNode, first: Tensor, *rest: Tensor) -> Tensor:
    """Each input is cut or padded to its stated width."""
    if len(widths := node.integers("inputdimensions")) != 1 + len(rest):
        raise ModelError(f"has {len(widths)} widths for {1 + len(rest)} inputs")
    pieces = []
    for x, width in zip((first, *rest), widths, strict=True):
        rows = ops.reshape(x, [x.shape[0], sizes.product(x.shape[1:])]) if x.rank > 1 else as_rows(x)
        kept = sizes.minimum(rows.shape[1], as_length(width, "widths"))
        pieces.append(ops.pad(ops.cast(ops.narrow(rows, 1, 0, kept), FLOAT32), [0, 0], [0, width - kept], 0))
    return ops.concat(pieces, 1)


def _spread(node: SourceNode, values: Tensor | Text, positions: Tensor, width: int, blank: str) -> Tensor | Text:
    """A row with the values at their positions, and else zeros or blanks. The position `width` is nowhere."""
    if isinstance(values, Text):
        blanks, values = with_shared_pools([node.edges.constant([blank]), values])
        row = scatter(ops.broadcast_to(blanks.places, [width + 1]), [None], [positions], values.places)
        return Text(ops.unsqueeze(ops.narrow(row, 0, 0, width), 0), values.pools)
    row = scatter(ops.full([width + 1], 0, values.dtype), [None], [positions], values)
    return ops.unsqueeze(ops.narrow(row, 0, 0, width), 0)


@ml_converter("DictVectorizer", takes_strings=True)
def vectorize_map(node: SourceNode, x: MapValue) -> Tensor | Text:
    vocabulary = one_column_of(node, ints="int64_vocabulary", strings="string_vocabulary")
    return _spread(node, x.values, _position_among(node, vocabulary, x.keys, len(vocabulary)), len(vocabulary), "")


@ml_converter("CastMap", takes_strings=True, limits="Numbers are not cast to strings.", ignorable=["max_map"])
def cast_map(node: SourceNode, x: MapValue) -> Tensor | Text:
    keys, values = x.keys, x.values
    if not isinstance(keys, Tensor):
        raise ModelError("needs a map whose keys are integers")
    dtypes = {"TO_FLOAT": FLOAT32, "TO_INT64": INT64, "TO_STRING": None}
    if dtype := dtypes[node.choice("cast_to", dtypes, "TO_FLOAT")]:
        values = parsed(node, values, dtype) if isinstance(values, Text) else ops.cast(values, dtype)
    elif not isinstance(values, Text):
        raise UnsupportedError("casts numbers to strings, which is not supported")
    if node.choice("map_form", ("DENSE", "SPARSE"), "DENSE") == "SPARSE":
        as_length(width := node.integer("max_map", 1), "a max_map")
        return _spread(node, values, ops.minimum(in_range(keys, "keys", 0, 2**62), width), width, "0.f")
    return Text(as_rows(values.places), values.pools) if isinstance(values, Text) else as_rows(values)


@ml_converter("ZipMap")
def zip_with_labels(node: SourceNode, x: Tensor) -> MapSequence:
    labels, rows = one_column_of(node, ints="classlabels_int64s", strings="classlabels_strings"), as_rows(x)
    ops.require_equal(rows.shape[1], len(labels), "got {0} scores for {1} labels")
    # ONNX Runtime's maps are in the order of their keys.
    keys, columns = np.unique(labels, return_index=True)
    is_sorted = np.array_equal(keys, labels)
    return MapSequence(keys.tolist(), rows if is_sorted else ops.take(rows, ops.constant(columns), 1))


@converter("CDist", domain=MICROSOFT)
def distances(node: SourceNode, a: Tensor, b: Tensor) -> Tensor:
    require_rank(a, "A", 2)
    require_rank(b, "B", 2)
    ops.require_equal(a.shape[1], b.shape[1])
    metric, squares = node.choice("metric", ("sqeuclidean", "euclidean"), "sqeuclidean"), squared_distances(a, b)
    return ops.sqrt(squares) if metric == "euclidean" else squares
