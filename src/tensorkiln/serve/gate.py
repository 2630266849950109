"""Admission control, as ASGI middleware: who may call, how much they may send, and how many at once."""

from __future__ import annotations

import asyncio
import hmac
import ipaddress
import logging
import time
import traceback
import zlib
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensorkiln.serve.limits import BODIES_HELD, Limits, RefusalError, bad_request
from tensorkiln.serve.metrics import Metrics
from tensorkiln.serve.service import Service, json_response

#: These tell nothing of the model, and an orchestrator calls them with no key, by any name.
HEALTH_CHECKS = ("/v2/health/live", "/v2/health/ready")
#: nginx's status for a client that has gone. Only the metrics see it.
_CLIENT_CLOSED = 499
_EXTRA_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "1"},
    HTTPStatus.REQUEST_TIMEOUT: {"Connection": "close"},
}
#: For zlib: the largest window, behind a header of either kind.
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32

Headers = Mapping[bytes, bytes]

_log = logging.getLogger(__name__)


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


class Gate:
    """A request that passes has its whole body in `scope["body"]`."""

    def __init__(self, app: ASGIApp, service: Service, limits: Limits, metrics: Metrics, api_key: str | None) -> None:
        self._app, self._service, self._limits, self._metrics = app, service, limits, metrics
        self._api_key = api_key and api_key.encode()
        self._requests = self._bytes = 0
        metrics.in_flight.set_function(lambda: self._requests)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        status = None

        async def send_noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._admit(scope, receive, send_noting_status)
        except ClientDisconnect:
            status = _CLIENT_CLOSED
        except Exception as error:
            refusal = as_refusal(error)
            if status is None:
                response = json_response(self._service.describe(refusal), status := refusal.status)
                response.headers.update(_EXTRA_HEADERS.get(status, getattr(error, "headers", None) or {}))
                await response(scope, receive, send)
        self._metrics.requests.labels(int(status or _CLIENT_CLOSED)).inc()

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, limits = dict(scope["headers"]), self._limits
        self._check_caller(headers, scope["path"].removeprefix(scope.get("root_path", "")))
        # Health checks and metrics must get through when the server is full.
        if scope["method"] != "POST":
            await self._app(scope, receive, send)
            return
        if self._requests >= limits.requests:
            raise _busy(f"{limits.requests:,} requests")
        self._requests += 1
        start, scope["held"] = time.perf_counter(), 0
        try:
            scope["body"] = await self._read(scope, headers, receive)
            await self._app(scope, receive, send)
        finally:
            self._requests -= 1
            self._bytes -= scope["held"]
            scope["body"] = b""
            self._metrics.request_seconds.observe(time.perf_counter() - start)

    def _check_caller(self, headers: Headers, path: str) -> None:
        # The server has no pages, so any page's origin is another one.
        if b"origin" in headers or headers.get(b"sec-fetch-site", b"none") != b"none":
            raise RefusalError(HTTPStatus.FORBIDDEN, "web pages may not call this server.")
        if path in HEALTH_CHECKS:
            return
        if self._api_key:
            scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(key.strip(), self._api_key):
                message = "the API key is missing or wrong. Send the header 'Authorization: Bearer KEY'."
                raise RefusalError(HTTPStatus.UNAUTHORIZED, message, code="invalid_api_key")
        elif not is_loopback(_host_in(headers)):  # A page can point a name of its own at loopback: DNS rebinding.
            raise RefusalError(HTTPStatus.FORBIDDEN, "a server with no API key answers only to the name 'localhost'.")

    async def _read(self, scope: Scope, headers: Headers, receive: Receive) -> bytes:
        limits, encoding = self._limits, headers.get(b"content-encoding", b"identity")
        if encoding not in (b"identity", b"gzip", b"deflate"):
            raise RefusalError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "a body may be compressed only by gzip or deflate.")
        self._check_size(int(headers.get(b"content-length", 0)))
        inflater, chunks, has_more = None if encoding == b"identity" else zlib.decompressobj(_GZIP_OR_ZLIB), [], True
        try:
            async with asyncio.timeout(limits.wait_seconds):
                while has_more:
                    if (message := await receive())["type"] == "http.disconnect":
                        raise ClientDisconnect
                    chunk, has_more = message.get("body", b""), message.get("more_body", False)
                    chunks.append(inflater.decompress(chunk, limits.body_bytes + 1) if inflater else chunk)
                    self._hold(scope, max(len(chunk), len(chunks[-1])))
        except TimeoutError:
            late = f"the body did not arrive within {limits.wait_seconds:g} s."
            raise RefusalError(HTTPStatus.REQUEST_TIMEOUT, late) from None
        except zlib.error as error:
            raise bad_request(f"the body cannot be decompressed: {error}.") from None
        return b"".join(chunks)

    def _hold(self, scope: Scope, count: int) -> None:
        scope["held"] += count
        self._bytes += count
        self._check_size(scope["held"])
        if self._bytes > (most := BODIES_HELD * self._limits.body_bytes):
            raise _busy(f"{most:,} bytes of requests")

    def _check_size(self, count: int) -> None:
        if count > (most := self._limits.body_bytes):
            raise RefusalError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"the body is over the limit of {most:,} bytes.")


def _host_in(headers: Headers) -> str:
    with suppress(ValueError):
        return urlsplit("//" + headers.get(b"host", b"").decode()).hostname or ""
    return ""


def _busy(amount: str) -> RefusalError:
    return RefusalError(HTTPStatus.TOO_MANY_REQUESTS, f"the server holds {amount}, its limit. Try again later.")


def as_refusal(error: Exception) -> RefusalError:
    if isinstance(error, RefusalError):
        return error
    if isinstance(error, HTTPException):
        return RefusalError(HTTPStatus(error.status_code), f"{error.detail.lower()}.")
    # An exception's message may quote a prompt, so only its type and its place are logged.
    _log.error("A request failed with %s:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return RefusalError(HTTPStatus.INTERNAL_SERVER_ERROR, "the server failed. Its log says where.")
