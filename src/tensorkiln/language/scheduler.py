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
#: How far a sequence may run ahead of its reader. It then pauses, and may lose its slot.
_MOST_UNREAD = 4
#: A shorter prefix is computed again, rather than copied from another slot.
_LEAST_COPIED = 8


class Sequence:
    def __init__(self, prompt: list[int], sampler: Sampler, limit: int, end_ids: Collection[int]) -> None:
        self.prompt, self.sampler, self.limit, self.end_ids = prompt, sampler, limit, end_ids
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
    #: Weak, as all references to sequences here are, so that dropping a reply cancels it.
    owner: weakref.ref[Sequence] | None = None
    last_used: int = 0

    @property
    def user(self) -> Sequence | None:
        sequence = self.owner() if self.owner else None
        return None if sequence is None or sequence.is_over else sequence


_Row = tuple[Sequence, _Slot]


class Scheduler:
    def __init__(self, decoder: Decoder, most_slots: int) -> None:
        self._decoder, self._most_slots = decoder, most_slots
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
        """A chunk of the oldest prompts, and one token for each sequence that is past its prompt."""
        with self._lock:
            slots = {user: slot for slot in self._slots if (user := slot.user)}
            # One that has lost its slot must compute its tokens again, so it waits until they are really needed.
            wanted = [
                each
                for each in self._live()
                if not each.is_over and each.unread < (_MOST_UNREAD if each in slots else 1)
            ]
            decoding = {each: slots[each] for each in wanted if each in slots and _is_past_prompt(each, slots[each])}
            self._run(list(decoding.items()), 1)
            budget = chunk = _SHARED_CHUNK if decoding else _CHUNK
            for sequence in (each for each in wanted if each not in decoding):
                if budget > 0 and (slot := slots.get(sequence) or self._admit(sequence)):
                    del slot.tokens[sequence.length - 1 :]
                    count = min(sequence.length - len(slot.tokens), chunk)
                    self._run([(sequence, slot)], count)
                    budget -= count

    def logits(self, ids: list[int]) -> Array:
        """A row for each id."""
        if not ids:
            return np.empty((0, self._decoder.vocabulary_size), np.float32)
        with self._lock:
            slot = self._vacancy() or self._slots[-1]
            slot.owner = None
            slot.tokens.clear()
            rows: Array = self._forward([slot], [ids], all_logits=True)[0]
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

    def _admit(self, sequence: Sequence) -> _Slot | None:
        """Gives it a slot, with the longest prefix of its tokens that any slot holds."""
        if (target := self._vacancy()) is None:
            return None
        # The last token is run in any case, for its logits.
        ids = sequence.ids(0, sequence.length - 1)
        shared = {slot: _common_length(slot.tokens, ids) for slot in self._slots}
        source = max(shared, key=lambda slot: (shared[slot], slot.user is None))
        if source.user is None and 2 * shared[source] > len(source.tokens):
            target = source
        target.owner = None
        del target.tokens[shared[target] :]
        if shared[source] >= shared[target] + _LEAST_COPIED:
            target.tokens.clear()
            self._decoder.copy(source.number, target.number, shared[source])
            target.tokens.extend(ids[: shared[source]])
        if not sequence.choices:
            sequence.cached = len(target.tokens)
        target.owner = weakref.ref(sequence)
        return target

    def _vacancy(self) -> _Slot | None:
        """The free slot that was used longest ago; else a new one, which costs memory; else a paused sequence's."""
        slots = [slot for slot in self._slots if slot.user is None]
        if not slots and len(self._slots) < self._most_slots:
            self._slots.append(_Slot(len(self._slots)))
            return self._slots[-1]
        slots = slots or [slot for slot in self._slots if not (user := slot.user) or user.unread >= _MOST_UNREAD]
        return min(slots, key=lambda slot: slot.last_used, default=None)

    def _run(self, rows: list[_Row], count: int) -> None:
        """Feeds each sequence its next `count` tokens, and chooses another for those that have no more."""
        if not rows:
            return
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

    def _forward(self, slots: list[_Slot], tokens: list[list[int]], *, all_logits: bool = False) -> Array:
        numbers, starts = [slot.number for slot in slots], [len(slot.tokens) for slot in slots]
        arrays = (np.array(values, np.int64) for values in (tokens, numbers, starts))
        logits = self._decoder.forward(*arrays, all_logits=all_logits)
        for slot, row in zip(slots, tokens, strict=True):
            slot.tokens.extend(row)
            slot.last_used = next(self._clock)
        return logits


def _is_past_prompt(sequence: Sequence, slot: _Slot) -> bool:
    return len(slot.tokens) == sequence.length - 1


def _common_length(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (one, other) in pairs if one != other), min(len(first), len(second)))
