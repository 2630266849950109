"""`kiln run`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from tensorkiln.cli import arguments
from tensorkiln.cli.feeds import (
    check_complete,
    check_writable_kind,
    given_feeds,
    input_files,
    with_made_up_inputs,
    write_arrays,
)
from tensorkiln.cli.output import print_json, print_table, say, shape_text
from tensorkiln.cli.prompts import decoder_of
from tensorkiln.dtypes import Array
from tensorkiln.frontends.source import Source
from tensorkiln.runtime.artifact.program import STRING, part_name
from tensorkiln.runtime.files.atomic import check_destination

_FIRST_VALUES = 8


def run(
    model: arguments.ModelName,
    inputs: arguments.Inputs = None,
    inputs_file: arguments.InputsFile = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Save the outputs, as .npz, .npy or .safetensors."),
    ] = None,
    device: arguments.Device = "cpu",
    precision: arguments.Precision = None,
    threads: arguments.Threads = None,
    shapes: arguments.Shapes = None,
    signature: arguments.Signature = None,
    no_cache: arguments.NoCache = False,
    as_json: arguments.AsJson = False,
) -> None:
    """Run a model once, and summarise or save its outputs."""
    options, config = arguments.checked(
        device,
        precision=precision,
        shapes=shapes,
        threads=threads,
        no_cache=no_cache,
        signature=signature,
        is_tentative=True,
    )
    source = Source.of(model)
    compiled = arguments.open_model(source, options, config)
    if output:
        check_writable_kind(output, len(compiled.outputs))
    feeds = given_feeds(compiled, inputs, inputs_file)
    feeds = with_made_up_inputs(compiled, feeds) if decoder_of(compiled) else feeds
    check_complete(compiled, feeds)
    results = _arrays_in(compiled.run(feeds))
    if output:
        check_destination(output, [*source.paths, *input_files(compiled, inputs, inputs_file)])
        write_arrays(output, results)
    summaries = [_summary(name, array) for name, array in results.items()]
    if as_json:
        print_json({"outputs": summaries, "saved": str(output) if output else None})
        return
    print_table(
        ["output", "type", "shape", "min", "mean", "max", "first values"],
        map(_row, summaries),
        numbers=["min", "mean", "max"],
    )
    for summary in summaries:
        if summary["not_finite"]:
            say(f"'{summary['name']}' has {summary['not_finite']:,} values that are NaN or infinite.")
    if output:
        say(f"Saved to {output}")


def _arrays_in(results: dict[str, Any]) -> dict[str, Array]:
    """Each tensor of a sequence and each key of its maps by a name of its own, and nothing for an empty optional."""
    arrays: dict[str, Array] = {}
    for name, value in results.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            arrays |= {part_name(name, key): np.array([row[key] for row in value], np.float32) for key in value[0]}
        elif isinstance(value, list):
            arrays |= {part_name(name, place): item for place, item in enumerate(value)}
        elif value is not None:
            arrays[name] = value
    return arrays


def _summary(name: str, array: Array) -> dict[str, Any]:
    """The statistics are of the finite values."""
    values = array.reshape(-1) if array.dtype.kind in "biufO" else array.reshape(-1).astype(np.float32)
    numbers = np.zeros(0) if values.dtype.hasobject else values
    finite = numbers[np.isfinite(numbers)]
    return {
        "name": name,
        "dtype": STRING if array.dtype.hasobject else array.dtype.name,
        "shape": array.shape,
        "min": finite.min().item() if finite.size else None,
        "mean": finite.mean(dtype=np.float64).item() if finite.size else None,
        "max": finite.max().item() if finite.size else None,
        "not_finite": numbers.size - finite.size,
        "first_values": values[:_FIRST_VALUES].tolist(),
    }


def _row(summary: dict[str, Any]) -> list[str]:
    first = " ".join(map(_number_text, summary["first_values"]))
    return [
        summary["name"],
        summary["dtype"],
        shape_text(summary["shape"]),
        *(_number_text(summary[statistic]) for statistic in ("min", "mean", "max")),
        f"{first} ..." if np.prod(summary["shape"]) > _FIRST_VALUES else first,
    ]


def _number_text(number: float | str | None) -> str:
    if number is None:
        return "-"
    return f"{number:.4g}" if isinstance(number, float) else repr(number)
