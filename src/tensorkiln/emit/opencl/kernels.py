"""OpenCL C for a whole kernel: its signature, its control flow, and what must stand before it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tensorkiln.dtypes import FLOAT64
from tensorkiln.emit.opencl.instructions import InstructionWriter, type_name
from tensorkiln.errors import CompilerError
from tensorkiln.kernel import Buffer, Kernel, Value
from tensorkiln.kernel.ir import Block, If, Loop, While
from tensorkiln.kernel.liveness import Usage
from tensorkiln.runtime.opencl.code import ENTRY, PARAGRAPH
from tensorkiln.targets import Target
from tensorkiln.targets.gpus import MatrixUnit

# The elementary functions count on each rounding that they ask for.
_PRAGMAS = "#pragma OPENCL FP_CONTRACT OFF"
_FP64 = "#pragma OPENCL EXTENSION cl_khr_fp64 : enable"
# NVIDIA's driver would start it 16 bytes into a line, which halves the speed of asynchronous copies.
_LOCAL_ALIGNMENT = "__attribute__((aligned(128)))"


class KernelSource(NamedTuple):
    """A program with one kernel, `ENTRY`, and what it needs of a device. Kernels that are alike have equal text."""

    text: str
    needs_fp64: bool
    local_bytes: int
    matrix_unit: MatrixUnit | None


def kernel_source(kernel: Kernel, target: Target) -> KernelSource:
    writer = _KernelWriter(kernel)
    try:
        writer.write()
    except CompilerError as error:
        raise CompilerError(f"in {kernel.function.name}, for {target.name}: {error}") from None
    used, body = writer.intrinsics, "\n".join(writer.lines)
    needs_fp64 = type_name(FLOAT64) in body
    attributes = [f"reqd_work_group_size({kernel.items}, 1, 1)", *(each.attribute for each in used if each.attribute)]
    parameters = (
        f"__global char *restrict b{number}, long a{number}" if isinstance(argument, Buffer) else f"long a{number}"
        for number, argument in enumerate(kernel.arguments)
    )
    preamble = [_PRAGMAS, *[_FP64] * needs_fp64, *(each.definition for each in used if each.definition)]
    lines = [
        f"__kernel {' '.join(f'__attribute__(({attribute}))' for attribute in attributes)}",
        f"void {ENTRY}({', '.join(parameters)})",
        body,
    ]
    unit = next((each.matrix_unit for each in used if each.matrix_unit), None)
    text = PARAGRAPH.decode().join([*preamble, "\n".join(lines)]) + "\n"
    return KernelSource(text, needs_fp64, kernel.local_bytes, unit)


class _KernelWriter(InstructionWriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self._kernel = kernel
        self._needed = Usage(kernel.function).needed

    def write(self) -> None:
        table, task, local = self._kernel.function.parameters
        self.names.update({table: [], task: ["task"], local: ["shared"]})
        self.spaces[local] = "__local"
        with self._braces(""):
            self.line("long task = get_global_offset(0) + get_group_id(0);")
            if self._kernel.local_bytes:
                self.line(f"__local uint4 memory[{self._kernel.local_bytes // 16}] {_LOCAL_ALIGNMENT};")
                self.line("__local char *shared = (__local char *)memory;")
            self._block(self._kernel.function.body)

    @contextmanager
    def _braces(self, opening: str) -> Iterator[None]:
        self.line(f"{opening} {{".lstrip())
        outer, self.indent = self.indent, self.indent + "  "
        yield
        self.indent = outer
        self.line("}")

    def _block(self, block: Block) -> None:
        for statement in block.statements:
            match statement:
                case Value() if statement in self._needed:
                    self.instruction(statement)
                case Loop():
                    self._loop(statement)
                case If():
                    self._branch(statement)
                case While():
                    with self._braces("for (;;)"):
                        self._block(statement.head)
                        self.line(f"if (!{self.names[statement.condition][0]}) break;")
                        self._block(statement.body)

    def _loop(self, loop: Loop) -> None:
        (counter,) = self.names[loop.counter] = [self.fresh()]
        (start,), (stop,) = self.names[loop.start], self.names[loop.stop]
        if loop.unroll:
            self.line(f"#pragma unroll {loop.unroll}")
        with self._braces(
            f"for ({type_name(loop.counter.dtype)} {counter} = {start}; {counter} < {stop}; ++{counter})"
        ):
            self._block(loop.body)

    def _branch(self, branch: If) -> None:
        if branch.condition.number is not None:
            self._block((branch.then if branch.condition.number else branch.otherwise) or Block())
            return
        with self._braces(f"if ({self.names[branch.condition][0]})"):
            self._block(branch.then)
        if branch.otherwise is not None:
            with self._braces("else"):
                self._block(branch.otherwise)
