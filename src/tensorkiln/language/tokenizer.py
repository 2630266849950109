"""Text to tokens, through `tokenizers`, and tokens back to bytes."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tensorkiln.frontends.decoder.token_index import TokenIndex
from tensorkiln.frontends.source import needing_extra
from tensorkiln.runtime.process.locks import Lock, made_once

if TYPE_CHECKING:
    import tokenizers

#: Put inside a special token's text, this hides it. The normaliser, which runs once special tokens have been found,
#: takes it out again. These are noncharacters, which Unicode keeps for such uses.
_ESCAPE = "\ufdd0\ufdef"

#: GPT-2's alphabet: a visible byte stands for itself, and the others are numbered from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}
_PART = 1 << 16
_DECODERS = {"ByteLevel", "ByteFallback", "Fuse", "Metaspace", "Replace", "Strip"}


class Tokenizer:
    def __init__(self, stored: bytes) -> None:
        self._lock = Lock()
        self.index = TokenIndex.from_bytes(stored)
        self._added = {token["id"]: token for token in self.index.pipeline["added_tokens"]}
        decoder = self.index.pipeline.get("decoder")
        self._decoders = {step["type"]: step for step in decoder.get("decoders", [decoder])} if decoder else {}
        if unknown := self._decoders.keys() - _DECODERS:
            raise UnsupportedError(
                f"the tokeniser's decoder is a {min(unknown)}. Tensorkiln reads byte-level and SentencePiece ones."
            )
        #: Whether the space before a text's first word is the tokeniser's own.
        self.adds_space = (
            not self._decoders
            or "Strip" in self._decoders
            or self._decoders.get("Metaspace", {"prepend_scheme": "never"}).get("prepend_scheme") != "never"
        )
        model, keys = self.index.pipeline["model"], ("unk_token", "fuse_unk", "byte_fallback", "ignore_merges")
        self._settings = {key: model[key] for key in keys if model.get(key)}
        self._pieces: dict[int, bytes] = {}

    def encode(self, text: str, *, adds_special: bool = True) -> list[int]:
        """`adds_special` is for what the model expects around any text, such as a token to begin with."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"the text holds a lone surrogate, U+{ord(text[error.start]):04X}, which is no character. It may have "
                "been decoded with the wrong encoding, or cut within a UTF-16 pair."
            ) from None
        with self._lock:
            if self.index.is_indexed:
                ids, merges = self.index.within(self._words(text))
                self._pipeline.model = _bpe(ids | self._unspelt, merges, **self._settings)
            return list(self._pipeline.encode(text, add_special_tokens=adds_special).ids)

    def surely_exceeds(self, text: str, count: int) -> bool:
        """Whether it has more tokens than that, found in time and memory that follow the count and not the text."""
        if len(text) <= _PART:
            return False
        for start in range(0, len(text), _PART):
            # A cut may add a few tokens. Characters that the vocabulary lacks may give none, but still cost time.
            count -= max(len(self.encode(text[start : start + _PART])) - 64, _PART // 256)
            if count < 0:
                return True
        return False

    def escape(self, text: str) -> str:
        """Text that encodes as this does, but in which special tokens are ordinary characters."""
        return self._special_starts.sub(rf"\g<0>{_ESCAPE}", text)

    def decode(self, ids: Sequence[int]) -> str:
        """The inverse of `encode`, so without what that puts before a text."""
        if list(ids[: len(self._prefix)]) == self._prefix:
            ids = ids[len(self._prefix) :]
        text = b"".join(map(self.piece, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.adds_space else text

    def piece(self, token: int) -> bytes:
        """What the token adds to a text, which may be part of a character."""
        if token not in self._pieces:
            self._pieces[token] = self._spelt(token, self.index.text(token))
        return self._pieces[token]

    def _spelt(self, token: int, text: str) -> bytes:
        if not self._decoders:
            return f" {text}".encode()
        if "ByteLevel" in self._decoders:
            is_plain = token in self._added or not _BYTE_OF.keys() >= set(text)
            return text.encode() if is_plain else bytes(map(_BYTE_OF.__getitem__, text))
        if "ByteFallback" in self._decoders and re.fullmatch("<0x[0-9A-F]{2}>", text):
            return bytes.fromhex(text[3:5])
        return text.replace("\u2581", " ").encode()

    @made_once
    def _pipeline(self) -> tokenizers.Tokenizer:
        with needing_extra("llm"):
            import tokenizers

        unescape = {"type": "Replace", "pattern": {"String": _ESCAPE}, "content": ""}
        steps = [step for step in (unescape, self.index.pipeline.get("normalizer")) if step]
        description = self.index.pipeline | {"normalizer": {"type": "Sequence", "normalizers": steps}}
        try:
            return tokenizers.Tokenizer.from_str(json.dumps(description))
        except Exception as error:  # It raises nothing more specific.
            raise ModelError(f"the model's tokeniser is not valid: {error}.") from error

    @made_once
    def _prefix(self) -> list[int]:
        return self.encode("")[:1]

    @made_once
    def _special_starts(self) -> re.Pattern[str]:
        """Matches the first character of each, so that overlapping ones are all found."""
        texts = [token["content"] for token in self._added.values() if token["special"]]
        rests: dict[str, list[str]] = {}
        for text in filter(None, texts):
            rests.setdefault(re.escape(text[0]), []).append(re.escape(text[1:]))
        return re.compile("|".join(f"{first}(?={'|'.join(rest)})" for first, rest in rests.items()) or "(?!)")

    def _words(self, text: str) -> Iterator[str]:
        """What the model will be given: the text between added tokens, normalised and cut up."""
        pipeline = self._pipeline
        pipeline.model = _bpe({}, [])  # With no vocabulary, the added tokens are all that comes out.
        edges = [edge for span in pipeline.encode(text, add_special_tokens=False).offsets for edge in span]
        for start, stop in zip([0, *edges[1::2]], [*edges[::2], len(text)], strict=True):
            part, cutter = pipeline.normalizer.normalize_str(text[start:stop]), pipeline.pre_tokenizer
            yield from (word for word, _ in cutter.pre_tokenize_str(part)) if cutter is not None else [part]

    @made_once
    def _unspelt(self) -> dict[str, int]:
        """The unknown token and those of single bytes."""
        model = self.index.pipeline["model"]
        return {
            text: token
            for text, token in model["vocab"].items()
            if token not in self._added or text == model.get("unk_token") or text.startswith("<0x")
        }


def _bpe(ids: dict[str, int], merges: list[tuple[str, str]], **settings: Any) -> Any:
    from tokenizers.models import BPE

    # A model's cache of words would outlive it, in each thread that has used it.
    return BPE(ids, merges, cache_capacity=0, **settings)
