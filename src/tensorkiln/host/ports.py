"""The part of a host program that takes inputs and hands back outputs."""

from __future__ import annotations

from typing import cast

from tensorkiln.host.frame import Frame
from tensorkiln.host.memory import CLAIM, copy, fail, pass_failure
from tensorkiln.host.program import Port, Program
from tensorkiln.kernel import INDEX, Buffer
from tensorkiln.runtime.abi import Outcome
from tensorkiln.runtime.artifact.program import InputInfo, OutputInfo, PortInfo, PortSlots
from tensorkiln.sizes import Symbol, as_atom, bounds, symbols_of


class Ports:
    """The addresses, the capacities and the sizes lie side by side, in that order, so that one write sets them all."""

    def __init__(self, frame: Frame, program: Program) -> None:
        self._frame, self._program = frame, program
        ports = [*program.inputs, *program.outputs]
        self._addresses = {port: frame.add(0) for port in ports}
        self._capacities = {port: frame.add(-1) for port in program.outputs}
        self._sizes = {port: frame.add(*[0] * len(port.tensor.shape)) for port in ports}
        self._rooms = {port.tensor.room: frame.add(0) for port in program.inputs if port.tensor.room}
        self._unclaimed = {port.tensor.buffer: port for port in program.outputs}
        #: The input that gives each symbol its value.
        self.sources: dict[Symbol, int] = {}

    def take_inputs(self) -> None:
        frame, k = self._frame, self._frame.k
        for room, slot in self._rooms.items():
            frame.bind(room.capacity, frame.context[slot])
        for number, port in enumerate(self._program.inputs):
            frame.addresses[port.tensor.buffer] = self._addresses[port]
            is_bad = None
            for axis, size in enumerate(port.tensor.shape):
                given, symbol = frame.context[self._sizes[port] + axis], as_atom(size)
                if isinstance(symbol, Symbol) and symbol not in self.sources:
                    frame.bind(symbol, given)
                    self.sources[symbol] = number
                    misfits = (given < symbol.lowest) | (given > min(symbol.highest, 2**63 - 1))
                else:
                    misfits = given.differs(size)
                is_bad = misfits if is_bad is None else is_bad | misfits
            if is_bad is not None:
                with k.when(is_bad):
                    fail(frame.context, Outcome.BAD_INPUT, subject=number)

    def claim(self, buffer: Buffer) -> bool:
        """Put a buffer in the caller's memory, if it is an output and its shape is known by now."""
        port = self._unclaimed.get(buffer)
        if port is None or not self._frame.knows(*port.tensor.shape):
            return False
        self._frame.addresses[buffer] = self._claim(port)
        return True

    def deliver_the_rest(self) -> None:
        """Copy the outputs that are weights, or that lie in the context's memory."""
        frame = self._frame
        for buffer, port in list(self._unclaimed.items()):
            slot = self._claim(port)
            copy(frame.context, frame.context[slot], frame.memory_of(buffer)[0], frame.value(buffer.nbytes))

    def describe(self) -> tuple[list[InputInfo], list[OutputInfo]]:
        program = self._program
        return list(map(self._describe_input, program.inputs)), list(map(self._describe_output, program.outputs))

    def _describe_output(self, port: Port) -> OutputInfo:
        follows = symbols_of(*port.tensor.shape).issubset(self.sources)
        return {**self._describe(port), "capacity": self._capacities[port], "follows_input_shapes": follows}

    def _describe_input(self, port: Port) -> InputInfo:
        described = cast(InputInfo, {**self._describe(port), "bounds": list(map(bounds, port.tensor.shape))})
        for number, output in enumerate(self._program.outputs):
            if (room := output.tensor.room) and room == port.tensor.room:
                described["room"] = {"axis": room.axis, "capacity": self._rooms[room], "output": number}
        return described

    def _describe(self, port: Port) -> PortSlots:
        return {**describe_port(port), "address": self._addresses[port], "sizes": self._sizes[port]}

    def _claim(self, port: Port) -> int:
        frame, context = self._frame, self._frame.context
        del self._unclaimed[port.tensor.buffer]
        for axis, size in enumerate(port.tensor.shape):
            context[self._sizes[port] + axis] = frame.value(size)
        number, slot = self._program.outputs.index(port), self._addresses[port]
        capacity, nbytes = context[self._capacities[port]], frame.value(port.tensor.buffer.nbytes)
        pass_failure(frame.k.call(CLAIM, context.pointer, number, slot, capacity, nbytes, result=INDEX))
        return slot


def describe_port(port: Port) -> PortInfo:
    return {"name": port.tensor.name, "dtype": port.tensor.buffer.dtype.label, "shape": list(port.labels)}
