"""The arguments that several commands share, and opening the model that they describe."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkiln.api.options import checked_config, checked_options
from tensorkiln.cli.output import showing_progress
from tensorkiln.errors import InputError
from tensorkiln.frontends.source import Source
from tensorkiln.options import CompileOptions, RuntimeConfig

if TYPE_CHECKING:
    from tensorkiln.api.model import Model

ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A model's file or folder, a .kiln file, or hf:owner/repo/file.onnx.")
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="NAME=VALUE",
        help="One input: NAME=file.npy or .json, or NAME=1x3x224x224 for random values. A type may follow: 1x4xf16.",
    ),
]
InputsFile = Annotated[
    Path | None, typer.Option("--inputs", metavar="FILE", help="Inputs by name, in a .npz or .safetensors file.")
]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=SIZES", help="Fix an input's shape (x=1x3x224x224) or a size (batch=1)."),
]
Signature = Annotated[
    str | None, typer.Option("--signature", metavar="NAME", help="Which function to take, of a file that has several.")
]
Targets = Annotated[
    list[str] | None,
    typer.Option("--target", metavar="NAME", help="Such as avx2, aarch64 or opencl:dg2. [default: the device]"),
]
Device = Annotated[str, typer.Option("--device", metavar="NAME", help="Where to run: cpu, opencl or opencl:N.")]
Precision = Annotated[
    str | None,
    typer.Option("--precision", metavar="NAME", help="fp16, bf16, int16, int8 or int4 [default: the model's types]"),
]
Threads = Annotated[int | None, typer.Option("--threads", metavar="N", help="[default: every usable core]")]
NoCache = Annotated[bool, typer.Option("--no-cache", help="Neither read nor write the compile cache.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def checked(
    device: str = "cpu",
    *,
    precision: str | None = None,
    shapes: list[str] | None = None,
    targets: list[str] | None = None,
    threads: int | None = None,
    no_cache: bool = False,
    signature: str | None = None,
    is_tentative: bool = False,
) -> tuple[CompileOptions, RuntimeConfig]:
    names = [name for listed in targets or [] for name in listed.split(",")]
    sizes, config = dict(map(_fixed_sizes, shapes or [])), checked_config(device, threads, not no_cache)
    options = checked_options(
        config, target=names or None, shapes=sizes, precision=precision, signature=signature, is_tentative=is_tentative
    )
    return options, config


def open_model(source: Source, options: CompileOptions, config: RuntimeConfig) -> Model:
    from tensorkiln.api.compile import compile_source, load

    if path := source.artifact_path:
        refuse_options_for_artifact(path, options)
        model = load(path, device=config.device, threads=config.threads)
        if config.device != "cpu":
            # The file's binaries may be for another driver.
            with showing_progress() as model.specializer.executable.progress:
                model.specializer.executable.runner  # noqa: B018
        return model
    with showing_progress() as progress:
        return compile_source(source, options, config, progress=progress)


def refuse_options_for_artifact(path: Path, options: CompileOptions) -> None:
    if options.shapes or options.precision or options.signature:
        option = "--shape" if options.shapes else "--precision" if options.precision else "--signature"
        raise InputError(f"'{path}' is compiled already, so {option} cannot apply. Give its source.")


def parse_shape(text: str) -> tuple[int, ...] | None:
    """The sizes in `1x3x224x224` or `1,3,224,224`. None if the text is no such thing."""
    if re.fullmatch(r"([0-9]{1,18}([x,]|$))*", text) is None:
        return None
    return tuple(map(int, re.findall("[0-9]+", text)))


def _fixed_sizes(argument: str) -> tuple[str, int | tuple[int, ...]]:
    name, _, text = argument.rpartition("=")
    shape = parse_shape(text)
    if not name or not shape:
        raise InputError(f"--shape takes NAME=SIZES, as in x=1x3x224x224 or batch=1, but it was given {argument!r}.")
    return name, shape[0] if text.isdigit() else shape
