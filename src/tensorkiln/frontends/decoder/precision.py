"""Weight-only quantisation on loading: which block format each `precision` gives a matrix."""

from __future__ import annotations

from tensorkiln.errors import InputError
from tensorkiln.frontends.decoder.encoding import quantize_blocks
from tensorkiln.ops.quantized.blocks import BlockWeight
from tensorkiln.ops.quantized.formats import FORMATS, BlockFormat

#: The format of most matrices, and that of the head, whose errors reach the logits with nothing to average them out.
_FORMATS = {"int4": ("iq4_nl", "q8_0"), "int8": ("q8_0", "q8_0"), "fp16": ("f16", "f16"), "bf16": ("bf16", "bf16")}


def check_precision(precision: str | None) -> None:
    if precision is not None and precision not in _FORMATS:
        raise InputError(
            f"a language model has no precision {precision!r}. "
            f"Give one of {', '.join(map(repr, _FORMATS))}, or none to keep the file's weights."
        )


def at_precision(weight: BlockWeight, precision: str | None, *, is_sensitive: bool = False) -> BlockWeight:
    """A matrix stays as it is if it has no more bits than that, or if its rows are not whole blocks."""
    if precision is None:
        return weight
    format = FORMATS[_FORMATS[precision][is_sensitive]]
    if _bits(weight.format) <= _bits(format) or weight.columns % format.elements:
        return weight
    return quantize_blocks(weight.decode(), format)


def _bits(format: BlockFormat) -> int:
    return format.codes.bits if format.codes else 8 * format.size
