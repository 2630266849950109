"""`kiln bench`."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from tensorkiln.api.options import PRECISIONS
from tensorkiln.cli import arguments
from tensorkiln.cli.feeds import given_feeds, with_made_up_inputs
from tensorkiln.cli.output import bytes_text, print_json, print_table, say, seconds_text
from tensorkiln.diagnostics import peers
from tensorkiln.diagnostics.benchmark import Timings, time_interleaved, worst_error
from tensorkiln.errors import InputError
from tensorkiln.frontends.formats import ONNX
from tensorkiln.frontends.source import Source
from tensorkiln.runtime import system

_OURS = "tensorkiln"
_PERCENTILES = (50, 90, 99)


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
    """Measure the time to the first result, the latency and the memory. Inputs that are not given are made up."""
    source = Source.of(model)
    others = _other_engines(against, source)
    rounded = _other_precisions(precisions, precision, source)
    startups = {name: _Startup() for name in (_OURS, *rounded, *others)}
    with startups[_OURS].measuring():
        options, config = arguments.checked(
            device, precision=precision, shapes=shapes, threads=threads, no_cache=no_cache, signature=signature
        )
        compiled = arguments.open_model(source, options, config)
    feeds = with_made_up_inputs(compiled, given_feeds(compiled, inputs, inputs_file))
    with startups[_OURS].measuring():
        ours = compiled.run(feeds)

    threads = threads or system.usable_cores()
    calls: dict[str, Callable[[], Mapping[str, Any]]] = {_OURS: partial(compiled.run, feeds)}
    for name, each in rounded.items():
        with startups[name].measuring():
            calls[name] = partial(arguments.open_model(source, replace(options, precision=each), config).run, feeds)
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
    names = PRECISIONS if listed.strip() == "all" else [name.strip() for name in listed.split(",") if name.strip()]
    if unknown := [name for name in names if name not in PRECISIONS]:
        raise InputError(f"--precisions names {unknown[0]!r}, but the precisions are {', '.join(PRECISIONS)}, or all.")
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
    say(f"\nOn {threads} thread{'s' if threads > 1 else ''}. Memory is how much the process grew by the first result.")
    for engine in engines[1:]:
        name, ratio, difference = engine["engine"], engine["time_ratio"], engine["output_difference"]
        if name in peers.PEERS:
            say(
                f"{name} takes {ratio:.2f} times as long as {_OURS}. "
                f"Their outputs differ by {difference:.1e} in relative norm."
            )
        else:
            say(f"{name} is {1 / ratio:.2f} times as fast, with an error of {difference:.1e} in relative norm.")
