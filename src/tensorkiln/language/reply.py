"""Streaming detokenisation: a reply's tokens as whole characters, cut at a stop string."""

from __future__ import annotations

import codecs
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from tensorkiln.language.sampling import Choice
from tensorkiln.language.scheduler import Scheduler, Sequence

FinishReason = Literal["end", "stop", "max_tokens", "context", "cancelled", "error"]


@dataclass(frozen=True)
class Token:
    #: What it adds to the reply. Part of a character, or of what may be a stop string, comes with a later token.
    text: str
    id: int
    #: Under the model's own distribution, before penalties and temperature.
    logprob: float
    #: The `top_logprobs` likeliest ids at its place, each with its log-probability.
    alternatives: tuple[tuple[int, float], ...] = ()


class TextStream:
    """Takes each token's bytes, and gives the text that is now certain."""

    def __init__(self, stops: tuple[str, ...], *, drops_space: bool) -> None:
        self._stops, self._drops_space = stops, drops_space
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.has_stopped = False

    @property
    def is_holding(self) -> bool:
        return bool(self._held or self._characters.getstate()[0])

    def add(self, piece: bytes, *, is_last: bool = False) -> str:
        if self._drops_space and piece:
            piece, self._drops_space = piece.removeprefix(b" "), False
        text = self._held + self._characters.decode(piece, is_last)
        if places := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.has_stopped = True
            return text[: min(places)]
        certain = (
            len(text) if is_last else min((_start_of_partial(text, stop) for stop in self._stops), default=len(text))
        )
        self._held = text[certain:]
        return text[:certain]


def _start_of_partial(text: str, stop: str) -> int:
    """Where the longest ending of the text starts that could go on to be the stop string."""
    places = range(max(len(text) - len(stop) + 1, 0), len(text))
    return next((place for place in places if text[place] == stop[0] and stop.startswith(text[place:])), len(text))


class Reply(Iterator[Token]):
    """An iterator of tokens, which are computed as they are asked for. One thread at a time may read it."""

    def __init__(
        self,
        scheduler: Scheduler,
        sequence: Sequence,
        stream: TextStream,
        piece: Callable[[int], bytes],
        reason_at_limit: FinishReason,
    ) -> None:
        self.scheduler, self._sequence, self._stream, self._piece = scheduler, sequence, stream, piece
        self._reason_at_limit = reason_at_limit
        #: Those so far, without the one that ends the reply.
        self.tokens: list[Token] = []
        #: None until it has ended.
        self.finish_reason: FinishReason | None = None
        #: The last token, while text is held back: if the reply ends here, that text must go with it.
        self._waiting: list[Token] = []
        self._given = 0

    @property
    def prompt_ids(self) -> list[int]:
        return list(self._sequence.prompt)

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens did not have to be computed again."""
        return self._sequence.cached

    @property
    def text(self) -> str:
        """The whole reply, which is finished first if need be."""
        while self.finish_reason is None:
            self.advance()
        self.raise_any_error()
        return "".join(token.text for token in self.tokens)

    def close(self) -> None:
        """Ends the reply, and frees its place in the batch. Dropping it does the same."""
        self._finish("cancelled")

    def __next__(self) -> Token:
        while self._given == len(self.tokens):
            if self.finish_reason is not None:
                self.raise_any_error()
                raise StopIteration
            self.advance()
        self._given += 1
        return self.tokens[self._given - 1]

    def __repr__(self) -> str:
        return f"<Reply of {len(self.tokens)} tokens, finish_reason={self.finish_reason!r}>"

    def poll(self) -> bool:
        """Joins the batch, and moves what steps have brought to `tokens`. Says if there was any news. Never waits."""
        if self.finish_reason is not None:
            return False
        sequence, start = self._sequence, self._sequence.read
        self.scheduler.add(sequence)
        is_over = sequence.is_over  # Read first, since another thread may be adding the last choice.
        for choice in sequence.choices[start:]:
            sequence.read += 1
            if choice.id in sequence.end_ids:
                self._flush("end")
            else:
                self._take(choice)
            if self.finish_reason is not None:
                return True
        if is_over:
            self._flush("error" if sequence.error else self._reason_at_limit)
        return is_over or sequence.read > start

    def advance(self) -> None:
        """Polls, and runs a step if there is no news."""
        try:
            if not self.poll():
                self.scheduler.advance(self._sequence)
        except BaseException:
            self.close()
            raise

    def _take(self, choice: Choice) -> None:
        self.tokens += self._waiting
        self._waiting = [Token(self._stream.add(self._piece(choice.id)), *choice)]
        if self._stream.has_stopped or not self._stream.is_holding:
            self.tokens.append(self._waiting.pop())
        if self._stream.has_stopped:
            self._finish("stop")

    def _flush(self, reason: FinishReason) -> None:
        self.tokens += [replace(last, text=last.text + self._stream.add(b"", is_last=True)) for last in self._waiting]
        self._finish("stop" if self._stream.has_stopped else reason)

    def _finish(self, reason: FinishReason) -> None:
        self._sequence.is_cancelled = True
        self.finish_reason = self.finish_reason or reason

    def raise_any_error(self) -> None:
        if self.finish_reason == "error" and self._sequence.error:
            raise self._sequence.error
