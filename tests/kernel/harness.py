"""Builds, links and calls a kernel on NumPy arrays, with guard bytes around every buffer and poisoned scratch."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tensorkiln import targets
from tensorkiln.dtypes import DType
from tensorkiln.emit import llvm
from tensorkiln.kernel import STATUS, THREADS, Buffer, KernelBuilder
from tensorkiln.kernel.verifier import verify
from tensorkiln.runtime.addresses import ALIGNMENT
from tensorkiln.runtime.linking.linker import LinkedCode
from tensorkiln.sizes import Symbol, evaluate
from tests.native_targets import is_plain

GUARD_BYTES = 256
GUARD = 0xA5
POISON = 0xFF  # A NaN in every float, and -1 in every signed integer.

_CROSS_COMPILER, _CROSS_LINKER, _EMULATOR = "aarch64-linux-gnu-gcc", "aarch64-linux-gnu-ld", "qemu-aarch64"
_ALL = [targets.named(name) for name in targets.names()]

#: One target for each instruction set that this machine runs. AArch64 is among them where it can be emulated.
TARGETS = [target for target in _ALL if targets.can_run(target) and is_plain(target)]
if targets.host().architecture != "aarch64" and all(map(shutil.which, (_CROSS_COMPILER, _CROSS_LINKER, _EMULATOR))):
    TARGETS.append(targets.named("aarch64"))

on_every_target = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)


class Program:
    """`build(k, *arguments)`, compiled. It gets a pointer for each type, and a symbolic size for each `int`."""

    def __init__(self, target, build, *signature):
        k = KernelBuilder(target, build.__name__)
        self._target = target
        self._slots = [Symbol("size") if kind is int else Buffer("buffer", kind, 0) for kind in signature]
        build(k, *(slot.size if isinstance(slot, Symbol) else k.buffer(slot) for slot in self._slots))
        self.kernel = k.finish()
        verify(self.kernel.function)
        self._image = llvm.compile_module({"kernel": self.kernel.function}, target)
        self._code = LinkedCode([self._image]) if targets.can_run(target) else None

    def __call__(self, *arguments):
        """Run every task, changing the arrays in place. Gives the status: a fault's number and the value to blame."""
        given = dict(zip(self._slots, arguments, strict=True))
        sizes = {THREADS: 4} | {slot: value for slot, value in given.items() if isinstance(slot, Symbol)}
        arrays = {slot: value for slot, value in given.items() if isinstance(slot, Buffer)}
        arrays[STATUS] = np.zeros(2, np.int64)
        wanted, scratch_bytes = self.kernel.arguments, evaluate(self.kernel.scratch_bytes, sizes)

        # Scratch is aligned. Like a user's arrays, the others are not.
        plan_bytes = 8 * (4 + 2 * len(wanted))
        scratch = -(-plan_bytes // ALIGNMENT) * ALIGNMENT + GUARD_BYTES
        places, end = {}, scratch + scratch_bytes
        for slot, array in arrays.items():
            start = (end + GUARD_BYTES) // ALIGNMENT * ALIGNMENT + array.itemsize
            places[slot] = slice(start, end := start + array.nbytes)
        memory = _aligned(end + GUARD_BYTES)
        for slot, array in arrays.items():
            memory[places[slot]] = array.reshape(-1).view(np.uint8)
        words = [places[each].start if isinstance(each, Buffer) else evaluate(each, sizes) for each in wanted]
        plan = [evaluate(self.kernel.tasks, sizes), scratch, scratch_bytes, len(wanted), *words]
        memory[:plan_bytes].view(np.int64)[:] = plan + [isinstance(each, Buffer) for each in wanted]

        (self._run_here if self._code else self._emulate)(memory)

        for slot, array in arrays.items():
            array[...] = memory[places[slot]].view(array.dtype).reshape(array.shape)
        for place in (slice(plan_bytes), slice(scratch, scratch + scratch_bytes), *places.values()):
            memory[place] = GUARD
        assert (memory == GUARD).all(), "the kernel wrote outside its buffers"
        return tuple(arrays[STATUS].tolist())

    def _run_here(self, memory):
        tasks, scratch, scratch_bytes, count = memory[:32].view(np.int64).tolist()
        words, is_address = memory[32 : 32 + 16 * count].view(np.int64).reshape(2, count)
        words += is_address * memory.ctypes.data
        function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)(
            self._code.address("kernel")
        )
        for task in reversed(range(tasks)):
            memory[scratch : scratch + scratch_bytes] = POISON
            function(words.ctypes.data, task, memory.ctypes.data + scratch)

    def _emulate(self, memory):
        folder = Path(_emulation_folder().name)
        (folder / "kernel.o").write_bytes(self._image)
        memory.tofile(folder / "memory")
        subprocess.run([_CROSS_LINKER, "-shared", "kernel.o", "-o", "kernel.so"], cwd=folder, check=True)
        emulator = [_EMULATOR, "-L", "/usr/aarch64-linux-gnu"]
        subprocess.run([*emulator, "./emulated", "./kernel.so", "memory"], cwd=folder, check=True)
        memory[:] = np.fromfile(folder / "memory", np.uint8)


def run(target, build, *arguments):
    """Build a program for these arrays and sizes, and call it once."""
    signature = [int if isinstance(each, int) else DType.of(each.dtype) for each in arguments]
    return Program(target, build, *signature)(*arguments)


def apply(target, function, *inputs, result=None, lanes=None):
    """`function` of values, element by element over arrays of one length."""
    out = poisoned(len(inputs[0]), result or inputs[0].dtype)

    def elementwise(k, count, out, *sources):
        for index in k.vectors(count, lanes=lanes):
            out[index] = function(*(source[index] for source in sources))

    run(target, elementwise, len(out), out, *inputs)
    return out


def poisoned(shape, dtype=np.float32):
    array = np.empty(shape, dtype)
    array.view(np.uint8)[...] = POISON
    return array


def _aligned(count):
    memory = np.full(count + ALIGNMENT, GUARD, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:count]


@functools.cache
def _emulation_folder():
    folder = tempfile.TemporaryDirectory()
    source = Path(__file__).with_name("emulated.c")
    subprocess.run([_CROSS_COMPILER, source, "-o", "emulated", "-ldl"], cwd=folder.name, check=True)
    return folder
