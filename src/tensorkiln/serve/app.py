"""The ASGI application: a service's routes, with health checks and metrics, behind the gate."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from tensorkiln.api.model import Model
from tensorkiln.errors import InputError
from tensorkiln.language.model import LanguageModel
from tensorkiln.serve.gate import HEALTH_CHECKS, Gate
from tensorkiln.serve.limits import Limits
from tensorkiln.serve.metrics import Metrics
from tensorkiln.serve.open_inference import OpenInference
from tensorkiln.serve.openai import OpenAI
from tensorkiln.serve.service import Service, json_response


class Application:
    def __init__(self, service: Service, limits: Limits, metrics: Metrics, api_key: str | None) -> None:
        self.service, self.limits = service, limits

        async def health(request: Request) -> Response:
            return json_response({"live": True, "ready": True})

        async def report(request: Request) -> Response:
            return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

        async def not_found(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "http":
                raise HTTPException(404)

        @asynccontextmanager
        async def lifespan(_: object) -> AsyncIterator[None]:
            yield
            service.close()

        routes = [*service.routes(), *(Route(path, health) for path in HEALTH_CHECKS), Route("/metrics", report)]
        router = Router(routes, redirect_slashes=False, default=not_found, lifespan=lifespan)
        self._gate = Gate(router, service, limits, metrics, api_key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A router that sees no application answers its own errors, in plain text.
        scope["app"] = self
        await self._gate(scope, receive, send)


def application(
    model: Model | LanguageModel, name: str, *, api_key: str | None = None, limits: Limits | None = None
) -> Application:
    """Gives an ASGI application that serves the model, after warming it up.

    Args:
        model: From `kiln.compile` or `kiln.load`, to speak the Open Inference Protocol; or from
            `kiln.language_model`, to speak OpenAI's API.
        name: What clients call the model.
        api_key: What clients must send as a bearer token. With none, they must address the server as `localhost`.
        limits: None takes the defaults.
    """
    if api_key is not None and not (api_key and api_key.isascii() and api_key.isprintable() and " " not in api_key):
        raise InputError("an API key must be some visible ASCII characters, with no spaces.")
    if not name or "/" in name:
        raise InputError(f"a model's name is part of a URL, so it cannot be {name!r}.")
    limits, metrics = limits or Limits(), Metrics()
    if isinstance(model, LanguageModel):
        return Application(OpenAI(model, name, limits, metrics), limits, metrics, api_key)
    return Application(OpenInference.of(model, name, limits, metrics), limits, metrics, api_key)
