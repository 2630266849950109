"""The `kiln` command. Each of its commands is one function in one module, listed in `application`.

Every start imports all of them, so each imports the runtime and the compiler only inside its function.
"""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from tensorkiln.cli import bench, cache, chat, compare, compile, doctor, inspect, profile, quantize, run, serve, trace
from tensorkiln.cli.output import note
from tensorkiln.errors import Error
from tensorkiln.version import __version__

BAD_INPUT = 2


def application() -> typer.Typer:
    kiln = typer.Typer(
        no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False
    )
    kiln.callback()(_common_options)
    diagnostics = (profile.profile, trace.trace, compare.compare, doctor.doctor)
    running = (run.run, chat.chat, serve.serve)
    for command in (*running, compile.compile, bench.bench, inspect.inspect, quantize.quantize, *diagnostics):
        kiln.command()(command)
    kiln.add_typer(cache.commands, name="cache")
    return kiln


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs one command, and exits with its status."""
    # TensorFlow would otherwise log as it is imported. No kernel of its is run on data.
    os.environ.update({"TF_CPP_MIN_LOG_LEVEL": "3", "TF_ENABLE_ONEDNN_OPTS": "0"} | os.environ)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
        try:
            application()(args=arguments, prog_name="kiln")
        except Error as error:
            _fail(str(error))
        except MemoryError as error:
            _fail(f"there is not enough memory. {error}")


def _fail(message: str) -> NoReturn:
    note(f"error: {message}")
    sys.exit(BAD_INPUT)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tensorkiln {__version__}")
        raise typer.Exit


def _common_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Compile neural networks to native code, run them, and see what they do."""
