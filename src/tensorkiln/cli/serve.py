"""`kiln serve`."""

from __future__ import annotations

from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkiln import settings
from tensorkiln.cli import arguments
from tensorkiln.cli.output import note
from tensorkiln.errors import InputError
from tensorkiln.frontends.formats import HUB_PREFIX
from tensorkiln.frontends.source import Source

if TYPE_CHECKING:
    from tensorkiln.api.model import Model
    from tensorkiln.language.model import LanguageModel


def _option(flag: str, metavar: str, purpose: str) -> object:
    return typer.Option(flag, metavar=metavar, help=purpose)


def serve(
    model: arguments.ModelName,
    host: Annotated[str, _option("--host", "ADDRESS", "Any but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, _option("--port", "N", "0 takes a free one.")] = 8000,
    name: Annotated[str | None, _option("--name", "NAME", "What clients call it. [default: the file's stem]")] = None,
    api_key: Annotated[
        str | None,
        typer.Option(
            "--api-key",
            metavar="KEY",
            envvar=settings.API_KEY_VARIABLE,
            help="What clients must send. Other users can read a command line, so prefer the variable.",
        ),
    ] = None,
    max_body: Annotated[str | None, _option("--max-body", "SIZE", "Of one request. [default: 32MiB]")] = None,
    max_requests: Annotated[int | None, _option("--max-requests", "N", "At one time. [default: 128]")] = None,
    max_wait: Annotated[float | None, _option("--max-wait", "SECONDS", "For a turn. [default: 30]")] = None,
    max_run: Annotated[float | None, _option("--max-run", "SECONDS", "Of one call. [default: 300]")] = None,
    max_batch: Annotated[int | None, _option("--max-batch", "N", "Rows or chats at once. [default: 16]")] = None,
    context: Annotated[
        int | None, _option("--context", "N", "The most tokens of a chat. [default: the model's]")
    ] = None,
    device: arguments.Device = "cpu",
    precision: arguments.Precision = None,
    threads: arguments.Threads = None,
    shapes: arguments.Shapes = None,
    signature: arguments.Signature = None,
    no_cache: arguments.NoCache = False,
) -> None:
    """Serve a model over HTTP."""
    from tensorkiln.serve import Limits, application, server

    given = {"requests": max_requests, "wait_seconds": max_wait, "run_seconds": max_run, "batch": max_batch}
    given["body_bytes"] = None if max_body is None else _size(max_body)
    limits = Limits(**{limit: value for limit, value in given.items() if value is not None})  # type: ignore[arg-type]
    with server.bound_socket(host, port, has_api_key=bool(api_key)) as bound:
        options, config = arguments.checked(
            device, precision=precision, shapes=shapes, threads=threads, no_cache=no_cache, signature=signature
        )
        opened = arguments.open_model(Source.of(model), options, config)
        served = _language_model(opened, context, limits.batch) or opened
        app = application(served, _stem(model) if name is None else name, api_key=api_key, limits=limits)
        address = f"http://{f'[{host}]' if ':' in host else host}:{bound.getsockname()[1]}"
        server.server_for(app, limits, lambda: note(f"Serving at {address}\n{app.service.summary}")).run([bound])


def _language_model(model: Model, context: int | None, max_batch: int) -> LanguageModel | None:
    from tensorkiln.cli.prompts import decoder_of
    from tensorkiln.language.decoder import Decoder
    from tensorkiln.language.loading import text_spec_of
    from tensorkiln.language.model import LanguageModel

    if not (decoder := decoder_of(model, context=context)):
        return None
    if context is not None and context < 2:
        raise InputError(f"--context must leave room for a prompt and a reply, but it is {context}.")
    executable = decoder.executable
    return LanguageModel(Decoder(executable, context), text_spec_of(executable.artifact), max_batch)


def _size(text: str) -> int:
    if (size := settings.parse_size(text)) is None:
        raise InputError(f"--max-body takes a size such as 100MB, but it was given {text!r}.")
    return size


def _stem(model: str) -> str:
    """A folder or a repository keeps its dots, as in "Qwen2.5-0.5B"."""
    if model.startswith(HUB_PREFIX):
        path = PurePosixPath(model.removeprefix(HUB_PREFIX))
        return path.stem if len(path.parts) > 2 else path.name
    return Path(model).resolve().name if Path(model).is_dir() else Path(model).stem
