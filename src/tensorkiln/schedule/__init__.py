"""The schedule, from a graph to a host program: kernel selection, fusion, layout assignment and generated loops."""

from __future__ import annotations

from dataclasses import replace

from tensorkiln.errors import Code, Coded, CompilerError
from tensorkiln.graph import Network, Operator
from tensorkiln.host.program import Port, Program, Stored
from tensorkiln.kernel import Buffer
from tensorkiln.library.plan import row_major
from tensorkiln.ops.control.if_loop import If, Loop
from tensorkiln.passes.precision.size_deciders import size_deciders
from tensorkiln.schedule.buffer_assignment import Handler, ScheduleContext
from tensorkiln.schedule.control import schedule_if, schedule_loop
from tensorkiln.schedule.cpu import CpuProcessor
from tensorkiln.schedule.half_storage import HalfStorage
from tensorkiln.schedule.in_place import find_aliases
from tensorkiln.schedule.layout import with_alias
from tensorkiln.schedule.processor import expand_composites
from tensorkiln.schedule.scheduler import Scheduler
from tensorkiln.sizes import product
from tensorkiln.targets import Target

__all__ = ["HalfStorage", "ScheduleContext", "new_context", "schedule"]

#: The operators that become steps of the host program other than kernels.
_HANDLERS: dict[type[Operator], Handler] = {If: schedule_if, Loop: schedule_loop}


def new_context(target: Target) -> ScheduleContext:
    if not target.gpu:
        return ScheduleContext(target, CpuProcessor(target), _HANDLERS)
    from tensorkiln.schedule.gpu import GpuProcessor

    return ScheduleContext(target, GpuProcessor(target), _HANDLERS)


def schedule(network: Network, context: ScheduleContext) -> Program:
    graph = network.graph
    expand_composites(graph, context.processor)
    if context.half_storage:
        context.half_storage = context.half_storage._replace(exempt=size_deciders(graph))
    by_name = {signature.name: tensor for signature, tensor in zip(network.outputs, graph.outputs, strict=True)}
    named = {signature.name: tensor for signature, tensor in zip(network.inputs, graph.inputs, strict=True)}
    donated = {named[name]: by_name[new] for name, new in network.donated.items()}
    aliasings = find_aliases(graph, (tensor for tensor in graph.inputs if tensor not in donated))
    aliases, inputs = {each.input: each.alias for each in aliasings.values()}, []
    for (name, type, labels), tensor in zip(network.inputs, graph.inputs, strict=True):
        stored = Stored(name, Buffer(name, type.dtype, type.count), type.shape, row_major(type.rank))
        inputs.append(Port(with_alias(stored, aliases.get(tensor)), labels, tensor in donated))
    # Passes may have respelled the inputs' sizes, given what the checks ensure.
    respelled = [replace(port.tensor, shape=tensor.shape) for port, tensor in zip(inputs, graph.inputs, strict=True)]
    scheduler = Scheduler(context, graph, respelled, donated.items(), aliasings)
    for old, new in donated.items():
        if old is not new and old not in scheduler.updated:
            raise CompilerError(f"the donated input {old} cannot become {new} in place")
    results = scheduler.run()

    outputs, taken = [], {port.tensor.buffer for port in inputs}
    for (name, _, labels), tensor, stored in zip(network.outputs, graph.outputs, results, strict=True):
        if name in network.donated.values():
            continue
        if stored.buffer in taken or stored.buffer.count != product(stored.extents):
            stored = scheduler.copy(
                tensor, stored.order, Coded("each output has memory of its own", Code.STORED_AS_OUTPUT)
            )
        taken.add(stored.buffer)
        outputs.append(Port(replace(stored, name=name), labels))
    return Program(inputs, outputs, scheduler.steps, context.weights)
