"""The loop IR as pseudo-code, for people to read."""

from __future__ import annotations

from collections.abc import Iterator

from tensorkiln.kernel.ir import Block, Function, If, Loop, Opcode
from tensorkiln.kernel.liveness import Usage
from tensorkiln.kernel.values import Value

_SIGNS = {
    Opcode.ADD: "+",
    Opcode.SUBTRACT: "-",
    Opcode.MULTIPLY: "*",
    Opcode.DIVIDE: "/",
    Opcode.REMAINDER: "%",
    Opcode.AND: "&",
    Opcode.OR: "|",
    Opcode.XOR: "^",
    Opcode.SHIFT_LEFT: "<<",
    Opcode.SHIFT_RIGHT: ">>",
}
_PREFIXES = {Opcode.PARAMETER: "p", Opcode.COUNTER: "i", Opcode.VARIABLE: "cell"}


def format_function(function: Function) -> str:
    """Leaves out dead instructions, as the emitters do."""
    return Printer(function).text


class Printer:
    def __init__(self, function: Function) -> None:
        self._names: dict[Value, str] = {}
        self._needed = Usage(function).needed
        parameters = ", ".join(f"{self._name(parameter)}: {parameter.type}" for parameter in function.parameters)
        result = "" if function.result is None else f" -> {function.result}"
        self.text = "\n".join([f"def {function.name}({parameters}){result}:", *self._block(function.body)])

    def instruction(self, value: Value) -> str:
        """One line, with the names that it has in `text`."""
        operands = list(map(self._name, value.operands))
        match value.opcode:
            case Opcode.VARIABLE | Opcode.PARAMETER | Opcode.COUNTER | Opcode.CONSTANT:
                return f"{self._name(value)}: {value.type}"
            case Opcode.WRITE:
                return " = ".join(operands)
            case Opcode.RETURN:
                return " ".join(["return", *operands])
            case Opcode.READ:
                text = ", ".join(operands)
            case Opcode.COMPARE:
                text = f" {value.detail} ".join(operands)
            case Opcode.OFFSET:
                text = f"{' + '.join(operands)} * {value.detail}"
            case opcode if opcode in _SIGNS:
                text = f" {_SIGNS[opcode]} ".join(operands)
            case opcode:
                detail = value.detail.name if isinstance(value.detail, Function) else value.detail
                text = f"{opcode.name.lower()}{'' if detail is None else f'[{detail}]'}({', '.join(operands)})"
        return f"{self._name(value)}: {value.type} = {text}" if value.lanes else text

    def _block(self, block: Block) -> list[str]:
        return [f"    {line}" for line in [*self._statements(block)] or ["pass"]]

    def _statements(self, block: Block) -> Iterator[str]:
        for statement in block.statements:
            if isinstance(statement, Value):
                if statement in self._needed:
                    yield self.instruction(statement)
            elif isinstance(statement, Loop):
                counter, start, stop = map(self._name, (statement.counter, statement.start, statement.stop))
                yield f"for {counter} in range({start}, {stop}):"
                yield from self._block(statement.body)
            elif isinstance(statement, If):
                yield f"if {self._name(statement.condition)}:"
                yield from self._block(statement.then)
                if statement.otherwise is not None:
                    yield "else:"
                    yield from self._block(statement.otherwise)
            else:
                yield "while True:"
                yield from (f"    {line}" for line in self._statements(statement.head))
                yield f"    if not {self._name(statement.condition)}: break"
                yield from self._block(statement.body)

    def _name(self, value: Value) -> str:
        if value.opcode is Opcode.CONSTANT:
            return repr(value.detail)
        return self._names.setdefault(value, f"{_PREFIXES.get(value.opcode, 'v')}{len(self._names)}")
