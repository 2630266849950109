"""`kiln inspect`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkiln.cli import arguments
from tensorkiln.cli.feeds import given_feeds, with_made_up_inputs
from tensorkiln.cli.output import bytes_text, note, print_json, print_table, say, shape_text
from tensorkiln.errors import Error, InputError, UnsupportedError
from tensorkiln.frontends.source import Source
from tensorkiln.options import CompileOptions, RuntimeConfig
from tensorkiln.runtime.artifact.program import Manifest
from tensorkiln.runtime.cache.artifacts import open_checked

if TYPE_CHECKING:
    from tensorkiln.api.model import Model
    from tensorkiln.runtime.artifact.format import Json

_MAX_ORIGINS_SHOWN = 2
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
    signature: arguments.Signature = None,
    no_cache: arguments.NoCache = False,
    as_json: arguments.AsJson = False,
) -> None:
    """Show a model's inputs, outputs, dispatches and memory. Sizes come from one run, on made-up inputs if need be."""
    from tensorkiln.diagnostics.summary import describe, measure
    from tensorkiln.runtime.executable import variant_for

    if stage == "opencl" and device == "cpu" and not targets:
        device = "opencl"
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
    if stage is not None:
        _print_stage(source, options, stage, as_json)
        return
    compiled = _open(source, options, config, as_json=as_json)
    specializer = compiled.specializer
    if specializer.default and not specializer.device and not specializer.executable.artifact.best_target():
        report = describe(specializer.executable.artifact)
    else:
        # A model that specialises on its inputs has no code until it is given some.
        given = with_made_up_inputs(compiled, given_feeds(compiled, inputs, inputs_file))
        specialization, feeds = specializer.resolve(given)
        executable = specialization.executable
        report = describe(executable.artifact, variant_for(executable.artifact, executable.device).target)
        try:
            measure(report, executable, feeds)
        except Error as error:
            if inputs or inputs_file:
                raise
            note(f"Sizes are not shown, because the made-up inputs do not run: {error}\nGive inputs with --input.")
    if as_json:
        print_json(report)
    else:
        _print_report(report)


def _print_stage(source: Source, options: CompileOptions, stage: str, as_json: bool) -> None:
    if path := source.artifact_path:
        raise InputError(f"'{path}' holds only machine code. --stage needs the model's source.")
    from tensorkiln import pipeline

    text = pipeline.stage_text(source, options, stage)
    if as_json:
        print_json({"stage": stage, "text": text})
    else:
        say(text.rstrip("\n"))


def _open(source: Source, options: CompileOptions, config: RuntimeConfig, *, as_json: bool) -> Model:
    """Of an unsupported model, what its file declares is shown before the error."""
    from tensorkiln.api.model import Model
    from tensorkiln.api.specialize import Specializer

    if path := source.artifact_path:
        arguments.refuse_options_for_artifact(path, options)
        # `kiln.load` would refuse an artifact for another machine.
        return Model(Specializer(open_checked(path), config._replace(uses_cache=False)))
    try:
        return arguments.open_model(source, options, config)
    except UnsupportedError as error:
        declared: Manifest = {"inputs": [], "outputs": [], "metadata": {}}
        with suppress(Error):
            declared = source.frontend.ports(options)
        if as_json:
            print_json({**declared, "unsupported": str(error)})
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
    from tensorkiln.api.fp16_fallback import tensors_kept_in_fp32

    for tensor in tensors_kept_in_fp32(report):
        say(f"in fp32     {tensor}, for which {report['precision']} has too little range")
    if "arena_bytes" in memory:
        arena, written = bytes_text(memory["arena_bytes"]), bytes_text(memory["written_bytes"])
        say(f"arena       {arena} of working memory, for a run whose dispatches write {written}")


def _print_ports(manifest: Manifest | Json) -> None:
    from tensorkiln.runtime.io import Port

    rows = [
        (kind, port["name"], Port.of(port).type_name, shape_text(port["shape"]))
        for kind, ports in (("input", manifest["inputs"]), ("output", manifest["outputs"]))
        for port in ports
    ]
    print_table(["", "name", "type", "shape"], rows)
    for key, value in manifest["metadata"].items():
        say(f"metadata {key} = {value if len(value) <= 80 else value[:77] + '...'!r}")


def _origins_text(origins: Sequence[str]) -> str:
    hidden = len(origins) - _MAX_ORIGINS_SHOWN
    return ", ".join(origins[:_MAX_ORIGINS_SHOWN]) + (f" and {hidden} more" if hidden > 0 else "")


def _by_remark(dispatches: Sequence[Json]) -> Mapping[str, list[int]]:
    numbers: dict[str, list[int]] = {}
    for number, dispatch in enumerate(dispatches):
        for remark in dispatch["remarks"]:
            numbers.setdefault(remark, []).append(number)
    return numbers
