"""`Decoder`: a compiled language model with its KV cache, from tokens to logits."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tensorkiln.api.build import save_artifact
from tensorkiln.dtypes import Array
from tensorkiln.errors import ArtifactError, InputError
from tensorkiln.frontends.decoder import ports
from tensorkiln.runtime.executable import Executable
from tensorkiln.runtime.kv_cache import KVCache

#: The most tokens in one call, over all its rows. This bounds the arena, and GEMMs gain nothing from more.
_CHUNK = 512
#: The cache's capacity is a multiple of this, and grows by at least a half.
_CAPACITY_STEP = 128


class Decoder:
    """It is for one thread at a time. Each slot of its cache holds one sequence.

    Attributes:
        context: The most tokens that a sequence may have.
    """

    def __init__(self, executable: Executable, context: int | None = None, sources: Sequence[Path] = ()) -> None:
        """`sources` are the files that it was compiled from, unless it was loaded."""
        metadata = executable.artifact.manifest["metadata"]
        self.executable, self.architecture = executable, metadata[ports.ARCHITECTURE]
        self.vocabulary_size = int(executable.outputs[0].shape[-1])
        self.context = limit = int(metadata[ports.CONTEXT])
        if context is not None:
            if context > limit:
                raise InputError(f"context is {context:,}, but the model was made for at most {limit:,} tokens.")
            self.context = context
        self._sources, self._cache = sources, KVCache(executable)
        self._short_context = int(metadata.get(ports.SHORT_CONTEXT, 0))
        #: By slot, where its last call ended. Whatever lies beyond is forgotten.
        self._lengths: dict[int, int] = {}
        #: Under LongRoPE, by slot: its first tokens, and whether its keys have the long frequencies, if that is known.
        self._history: dict[int, list[int]] = {}
        self._is_long: dict[int, bool] = {}

    def forward(self, tokens: ArrayLike, slots: ArrayLike, starts: ArrayLike, *, all_logits: bool = False) -> Array:
        """Writes each row of `tokens` into its slot from its start on, and gives `[batch, 1 or length, vocabulary]`.

        The logits are the last position's, unless all are asked for. If it fails or is interrupted, what the slots
        held before `starts` is intact.
        """
        tokens, slots, starts = self._checked(tokens, slots, starts)
        feeds = self._prepare(tokens, slots, starts)
        return self._run(tokens, feeds, first_wanted=0 if all_logits else tokens.shape[1] - 1)

    def feeds(self, tokens: ArrayLike, slots: ArrayLike, starts: ArrayLike) -> dict[str, Any]:
        """All the executable's inputs for one such call, in one chunk, as a profile or a trace needs them."""
        tokens, slots, starts = self._checked(tokens, slots, starts)
        feeds = self._prepare(tokens, slots, starts)
        return feeds | {ports.TOKENS: tokens, ports.WANTED: np.array([tokens.shape[1] - 1])} | self._cache.tensors

    def copy(self, source_slot: int, target_slot: int, length: int) -> None:
        """Gives one slot the first `length` tokens of another."""
        self._lengths[target_slot] = max(self._lengths.get(target_slot, 0), length)
        self._cache.reserve(target_slot + 1, 0, self._lengths)
        is_long = self._is_long.get(source_slot)
        self._is_long.pop(target_slot, None)
        self._history[target_slot] = self._history.get(source_slot, [])[:length]
        self._cache.copy(source_slot, target_slot, length)
        if is_long is not None:
            self._is_long[target_slot] = is_long

    def save(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ArtifactError(f"save takes the path of a .kiln file, but this is of type {type(path).__name__}.")
        executable = self.executable
        save_artifact(executable.artifact, path, executable.config, self._sources, is_fresh=bool(self._sources))

    def _checked(self, *given: ArrayLike) -> tuple[Array, Array, Array]:
        tokens, slots, starts = arrays = [np.asarray(each) for each in given]
        if tokens.ndim != 2 or not tokens.size or not slots.shape == starts.shape == tokens.shape[:1]:
            raise InputError(
                f"a decoder takes rows of at least one token, with a slot and a start for each, but got the shapes "
                f"{tokens.shape}, {slots.shape} and {starts.shape}."
            )
        if any(each.dtype.kind not in "iu" or each.min() < 0 for each in arrays):
            raise InputError("tokens, slots and starts must be whole numbers, 0 or more.")
        if (token := tokens.max()) >= self.vocabulary_size:
            raise InputError(f"there is no token {token}: the model's vocabulary has {self.vocabulary_size:,}.")
        if len(set(slots.tolist())) < len(slots):
            raise InputError(f"each row needs a slot of its own, but the slots are {slots.tolist()}.")
        if (end := int(starts.max()) + tokens.shape[1]) > self.context:
            raise InputError(f"a sequence of {end:,} tokens does not fit the context of {self.context:,}.")
        return tokens.astype(np.int64), slots.astype(np.int64), starts.astype(np.int64)

    def _prepare(self, tokens: Array, slots: Array, starts: Array) -> dict[str, Array]:
        """Readies the cache, and gives the inputs that have an element for each row."""
        ends, capacity = starts + tokens.shape[1], self._cache.capacity
        if (end := int(ends.max())) > capacity:
            capacity = max(end, capacity * 3 // 2)
            capacity = min(capacity + -capacity % _CAPACITY_STEP, self.context)
        self._lengths.update(zip(slots.tolist(), ends.tolist(), strict=True))
        self._cache.reserve(int(slots.max()) + 1, capacity, self._lengths)
        feeds = {ports.SLOTS: slots, ports.STARTS: starts}
        if self._short_context:
            is_long = ends > self._short_context
            for row in zip(tokens.tolist(), slots.tolist(), starts.tolist(), is_long.tolist(), strict=True):
                self._choose_frequencies(*row)
            feeds[ports.IS_LONG] = is_long.astype(np.int64)
        return feeds

    def _choose_frequencies(self, tokens: list[int], slot: int, start: int, is_long: bool) -> None:
        """LongRoPE's depend on the length of the whole sequence, so one that crosses the limit is run again."""
        history = self._history.setdefault(slot, [])
        del history[start:]
        if self._is_long.get(slot) != is_long:
            self._is_long.pop(slot, None)
            if history:
                row = {ports.SLOTS: slot, ports.STARTS: 0, ports.IS_LONG: is_long}
                feeds = {name: np.array([value], np.int64) for name, value in row.items()}
                self._run(np.array([history], np.int64), feeds, first_wanted=len(history))
            self._is_long[slot] = is_long
        history += tokens

    def _run(self, tokens: Array, by_row: dict[str, Array], *, first_wanted: int) -> Array:
        batch, length = tokens.shape
        step = max(_CHUNK // batch, 1)

        def chunk(start: int) -> Array:
            part = tokens[:, start : start + step]
            wanted = np.arange(max(first_wanted - start, 0), part.shape[1], dtype=np.int64)
            feeds = by_row | {ports.TOKENS: part, ports.STARTS: by_row[ports.STARTS] + start, ports.WANTED: wanted}
            logits: Array = self._cache.run(self.executable, feeds)[ports.LOGITS]
            return logits

        if length <= step:
            return chunk(0)
        logits = np.empty((batch, length - first_wanted, self.vocabulary_size), np.float32)
        for start in range(0, length, step):
            part, place = chunk(start), max(start - first_wanted, 0)
            logits[:, place : place + part.shape[1]] = part
        return logits
