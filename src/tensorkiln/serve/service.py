"""What the application asks of a protocol, and what protocols share."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Sequence
from http import HTTPStatus
from typing import Protocol, TypeVar

import msgspec
import orjson
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from tensorkiln.serve.limits import RefusalError, bad_request

Result = TypeVar("Result")


class Service(Protocol):
    """One model behind one protocol. Once it is constructed, its first request is fast."""

    #: A sentence for whoever starts the server: what is served where, and whether it is batched.
    summary: str

    def routes(self) -> Sequence[Route]: ...

    def describe(self, refusal: RefusalError) -> object:
        """The JSON of an error."""

    def close(self) -> None:
        """Called when no request is left."""


def json_response(document: object, status: HTTPStatus = HTTPStatus.OK) -> Response:
    return Response(orjson.dumps(document), status, media_type="application/json")


def body_of(request: Request) -> bytes:
    """The gate has read it, within the limits."""
    body: bytes = request.scope["body"]
    return body


def parsed(text: bytes | memoryview, schema: type[Result]) -> Result:
    try:
        return msgspec.json.decode(text, type=schema)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise bad_request(f"the request is not valid: {error}.") from None


async def while_connected(request: Request, work: Awaitable[Result]) -> Result:
    """Cancels the work if the client goes away."""
    doing, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    leaving.add_done_callback(lambda _: doing.cancel())
    try:
        return await doing
    except asyncio.CancelledError:
        if leaving.done():
            raise ClientDisconnect from None
        raise
    finally:
        leaving.cancel()
