"""Half-precision weights, for `precision="fp16"` and `"bf16"`. The graph's tensors stay in fp32.

Only the schedule knows which activations are stored at all, so it downcasts those.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT32, HALF_TYPES, DType
from tensorkiln.graph import Node, Replacement, Rule, Tensor, add_node, rule
from tensorkiln.graph.structure import Return
from tensorkiln.ops.constants import is_small
from tensorkiln.ops.matching import inputs_of, source_of
from tensorkiln.ops.nn.kv_cache import Extend


@rule(ops.Map, ops.Composite, ops.Procedure)
def compute_in_fp32(node: Node) -> Replacement:
    """A model saved in 16 bits is upcast, so that it is stored like any other and can be kept from overflowing."""
    names_its_type = hasattr(node.operator, "dtype")
    if names_its_type or node.outputs[0].is_constant or not any(x.dtype in HALF_TYPES for x in node.inputs):
        return None
    # An updated KV cache must leave in 16 bits anyway. Its readers then take that, and no widened copy.
    if _updates_an_output(node):
        return None
    results = add_node(
        node.operator, *(ops.cast(x, FLOAT32) if x.dtype in HALF_TYPES else x for x in node.inputs)
    ).outputs
    for new, old in zip(results, node.outputs, strict=True):
        new.name = old.name
    return [ops.cast(new, old.dtype) for new, old in zip(results, node.outputs, strict=True)]


def _updates_an_output(node: Node) -> bool:
    operator, readers = node.operator, node.outputs[0].uses
    if isinstance(operator, Extend):
        return all(map(_updates_an_output, readers))
    replaces = isinstance(operator, ops.Procedure) and operator.is_idempotent
    only_moves = replaces or isinstance(operator, ops.Concat) or operator.kind == "select"
    return only_moves and any(isinstance(reader.operator, Return) for reader in readers)


@rule(ops.Cast)
def skip_round_trip_through_half(node: Node) -> Replacement:
    (x,) = node.inputs
    is_round_trip = node.output.dtype is FLOAT32 and x.dtype in HALF_TYPES and isinstance(x.operator, ops.Cast)
    return ops.cast(source_of(x), FLOAT32) if is_round_trip and not x.is_constant else None


UPCAST_RULES = (compute_in_fp32, skip_round_trip_through_half)


@dataclass
class HalfPrecision:
    dtype: DType
    #: The names of the weights that are kept in fp32, because the type cannot hold them.
    fp32_weights: dict[str, None] = field(default_factory=dict)
    _decisions: dict[Tensor, bool] = field(default_factory=dict)

    def rule(self, exempt: Collection[Node]) -> Rule:
        """Only the weights of products and lookups. Biases, scales, masks and the like are too few to matter."""

        @rule(ops.MatMul, ops.Conv, ops.Gather)
        def downcast_weights(node: Node) -> Replacement:
            if node in exempt or node.output.is_constant or not any(map(self._should_downcast, node.inputs)):
                return None
            if isinstance(node.operator, ops.Gather):
                table, *indices = node.inputs
                return ops.cast(ops.apply(node.operator, self._downcast(table), *indices), FLOAT32)
            # The kernels look through such a cast, and upcast as they load.
            operands = (ops.cast(self._downcast(x), FLOAT32) if self._should_downcast(x) else x for x in node.inputs)
            return ops.apply(node.operator, *operands)

        return downcast_weights

    def _should_downcast(self, weights: Tensor) -> bool:
        if not weights.is_constant or weights.dtype is not FLOAT32 or is_small(weights.type):
            return False
        if weights not in self._decisions:
            parts = list(_parts(weights))
            is_half_already = isinstance(weights.operator, ops.Cast) and source_of(weights).dtype is self.dtype
            # A small constant that is merely broadcast is no weight.
            is_candidate = not is_half_already and not all(is_small(part.type) for part in parts)
            self._decisions[weights] = is_candidate and all([self._holds(part) for part in parts])  # noqa: C419
        return self._decisions[weights]

    def _holds(self, part: Tensor) -> bool:
        """Whether nothing would overflow, and the largest value would keep all of its digits."""
        if isinstance(part.operator, ops.Cast) and source_of(part).dtype is self.dtype:
            return True
        array, limits = ops.value_of(part), self.dtype.limits
        peak = max(array.max(initial=0), -array.min(initial=0))
        if not np.isfinite(peak):
            peak = np.abs(array[np.isfinite(array)]).max(initial=0)
        if peak == 0 or limits.smallest_normal <= peak <= limits.largest:
            return True
        self.fp32_weights[_name_of(part)] = None
        return False

    def _downcast(self, weights: Tensor) -> Tensor:
        """Rounded before it is rearranged, which is then cheaper, and not at all if it was saved in that type."""
        if weights.operator and isinstance(weights.operator, ops.View | ops.Concat):
            return ops.apply(weights.operator, *map(self._downcast, inputs_of(weights)))
        is_upcast = isinstance(weights.operator, ops.Cast) and source_of(weights).dtype in HALF_TYPES
        return ops.cast(source_of(weights) if is_upcast else weights, self.dtype)


def _parts(weights: Tensor) -> Iterator[Tensor]:
    """What it is rearranged and joined from."""
    if isinstance(weights.operator, ops.View | ops.Concat):
        for source in inputs_of(weights):
            yield from _parts(source)
    else:
        yield weights


def _name_of(weights: Tensor) -> str:
    while not weights.name and inputs_of(weights):
        weights = inputs_of(weights)[0]
    return weights.name
