"""A Stable Diffusion 1.5 pipeline of diffusers in fp16, at full size with seeded weights, after `pipe.to("ocl")`.

An image is the text encoder, 20 guided steps and the decoder, at 512×512. A first image is timed in a new process, from
before `import tensorkiln.torch`, with the pipeline in the host's memory. The peer is eager PyTorch on CUDA, and the
error is the distance from its image, in relative norm. The memory is the most that was ever taken from the driver.
"""

import argparse
import compileall
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers

import tensorkiln as kiln
from benchmarks import report
from benchmarks.exports import diffusion_networks as networks
from benchmarks.gpu_startup import CACHES
from tensorkiln.diagnostics.benchmark import relative_error

STEPS, IMAGES, TOKENS = 20, 10, 77
#: Twenty steps in fp16 carry each one's rounding on to the next.
TOLERANCE = 0.02

_pipeline = None


def seeded(make):
    """In fp16, with PyTorch's usual scales. Slices of one draw take a tenth of the time that a billion draws would."""
    with torch.device("meta"):
        module = make().half()
    generator = torch.Generator().manual_seed(0)
    longest = max(each.numel() for each in module.parameters())
    pool = torch.empty(longest + TOKENS**3).uniform_(-1, 1, generator=generator).half()
    for name, parameter in module.to_empty(device="cpu").requires_grad_(False).named_parameters():
        if parameter.dim() == 1:
            parameter.fill_(name.endswith("weight"))
        else:
            start = int(torch.randint(TOKENS**3, (), generator=generator))
            torch.mul(pool[start : start + parameter.numel()], parameter[0].numel() ** -0.5, out=parameter.view(-1))
    return module


def pipeline_of(unet, vae, text_config):
    torch.manual_seed(0)
    text_encoder = transformers.CLIPTextModel(text_config).eval().to(unet.dtype)
    scheduler = diffusers.PNDMScheduler(1000, 0.00085, 0.012, "scaled_linear", skip_prk_steps=True, steps_offset=1)
    pipeline = diffusers.StableDiffusionPipeline(
        vae, text_encoder, None, unet, scheduler, None, None, requires_safety_checker=False
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def full_size():
    text = transformers.CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12)
    return pipeline_of(seeded(networks.sd15_unet), seeded(networks.sd15_vae), text)


@torch.no_grad()
def draw(pipeline, steps=STEPS):
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(pipeline.text_encoder.config.vocab_size, (2, TOKENS), generator=generator)
    prompt, negative = (pipeline.text_encoder(each[None].to(pipeline.device))[0] for each in tokens)
    return pipeline(
        prompt_embeds=prompt,
        negative_prompt_embeds=negative,
        num_inference_steps=steps,
        generator=generator,
        output_type="np",
    ).images


def measure(device, images):
    """In a process that has used no device yet."""
    start, seconds, peaks = time.perf_counter(), [], []
    if device == "ocl":
        import_module("tensorkiln.torch.ocl")
    module, pipeline = torch.get_device_module(device), _pipeline.to(device)
    for _ in range(images):
        image = draw(pipeline)
        seconds.append(time.perf_counter() - start)
        peaks.append(module.max_memory_reserved())
        start = time.perf_counter()
    return {"seconds": seconds, "peaks": peaks, "image": image, "name": module.get_device_name()}


def load():
    global _pipeline
    _pipeline = full_size()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ocl_diffusion", description=__doc__)
    report.add_record_option(parser)
    arguments = parser.parse_args()
    # An installed package has its bytecode compiled, and a checkout may not.
    compileall.compile_dir(Path(kiln.__file__).parent, quiet=2)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        os.environ.update({name: tempfile.mkdtemp(dir=folder) for name in CACHES})
        runs = ("cuda", 4), ("ocl", 1), ("ocl", IMAGES)
        processes = [stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))) for _ in runs]
        for loading in [each.submit(load) for each in processes]:
            loading.result()
        eager, cold, warm = (each.submit(measure, *run).result() for each, run in zip(processes, runs, strict=True))
    error = max(relative_error(each["image"], eager["image"]) for each in (cold, warm))
    ours = {
        "median_seconds": statistics.median(warm["seconds"][1:]),
        "cold_seconds": cold["seconds"][0],
        "warm_seconds": warm["seconds"][0],
        "second_bytes": warm["peaks"][1],
        "tenth_bytes": warm["peaks"][-1],
        "error": error,
    }
    peer = {"median_seconds": statistics.median(eager["seconds"][1:]), "tenth_bytes": eager["peaks"][-1]}
    result = report.Result("sd15-fp16", "Stable Diffusion 1.5, fp16, 20 steps", {"tensorkiln": ours, "eager": peer})
    if not (error <= TOLERANCE and np.array_equal(cold["image"], warm["image"])):
        result.fail("tensorkiln", f"its image is {error:.1e} from PyTorch's, or differs between its own runs.")
    legend, peers = __doc__.strip(), ["torch", "diffusers"]
    return report.finish("ocl_diffusion", legend, [result], peers=peers, machine=arguments.record, gpu=warm["name"])


if __name__ == "__main__":
    sys.exit(main())
