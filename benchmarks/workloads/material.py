"""Real sentences, photographs and speech, from which the models' inputs are made."""

import functools
import wave
from pathlib import Path

import numpy as np

from benchmarks.workloads.sources import from_hub, from_wheel

SENTENCES = (
    "A kiln turns soft clay into pottery by holding it at a great heat for many hours.",
    "The ferry leaves at dawn.",
    "Bees tell one another where the flowers are by dancing on the honeycomb, and the angle of the dance gives the "
    "direction of the flight.",
    "Interest rates rose for the third time this year, and house prices fell.",
    "Why is the sky blue?",
    "The orchestra tuned to the oboe, the lights went down, and the conductor raised her hands.",
    "Knead the dough for ten minutes, then leave it somewhere warm until it has doubled in size.",
)

LIBRIVOX = Path("/usr/share/pocketsphinx/test/data/librivox")
SAMPLE_RATE = 16_000


def tokens(repository: str, length: int, start: int = 0) -> np.ndarray:
    """Exactly `length` tokens of running text, which begins at the sentence numbered `start`."""
    text = " ".join(SENTENCES[(start + index) % len(SENTENCES)] for index in range(length // 5 + 1))
    return np.array(tokenize(repository, text)[:length], np.int64)


def tokenize(repository: str, text: str) -> list[int]:
    return _tokenizer(repository).encode(text).ids


@functools.cache
def _tokenizer(repository: str):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(from_hub(repository, "tokenizer.json")))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def picture(name: str) -> Path:
    """One of scikit-image's sample pictures."""
    return from_wheel("scikit-image==0.26.0", f"skimage/data/{name}")


def pixels(name: str, height: int, width: int, box: tuple[int, int, int, int] | None = None) -> np.ndarray:
    """A picture, or a box of it, at this size: height × width × RGB, from 0 to 255."""
    from PIL import Image

    with Image.open(picture(name)) as image:
        return np.asarray(image.convert("RGB").resize((width, height), box=box), np.float32)


def photographs(count: int, height: int, width: int) -> np.ndarray:
    """A batch of photographs, channels last. The first shows a cat. Repeats are shifted, so no two are equal."""
    names = ("chelsea.png", "coffee.png", "astronaut.png", "rocket.jpg", "motorcycle_left.png", "camera.png")
    distinct = [pixels(name, height, width) for name in names[:count]]
    return np.stack([np.roll(distinct[index % len(names)], index // len(names), axis=1) for index in range(count)])


def piper_voice() -> Path:
    """Piper's model of the LJ Speech voice, with its configuration beside it."""
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    from_hub("rhasspy/piper-voices", f"{name}.json")
    return from_hub("rhasspy/piper-voices", name)


@functools.cache
def speech() -> np.ndarray:
    """Over twenty seconds of English at 16 kHz: a LibriVox reader if `pocketsphinx-testdata` is there, else Piper."""
    return np.concatenate(clips() or [synthesize(" ".join(SENTENCES))])


def clips() -> list[np.ndarray]:
    """The five LibriVox clips, or none if `pocketsphinx-testdata` is not there."""
    return [_read_clip(file) for file in sorted(LIBRIVOX.glob("*.wav"))]


def recordings(batch: int, seconds: float) -> np.ndarray:
    """A batch of stretches of that speech, each a second later than the one before."""
    return np.stack([speech()[row * SAMPLE_RATE :][: round(seconds * SAMPLE_RATE)] for row in range(batch)])


def _read_clip(file: Path) -> np.ndarray:
    with wave.open(str(file)) as clip:
        return np.frombuffer(clip.readframes(clip.getnframes()), "<i2").astype(np.float32) / 32768


def synthesize(text: str) -> np.ndarray:
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(piper_voice())
    chunks = voice.synthesize(text, SynthesisConfig(noise_scale=0, noise_w_scale=0))
    audio = np.concatenate([chunk.audio_float_array for chunk in chunks])
    places = np.arange(0, len(audio), voice.config.sample_rate / SAMPLE_RATE)
    return np.interp(places, np.arange(len(audio)), audio).astype(np.float32)
