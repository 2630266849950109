"""Continuous batching (Yu et al., "Orca", 2022), with chunked prefill and reuse of cached prefixes.

There is no thread here. Whoever needs a token runs a step, which advances every sequence, so interleaved replies,
threads and the server all share one batch. Ctrl-C may end a step anywhere, and two rules keep the other sequences
right: a slot never claims more tokens than the KV cache holds, and a sequence changes only by one `append`.
"""

from __future__ import annotations

import itertools
import queue
import weakref
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.language.sampling import Choice, Sampler
from tensorkiln.runtime.process.locks import Lock
from tensorkiln.runtime.process.threads import POLL_SECONDS

if TYPE_CHECKING:
    from tensorkiln.language.decoder import Decoder

#: How many tokens of prompts one step takes; fewer while others are decoding, since they wait for it.
_CHUNK, _SHARED_CHUNK = 512, 128
#: The kernels for a few tokens round differently from those for many, which give the same however a prompt is cut.
_LEAST_CHUNK = 16
#: How far a sequence may run ahead of its reader. It then pauses, and leaves its place in the batch to another.
_MOST_UNREAD = 4
#: A shorter prefix is computed again, rather than copied from another slot.
_LEAST_COPIED = 8


class Sequence:
    def __init__(self, prompt: list[int], sampler: Sampler, limit: int, end_ids: Collection[int]) -> None:
        self.prompt, self.sampler, self.limit, self.end_ids = prompt, sampler, limit, end_ids
        #: Whether its tokens must not depend on what the KV cache happens to hold, even by rounding.
        self.is_repeatable = sampler.is_repeatable
        self.choices: list[Choice] = []
        #: How many of the choices the reader has taken.
        self.read = 0
        #: How many of the prompt's tokens were found in the KV cache.
        self.cached = 0
        self.error: Exception | None = None
        self.is_cancelled = False
        #: Wakes the reader, while another thread runs the steps.
        self.bell: queue.SimpleQueue[None] = queue.SimpleQueue()

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.choices)

    @property
    def reusable(self) -> int:
        """How many of its tokens may be in the KV cache already. The last must be run, for its logits."""
        return max(self.length - (_LEAST_CHUNK if self.is_repeatable and not self.choices else 1), 0)

    @property
    def unread(self) -> int:
        return len(self.choices) - self.read

    @property
    def is_over(self) -> bool:
        has_ended = bool(self.choices) and self.choices[-1].id in self.end_ids
        return has_ended or len(self.choices) >= self.limit or self.is_cancelled or self.error is not None

    def ids(self, start: int, stop: int) -> list[int]:
        choices = self.choices[max(start - len(self.prompt), 0) : max(stop - len(self.prompt), 0)]
        return self.prompt[start:stop] + [choice.id for choice in choices]


@dataclass(eq=False)
class _Slot:
    """One row of the KV cache."""

    number: int
    #: Those whose keys and values it holds. They stay when the owner leaves, for a later prompt that starts alike.
    tokens: list[int] = field(default_factory=list)
    #: How many of the first were computed as a prompt, and so hold the very values that any prompt would give them.
    prefilled: int = 0
    #: Weak, as all references to sequences here are, so that dropping a reply cancels it.
    owner: weakref.ref[Sequence] | None = None
    last_used: int = 0

    @property
    def user(self) -> Sequence | None:
        sequence = self.owner() if self.owner else None
        return None if sequence is None or sequence.is_over else sequence


_Row = tuple[Sequence, _Slot]


class Scheduler:
    def __init__(self, decoder: Decoder, max_batch: int) -> None:
        self._decoder, self._max_batch = decoder, max_batch
        #: Prefixes are reused in whole multiples of this many tokens.
        self.prefix_block = 1
        self._lock = Lock()
        #: An ordered set, to which any thread may add without the lock.
        self._sequences: dict[weakref.ref[Sequence], None] = {}
        self._slots: list[_Slot] = []
        self._clock = itertools.count(1)

    def add(self, sequence: Sequence) -> None:
        self._sequences[weakref.ref(sequence)] = None

    def advance(self, sequence: Sequence) -> None:
        """Runs a step, or waits a while for that of another thread to bring this sequence something."""
        if self._lock.run_if_free(self.step):
            for other in self._live():
                if other.bell.empty():
                    other.bell.put(None)
        else:
            with suppress(queue.Empty):
                sequence.bell.get(timeout=POLL_SECONDS)

    def step(self) -> None:
        """One token for each sequence that is past its prompt, and then a chunk of the oldest prompts."""
        with self._lock:
            slots = {user: slot for slot in self._slots if (user := slot.user)}
            batch = [each for each in self._live() if not each.is_over and each.unread < _MOST_UNREAD][
                : self._max_batch
            ]
            decoding = [(each, slots[each]) for each in batch if each.choices]
            self._run(decoding, 1)
            budget = chunk = _SHARED_CHUNK if decoding else _CHUNK
            for sequence in batch:
                if budget > 0 and not sequence.choices and not sequence.is_over:
                    budget -= self._prefill(sequence, slots.get(sequence), chunk)

    def logits(self, ids: list[int]) -> Array:
        """A row for each id."""
        if not ids:
            return np.empty((0, self._decoder.vocabulary_size), np.float32)
        with self._lock:
            slot = self._vacancy()
            slot.owner, slot.tokens = None, []
            rows: Array = self._decoder.forward([ids], [slot.number], [0], all_logits=True)[0]
        return rows

    def _live(self) -> list[Sequence]:
        """Those that have a reader, in order of arrival."""
        live = []
        for reference in list(self._sequences):
            sequence = reference()
            if sequence is None or sequence.is_cancelled:
                self._sequences.pop(reference, None)
            else:
                live.append(sequence)
        return live

    def _prefill(self, sequence: Sequence, slot: _Slot | None, chunk: int) -> int:
        """Runs up to a chunk of its prompt, and says how many tokens that was."""
        try:
            slot = slot or self._admit(sequence)
        except Exception as error:
            sequence.error = error
            return 0
        left = sequence.length - min(len(slot.tokens), sequence.reusable)
        count = left if left <= chunk else min(chunk, left - _LEAST_CHUNK)
        self._run([(sequence, slot)], count)
        return count

    def _admit(self, sequence: Sequence) -> _Slot:
        """Gives it a slot, with the longest prefix of its prompt that any slot holds."""
        target, ids = self._vacancy(), sequence.prompt[: sequence.reusable]
        shared = {
            slot: _common_length(slot.tokens, ids[: slot.prefilled] if sequence.is_repeatable else ids)
            for slot in self._slots
        }
        shared = {slot: length - length % self.prefix_block for slot, length in shared.items()}
        source = max(shared, key=lambda slot: (shared[slot], slot.user is None))
        # A slot that has little in common may be another conversation's, which will be back.
        if source.user is None and 2 * shared[source] > min(source.prefilled, len(source.tokens)):
            target = source
        del target.tokens[shared[target] :]
        if shared[source] >= shared[target] + _LEAST_COPIED:
            target.tokens.clear()
            self._decoder.copy(source.number, target.number, shared[source])
            target.prefilled = source.prefilled
            target.tokens.extend(ids[: shared[source]])
        sequence.cached = len(target.tokens)
        target.owner = weakref.ref(sequence)
        return target

    def _vacancy(self) -> _Slot:
        """The free slot that was used longest ago. A new one costs memory, so it is added only if none is free."""
        if all(slot.user for slot in self._slots):
            self._slots.append(_Slot(len(self._slots)))
        return min((slot for slot in self._slots if not slot.user), key=lambda slot: slot.last_used)

    def _run(self, rows: list[_Row], count: int) -> None:
        """Feeds each sequence its next `count` tokens, and chooses another for those that have no more."""
        if not rows:
            return
        for sequence, slot in rows:
            del slot.tokens[sequence.reusable :]  # A step may have ended between running a token and choosing the next.
        tokens = [sequence.ids(len(slot.tokens), len(slot.tokens) + count) for sequence, slot in rows]
        try:
            logits = self._forward([slot for _, slot in rows], tokens)
        except Exception as error:
            if len(rows) == 1:
                rows[0][0].error = error
            else:
                for row in rows:  # To find out whose fault it is.
                    self._run([row], count)
            return
        for (sequence, slot), scores in zip(rows, logits, strict=True):
            if len(slot.tokens) == sequence.length:
                try:
                    sequence.choices.append(sequence.sampler.choose(scores[-1], sequence.choices))
                except Exception as error:
                    sequence.error = error

    def _forward(self, slots: list[_Slot], tokens: list[list[int]]) -> Array:
        starts = [len(slot.tokens) for slot in slots]
        logits = self._decoder.forward(tokens, [slot.number for slot in slots], starts)
        for slot, start, row in zip(slots, starts, tokens, strict=True):
            is_prefill = slot.prefilled >= start and len(row) >= _LEAST_CHUNK
            slot.prefilled = start + len(row) if is_prefill else min(slot.prefilled, start)
            slot.tokens.extend(row)
            slot.last_used = next(self._clock)
        return logits


def _common_length(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (one, other) in pairs if one != other), min(len(first), len(second)))
