"""`kiln bench`."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer

from tensorkiln.api.options import PRECISIONS
from tensorkiln.cli import arguments, prompts
from tensorkiln.cli.feeds import given_feeds, with_made_up_inputs
from tensorkiln.cli.output import bytes_text, print_json, print_table, say, seconds_text
from tensorkiln.diagnostics import peers
from tensorkiln.diagnostics.benchmark import Timings, time_interleaved, worst_error
from tensorkiln.diagnostics.naming import counted
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.frontends.formats import ONNX
from tensorkiln.frontends.source import Source
from tensorkiln.runtime import system

if TYPE_CHECKING:
    from tensorkiln.api.model import Model
    from tensorkiln.language.decoder import Decoder

_OURS = "tensorkiln"
_PERCENTILES = (50, 90, 99)
_WEIGHT_PRECISIONS = ("int8", "int4")
#: Precisions are compared on the logits of at most this many of a prompt's first tokens.
_COMPARED_TOKENS = 128


@dataclass
class _Startup:
    """What it cost an engine to get from its import to its first result."""

    seconds: float = 0.0
    memory: int = 0

    @contextmanager
    def measuring(self) -> Iterator[None]:
        memory, started = system.resident_bytes(), time.perf_counter()
        yield
        self.seconds += time.perf_counter() - started
        self.memory += system.resident_bytes() - memory


def bench(
    model: arguments.ModelName,
    inputs: arguments.Inputs = None,
    inputs_file: arguments.InputsFile = None,
    prompt: prompts.Prompt = None,
    sequences: prompts.Sequences = None,
    against: Annotated[
        str, typer.Option(metavar="ENGINES", help=f"Engines to time alternately with ours: {','.join(peers.PEERS)}.")
    ] = "",
    precisions: Annotated[
        str,
        typer.Option(
            metavar="NAMES", help=f"Precisions to time too, with their errors: {','.join(PRECISIONS)}, or all."
        ),
    ] = "",
    seconds: Annotated[float, typer.Option(min=0, max=86_400, metavar="S", help="How long to time each engine.")] = 2.0,
    device: arguments.Device = "cpu",
    precision: arguments.Precision = None,
    threads: arguments.Threads = None,
    shapes: arguments.Shapes = None,
    signature: arguments.Signature = None,
    no_cache: arguments.NoCache = False,
    as_json: arguments.AsJson = False,
) -> None:
    """Measure the time to the first result, the latency or the tokens a second, and the memory.

    Inputs that are not given are made up.
    """
    source = Source.of(model)
    others = _other_engines(against, source)
    rounded = _other_precisions(precisions, precision, source)
    startups = {name: _Startup() for name in (_OURS, *rounded, *others)}
    with startups[_OURS].measuring():
        options, config = arguments.checked(
            device, precision=precision, shapes=shapes, threads=threads, no_cache=no_cache, signature=signature
        )
        compiled = arguments.open_model(source, options, config)
    feeds, threads = given_feeds(compiled, inputs, inputs_file), threads or system.usable_cores()

    def opened(name: str) -> Model:
        return arguments.open_model(source, replace(options, precision=rounded[name]), config)

    if decoder := prompts.decoder_of(compiled, prompt=prompt, sequences=sequences):
        tokens = prompts.prompt_tokens(decoder, feeds, prompt, sequences, prompts.TIMED_LENGTH)
        decoders = {}
        for name, startup in startups.items():
            with startup.measuring():
                each = decoder if name == _OURS else prompts.decoder_of(opened(name))
                assert each
                each.forward(tokens[:1, :1], [0], [0])
            decoders[name] = each
        engines = _generation_results(decoders, startups, tokens, seconds)
        if as_json:
            print_json({"model": model, "threads": threads, "inputs": {"tokens": tokens.shape}, "engines": engines})
        else:
            _print_generation(engines, threads, tokens)
        return

    feeds = with_made_up_inputs(compiled, feeds)
    with startups[_OURS].measuring():
        ours = compiled.run(feeds)
    calls: dict[str, Callable[[], Mapping[str, Any]]] = {_OURS: partial(compiled.run, feeds)}
    for name in rounded:
        with startups[name].measuring():
            calls[name] = partial(opened(name).run, feeds)
            calls[name]()
    for name, path in others.items():
        with startups[name].measuring():
            calls[name] = partial(peers.load(name, path, feeds, threads), feeds)
    differences = {name: worst_error(calls[name](), ours) for name in (*rounded, *others)}
    timings = time_interleaved(calls, seconds * len(calls))

    engines = [_result(name, startups[name], timings, differences.get(name)) for name in calls]
    if as_json:
        shapes_run = {name: array.shape for name, array in feeds.items()}
        print_json({"model": model, "threads": threads, "inputs": shapes_run, "engines": engines})
    else:
        _print_results(engines, threads)


def _other_engines(listed: str, source: Source) -> dict[str, Path]:
    """Each engine that `--against` names, with the file to give it."""
    names = [name.strip() for name in listed.split(",") if name.strip()]
    if not names:
        return {}
    if unknown := [name for name in names if name not in peers.PEERS]:
        raise InputError(f"--against names {unknown[0]!r}, but the engines are {', '.join(peers.PEERS)}.")
    if source.artifact_path or not isinstance(source.content, Path) or source.format != ONNX:
        raise InputError("--against needs the model as an ONNX file, since the other engines read nothing else.")
    return dict.fromkeys(names, source.content)


def _other_precisions(listed: str, precision: str | None, source: Source) -> dict[str, str]:
    """Each precision that `--precisions` names, under the name of its row."""
    known = _WEIGHT_PRECISIONS if source.is_language_model else PRECISIONS
    names = known if listed.strip() == "all" else [name.strip() for name in listed.split(",") if name.strip()]
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"--precisions names {unknown[0]!r}, but the precisions are {', '.join(known)}, or all.")
    if names and precision:
        raise InputError("--precisions are compared with the model's own types, so leave out --precision.")
    if names and source.artifact_path:
        raise InputError("--precisions needs the model's source, since a .kiln file is compiled already.")
    return {f"{_OURS} {name}": name for name in names}


def _result(name: str, start: _Startup, timings: Mapping[str, Timings], difference: float | None) -> dict[str, Any]:
    return {
        "engine": name,
        "first_result_seconds": start.seconds,
        "latency_seconds": {f"p{rank}": timings[name].percentile(rank) for rank in _PERCENTILES},
        "calls": len(timings[name].calls),
        "memory_bytes": start.memory,
        "time_ratio": timings[name].median / timings[_OURS].median,
        "output_difference": difference,
    }


def _generation_results(
    decoders: Mapping[str, Decoder], startups: Mapping[str, _Startup], tokens: Array, seconds: float
) -> list[dict[str, Any]]:
    """Decoding is timed at the position after the prompt."""
    slots, (batch, length) = np.arange(len(tokens)), tokens.shape
    speeds = {}
    for phase, rows, start in (("prompt", tokens, 0), ("decoding", tokens[:, :1], length)):
        starts = np.full(batch, min(start, decoders[_OURS].context - 1))
        calls = {name: partial(each.forward, rows, slots, starts) for name, each in decoders.items()}
        timings = time_interleaved(calls, seconds * len(calls) / 2, min_rounds=1)
        speeds[f"{phase}_tokens_per_second"] = {name: rows.size / timings[name].median for name in calls}

    def log_probabilities(name: str) -> Array:
        logits = decoders[name].forward(tokens[:1, :_COMPARED_TOKENS], [0], [0], all_logits=True)
        logits -= logits.max(-1, keepdims=True)
        return np.asarray(logits - np.log(np.exp(logits).sum(-1, keepdims=True)))

    def divergence(name: str) -> float:
        exact = log_probabilities(_OURS)
        return float((np.exp(exact) * (exact - log_probabilities(name))).sum(-1).mean())

    return [
        {"engine": name, "first_result_seconds": start.seconds, "memory_bytes": start.memory}
        | {key: by_name[name] for key, by_name in speeds.items()}
        | {"kl_divergence": None if name == _OURS else divergence(name)}
        for name, start in startups.items()
    ]


def _print_generation(engines: list[dict[str, Any]], threads: int, tokens: Array) -> None:
    headings = ["engine", "first token", "prompt", "decoding", "memory"]
    rows = [
        [
            engine["engine"],
            seconds_text(engine["first_result_seconds"]),
            *(f"{engine[f'{phase}_tokens_per_second']:,.1f} tokens/s" for phase in ("prompt", "decoding")),
            bytes_text(engine["memory_bytes"]),
        ]
        for engine in engines
    ]
    print_table(headings, rows, numbers=headings[1:])
    say(
        f"\nOn {counted(threads, 'thread')}, for {counted(len(tokens), 'prompt')} of {tokens.shape[1]:,} tokens. "
        "Memory is how much the process grew by the first token."
    )
    for engine in engines[1:]:
        say(f"{engine['engine']} has a KL divergence of {engine['kl_divergence']:.2g} from the model's own weights.")


def _print_results(engines: list[dict[str, Any]], threads: int) -> None:
    headings = ["engine", "first result", *(f"p{rank}" for rank in _PERCENTILES), "calls", "memory"]
    rows = [
        [
            engine["engine"],
            *map(seconds_text, (engine["first_result_seconds"], *engine["latency_seconds"].values())),
            f"{engine['calls']:,}",
            bytes_text(engine["memory_bytes"]),
        ]
        for engine in engines
    ]
    print_table(headings, rows, numbers=headings[1:])
    say(f"\nOn {counted(threads, 'thread')}. Memory is how much the process grew by the first result.")
    for engine in engines[1:]:
        name, ratio, difference = engine["engine"], engine["time_ratio"], engine["output_difference"]
        if name in peers.PEERS:
            say(
                f"{name} takes {ratio:.2f} times as long as {_OURS}. "
                f"Their outputs differ by {difference:.1e} in relative norm."
            )
        else:
            say(f"{name} is {1 / ratio:.2f} times as fast, with an error of {difference:.1e} in relative norm.")
