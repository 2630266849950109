"""Generate an image: `python -m examples.diffusion [MODEL] [--prompt TEXT] [-o picture.png]`."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from PIL import Image
from rich.console import Console
from rich.progress import track

import tensorkiln as kiln


def main(
    model: Annotated[
        str, typer.Argument(help="A pipeline's folder, or its name on the hub.")
    ] = "google/ddpm-cifar10-32",
    prompt: str = "",
    negative_prompt: str | None = None,
    output: Annotated[Path, typer.Option("--output", "-o", dir_okay=False)] = Path("picture.png"),
    steps: Annotated[int, typer.Option(min=1, max=999)] = 40,
    guidance: float = 7.5,
    size: Annotated[tuple[int, int] | None, typer.Option(min=1, metavar="HEIGHT WIDTH")] = None,
    seed: int = 0,
    precision: Annotated[str | None, typer.Option(help="fp16 or bf16.")] = None,
    threads: int | None = None,
) -> None:
    """Run a diffusers pipeline through Tensorkiln, to a PNG."""
    if not output.absolute().parent.is_dir():
        raise typer.BadParameter(f"the folder '{output.parent}' does not exist.", param_hint="--output")
    # These take seconds to import, which `--help` should not.
    from examples.diffusion.folders import Folder
    from examples.diffusion.sampling import Request, generate

    request = Request(prompt, negative_prompt, steps, guidance, size, seed)
    bar = partial(track, description="Denoising", console=Console(stderr=True))
    try:
        picture = generate(Folder(model), request, bar, precision=precision, threads=threads)
    except kiln.Error as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(2) from None
    Image.fromarray(np.uint8(np.round(picture * 255)).squeeze()).save(output, "PNG")
    print(f"Wrote {output}")


if __name__ == "__main__":
    typer.run(main)
