"""`kiln compile`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated

import typer

from tensorkiln.cli import arguments
from tensorkiln.cli.output import bytes_text, note, print_json, say, seconds_text, showing_progress
from tensorkiln.errors import InputError, NeedsValues
from tensorkiln.frontends.source import Source
from tensorkiln.options import CompileOptions, RuntimeConfig
from tensorkiln.runtime.files.atomic import check_destination
from tensorkiln.targets import best_runnable, host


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
    signature: arguments.Signature = None,
    no_cache: arguments.NoCache = False,
    as_json: arguments.AsJson = False,
) -> None:
    """Compile a model ahead of time. One .kiln file may hold several targets."""
    started = time.perf_counter()
    options, config = arguments.checked(
        device, precision=precision, shapes=shapes, targets=targets, no_cache=no_cache, signature=signature
    )
    source = Source.of(model)
    if output is None and c_library is None:
        raise InputError("say what to write: -o model.kiln, or --c-library DIR.")
    if output:
        _check_destination(output, source)
    try:
        written = _write(source, options, config, output, c_library, name)
    except NeedsValues as need:
        need.manifest = need.manifest or source.frontend.ports(options)
        remedy = "make them constants of the model" if need.names else "fix them with --shape"
        remedy = "export it with tensors in their place" if need.has_containers else remedy
        raise InputError(f"{need} To compile it ahead of time, {remedy}.") from None

    seconds, names = time.perf_counter() - started, [target.name for target in options.targets]
    if targets:
        _note_if_cross_compiled(options)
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
    source: Source,
    options: CompileOptions,
    config: RuntimeConfig,
    output: Path | None,
    c_library: Path | None,
    name: str,
) -> list[Path]:
    from tensorkiln.api.build import build_runnable, save_artifact
    from tensorkiln.api.fp16_fallback import OverflowRecord, warn_of_fallback

    if options.precision == "fp16":
        options = OverflowRecord(source, config).applied_to(options)
    written = []
    with showing_progress() as progress:
        if c_library:
            progress("loading the compiler")
            from tensorkiln.c_library import write_c_library

            written += write_c_library(source, options, c_library, name, progress)
        if output:
            artifact, _ = build_runnable(source, options, config, progress)
            save_artifact(artifact, output, config, source.paths, is_fresh=True)
            warn_of_fallback(artifact)
            written.append(output)
    return written


def _note_if_cross_compiled(options: CompileOptions) -> None:
    if not any(target.gpu for target in options.targets) and best_runnable(options.targets) is None:
        note(f"note: this is for another machine, and will not run on this one ({host().name}).")
