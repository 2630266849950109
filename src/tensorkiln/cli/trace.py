"""`kiln trace`, and the reproducer that `--dump` writes: a small model, its inputs and the kept tensors."""

from __future__ import annotations

import hashlib
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkiln.cli import arguments, prompts
from tensorkiln.cli.feeds import check_complete, given_feeds, input_files, write_arrays
from tensorkiln.cli.output import FOUND_A_FAULT, note, print_json, print_table, say, shape_text
from tensorkiln.diagnostics.naming import counted
from tensorkiln.diagnostics.statistics import Summary
from tensorkiln.errors import InputError
from tensorkiln.frontends.source import Source
from tensorkiln.runtime.files.atomic import check_destination, replacing

if TYPE_CHECKING:
    from tensorkiln.diagnostics.tracing.trace import DispatchTrace, Finding, Trace
    from tensorkiln.diagnostics.tracing.tracer import Tracer

_STATISTICS = ["min", "max", "zeros", "NaN", "infinite"]
_MAX_NODES_SHOWN = 12


def trace(
    model: arguments.ModelName,
    inputs: arguments.Inputs = None,
    inputs_file: arguments.InputsFile = None,
    prompt: prompts.Prompt = None,
    stop_after: Annotated[
        int | None, typer.Option("--break", metavar="N", help="Stop after dispatch N, and show its tensors.")
    ] = None,
    dump: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write a small model and its inputs that show the finding.")
    ] = None,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Show this tensor of the source. --dump saves it.")
    ] = None,
    every_node: Annotated[
        bool, typer.Option("--every-node", help="Also check the results that no dispatch stores. This is slow.")
    ] = False,
    show_all: Annotated[bool, typer.Option("--all", help="List every dispatch.")] = False,
    targets: arguments.Targets = None,
    device: arguments.Device = "cpu",
    precision: arguments.Precision = None,
    threads: arguments.Threads = None,
    shapes: arguments.Shapes = None,
    signature: arguments.Signature = None,
    no_cache: arguments.NoCache = False,
    as_json: arguments.AsJson = False,
) -> None:
    """Find where the first NaN, infinity or collapse to zeros comes from. The exit status is 1 if there is one."""
    options, config = arguments.checked(
        device,
        precision=precision,
        shapes=shapes,
        targets=targets,
        threads=threads,
        no_cache=no_cache,
        signature=signature,
    )
    source = Source.of(model)
    compiled = arguments.open_model(source, options, config)
    feeds = given_feeds(compiled, inputs, inputs_file)
    if decoder := prompts.decoder_of(compiled, prompt=prompt):
        feeds = prompts.prompt_feeds(decoder, prompts.prompt_tokens(decoder, feeds, prompt, None, prompts.SHOWN_LENGTH))
    check_complete(compiled, feeds)
    tracer = compiled.specializer.tracer(feeds, stop_after)
    result = tracer.trace(keep or (), every_node=every_node)
    tensors = [
        *((role, *tensor) for role, listed in tracer.hook.at_stop.items() for tensor in listed),
        *(("kept", name, array.shape, Summary.of(array)) for name, array in result.tensors.items()),
    ]
    if stop_after is not None and result.outputs is not None:
        note(f"Dispatch {stop_after} lies in a branch or a loop that these inputs do not enter.")
    if as_json:
        print_json(
            {
                "first_bad": asdict(result.first_bad) if result.first_bad else None,
                "dispatches": list(map(asdict, result.dispatches)),
                "tensors": [
                    {"role": role, "name": name, "shape": shape} | asdict(x) for role, name, shape, x in tensors
                ],
            }
        )
    else:
        _print_trace(result, show_all=show_all, has_stopped=bool(tracer.hook.at_stop), every_node=every_node)
        if tensors:
            say()
            rows = ([role, shape_text(shape), *_statistics(x), name or "(unnamed)"] for role, name, shape, x in tensors)
            print_table(["", "shape", *_STATISTICS, "tensor"], rows, numbers=_STATISTICS)
    if dump:
        read = [*source.paths, *input_files(compiled, inputs, inputs_file)]
        _write_dump(dump, tracer, result, stop_after if tracer.hook.at_stop else None, read)
    if result.first_bad:
        raise typer.Exit(FOUND_A_FAULT)


def _print_trace(result: Trace, *, show_all: bool, has_stopped: bool, every_node: bool) -> None:
    finding = result.first_bad
    last_few = finding.leading_up if finding else result.dispatches[-6:] if has_stopped else ()
    if shown := result.dispatches if show_all else last_few:
        _print_dispatches(shown)
        say()
    if finding:
        _print_finding(finding, result)
        return
    say(f"No NaN, infinity or collapse to zeros in {counted(len(result.dispatches), 'dispatch')}.")
    if not every_node and not has_stopped:
        say("--every-node also looks inside them, and `kiln compare` finds errors that leave values finite.")


def _print_finding(finding: Finding, result: Trace) -> None:
    say(f"{finding.message}\n")
    say(f"found     {finding.kind}")
    say(f"cause     {finding.cause}")
    say(f"node      {finding.node or 'not known'}")
    if finding.dispatch is not None:
        hidden = len(finding.origins) - _MAX_NODES_SHOWN
        nodes = [*finding.origins[:_MAX_NODES_SHOWN], *([f"and {hidden} more"] if hidden > 0 else [])]
        say(f"dispatch  {finding.dispatch}, which computes" + "".join(f"\n            {node}" for node in nodes))
    if result.outputs is not None:
        non_finite = [repr(name) for name, array in result.outputs.items() if not Summary.of(array).is_finite]
        say(f"outputs   {'NaN or infinity reaches ' + ', '.join(non_finite) if non_finite else 'all finite'}")


def _print_dispatches(dispatches: Iterable[DispatchTrace]) -> None:
    rows = ([each.number, each.kind, each.calls, *_statistics(each.written), each.name] for each in dispatches)
    print_table(["#", "kind", "calls", *_STATISTICS, "source node"], rows, numbers=["#", "calls", *_STATISTICS])


def _statistics(summary: Summary) -> list[str]:
    def share(count: int) -> str:
        return "-" if not count else f"{count / summary.count:.1%}" if count * 1000 >= summary.count else "<0.1%"

    has_finite = summary.minimum <= summary.maximum
    extremes = (f"{value:.3g}" if has_finite else "-" for value in (summary.minimum, summary.maximum))
    return [*extremes, *map(share, (summary.zeros, summary.nans, summary.infinities))]


#: Lists the SHA-256 of each file that a dump has written to its folder. A later dump replaces those files alone.
_DUMP_MANIFEST = ".kiln-dump"


def _write_dump(folder: Path, tracer: Tracer, result: Trace, stopped_at: int | None, read: Sequence[Path]) -> None:
    origins = [] if stopped_at is None else tracer.descriptions[stopped_at]["origins"]
    if finding := result.first_bad:
        origins = [*finding.origins, *filter(None, [finding.node])]
    writers: dict[Path, Callable[[Path], None]] = {}
    notes = []
    if result.tensors:
        writers[folder / "tensors.npz"] = partial(write_arrays, arrays=result.tensors)
        notes.append(f"Wrote {folder / 'tensors.npz'}")
    if origins:
        from tensorkiln.diagnostics.tracing.reproducer import extract

        model, feeds = extract(tracer, origins)
        model_file, inputs_file = folder / "model.onnx", folder / "inputs.npz"
        writers[model_file] = partial(_write_bytes, content=model.SerializeToString())
        writers[inputs_file] = partial(write_arrays, arrays=feeds)
        again = shlex.join(["kiln", "trace", str(model_file), "--inputs", str(inputs_file)])
        notes.append(f"Wrote a model of {counted(len(model.graph.node), 'node')}. To see the same again: {again}")
    if not writers:
        note("There is nothing to dump. --break N chooses a dispatch, and --keep NAME a tensor.")
        return
    try:
        _write_all(folder, writers, read)
    except OSError as error:
        raise InputError(f"cannot write into '{folder}': {error.strerror}.") from error
    note("\n".join(notes))


def _write_all(folder: Path, writers: dict[Path, Callable[[Path], None]], read: Sequence[Path]) -> None:
    record = folder / _DUMP_MANIFEST
    written = record.read_bytes().split() if record.exists() else []
    for path in writers:
        check_destination(path, read)
        if path.is_symlink() or (path.exists() and _digest(path) not in written):
            raise InputError(f"the dump would replace '{path}', which no earlier dump left so. Name another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for path, write in writers.items():
        write(path)
        with record.open("ab") as lines:
            lines.write(_digest(path) + b"\n")


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()


def _write_bytes(path: Path, content: bytes) -> None:
    with replacing(path, durable=False) as file:
        file.write(content)
