"""The server's limits, and the refusal of a request."""

from __future__ import annotations

from dataclasses import dataclass
from http import HTTPStatus

from tensorkiln.errors import InputError

#: All the bodies that are held at one time may add up to this many of the largest.
BODIES_HELD = 8
#: Of a request's line and headers together.
HEAD_BYTES = 64 << 10


@dataclass(frozen=True)
class Limits:
    """What a server takes on.

    Attributes:
        body_bytes: Of one request, after any decompression. More gets 413.
        requests: How many may be in the server at once, arriving, waiting or running. One more gets 429.
        wait_seconds: How long a request may wait for its turn, which then gets 429, or take to arrive, which gets 408.
        run_seconds: How long one call of a tensor model may run. It is then cancelled, and gets 413.
        batch: How many rows of a tensor model, or how many chats, run together.
    """

    body_bytes: int = 32 << 20
    requests: int = 128
    wait_seconds: float = 30
    run_seconds: float = 300
    batch: int = 16

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if not isinstance(limit, int | float) or not limit > 0:
                raise InputError(f"the limit '{name}' must be a number above 0, but it is {limit!r}.")


class RefusalError(Exception):
    """Ends a request with this status. The message goes to the client alone, so it may quote the request."""

    def __init__(
        self, status: HTTPStatus, message: str, *, parameter: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.parameter, self.code = status, message, parameter, code


def bad_request(message: str, *, parameter: str | None = None, code: str | None = None) -> RefusalError:
    return RefusalError(HTTPStatus.BAD_REQUEST, message, parameter=parameter, code=code)


def waited_too_long(limits: Limits) -> RefusalError:
    message = f"the request waited {limits.wait_seconds:g} s for its turn, which is the limit. Try again later."
    return RefusalError(HTTPStatus.TOO_MANY_REQUESTS, message)
