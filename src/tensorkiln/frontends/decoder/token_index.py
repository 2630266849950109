"""A tokeniser's vocabulary and merges as sorted arrays, from which those that one text can use are picked.

`tokenizers` takes up to a second and 100 MB to load a whole vocabulary. Byte-pair encoding only ever makes tokens that
are substrings of the text, so a model of those alone gives the same result, and is built in a millisecond.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array

#: A token's key is its first bytes. Tokens that merely share them with the text are picked too, and go unused.
_KEY_BYTES = 8
#: Widest first, so that each is aligned when they are stored end to end.
_ARRAYS = {
    "token_keys": "<u8",
    "merge_keys": "<u8",
    "token_ids": "<u4",
    "merges": "<u4",
    "offsets": "<u4",
    "texts": "u1",
}
_MOST_TOKENS = 1 << 24

Pairs = list[tuple[str, str]]


@dataclass(frozen=True, eq=False)
class TokenIndex:
    #: The `tokenizer.json`. If it `is_indexed`, its model has only the tokens that are not found by their text.
    pipeline: dict[str, Any]
    is_indexed: bool
    #: Sorted, with each one's token at the same place in `token_ids`.
    token_keys: Array
    #: Those of the merges' results, sorted. `merges` has three numbers for each: its rank, and its two tokens.
    merge_keys: Array
    token_ids: Array
    merges: Array
    #: By id, where a token's UTF-8 starts in `texts`.
    offsets: Array
    texts: Array

    @classmethod
    def of(cls, tokenizer: Mapping[str, Any]) -> TokenIndex:
        """Raises KeyError, TypeError or ValueError if that is no consistent `tokenizer.json`."""
        model, added = tokenizer["model"], {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
        ids = model["vocab"]
        if isinstance(ids, list):
            ids = {text: token for token, (text, _) in enumerate(ids)}
        texts = _by_id([*ids.items(), *added.items()])
        keys = np.array(texts, f"S{_KEY_BYTES}").view("<u8")
        is_indexed = "merges" in model and not (
            model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        )
        # No text spells a special token by way of merges.
        special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
        tokens, merges = [], []
        if is_indexed:
            tokens = [token for text, token in ids.items() if text not in special]
            merges = [merge for merge in _merges(model["merges"], ids) if texts[merge[0]].decode() not in special]
            unspelt = [model.get("unk_token"), *(f"<0x{byte:02X}>" for byte in range(256))]
            always = {text: ids[text] for text in unspelt if text in ids} | added
            tokenizer = {**tokenizer, "model": model | {"type": "BPE", "vocab": always, "merges": []}}
        token_ids, rows = np.array(tokens, np.uint32), np.array(merges, np.uint32).reshape(-1, 4)
        token_ids = token_ids[np.argsort(keys[token_ids], kind="stable")]
        rows = rows[np.argsort(keys[rows[:, 0]], kind="stable")]
        return cls(
            pipeline=dict(tokenizer),
            is_indexed=is_indexed,
            token_keys=keys[token_ids],
            merge_keys=keys[rows[:, 0]],
            token_ids=token_ids,
            merges=rows[:, 1:].ravel(),
            offsets=np.cumsum([0, *map(len, texts)]),
            texts=np.frombuffer(b"".join(texts), np.uint8),
        )

    def to_bytes(self) -> bytes:
        arrays = [np.asarray(getattr(self, name), dtype) for name, dtype in _ARRAYS.items()]
        header = json.dumps([self.pipeline, self.is_indexed, [len(array) for array in arrays]]).encode()
        return b"".join([header, b" " * (7 - len(header) % 8), b"\n", *(array.tobytes() for array in arrays)])

    @classmethod
    def from_bytes(cls, stored: bytes) -> TokenIndex:
        offset = stored.index(b"\n") + 1
        pipeline, is_indexed, lengths = json.loads(stored[:offset])
        arrays = {}
        for (name, dtype), length in zip(_ARRAYS.items(), lengths, strict=True):
            arrays[name] = np.frombuffer(stored, dtype, length, offset)
            offset += arrays[name].nbytes
        return cls(pipeline, is_indexed, **arrays)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def text(self, token: int) -> str:
        """As the vocabulary spells it. A model may have more ids than its tokeniser, and those have no text."""
        return self._texts(np.array([token]))[0] if token < len(self) else ""

    def within(self, words: Iterable[str]) -> tuple[dict[str, int], Pairs]:
        """A vocabulary, and merges by rank, that encode these words as the whole ones would."""
        joined = "\0".join(set(words)).encode() + bytes(_KEY_BYTES)
        windows = np.ndarray(len(joined) - _KEY_BYTES, "<u8", joined, strides=(1,))
        prefixes = np.array([(1 << 8 * length) - 1 for length in range(1, _KEY_BYTES + 1)], np.uint64)
        keys = _distinct(_distinct(windows)[:, None] & prefixes)
        return self._part(_places(self.token_keys, keys), _places(self.merge_keys, keys))

    def whole(self) -> dict[str, Any]:
        """The `tokenizer.json` in full."""
        if not self.is_indexed:
            return self.pipeline
        model, (ids, merges) = self.pipeline["model"], self._part(slice(None), slice(None))
        return self.pipeline | {"model": model | {"vocab": ids | model["vocab"], "merges": merges}}

    def _part(self, tokens: Array | slice, merges: Array | slice) -> tuple[dict[str, int], Pairs]:
        rows = self.merges.reshape(-1, 3)[merges]
        pairs = rows[np.argsort(rows[:, 0]), 1:]
        ids = _distinct(np.concatenate([self.token_ids[tokens], pairs.ravel()]))
        texts = dict(zip(ids.tolist(), self._texts(ids), strict=True))
        ranked = [(texts[left], texts[right]) for left, right in pairs.tolist()]
        return {text: token for token, text in texts.items()}, ranked

    def _texts(self, ids: Array) -> list[str]:
        texts, starts, stops = self.texts.data, self.offsets[ids].tolist(), self.offsets[ids + 1].tolist()
        return [str(texts[start:stop], "utf-8") for start, stop in zip(starts, stops, strict=True)]


def _by_id(tokens: list[tuple[str, int]]) -> list[bytes]:
    ids = [token for _, token in tokens]
    if not 0 <= min(ids) <= max(ids) < _MOST_TOKENS:
        raise ValueError(f"the tokens' ids run from {min(ids)} to {max(ids)}")
    texts = [b""] * (max(ids) + 1)
    for text, token in tokens:
        texts[token] = text.encode()
    return texts


def _merges(merges: Iterable[Any], ids: Mapping[str, int]) -> Iterable[tuple[int, int, int, int]]:
    """The result, the rank and the two parts of each."""
    for rank, merge in enumerate(merges):
        try:
            left, right = merge.split(" ") if isinstance(merge, str) else merge
            yield ids[left + right], rank, ids[left], ids[right]
        except (KeyError, ValueError):
            raise ValueError(f"the merge {merge!r:.80} does not join two tokens into a third") from None


def _distinct(values: Array) -> Array:
    """`np.unique` would import `numpy.ma`, which a warm start can do without."""
    values = np.sort(values, axis=None)
    return np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])


def _places(sorted_keys: Array, wanted: Array) -> Array:
    """Every place that holds one of the wanted keys."""
    starts = np.searchsorted(sorted_keys, wanted)
    counts = np.searchsorted(sorted_keys, wanted, side="right") - starts
    places: Array = np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
    return places
