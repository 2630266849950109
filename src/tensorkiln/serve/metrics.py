"""Prometheus metrics. No label's value comes from a client."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_ROWS = (1, 2, 4, 8, 16, 32, 64, 128)


class Metrics:
    """A service may add its own to the `registry`."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("kiln_requests", "Requests that have ended.", ["status"], registry=registry)
        self.in_flight = Gauge("kiln_requests_in_flight", "Requests that arrive, wait or run.", registry=registry)
        self.request_seconds = Histogram(
            "kiln_request_seconds", "From an admitted request's head to its end.", buckets=_SECONDS, registry=registry
        )
        self.wait_seconds = Histogram(
            "kiln_wait_seconds", "How long requests have waited for their turn.", buckets=_SECONDS, registry=registry
        )
        self.batch_rows = Histogram(
            "kiln_batch_rows", "The rows or chats in each call of the model.", buckets=_ROWS, registry=registry
        )
