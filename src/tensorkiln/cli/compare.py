"""`kiln compare`."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkiln.cli import arguments
from tensorkiln.cli.feeds import given_feeds, with_made_up_inputs
from tensorkiln.cli.output import FOUND_A_FAULT, print_json, print_table, say
from tensorkiln.diagnostics.naming import counted
from tensorkiln.dtypes import Array
from tensorkiln.frontends.source import Source

if TYPE_CHECKING:
    from tensorkiln.api.model import Model
    from tensorkiln.diagnostics.comparison import DispatchError, Report

_SHOWN_BEFORE, _SHOWN_AFTER = 3, 2


def compare(
    model: arguments.ModelName,
    inputs: arguments.Inputs = None,
    inputs_file: arguments.InputsFile = None,
    bisect: Annotated[bool, typer.Option("--bisect", help="Find the rewrite that changed the outputs.")] = False,
    tolerance: Annotated[
        float | None, typer.Option(metavar="ERROR", help="In relative norm. [default: 1e-4, more in half precision]")
    ] = None,
    show_all: Annotated[bool, typer.Option("--all", help="List every dispatch.")] = False,
    targets: arguments.Targets = None,
    device: arguments.Device = "cpu",
    precision: arguments.Precision = None,
    threads: arguments.Threads = None,
    shapes: arguments.Shapes = None,
    signature: arguments.Signature = None,
    as_json: arguments.AsJson = False,
) -> None:
    """Find where results leave the float64 reference. Inputs that are not given are made up.

    The exit status is 1 if they leave it by more than the tolerance.
    """
    from tensorkiln.api.tools import compare_source

    options, config = arguments.checked(
        device, precision=precision, shapes=shapes, targets=targets, threads=threads, no_cache=True, signature=signature
    )

    def feeds_for(compiled: Model) -> dict[str, Array]:
        return with_made_up_inputs(compiled, given_feeds(compiled, inputs, inputs_file))

    report = compare_source(Source.of(model), options, config, feeds_for, tolerance, bisect)
    if as_json:
        print_json({"ok": report.ok} | asdict(report))
    else:
        _print_report(report, show_all)
    if not report.ok:
        raise typer.Exit(FOUND_A_FAULT)


def _print_report(report: Report, show_all: bool) -> None:
    divergence = report.first_divergence
    rows = [
        [each.number, each.kind, *(f"{error:.1e}" for error in (each.inherited, each.added, each.error)), each.name]
        for each in (report.dispatches if show_all else _notable(report))
    ]
    if rows:
        print_table(["#", "kind", "inherited", "added", "error", "source node"], rows, numbers=["#"])
        say()
    for name, error in report.outputs.items():
        say(f"output '{name}' is off by {error:.1e}")
    if divergence:
        say(f"\n{divergence.message}\n\ncause  {divergence.cause}\nnode   {divergence.node}")
    else:
        dispatches = counted(len(report.dispatches), "dispatch")
        say(f"\nAll is within {report.tolerance:g}, in {dispatches}." + ("" if show_all else " Those shown add most."))
    if report.bisection:
        say(f"\n{report.bisection.message}")
    elif divergence and divergence.cause == "compiled code":
        say("\n--bisect looks for the rewrite.")


def _notable(report: Report) -> list[DispatchError]:
    """Those around the divergence, or else those that add most."""
    dispatches = list(report.dispatches)
    for place, each in enumerate(dispatches):
        if report.first_divergence and each.number == report.first_divergence.dispatch:
            return dispatches[max(place - _SHOWN_BEFORE, 0) : place + 1 + _SHOWN_AFTER]
    return sorted(dispatches, key=lambda each: -each.added)[: _SHOWN_BEFORE + _SHOWN_AFTER]
