"""Building kernels, and their binary cache. A kernel is known by its text, so that any is built only once."""

from __future__ import annotations

import ctypes
import logging
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

from xxhash import xxh3_128_hexdigest

from tensorkiln import settings
from tensorkiln.errors import DeviceError
from tensorkiln.runtime import system
from tensorkiln.runtime.cache.folder import CacheFolder
from tensorkiln.runtime.opencl.calls import DOCTOR, calls, failure, pyopencl, status_name
from tensorkiln.runtime.opencl.code import ENTRY, EXACT_DIVISION, LANGUAGE, KernelCode, excerpt
from tensorkiln.runtime.opencl.discovery import DeviceInfo, vendor_of
from tensorkiln.runtime.process.threads import POLL_SECONDS, require_address_space, stack_size

if TYPE_CHECKING:
    from concurrent.futures import Future

    from tensorkiln.runtime.opencl.bundles import Bundle, BundleQueue

_log = logging.getLogger(__name__)

Task = TypeVar("Task")
Result = TypeVar("Result")

#: The step of a start that this is.
BUILDING = "building for the device"

_BINARY_SIZES, _BINARIES, _KERNEL_COUNT, _BUILD_LOG = 0x1165, 0x1166, 0x1167, 0x1183
_WORK_GROUP_SIZE, _COMPILE_WORK_GROUP_SIZE = 0x11B0, 0x11B1
_FLUSHING = "-cl-denorms-are-zero"
#: Kernels that outlive their models, for the next model that has one of them.
_MAX_KEPT = 1024
#: What a driver's compiler may map. PoCL's aborts if it cannot.
_COMPILER_BYTES = 320 << 20
_PROGRESS_SECONDS = 1.0


class Program:
    """A `cl_program`."""

    def __init__(self, handle: int) -> None:
        self.handle, self._calls = handle, calls()

    @property
    def kernel_count(self) -> int:
        return self._size(_KERNEL_COUNT)

    def binary(self) -> bytes:
        """Empty if the driver gives none."""
        if not (nbytes := self._size(_BINARY_SIZES)):
            return b""
        binary = ctypes.create_string_buffer(nbytes)
        pointer = ctypes.c_void_p(ctypes.addressof(binary))
        return b"" if self._calls.GetProgramInfo(self.handle, _BINARIES, 8, ctypes.byref(pointer), None) else binary.raw

    def _size(self, question: int) -> int:
        size = ctypes.c_size_t()
        return 0 if self._calls.GetProgramInfo(self.handle, question, 8, ctypes.byref(size), None) else size.value

    def __del__(self) -> None:
        if self.handle:
            self._calls.release("Program", self.handle)


class BuiltKernel:
    def __init__(self, program: Program, entry: str, device: DeviceInfo) -> None:
        self.program, self.entry, self._device = program, entry, device

    def instance(self) -> int:
        """A `cl_kernel`, which the caller must release."""
        kernel, status = calls().create("Kernel", self.program.handle, self.entry.encode())
        if status:
            raise failure(self._device, "make a kernel", status)
        return kernel

    @cached_property
    def lower_limit(self) -> int | None:
        """The largest work-group that the driver allows this kernel, if that is less than the kernel is written for."""
        # NVIDIA's answers 256 for every kernel, and fits a kernel's registers to the size that it requires.
        if vendor_of(self._device) == "nvidia":
            return None
        kernel, limit, required = self.instance(), (ctypes.c_size_t * 1)(), (ctypes.c_size_t * 3)()
        for question, answer in ((_WORK_GROUP_SIZE, limit), (_COMPILE_WORK_GROUP_SIZE, required)):
            calls().GetKernelWorkGroupInfo(kernel, None, question, ctypes.sizeof(answer), answer, None)
        calls().release("Kernel", kernel)
        return limit[0] if 0 < limit[0] < required[0] else None


class ProgramCache:
    """The driver's compiler for one device, and the kernels that it has built in this process."""

    def __init__(self, context: int, device: DeviceInfo, identity: str, keeps_denormals: bool) -> None:
        self._context, self.device, self._calls = context, device, calls()
        self._handle = ctypes.c_void_p(device.native.int_ptr)
        is_exact = device.native.single_fp_config & pyopencl().device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = " ".join(
            [LANGUAGE, *[EXACT_DIVISION] * bool(is_exact), *[_FLUSHING] * (not keeps_denormals)]
        ).encode()
        self._salt = identity.encode() + self._options
        #: By `KernelCode.name`.
        self.built: weakref.WeakValueDictionary[str, BuiltKernel] = weakref.WeakValueDictionary()
        self._kept: deque[BuiltKernel] = deque(maxlen=_MAX_KEPT)

    def build(
        self, codes: Sequence[KernelCode], *, uses_cache: bool, progress: Callable[[str], None] | None = None
    ) -> tuple[list[BuiltKernel], int]:
        """The kernels, and how many of them had to be built from source just now."""
        with closing(Build(self, uses_cache=uses_cache, progress=progress)) as build:
            return build.finish(codes), build.from_source

    def keep(self, code: KernelCode, program: Program, entry: str) -> BuiltKernel:
        self.built[code.name] = kernel = BuiltKernel(program, entry, self.device)
        self._kept.append(kernel)
        return kernel

    def key(self, content: bytes) -> str:
        """In the cache's folder."""
        return xxh3_128_hexdigest(self._salt + content)

    def from_binary(self, binary: bytes) -> Program | None:
        arguments = (self._handle, ctypes.c_size_t(len(binary)), ctypes.c_char_p(binary))
        handle, status = self._calls.create("ProgramWithBinary", self._context, 1, *map(ctypes.byref, arguments), None)
        program = Program(handle)
        if status := status or self._link(program):
            _log.info("%s refuses a binary: %s", self.device, status_name(status))
            return None
        return program

    def from_source(self, text: bytes, symbol: str) -> Program:
        arguments: tuple[Any, ...] = (ctypes.c_char_p(text), ctypes.c_size_t(len(text)))
        handle, status = self._calls.create("ProgramWithSource", self._context, 1, *map(ctypes.byref, arguments))
        program = Program(handle)
        if status := status or self._link(program):
            log = excerpt(self._log_of(program)) if handle else ""
            raise DeviceError(
                f"{self.device} cannot build the kernel '{symbol}': {status_name(status)}.{log}\n"
                f"Update the driver, which is {self.device.driver}, or use device='cpu'. "
                f"`kiln inspect --stage opencl` prints the source, and {DOCTOR}"
            )
        return program

    def _link(self, program: Program) -> int:
        return int(self._calls.BuildProgram(program.handle, 1, ctypes.byref(self._handle), self._options, None, None))

    def _log_of(self, program: Program) -> str:
        size, ask = ctypes.c_size_t(), self._calls.GetProgramBuildInfo
        ask(program.handle, self._handle, _BUILD_LOG, 0, None, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value + 1)
        ask(program.handle, self._handle, _BUILD_LOG, size.value, text, None)
        return text.value.decode(errors="replace")


class Build:
    """Getting one model's kernels: from this process, from the artifact's binaries, from the cache, or from source.

    The cache has an entry for each bundle's binary, and one for each kernel, which holds its bundle's key.
    """

    def __init__(
        self, programs: ProgramCache, *, uses_cache: bool, progress: Callable[[str], None] | None = None
    ) -> None:
        self._programs, self._uses_cache, self._progress = programs, uses_cache, progress or _log.info
        self._kernels: dict[str, BuiltKernel] = {}
        self._queued: set[str] = set()
        self._next_report = 0.0
        self.from_source = 0

    def foresee(self, symbol: str, text: str) -> None:
        """A kernel that `finish` will be asked for. Other processes may build it meanwhile."""
        code = KernelCode(symbol, text.encode())
        if code.name not in self._programs.built and not self._bundle_key(code):
            self._enqueue(code)

    def flush(self) -> None:
        """All have been foreseen."""
        if self._queued:
            self._queue.flush()

    def finish(self, codes: Sequence[KernelCode]) -> list[BuiltKernel]:
        self._kernels |= {code.name: kernel for code in codes if (kernel := self._programs.built.get(code.name))}
        self._restore(self._missing(codes), lambda code: code.binary, lambda binary: binary)
        self._restore(self._missing(codes), self._bundle_key, self._read)
        # The longest go first, so that none is left to run alone at the end.
        for code in sorted(self._missing(codes), key=lambda code: -len(code.text)):
            self._enqueue(code)
        if self._queued:
            self._build_queued()
        return [self._kernels[code.name] for code in codes]

    def binaries(self, codes: Sequence[KernelCode]) -> dict[tuple[str, ...], bytes]:
        """For a file: each bundle, by its kernels' symbols. What shares one with another model is built again."""
        sharers: dict[Program, list[KernelCode]] = {}
        for code, kernel in zip(codes, self.finish(codes), strict=True):
            sharers.setdefault(kernel.program, []).append(code)
        for program, own in sharers.items():
            if program.kernel_count > len(own) or self._kernels[own[0].name].entry == ENTRY:
                for code in own:
                    self._enqueue(code)
        if self._queued:
            self._build_queued()
        symbols: dict[Program, list[str]] = {}
        for code in codes:
            symbols.setdefault(self._kernels[code.name].program, []).append(code.symbol)
        return {tuple(own): program.binary() for program, own in symbols.items()}

    def close(self) -> None:
        if self._queued:
            self._queue.close()
            self._queued.clear()
            del self._queue

    @cached_property
    def _queue(self) -> BundleQueue:
        from tensorkiln.runtime.opencl.bundles import BundleQueue

        return BundleQueue(self._programs.device)

    @cached_property
    def _folder(self) -> CacheFolder | None:
        with suppress(OSError):
            if self._uses_cache:
                (folder := CacheFolder(settings.cache_folder())).prepare()
                return folder
        return None

    def _missing(self, codes: Iterable[KernelCode]) -> list[KernelCode]:
        return [code for code in codes if code.name not in self._kernels and code.name not in self._queued]

    def _enqueue(self, code: KernelCode) -> None:
        if code.name not in self._queued:
            self._queued.add(code.name)
            self._queue.add(code)

    def _read(self, key: bytes) -> bytes:
        return (self._folder and self._folder.binaries.read(key.decode())) or b""

    def _bundle_key(self, code: KernelCode) -> bytes:
        return self._read(self._programs.key(code.name.encode()).encode())

    def _restore(
        self, codes: Sequence[KernelCode], locate: Callable[[KernelCode], bytes], read: Callable[[bytes], bytes]
    ) -> None:
        """Kernels that `locate` puts in one place share the binary that is read from there."""
        places: dict[bytes, list[KernelCode]] = {}
        for code in codes:
            if place := locate(code):
                places.setdefault(place, []).append(code)

        def load(place: bytes) -> Program | None:
            return self._programs.from_binary(binary) if (binary := read(place)) else None

        for (place, sharers), program in zip(places.items(), list(in_threads(load, list(places))), strict=True):
            if program is None:
                continue
            for code in sharers:
                entry = ENTRY if place == code.binary and not code.is_bundled else code.name
                self._kernels[code.name] = self._programs.keep(code, program, entry)

    def _build_queued(self) -> None:
        require_address_space(_COMPILER_BYTES, "build OpenCL kernels")
        self._next_report, left = time.monotonic() + _PROGRESS_SECONDS, []
        for bundle, binary in self._queue.drain():
            if binary and (program := self._programs.from_binary(binary)):
                self._accept(bundle, program, binary)
            else:
                left.append(bundle)
        for built in in_threads(self._compile, left):
            for each in built:
                self._accept(*each)
        self.close()

    def _compile(self, bundle: Bundle) -> list[tuple[Bundle, Program, bytes]]:
        """If the driver refuses a bundle, its kernels are built apart, so that the error names the right one."""
        try:
            program = self._programs.from_source(bundle.text, bundle[0].symbol)
        except DeviceError:
            if len(bundle) == 1:
                raise
            return [each for part in bundle.parts() for each in self._compile(part)]
        return [(bundle, program, program.binary() if self._uses_cache else b"")]

    def _accept(self, bundle: Bundle, program: Program, binary: bytes) -> None:
        programs = self._programs
        self._kernels |= {code.name: programs.keep(code, program, code.name) for code in bundle}
        if binary and self._folder:
            self._folder.binaries.write(key := programs.key(binary), binary)
            for code in bundle:
                self._folder.binaries.write(programs.key(code.name.encode()), key.encode())
        self.from_source += len(bundle)
        if time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + _PROGRESS_SECONDS
            self._progress(f"{BUILDING}: {len(self._queued & self._kernels.keys())} of {len(self._queued)} kernels")


def in_threads(function: Callable[[Task], Result], tasks: Sequence[Task]) -> Iterator[Result]:
    """The results, in order. After an error or Ctrl-C, no more calls begin, and those under way are abandoned."""
    if not tasks:
        return
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(system.usable_cores(), "tensorkiln-opencl")
    try:
        with stack_size():
            futures = [pool.submit(function, task) for task in tasks]
        yield from map(_result_of, futures)
        pool.shutdown()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def in_background(function: Callable[[], Result]) -> Callable[[], Result]:
    """Starts it on another thread, and gives what waits for its result."""
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(1, "tensorkiln-opencl")
    with stack_size():
        future = pool.submit(function)
    pool.shutdown(wait=False)
    return partial(_result_of, future)


def _result_of(future: Future[Result]) -> Result:
    from concurrent.futures import wait

    while wait([future], POLL_SECONDS).not_done:
        pass
    return future.result()
