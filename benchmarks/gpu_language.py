"""A seeded language model on an OpenCL device, from a GGUF file through `kiln.language_model`.

Rates are tokens a second, with sampling. Decoding follows a prompt of the given length. The bandwidth counts the
weights that one token reads. The error is the distance of the logits from those of the same file's first layers in
PyTorch's fp32, in relative norm, at its worst over a prompt, decoding and a batch. A start is a whole process, to
its first token.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import torch

import tensorkiln as kiln
from benchmarks import report
from benchmarks.engines import OURS
from benchmarks.gpu_startup import CACHES
from benchmarks.workloads.seeded_gguf import SHAPES, Shape, write_seeded_gguf
from tensorkiln.language.loading import load
from tensorkiln.language.model import LanguageModel
from tensorkiln.runtime.executable import opened_device

PROMPTS, TOKENS, TOGETHER, ROUNDS = (512, 4096), 128, 8, 3
CHECKED_LAYERS, CHECKED_TOKENS = 2, 200
#: Rounding each product's activations to int8 costs about 0.02 over those layers, on a CPU too.
TOLERANCE = 0.04


def reference_logits(file: Path, shape: Shape, tokens: np.ndarray) -> np.ndarray:
    """Llama, on the weights as the package `gguf` decodes them."""
    stored = {tensor.name.removesuffix(".weight"): tensor for tensor in gguf.GGUFReader(file).tensors}

    def weight(name: str, rows: np.ndarray | slice = slice(None)) -> torch.Tensor:
        return torch.tensor(gguf.dequantize(stored[name].data[rows], stored[name].tensor_type))

    def norm(x: torch.Tensor, name: str) -> torch.Tensor:
        return torch.nn.functional.rms_norm(x, [shape.width], weight(name), 1e-5)

    def rotated(heads: torch.Tensor) -> torch.Tensor:
        angles = torch.outer(torch.arange(len(tokens)), 500_000 ** (-torch.arange(0, depth, 2) / depth))
        pairs = torch.view_as_complex(heads.unflatten(2, (-1, 2)))
        return torch.view_as_real(pairs * torch.exp(1j * angles)).flatten(2)

    x, depth = weight("token_embd", tokens), shape.width // shape.heads
    for layer in (f"blk.{number}" for number in range(shape.layers)):
        y = norm(x, f"{layer}.attn_norm")
        q, k, v = ((y @ weight(f"{layer}.attn_{part}").T).unflatten(1, (-1, depth)).transpose(0, 1) for part in "qkv")
        y = torch.nn.functional.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
        x = x + y.transpose(0, 1).flatten(1) @ weight(f"{layer}.attn_output").T
        gate, up = (norm(x, f"{layer}.ffn_norm") @ weight(f"{layer}.ffn_{part}").T for part in ("gate", "up"))
        x = x + torch.nn.functional.silu(gate) * up @ weight(f"{layer}.ffn_down").T
    return (norm(x, "output_norm") @ weight("token_embd" if shape.is_tied else "output").T).numpy()


def logits_error(folder: Path, shape: Shape, mix: str, device: str) -> float:
    """It takes each version of the kernels: for a long prompt, a short one, a batch and one token."""
    shape = shape._replace(layers=CHECKED_LAYERS, vocabulary=min(shape.vocabulary, 16_384))
    file = write_seeded_gguf(folder / "checked.gguf", shape, mix)
    tokens = np.random.default_rng(0).integers(shape.vocabulary, size=CHECKED_TOKENS + 41)
    expected, (decoder, _) = reference_logits(file, shape, tokens), load(file, None, device, None, None)
    parts = np.split(np.arange(len(tokens)), [CHECKED_TOKENS, len(tokens) - 1])
    runs = [(decoder.forward([tokens[at]], [0], at[:1], all_logits=True), at) for at in parts]
    decoder.copy(0, 1, CHECKED_TOKENS)
    starts = np.array([len(tokens) - 1, CHECKED_TOKENS])
    runs.append((decoder.forward(tokens[starts, None], [0, 1], starts), starts))
    return max(float(np.linalg.norm(got.squeeze() - expected[at]) / np.linalg.norm(expected[at])) for got, at in runs)


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def rates(model: LanguageModel, length: int, together: int, random: np.random.Generator) -> tuple[float, float]:
    """Of the prompts, and of decoding. The prompts are new, so nothing is reused."""
    prompts = random.integers(3, model.vocabulary_size, (together, length))

    def generate(count: int) -> None:
        replies = model.batch(model.generate(prompt, max_tokens=count, ignore_eos=True) for prompt in prompts)
        assert all(len(reply.tokens) == count for reply in replies)

    # After the first of these, the cache holds the prompts.
    reading, resuming, decoding = (seconds(partial(generate, count)) for count in (1, 1, 1 + TOKENS))
    return together * length / reading, together * TOKENS / (decoding - resuming)


def measure(model: LanguageModel) -> dict[str, float]:
    random = np.random.default_rng(0)

    def median(length: int, together: int) -> list[float]:
        rounds = [rates(model, length, together, random) for _ in range(ROUNDS)]
        return list(map(statistics.median, zip(*rounds, strict=True)))

    (prompt, decoding), (long_prompt, late) = (median(length, 1) for length in PROMPTS)
    figures = {"prompt": prompt, "decoding": decoding, "long_prompt": long_prompt, "late_decoding": late}
    return figures | {"together": median(PROMPTS[0], TOGETHER)[1]}


def benchmark(folder: Path, size: str, mix: str, device: str) -> report.Result:
    shape = SHAPES[size]
    file = write_seeded_gguf(folder / "model.gguf", shape, mix)
    sizes = {tensor.name: int(tensor.n_bytes) for tensor in gguf.GGUFReader(file).tensors}
    read = sum(sizes.values()) - (0 if shape.is_tied else sizes["token_embd.weight"])

    # The later start in this process finds the cache that these have filled.
    os.environ.update({name: tempfile.mkdtemp(dir=folder) for name in CACHES})
    script = f"import tensorkiln as kiln; next(kiln.language_model({str(file)!r}, device={device!r}).generate('a'))"
    start = partial(subprocess.run, [sys.executable, "-c", script], check=True)
    figures = {"cold_seconds": seconds(start), "warm_seconds": seconds(start)}
    figures |= measure(kiln.language_model(file, device=device))
    figures |= {"bandwidth": read * figures["decoding"], "error": logits_error(folder, shape, mix, device)}
    result = report.Result(f"{size}-{mix}".lower(), f"Llama 3's {size} shape, {mix}", {OURS: figures})
    if not figures["error"] <= TOLERANCE:
        result.fail(OURS, f"the logits are off by {figures['error']:.3f}")
    return result


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_language", description=__doc__)
    parser.add_argument("mixes", nargs="*", default=["Q4_0", "Q4_K_M"], help="(default: %(default)s)")
    parser.add_argument("--size", choices=SHAPES, default="8B", help="(default: %(default)s)")
    parser.add_argument("--device", default="opencl", help="(default: %(default)s)")
    report.add_record_option(parser)
    arguments, results = parser.parse_args(), []
    for mix in arguments.mixes:
        with tempfile.TemporaryDirectory() as folder:
            results.append(benchmark(Path(folder), arguments.size, mix, arguments.device))
    gpu = opened_device(arguments.device).info.name
    return report.finish("gpu_language", __doc__.strip(), results, peers=[], machine=arguments.record, gpu=gpu)


if __name__ == "__main__":
    sys.exit(main())
