"""The requests of OpenAI's API that are served, and what each asks of a language model. Anything else is refused."""

from __future__ import annotations

import re
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec
from msgspec import Meta, Struct

from tensorkiln.errors import ContextError
from tensorkiln.language.model import LanguageModel, Options
from tensorkiln.language.reply import Reply
from tensorkiln.serve.limits import bad_request
from tensorkiln.serve.service import parsed

_SCHEMA_BYTES = 64 << 10

Count = Annotated[int, Meta(ge=1, lt=1 << 31)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]


class _Strict(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class JsonSchema(_Strict):
    """The schema is always enforced, and the model is not shown it."""

    name: str = ""
    description: str | None = None
    schema: dict[str, Any] = {}
    strict: bool | None = None


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    def schema(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise bad_request(
                "'json_schema' goes with the type 'json_schema', and no other.", parameter="response_format"
            )
        if self.json_schema is None:
            return {"type": "object"} if self.type == "json_object" else None
        if len(msgspec.json.encode(self.json_schema.schema)) > _SCHEMA_BYTES:
            raise bad_request(f"the schema is over the limit of {_SCHEMA_BYTES:,} bytes.", parameter="response_format")
        return self.json_schema.schema


class TextPart(_Strict):
    type: Literal["text"]
    text: str


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: str | None = None
    # A client may send back a reply's message as its library gave it.
    refusal: None = None
    audio: None = None
    function_call: None = None
    tool_calls: Annotated[list[Any], Meta(max_length=0)] | None = None
    annotations: Annotated[list[Any], Meta(max_length=0)] | None = None

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": msgspec.to_builtins(self.content), "name": self.name}


class Generation(_Strict, kw_only=True):
    """What the two kinds of request share."""

    #: Parameters that are not supported, with the values that ask for nothing. So does null, for any parameter.
    NEUTRAL: ClassVar[dict[str, tuple[object, ...]]] = {}

    model: str | None = None
    n: Count = 1
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: Count | None = None
    stop: str | Annotated[list[str], Meta(max_length=16)] | None = None
    seed: Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[int, float] | None = None
    response_format: ResponseFormat = msgspec.field(default_factory=ResponseFormat)
    #: It names the end user to the provider, and changes no reply.
    user: str | None = None
    # These four are not OpenAI's. vLLM spells them so.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = None

    @classmethod
    def of(cls, body: bytes) -> Self:
        given = parsed(body, dict[str, Any])
        given = {key: value for key, value in given.items() if value not in (None, *cls.NEUTRAL.get(key, ()))}
        for key in given:
            if key not in cls.__struct_fields__:
                message = f"the parameter {key!r:.80} is not supported."
                raise bad_request(message, parameter=key[:80], code="unsupported_parameter")
        try:
            asked = msgspec.convert(given, cls, str_keys=True)
        except msgspec.ValidationError as error:
            named = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"required field `(\w+)", str(error))
            raise bad_request(f"the request is not valid: {error!s:.500}.", parameter=named and named[1]) from None
        if asked.stream_options and not asked.stream:
            raise bad_request("'stream_options' needs 'stream' to be true.", parameter="stream_options")
        return asked

    @property
    def alternatives(self) -> int | None:
        """How many to list beside each token's log-probability. None if not even that is asked for."""
        raise NotImplementedError

    def prompts(self) -> list[Any]:
        raise NotImplementedError

    def start(self, model: LanguageModel, prompt: Any, options: Options) -> Reply:
        raise NotImplementedError

    def replies(self, model: LanguageModel) -> list[Reply]:
        """`n` for each prompt, each with a seed of its own."""
        options: Any = {name: getattr(self, name, None) for name in Options.__annotations__}
        options |= {"json_schema": self.response_format.schema(), "top_logprobs": self.alternatives}
        seeds = [None if self.seed is None else self.seed + (place << 64) for place in range(self.n)]
        return [self.start(model, prompt, options | {"seed": seed}) for prompt in self.prompts() for seed in seeds]


class ChatRequest(Generation, kw_only=True):
    NEUTRAL: ClassVar = {
        "tools": ([],),
        "functions": ([],),
        "tool_choice": ("none", "auto"),
        "function_call": ("none", "auto"),
        "parallel_tool_calls": (True, False),
        "modalities": (["text"],),
        "service_tier": ("auto", "default"),
        "store": (False,),
        "metadata": ({},),
    }

    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    #: vLLM's name for the template's variables.
    chat_template_kwargs: dict[str, bool | int | str] = {}

    def __post_init__(self) -> None:
        if self.top_logprobs and not self.logprobs:
            raise bad_request("'top_logprobs' needs 'logprobs' to be true.", parameter="top_logprobs")
        if self.max_completion_tokens and self.max_tokens not in (None, self.max_completion_tokens):
            raise bad_request("'max_tokens' and 'max_completion_tokens' disagree.", parameter="max_tokens")
        self.max_tokens = self.max_tokens or self.max_completion_tokens

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs or 0 if self.logprobs else None

    def prompts(self) -> list[Any]:
        return [self.messages]

    def start(self, model: LanguageModel, prompt: list[Message], options: Options) -> Reply:
        if len(prompt) > model.context:
            raise ContextError(f"there are {len(prompt):,} messages, but the context holds {model.context:,} tokens.")
        return model.chat([each.for_template() for each in prompt], variables=self.chat_template_kwargs, **options)


class CompletionRequest(Generation, kw_only=True):
    NEUTRAL: ClassVar = {"echo": (False,), "best_of": (1,), "suffix": ("",)}

    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=0, lt=1 << 31)] = 16
    logprobs: Annotated[int, Meta(ge=0, le=5)] | None = None

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    def prompts(self) -> list[Any]:
        return [self.prompt] if isinstance(self.prompt, str) or isinstance(self.prompt[0], int) else self.prompt

    def start(self, model: LanguageModel, prompt: Any, options: Options) -> Reply:
        return model.generate(prompt, **options)
