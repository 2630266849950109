"""Tensorkiln on an OpenCL device beside PyTorch on CUDA, with the data on the device for both.

PyTorch runs eagerly and as a CUDA graph with TF32 off, and as a CUDA graph with its default settings, under which cuDNN
uses TF32. Each call is waited for. The weights are seeded. The error is the distance from PyTorch's fp32 result, or for
a lone matmul from its float64 result, in relative norm.
"""

import argparse
import copy
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx
import torch
from torch import nn

import tensorkiln as kiln
from benchmarks import report
from benchmarks.engines import OURS
from benchmarks.resnets import resnet50
from tensorkiln.diagnostics import benchmark

#: By the type that PyTorch computes in.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2, torch.int8: 0}
SIDE = 4096
DECODES = 10


class Case(NamedTuple):
    module: nn.Module
    inputs: tuple[torch.Tensor, ...]
    #: PyTorch runs a copy of the module in this type, and Tensorkiln compiles the module with this precision.
    dtype: torch.dtype = torch.float32
    precision: str | None = None
    #: What Tensorkiln compiles, if not the module.
    source: onnx.ModelProto | None = None
    #: The type in which PyTorch computes the reference.
    exact: torch.dtype = torch.float32


class Calling(nn.Module):
    def __init__(self, function: Callable[..., torch.Tensor], module: nn.Module | None = None) -> None:
        super().__init__()
        self.function, self.module = function, module

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.function(self.module, *inputs)


def matmul(dtype: torch.dtype) -> Case:
    return Case(Calling(lambda _, a, b: a @ b), tuple(torch.randn(2, SIDE, SIDE).to(dtype)), dtype, exact=torch.float64)


class IntegerLinear(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Buffer(torch.randint(-128, 128, (SIDE, SIDE), dtype=torch.int8))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch._int_mm(x.view(torch.int8), self.weight.T)


def integer_matmul() -> Case:
    """By constant weights, as in a quantised model. The codes are below 128, since PyTorch takes them to be signed."""
    module = IntegerLinear()
    source = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        product (uint8[{SIDE}, {SIDE}] x) => (int32[{SIDE}, {SIDE}] y) {{ y = MatMulInteger(x, w) }}""")
    source.graph.initializer.append(onnx.numpy_helper.from_array(module.weight.T.numpy(), "w"))
    return Case(module, (torch.randint(128, (SIDE, SIDE), dtype=torch.uint8),), torch.int8, source=source)


def resnet(batch: int) -> Case:
    module = resnet50()
    # Seeded weights give finite results only once the norms have seen some data.
    for norm in (each for each in module.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.momentum = None
    module(torch.randn(4, 3, 224, 224))
    return Case(module, (torch.randn(batch, 3, 224, 224),))


def bert() -> Case:
    from transformers import BertConfig, BertModel

    module = Calling(lambda model, ids: model(ids).last_hidden_state, BertModel(BertConfig(), add_pooling_layer=False))
    return Case(module, (torch.randint(30000, (1, 128)),))


class VisionTransformer(nn.Module):
    """ViT-B/16. That of `transformers` takes twice as long in a CUDA graph as eagerly, which would flatter us."""

    def __init__(self, width: int = 768, heads: int = 12, depth: int = 12) -> None:
        super().__init__()
        self.heads, self.patches, self.norm = heads, nn.Conv2d(3, width, 16, 16), nn.LayerNorm(width)
        self.first, self.positions = (nn.Parameter(torch.randn(1, tokens, width) / 50) for tokens in (1, 197))
        self.layers = nn.ModuleList(self._layer(width) for _ in range(depth))

    @staticmethod
    def _layer(width: int) -> nn.ModuleList:
        qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        return nn.ModuleList([qkv, nn.Linear(width, width), mlp])

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.first.expand(x.shape[0], -1, -1), x], 1) + self.positions
        for qkv, project, mlp in self.layers:
            heads = qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
            x = x + project(nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
            x = x + mlp(x)
        return self.norm(x)


def vit(dtype: torch.dtype, precision: str) -> Case:
    return Case(VisionTransformer(), (torch.randn(32, 3, 224, 224),), dtype, precision)


def unet() -> Case:
    """At batch 2, as classifier-free guidance runs it."""
    from benchmarks.exports.diffusion_networks import sd15_unet

    inputs = torch.randn(2, 4, 64, 64), torch.full((2,), 500), torch.randn(2, 77, 768)
    return Case(Calling(lambda model, *x: model(*x).sample, sd15_unet()), inputs, torch.float16, "fp16")


def decoder() -> Case:
    from benchmarks.exports.diffusion_networks import Decoder, sd15_vae

    return Case(Decoder(sd15_vae()), (torch.randn(1, 4, 128, 128),))


CASES = {
    "matmul": ("Matmul 4096³, fp32", partial(matmul, torch.float32)),
    "matmul-fp16": ("Matmul 4096³, fp16", partial(matmul, torch.float16)),
    "matmul-bf16": ("Matmul 4096³, bf16", partial(matmul, torch.bfloat16)),
    "matmul-int8": ("Matmul 4096³, int8", integer_matmul),
    "resnet50": ("ResNet-50", partial(resnet, 1)),
    "resnet50-batch-32": ("ResNet-50, batch 32", partial(resnet, 32)),
    "bert": ("BERT-base, 128 tokens", bert),
    "vit-fp16": ("ViT-B, fp16, batch 32", partial(vit, torch.float16, "fp16")),
    "vit-bf16": ("ViT-B, bf16, batch 32", partial(vit, torch.bfloat16, "bf16")),
    "sd15-unet-fp16": ("Stable Diffusion 1.5 UNet, fp16, batch 2", unet),
    "sd15-vae-1024": ("Stable Diffusion 1.5 VAE decoder, to 1024×1024", decoder),
}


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


def measure(name: str, arguments: argparse.Namespace) -> report.Result:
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
    graphs = {f"graph of {title}": as_graph(call) for title, call in eager.items()}
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=True):
        defaults = {f"default graph of {title}": as_graph(call) for title, call in eager.items()}
        default_error = benchmark.relative_error(next(iter(eager.values()))().double().cpu(), expected)
    calls = {title: waited(call, torch.cuda.synchronize) for title, call in (eager | graphs | defaults).items()}
    medians = {
        title: timing.median
        for title, timing in benchmark.time_interleaved(calls | {name: ours}, arguments.seconds).items()
    }

    if arguments.profile:
        print(model.profile(feeds, seconds=0.2))
    figures = {
        OURS: {"median_seconds": medians[name], "error": error, "device_bytes": max(held)},
        "eager": {"median_seconds": min(map(medians.get, eager))},
        "graph": {"median_seconds": min(map(medians.get, graphs))},
        "default graph": {"median_seconds": min(map(medians.get, defaults)), "error": default_error},
    }
    outcome = report.Result(name, description, figures)
    if not error <= TOLERANCES[case.dtype]:
        outcome.fail(OURS, f"its result differs from PyTorch's by {error:.1e} in relative norm.")
    if max(held) > held[0]:
        outcome.fail(OURS, f"its memory grew from {held[0]:,} to {max(held):,} bytes in {DECODES} calls.")
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", default=list(CASES), help=f"default: {' '.join(CASES)}")
    add("--device", default="opencl", help="(default: %(default)s)")
    add("--seconds", type=float, default=4, metavar="S", help="for each case (default: %(default)s)")
    add("--profile", action="store_true", help="also print where Tensorkiln's time goes")
    report.add_record_option(parser)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cases if name not in CASES]:
        parser.error(f"there is no case '{unknown[0]}'. Choose from: {', '.join(CASES)}.")
    if not torch.cuda.is_available():
        parser.error("this needs PyTorch with CUDA. `kiln bench --device opencl` times a model on any device.")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)

    results = [measure(name, arguments) for name in arguments.cases]
    gpu = torch.cuda.get_device_name()
    return report.finish("gpu", __doc__.strip(), results, peers=["torch"], machine=arguments.record, gpu=gpu)


if __name__ == "__main__":
    sys.exit(main())
