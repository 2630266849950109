"""Getting an artifact, from the cache or through the compiler, and saving it."""

from __future__ import annotations

import gc
import logging
import os
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from tensorkiln.errors import ArtifactError, DeviceError, Error, ModelError, NeedsValues
from tensorkiln.frontends.source import Frontend, Source
from tensorkiln.options import CompileOptions, RuntimeConfig
from tensorkiln.runtime import system
from tensorkiln.runtime.artifact.format import Artifact, Variant
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.runtime.cache.artifacts import find_or_build
from tensorkiln.runtime.executable import opened_device, variant_for
from tensorkiln.runtime.files.atomic import check_destination
from tensorkiln.runtime.files.snapshots import FileChangedError
from tensorkiln.runtime.files.sources import SourceFiles
from tensorkiln.runtime.linking.linker import release_llvm_pages
from tensorkiln.runtime.process.threads import interruptible, on_large_stack
from tensorkiln.targets import gpus

if TYPE_CHECKING:
    from tensorkiln.runtime.opencl.device import Device
    from tensorkiln.runtime.opencl.programs import Build

Progress = Callable[[str], None]

_log = logging.getLogger(__name__)

# Tidying up takes as long as compiling a tiny model does, so it is left out after a small artifact that cost little.
_SMALL_ARTIFACT = 1 << 20
_LITTLE_MEMORY = 100 << 20


def log_progress(step: str) -> None:
    _log.info("%s", step)


@on_large_stack
@interruptible()
def build_artifact(
    source: Source,
    options: CompileOptions,
    *,
    uses_cache: bool,
    progress: Progress = log_progress,
    driver: Build | None = None,
) -> MappedArtifact:
    with reading(source.files), ExitStack() as compiling:
        build = _Build(source, options, progress, compiling, driver)
        if uses_cache and (identity := source.cache_identity) is not None:
            artifact = find_or_build(
                identity,
                options.key(),
                build.run,
                progress,
                build.prepare,
                lambda: source.is_self_contained,
                source.check,
            )
        else:
            artifact = MappedArtifact.in_memory(build.run())
        build.tidy_up(artifact)
        return artifact


def build_runnable(
    source: Source, options: CompileOptions, config: RuntimeConfig, progress: Progress = log_progress
) -> tuple[MappedArtifact, CompileOptions]:
    """Has the driver of a device build the kernels too. Gives the options that it ended with, which those may limit."""
    build = partial(build_artifact, source, uses_cache=config.uses_cache, progress=progress)
    if all(target.name != gpus.PRESENT for target in options.targets):
        return build(options), options
    from tensorkiln.api.devices import build_for_device

    return build_for_device(build, options, config, progress)


class _Build:
    """One run of the compiler, which goes on generating code until its artifact is written and `scope` ends."""

    def __init__(
        self, source: Source, options: CompileOptions, progress: Progress, scope: ExitStack, driver: Build | None
    ) -> None:
        self._source, self._options, self._progress, self._scope = source, options, progress, scope
        self._driver, self._memory_before = driver, 0
        self._collect: Callable[[], object] | None = None

    def prepare(self, *, has_idle_core: bool = False) -> None:
        """Loads the compiler. The cache calls this while it hashes a model that it cannot have."""
        if self._collect:
            return
        self._memory_before = system.resident_bytes()
        self._progress("loading the compiler")
        from tensorkiln.runtime.process.garbage import collector_paused

        self._collect = self._scope.enter_context(collector_paused())
        if has_idle_core:
            from tensorkiln.emit.llvm import start_workers

            start_workers(1)  # It gets ready during the next import.
        import_module("tensorkiln.pipeline")

    def run(self) -> Artifact:
        self.prepare(has_idle_core=True)
        from tensorkiln import pipeline
        from tensorkiln.emit.llvm import CodeGenerator

        generator = self._scope.enter_context(closing(CodeGenerator()))
        try:
            return pipeline.build(self._source, self._options, self._progress, generator, self._driver)
        except NeedsValues as need:
            need.manifest = self._source.frontend.ports(self._options)
            raise need.with_traceback(None) from None

    def tidy_up(self, artifact: MappedArtifact) -> None:
        """Graphs are full of cycles, and they hold the source's weights."""
        if self._collect and (
            artifact.nbytes > _SMALL_ARTIFACT or system.resident_bytes() - self._memory_before > _LITTLE_MEMORY
        ):
            # A model in memory may have made its graph before the compile began.
            (gc.collect if isinstance(self._source.content, Frontend) else self._collect)()
            system.release_free_memory()
            release_llvm_pages()


@contextmanager
def reading(files: SourceFiles | None) -> Iterator[None]:
    """Checks that what the block read has stayed whole, and lets go of the files, which Windows locks while mapped."""
    try:
        yield
        if files:
            files.check_reads()
    except FileChangedError as error:
        raise ModelError(f"{error}.") from None
    except Error as error:
        # A notebook keeps the last error, whose frames would keep the graph and its weights.
        cause: BaseException | None = error
        while cause:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        raise
    finally:
        if files and files.is_mapped:
            gc.collect()


def prepare_device(artifact: MappedArtifact, config: RuntimeConfig) -> None:
    """Tests a GPU's matrix unit if the artifact could use it. That takes the compiler, so `Executable` cannot."""
    with suppress(DeviceError):  # An unpickled model may have no device here, which its first call will say.
        if (device := opened_device(config.device)) and device.claimed_unit and not device.verdict:
            from tensorkiln.api.devices import verify_unit_for

            verify_unit_for(artifact, device)


def save_artifact(
    artifact: MappedArtifact,
    path: str | os.PathLike[str],
    config: RuntimeConfig,
    sources: Iterable[Path],
    *,
    is_fresh: bool,
) -> None:
    """Adds the device's binaries. A fresh artifact holds only OpenCL C, so that it outlives a driver in the cache."""
    device = opened_device(config.device)
    check_destination(path, sources, ArtifactError)
    changed = None
    if gpus.PRESENT in artifact.targets:
        device = device or opened_device(gpus.PRESENT if is_fresh else "cpu")
        if device and (is_fresh or variant_for(artifact, device).target == gpus.PRESENT):
            changed = _with_binaries(artifact, device, config.uses_cache)
    artifact.save(path, changed)


def _with_binaries(artifact: MappedArtifact, device: Device, uses_cache: bool) -> Variant:
    from tensorkiln.runtime.opencl import programs, variants

    with closing(programs.Build(device.programs, uses_cache=uses_cache)) as build:
        return variants.with_own_binaries(artifact.variant(gpus.PRESENT), device, build)
