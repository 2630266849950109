"""`kiln quantize`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkiln.cli import arguments
from tensorkiln.cli.feeds import read_arrays
from tensorkiln.cli.output import FOUND_A_FAULT, note, print_json, print_table, say, shape_text, showing_progress
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.frontends.source import Source
from tensorkiln.runtime.files.atomic import check_destination

if TYPE_CHECKING:
    from tensorkiln.api.model import Model
    from tensorkiln.quantization.result import Quantization
    from tensorkiln.runtime.io import Port

_SUFFIXES = (".npy", ".npz", ".safetensors")


def quantize(
    model: arguments.ModelName,
    calibration: Annotated[
        Path,
        typer.Option(
            metavar="DATA",
            help="Real inputs: a folder with a .npz, .safetensors or .npy file for each sample, "
            "or one such file with the samples along the first axis.",
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The ONNX file to write.")],
    max_error: Annotated[
        float | None, typer.Option(metavar="ERROR", help="For each output and sample, in relative norm. [default: 0.1]")
    ] = None,
    targets: arguments.Targets = None,
    threads: arguments.Threads = None,
    signature: arguments.Signature = None,
    as_json: arguments.AsJson = False,
) -> None:
    """Write a model in int8, as far as an accuracy budget allows, and say what stayed in float.

    If no layer can be in int8, nothing is written and the exit status is 1.
    """
    from tensorkiln.api.tools import quantize_source
    from tensorkiln.quantization.accuracy import Budget

    source, budget = Source.of(model), Budget.checked(max_error, None, None)
    options, config = arguments.checked(targets=targets, threads=threads, signature=signature)
    files = _sample_files(calibration)
    _check_output(output, [*source.paths, *files])

    def calibration_for(original: Model) -> Iterator[dict[str, Array]]:
        # Only now is it known where the model's external data lies.
        check_destination(output, source.paths)
        return _samples(files, original.inputs)

    with showing_progress() as progress:
        result = quantize_source(source, options, config, calibration_for, budget, progress)
    if result.ok:
        replace(result, sources=(*result.sources, *files)).save(output)
    if as_json:
        summary = {"ok": result.ok, "message": result.message, "saved": str(output) if result.ok else None}
        print_json(summary | {"errors": result.errors, "layers": list(map(asdict, result.layers))})
    else:
        _print_result(result, output)
    if not result.ok:
        note(f"error: {result.message} Nothing was written.")
        raise typer.Exit(FOUND_A_FAULT)


def _check_output(output: Path, read: Sequence[Path]) -> None:
    """Before the work, which may be long."""
    if not output.parent.is_dir() or output.is_dir():
        cause = "it is a folder" if output.is_dir() else f"the folder '{output.parent}' does not exist"
        raise InputError(f"cannot write '{output}': {cause}.")
    check_destination(output, read)


def _sample_files(data: Path) -> list[Path]:
    if not data.exists():
        raise InputError(f"the calibration data '{data}' does not exist.")
    if not data.is_dir():
        return [data]
    files = sorted(file for file in data.iterdir() if file.suffix in _SUFFIXES and not file.name.startswith("."))
    if not files:
        raise InputError(f"the calibration data is empty: '{data}' holds no .npz, .safetensors or .npy file.")
    return files


def _samples(files: Sequence[Path], ports: Sequence[Port]) -> Iterator[dict[str, Array]]:
    for file in files:
        arrays = read_arrays(file)
        if not isinstance(arrays, dict):
            if len(ports) != 1:
                raise InputError(f"'{file}' holds one array, but the model has {len(ports)} inputs. Use a .npz file.")
            arrays = {ports[0].name: arrays}
        yield from _split(file, arrays, ports, is_alone=len(files) == 1)


def _split(file: Path, arrays: dict[str, Array], ports: Sequence[Port], is_alone: bool) -> Iterator[dict[str, Array]]:
    """Samples are stacked along an axis of their own, or, in a file that is all the data, along the model's batch."""
    if not arrays or arrays.keys() != {port.name for port in ports}:
        yield arrays
        return
    pairs = [(arrays[port.name], port.shape) for port in ports]
    lengths = {len(array) if array.ndim else None for array, _ in pairs}
    if all(array.ndim == len(shape) + 1 for array, shape in pairs):
        if len(lengths) > 1:
            shapes = ", ".join(f"'{name}' {shape_text(array.shape)}" for name, array in arrays.items())
            raise InputError(f"the arrays in '{file}' hold different numbers of samples: {shapes}.")
        yield from ({name: array[row, ...] for name, array in arrays.items()} for row in range(len(pairs[0][0])))
        return
    batches = {(shape[0] if isinstance(shape[0], int) else 1) if shape else None for _, shape in pairs}
    if is_alone and len(lengths) == len(batches) == 1 and None not in lengths and (batch := batches.pop()):
        starts = range(0, len(pairs[0][0]) - batch + 1, batch)
        yield from ({name: array[start : start + batch] for name, array in arrays.items()} for start in starts)
    else:
        yield arrays


def _print_result(result: Quantization, output: Path) -> None:
    rows = [
        [
            layer.name,
            layer.op_type,
            *("" if value is None else f"{value:.4f}" for value in (layer.error, layer.harm)),
            layer.precision + (f": {layer.reason}" if layer.reason else ", smoothed" if layer.smoothed else ""),
        ]
        for layer in result.layers
    ]
    if rows:
        print_table(["layer", "operator", "error", "harm", "fate"], rows, numbers=["error", "harm"])
    if result.ok:
        say(f"\n{result.message}")
        for name, error in result.errors.items():
            say(f"output '{name}' is off by {error:.3g} on its worst sample")
        say(f"Saved to {output}")
