"""A streaming recogniser for the files of WeNet's `export_onnx_cpu.py`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import tensorkiln as kiln
from examples.speech import SpeechError
from examples.speech.audio import SAMPLE_RATE, FilterBanks
from examples.speech.chunks import ChunkEncoder, EncoderConfig, Network
from examples.speech.search import Hypothesis, PrefixSearch, Tokens, sentence_score
from examples.speech.tables import read_table

PARTS = ("encoder", "ctc", "decoder")

#: A recording is fed as a microphone would give it, so many samples at a time.
_PACKET_SAMPLES = SAMPLE_RATE * 64 // 100
#: WeNet's positional encoding ends here.
_MAX_SECONDS = 190
_WORD_START = "\N{LOWER ONE EIGHTH BLOCK}"


@dataclass(frozen=True)
class Decoding:
    beam: int = 10
    ctc_weight: float = 0.5
    reverse_weight: float = 0.3


@dataclass(frozen=True)
class WenetRecognizer:
    networks: Mapping[str, Network]
    """By the names in `PARTS`. Any engine can stand behind them."""
    encoder_inputs: Collection[str]
    config: EncoderConfig
    units: Mapping[int, str]
    decoding: Decoding

    @staticmethod
    def open(folder: Path, decoding: Decoding, compile: Callable[[Path], kiln.Model]) -> "WenetRecognizer":
        units = _read_units(folder / "units.txt")
        models = {part: compile(folder / f"{part}.onnx") for part in PARTS}
        vocabulary = models["ctc"].outputs[0].shape[-1]
        if isinstance(vocabulary, int) and units.keys() != set(range(vocabulary)):
            raise SpeechError(f"ctc.onnx has {vocabulary} units, and units.txt must number them from 0 with no gap.")
        inputs, config = [port.name for port in models["encoder"].inputs], EncoderConfig.of(models["encoder"].metadata)
        return WenetRecognizer({part: model.run for part, model in models.items()}, inputs, config, units, decoding)

    def transcribe(self, samples: np.ndarray) -> str:
        if len(samples) > _MAX_SECONDS * SAMPLE_RATE:
            raise SpeechError(f"the model takes at most {_MAX_SECONDS} s at once. Cut the recording at its pauses.")
        utterance = Utterance(self)
        for start in range(0, len(samples), _PACKET_SAMPLES):
            utterance.accept(samples[start : start + _PACKET_SAMPLES])
        return utterance.finish()

    def spell(self, tokens: Tokens) -> str:
        return "".join(self.units[token] for token in tokens).replace(_WORD_START, " ").strip()

    def rescore(self, hypotheses: Sequence[Hypothesis], encoded: np.ndarray) -> list[Hypothesis]:
        """Attention rescoring: both decoders read all hypotheses in one call, and the file reverses them for one."""
        config, lengths = self.config, np.array([len(tokens) + 1 for tokens, _ in hypotheses], np.int64)
        rows = np.full((len(hypotheses), lengths.max()), config.eos_symbol, np.int64)
        for row, (tokens, _) in zip(rows, hypotheses, strict=True):
            row[: len(tokens) + 1] = (config.sos_symbol, *tokens)
        results = self.networks["decoder"]({"hyps": rows, "hyps_lens": lengths, "encoder_out": encoded})
        # Exported with a reverse weight of 0, a file holds a placeholder for the second decoder's scores.
        has_both = config.is_bidirectional_decoder and np.shape(results.get("r_score")) == results["score"].shape
        reverse_weight, rescored = self.decoding.reverse_weight if has_both else 0, []
        for row, (tokens, ctc_score) in enumerate(hypotheses):
            score = (1 - reverse_weight) * sentence_score(results["score"][row], tokens, config.eos_symbol)
            if reverse_weight:
                score += reverse_weight * sentence_score(results["r_score"][row], tokens[::-1], config.eos_symbol)
            rescored.append(Hypothesis(tokens, score + self.decoding.ctc_weight * ctc_score))
        return rescored


class Utterance:
    """Takes sound in pieces of any size. The text so far is the search's best, and the last is rescored."""

    def __init__(self, recognizer: WenetRecognizer) -> None:
        self._recognizer = recognizer
        self._banks = FilterBanks()
        self._encoder = ChunkEncoder(recognizer.networks["encoder"], recognizer.encoder_inputs, recognizer.config)
        self._search = PrefixSearch(recognizer.decoding.beam)
        self._encoded: list[np.ndarray] = []

    def accept(self, samples: np.ndarray) -> str:
        self._advance(self._encoder.accept(self._banks.accept(samples)))
        return self._recognizer.spell(self._search.hypotheses()[0].tokens)

    def finish(self) -> str:
        self._advance(self._encoder.finish())
        if not self._encoded:
            return ""
        rescored = self._recognizer.rescore(self._search.hypotheses(), np.concatenate(self._encoded, axis=1))
        return self._recognizer.spell(max(rescored, key=lambda hypothesis: hypothesis.score).tokens)

    def _advance(self, chunks: Sequence[np.ndarray]) -> None:
        for hidden in chunks:
            self._encoded.append(hidden)
            self._search.advance(self._recognizer.networks["ctc"]({"hidden": hidden})["probs"][0])


def _read_units(file: Path) -> dict[int, str]:
    table = read_table(file)
    if odd := [unit for unit, number in table.items() if not number.isdecimal()]:
        raise SpeechError(f"each line of '{file}' must be a unit and its number, but '{odd[0]}' has {table[odd[0]]!r}.")
    return {int(number): unit for unit, number in table.items()}
