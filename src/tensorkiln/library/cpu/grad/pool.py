"""Locating maxima and the gradients of pools, with channels last. Several registers share each test and address."""

from __future__ import annotations

from tensorkiln import ops, sizes
from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder
from tensorkiln.library.cpu.partition import share_out, wide_lanes
from tensorkiln.library.plan import Epilogue, Plan, Read, Source, channels_last
from tensorkiln.targets import Target


def plan_pooling(node: Node, target: Target) -> Plan | None:
    step, (batch, channels, *outer, width), order = node.operator, node.output.shape, channels_last(node.output.rank)
    assert isinstance(step, ops.Map)
    if sizes.guess(channels) < target.vector_bytes // 8:
        return None
    cost = step.cost(*(tensor.type for tensor in node.inputs))

    def build(k: KernelBuilder, epilogue: Epilogue, *sources: Source) -> None:
        store = epilogue(order)
        for image, *line in share_out(k, (batch, *outer), width * channels * cost):
            for place in k.loop(width):
                for channel in k.vectors(channels, lanes=wide_lanes(k, channels)):
                    index = (image, channel, *line, place)
                    store(index, step.element(k, index, *sources))

    return Plan(step.name, [Read(x, order=order, dense_axes=1) for x in node.inputs], build, cost * node.output.count)
