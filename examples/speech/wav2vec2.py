"""A recogniser for wav2vec2 with a CTC head: greedy decoding of a whole recording at once."""

import itertools
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np

import tensorkiln as kiln
from examples.speech import SpeechError

#: The first frame needs this many samples.
_MIN_SAMPLES = 400
_SPECIAL_TOKENS = {"<pad>", "<s>", "</s>", "[PAD]"}


def normalized(samples: np.ndarray) -> np.ndarray:
    """As a batch of one, with a mean of 0 and a variance of 1."""
    return ((samples - samples.mean()) / np.sqrt(samples.var() + 1e-7))[None]


class Wav2Vec2Recognizer:
    def __init__(self, model: Path, vocabulary: Path, compile: Callable[[Path], kiln.Model]) -> None:
        try:
            tokens = json.loads(vocabulary.read_bytes()).items()
            self._letters = {
                number: token.replace("|", " ") for token, number in tokens if token not in _SPECIAL_TOKENS
            }
        except (OSError, ValueError, AttributeError, TypeError) as error:
            raise SpeechError(f"cannot read the table of tokens in '{vocabulary}': {error}") from None
        self._model = compile(model)

    def transcribe(self, samples: np.ndarray) -> str:
        if len(samples) < _MIN_SAMPLES:
            return ""
        best = self._model(normalized(samples))[0].argmax(axis=1).tolist()
        return " ".join("".join(self._letters.get(token, "") for token, _ in itertools.groupby(best)).split())
