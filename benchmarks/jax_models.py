"""Flax networks beside jitted JAX, and beside Tensorkiln on the same network from ONNX."""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx

import tensorkiln as kiln
from benchmarks import report
from benchmarks.agreement import Standard
from benchmarks.engines import OURS
from benchmarks.report import Result
from benchmarks.workloads import TOLERANCE, WORKLOADS, Feeds
from benchmarks.workloads import flax_networks as networks
from tensorkiln.diagnostics.benchmark import time_interleaved
from tensorkiln.runtime.system import usable_cores

JAX, FROM_ONNX = "jax", f"{OURS}-onnx"
LEGEND = (
    "The median time of a call, with the batch and the length dynamic for Tensorkiln and fixed for JAX.\n"
    "The ratio is jitted JAX's time over Tensorkiln's. The error is the distance from JAX's outputs, in relative norm."
)


@dataclass(frozen=True)
class Case:
    title: str
    network: Any
    #: The arguments for a batch of that size.
    inputs: Callable[[int], tuple[Any, ...]]
    dynamic_shapes: tuple[str | None, ...] = ("batch, ...",)
    #: The same network in ONNX, with weights of its own, and its feeds.
    in_onnx: Callable[[], tuple[Path | bytes, Feeds]] | None = None

    def compile(self, **options: Any) -> tuple[Callable[..., Any], kiln.Model]:
        function = networks.seeded(self.network, *(examples := self.inputs(1)))
        return function, kiln.compile(function, example_inputs=examples, dynamic_shapes=self.dynamic_shapes, **options)


def noise(*shape: int) -> Callable[[int], tuple[np.ndarray]]:
    return lambda batch: (np.random.default_rng(batch).standard_normal((batch, *shape), np.float32),)


def text(length: int, batch: int, vocabulary: int = 1000) -> tuple[np.ndarray, np.ndarray]:
    """Ids, and a mask. Each row is a little shorter than the one before."""
    ids = np.random.default_rng(batch).integers(vocabulary, size=(batch, length), dtype=np.int32)
    return ids, (np.arange(length) < length - np.arange(batch)[:, None]).astype(np.int32)


def decoding(decoder: networks.Decoder, tokens: int, start: int, capacity: int, batch: int) -> tuple[Any, ...]:
    rng = np.random.default_rng(batch)
    cache = jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32), decoder.empty_cache(batch, capacity))
    return text(tokens, batch, decoder.vocabulary)[0], np.int32(start), cache


def exported(name: str) -> tuple[Path, Feeds]:
    return WORKLOADS[name].path(), WORKLOADS[name].feeds()


def lstm_in_onnx(steps: int = 200, features: int = 80, width: int = 256) -> tuple[bytes, Feeds]:
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]>
        lstm (float[steps, batch, {features}] x) => (float[steps, 1, batch, {width}] y) <int64[1] axis = {{1}}> {{
            first = LSTM<hidden_size = {width}>(x, w0, r0, b0)
            between = Squeeze(first, axis)
            y = LSTM<hidden_size = {width}>(between, w1, r1, b1)
        }}""")
    rng, gates = np.random.default_rng(0), 4 * width
    for layer, depth in enumerate((features, width)):
        for name, shape in {"w": (1, gates, depth), "r": (1, gates, width), "b": (1, 2 * gates)}.items():
            weights = rng.standard_normal(shape, np.float32) / 16
            model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"{name}{layer}"))
    return model.SerializeToString(), {"x": rng.standard_normal((steps, 1, features), np.float32)}


_TEXT, _CACHED, _LLAMA = ("batch, length",) * 2, ("batch, _", None, "batch, ..."), networks.Decoder()
CASES = {
    "minilm-16": Case(
        "MiniLM-L6, 16 tokens", networks.Encoder(), partial(text, 16), _TEXT, partial(exported, "minilm-16")
    ),
    "minilm-128": Case(
        "MiniLM-L6, 128 tokens", networks.Encoder(), partial(text, 128), _TEXT, partial(exported, "minilm-128")
    ),
    "vit": Case(
        "ViT-B/16, 224×224", networks.VisionTransformer(), noise(224, 224, 3), in_onnx=partial(exported, "vit")
    ),
    "resnet50": Case(
        "ResNet-50, 224×224", networks.ResNet(), noise(224, 224, 3), in_onnx=partial(exported, "resnet50")
    ),
    "unet": Case("U-Net with group norms, 64×64", networks.UNet(), noise(64, 64, 3)),
    "lstm": Case(
        "Two LSTM layers of 256, 200 steps", networks.Recurrent(), noise(200, 80), ("batch, steps, _",), lstm_in_onnx
    ),
    "decoder": Case(
        "SmolLM2-135M, one token after 64, in a cache of 256", _LLAMA, partial(decoding, _LLAMA, 1, 64, 256), _CACHED
    ),
}


def by_position(results: Any) -> Feeds:
    return {str(position): np.asarray(x) for position, x in enumerate(jax.tree.leaves(results))}


def measure(name: str, threads: int, seconds: float) -> Result:
    case, result = CASES[name], Result(name, CASES[name].title)
    function, model = case.compile(threads=threads)
    on_device = jax.device_put(arguments := case.inputs(1))
    calls = {OURS: lambda: model(*arguments), JAX: lambda: jax.block_until_ready(function(*on_device))}
    if case.in_onnx:
        source, feeds = case.in_onnx()
        calls[FROM_ONNX] = partial(kiln.compile(source, threads=threads).run, feeds)
    standard = Standard("JAX's", by_position(calls[JAX]()), TOLERANCE)
    for engine, timing in time_interleaved(calls, seconds).items():
        result.figures[engine] = {"median_seconds": timing.median, "calls": len(timing.calls), "bursts": timing.bursts}
    result.figures[OURS]["error"] = result.check(OURS, standard, by_position(calls[OURS]()))
    return result


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jax_models", description=__doc__)
    names, arguments = report.parse_cases(parser, CASES, seconds=10)
    # XLA takes every core that the process may use, so `taskset` is what sets the threads of both.
    threads = usable_cores()
    results = [measure(name, threads, arguments.seconds) for name in names]
    return report.finish(
        "jax_models", LEGEND, results, peers=["jax", "flax"], machine=arguments.record, threads=threads
    )


if __name__ == "__main__":
    sys.exit(main())
