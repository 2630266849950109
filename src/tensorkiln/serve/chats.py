"""A language model's continuous batch, from the event loop: replies wait for a place, and steps run in a thread."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from prometheus_client import Counter

from tensorkiln.language.model import LanguageModel
from tensorkiln.language.reply import Reply
from tensorkiln.serve.limits import Limits, waited_too_long
from tensorkiln.serve.metrics import Metrics

#: A client can tell how much of its prompt was reused, and token by token that would spell out another's prompt.
_PREFIX_BLOCK = 64


class Chats:
    def __init__(self, model: LanguageModel, limits: Limits, metrics: Metrics) -> None:
        self._scheduler, self._limits, self._metrics = model.scheduler, limits, metrics
        self._scheduler.prefix_block = _PREFIX_BLOCK
        self.places = min(limits.batch, model.max_batch)
        self._free, self._turn = asyncio.Semaphore(self.places), asyncio.Lock()
        #: The replies that have a place, each with the event that tells its request of news.
        self._running: dict[Reply, asyncio.Event] = {}
        self._thread = ThreadPoolExecutor(1, "tensorkiln-steps")
        self._driver: asyncio.Task[None] | None = None
        self._tokens = Counter(
            "kiln_tokens", "The tokens of replies that have ended.", ["kind"], registry=metrics.registry
        )

    @asynccontextmanager
    async def joined(self, replies: Sequence[Reply]) -> AsyncIterator[asyncio.Event]:
        """Runs these meanwhile. The event is set whenever one of them gains tokens or ends."""
        news, start = asyncio.Event(), time.perf_counter()
        try:
            try:
                # In turn, so that a request with several replies is not overtaken between them.
                async with asyncio.timeout(self._limits.wait_seconds), self._turn:
                    for reply in replies:
                        await self._free.acquire()
                        self._running[reply] = news
                        if self._driver is None or self._driver.done():
                            self._driver = asyncio.create_task(self._drive())
            except TimeoutError:
                raise waited_too_long(self._limits) from None
            self._metrics.wait_seconds.observe(time.perf_counter() - start)
            yield news
        finally:
            for reply in replies:
                self._leave(reply)

    def close(self) -> None:
        self._thread.shutdown()

    async def _drive(self) -> None:
        while True:
            for reply, news in list(self._running.items()):
                if reply.poll():
                    news.set()
                if reply.finish_reason:
                    self._leave(reply)
            if not self._running:
                return
            self._metrics.batch_rows.observe(len(self._running))
            await asyncio.get_running_loop().run_in_executor(self._thread, self._scheduler.step)

    def _leave(self, reply: Reply) -> None:
        reply.close()
        if self._running.pop(reply, None):
            self._free.release()
            self._tokens.labels("prompt").inc(len(reply.prompt_ids))
            self._tokens.labels("cached").inc(reply.cached_tokens)
            self._tokens.labels("generated").inc(len(reply.tokens))
