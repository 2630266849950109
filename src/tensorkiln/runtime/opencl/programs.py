"""Building kernels, and their binary cache. Each is a `cl_program` of its own, so any text is built only once."""

from __future__ import annotations

import ctypes
import logging
import sys
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from xxhash import xxh3_128_hexdigest

from tensorkiln import settings
from tensorkiln.errors import DeviceError
from tensorkiln.runtime import system
from tensorkiln.runtime.cache.folder import CacheFolder
from tensorkiln.runtime.opencl.calls import DOCTOR, calls, failure, pyopencl, status_name
from tensorkiln.runtime.opencl.discovery import DeviceInfo, vendor_of
from tensorkiln.runtime.process.threads import POLL_SECONDS, require_address_space, stack_size

if TYPE_CHECKING:
    from tensorkiln.runtime.process.workers import WorkerPool

_log = logging.getLogger(__name__)

Result = TypeVar("Result")

#: Some drivers print their warnings.
LANGUAGE = "-cl-std=CL1.2 -w"
EXACT_DIVISION = "-cl-fp32-correctly-rounded-divide-sqrt"

_BINARY_SIZES, _BINARIES, _BUILD_LOG = 0x1165, 0x1166, 0x1183
#: Programs that outlive their models, for the next model with such a kernel.
_MAX_KEPT = 1024
_MAX_LOG_LINES = 12
#: What a driver's compiler may map. PoCL's aborts if it cannot.
_COMPILER_BYTES = 320 << 20


class KernelCode(NamedTuple):
    """One kernel of an artifact."""

    symbol: str
    text: bytes
    #: What the artifact holds for this device, if anything.
    binary: bytes | None = None


class BuiltProgram:
    def __init__(self, handle: int) -> None:
        self.handle, self._calls = handle, calls()
        self.is_from_source = False

    def binary(self) -> bytes:
        """Empty if the driver gives none."""
        size = ctypes.c_size_t()
        if self._calls.GetProgramInfo(self.handle, _BINARY_SIZES, 8, ctypes.byref(size), None) or not size.value:
            return b""
        binary = ctypes.create_string_buffer(size.value)
        pointer = ctypes.c_void_p(ctypes.addressof(binary))
        return b"" if self._calls.GetProgramInfo(self.handle, _BINARIES, 8, ctypes.byref(pointer), None) else binary.raw

    def __del__(self) -> None:
        if self.handle:
            self._calls.release("Program", self.handle)


class ProgramCache:
    def __init__(self, context: int, device: DeviceInfo, identity: str) -> None:
        self._context, self._device, self._calls = context, device, calls()
        self._handle = ctypes.c_void_p(device.native.int_ptr)
        is_exact = device.native.single_fp_config & pyopencl().device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = f"{LANGUAGE} {EXACT_DIVISION}".encode() if is_exact else LANGUAGE.encode()
        self._salt = identity.encode() + self._options
        self._built: weakref.WeakValueDictionary[str, BuiltProgram] = weakref.WeakValueDictionary()
        self._kept: deque[BuiltProgram] = deque(maxlen=_MAX_KEPT)

    def build(self, codes: Sequence[KernelCode], *, uses_cache: bool) -> tuple[list[BuiltProgram], int]:
        """The programs, and how many of them had to be built from source just now."""
        keys = [xxh3_128_hexdigest(self._salt + code.text) for code in codes]
        programs = {key: program for key in keys if (program := self._built.get(key))}
        missing = {key: code for key, code in zip(keys, codes, strict=True) if key not in programs}
        fresh = self._build_all(missing, _usable_folder() if uses_cache else None) if missing else {}
        self._built.update(fresh)
        self._kept.extend(fresh.values())
        programs |= fresh
        return [programs[key] for key in keys], sum(program.is_from_source for program in fresh.values())

    def new_kernel(self, program: BuiltProgram, entry: str) -> int:
        kernel, status = self._calls.create("Kernel", program.handle, entry.encode())
        if status:
            raise failure(self._device, "make a kernel", status)
        return kernel

    def _build_all(self, codes: Mapping[str, KernelCode], folder: CacheFolder | None) -> dict[str, BuiltProgram]:
        def restore(key: str) -> BuiltProgram | None:
            if (binary := codes[key].binary) and (program := self._from_binary(binary)):
                return program
            return self._from_binary(binary) if folder and (binary := folder.binaries.read(key)) else None

        def build(key: str) -> BuiltProgram:
            binary = from_workers.get(codes[key].text)
            program = (self._from_binary(binary) if binary else None) or self._from_source(codes[key])
            program.is_from_source = True
            if folder and (binary := program.binary()):
                folder.binaries.write(key, binary)
            return program

        programs = {key: program for key, program in in_threads(restore, list(codes)).items() if program}
        # The longest go first, so that none is left to run alone at the end.
        missing = sorted(codes.keys() - programs.keys(), key=lambda key: -len(codes[key].text))
        if not missing:
            return programs
        require_address_space(_COMPILER_BYTES, "build OpenCL kernels")
        from_workers = build_in_workers(self._device, [codes[key].text for key in missing])
        return programs | in_threads(build, missing)

    def _from_binary(self, binary: bytes) -> BuiltProgram | None:
        arguments = (self._handle, ctypes.c_size_t(len(binary)), ctypes.c_char_p(binary))
        handle, status = self._calls.create("ProgramWithBinary", self._context, 1, *map(ctypes.byref, arguments), None)
        program = BuiltProgram(handle)
        if status := status or self._link(program):
            _log.info("%s refuses a binary: %s", self._device, status_name(status))
            return None
        return program

    def _from_source(self, code: KernelCode) -> BuiltProgram:
        arguments: tuple[Any, ...] = (ctypes.c_char_p(code.text), ctypes.c_size_t(len(code.text)))
        handle, status = self._calls.create("ProgramWithSource", self._context, 1, *map(ctypes.byref, arguments))
        program = BuiltProgram(handle)
        if status := status or self._link(program):
            log = excerpt(self._log_of(program)) if handle else ""
            raise DeviceError(
                f"{self._device} cannot build the kernel '{code.symbol}': {status_name(status)}.{log}\n"
                f"Update the driver, which is {self._device.driver}, or use device='cpu'. "
                f"`kiln inspect --stage opencl` prints the source, and {DOCTOR}"
            )
        return program

    def _link(self, program: BuiltProgram) -> int:
        return int(self._calls.BuildProgram(program.handle, 1, ctypes.byref(self._handle), self._options, None, None))

    def _log_of(self, program: BuiltProgram) -> str:
        size, ask = ctypes.c_size_t(), self._calls.GetProgramBuildInfo
        ask(program.handle, self._handle, _BUILD_LOG, 0, None, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value + 1)
        ask(program.handle, self._handle, _BUILD_LOG, size.value, text, None)
        return text.value.decode(errors="replace")


def excerpt(log: str) -> str:
    """The start of a compiler's output, indented on lines of its own."""
    return "".join(f"\n  {line[:200]}" for line in log.strip().splitlines()[:_MAX_LOG_LINES])


def in_threads(function: Callable[[str], Result], keys: Sequence[str]) -> dict[str, Result]:
    """The result for each key. After an error or Ctrl-C, no more calls begin, and those under way are abandoned."""
    from concurrent.futures import ThreadPoolExecutor, wait

    pool = ThreadPoolExecutor(system.usable_cores(), "tensorkiln-opencl")
    try:
        with stack_size():
            futures = {key: pool.submit(function, key) for key in keys}
        for future in futures.values():
            while wait([future], POLL_SECONDS).not_done:
                pass
            future.result()
        pool.shutdown()
        return {key: future.result() for key, future in futures.items()}
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _usable_folder() -> CacheFolder | None:
    folder = CacheFolder(settings.cache_folder())
    with suppress(OSError):
        folder.prepare()
        return folder
    return None


#: A process takes as long to start as ten kernels take to build, and its driver takes some of the device's memory.
_KERNELS_FOR_A_PROCESS, _BYTES_FOR_A_PROCESS, _MAX_PROCESSES = 12, 2 << 30, 8


@cache
def _pool() -> WorkerPool:
    from tensorkiln.runtime.process.workers import WorkerPool

    file, folders = Path(__file__).with_name("device.py"), [*sys.path, str(Path(__file__).parents[3])]
    return WorkerPool("builds OpenCL kernels", str(file), "binary_of", folders)


def processes_for(device: DeviceInfo, kernels: int) -> int:
    """NVIDIA's compiler admits one thread at a time, so only processes build in parallel. Zero if they do not pay."""
    if vendor_of(device) != "nvidia":
        return 0
    limits = kernels // _KERNELS_FOR_A_PROCESS, device.memory_bytes // _BYTES_FOR_A_PROCESS, system.usable_cores()
    return count if (count := min(*limits, _MAX_PROCESSES)) > 1 else 0


def build_in_workers(device: DeviceInfo, texts: Sequence[bytes]) -> dict[bytes, bytes]:
    """Binaries by their text, if this pays. What is left out is for the caller to build, or to explain."""
    if not (processes := processes_for(device, len(texts))):
        return {}
    from tensorkiln.runtime.process.workers import WorkerError

    try:
        binaries = _pool().map(((device.id, text) for text in texts), processes)
    except (WorkerError, MemoryError):
        return {}
    finally:
        _pool().stop()
    return {text: binary for text, binary in zip(texts, binaries, strict=True) if binary}
