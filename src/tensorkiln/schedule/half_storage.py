"""Half-precision storage: which activations are stored in 16 bits, under `precision="fp16"` and `"bf16"`.

Only features are: what comes of a matmul, a convolution or an embedding table, and on a GPU what goes into its matrix
unit. So positions, timesteps and masks never are, nor are statistics. The graph stays in fp32, and nothing is rounded
until it is written to memory.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tensorkiln import ops
from tensorkiln.dtypes import BFLOAT16, FLOAT16, FLOAT32, HALF_TYPES, DType
from tensorkiln.graph import Node, Tensor
from tensorkiln.host.program import Stored
from tensorkiln.kernel import KernelBuilder, Value
from tensorkiln.kernel.conversions import round_to_bf16
from tensorkiln.library.plan import Plan
from tensorkiln.ops.nn.moments import Moments
from tensorkiln.schedule.layout import name_of, offset_in
from tensorkiln.sizes import Index

#: The least number that fp16 rounds to infinity.
_FP16_OVERFLOW = 65520.0
#: A score that holds a number this low is masked.
_MASK = -1e4

#: The tensors that, if they are stored at all, are stored in another type than their own.
Storage: TypeAlias = Mapping[Tensor, DType]


class HalfStorage(NamedTuple):
    dtype: DType
    #: The names of the tensors that have overflowed before, and so are kept in fp32.
    kept_in_fp32: Collection[str] = ()
    #: The nodes whose results are too, since the size of an output depends on them.
    exempt: Collection[Node] = ()

    def choose(self, nodes: Sequence[Node], plans: Mapping[Node, Plan], outputs: Iterable[Tensor]) -> Storage:
        reads = (read for plan in plans.values() for read in plan.reads)
        in_place = (read.tensor for read in reads if read.order is not None and not read.upcasts)
        # The roundings of a transformer's residual stream, which its norms read, would pile up from layer to layer.
        streams = (x.inputs[0] for x in nodes if self.dtype is BFLOAT16 and isinstance(x.operator, ops.Normalize))
        needs_fp32 = set(map(_behind_views, (*outputs, *in_place, *streams)))
        needs_fp32.update(tensor for node in self.exempt for tensor in node.outputs)
        wanted = _features(nodes) | _only_multiplied(plans)
        allowed = (x for x in wanted if x.dtype is FLOAT32 and _behind_views(x) not in needs_fp32)
        return {x: self.dtype for x in allowed if name_of(x) not in self.kept_in_fp32}

    def of_copy(self, tensor: Tensor) -> DType | None:
        """The type for a copy of a product's operand, if the tensor may be rounded."""
        source = _behind_views(tensor)
        is_kept = not {name_of(tensor), name_of(source)}.isdisjoint(self.kept_in_fp32) or source.node in self.exempt
        return self.dtype if tensor.dtype is FLOAT32 and not is_kept else None


def _behind_views(tensor: Tensor) -> Tensor:
    while tensor.node and isinstance(tensor.operator, ops.View):
        (tensor,) = tensor.node.inputs
    return tensor


def _only_multiplied(plans: Mapping[Node, Plan]) -> set[Tensor]:
    """Those whose one reader would copy them to 16 bits anyway."""
    found = set()
    for node, plan in plans.items():
        for tensor in (read.tensor for read in plan.reads if read.prefers_half):
            reader = node
            while tensor.node and set(tensor.uses) <= {reader} and isinstance(tensor.operator, ops.View):
                reader, tensor = tensor.node, tensor.node.inputs[0]
            if tensor.node and set(tensor.uses) <= {reader}:
                found.add(tensor)
    return found


def _features(nodes: Sequence[Node]) -> set[Tensor]:
    features: set[Tensor] = set()
    masked: set[Tensor] = set()
    for node in nodes:
        operator, inputs = node.operator, node.inputs
        if not node.outputs or node.outputs[0].is_constant or isinstance(operator, ops.Reduce | Moments):
            continue
        result = node.outputs[0]
        is_light = isinstance(operator, ops.Map) and not operator.is_heavy
        if result.uses and all(isinstance(reader.operator, ops.Reduce) for reader in result.uses):
            continue  # The terms of a statistic, such as squares, which take twice the range.
        if is_light and any(x in masked or (x.dtype.is_float and (ops.number_in(x) or 0) <= _MASK) for x in inputs):
            masked.add(result)
        elif _starts_features(node) or (isinstance(operator, ops.Map | ops.Composite) and features & {*inputs}):
            features.add(result)
    return features


def _starts_features(node: Node) -> bool:
    if isinstance(node.operator, ops.MatMul):
        # Positions meet their frequencies in an outer product.
        return node.inputs[0].shape[-1] != 1
    is_lookup = isinstance(node.operator, ops.Gather) and node.output.dtype in HALF_TYPES
    return is_lookup or isinstance(node.operator, ops.Conv | ops.Attention)


def store(k: KernelBuilder, tensor: Tensor, stored: Stored, index: Index, value: Value) -> None:
    """Write an element. If fp16 was our choice and not the model's, a number that it cannot hold ends the run."""
    if stored.buffer.dtype is BFLOAT16 and tensor.dtype is not BFLOAT16:
        k.buffer(stored.buffer).raw[offset_in(stored, index)] = round_to_bf16(value)
        return
    k.buffer(stored.buffer)[offset_in(stored, index)] = value
    if stored.buffer.dtype is FLOAT16 and tensor.dtype is not FLOAT16:
        name = stored.name.replace("{", "{{").replace("}", "}}")
        message = f"stores '{name}' as fp16, which cannot hold its values"
        outer, k.origins = k.origins, tensor.node.origins[-1:] if tensor.node else ()
        # An infinity is no overflow, but only a rare branch pays for telling them apart.
        with k.when((abs(value) > FLOAT16.limits.largest).any()), k.confined():
            overflows = (abs(value) >= _FP16_OVERFLOW) & (abs(value) < FLOAT32.highest)
            k.report(overflows, k.value(0), message, overflowed=stored.name)
        k.origins = outer
