"""`kiln inspect`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkiln.api.options import Request, checked_threads
from tensorkiln.api.sources import Source
from tensorkiln.cli import arguments
from tensorkiln.cli.feeds import given_feeds, with_made_up_inputs
from tensorkiln.cli.output import bytes_text, note, print_json, print_table, say, shape_text
from tensorkiln.errors import Error, InputError, UnsupportedError
from tensorkiln.runtime.cache.artifacts import open_checked

if TYPE_CHECKING:
    from tensorkiln.api.model import Model
    from tensorkiln.runtime.artifact.format import Json

_MOST_ORIGINS_SHOWN = 2
# These fold into addresses and cost nothing, and they would drown the rest of the table. The JSON has them.
_VIEWS = {"broadcast", "reshape", "slice", "transpose"}


def inspect(
    model: arguments.ModelName,
    stage: Annotated[
        str | None,
        typer.Option("--stage", metavar="STAGE", help="Print one of graph, kernels, host, llvm, asm or opencl."),
    ] = None,
    inputs: arguments.Inputs = None,
    inputs_file: arguments.InputsFile = None,
    targets: arguments.Targets = None,
    device: arguments.Device = "cpu",
    precision: arguments.Precision = None,
    threads: arguments.Threads = None,
    shapes: arguments.Shapes = None,
    no_cache: arguments.NoCache = False,
    as_json: arguments.AsJson = False,
) -> None:
    """Show a model's inputs, outputs, dispatches and memory. Sizes come from one run, on made-up inputs if need be."""
    from tensorkiln.diagnostics.summary import describe, measure
    from tensorkiln.runtime.loader import variant_for

    if stage == "opencl" and device == "cpu" and not targets:
        device = "opencl"
    request = arguments.compile_request(device=device, precision=precision, shapes=shapes, targets=targets)
    source = Source.of(model)
    if stage is not None:
        _print_stage(source, request, stage, as_json)
        return
    compiled = _open(source, request, threads=threads, cache=not no_cache, as_json=as_json)
    if compiled._artifact.targets and not compiled._device and not compiled._artifact.best_target():
        report = describe(compiled._artifact)
    else:
        # A model that specialises on its inputs has no code until it is given some.
        compiled, feeds = compiled._prepared(with_made_up_inputs(compiled, given_feeds(compiled, inputs, inputs_file)))
        report = describe(compiled._artifact, variant_for(compiled._artifact, compiled._device).target)
        try:
            measure(report, compiled, feeds)
        except Error as error:
            if inputs or inputs_file:
                raise
            note(f"Sizes are not shown, because the made-up inputs do not run: {error}\nGive inputs with --input.")
    if as_json:
        print_json(report)
    else:
        _print_report(report)


def _print_stage(source: Source, request: Request, stage: str, as_json: bool) -> None:
    if path := arguments.artifact_path(source):
        raise InputError(f"'{path}' holds only machine code. --stage needs the ONNX model.")
    from tensorkiln import pipeline

    text = pipeline.stage_text(source.for_compiler(), request.for_pipeline(), stage)
    if as_json:
        print_json({"stage": stage, "text": text})
    else:
        say(text.rstrip("\n"))


def _open(source: Source, request: Request, *, threads: int | None, cache: bool, as_json: bool) -> Model:
    """Of a model that is beyond us, what its file declares is shown before the error."""
    from tensorkiln.api.building import declared_manifest
    from tensorkiln.api.model import Model

    if path := arguments.artifact_path(source):
        arguments.refuse_options_for_artifact(path, request)
        # `kiln.load` would refuse an artifact for another machine.
        return Model(open_checked(path), threads=checked_threads(threads), device=request.device)
    try:
        return arguments.open_model(source, request, threads=threads, cache=cache)
    except UnsupportedError as error:
        declared: Json = {"inputs": [], "outputs": [], "metadata": {}}
        with suppress(Error):
            declared = declared_manifest(source, request)
        if as_json:
            print_json(declared | {"unsupported": str(error)})
        elif declared["outputs"]:
            _print_ports(declared)
        raise


def _print_report(report: Json) -> None:
    _print_ports(report)
    say()
    rows = (
        (
            number,
            dispatch["kind"],
            ", ".join(map(shape_text, dispatch.get("shapes", []))),
            " ".join([name for name in dispatch["operators"] if name not in _VIEWS] or dispatch["operators"]),
            _origins_text(dispatch["origins"]),
        )
        for number, dispatch in enumerate(report["dispatches"])
    )
    print_table(["#", "kind", "writes", "fused operations", "source nodes"], rows, numbers=["#"])
    for remark, numbers in _by_remark(report["dispatches"]).items():
        say(f"  #{', #'.join(map(str, numbers))}: {remark}")

    memory, others = report["memory"], [name for name in report["targets"] if name != report["target"]]
    say(f"\ntarget      {report['target']}" + (f" (the file also holds {', '.join(others)})" if others else ""))
    say(f"dispatches  {len(report['dispatches'])}, on {report['kernels']} distinct kernels")
    if report["host_steps"]:
        say(
            f"host steps  #{', #'.join(map(str, report['host_steps']))}: these run in Python, so a C library is refused"
        )
    say(f"code        {bytes_text(memory['code_bytes'])}")
    say(f"weights     {bytes_text(memory['weight_bytes'])}, {'on the device' if 'opencl' in report else 'mapped'}")
    if needs := report.get("opencl"):
        wanted = [f"work-groups of {needs['items']}", f"{bytes_text(needs['local_bytes'])} of local memory"]
        wanted += ["fp64"] * bool(needs["fp64"]) + [f"the matrix unit {needs['matrix_unit']}"] * bool(
            needs["matrix_unit"]
        )
        say(f"needs       {', '.join(wanted)}")
        say(f"binaries    {'for ' + needs['built_for'] if needs['built_for'] else 'none: the source is built'}")
    # It loads LLVM, which `kiln bench` must not have done before it starts its clock.
    from tensorkiln.api.widening import wide_tensors

    for tensor in wide_tensors(report):
        say(f"kept wide   {tensor}, for which {report['precision']} has too little range")
    if "arena_bytes" in memory:
        arena, written = bytes_text(memory["arena_bytes"]), bytes_text(memory["written_bytes"])
        say(f"arena       {arena} of working memory, for a run whose dispatches write {written}")


def _print_ports(manifest: Json) -> None:
    rows = [
        (kind, port["name"], port["dtype"], shape_text(port["shape"]))
        for kind in ("input", "output")
        for port in manifest[f"{kind}s"]
    ]
    print_table(["", "name", "type", "shape"], rows)
    for key, value in manifest["metadata"].items():
        say(f"metadata {key} = {value if len(value) <= 80 else value[:77] + '...'!r}")


def _origins_text(origins: Sequence[str]) -> str:
    hidden = len(origins) - _MOST_ORIGINS_SHOWN
    return ", ".join(origins[:_MOST_ORIGINS_SHOWN]) + (f" and {hidden} more" if hidden > 0 else "")


def _by_remark(dispatches: Sequence[Json]) -> Mapping[str, list[int]]:
    numbers: dict[str, list[int]] = {}
    for number, dispatch in enumerate(dispatches):
        for remark in dispatch["remarks"]:
            numbers.setdefault(remark, []).append(number)
    return numbers
