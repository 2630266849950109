"""Non-maximum suppression, and the post-processing of SSD detectors. Results have fixed sizes, and end in zeros."""

from __future__ import annotations

from typing import Any

from flatbuffers import flexbuffers

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, INT32
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.operands import as_scalar, require_rank
from tensorkiln.frontends.tflite.node import SourceNode, sizes_from
from tensorkiln.frontends.tflite.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.checks import as_length
from tensorkiln.ops.shapes import split
from tensorkiln.ops.special.nms import NonMaxSuppression
from tensorkiln.ops.special.sort import sort
from tensorkiln.sizes import Size

_DEFAULTS = {"use_regular_nms": False, "detections_per_class": 100}
_NUMBERS = ("max_detections", "max_classes_per_detection", "num_classes", "nms_score_threshold", "nms_iou_threshold")
_SCALES = ("y_scale", "x_scale", "h_scale", "w_scale")


def _survivors(boxes: Tensor, scores: Tensor, eligible: Tensor, overlap: Tensor, limit: Size) -> Tensor:
    """For each row of `[classes, boxes]` scores, the numbers of the boxes that stay, best first, and then -1s."""
    batched = (ops.unsqueeze(x, 0) for x in (boxes, scores, eligible))
    return ops.squeeze(ops.apply(NonMaxSuppression(limit), *batched, overlap), 0)


def _rows(table: Tensor, chosen: Tensor) -> Tensor:
    """Row -1 is zeros."""
    return ops.take(ops.pad_axis(table, 0, 0, 1), chosen, 0)


def _count(chosen: Tensor) -> Tensor:
    return ops.reduce("add", ops.cast(ops.less_equal(0, chosen), INT32), [0])


@converter("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def non_max_suppression(
    node: SourceNode,
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor,
    overlap: Tensor,
    threshold: Tensor,
    sigma: Tensor | None = None,
) -> list[Tensor]:
    if sigma is not None and ops.number_in(sigma) != 0:
        raise UnsupportedError("is soft NMS, which is not supported")
    require_rank(scores, "scores", 1)
    boxes, row = ops.with_shape(boxes, [scores.count, 4]), ops.unsqueeze(scores, 0)
    first, second = (ops.narrow(boxes, 1, start, 2) for start in (0, 2))
    corners = ops.concat([ops.minimum(first, second), ops.maximum(first, second)], 1)
    count = as_length(sizes_from(limit, "its limit", 1)[0], "a limit")
    eligible = ops.less(as_scalar(threshold, "score_threshold"), row)
    chosen = ops.squeeze(_survivors(corners, row, eligible, as_scalar(overlap, "iou_threshold"), count), 0)
    kept_scores = [_rows(scores, chosen)] if sigma else []
    return [ops.cast(ops.maximum(chosen, 0), INT32), *kept_scores, ops.squeeze(_count(chosen), 0)]


@converter("TFLite_Detection_PostProcess")
def detect(node: SourceNode, encodings: Tensor, scores: Tensor, anchors: Tensor) -> list[Tensor]:
    """Gives the boxes, classes and scores of one image's detections, and their number."""
    options = _options(node)
    require_rank(encodings, "box encodings", 3)
    require_rank(scores, "scores", 3)
    ops.require_equal(encodings.shape[0], 1, "takes one image, but got {0}")
    count, classes, limit = encodings.shape[1], options["num_classes"], options["max_detections"]
    background = as_length(scores.shape[2] - classes, "a number of background classes")
    scores = ops.narrow(ops.squeeze(ops.with_shape(scores, [1, count, scores.shape[2]]), 0), 1, background, classes)
    boxes = _decoded(ops.index_axis(encodings, 0, 0), ops.with_shape(anchors, [count, 4]), options)

    def survivors(rows: Tensor, limit: Size) -> Tensor:
        eligible = ops.less_equal(options["nms_score_threshold"], rows)
        return _survivors(boxes, rows, eligible, ops.scalar(options["nms_iou_threshold"], FLOAT32), limit)

    if options["use_regular_nms"]:
        # Each class is suppressed alone, and the best of all stay.
        rows, each = ops.transpose(scores, (1, 0)), sizes.minimum(options["detections_per_class"], limit)
        table = survivors(rows, each)
        padded = ops.pad_axis(rows, 1, 0, 1, FLOAT32.lowest)
        found = ops.reshape(ops.gather(padded, [0, None], [table], table.shape), [table.count])
        best, places = sort(ops.pad_axis(found, 0, 0, limit, FLOAT32.lowest), 0, limit, is_descending=True)
        chosen = ops.take(ops.pad_axis(ops.reshape(table, [table.count]), 0, 0, limit, -1), places, 0)
        labels, best = (ops.select(ops.less(chosen, 0), 0, y) for y in (ops.divide(places, each), best))
        results = [_rows(boxes, chosen), labels, best]
    else:
        # A box competes with its best class, and is listed for each of its best few.
        each = min(options["max_classes_per_detection"], classes)
        chosen = ops.squeeze(survivors(ops.transpose(ops.reduce("maximum", scores, [1]), (1, 0)), limit), 0)
        best, labels = sort(_rows(scores, chosen), 1, each, is_descending=True)
        labels = ops.select(ops.unsqueeze(ops.less(chosen, 0), 1), 0, labels)
        repeated = ops.broadcast_to(ops.unsqueeze(_rows(boxes, chosen), 1), [limit, each, 4])
        results = [ops.reshape(y, [limit * each, *y.shape[2:]]) for y in (repeated, labels, best)]
    return [*(ops.unsqueeze(ops.cast(y, FLOAT32), 0) for y in results), ops.cast(_count(chosen), FLOAT32)]


def _options(node: SourceNode) -> dict[str, Any]:
    """Only the known keys are read, and only as numbers: a damaged FlexBuffer can nest without end."""
    entries = flexbuffers.GetRoot(bytes(node.operation.options)).AsMap
    options: dict[str, Any] = dict(_DEFAULTS)
    for key in (*_DEFAULTS, *_NUMBERS, *_SCALES):
        try:
            options[key] = entries[key].AsFloat if key.endswith(("threshold", "scale")) else entries[key].AsInt
        except KeyError:
            if key not in options:
                raise ModelError(f"lacks the option '{key}'") from None
    if min(options[key] for key in (*_NUMBERS[:3], "detections_per_class")) < 1:
        raise ModelError(f"needs positive numbers of classes and detections, but has {options}")
    return options


def _decoded(encodings: Tensor, anchors: Tensor, options: dict[str, Any]) -> Tensor:
    """Corners, from anchors and offsets that are both a centre and a size (Ren et al., Faster R-CNN, 2015)."""
    ops.require(sizes.at_most(4, encodings.shape[1]), "needs four numbers for a box, but got {0}", encodings.shape[1])
    offsets = ops.divide(ops.narrow(encodings, 1, 0, 4), ops.constant([options[key] for key in _SCALES], FLOAT32))
    (shift, growth), (center, extent) = (split(x, 1, [2, 2]) for x in (offsets, anchors))
    center, half = (
        ops.add(ops.multiply(shift, extent), center),
        ops.multiply(ops.multiply(ops.exp(growth), 0.5), extent),
    )
    return ops.concat([ops.subtract(center, half), ops.add(center, half)], 1)
