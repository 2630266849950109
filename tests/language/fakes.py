"""Decoders with no network behind them, whose logits show any mistake in what their slots hold."""

import zlib

import numpy as np

from tensorkiln.frontends.decoder.vocabulary import text_spec_of_gguf
from tensorkiln.language.model import LanguageModel
from tests.language import vocabularies

SIZE = 1536
END = 2


def hashed(tokens):
    """Random logits that follow from every token so far, and never end a reply."""
    logits = 3 * np.random.default_rng(zlib.crc32(repr(list(tokens)).encode())).standard_normal(SIZE, np.float32)
    logits[:3] = -20
    return logits


def greedy(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(hashed(tokens).argmax()))
    return tokens[len(prompt) :]


class FakeDecoder:
    vocabulary_size = SIZE

    def __init__(self, logits, context):
        self.context, self._logits = context, logits
        self.slots, self.shapes, self.copies = {}, [], 0
        #: Is given each call's tokens once they are in the cache, and may raise.
        self.hook = lambda tokens: None

    def forward(self, tokens, slots, starts, *, all_logits=False):
        tokens = np.array(tokens)
        assert len(set(slots)) == len(slots)
        self.shapes.append(tokens.shape)
        rows = []
        for row, slot, start in zip(tokens.tolist(), slots, starts, strict=True):
            assert start <= len(self.slots.setdefault(slot, []))
            held = self.slots[slot] = self.slots[slot][:start] + row
            assert len(held) <= self.context
            rows.append(
                [self._logits(held[: end + 1]) for end in range(start if all_logits else len(held) - 1, len(held))]
            )
        self.hook(tokens)
        return np.array(rows)

    def copy(self, source, target, length):
        assert length <= len(self.slots[source])
        self.slots[target] = self.slots[source][:length]
        self.copies += 1


def fake_model(logits=hashed, *, context=2048, max_batch=16, metadata=None):
    """The model, and its decoder."""
    decoder = FakeDecoder(logits, context)
    return LanguageModel(decoder, text_spec_of_gguf(metadata or vocabularies.byte_level()[1]), max_batch), decoder


def reciting(script, **options):
    """A model that follows any prompt with these ids, or with this text, and then ends."""
    starts = []

    def logits(tokens):
        if not starts or tokens[starts[-1] :] != script[: len(tokens) - starts[-1]] or len(tokens) < starts[-1]:
            starts.append(len(tokens))
        return 50 * (np.arange(SIZE) == [*script, END][len(tokens) - starts[-1]]).astype(np.float32)

    model, _ = fake_model(logits, **options)
    script = model.tokenizer.encode(script, adds_special=False) if isinstance(script, str) else script
    return model


def ids(reply):
    return [token.id for token in reply]
