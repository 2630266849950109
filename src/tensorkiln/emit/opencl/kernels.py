"""OpenCL C for a whole kernel: its signature, its control flow, and what must stand before it.

Each tensor is two arguments, a buffer and an offset. NVIDIA's driver spends 0.3 µs of each launch on every buffer that
is not null, though most tensors lie in the arena or among the weights. So there a short kernel *shares buffers*: a null
one stands for the latest before it that is not, or, if the bits of its offset are inverted, for the first.
"""

from __future__ import annotations

import itertools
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
from tensorkiln.sizes import guess
from tensorkiln.targets import Target
from tensorkiln.targets.gpus import MatrixUnit

# The elementary functions count on each rounding that they ask for.
_PRAGMAS = "#pragma OPENCL FP_CONTRACT OFF"
_FP64 = "#pragma OPENCL EXTENSION cl_khr_fp64 : enable"
# NVIDIA's driver would start it 16 bytes into a line, which halves the speed of asynchronous copies.
_LOCAL_ALIGNMENT = "__attribute__((aligned(128)))"
#: A kernel with more work-items than this for each lane takes longer than its launch.
_SHORT_KERNEL_ITEMS = 8


class KernelSource(NamedTuple):
    """A program with one kernel, `ENTRY`, and what it needs of a device. Kernels that are alike have equal text."""

    text: str
    needs_fp64: bool
    local_bytes: int
    matrix_unit: MatrixUnit | None
    shares_buffers: bool


def kernel_source(kernel: Kernel, target: Target) -> KernelSource:
    gpu, items = target.gpu, guess(kernel.tasks) * kernel.items
    shares_buffers = gpu is not None and gpu.vendor == "nvidia" and items <= _SHORT_KERNEL_ITEMS * gpu.lanes
    writer = _KernelWriter(kernel, shares_buffers)
    try:
        writer.write()
    except CompilerError as error:
        raise CompilerError(f"in {kernel.function.name}, for {target.name}: {error}") from None
    used, body = writer.intrinsics, "\n".join(writer.lines)
    needs_fp64 = type_name(FLOAT64) in body
    attributes = [f"reqd_work_group_size({kernel.items}, 1, 1)", *(each.attribute for each in used if each.attribute)]
    parameters = (
        f"__global char *{'restrict ' * (not shares_buffers)}b{number}, long a{number}"
        if isinstance(argument, Buffer)
        else f"long a{number}"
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
    return KernelSource(text, needs_fp64, kernel.local_bytes, unit, shares_buffers)


class _KernelWriter(InstructionWriter):
    def __init__(self, kernel: Kernel, shares_buffers: bool) -> None:
        super().__init__()
        self._kernel, self._shares_buffers = kernel, shares_buffers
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
            self._locate_tensors()
            self._block(self._kernel.function.body)

    def _locate_tensors(self) -> None:
        numbers = [number for number, each in enumerate(self._kernel.arguments) if isinstance(each, Buffer)]
        self.addresses = {number: f"b{number} + a{number}" for number in numbers}
        for before, n in itertools.pairwise(numbers) if self._shares_buffers else ():
            self.line(f"if (!b{n}) b{n} = b{before};")
            self.addresses[n] = f"a{n} < 0 ? b{numbers[0]} + ~a{n} : b{n} + a{n}"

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
