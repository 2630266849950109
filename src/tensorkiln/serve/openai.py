"""OpenAI's API for a language model: chat completions, completions and models, with server-sent events."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus

import orjson
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from tensorkiln.errors import ContextError, Error, InputError, ModelError, UnsupportedError
from tensorkiln.language.model import LanguageModel
from tensorkiln.serve.chats import Chats
from tensorkiln.serve.gate import as_refusal
from tensorkiln.serve.limits import Limits, RefusalError, bad_request
from tensorkiln.serve.metrics import Metrics
from tensorkiln.serve.openai_requests import ChatRequest, CompletionRequest, Generation
from tensorkiln.serve.openai_responses import ChatCompletion, Completion, Json
from tensorkiln.serve.service import body_of, json_response, while_connected

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_ERROR_TYPES = {HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error", HTTPStatus.INTERNAL_SERVER_ERROR: "server_error"}
#: More than the tokens of a short prompt, so that the kernels for long ones are run too.
_WARM_UP_TOKENS = 32


class OpenAI:
    def __init__(self, model: LanguageModel, name: str, limits: Limits, metrics: Metrics) -> None:
        self._model, self._name, self._limits = model, name, limits
        self._card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "tensorkiln"}
        _warm_up(model)
        self._chats = Chats(model, limits, metrics)
        self.summary = (
            f"OpenAI's API is under /v1, with the model '{name}': {self._chats.places} chats at once, of up to "
            f"{model.context:,} tokens each."
        )

    def routes(self) -> list[Route]:
        return [
            Route("/v1/chat/completions", partial(self._complete, ChatRequest, ChatCompletion), methods=["POST"]),
            Route("/v1/completions", partial(self._complete, CompletionRequest, Completion), methods=["POST"]),
            Route("/v1/models", self._list_models),
            Route("/v1/models/{name:path}", self._show_model),
        ]

    def describe(self, refusal: RefusalError) -> Json:
        kind = _ERROR_TYPES.get(refusal.status, "invalid_request_error")
        return {"error": {"message": refusal.message, "type": kind, "param": refusal.parameter, "code": refusal.code}}

    def close(self) -> None:
        self._chats.close()

    async def _list_models(self, request: Request) -> ASGIApp:
        return json_response({"object": "list", "data": [self._card]})

    async def _show_model(self, request: Request) -> ASGIApp:
        self._check_model(request.path_params["name"])
        return json_response(self._card)

    async def _complete(self, schema: type[Generation], kind: type[Completion], request: Request) -> ASGIApp:
        asked = schema.of(body_of(request))
        self._check_model(asked.model)
        if (count := asked.n * len(asked.prompts())) > self._chats.places:
            message = f"the request asks for {count:,} replies, but at most {self._chats.places} run at once."
            raise bad_request(message, parameter="n")
        # A template, a long prompt or a schema may take a while.
        with _refusing(InputError, ModelError, UnsupportedError):
            replies = await asyncio.to_thread(asked.replies, self._model)
        completion = kind(asked, replies, self._name, self._model.tokenizer.piece)
        if not asked.stream:
            return json_response(await while_connected(request, self._finish(completion)))

        async def stream(scope: Scope, receive: Receive, send: Send) -> None:
            await while_connected(request, self._stream(completion, send))

        return stream

    async def _finish(self, completion: Completion) -> Json:
        async with self._chats.joined(completion.replies) as news:
            with _refusing(InputError):
                while not completion.is_finished:
                    await news.wait()
                    news.clear()
        return completion.whole()

    async def _stream(self, completion: Completion, send: Send) -> None:
        async def write(chunks: Iterable[Json], ending: bytes = b"", *, is_last: bool = False) -> None:
            body = b"".join(b"data: %s\n\n" % orjson.dumps(chunk) for chunk in chunks) + ending
            try:
                async with asyncio.timeout(self._limits.wait_seconds):
                    await send({"type": "http.response.body", "body": body, "more_body": not is_last})
            except (TimeoutError, OSError):  # It has stopped reading.
                raise ClientDisconnect from None

        # Nothing is sent until there is a place, so that a wait that is too long can still have its status.
        async with self._chats.joined(completion.replies) as news:
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await write(completion.opening())
            is_finished = False
            while not is_finished:
                await news.wait()
                news.clear()
                try:
                    with _refusing(InputError):
                        is_finished = completion.is_finished
                except Exception as error:
                    await write([self.describe(as_refusal(error))], is_last=True)
                    return
                await write(completion.news(), b"data: [DONE]\n\n" * is_finished, is_last=is_finished)

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self._name):
            message = f"the only model here is '{self._name}'."
            raise RefusalError(HTTPStatus.NOT_FOUND, message, parameter="model", code="model_not_found")


@contextmanager
def _refusing(*faults: type[Error]) -> Iterator[None]:
    """These errors are the request's fault."""
    try:
        yield
    except faults as error:
        code = "context_length_exceeded" if isinstance(error, ContextError) else None
        raise bad_request(str(error), code=code) from None
    except MemoryError:
        raise RefusalError(
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "there is not enough memory for this request."
        ) from None


def _warm_up(model: LanguageModel) -> None:
    """Pages the weights in, and loads what is otherwise loaded on first use. A model with no tokeniser is refused."""
    model.tokenize("a")
    prompt = [0] * min(_WARM_UP_TOKENS, model.context - 1)
    list(model.generate(prompt, max_tokens=2, ignore_eos=True))
    with suppress(UnsupportedError):
        model.generate(prompt, json_schema={})
    with suppress(InputError):
        model.chat([{"role": "user", "content": "a"}])
