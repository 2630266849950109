"""Models of speech."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from benchmarks.workloads.material import SAMPLE_RATE, SENTENCES, piper_voice, recordings, tokenize
from benchmarks.workloads.sources import from_pytorch, from_wheel
from benchmarks.workloads.workload import Feeds, Workload, cache_state, empty_caches, thread_state
from tensorkiln.diagnostics import peers

SILERO_STATE = {"state": "stateN"}
WHISPER_STATE = cache_state(layers=4)


def silero_path() -> Path:
    return from_wheel("silero-vad==6.3", "silero_vad/data/silero_vad.onnx")


def silero_steps(batch: int = 1, rate: int = SAMPLE_RATE, count: int = 40) -> list[Feeds]:
    """Consecutive frames of 32 ms, each after 4 ms of the one before. The two rates take different branches."""
    audio = recordings(batch, seconds=3)[:, :: SAMPLE_RATE // rate]
    hop, width = rate * 32 // 1000, rate * 36 // 1000
    steps = [
        {"input": audio[:, start : start + width].copy(), "sr": np.array(rate, np.int64)}
        for start in range(0, count * hop, hop)
    ]
    return thread_state(silero_path(), SILERO_STATE, {"state": np.zeros((2, batch, 128), np.float32)}, steps)


def piper_feeds(sentence: str, length_scale: float = 1.0) -> Feeds:
    """Both noise scales are zero, so that every engine must give the same sound."""
    from piper import PiperVoice

    voice = PiperVoice.load(piper_voice())
    ids = voice.phonemes_to_ids(voice.phonemize(sentence)[0])
    return {
        "input": np.array([ids], np.int64),
        "input_lengths": np.array([len(ids)], np.int64),
        "scales": np.array([0, length_scale, 0], np.float32),
    }


def wav2vec2_feeds(batch: int, seconds: float) -> Feeds:
    audio = recordings(batch, seconds)
    return {"input_values": (audio - audio.mean(axis=1, keepdims=True)) / audio.std(axis=1, keepdims=True)}


def whisper_features(batch: int, seconds: float) -> Feeds:
    from transformers import WhisperFeatureExtractor

    features = WhisperFeatureExtractor()(recordings(batch, seconds), sampling_rate=SAMPLE_RATE, return_tensors="np")
    return {"input_features": np.ascontiguousarray(features.input_features, np.float32)}


def whisper_steps(batch: int = 1, lengths: Sequence[int] = (4, 1, 1, 1, 3, 1)) -> list[Feeds]:
    """A transcript fed in pieces of these lengths, from empty caches."""
    encoded = peers.onnxruntime(from_pytorch("whisper_encoder"), threads=1)(whisper_features(batch, seconds=10))
    cross = {name: value for name, value in encoded.items() if name.startswith("cross.")}
    # The tokenizer puts Whisper's task prompt in front.
    ids = np.tile(np.array(tokenize("openai/whisper-tiny", " ".join(SENTENCES)), np.int64), (batch, 1))
    steps = [{"input_ids": ids[:, a:b].copy(), **cross} for a, b in pairwise(np.cumsum([0, *lengths]))]
    caches = empty_caches(WHISPER_STATE, batch, heads=6)
    return thread_state(from_pytorch("whisper_decoder"), WHISPER_STATE, caches, steps)


WORKLOADS = (
    Workload(
        "silero-vad",
        "Silero VAD, one frame of 32 ms",
        silero_path,
        feeds=lambda: silero_steps()[-1],
        samples=lambda: [silero_steps(batch, rate)[-1] for batch in (1, 3) for rate in (16_000, 8_000)],
        state=SILERO_STATE,
        steps=silero_steps,
    ),
    Workload(
        "piper",
        "Piper (VITS), a sentence of 17 words",
        piper_voice,
        feeds=lambda: piper_feeds(SENTENCES[0]),
        samples=lambda: [piper_feeds(SENTENCES[0]), piper_feeds(SENTENCES[1], 1.3), piper_feeds(SENTENCES[4], 0.8)],
    ),
    Workload(
        "wav2vec2",
        "wav2vec2 base, 3 s of speech",
        partial(from_pytorch, "wav2vec2"),
        feeds=lambda: wav2vec2_feeds(1, 3),
        samples=lambda: [wav2vec2_feeds(1, 3), wav2vec2_feeds(1, 7.013), wav2vec2_feeds(3, 1.1)],
    ),
    Workload(
        "whisper-encoder",
        "Whisper tiny's encoder, a window of 30 s",
        partial(from_pytorch, "whisper_encoder"),
        feeds=lambda: whisper_features(1, 20),
        samples=lambda: [whisper_features(1, 20), whisper_features(2, 4)],
    ),
    Workload(
        "whisper-decoder",
        "Whisper tiny's decoder, one token after 32 cached",
        partial(from_pytorch, "whisper_decoder"),
        feeds=lambda: whisper_steps(lengths=(32, 1))[-1],
        samples=lambda: whisper_steps(1, (32, 1)) + whisper_steps(2, (3, 1, 2)),
        state=WHISPER_STATE,
        steps=whisper_steps,
    ),
)
