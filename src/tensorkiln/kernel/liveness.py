"""Liveness analysis, for DCE and for phi nodes: what an emitter must know of a function before it writes any of it."""

from __future__ import annotations

from tensorkiln.kernel.ir import Block, Function, If, Loop, Opcode
from tensorkiln.kernel.values import Value

_ALWAYS_NEEDED = frozenset(
    Opcode[name]
    for name in [
        "STORE",
        "SCATTER",
        "PREFETCH",
        "VARIABLE",
        "WRITE",
        "CALL",
        "CALL_ADDRESS",
        "ATOMIC",
        "PAUSE",
        "RETURN",
    ]
)


class Usage:
    def __init__(self, function: Function) -> None:
        #: The instructions that have an effect, and those whose results they use.
        self.needed: set[Value] = set()
        #: For each block, the variables of enclosing blocks that it may write, in an order that is always the same.
        self.written: dict[Block, dict[Value, None]] = {}
        #: The blocks that have a counted loop in them, at any depth.
        self.with_loops: set[Block] = set()
        self._loops = 0
        self._visit(function.body)

    def _visit(self, block: Block) -> dict[Value, None]:
        needed, loops_before = self.needed, self._loops
        written = self.written[block] = {}
        for statement in reversed(block.statements):
            if isinstance(statement, Value):
                opcode = statement.opcode
                if opcode in _ALWAYS_NEEDED:
                    needed.add(statement)
                    if opcode is Opcode.WRITE:
                        written[statement.operands[0]] = None
                    elif opcode is Opcode.VARIABLE:
                        written.pop(statement, None)
                if statement in needed:
                    needed.update(statement.operands)
            elif isinstance(statement, Loop):
                self._loops += 1
                needed.update((statement.start, statement.stop))
                written |= self._visit(statement.body)
            elif isinstance(statement, If):
                needed.add(statement.condition)
                written |= self._visit(statement.then)
                if statement.otherwise is not None:
                    written |= self._visit(statement.otherwise)
            else:
                needed.add(statement.condition)
                written |= self._visit(statement.body)
                written |= self._visit(statement.head)
        if self._loops > loops_before:
            self.with_loops.add(block)
        return written
