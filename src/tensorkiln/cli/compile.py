"""`kiln compile`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated

import typer

from tensorkiln.api.options import Request
from tensorkiln.api.sources import Source
from tensorkiln.cli import arguments
from tensorkiln.cli.output import bytes_text, note, print_json, say, seconds_text, showing_progress
from tensorkiln.errors import InputError, NeedsValues
from tensorkiln.runtime.files.atomic import check_destination
from tensorkiln.targets import best_runnable, gpus, host


def compile(
    model: arguments.ModelName,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="The .kiln file to write.")
    ] = None,
    c_library: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write an object file, a header and the weights there.")
    ] = None,
    name: Annotated[
        str, typer.Option("--name", metavar="NAME", help="Names the C library's files and symbols.")
    ] = "model",
    targets: arguments.Targets = None,
    device: arguments.Device = "cpu",
    precision: arguments.Precision = None,
    shapes: arguments.Shapes = None,
    no_cache: arguments.NoCache = False,
    as_json: arguments.AsJson = False,
) -> None:
    """Compile a model ahead of time. One .kiln file may hold several targets."""
    started = time.perf_counter()
    request = arguments.compile_request(device=device, precision=precision, shapes=shapes, targets=targets)
    source = Source.of(model)
    if output is None and c_library is None:
        raise InputError("say what to write: -o model.kiln, or --c-library DIR.")
    if output:
        _check_destination(output, source)
    try:
        written = _write(source, request, output, c_library, name, cache=not no_cache)
    except NeedsValues as need:
        from tensorkiln.api.building import declared_manifest

        need.manifest = need.manifest or declared_manifest(source, request)
        remedy = "make them constants of the ONNX model" if need.names else "fix them with --shape"
        remedy = "export it with tensors in their place" if need.has_containers else remedy
        raise InputError(f"{need} To compile it ahead of time, {remedy}.") from None

    seconds, names = time.perf_counter() - started, [target.name for target in request.targets]
    if targets:
        _note_if_foreign(request)
    if as_json:
        files = [{"path": str(path), "bytes": path.stat().st_size} for path in written]
        print_json({"files": files, "targets": names, "seconds": seconds})
        return
    say(f"Compiled for {', '.join(names)} in {seconds_text(seconds)}.")
    for path in written:
        say(f"Wrote {path} ({bytes_text(path.stat().st_size)})")


def _check_destination(output: Path, source: Source) -> None:
    """Finds before the compile what would go wrong after it."""
    if not output.absolute().parent.is_dir():
        raise InputError(f"cannot write '{output}': the folder '{output.parent}' does not exist.")
    check_destination(output, source.paths)


def _write(
    source: Source, request: Request, output: Path | None, c_library: Path | None, name: str, *, cache: bool
) -> list[Path]:
    from tensorkiln.api.building import artifact_for, with_findings
    from tensorkiln.api.saving import save
    from tensorkiln.api.widening import warn_of_wide
    from tensorkiln.runtime.loader import opened_device

    request, _ = with_findings(request, source.cached_content if cache else None)
    written = []
    with showing_progress() as progress:
        if c_library:
            progress("loading the compiler")
            from tensorkiln.c_library import write_c_library

            written += write_c_library(source.for_compiler(), request.for_pipeline(), c_library, name, progress)
        if output:
            artifact = artifact_for(source, request, cache=cache, progress=progress)
            if any(target.name == gpus.PRESENT for target in request.targets):
                progress("building for the device")
            save(artifact, output, opened_device(request.device), source.paths, is_fresh=True, uses_cache=cache)
            warn_of_wide(artifact)
            written.append(output)
    return written


def _note_if_foreign(request: Request) -> None:
    if not any(target.gpu for target in request.targets) and best_runnable(request.targets) is None:
        note(f"note: this is for another machine, and will not run on this one ({host().name}).")
