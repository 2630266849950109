"""Tensorkiln on an OpenCL device beside PyTorch on CUDA, with the data on the device for both.

PyTorch runs eagerly, and as a CUDA graph with its default settings, under which cuDNN uses TF32. In fp32 it also runs
as a graph with TF32 off and cuDNN's fastest algorithms, and eagerly so too. Each call is waited for. The weights are
seeded. The error is the distance from PyTorch's fp32 result, or for a lone matmul from its float64 result.
"""

import argparse
import copy
import multiprocessing
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from threading import Barrier, Lock

import ml_dtypes
import numpy as np
import torch

import tensorkiln as kiln
from benchmarks import report
from benchmarks.engines import OURS
from benchmarks.gpu_cases import CASES, Case
from tensorkiln.diagnostics import benchmark

#: By the type that PyTorch computes in.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2, torch.int8: 0}
DECODES = 10


def on_cuda(case: Case, dtype: torch.dtype, layout: torch.memory_format) -> Callable[[], torch.Tensor]:
    module = copy.deepcopy(case.module).to("cuda", dtype if dtype.is_floating_point else None, memory_format=layout)
    inputs = [x.to("cuda", dtype if x.is_floating_point() else x.dtype) for x in case.inputs]
    return partial(module, *(x.contiguous(memory_format=layout) if x.dim() == 4 else x for x in inputs))


def as_graph(call: Callable[[], object]) -> Callable[[], object]:
    graph = torch.cuda.CUDAGraph()
    call()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def as_array(x: torch.Tensor) -> np.ndarray:
    return x.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if x.dtype is torch.bfloat16 else x.numpy()


def waited(call: Callable[[], object], wait: Callable[[], object]) -> Callable[[], object]:
    return lambda: (call(), wait())


def prepare(name: str, arguments: argparse.Namespace) -> Callable[[], report.Result]:
    """Compiles the case and checks it, and gives what times it."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    description, make = CASES[name]
    case = make()
    case.module.eval()
    examples = None if case.source else case.inputs
    model = kiln.compile(
        case.source or case.module, example_inputs=examples, device=arguments.device, precision=case.precision
    )
    feeds = {port.name: model.to_device(as_array(x)) for port, x in zip(model.inputs, case.inputs, strict=True)}
    ours = waited(partial(model.run, feeds, keep_on_device=True), model.specializer.device.wait)
    held = [(ours(), model.specializer.device.memory.used)[1] for _ in range(DECODES)]
    (result,) = model.run(feeds).values()
    expected = on_cuda(case, case.exact, torch.contiguous_format)().cpu()
    error = benchmark.relative_error(result, expected)

    has_images = any(x.dim() == 4 for x in case.inputs)
    layouts = [torch.contiguous_format, *[torch.channels_last] * has_images]
    eager = {f"eager {layout}": on_cuda(case, case.dtype, layout) for layout in layouts}
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=True):
        defaults = {f"default graph of {title}": as_graph(call) for title, call in eager.items()}
        default_error = benchmark.relative_error(next(iter(eager.values()))().double().cpu(), expected)

    def measure() -> report.Result:
        # cuDNN times its algorithms here, so the device must be idle.
        torch.backends.cudnn.benchmark = is_fp32 = case.dtype is torch.float32
        graphs = {f"graph of {title}": as_graph(call) for title, call in eager.items() if is_fp32}
        calls = {title: waited(call, torch.cuda.synchronize) for title, call in (eager | graphs | defaults).items()}
        timings = benchmark.time_interleaved(calls | {name: ours}, arguments.seconds, min_rounds=4)
        medians = {title: timing.median for title, timing in timings.items()}
        if arguments.profile:
            print(model.profile(feeds, seconds=0.2))
        figures = {
            OURS: {"median_seconds": medians[name], "error": error, "device_bytes": max(held)},
            "eager": {"median_seconds": min(map(medians.get, eager))},
            **({"graph": {"median_seconds": min(map(medians.get, graphs))}} if graphs else {}),
            "default graph": {"median_seconds": min(map(medians.get, defaults)), "error": default_error},
        }
        outcome = report.Result(name, description, figures)
        if not error <= TOLERANCES[case.dtype]:
            outcome.fail(OURS, f"its result differs from PyTorch's by {error:.1e} in relative norm.")
        if max(held) > held[0]:
            outcome.fail(OURS, f"its memory grew from {held[0]:,} to {max(held):,} bytes in {DECODES} calls.")
        return outcome

    return measure


def measure_in_turn(name: str, arguments: argparse.Namespace, all_ready: Barrier, turn: Lock) -> report.Result:
    try:
        measure = prepare(name, arguments)
    except Exception as error:
        traceback.print_exc()
        return report.Result(name, name, {}, [f"it failed: {error}"], ok=False)
    finally:
        all_ready.wait()
    with turn:
        return measure()


def measure_together(names: list[str], arguments: argparse.Namespace) -> list[report.Result]:
    """Each case has a process. They are all prepared at once, and then timed one after another."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(names), context) as pool:
        all_ready, turn = manager.Barrier(len(names)), manager.Lock()
        return list(pool.map(partial(measure_in_turn, arguments=arguments, all_ready=all_ready, turn=turn), names))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", default=list(CASES), help=f"default: {' '.join(CASES)}")
    add("--device", default="opencl", help="(default: %(default)s)")
    add("--seconds", type=float, default=4, metavar="S", help="for each case (default: %(default)s)")
    add("--jobs", type=int, default=1, metavar="N", help="prepare N cases at once (default: %(default)s)")
    add("--profile", action="store_true", help="also print where Tensorkiln's time goes")
    report.add_record_option(parser)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cases if name not in CASES]:
        parser.error(f"there is no case '{unknown[0]}'. Choose from: {', '.join(CASES)}.")
    if not torch.cuda.is_available():
        parser.error("this needs PyTorch with CUDA. `kiln bench --device opencl` times a model on any device.")

    batches = (arguments.cases[first:][: arguments.jobs] for first in range(0, len(arguments.cases), arguments.jobs))
    results = [result for names in batches for result in measure_together(names, arguments)]
    gpu = torch.cuda.get_device_name()
    return report.finish("gpu", __doc__.strip(), results, peers=["torch"], machine=arguments.record, gpu=gpu)


if __name__ == "__main__":
    sys.exit(main())
