"""`kiln chat`."""

from __future__ import annotations

import io
import re
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkiln.cli import arguments
from tensorkiln.cli.output import note, seconds_text, showing_progress
from tensorkiln.errors import ContextError, InputError

if TYPE_CHECKING:
    from tensorkiln.language.model import LanguageModel, Options
    from tensorkiln.language.reply import Reply

#: What would drive a terminal, or reorder what it shows. `printable` would also escape the joiners within emoji, and
#: the spaces of other scripts.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_ENDINGS = {"max_tokens": "; cut at --max-tokens", "context": "; cut, as the context is full", "cancelled": "; stopped"}
_COMPILING_STEPS = 6
_HELP = "Ctrl-C stops a reply. /clear starts again, /exit leaves, and a line that ends with \\ goes on."


def chat(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A GGUF file, a Hugging Face or GenAI folder, hf:owner/repo, or .kiln."),
    ],
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system prompt.")] = None,
    max_tokens: Annotated[int | None, typer.Option(metavar="N", help="The most tokens in a reply.")] = None,
    temperature: Annotated[float | None, typer.Option(metavar="X", help="[default: the model's, or 0.7]")] = None,
    top_k: Annotated[int | None, typer.Option(metavar="N", help="Sample from the N likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(metavar="X", help="Sample from that much of the probability.")] = None,
    min_p: Annotated[float | None, typer.Option(metavar="X", help="Drop tokens under X times the likeliest.")] = None,
    repetition_penalty: Annotated[float | None, typer.Option(metavar="X", help="Above 1, against repeating.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Make the replies repeatable.")] = None,
    json_schema: Annotated[Path | None, typer.Option(metavar="FILE", help="Hold replies to a JSON schema.")] = None,
    context: Annotated[int | None, typer.Option(metavar="N", help="The most tokens [default: the model's]")] = None,
    precision: Annotated[str | None, typer.Option(metavar="NAME", help="int4 or int8 [default: the file's]")] = None,
    device: arguments.Device = "cpu",
    threads: arguments.Threads = None,
) -> None:
    """Talk to a language model. From a pipe, each line is a message, and only the replies go to standard output."""
    from tensorkiln.language.loading import load
    from tensorkiln.language.model import LanguageModel

    options: Options = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "seed": seed,
        "json_schema": _read_schema(json_schema) if json_schema else None,
    }
    with showing_progress(_COMPILING_STEPS) as progress:
        language_model = LanguageModel(*load(model, precision, device, threads, context, progress))
    language_model.generate([0], **options)  # A bad option is refused now, and not after the first message.
    _set_encodings()
    _converse(language_model, [{"role": "system", "content": system}] if system else [], options)


def _read_schema(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read '{path}' as UTF-8 text: {error}.") from error


def _set_encodings() -> None:
    """A pipe carries UTF-8. Windows would take it for the code page of its region."""
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")


def _converse(model: LanguageModel, opening: list[dict[str, str]], options: Options) -> None:
    is_interactive, history = sys.stdin.isatty(), opening
    if not model.has_chat_template:
        if opening:
            raise InputError("this model has no chat template, so --system cannot apply.")
        note("This model has no chat template, so it will continue each message as plain text.")
    if is_interactive:
        note(_HELP)
    for message in _messages(is_interactive):
        if message.strip() == "/clear":
            history = opening
            continue
        asked, started = [*history, {"role": "user", "content": message}], time.perf_counter()
        try:
            reply = model.chat(asked, **options) if model.has_chat_template else model.generate(message, **options)
        except InputError as error:
            if not is_interactive:
                raise
            note(f"error: {error}{' /clear starts again.' if isinstance(error, ContextError) else ''}")
            continue
        _show(reply, started, is_interactive)
        history = [*asked, {"role": "assistant", "content": reply.text}]


def _messages(is_interactive: bool) -> Iterator[str]:
    if is_interactive:
        with suppress(ImportError):  # Windows' console edits lines itself.
            import readline  # noqa: F401
    lines: list[str] = []
    while True:
        try:
            line = _ask(". " if lines else "> ") if is_interactive else input()
        except EOFError:
            break
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            message, lines = "\n".join(lines), []
            if message.strip() == "/exit":
                return
            if message.strip():
                yield message
    if is_interactive:
        note("")
    elif lines:
        yield "\n".join(lines)


def _ask(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)
    return input()


def _show(reply: Reply, started: float, is_interactive: bool) -> None:
    times = []
    try:
        for token in reply:
            times.append(time.perf_counter())
            print(_CONTROLS.sub(lambda control: ascii(control[0])[1:-1], token.text), end="", flush=True)
    except KeyboardInterrupt:
        if not is_interactive:
            raise
        reply.close()
    finally:
        print(flush=True)
    speed = f" at {(len(times) - 1) / (times[-1] - times[0]):.1f} a second" if times and times[-1] > times[0] else ""
    first = f", the first after {seconds_text(times[0] - started)}" if times else ""
    prompt = f"prompt of {len(reply.prompt_ids):,}" + f", {reply.cached_tokens:,} cached" * bool(reply.cached_tokens)
    count = f"{len(times):,} token{'s' * (len(times) != 1)}"
    note(f"[{count}{speed}{first}; {prompt}{_ENDINGS.get(str(reply.finish_reason), '')}]")
