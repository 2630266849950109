"""LLVM IR for the control flow of one function, in SSA form: variables become phi nodes, and loops are rotated."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tensorkiln.emit.llvm.instructions import InstructionWriter, type_name
from tensorkiln.errors import CompilerError
from tensorkiln.kernel.ir import Block, Function, If, Loop, Opcode, While
from tensorkiln.kernel.liveness import Usage
from tensorkiln.kernel.values import Value
from tensorkiln.targets import Target

#: A way into a block: the label that it comes from, and what the variables hold along it.
_Edge = tuple[str, dict[Value, str]]
#: Instruction selection takes quadratic time in a basic block, and a host function's can be very long.
_MAX_BLOCK_LINES = 2000


class FunctionWriter(InstructionWriter):
    def __init__(self, function: Function, target: Target, symbol_of: Callable[[Function | str], str]) -> None:
        super().__init__(target, symbol_of)
        self._function = function
        self._usage = Usage(function)
        self._held: dict[Value, str] = {}
        self._label, self._label_line = "entry", 0

    def write(self) -> str:
        """All of the definition that follows the function's name."""
        function = self._function
        self.names.update({parameter: self.fresh() for parameter in function.parameters})
        attributes = '#0 "stackrealign"' if function.aligns_stack else "#0"
        self.lines.append(f"({', '.join(map(self.typed, function.parameters))}) {attributes} {{\nentry:")
        try:
            self._block(function.body)
        except CompilerError as error:
            raise CompilerError(f"in {function.name}: {error}") from None
        self.lines.append(
            "ret void" if function.result is None else f"ret {type_name(function.result)} zeroinitializer"
        )
        return "\n  ".join(self.lines) + "\n}"

    def _block(self, block: Block) -> None:
        needed, names, held = self._usage.needed, self.names, self._held
        for statement in block.statements:
            if isinstance(statement, Value):
                opcode = statement.opcode
                if statement not in needed:
                    continue
                if opcode is Opcode.READ:
                    names[statement] = held[statement.operands[0]]
                elif opcode is Opcode.WRITE:
                    held[statement.operands[0]] = names[statement.operands[1]]
                elif opcode is Opcode.VARIABLE:
                    held[statement] = "zeroinitializer"
                elif opcode is Opcode.RETURN:
                    self.lines.append(f"ret {self.typed(statement.operands[0]) if statement.operands else 'void'}")
                    self._start(self._new_label())
                else:
                    self.instruction(statement)
                    if len(self.lines) > self._label_line + _MAX_BLOCK_LINES:
                        self.lines.append(f"br label %{(label := self._new_label())}")
                        self._start(label)
            elif isinstance(statement, Loop):
                self._loop(statement)
            elif isinstance(statement, If):
                self._branch(statement)
            else:
                self._while(statement)

    def _loop(self, loop: Loop) -> None:
        body, done = self._new_label(), self._new_label()
        start, stop = self.names[loop.start], self.names[loop.stop]
        entry = self._edge(self._usage.written[loop.body])
        if loop.is_entered:
            self.lines.append(f"br label %{body}")
        else:
            self._fork(self.assign(f"icmp slt i64 {start}, {stop}"), body, done)

        close = self._open_cycle(body, entry)
        counter, following = self.fresh(), self.fresh()
        line_number = len(self.lines)
        self.lines.append("")
        # A frozen counter is hidden from strength reduction, which is slow and pays only in an innermost loop.
        is_outer = loop.body in self._usage.with_loops
        self.names[loop.counter] = self.assign(f"freeze i64 {counter}") if is_outer else counter
        self._block(loop.body)
        self.lines[line_number] = f"{counter} = phi i64 [{start}, %{entry[0]}], [{following}, %{self._label}]"
        self.lines.append(f"{following} = add nsw i64 {self.names[loop.counter]}, 1")
        self._fork(self.assign(f"icmp ne i64 {following}, {stop}"), body, done)
        last = close()
        if loop.is_entered:
            self._start(done)
        else:
            self._join(done, entry, last)

    def _while(self, loop: While) -> None:
        head, body, done = self._new_label(), self._new_label(), self._new_label()
        changing = self._usage.written[loop.head] | self._usage.written[loop.body]
        self.lines.append(f"br label %{head}")
        close = self._open_cycle(head, self._edge(changing))
        self._block(loop.head)
        _, at_exit = self._edge(changing)
        self._fork(self.names[loop.condition], body, done)
        self._start(body)
        self._block(loop.body)
        self.lines.append(f"br label %{head}")
        close()
        self._held.update(at_exit)
        self._start(done)

    def _branch(self, branch: If) -> None:
        if branch.condition.opcode is Opcode.CONSTANT:
            self._block((branch.then if branch.condition.detail else branch.otherwise) or Block())
            return
        sides = [branch.then] if branch.otherwise is None else [branch.then, branch.otherwise]
        labels = [self._new_label() for _ in range(len(sides) + 1)]
        before = self._edge(variable for side in sides for variable in self._usage.written[side])
        self._fork(self.names[branch.condition], *labels[:2])
        edges = []
        for label, side in zip(labels, sides, strict=False):
            self._held.update(before[1])
            self._start(label)
            self._block(side)
            self.lines.append(f"br label %{labels[-1]}")
            edges.append(self._edge(before[1]))
        self._join(labels[-1], edges[0], before if branch.otherwise is None else edges[1])

    def _open_cycle(self, label: str, entry: _Edge) -> Callable[[], _Edge]:
        """Start a block that a later one jumps back to. Call the result at that jump, to write the phi nodes."""
        self._start(label)
        line_number = len(self.lines)
        carried = {variable: self.fresh() for variable in entry[1]}
        self.lines += [""] * len(carried)
        self._held.update(carried)

        def close() -> _Edge:
            back = self._edge(carried)
            for offset, (variable, name) in enumerate(carried.items()):
                self.lines[line_number + offset] = f"{name} = {_phi(variable, entry, back)}"
            return back

        return close

    def _join(self, label: str, first: _Edge, second: _Edge) -> None:
        self._start(label)
        for variable in first[1]:
            self._held[variable] = self.assign(_phi(variable, first, second))

    def _edge(self, variables: Iterable[Value]) -> _Edge:
        return self._label, {variable: self._held[variable] for variable in variables}

    def _fork(self, condition: str, if_true: str, if_false: str) -> None:
        self.lines.append(f"br i1 {condition}, label %{if_true}, label %{if_false}")

    def _new_label(self) -> str:
        return self.fresh()[1:]

    def _start(self, label: str) -> None:
        self._label, self._label_line = label, len(self.lines)
        self.lines[-1] += f"\n{label}:"


def _phi(variable: Value, first: _Edge, second: _Edge) -> str:
    return f"phi {type_name(variable.type)} [{first[1][variable]}, %{first[0]}], [{second[1][variable]}, %{second[0]}]"
