"""The U2++ Conformer's streaming encoder, at full size with seeded weights."""

import functools
import sys
from pathlib import Path

import numpy as np

from benchmarks.workloads.material import SAMPLE_RATE, speech
from benchmarks.workloads.sources import cached, call
from benchmarks.workloads.workload import Feeds, Workload
from tensorkiln.diagnostics import peers

STATE = {"att_cache": "r_att_cache", "cnn_cache": "r_cnn_cache"}


def folder() -> Path:
    """Holds encoder.onnx, ctc.onnx, decoder.onnx and units.txt."""
    return cached("u2pp", functools.partial(call, sys.executable, "-m", "benchmarks.exports.wenet"))


def encoder_path() -> Path:
    return folder() / "encoder.onnx"


@functools.cache
def encoder_steps(start: int = 0, seconds: int = 4) -> list[Feeds]:
    """What the recogniser feeds the encoder. From the fifth step on the cache is full, and the last step is short."""
    from examples.speech.audio import FilterBanks
    from examples.speech.chunks import ChunkEncoder, EncoderConfig
    from tensorkiln.frontends.onnx.file.source import open_model
    from tensorkiln.frontends.onnx.reader import metadata_of

    run, steps = peers.onnxruntime(encoder_path(), threads=1), []

    def recorded(feeds: Feeds) -> peers.Arrays:
        steps.append({name: np.array(value) for name, value in feeds.items()})
        return run(feeds)

    model, _ = open_model(encoder_path())
    encoder = ChunkEncoder(recorded, [port.name for port in model.graph.input], EncoderConfig.of(metadata_of(model)))
    encoder.accept(FilterBanks().accept(speech()[start * SAMPLE_RATE :][: seconds * SAMPLE_RATE]))
    encoder.finish()
    return steps


WORKLOADS = (
    Workload(
        "conformer",
        "U2++ Conformer's encoder (seeded weights), 640 ms after 64 cached frames",
        encoder_path,
        feeds=lambda: encoder_steps()[-2],
        samples=lambda: [encoder_steps()[number] for number in (-2, 0, -1)],
        state=STATE,
        steps=encoder_steps,
    ),
)
