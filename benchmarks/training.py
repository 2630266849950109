"""A training step through `train_step` and `torch.compile`, beside PyTorch's own ways.

Every contender starts from the same weights and trains on the same batch. Their first losses must follow eager's.
"""

import argparse
import copy
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import tensorkiln.torch
from benchmarks import report
from benchmarks.fine_tuning import ACCUMULATE, FINE_TUNING, compiled_apart, compiled_update, plain_update
from benchmarks.resnets import resnet18, resnet50
from benchmarks.tables import OUR_STEPS
from tensorkiln.diagnostics import benchmark
from tensorkiln.runtime.executable import opened_device
from tensorkiln.runtime.io import to_device
from tensorkiln.runtime.system import usable_cores

#: Trains once, and gives the loss, which it waits for.
Step = Callable[[], float]

INDUCTOR_CACHE = Path.home() / ".cache" / "tensorkiln-benchmarks" / "training"
CHECKED_STEPS = 3
TOLERANCE, BF16_TOLERANCE = 1e-3, 1e-2
LEGEND = "The median time of a step, and the fastest rival's time over it. The error is that of the first losses."
CONTENDERS = {
    "cpu": ["train_step", "torch.compile", "eager", "channels-last", "inductor"],
    "opencl": ["train_step", "cuda", "cuda-channels-last"],
}
FINE_TUNERS = {"cpu": ["train_step", "eager", "inductor"], "opencl": ["train_step", "cuda"]}
PLAIN_SETTINGS = {
    "torch.compile": {"backend": "tensorkiln"},
    "eager": {},
    "channels-last": {"layout": torch.channels_last},
    "inductor": {"backend": "inductor"},
    "cuda": {"device": "cuda"},
    "cuda-channels-last": {"device": "cuda", "layout": torch.channels_last},
    "ocl": {"device": "ocl", "copies": True},
}


def mnist_network() -> nn.Module:
    first = nn.Conv2d(1, 32, 3, bias=False), nn.BatchNorm2d(32), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    second = nn.Conv2d(32, 64, 3), nn.MaxPool2d(2), nn.ReLU()
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(1600, 128), nn.ReLU(), nn.Linear(128, 10))


class Job(NamedTuple):
    title: str
    network: Callable[[], nn.Module]
    optimizer: Callable[..., torch.optim.Optimizer]
    shape: tuple[int, ...]
    classes: int


#: At these rates the loss falls by far more than the tolerance, and rounding errors do not yet grow into other losses.
JOBS = {
    "mnist": Job(
        "The MNIST example's network, Adam", mnist_network, partial(torch.optim.Adam, lr=1e-3), (128, 1, 28, 28), 10
    ),
    "resnet18": Job(
        "ResNet-18, SGD with momentum",
        resnet18,
        partial(torch.optim.SGD, lr=1e-3, momentum=0.9),
        (16, 3, 224, 224),
        1000,
    ),
    "resnet50": Job(
        "ResNet-50, SGD with momentum",
        resnet50,
        partial(torch.optim.SGD, lr=3e-6, momentum=0.9),
        (32, 3, 224, 224),
        1000,
    ),
}


def whole_step(job: Job, model: nn.Module, images: torch.Tensor, labels: torch.Tensor, device: str) -> Step:
    step = tensorkiln.torch.train_step(model, cross_entropy, job.optimizer(model.parameters()), device)
    batch = [to_device(x, opened_device(device)) for x in (images, labels)]
    return lambda: step(*batch).item()


def plain_step(
    job: Job,
    model: nn.Module,
    images: torch.Tensor,
    labels: torch.Tensor,
    *,
    device: str = "cpu",
    layout: torch.memory_format = torch.preserve_format,
    backend: str | None = None,
    copies: bool = False,
) -> Step:
    """The usual loop. If it `copies`, each step takes the batch to the device, as a script with a loader does."""
    model = model.to(device, memory_format=layout)
    if not copies:
        images, labels = images.to(device, memory_format=layout), labels.to(device)
    optimizer = job.optimizer(model.parameters())

    def loss_of(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return cross_entropy(model(images), labels)

    loss_of = compiled_apart(loss_of, backend) if backend else loss_of

    def step() -> float:
        optimizer.zero_grad()
        loss = loss_of(images.to(device), labels.to(device))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def contender(name: str, job: Job, model: nn.Module, batch: tuple[torch.Tensor, torch.Tensor], device: str) -> Step:
    if name == "train_step":
        return whole_step(job, model, *batch, device)
    return plain_step(job, model, *batch, **PLAIN_SETTINGS[name])


def measure(workload: str, names: list[str], arguments: argparse.Namespace) -> report.Result:
    job = JOBS[workload]
    torch.manual_seed(0)
    model = job.network()
    shape = (arguments.batch or job.shape[0], *job.shape[1:])
    batch = torch.randn(shape), torch.randint(job.classes, shape[:1])
    result = report.Result(workload + " on ocl" * ("ocl" in names), f"{job.title}, batch {shape[0]}")
    return race(result, names, lambda x: contender(x, job, copy.deepcopy(model), batch, arguments.device), arguments)


def measure_fine_tuning(workload: str, names: list[str], arguments: argparse.Namespace) -> report.Result:
    job, is_bf16 = FINE_TUNING[workload], arguments.bf16
    torch.manual_seed(0)
    model, (rows, length) = job.network(), job.shapes[arguments.device != "cpu"]
    batches = job.batches(model, rows := arguments.batch or rows, length)

    def new_step(name: str) -> Step:
        if name == "train_step":
            return compiled_update(job, copy.deepcopy(model), batches, arguments.device, is_bf16=is_bf16)
        return plain_update(job, copy.deepcopy(model), batches, is_bf16=is_bf16, **PLAIN_SETTINGS[name])

    title = f"{job.title}{', bf16 autocast' * is_bf16}, {ACCUMULATE} batches of {rows}×{length} tokens"
    return race(report.Result(workload + " in bf16" * is_bf16, title), names, new_step, arguments)


def race(
    result: report.Result, names: list[str], new_step: Callable[[str], Step], arguments: argparse.Namespace
) -> report.Result:
    steps = {name: new_step(name) for name in names}
    losses = {name: [step() for _ in range(CHECKED_STEPS)] for name, step in steps.items()}
    rivals = [name for name in names if name not in OUR_STEPS]
    if not rivals:
        plain = new_step("eager")
        losses["eager"] = [plain() for _ in range(CHECKED_STEPS)]
    expected = losses[rivals[0] if rivals else "eager"]
    errors = {name: benchmark.relative_error(losses[name], expected) for name in names}

    print(f"{result.workload}: the losses are {', '.join(f'{loss:.4f}' for loss in expected)}", file=sys.stderr)

    timings = benchmark.time_interleaved(steps, arguments.seconds, arguments.rounds)
    result.figures = {name: {"median_seconds": each.median, "error": errors[name]} for name, each in timings.items()}
    tolerance = BF16_TOLERANCE if arguments.bf16 else TOLERANCE
    result.notes = [f"{name} has other losses than PyTorch." for name in OUR_STEPS if errors.get(name, 0) > tolerance]
    result.ok = not result.notes
    return result


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    add, known = parser.add_argument, ["train_step", *PLAIN_SETTINGS]
    jobs = ", ".join([*JOBS, *FINE_TUNING])
    add("jobs", nargs="*", help=f"of {jobs} (default: all, less one of the ResNets)")
    add("--device", default="cpu", help="cpu, opencl or opencl:N (default: cpu)")
    add("--contenders", nargs="+", choices=known, metavar="NAME", help=f"of {', '.join(known)}")
    add("--bf16", action="store_true", help=f"run {' and '.join(FINE_TUNING)} alone, under autocast")
    add("--threads", type=int, default=min(usable_cores(), 2), metavar="N", help="(default: %(default)s)")
    add("--batch", type=int, metavar="N", help="(default: the job's own)")
    add("--seconds", type=float, default=10, metavar="S", help="for each job (default: %(default)s)")
    add("--rounds", type=int, default=benchmark.MIN_ROUNDS, metavar="N", help="at least (default: %(default)s)")
    report.add_record_option(parser)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.jobs if name not in (*JOBS, *FINE_TUNING)]:
        parser.error(f"there is no job '{unknown[0]}'. Choose from: {jobs}.")
    if arguments.bf16 and JOBS.keys() & arguments.jobs:
        parser.error(f"--bf16 is for {' and '.join(FINE_TUNING)}.")
    if FINE_TUNING.keys() & arguments.jobs and any("channels" in x or x == "ocl" for x in arguments.contenders or ()):
        parser.error(f"channels-last and ocl are for {', '.join(JOBS)}.")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    is_on_cpu = arguments.device == "cpu"
    torch.set_num_threads(arguments.threads)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(INDUCTOR_CACHE))

    def names(defaults: dict[str, list[str]]) -> list[str]:
        has_rivals = is_on_cpu or torch.cuda.is_available()
        return arguments.contenders or (
            defaults["cpu" if is_on_cpu else "opencl"] if has_rivals else ["train_step", "eager"]
        )

    pictures = [] if arguments.bf16 else ["mnist", "resnet18" if is_on_cpu else "resnet50"]
    jobs = arguments.jobs or [*pictures, *(() if arguments.contenders and pictures else FINE_TUNING)]
    results = [
        measure(job, names(CONTENDERS), arguments)
        if job in JOBS
        else measure_fine_tuning(job, names(FINE_TUNERS), arguments)
        for job in jobs
    ]
    if "mnist" in jobs and not is_on_cpu and not arguments.contenders:
        # This comes last, since PyTorch cannot train on CUDA once it has used "ocl".
        results.append(measure("mnist", ["ocl", "eager"], arguments))
    gpu = None if is_on_cpu else opened_device(arguments.device).info.name
    setting = {"machine": arguments.record, "threads": arguments.threads, "gpu": gpu}
    return report.finish("training", LEGEND, results, peers=["torch"], **setting)


if __name__ == "__main__":
    sys.exit(main())
