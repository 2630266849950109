"""Byte-pair encoding (Sennrich et al., 2016): a GGUF file's vocabulary, as a `tokenizer.json` for `tokenizers`.

A file names its pre-tokeniser without describing it, and gives a SentencePiece vocabulary scores in place of merges.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np

from tensorkiln.errors import ModelError, UnsupportedError

Json = dict[str, Any]


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Metadata:
    """The keys of a GGUF file, each checked as it is read."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def get(self, key: str, kind: type, default: Any) -> Any:
        if (value := self._values.get(key)) is None:
            return default
        value = value.item() if isinstance(value, np.generic) else value
        if not isinstance(value, int | kind if kind in (bool, float) else kind):
            raise ModelError(f"the file's {key} should be of type {kind.__name__}, but it is {type(value).__name__}.")
        return value

    def array(self, name: str, kind: Any, length: int | None = None) -> list[Any]:
        key = f"tokenizer.ggml.{name}"
        if (values := self._values.get(key)) is None:
            raise ModelError(f"the file has no {key}, which its tokeniser needs.")
        values = values.tolist() if isinstance(values, np.ndarray) else values
        if not isinstance(values, list | tuple) or not all(isinstance(value, kind) for value in values):
            raise ModelError(f"the file's {key} should be a list of {'strings' if kind is str else 'numbers'}.")
        if length not in (None, len(values)):
            raise ModelError(f"the file's {key} has {len(values):,} entries, but it has {length:,} tokens.")
        return list(values)

    @cached_property
    def tokens(self) -> list[str]:
        return self.array("tokens", str)

    @cached_property
    def types(self) -> list[int]:
        if "tokenizer.ggml.token_type" not in self._values:
            return [TokenType.NORMAL] * len(self.tokens)
        return self.array("token_type", int, len(self.tokens))

    @cached_property
    def ids(self) -> dict[str, int]:
        """Without the tokens that only pad the vocabulary to the embedding's size, which then have no text."""
        unused = TokenType.UNUSED.value
        return {text: token for token, text in enumerate(self.tokens) if self.types[token] != unused}

    def token_id(self, name: str) -> int | None:
        key = f"tokenizer.ggml.{name}_token_id"
        token: int | None = self.get(key, int, None)
        if token in (None, -1, 0xFFFFFFFF):
            return None
        if not 0 <= token < len(self.tokens):
            raise ModelError(f"the file's {key} is {token}, but it has {len(self.tokens):,} tokens.")
        return token


@dataclass(frozen=True)
class _Family:
    """How a byte-level tokeniser cuts text into the words within which it merges."""

    patterns: tuple[str, ...]
    #: Whether a word that is a token is taken whole, as tiktoken does.
    ignore_merges: bool = False
    adds_bos: bool = False
    is_nfc: bool = False


_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"


def _cl100k(digits: str) -> str:
    return rf"(?i:{_CONTRACTION})|{_LEAD}\p{{L}}+|{digits}|{_SYMBOLS}[\r\n]*|{_SPACES}"


def _o200k(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}|{_SYMBOLS}[\r\n/]*|{_SPACES}"


#: By the values of `tokenizer.ggml.pre`.
_FAMILIES = {
    name: family
    for names, family in {
        "gpt-2 phi-2": _Family((_GPT2,)),
        "smollm starcoder refact": _Family((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3": _Family((_cl100k(r"\p{N}{1,3}"),), ignore_merges=True, adds_bos=True),
        "dbrx smaug-bpe": _Family((_cl100k(r"\p{N}{1,3}"),)),
        "qwen2 deepseek-r1-qwen": _Family((_cl100k(r"\p{N}"),), is_nfc=True),
        "tekken": _Family((_o200k(r"\p{N}"),), ignore_merges=True, adds_bos=True),
        "gpt-4o": _Family((_o200k(r"\p{N}{1,3}", f"(?i:{_CONTRACTION})?"),)),
    }.items()
    for name in names.split()
}

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def tokenizer_of(fields: Metadata) -> Json:
    kind = fields.get("tokenizer.ggml.model", str, "")
    if kind not in ("gpt2", "llama"):
        raise UnsupportedError(
            f"the file's tokeniser is of the kind {kind!r}. Tensorkiln reads 'gpt2' (byte-level BPE) and 'llama' "
            "(SentencePiece BPE)."
        )
    stages, adds_bos = _byte_level(fields) if kind == "gpt2" else _sentencepiece(fields)
    adds_bos = fields.get("tokenizer.ggml.add_bos_token", bool, adds_bos)
    return {
        "version": "1.0",
        "added_tokens": _added_tokens(fields, is_sentencepiece=kind == "llama"),
        "post_processor": _prefixing(fields) if adds_bos else None,
        **stages,
    }


def added_token(token: int, text: str, *, special: bool, rstrip: bool = False) -> Json:
    flags = {"single_word": False, "lstrip": False, "rstrip": rstrip, "normalized": False, "special": special}
    return {"id": token, "content": text, **flags}


def _added_tokens(fields: Metadata, *, is_sentencepiece: bool) -> list[Json]:
    """The tokens that are found in the text before it is cut into words."""
    # Phi-3's markers swallow the white space after them, which a GGUF file has no key to say.
    is_phi3 = is_sentencepiece and fields.get("general.architecture", str, "") == "phi3"
    kinds = {TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED}
    return [
        added_token(
            token,
            text,
            special=fields.types[token] != TokenType.USER_DEFINED,
            rstrip=is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for text, token in fields.ids.items()
        if text and fields.types[token] in kinds
    ]


def _prefixing(fields: Metadata) -> Json | None:
    if (bos := fields.token_id("bos")) is None:
        return None
    text = fields.tokens[bos]
    single = [{"SpecialToken": {"id": text, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {text: {"id": text, "ids": [bos], "tokens": [text]}},
    }


def _byte_level(fields: Metadata) -> tuple[Json, bool]:
    name = fields.get("tokenizer.ggml.pre", str, None)
    if (family := _FAMILIES.get(name)) is None:
        problem = f"is {name!r}" if name else "is not named in tokenizer.ggml.pre, so the file must be converted again"
        raise UnsupportedError(f"the file's pre-tokeniser {problem}. Tensorkiln knows {', '.join(sorted(_FAMILIES))}.")
    merges = fields.array("merges", str)
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in family.patterns
    ]
    stages = {
        "normalizer": {"type": "NFC"} if family.is_nfc else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
        "decoder": to_bytes,
        "model": {"type": "BPE", "ignore_merges": family.ignore_merges, "vocab": fields.ids, "merges": merges},
    }
    return stages, family.adds_bos


def _sentencepiece(fields: Metadata) -> tuple[Json, bool]:
    normalizers: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    pre_tokenizer = None
    if fields.get("tokenizer.ggml.add_space_prefix", bool, True):
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        if "[INST]" in fields.ids or "' [INST]" in fields.get("tokenizer.chat_template", str, ""):
            # Mistral's templates write the space after a special token themselves.
            pre_tokenizer = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "first", "split": False}
        else:
            normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
    unknown = next((text for text, token in fields.ids.items() if fields.types[token] == TokenType.UNKNOWN), None)
    model = {"type": "BPE", "unk_token": unknown, "fuse_unk": True, "byte_fallback": True}
    stages = {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": pre_tokenizer,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": model | {"vocab": fields.ids, "merges": _merges_by_score(fields)},
    }
    return stages, True


#: SentencePiece allows no longer piece, and trying every cut of one takes quadratic time.
_LONGEST_PIECE = 512


def _merges_by_score(fields: Metadata) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the best-scoring piece, so each cut of a piece is a merge."""
    scores = fields.array("scores", int | float, len(fields.tokens))
    pieces = {
        text: scores[token]
        for text, token in fields.ids.items()
        if fields.types[token] == TokenType.NORMAL and len(text) <= _LONGEST_PIECE
    }
    merges = [
        (text[:cut], text[cut:])
        for text in pieces
        for cut in range(1, len(text))
        if text[:cut] in pieces and text[cut:] in pieces
    ]
    # Among equal scores the longest left part goes first, which is nearest to joining from the left.
    return sorted(merges, key=lambda merge: (-pieces[merge[0] + merge[1]], -len(merge[0]), -len(merge[1])))
