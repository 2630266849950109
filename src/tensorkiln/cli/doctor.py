"""`kiln doctor`."""

from __future__ import annotations

from dataclasses import asdict
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkiln.cli import arguments
from tensorkiln.cli.output import FOUND_A_FAULT, bytes_text, print_json, print_table, say, showing_progress
from tensorkiln.diagnostics.naming import counted
from tensorkiln.runtime import system
from tensorkiln.targets import Target

if TYPE_CHECKING:
    from tensorkiln.diagnostics.machine.kernel_benchmarks import Speed
    from tensorkiln.diagnostics.machine.roofline import Roofline


def doctor(
    flops: Annotated[
        bool, typer.Option("--flops", help="Measure peak arithmetic and bandwidth, and matmul and conv against them.")
    ] = False,
    batch: Annotated[int, typer.Option(min=1, max=256, metavar="N", help="The batch of the convs of --flops.")] = 8,
    device: Annotated[str, typer.Option("--device", metavar="NAME", help="What --flops measures.")] = "cpu",
    threads: arguments.Threads = None,
    as_json: arguments.AsJson = False,
) -> None:
    """Show what this machine has, what is wrong with it, and how to mend it. The exit status is 1 for a fault."""
    from tensorkiln.diagnostics.machine.doctor import examine, examine_devices

    options, config = arguments.checked(device, threads=threads)
    threads = config.threads or system.usable_cores()
    checks = examine()
    is_working = checks[-1].status == "ok"
    checks += examine_devices()
    is_healthy = all(check.status != "fault" for check in checks)
    document = {"ok": is_healthy, "checks": list(map(asdict, checks))}
    if not as_json:
        print_table(["check", "result", ""], ([check.subject, check.status, check.facts] for check in checks))
        for check in checks:
            if check.remedy:
                say(f"\n{check.subject}: {check.remedy}")
    if flops and is_working:
        limits, speeds = _measure(threads, batch, options.targets[0], config.device)
        where = counted(threads, "thread") if config.device == "cpu" else config.device
        document |= {"device": config.device}
        document |= {"threads": threads, "roofline": asdict(limits), "speeds": [_shares(x, limits) for x in speeds]}
        if not as_json:
            _print_speeds(limits, speeds, where, batch)
    if as_json:
        print_json(document)
    if not is_healthy:
        raise typer.Exit(FOUND_A_FAULT)


def _measure(threads: int, batch: int, target: Target, name: str) -> tuple[Roofline, list[Speed]]:
    """The peaks are measured before and after, in case the machine's speed drifts."""
    from tensorkiln.diagnostics.machine.kernel_benchmarks import measure_products
    from tensorkiln.diagnostics.machine.roofline import device_roofline, roofline
    from tensorkiln.runtime.executable import opened_device

    device = opened_device(name)

    def peaks() -> Roofline:
        return device_roofline(device, afresh=True) if device else roofline(target.name, threads, afresh=True)

    with showing_progress() as progress:
        progress("measuring the peaks")
        before = peaks()
        speeds = list(measure_products(threads, batch, progress, target, name))
        return peaks().best_with(before), speeds


def _shares(speed: Speed, limits: Roofline) -> dict[str, object]:
    return asdict(speed) | {
        "share_of_arithmetic": speed.flops_per_second / limits.flops,
        "share_of_bandwidth": speed.bytes_per_second / limits.memory_bandwidth,
    }


def _print_speeds(limits: Roofline, speeds: list[Speed], where: str, batch: int) -> None:
    from tensorkiln.diagnostics.machine.kernel_benchmarks import LAYOUTS

    def rate(value: float, peak: float) -> str:
        return f"{value / 1e9:.{0 if value >= 1e10 else 1}f} ({value / peak:4.0%})"

    say(f"\narithmetic  {limits.flops / 1e9:.0f} GFLOP/s in fp32, on {where}")
    say("bandwidth   " + ", ".join(f"{each / 1e9:.0f} GB/s on {bytes_text(size)}" for size, each in limits.bandwidths))
    if not limits.is_reliable:
        say("Other work was using the cores, so these peaks are too low.")
    say("\nMatmul, in GFLOP/s and as a share of the peak. T is an operand that comes transposed.")
    matmuls = groupby((speed for speed in speeds if speed.operation == "matmul"), lambda speed: speed.case)
    rows = [[case, *(rate(speed.flops_per_second, limits.flops) for speed in group)] for case, group in matmuls]
    print_table(["M x N x K", *LAYOUTS], rows, numbers=LAYOUTS)
    say(f"\nConv at batch {batch}, channels first. Operations are counted as for a direct conv, even under Winograd.")
    rows = [
        [speed.case, rate(speed.flops_per_second, limits.flops), rate(speed.bytes_per_second, limits.memory_bandwidth)]
        for speed in speeds
        if speed.operation == "conv"
    ]
    print_table(["layer", "GFLOP/s", "GB/s"], rows, numbers=["GFLOP/s", "GB/s"])
