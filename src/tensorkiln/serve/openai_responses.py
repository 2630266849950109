"""The JSON of OpenAI's chat completions and completions, whole or as a stream's chunks."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

from tensorkiln.language.reply import Reply, Token
from tensorkiln.serve.openai_requests import Generation

Json = dict[str, Any]

_FINISH_REASONS = {"end": "stop", "stop": "stop", "max_tokens": "length", "context": "length"}


class Completion:
    """The answer to one request. Each of its replies is a choice."""

    _ID_PREFIX = "cmpl"
    _OBJECT = _CHUNK_OBJECT = "text_completion"

    def __init__(self, asked: Generation, replies: Sequence[Reply], name: str, piece: Callable[[int], bytes]) -> None:
        self.replies, self._asked, self._piece = replies, asked, piece
        self._head = {"id": f"{self._ID_PREFIX}-{secrets.token_hex(12)}", "created": int(time.time()), "model": name}
        self._streams_usage = bool(asked.stream_options and asked.stream_options.include_usage)
        #: For each reply whose end has not been streamed, how many of its tokens have been.
        self._sent = dict.fromkeys(range(len(replies)), 0)

    @property
    def is_finished(self) -> bool:
        """Raises the error of any reply that has failed."""
        for reply in self.replies:
            reply.raise_any_error()
        return all(reply.finish_reason for reply in self.replies)

    def whole(self) -> Json:
        choices = [
            self._choice(index, 0, self._content(reply.text), reply.finish_reason)
            for index, reply in enumerate(self.replies)
        ]
        return self._head | {"object": self._OBJECT, "choices": choices, "usage": self._usage()}

    def opening(self) -> Iterator[Json]:
        return iter(())

    def news(self) -> Iterator[Json]:
        """The chunks for what has come since the last call."""
        for index, sent in list(self._sent.items()):
            reply = self.replies[index]
            if tokens := reply.tokens[sent:]:
                self._sent[index] += len(tokens)
                if (text := "".join(token.text for token in tokens)) or self._asked.alternatives is not None:
                    yield self._chunk(self._choice(index, sent, self._delta(text)))
            if reply.finish_reason:
                yield self._chunk(self._choice(index, self._sent.pop(index), self._delta(""), reply.finish_reason))
        if self._streams_usage and not self._sent:
            yield self._chunk() | {"usage": self._usage()}

    def _chunk(self, *choices: Json) -> Json:
        usage = {"usage": None} if self._streams_usage else {}
        return self._head | {"object": self._CHUNK_OBJECT, "choices": choices} | usage

    def _choice(self, index: int, start: int, content: Json, reason: str | None = None) -> Json:
        """With the log-probabilities of the reply's tokens from `start` on."""
        tokens = self.replies[index].tokens
        logprobs = self._logprobs(tokens, start) if self._asked.alternatives is not None and tokens[start:] else None
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": reason and _FINISH_REASONS[reason]}

    def _usage(self) -> Json:
        """A prompt counts once, however many replies it has."""
        firsts = self.replies[:: self._asked.n]
        prompt = sum(len(reply.prompt_ids) for reply in firsts)
        completion = sum(len(reply.tokens) for reply in self.replies)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(reply.cached_tokens for reply in firsts)},
        }

    def _text_of(self, token: int) -> str:
        return self._piece(token).decode(errors="backslashreplace")

    def _content(self, text: str) -> Json:
        return {"text": text}

    def _delta(self, text: str) -> Json:
        return {"text": text}

    def _logprobs(self, tokens: list[Token], start: int) -> Json:
        return {
            "tokens": [self._text_of(token.id) for token in tokens[start:]],
            "token_logprobs": [token.logprob for token in tokens[start:]],
            "top_logprobs": [
                {self._text_of(other): logprob for other, logprob in (*token.alternatives, (token.id, token.logprob))}
                for token in tokens[start:]
            ],
            "text_offset": [0, *accumulate(len(token.text) for token in tokens)][start:-1],
        }


class ChatCompletion(Completion):
    _ID_PREFIX = "chatcmpl"
    _OBJECT, _CHUNK_OBJECT = "chat.completion", "chat.completion.chunk"

    def opening(self) -> Iterator[Json]:
        delta = {"role": "assistant", "content": ""}
        for index in range(len(self.replies)):
            yield self._chunk({"index": index, "delta": delta, "logprobs": None, "finish_reason": None})

    def _content(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _delta(self, text: str) -> Json:
        return {"delta": {"content": text} if text else {}}

    def _logprobs(self, tokens: list[Token], start: int) -> Json:
        def entry(token: int, logprob: float) -> Json:
            return {"token": self._text_of(token), "logprob": logprob, "bytes": list(self._piece(token))}

        content = [
            entry(token.id, token.logprob) | {"top_logprobs": [entry(*other) for other in token.alternatives]}
            for token in tokens[start:]
        ]
        return {"content": content, "refusal": None}
