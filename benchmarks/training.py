"""A training step through `train_step` and `torch.compile`, beside PyTorch's own ways.

Every contender starts from the same weights and trains on the same batch. Their first losses must follow eager's.
"""

import argparse
import copy
import os
import sys
import types
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import tensorkiln.torch
from benchmarks import report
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
TOLERANCE = 1e-3
LEGEND = "The median time of a step, and the fastest rival's time over it. The error is that of the first losses."
CONTENDERS = {
    "cpu": ["train_step", "torch.compile", "eager", "channels-last", "inductor"],
    "opencl": ["train_step", "cuda", "cuda-channels-last"],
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

    if backend:
        # Dynamo keeps what it compiles with the code, which would make contenders test each other's guards.
        own = types.FunctionType(loss_of.__code__.replace(), globals(), closure=loss_of.__closure__)
        loss_of = torch.compile(own, backend=backend, dynamic=False)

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
    settings = {
        "torch.compile": {"backend": "tensorkiln"},
        "eager": {},
        "channels-last": {"layout": torch.channels_last},
        "inductor": {"backend": "inductor"},
        "cuda": {"device": "cuda"},
        "cuda-channels-last": {"device": "cuda", "layout": torch.channels_last},
        "ocl": {"device": "ocl", "copies": True},
    }
    return plain_step(job, model, *batch, **settings[name])


def measure(workload: str, names: list[str], arguments: argparse.Namespace) -> report.Result:
    job = JOBS[workload]
    torch.manual_seed(0)
    model = job.network()
    shape = (arguments.batch or job.shape[0], *job.shape[1:])
    batch = torch.randn(shape), torch.randint(job.classes, shape[:1])
    steps = {name: contender(name, job, copy.deepcopy(model), batch, arguments.device) for name in names}
    losses = {name: [step() for _ in range(CHECKED_STEPS)] for name, step in steps.items()}
    rivals = [name for name in names if name not in OUR_STEPS]
    if not rivals:
        plain = plain_step(job, model, *batch)
        losses["eager"] = [plain() for _ in range(CHECKED_STEPS)]
    expected = losses[rivals[0] if rivals else "eager"]
    errors = {name: benchmark.relative_error(losses[name], expected) for name in names}

    print(f"{workload}: the losses are {', '.join(f'{loss:.4f}' for loss in expected)}", file=sys.stderr)

    timings = benchmark.time_interleaved(steps, arguments.seconds, arguments.rounds)
    figures = {name: {"median_seconds": timing.median, "error": errors[name]} for name, timing in timings.items()}
    wrong = [f"{name} has other losses than PyTorch." for name in OUR_STEPS if errors.get(name, 0) > TOLERANCE]
    key = workload + " on ocl" * ("ocl" in names)
    return report.Result(key, f"{job.title}, batch {shape[0]}", figures, wrong, ok=not wrong)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    add, known = parser.add_argument, sorted({"ocl", *CONTENDERS["cpu"], *CONTENDERS["opencl"]})
    add("jobs", nargs="*", help=f"of {', '.join(JOBS)} (default: mnist, and resnet18 or on a device resnet50)")
    add("--device", default="cpu", help="cpu, opencl or opencl:N (default: cpu)")
    add("--contenders", nargs="+", choices=known, metavar="NAME", help=f"of {', '.join(known)}")
    add("--threads", type=int, default=min(usable_cores(), 2), metavar="N", help="(default: %(default)s)")
    add("--batch", type=int, metavar="N", help="(default: the job's own)")
    add("--seconds", type=float, default=10, metavar="S", help="for each job (default: %(default)s)")
    add("--rounds", type=int, default=benchmark.MIN_ROUNDS, metavar="N", help="at least (default: %(default)s)")
    report.add_record_option(parser)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.jobs if name not in JOBS]:
        parser.error(f"there is no job '{unknown[0]}'. Choose from: {', '.join(JOBS)}.")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    is_on_cpu = arguments.device == "cpu"
    torch.set_num_threads(arguments.threads)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(INDUCTOR_CACHE))
    names = arguments.contenders or CONTENDERS["cpu" if is_on_cpu else "opencl"]
    if not arguments.contenders and not is_on_cpu and not torch.cuda.is_available():
        names = ["train_step", "eager"]

    jobs = arguments.jobs or ["mnist", "resnet18" if is_on_cpu else "resnet50"]
    results = [measure(job, names, arguments) for job in jobs]
    if "mnist" in jobs and not is_on_cpu and not arguments.contenders:
        # This comes last, since PyTorch cannot train on CUDA once it has used "ocl".
        results.append(measure("mnist", ["ocl", "eager"], arguments))
    gpu = None if is_on_cpu else opened_device(arguments.device).info.name
    setting = {"machine": arguments.record, "threads": arguments.threads, "gpu": gpu}
    return report.finish("training", LEGEND, results, peers=["torch"], **setting)


if __name__ == "__main__":
    sys.exit(main())
