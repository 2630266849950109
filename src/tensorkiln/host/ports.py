"""The host program's prologue and epilogue: binding sizes to the inputs' shapes, and placing the outputs."""

from __future__ import annotations

from typing import cast

from tensorkiln.host.context_layout import ContextLayout
from tensorkiln.host.memory import CLAIM, copy, fail, return_if_failed
from tensorkiln.host.primitives import WordPointer
from tensorkiln.host.program import Port, Program
from tensorkiln.kernel import INDEX, Buffer
from tensorkiln.runtime.abi import Binding, Field, RunOutcome
from tensorkiln.runtime.artifact.program import InputInfo, OutputInfo, PortInfo, PortSlots
from tensorkiln.sizes import Symbol, as_atom, bounds, symbols_of


class Ports:
    """The addresses, the capacities and the sizes lie side by side, in that order, so that one write sets them all."""

    def __init__(self, layout: ContextLayout, program: Program) -> None:
        self._layout, self._program = layout, program
        ports = [*program.inputs, *program.outputs]
        self._addresses = {port: layout.add(0) for port in ports}
        self._capacities = {port: layout.add(-1) for port in program.outputs}
        self._sizes = {port: layout.add(*[0] * len(port.tensor.shape)) for port in ports}
        self._alias_capacities = {port.tensor.alias: layout.add(0) for port in program.inputs if port.tensor.alias}
        self._unclaimed = {port.tensor.buffer: port for port in program.outputs}
        #: The input that gives each symbol its value.
        self.sources: dict[Symbol, int] = {}

    def take_inputs(self) -> None:
        layout, k = self._layout, self._layout.k
        for alias, slot in self._alias_capacities.items():
            layout.bind(alias.capacity, layout.context[slot])
        for number, port in enumerate(self._program.inputs):
            layout.addresses[port.tensor.buffer] = self._addresses[port]
            is_bad = None
            for axis, size in enumerate(port.tensor.shape):
                given, symbol = layout.context[self._sizes[port] + axis], as_atom(size)
                if isinstance(symbol, Symbol) and symbol not in self.sources:
                    layout.bind(symbol, given)
                    self.sources[symbol] = number
                    mismatch = (given < symbol.lowest) | (given > min(symbol.highest, 2**63 - 1))
                else:
                    mismatch = given.differs(size)
                is_bad = mismatch if is_bad is None else is_bad | mismatch
            if is_bad is not None:
                with k.when(is_bad):
                    fail(layout.context, RunOutcome.BAD_INPUT, subject=number)
        self._announce_outputs()

    def _announce_outputs(self) -> None:
        """Shape inference for a `Binding`, which allocates before any work begins."""
        layout, context = self._layout, self._layout.context
        with layout.k.when(context[Field.BINDING].differs(0)), layout.branch():
            for port in filter(self._follows_inputs, self._program.outputs):
                self._write_sizes(port)
            binding = WordPointer(context[Field.BINDING])
            binding.call(Binding.PREPARE, binding.pointer)

    def _follows_inputs(self, port: Port) -> bool:
        return symbols_of(*port.tensor.shape).issubset(self.sources)

    def _write_sizes(self, port: Port) -> None:
        for axis, size in enumerate(port.tensor.shape):
            self._layout.context[self._sizes[port] + axis] = self._layout.k.value(size)

    def claim(self, buffer: Buffer) -> bool:
        """Put a buffer in the caller's memory, if it is an output and its shape is known by now."""
        port = self._unclaimed.get(buffer)
        if port is None or not self._layout.knows(*port.tensor.shape):
            return False
        self._layout.addresses[buffer] = self._claim(port)
        return True

    def copy_remaining_outputs(self) -> None:
        """Copy the outputs that are weights, or that lie in the context's memory."""
        layout = self._layout
        for buffer, port in list(self._unclaimed.items()):
            slot = self._claim(port)
            copy(layout.context, layout.context[slot], layout.memory_of(buffer)[0], layout.value(buffer.nbytes))

    def describe(self) -> tuple[list[InputInfo], list[OutputInfo]]:
        program = self._program
        return list(map(self._describe_input, program.inputs)), list(map(self._describe_output, program.outputs))

    def _describe_output(self, port: Port) -> OutputInfo:
        follows = self._follows_inputs(port)
        return {**self._describe(port), "capacity": self._capacities[port], "follows_input_shapes": follows}

    def _describe_input(self, port: Port) -> InputInfo:
        described = cast(InputInfo, {**self._describe(port), "bounds": list(map(bounds, port.tensor.shape))})
        for number, output in enumerate(self._program.outputs):
            if (alias := output.tensor.alias) and alias == port.tensor.alias:
                slot = self._alias_capacities[alias]
                described["room"] = {"axis": alias.axis, "capacity": slot, "output": number, "grows": alias.grows}
        return described

    def _describe(self, port: Port) -> PortSlots:
        return {**describe_port(port), "address": self._addresses[port], "sizes": self._sizes[port]}

    def _claim(self, port: Port) -> int:
        layout, context = self._layout, self._layout.context
        del self._unclaimed[port.tensor.buffer]
        self._write_sizes(port)
        number, slot = self._program.outputs.index(port), self._addresses[port]
        capacity, nbytes = context[self._capacities[port]], layout.value(port.tensor.buffer.nbytes)
        return_if_failed(layout.k.call(CLAIM, context.pointer, number, slot, capacity, nbytes, result=INDEX))
        return slot


def describe_port(port: Port) -> PortInfo:
    described = PortInfo(name=port.tensor.name, dtype=port.tensor.buffer.dtype.label, shape=list(port.labels))
    return {**described, "is_donated": True} if port.is_donated else described
