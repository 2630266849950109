"""Dynamic batching: one thread runs the model, and joins the requests that have come to wait meanwhile.

Nothing is held back to fill a batch, so a lone client waits only for its own call.
"""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from itertools import accumulate, pairwise

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.runtime.failures import OutOfMemoryError
from tensorkiln.serve.limits import Limits, RefusalError, bad_request, waited_too_long
from tensorkiln.serve.metrics import Metrics

Tensors = Mapping[str, Array]
Shapes = tuple[tuple[int, ...], ...]
#: Takes the inputs, and a function to call now and then, which ends the run by raising.
Run = Callable[[Tensors, Callable[[], None]], Tensors]

_MAX_KNOWN_SHAPES = 4096


@dataclass(eq=False)
class _Job:
    feeds: Tensors
    shapes: Shapes
    answer: asyncio.Future[Tensors]
    since: float = field(default_factory=time.perf_counter)

    @property
    def rows(self) -> int:
        return self.shapes[0][0]


class _AbandonedError(Exception):
    """Nobody waits for the call any more."""


class Batcher:
    """`may_join` promises that, for inputs of these shapes, each row of the outputs follows from its own alone."""

    def __init__(self, run: Run, limits: Limits, metrics: Metrics, may_join: Callable[[Shapes], bool]) -> None:
        self._run, self._limits, self._metrics, self._may_join = run, limits, metrics, may_join
        self._waiting: dict[_Job, None] = {}
        self._changed, self._is_closed = threading.Condition(), False
        #: Those that have run alone. A batch could pass a check of sizes that one of its parts would fail.
        self._joinable: set[Shapes] = set()
        self._thread = threading.Thread(target=self._work, name="tensorkiln-batcher", daemon=True)
        self._thread.start()

    def submit(self, feeds: Tensors) -> asyncio.Future[Tensors]:
        """The feeds are in the model's order. Cancelling the future frees its place."""
        loop = asyncio.get_running_loop()
        job = _Job(feeds, tuple(array.shape for array in feeds.values()), loop.create_future())

        def expire() -> None:
            if self._withdraw(job) and not job.answer.done():
                job.answer.set_exception(waited_too_long(self._limits))

        def forget(_: object) -> None:
            timer.cancel()
            self._withdraw(job)

        with self._changed:
            self._waiting[job] = None
            self._changed.notify()
        timer = loop.call_later(self._limits.wait_seconds, expire)
        job.answer.add_done_callback(forget)
        return job.answer

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _withdraw(self, job: _Job) -> bool:
        with self._changed:
            return self._waiting.pop(job, False) is None

    def _work(self) -> None:
        while batch := self._next_batch():
            start = time.perf_counter()
            self._answer(batch)
            for job in batch:
                self._metrics.wait_seconds.observe(start - job.since)
            del batch, job  # An idle server keeps no request.

    def _next_batch(self) -> list[_Job]:
        """The oldest request, and those that differ from it only in their rows. Nothing, once closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_closed)
            jobs = list(self._waiting)
            batch = jobs[:1]
            if len(jobs) > 1 and jobs[0].shapes in self._joinable:
                room, rest = self._limits.batch - jobs[0].rows, [shape[1:] for shape in jobs[0].shapes]
                for job in jobs[1:]:
                    if job.shapes in self._joinable and job.rows <= room and [x[1:] for x in job.shapes] == rest:
                        batch.append(job)
                        room -= job.rows
            for job in batch:
                del self._waiting[job]
            return batch

    def _answer(self, batch: Sequence[_Job]) -> None:
        try:
            answers: Sequence[Tensors | Exception] = self._call(batch)
        except _AbandonedError:
            return
        except Exception as error:
            if len(batch) > 1:  # One bad request must fail alone.
                for job in batch:
                    self._answer([job])
                return
            answers = [_as_refusal(error)]
        with suppress(RuntimeError):  # The event loop has closed.
            batch[0].answer.get_loop().call_soon_threadsafe(_deliver, batch, answers)

    def _call(self, batch: Sequence[_Job]) -> list[Tensors]:
        first, deadline = batch[0], time.perf_counter() + self._limits.run_seconds

        def check() -> None:
            if all(job.answer.cancelled() for job in batch):
                raise _AbandonedError
            if time.perf_counter() > deadline:
                message = f"the call ran for {self._limits.run_seconds:g} s, which is the limit. Send less at a time."
                raise RefusalError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)

        check()
        if len(batch) == 1:
            outputs = self._run(first.feeds, check)
            if is_joinable := first.shapes in self._joinable or self._may_join(first.shapes):
                if len(self._joinable) >= _MAX_KNOWN_SHAPES:
                    self._joinable.clear()
                self._joinable.add(first.shapes)
            self._metrics.batch_rows.observe(first.rows if is_joinable else 1)
            return [outputs]
        outputs = self._run({name: np.concatenate([job.feeds[name] for job in batch]) for name in first.feeds}, check)
        cuts = list(accumulate((job.rows for job in batch), initial=0))
        self._metrics.batch_rows.observe(cuts[-1])
        return [{name: array[start:stop] for name, array in outputs.items()} for start, stop in pairwise(cuts)]


def _as_refusal(error: Exception) -> Exception:
    if isinstance(error, OutOfMemoryError | MemoryError):
        return RefusalError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"there is not enough memory: {error}")
    return bad_request(str(error)) if isinstance(error, InputError) else error


def _deliver(batch: Sequence[_Job], answers: Sequence[Tensors | Exception]) -> None:
    for job, answer in zip(batch, answers, strict=True):
        if job.answer.done():
            continue
        if isinstance(answer, Exception):
            job.answer.set_exception(answer)
        else:
            job.answer.set_result(answer)
