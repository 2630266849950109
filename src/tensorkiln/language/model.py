"""`kiln.language_model` and `LanguageModel`."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import fields
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from tensorkiln.dtypes import Array
from tensorkiln.errors import ContextError, InputError
from tensorkiln.frontends.decoder.text_spec import TextSpec
from tensorkiln.frontends.source import needing_extra
from tensorkiln.language.loading import load
from tensorkiln.language.reply import Reply, TextStream
from tensorkiln.language.sampling import Sampler, Sampling, require_number
from tensorkiln.language.scheduler import Scheduler, Sequence
from tensorkiln.language.tokenizer import Tokenizer
from tensorkiln.runtime.process.locks import Lock, made_once
from tensorkiln.runtime.process.threads import on_large_stack

if TYPE_CHECKING:
    from tensorkiln.language.decoder import Decoder
    from tensorkiln.language.grammar import Grammars
    from tensorkiln.language.template import ChatTemplate

DEFAULT_BATCH = 16


class Options(TypedDict, total=False):
    """The keywords of `generate` and `chat`. None is the same as leaving one out."""

    max_tokens: int | None
    stop: str | Iterable[str] | None
    json_schema: Mapping[str, Any] | str | None
    ignore_eos: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    top_logprobs: int | None
    seed: int | None


def language_model(
    model: str | os.PathLike[str],
    *,
    precision: str | None = None,
    device: str = "cpu",
    threads: int | None = None,
    context: int | None = None,
    max_batch: int = DEFAULT_BATCH,
) -> LanguageModel:
    """Compiles a language model, or finds it already compiled in the cache.

    Args:
        model: A GGUF file; a Hugging Face folder or "hf:owner/repo"; an ONNX Runtime GenAI folder; or a `.kiln` file
            that `LanguageModel.save` wrote.
        precision: None keeps the file's weights. "int4" and "int8" quantise them on loading.
        device: "cpu"; "opencl", for the best OpenCL device; or "opencl:N", as `devices` numbers them.
        threads: How many threads a step may use. None uses the cores that the process may use.
        context: The most tokens that a prompt and its reply may have together. None is the model's own limit.
        max_batch: The most replies that are decoded together. Others wait their turn.
    """
    require_number("max_batch", max_batch, Integral, 1)
    return LanguageModel(*load(model, precision, device, threads, context), max_batch)


class LanguageModel:
    """Threads may share one. Replies that are read at the same time are decoded in one batch."""

    def __init__(self, decoder: Decoder, spec: TextSpec, max_batch: int = DEFAULT_BATCH) -> None:
        self._decoder, self._spec, self._lock = decoder, spec, Lock()
        #: The most tokens that a prompt and its reply may have together.
        self.context: int = decoder.context
        self.vocabulary_size: int = decoder.vocabulary_size
        self.max_batch = max_batch
        self.scheduler = Scheduler(decoder, max_batch)

    @property
    def has_chat_template(self) -> bool:
        return self._spec.chat_template is not None

    def generate(self, prompt: str | Iterable[int], **options: Unpack[Options]) -> Reply:
        """Continues a text, or a list of token ids. The reply is an iterator of tokens.

        Args:
            max_tokens: The most tokens to give. None goes on until the model ends its reply or the context is full.
            stop: A string, or several. The reply ends before the first of them to appear.
            json_schema: A JSON schema, which the reply is held to.
            ignore_eos: Whether to go on past the tokens that end a reply.
            temperature: 0 always takes the likeliest token. This and the next four default to the model's own
                settings; failing those, it is 0.7, and they are off.
            top_k: Keeps that many of the likeliest tokens. 0 keeps all.
            top_p: Keeps the likeliest tokens that make up this share of the probability.
            min_p: Keeps the tokens that are at least this many times as likely as the likeliest.
            repetition_penalty: Above 1, makes the tokens of the prompt and of the reply less likely.
            presence_penalty: Is taken from the logit of each token that the reply has.
            frequency_penalty: The same, once for each time that it has it.
            logit_bias: What to add to logits, by token id.
            top_logprobs: How many `alternatives` each token lists.
            seed: Makes the reply repeatable.
        """
        ids = self._encoded(prompt, adds_special=True) if isinstance(prompt, str) else self._checked_ids(prompt)
        return self._reply(ids, options, drops_space=False)

    def chat(
        self,
        messages: list[Any] | tuple[Any, ...],
        *,
        variables: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Reply:
        """The assistant's next reply, by the model's own chat template. It takes `generate`'s keywords.

        Args:
            messages: Each has a "role" and a "content". Special tokens in them are ordinary text.
            variables: More for the template, such as `{"enable_thinking": False}`.
        """
        ids = self._encoded(self._render(messages, variables or {}), adds_special=False)
        return self._reply(ids, options, drops_space=self.tokenizer.adds_space)

    def batch(self, replies: Iterable[Reply]) -> list[Reply]:
        """Finishes these replies together, and gives them back. One that fails raises its error when it is read."""
        replies = list(replies)
        if not all(isinstance(reply, Reply) and reply.scheduler is self.scheduler for reply in replies):
            raise InputError(
                "batch takes what this model's generate and chat give, as in [lm.generate(p) for p in ...]."
            )
        waiting, running = deque(replies), list[Reply]()
        try:
            while waiting or running:
                while waiting and len(running) < self.max_batch:
                    running.append(waiting.popleft())
                if not any([reply.poll() for reply in running]) and not any(r.finish_reason for r in running):  # noqa: C419
                    running[0].advance()
                running = [reply for reply in running if reply.finish_reason is None]
        finally:
            for reply in replies:
                reply.close()
        return replies

    def tokenize(self, text: str) -> list[int]:
        """The ids that `generate` would take for this text, with any token that the model wants to begin with."""
        if not isinstance(text, str):
            raise InputError(f"tokenize takes a string, but this is of type {type(text).__name__}.")
        return self.tokenizer.encode(text)

    def detokenize(self, ids: Iterable[int]) -> str:
        return self.tokenizer.decode(self._checked_ids(ids, max(self.vocabulary_size, len(self.tokenizer.index))))

    def logits(self, ids: Iterable[int]) -> Array:
        """The scores of the token after each of these: float32, `[len(ids), vocabulary_size]`."""
        ids = self._checked_ids(ids)
        if len(ids) > self.context:
            raise ContextError(f"there are {len(ids):,} tokens, but the model's context holds {self.context:,}.")
        return self.scheduler.logits(ids)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.kiln` file with the code, the weights and the tokeniser, which `kiln.language_model` opens."""
        self._decoder.save(path)

    def __repr__(self) -> str:
        return f"<LanguageModel of {self.vocabulary_size:,} tokens, with a context of {self.context:,}>"

    def __reduce__(self) -> Any:
        raise TypeError("a LanguageModel cannot be pickled. Have each process call kiln.language_model, on one file.")

    @made_once
    def tokenizer(self) -> Tokenizer:
        if not self._spec.tokenizer:
            raise InputError(
                "this model came without a tokeniser (a tokenizer.json in its folder, or a vocabulary in its GGUF "
                "file), so it takes and gives only token ids."
            )
        return Tokenizer(self._spec.tokenizer)

    @made_once
    def _template(self) -> ChatTemplate:
        if self._spec.chat_template is None:
            raise InputError("this model has no chat template, so it may not be tuned for chat. `generate` needs none.")
        with needing_extra("llm"):
            from tensorkiln.language.template import ChatTemplate
        return ChatTemplate(self._spec.chat_template, self._spec.special_tokens, self.tokenizer.escape)

    @made_once
    def _grammars(self) -> Grammars:
        with needing_extra("llm"):
            from tensorkiln.language.grammar import Grammars
        return Grammars(self.tokenizer.index, self.vocabulary_size, self._end_ids)

    @property
    def _end_ids(self) -> list[int]:
        return [token for token in self._spec.end_ids if token < self.vocabulary_size]

    @on_large_stack
    def _render(self, messages: Any, variables: Mapping[str, Any]) -> str:
        return self._template.render(messages, variables)

    def _reply(self, prompt: list[int], options: Options, *, drops_space: bool) -> Reply:
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"there is no keyword {min(unknown)!r}. There are {', '.join(Options.__annotations__)}.")
        given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        room = self._room_after(prompt)
        limit = given.get("max_tokens", room + 1)
        require_number("max_tokens", limit, Integral, 0)
        names = {field.name for field in fields(Sampling)}
        sampling = Sampling(
            **{name: value for name, value in {**self._spec.sampling, **given}.items() if name in names}
        )
        self._checked_ids(sampling.logit_bias)
        stops, schema = _checked_stops(given.get("stop", ())), given.get("json_schema")
        piece = self.tokenizer.piece if self._spec.tokenizer or stops else lambda _: b""
        sampler = Sampler(sampling, prompt, None if schema is None else self._grammars.of_schema(schema))
        end_ids = () if given.get("ignore_eos") and schema is None else self._end_ids
        sequence, stream = (
            Sequence(prompt, sampler, min(limit, room), end_ids),
            TextStream(stops, drops_space=drops_space),
        )
        return Reply(self.scheduler, sequence, stream, piece, "max_tokens" if limit <= room else "context")

    def _encoded(self, prompt: str, *, adds_special: bool) -> list[int]:
        if self.tokenizer.surely_exceeds(prompt, self.context):
            raise self._too_long(f"{len(prompt):,} characters")
        return self.tokenizer.encode(prompt, adds_special=adds_special)

    def _too_long(self, amount: str) -> ContextError:
        return ContextError(f"the prompt has {amount}, but the context holds {self.context:,} tokens, reply included.")

    def _room_after(self, prompt: list[int]) -> int:
        if not prompt:
            raise InputError("the prompt is empty, and this model has no token to begin with. Give it some text.")
        if len(prompt) >= self.context:
            raise self._too_long(f"{len(prompt):,} tokens")
        if (token := max(prompt)) >= self.vocabulary_size:
            raise InputError(f"the prompt has the token {self.tokenizer.index.text(token)!r}, which the model lacks.")
        return self.context - len(prompt)

    def _checked_ids(self, ids: Any, count: int | None = None) -> list[int]:
        ids, count = ids.tolist() if hasattr(ids, "tolist") else ids, count or self.vocabulary_size
        if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
            raise InputError(f"token ids must be a list of integers, but this is of type {type(ids).__name__}.")
        ids = list(ids)
        for token in ids:
            if type(token) is not int or not 0 <= token < count:
                require_number("a token id", token, Integral, 0, count - 1)
        return list(map(int, ids))


def _checked_stops(stop: object) -> tuple[str, ...]:
    stops = tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
    if not all(isinstance(text, str) and text for text in stops):
        raise InputError(f"stop must be a string or a list of strings, none of them empty, but it is {stop!r:.80}.")
    return stops
