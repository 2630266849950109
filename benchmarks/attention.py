"""Attention alone, beside PyTorch's `scaled_dot_product_attention` on the CPU or as a CUDA graph.

The data is on the device. Each case is in fp32 on a CPU and in fp16 on a GPU, unless its title names a type. The
error is the distance from PyTorch's fp32 result, in relative norm.

A backward case times the gradients alone, through `torch.compile`, and runs on the CPU only. Its memory is the peak
growth of a fresh process's resident set over its first forward and backward pass of that length (Linux only).
"""

import argparse
import multiprocessing
import os
import re
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import onnx
import torch
import torch._functorch.config
from torch.nn.functional import scaled_dot_product_attention

import tensorkiln as kiln
from benchmarks import report
from benchmarks.engines import OURS
from benchmarks.gpu import TOLERANCES, as_array, as_graph
from tensorkiln.diagnostics import benchmark

#: A GPU is waited for after so many calls, which hides the time that one launch takes.
GPU_CALLS = 20
ONNX_TYPES = {torch.float32: "float", torch.float16: "float16", torch.bfloat16: "bfloat16"}


class Case(NamedTuple):
    title: str
    #: The batch, the query heads, the KV heads, the queries, the keys and the head size.
    sizes: tuple[int, int, int, int, int, int]
    #: "causal" is the operator's flag, and "mask" the same as an input. "lengths" fills a cache half, on average.
    masking: str | None = None
    dtype: torch.dtype | None = None
    #: The case that does the same with no mask.
    full: str | None = None
    is_backward: bool = False


LONG, GROUPED = (1, 16, 16, 4096, 4096, 64), (1, 16, 4, 4096, 4096, 128)
CASES = {
    "full": Case("4,096 tokens, 16 heads of 64", LONG),
    "causal": Case("The same, causal", LONG, "causal", full="full"),
    "mask": Case("The same, with a causal mask as an input", LONG, "mask", full="full"),
    "gqa-full": Case("4,096 tokens, 16 heads of 128 on 4", GROUPED),
    "gqa-causal": Case("The same, causal", GROUPED, "causal", full="gqa-full"),
    "decode": Case("Decoding, 32 heads of 128 on 8, 4,096 keys", (1, 32, 8, 1, 4096, 128)),
    "decode-fp16": Case("The same in fp16, 32,768 keys", (1, 32, 8, 1, 32768, 128), dtype=torch.float16),
    "decode-fp32": Case("The same in fp32, 32,768 keys", (1, 32, 8, 1, 32768, 128), dtype=torch.float32),
    "decode-mha": Case("Decoding, 12 heads of 64, 1,024 keys", (1, 12, 12, 1, 1024, 64)),
    "decode-mqa": Case(
        "Decoding in bf16, 8 heads of 256 on 1, 8,192 keys", (1, 8, 1, 1, 8192, 256), dtype=torch.bfloat16
    ),
    "decode-batch": Case("Decoding 8 sequences of up to 4,096 keys", (8, 32, 8, 1, 4096, 128), "lengths"),
    "vit": Case("ViT-B, batch 32", (32, 12, 12, 197, 197, 64)),
    "unet-40": Case("Stable Diffusion 1.5, 4,096 tokens", (2, 8, 8, 4096, 4096, 40)),
    "unet-80": Case("Stable Diffusion 1.5, 1,024 tokens", (2, 8, 8, 1024, 1024, 80)),
    "unet-160": Case("Stable Diffusion 1.5, 256 tokens", (2, 8, 8, 256, 256, 160)),
    "vae": Case("Its VAE, one head of 512", (1, 1, 1, 4096, 4096, 512)),
    "backward": Case("Backward, 4,096 tokens, 16 heads of 64", LONG, is_backward=True),
    "backward-causal": Case("The same, causal", LONG, "causal", full="backward", is_backward=True),
    "backward-gqa": Case(
        "Backward, causal, 4,096 tokens, 9 heads of 64 on 3", (1, 9, 3, 4096, 4096, 64), "causal", is_backward=True
    ),
    "backward-bert": Case("Backward, BERT-base, 8 sequences of 128", (8, 12, 12, 128, 128, 64), is_backward=True),
}


def inputs_of(case: Case, dtype: torch.dtype) -> tuple[dict[str, torch.Tensor], torch.Tensor | None]:
    """Those of the ONNX node, and PyTorch's mask."""
    batch, heads, shared, queries, keys, depth = case.sizes
    shapes = {"q": (heads, queries), "k": (shared, keys), "v": (shared, keys)}
    inputs = {name: torch.randn(batch, *shape, depth).to(dtype) for name, shape in shapes.items()}
    if case.masking == "mask":
        inputs["mask"] = torch.ones(queries, keys, dtype=torch.bool).tril()
    if case.masking == "lengths":
        inputs["lengths"] = torch.arange(1, batch + 1) * keys // batch
        return inputs, torch.arange(keys) < inputs["lengths"].view(-1, 1, 1, 1)
    return inputs, inputs.get("mask")


def model_of(case: Case, inputs: dict[str, torch.Tensor]) -> onnx.ModelProto:
    types = ONNX_TYPES | {torch.bool: "bool", torch.int64: "int64"}
    declared = {name: f"{types[x.dtype]}{list(x.shape)}" for name, x in inputs.items()}
    others = {"mask": ", mask", "lengths": ', "", "", "", lengths'}.get(case.masking, "")
    return onnx.parser.parse_model(f"""<ir_version: 11, opset_import: ["": 24]>
        attend ({", ".join(f"{type} {name}" for name, type in declared.items())}) => ({declared["q"]} y) {{
            y = Attention<is_causal = {int(case.masking == "causal")}>(q, k, v{others})
        }}""")


def repeated(call: Callable[[], object], times: int) -> None:
    for _ in range(times):
        call()


def differentiable(case: Case, engine: str, threads: int) -> Callable[..., torch.Tensor]:
    """The result is laid out for a projection, so neither engine copies its gradient."""
    flags = {"is_causal": case.masking == "causal", "enable_gqa": case.sizes[1] != case.sizes[2]}

    def attend(*heads: torch.Tensor) -> torch.Tensor:
        return scaled_dot_product_attention(*heads, **flags).transpose(1, 2)

    return torch.compile(attend, backend="tensorkiln", options={"threads": threads}) if engine == OURS else attend


def training_inputs(case: Case, dtype: torch.dtype) -> tuple[list[torch.Tensor], torch.Tensor]:
    """The queries, keys and values, laid out as projections give them, and the result's gradient."""
    heads = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs_of(case, dtype)[0].values()]
    for x in heads:
        torch._dynamo.mark_dynamic(x.requires_grad_(), 2)
    return heads, torch.randn_like(heads[0].transpose(1, 2))


def backward_contenders(
    case: Case, arguments: argparse.Namespace
) -> tuple[dict[str, Callable[[], object]], float, float]:
    dtype = case.dtype or arguments.dtype or torch.float32
    heads, gradient = training_inputs(case, dtype)
    torch.compiler.reset()

    def backward(engine: str, heads: list[torch.Tensor]) -> Callable[[], tuple[torch.Tensor, ...]]:
        result = differentiable(case, engine, arguments.threads)(*heads)
        return partial(torch.autograd.grad, result, heads, gradient.to(result.dtype), retain_graph=True)

    calls = {engine: backward(engine, heads) for engine in (OURS, "eager")}
    pairs = zip(calls[OURS](), backward("eager", [x.float() for x in heads])(), strict=True)
    return calls, max(benchmark.relative_error(ours.float(), theirs) for ours, theirs in pairs), TOLERANCES[dtype]


def training_bytes(case: Case, engine: str, dtype: torch.dtype, threads: int) -> int:
    """To be called in a fresh process. A short pass comes first, which compiles for any length."""

    def resident(field: str) -> int:
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    torch.set_num_threads(threads)
    attend = differentiable(case, engine, threads)
    for each in case._replace(sizes=(*case.sizes[:3], 300, 300, case.sizes[5])), case:
        heads, gradient = training_inputs(each, dtype)
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        torch.autograd.grad(attend(*heads), heads, gradient)
    return resident("VmHWM") - before


def measure_memory(case: Case, engine: str, arguments: argparse.Namespace) -> int:
    # Otherwise glibc keeps freed tensors resident, and later ones seem to be free.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(training_bytes, case, engine, arguments.dtype or torch.float32, arguments.threads).result()


def contenders(case: Case, arguments: argparse.Namespace) -> tuple[dict[str, Callable[[], object]], float, float]:
    """The calls to time, Tensorkiln's error, and the most that it may be."""
    if case.is_backward:
        return backward_contenders(case, arguments)
    is_gpu = arguments.device != "cpu"
    dtype = case.dtype or arguments.dtype or (torch.float16 if is_gpu else torch.float32)
    inputs, mask = inputs_of(case, dtype)
    model = kiln.compile(model_of(case, inputs), device=arguments.device, threads=arguments.threads)
    feeds = {name: as_array(x) for name, x in inputs.items()}

    def peer(dtype: torch.dtype) -> Callable[[], torch.Tensor]:
        place = "cuda" if is_gpu else "cpu"
        heads = (inputs[name].to(place, dtype) for name in "qkv")
        flags = {"is_causal": case.masking == "causal", "enable_gqa": case.sizes[1] != case.sizes[2]}
        return partial(scaled_dot_product_attention, *heads, None if mask is None else mask.to(place), **flags)

    error = benchmark.relative_error(model.run(feeds)["y"].astype("float32"), peer(torch.float32)().cpu())
    if not is_gpu:
        return {OURS: partial(model.run, feeds), "eager": peer(dtype)}, error, TOLERANCES[dtype]
    ours = partial(model.run, {name: model.to_device(x) for name, x in feeds.items()}, keep_on_device=True)
    graph = as_graph(theirs := partial(repeated, peer(dtype), GPU_CALLS))
    calls = {
        OURS: lambda: (repeated(ours, GPU_CALLS), model.specializer.device.wait()),
        # A graph does not keep its inputs alive.
        "eager": lambda: (graph(), torch.cuda.synchronize(), theirs),
    }
    return calls, error, TOLERANCES[dtype]


def measure(names: list[str], arguments: argparse.Namespace) -> list[report.Result]:
    """These cases take turns, so that their times can be compared."""
    prepared = {name: contenders(CASES[name], arguments) for name in names}
    calls = {f"{name} {engine}": call for name in names for engine, call in prepared[name][0].items()}
    timings = benchmark.time_interleaved(calls, arguments.seconds * len(names))
    seconds = {title: each.median / (1 if arguments.device == "cpu" else GPU_CALLS) for title, each in timings.items()}
    results = []
    for name, (engines, error, tolerance) in prepared.items():
        figures = {engine: {"median_seconds": seconds[f"{name} {engine}"]} for engine in engines}
        figures[OURS]["error"] = error
        for engine in engines if name == "backward" and sys.platform == "linux" else ():
            figures[engine]["peak_bytes"] = measure_memory(CASES[name], engine, arguments)
        if (full := CASES[name].full) in names:
            figures[OURS]["share_of_full"] = seconds[f"{name} {OURS}"] / seconds[f"{full} {OURS}"]
        results.append(report.Result(name, CASES[name].title, figures))
        if not error <= tolerance:
            results[-1].fail(OURS, f"its result differs from PyTorch's by {error:.1e} in relative norm.")
    return results


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attention", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", default=list(CASES), help=f"default: {' '.join(CASES)}")
    add("--device", default="cpu", help="or opencl, beside PyTorch on CUDA (default: %(default)s)")
    add("--dtype", type=partial(getattr, torch), help="float32, float16 or bfloat16, in place of the device's default")
    add("--threads", type=int, default=2, help="(default: %(default)s)")
    add("--seconds", type=float, default=3, metavar="S", help="for each case (default: %(default)s)")
    report.add_record_option(parser)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cases if name not in CASES]:
        parser.error(f"there is no case '{unknown[0]}'. Choose from: {', '.join(CASES)}.")
    if arguments.device != "cpu" and not torch.cuda.is_available():
        parser.error("on a GPU, this needs PyTorch with CUDA.")
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    # A buffer that is donated could not serve a second backward pass.
    torch._functorch.config.donated_buffer = False

    families: dict[str, list[str]] = {}
    for name in arguments.cases:
        if arguments.device == "cpu" or not CASES[name].is_backward:
            families.setdefault(CASES[name].full or name, []).append(name)
    results = [result for names in families.values() for result in measure(names, arguments)]
    where = {"threads": arguments.threads} if arguments.device == "cpu" else {"gpu": torch.cuda.get_device_name()}
    return report.finish("attention", __doc__.strip(), results, peers=["torch"], machine=arguments.record, **where)


if __name__ == "__main__":
    sys.exit(main())
