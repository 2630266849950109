"""`kiln profile`."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tensorkiln.cli import arguments, prompts
from tensorkiln.cli.feeds import given_feeds, input_files, with_made_up_inputs
from tensorkiln.cli.output import bytes_text, note, print_json, print_table, say, seconds_text, shape_text
from tensorkiln.diagnostics.naming import counted
from tensorkiln.errors import InputError
from tensorkiln.frontends.source import Source
from tensorkiln.runtime.files.atomic import check_destination

if TYPE_CHECKING:
    from tensorkiln.diagnostics.profiling.profile import DispatchDiff, DispatchProfile, Profile
    from tensorkiln.runtime.artifact.format import Json

_MAX_NAMED = 3


def profile(
    model: arguments.ModelName,
    inputs: arguments.Inputs = None,
    inputs_file: arguments.InputsFile = None,
    prompt: prompts.Prompt = None,
    sequences: prompts.Sequences = None,
    phase: Annotated[
        Literal["prompt", "decoding"] | None,
        typer.Option(help="For a language model: the prompt, or the step after it. [default: decoding]"),
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a page that needs no network.")] = None,
    chrome: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a trace for Perfetto or Chrome.")] = None,
    folded: Annotated[Path | None, typer.Option(metavar="FILE", help="Write folded stacks for flame graphs.")] = None,
    against: Annotated[
        str | None, typer.Option(metavar="OTHER", help="Compare with a profile's JSON, or a model in its own types.")
    ] = None,
    top: Annotated[int, typer.Option(min=0, metavar="N", help="Show the N slowest. 0 shows all, in order.")] = 15,
    seconds: Annotated[float, typer.Option(min=0, max=86_400, metavar="S", help="How long to keep running.")] = 1.0,
    targets: arguments.Targets = None,
    device: arguments.Device = "cpu",
    precision: arguments.Precision = None,
    threads: arguments.Threads = None,
    shapes: arguments.Shapes = None,
    signature: arguments.Signature = None,
    no_cache: arguments.NoCache = False,
    as_json: arguments.AsJson = False,
) -> None:
    """Show where the time goes, against this machine's limits. Inputs that are not given are made up."""
    from tensorkiln.diagnostics.profiling import exports
    from tensorkiln.diagnostics.profiling.profile import diff_profiles

    options, config = arguments.checked(
        device,
        precision=precision,
        shapes=shapes,
        targets=targets,
        threads=threads,
        no_cache=no_cache,
        signature=signature,
    )
    source = Source.of(model)
    other = _read_profile(Path(against)) if against and against.endswith(".json") else None
    baseline_source = Source.of(against) if against and other is None else None
    compiled = arguments.open_model(source, options, config)
    feeds = given_feeds(compiled, inputs, inputs_file)
    if decoder := prompts.decoder_of(compiled, prompt=prompt, sequences=sequences, phase=phase):
        tokens = prompts.prompt_tokens(decoder, feeds, prompt, sequences, prompts.TIMED_LENGTH)
        feeds = prompts.profiled_feeds(decoder, tokens, is_decoding=phase != "prompt")
        if phase is None:
            note("This is one step of decoding. --phase prompt profiles the prompt before it.")
    else:
        feeds = with_made_up_inputs(compiled, feeds)
    if baseline_source:
        baseline = arguments.open_model(baseline_source, replace(options, precision=None), config)
        other = baseline.profile(feeds, seconds=seconds).as_json()
    result = compiled.profile(feeds, seconds=seconds)

    read = [*source.paths, *input_files(compiled, inputs, inputs_file)]
    read += baseline_source.paths if baseline_source else [Path(against)] if against else []
    destinations = [path for path in (html, chrome, folded) if path]
    if len({path.resolve() for path in destinations}) < len(destinations):
        raise InputError("--html, --chrome and --folded each need a file of their own.")
    for path in destinations:
        check_destination(path, read)
    if html:
        _write(html, exports.html_page(result, Path(model).name))
    if chrome:
        _write(chrome, exports.chrome_trace(result))
    if folded:
        _write(folded, exports.folded_stacks(result))
    document = result.as_json()
    diffs = diff_profiles(other["dispatches"], document["dispatches"]) if other else []
    if as_json:
        print_json(document | ({"against": list(map(asdict, diffs))} if other else {}))
    elif other:
        _print_comparison(diffs[: top or None], other["seconds"], result.seconds)
    else:
        (_print_modules if decoder and top else _print_dispatches)(result, top)
        _print_summary(result)


def _read_profile(path: Path) -> Json:
    try:
        saved = json.loads(path.read_bytes())
        dispatches = [
            {"name": str(each["name"]), "origins": list(map(str, each["origins"])), "kind": str(each["kind"])}
            | {"calls": int(each["calls"]), "seconds": float(each["seconds"])}
            for each in saved["dispatches"]
        ]
        return {"seconds": float(saved["seconds"]), "dispatches": dispatches}
    except OSError as error:
        raise InputError(f"cannot read '{path}': {error.strerror}.") from error
    except (KeyError, TypeError, ValueError):
        raise InputError(f"'{path}' is not a profile. Make one with `kiln profile MODEL --json > FILE`.") from None


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")
    except OSError as error:
        raise InputError(f"cannot write '{path}': {error.strerror}.") from error
    note(f"Wrote {path}")


def _print_modules(result: Profile, top: int) -> None:
    """A decoder's layers are alike, so each row sums one dispatch over all of them."""
    groups: dict[tuple[str, str], list[DispatchProfile]] = defaultdict(list)
    for each in result.dispatches:
        groups[each.kind, re.sub(r"\.\d+\b", ".*", each.name)].append(each)

    def row(kind: str, name: str, group: list[DispatchProfile]) -> list[object]:
        seconds = sum(each.seconds for each in group)
        flops, nbytes, least = (sum(getattr(x, key) for x in group) for key in ("flops", "bytes", "least_seconds"))
        rates = (f"{total / (seconds or 1) / 1e9:.1f}" for total in (flops, nbytes))
        share, roofline = f"{seconds / result.seconds:.1%}", f"{least / (seconds or 1):.0%}"
        return [kind, len(group), seconds_text(seconds), share, *rates, roofline, group[0].bound, name]

    slowest = sorted(groups, key=lambda key: -sum(each.seconds for each in groups[key]))
    headings = ["kind", "dispatches", "time", "share", "GFLOP/s", "GB/s", "roofline", "bound", "module"]
    print_table(headings, (row(*key, groups[key]) for key in slowest[:top]), numbers=headings[1:7])
    say("Each row sums over the layers. --top 0 shows every dispatch.")


def _print_dispatches(result: Profile, top: int) -> None:
    slowest = sorted((each for each in result.dispatches if each.calls), key=lambda each: -each.seconds)
    headings = ["#", "kind", "writes", "calls", "time", "share", "GFLOP/s", "GB/s", "roofline", "bound", "source nodes"]
    rows = (_row(each, result) for each in (slowest[:top] if top else result.dispatches))
    print_table(headings, rows, numbers=["#", *headings[3:9]])
    if top and (rest := slowest[top:]):
        share = sum(each.seconds for each in rest) / result.seconds
        say(f"... and {len(rest):,} more, with {share:.1%} of the time. --top 0 shows all.")


def _print_summary(result: Profile) -> None:
    by_kind: dict[str, float] = defaultdict(float)
    for each in sorted((each for each in result.dispatches if each.calls), key=lambda each: -each.seconds):
        by_kind[each.kind] += each.seconds
    greatest = sorted(by_kind, key=by_kind.__getitem__, reverse=True)[:6]
    kinds = ", ".join(f"{kind} {by_kind[kind] / result.seconds:.1%}" for kind in greatest)
    phases = ", ".join(f"{phase} {seconds_text(seconds)}" for phase, seconds in result.startup.items())
    limits = f"{result.roofline.flops / 1e9:.0f} GFLOP/s, {result.roofline.memory_bandwidth / 1e9:.0f} GB/s from memory"
    say(f"\nrun        {seconds_text(result.seconds)}, typical of {counted(result.runs, 'run')}")
    say(f"kernels    {seconds_text(result.kernel_seconds)}: {kinds or 'none'}")
    if device := result.device:
        where = f"{device.name}, {result.processor}"
        up = f"{bytes_text(device.upload_bytes)} there in {seconds_text(device.upload_seconds)}"
        say(f"transfers  {up}, {bytes_text(device.download_bytes)} back in {seconds_text(device.download_seconds)}")
        say(f"gaps       {seconds_text(device.gap_seconds)} idle between {counted(device.launches, 'launch')}")
        say(f"overhead   {result.overhead:.1%}: transfers, gaps, Python, and starting and waiting for the device")
    else:
        where = f"{result.target}, {counted(result.threads, 'thread')}"
        say(f"overhead   {result.overhead:.1%}, in Python and the host program")
        say(f"imbalance  {result.imbalance:.1%} of the threads' time is spent waiting")
    say(f"roofline   {result.roofline_share:.0%} of {limits} ({where})")
    say(f"start-up   {seconds_text(sum(result.startup.values()))}: {phases}")
    for advice in result.findings:
        say(f"\n{advice.kind}, {advice.share:.0%} of the time\n  {advice.message}")
        named = [f"#{number} {result.dispatches[number].name}" for number in advice.dispatches[:_MAX_NAMED]]
        if named:
            hidden = len(advice.dispatches) - len(named)
            say(f"  Where: {', '.join(named)}" + (f" and {hidden:,} more" if hidden else ""))
        say(f"  Remedy: {advice.remedy}")
    if not result.findings:
        say("\nNothing stands out.")


def _row(each: DispatchProfile, result: Profile) -> list[object]:
    figures = [
        seconds_text(each.seconds),
        f"{each.seconds / result.seconds:.1%}",
        f"{each.flops_per_second / 1e9:.1f}",
        f"{each.bytes_per_second / 1e9:.1f}",
        f"{each.roofline_share:.0%}",
        each.bound,
    ]
    nodes = each.name + (f" +{len(each.origins) - 1}" if len(each.origins) > 1 else "")
    writes = " ".join(map(shape_text, each.writes))
    return [each.number, each.kind, writes, each.calls, *(figures if each.calls else ["-"] * len(figures)), nodes]


def _print_comparison(diffs: list[DispatchDiff], other: float, own: float) -> None:
    rows = (
        [
            *(seconds_text(seconds) if seconds else "-" for seconds in diff.seconds),
            ("-" if diff.change < 0 else "+") + seconds_text(abs(diff.change)),
            *(" + ".join(dict.fromkeys(kinds)) or "-" for kinds in diff.kinds),
            diff.name,
        ]
        for diff in diffs
    )
    headings = ["other", "this", "change", "other's kernels", "this one's kernels", "source node"]
    print_table(headings, rows, numbers=headings[:3])
    say(f"\nA run takes {seconds_text(own)}, against the other's {seconds_text(other)}.")
