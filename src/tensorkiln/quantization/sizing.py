"""Which tensors decide how large an output is, as a voice's durations decide the length of its sound.

Such a size is rounded, so on most samples a layer behind it seems to do no harm at all, and on a few it does infinite
harm. No ranking can tell which of those layers are safe.
"""

from __future__ import annotations

from collections.abc import Iterable

from tensorkiln.frontends.onnx.graph_utils import names_read_by
from tensorkiln.quantization.draft import Draft
from tensorkiln.sizes import Symbol, symbols_of


def deciding_sizes(draft: Draft, outputs: Iterable[str]) -> set[str]:
    """The tensors on whose values the shapes of these outputs depend."""

    def symbols_in(names: Iterable[str]) -> set[Symbol]:
        return {symbol for name in names if name in draft.tensors for symbol in symbols_of(*draft.tensors[name].shape)}

    known, found = symbols_in(draft.inputs), []
    for node in draft.nodes:
        found.append(symbols_in(node.output) - known)
        known |= found[-1]

    wanted, deciding = symbols_in(outputs), set[str]()
    for node, symbols in zip(reversed(draft.nodes), reversed(found), strict=True):
        if symbols & wanted or not deciding.isdisjoint(node.output):
            if node.op_type in ("Shape", "Size"):
                wanted |= symbols_in(node.input)
            else:
                deciding.update(names_read_by(node))
    return deciding
