"""The compiled programs of eager operators: their cache on disk, their common build, and their shared workspace."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import asdict
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch

from tensorkiln import settings
from tensorkiln.api.build import build_artifact
from tensorkiln.api.compile import compile_source
from tensorkiln.api.model import Model
from tensorkiln.errors import DeviceError, UnsupportedError
from tensorkiln.frontends.source import Frontend, Imported, Source
from tensorkiln.frontends.torch.frontend import TracedNetwork
from tensorkiln.graph import Network
from tensorkiln.options import CompileOptions
from tensorkiln.runtime.abi import Field
from tensorkiln.runtime.cache.artifacts import compiler_identity
from tensorkiln.runtime.cache.folder import CacheFolder
from tensorkiln.runtime.context import Context
from tensorkiln.runtime.opencl import tensors, variants
from tensorkiln.runtime.opencl.code import KernelCode
from tensorkiln.runtime.opencl.programs import Build
from tensorkiln.runtime.opencl.runner import DeviceRunner, Launcher
from tensorkiln.runtime.runner import Runner, RunnerGroup
from tensorkiln.targets import gpus
from tensorkiln.torch.eager.device import ocl_device, ocl_options
from tensorkiln.torch.hooks import compiling

_MIN_WORKSPACE = 1 << 20

_lock = threading.RLock()
_unbuilt: dict[str, KernelCode] = {}
_programs: weakref.WeakSet[Program] = weakref.WeakSet()
#: By size.
_workspaces: weakref.WeakValueDictionary[int, tensors.DeviceTensor] = weakref.WeakValueDictionary()


class Program:
    """Compiled at once, which is quick. The driver is slow, and is not waited for until the `model` is needed."""

    def __init__(self, frontend: Frontend) -> None:
        self._source, options = Source(frontend), ocl_options()
        with _lock:
            try:
                artifact = build_artifact(
                    self._source, options.compile_options, uses_cache=True, driver=_common_build()
                )
            except DeviceError as error:  # The device lacks something, such as float64.
                raise UnsupportedError(str(error).partition("\n")[0]) from None
            variant = artifact.variant(gpus.PRESENT)
            _unbuilt.update((code.name, code) for code in variants.codes_of(variant, ocl_device()))
        #: Whether a kernel checks indices or divisors.
        self.can_fault = any("status" in dispatch for dispatch in variant.program["dispatches"])
        self.is_built = False

    @cached_property
    def model(self) -> Model:
        with _lock, compiling():
            _finish_build()
            model = compile_source(self._source, ocl_options().compile_options, ocl_options().config)
            model.specializer.executable.group = _SharedWorkspace()
            model.specializer.executable.runner  # noqa: B018
        self.is_built = True
        _programs.add(self)
        return model

    def launcher(self, inputs: Sequence[Any]) -> Launcher | None:
        """For more calls like one that has just run on these inputs."""
        runner = self.model.specializer.executable.runner
        assert isinstance(runner, DeviceRunner)
        if not all(type(each) is tensors.DeviceTensor for each in inputs):
            return None
        return runner.launcher(tuple(each.shape for each in inputs))


class _CommonBuild(Build):
    """One build for the kernels of all new programs. Its worker processes begin while more operators are traced."""

    def __init__(self) -> None:
        super().__init__(ocl_device().programs, uses_cache=True)

    def flush(self) -> None:
        """The end of one program is not the end of the work."""


@cache
def _common_build() -> _CommonBuild:
    return _CommonBuild()


def _finish_build() -> None:
    if _unbuilt:
        build = _common_build()
        _common_build.cache_clear()
        # A kernel that the driver refuses is refused again when its own program is loaded.
        with closing(build), suppress(DeviceError):
            build.finish(list(_unbuilt.values()))
        _unbuilt.clear()


class _SharedWorkspace(RunnerGroup):
    """Programs run one after another on one queue, so their arenas share a block of each power of two."""

    def add(self, runner: Runner, context: Context) -> None:
        # Trimming counts calls, and a step has thousands. As on other devices, memory stays until `empty_cache`.
        context.serve(Field.AGE_OTHERS, None)
        held, shared, device = context.blocks, _workspaces, ocl_device()

        def allocate(nbytes: int) -> int:
            size = max(1 << (nbytes - 1).bit_length(), _MIN_WORKSPACE)
            try:
                # A program's second block is in use at the same time as its first.
                if held or size > device.memory.page_bytes:
                    block: Any = device.memory.allocate(nbytes)
                elif (block := shared.get(size)) is None:
                    block = shared[size] = tensors.empty(device, (size,), np.dtype(np.uint8))
            except MemoryError:
                return 0
            held[block.address] = block
            return int(block.address)

        context.serve(Field.ALLOCATE, allocate)


def release_workspaces() -> None:
    for program in list(_programs):
        program.model.specializer.executable.runner.forget_contexts()


class Recalled(Frontend):
    """A network that is known by its fingerprint, and is made only if the cache lacks its artifact."""

    def __init__(self, fingerprint: bytes, make: Callable[[], Network], made: Network | None = None) -> None:
        self.fingerprint, self._make, self._made = fingerprint, make, made

    @staticmethod
    def of(network: Network, make: Callable[[], Network]) -> Recalled:
        return Recalled(TracedNetwork(network, make).fingerprint or b"", make, network)

    def read(self, options: CompileOptions) -> Imported:
        network, self._made = self._made, None
        return Imported(network or self._make(), {})

    def retained(self) -> Frontend:
        return Recalled(self.fingerprint or b"", self._make)


class Notebook:
    """What tracing has shown of the calls that differ only in their sizes, kept in the cache for later processes."""

    def __init__(self, subject: str) -> None:
        self._subject = f"{subject} on 'ocl', under PyTorch {torch.__version__} and {compiler_identity()}"
        self._notes = CacheFolder(settings.cache_folder()).notes

    def entries(self) -> Sequence[tuple[str, dict[str, Any]]]:
        """The fingerprint of each network in hexadecimal, and the fields of its interface."""
        return self._notes.recall(self._subject) or []

    def add(self, frontend: Frontend, interface: Any) -> None:
        self._notes.remember(self._subject, [*self.entries(), ((frontend.fingerprint or b"").hex(), asdict(interface))])
