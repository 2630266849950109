"""From a source to a mapped artifact: out of the cache if it is there, and through the compiler if not."""

from __future__ import annotations

import gc
import logging
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from tensorkiln.api.model import Model
from tensorkiln.api.options import Request
from tensorkiln.api.provenance import Provenance
from tensorkiln.api.sources import Source
from tensorkiln.api.widening import OverflowRecord, Widener, warn_of_wide
from tensorkiln.errors import Error, ModelError, NeedsValues
from tensorkiln.runtime import system
from tensorkiln.runtime.artifact.format import Artifact, Json
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.runtime.cache.artifacts import find_or_build
from tensorkiln.runtime.files.snapshots import FileChangedError
from tensorkiln.runtime.files.sources import SourceFiles
from tensorkiln.runtime.linking.linker import release_llvm_pages
from tensorkiln.runtime.loader import opened_device, runner_for
from tensorkiln.runtime.runner import Runner

Progress = Callable[[str], None]

_log = logging.getLogger(__name__)

# Tidying up takes as long as compiling a tiny model does, so it is left out after a small artifact that cost little.
_SMALL_ARTIFACT = 1 << 20
_LITTLE_MEMORY = 100 << 20


def log_progress(step: str) -> None:
    _log.info("%s", step)


def model_for(
    source: Source,
    request: Request,
    *,
    threads: int | None,
    cache: bool,
    progress: Progress = log_progress,
    examples: object = None,
) -> Model:
    request, findings = with_findings(request, source.cached_content if cache else None)
    provenance = Provenance(source, request, uses_cache=cache)
    provenance.startup.begin("looking in the cache")
    artifact = artifact_for(source, request, cache=cache, progress=provenance.startup.following(progress))
    provenance.startup.stop()
    model = Model(artifact, threads=threads, provenance=provenance)
    keep_in_range(model, findings, examples)
    return model


def with_findings(request: Request, content: SourceFiles | bytes | None) -> tuple[Request, OverflowRecord | None]:
    """Under fp16, the request that keeps wide whatever has overflowed before. `content` is as for `artifact_of`."""
    if request.precision != "fp16":
        return request, None
    findings = OverflowRecord(content)
    return findings.applied_to(request), findings


def keep_in_range(model: Model, findings: OverflowRecord | None, examples: object) -> None:
    """Has a model in fp16 widen what overflows, now on the examples and later in any run."""
    if findings:
        widener = add_widener(model, findings)
        if arrays := model._example_arrays(examples):
            model._provenance.startup.begin("checking the range of fp16")
            model._artifact = widener.for_examples(model._artifact, arrays)
            model._provenance.startup.stop()
    warn_of_wide(model._artifact)


def add_widener(model: Model, findings: OverflowRecord) -> Widener:
    provenance, device, threads = model._provenance, model._device_name, model._threads
    cache, key = provenance.uses_cache, provenance.key

    def recompile(request: Request, is_kept: bool) -> MappedArtifact:
        from tensorkiln import pipeline

        source, _ = provenance.recall()
        content = None if not (cache and is_kept) else source if isinstance(source, SourceFiles | bytes) else key
        with reading(source if isinstance(source, SourceFiles) else None):
            build = partial(pipeline.build, source, request.for_pipeline())
            artifact = artifact_of(content, request, build, log_progress)
        if is_kept:
            provenance.request = request
        return artifact

    def new_runner(artifact: MappedArtifact) -> Runner:
        return runner_for(artifact, opened_device(device), threads, uses_cache=cache)

    assert provenance.request
    model._widener = Widener(findings, provenance.request, new_runner, recompile)
    return model._widener


def artifact_for(source: Source, request: Request, *, cache: bool, progress: Progress = log_progress) -> MappedArtifact:
    def build() -> Artifact:
        progress("loading the compiler")
        from tensorkiln.emit.llvm import start_workers

        start_workers(1)  # It gets ready during the next import.
        from tensorkiln import pipeline

        try:
            return pipeline.build(source.for_compiler(), request.for_pipeline(), progress)
        except NeedsValues as need:
            need.manifest = declared_manifest(source, request)
            raise need.with_traceback(None) from None

    with reading(source.files):
        return artifact_of(source.cached_content if cache else None, request, build, progress)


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


def artifact_of(
    content: SourceFiles | bytes | None, request: Request, build: Callable[[], Artifact], progress: Progress
) -> MappedArtifact:
    """`content` is what the cache knows the model by. With None, the cache is not used."""
    memory_before: int | None = None

    def build_once() -> Artifact:
        nonlocal memory_before
        memory_before = system.resident_bytes()
        return build()

    if content is None:
        artifact = MappedArtifact.in_memory(build_once())
    else:
        artifact = find_or_build(content, request.key(), build_once, progress)
    if memory_before is None:
        return artifact
    if artifact.nbytes > _SMALL_ARTIFACT or system.resident_bytes() - memory_before > _LITTLE_MEMORY:
        # Graphs are full of cycles, and they hold the source's weights.
        gc.collect()
        system.release_free_memory()
        release_llvm_pages()
    return artifact


def declared_manifest(source: Source, request: Request) -> Json:
    """The inputs, outputs and metadata of a model that cannot be compiled as it stands."""
    from tensorkiln.frontends.onnx import declarations, signatures

    shape_options = signatures.ShapeOptions(request.shapes, request.example_shapes, {})
    return declarations.declared_manifest(source.content, shape_options, request.fed)
