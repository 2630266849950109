"""Running an application on uvicorn."""

from __future__ import annotations

import asyncio
import socket
import sys
from collections.abc import Callable
from http import HTTPStatus

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tensorkiln.errors import InputError
from tensorkiln.serve.gate import is_loopback
from tensorkiln.serve.limits import HEAD_BYTES, Limits
from tensorkiln.settings import API_KEY_VARIABLE


def bound_socket(host: str, port: int, *, has_api_key: bool) -> socket.socket:
    """It does not listen yet, so that a port can be found taken before a model is loaded."""
    if not (is_loopback(host) or has_api_key):
        raise InputError(f"other machines could reach {host!r}, so it needs an API key. Set {API_KEY_VARIABLE}.")
    bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        # On Windows this option would let two servers share the port.
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, sys.platform != "win32")
        bound.bind((host, port))
    except (OSError, OverflowError, TypeError) as error:
        bound.close()
        raise InputError(f"cannot listen on {host}, port {port}: {error}. Choose another with --port.") from None
    return bound


def server_for(app: ASGIApp, limits: Limits, on_ready: Callable[[], None]) -> uvicorn.Server:
    """Its `run` goes on until SIGTERM or Ctrl-C, and then finishes the requests that are in flight."""

    class Protocol(_BoundedHeads):
        head_seconds = limits.wait_seconds

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            on_ready()

    config = uvicorn.Config(
        app,
        http=Protocol,
        ws="none",
        log_config=None,  # Its own would close every handler in the process.
        log_level="error",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_graceful_shutdown=round(2 * limits.wait_seconds + limits.run_seconds),
    )
    return Server(config)


class _BoundedHeads(HttpToolsProtocol):
    """uvicorn would gather a request's headers for ever, in time and in size."""

    head_seconds: float
    _head_bytes = 0
    #: Set while a head is awaited or arriving.
    _head_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_expecting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_timer:
            self._head_bytes += len(data)
            if self._head_bytes > HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE.phrase)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._expect_head()

    def on_headers_complete(self) -> None:
        self._stop_expecting()
        super().on_headers_complete()

    def _expect_head(self) -> None:
        if self._head_timer is None:
            self._head_bytes, self._head_timer = 0, self.loop.call_later(self.head_seconds, self.transport.close)

    def _stop_expecting(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None
