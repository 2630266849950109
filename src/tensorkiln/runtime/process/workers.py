"""A pool of worker processes, for native code that cannot be interrupted and that aborts when memory runs out.

`multiprocessing` will not do: it imports the user's `__main__` again, and refuses to start from a daemonic process.

One thread supervises each process, since Windows cannot wait on several pipes. A caller shares only C queues and locks
with those threads, so a KeyboardInterrupt at any instruction leaves the pool in order.
"""

from __future__ import annotations

import _thread
import atexit
import errno
import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from types import BuiltinFunctionType
from typing import Any

from tensorkiln.errors import Error
from tensorkiln.runtime.process import forks, worker_main
from tensorkiln.runtime.process.threads import POLL_SECONDS, start_thread

#: A worker that has had no request for this long ends, which gives its memory back.
IDLE_SECONDS = 5.0

_EXIT_SECONDS = 1.0
_SUPERVISOR_STACK_BYTES = 512 << 10
_LAST_LINES = 8
_NO_MEMORY = re.compile(r"out of memory|bad_alloc|MemoryError|allocate memory|failed to map|start new thread", re.I)

_pools: list[WorkerPool] = []
_workers: set[_Worker] = set()
# Held at a fork, so that the child knows of every pipe that it has to close.
_lock = threading.RLock()


class WorkerError(Error):
    """A worker process died."""


class NoWorkersError(WorkerError):
    """This process cannot start others: it embeds Python, is frozen, or runs in a sandbox or under gevent."""


class _Worker:
    """One process, which answers one request at a time."""

    def __init__(self, purpose: str, arguments: Sequence[str]) -> None:
        self._purpose, self._is_ready = purpose, False
        with _lock:
            try:
                self._process: Any = subprocess.Popen(
                    [sys.executable, "-S", "-P", worker_main.__file__, *arguments],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
                    # Windows would not let the user delete a folder that is a worker's current one.
                    cwd=Path(sys.executable).parent,
                    # Out of reach of the terminal's Ctrl-C, and with no console window.
                    process_group=0,
                    creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
                )
            except OSError as error:
                kind = MemoryError if error.errno == errno.ENOMEM else NoWorkersError
                raise kind(f"the process that {purpose} cannot be started: {error}") from error
            _workers.add(self)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, arguments: tuple[object, ...]) -> Any:
        try:
            # What it prints as it starts is read first. Both pipes could fill otherwise.
            if not self._is_ready:
                worker_main.receive(self._process.stdout)
                self._is_ready = True
            with suppress(OSError):  # It has died, and what it printed says why.
                worker_main.send(self._process.stdin, arguments)
            return worker_main.receive(self._process.stdout)[0]
        except EOFError as printed:
            raise self._cause_of_death(self._process.wait(), str(printed)) from None

    def kill(self) -> None:
        self._process.kill()

    def end(self) -> None:
        """By closing its input, if that will do: a supervisor such as gunicorn reports every child that is killed."""
        if not self._is_ready:
            self.kill()
        self._close_pipes()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self.kill()
        self._process.wait()

    def disown(self) -> None:
        """In a forked child. A pipe left open here would keep the worker alive after its parent."""
        self._close_pipes()
        self._process.returncode = 0

    def _close_pipes(self) -> None:
        with _lock:
            _workers.discard(self)
            # After a fork, the buffers' own locks may be held by threads that are gone.
            self._process.stdin.raw.close()
            self._process.stdout.raw.close()

    def _cause_of_death(self, status: int, printed: str) -> Exception:
        how = f"was ended by signal {-status}" if status < 0 else f"ended with status {status}"
        last_lines = "".join(f"\n  {line[:200]}" for line in printed.strip().splitlines()[-_LAST_LINES:])
        what = f"the process that {self._purpose} {how}.{last_lines}\n"
        if _NO_MEMORY.search(printed):
            return MemoryError(f"{what}It ran out of memory. Free some, or raise the limit (`ulimit -v`).")
        return WorkerError(f"{what}If it was killed, the system may be out of memory. If not, please report this.")


class _Job:
    def __init__(self, arguments: tuple[object, ...], finished: SimpleQueue[_Job]) -> None:
        self.arguments, self.finished = arguments, finished
        self.result: Any = None
        self.error: Exception | None = None
        self.is_cancelled = False
        self._worker: _Worker | None = None

    def run_on(self, worker: _Worker) -> None:
        self._worker = worker
        try:
            if not self.is_cancelled:
                self.result = worker.call(self.arguments)
        finally:
            self._worker = None

    def cancel(self) -> None:
        self.is_cancelled = True
        if worker := self._worker:
            worker.kill()


class WorkerPool:
    """Calls one function in other processes, which start on demand and are reused."""

    def __init__(self, purpose: str, file: str, function: str, folders: Sequence[str]) -> None:
        """Beside the standard library, the function's file can import only what is in `folders`."""
        self._new_worker = partial(_Worker, purpose, [file, function, *(str(Path(x).absolute()) for x in folders)])
        self._forget_workers()
        _pools.append(self)

    def prestart(self, workers: int) -> None:
        """Has that many get ready in the background. If they cannot, waiting for a result will say why."""
        with suppress(NoWorkersError, MemoryError):
            self._grow(workers)

    def map(self, requests: Iterable[tuple[object, ...]], workers: int) -> list[Any]:
        """The function's result for each tuple of arguments. Work begins while later ones are still being made."""
        with closing(Batch(self)) as batch:
            self.prestart(workers)
            for arguments in requests:
                batch.submit(arguments)
            return batch.results()

    def stop(self) -> None:
        """Ends the workers, once they have answered the requests so far. Later requests start new ones."""
        self.retire()
        self.join()

    def retire(self, prestarted: int = 0) -> None:
        """`stop` with no wait, also for so many workers that may not have begun yet."""
        with _lock:
            for _ in range(max(len(self._supervisors), prestarted)):
                self._jobs.put(None)

    def join(self) -> None:
        with _lock:
            supervisors = list(self._supervisors)
        for retired in supervisors:
            with suppress(Empty):
                retired.get(timeout=2 * _EXIT_SECONDS)

    def enqueue(self, job: _Job) -> None:
        self._jobs.put(job)

    def wait(self, finished: SimpleQueue[_Job]) -> _Job:
        while True:
            # The last worker may have retired just as the request came.
            if finished.empty():
                self._grow(1)
            with suppress(Empty):
                return finished.get(timeout=POLL_SECONDS)

    def _grow(self, workers: int) -> None:
        if len(self._supervisors) >= workers:
            return
        if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.lower().startswith("python"):
            raise NoWorkersError(f"{sys.executable!r} is no Python interpreter")
        # A greenlet runs only while its own thread waits, so one caller's could leave another's request unanswered.
        if not isinstance(_thread.start_new_thread, BuiltinFunctionType):
            raise NoWorkersError("threads have been patched into greenlets")
        try:
            for _ in range(workers - len(self._supervisors)):
                start_thread(partial(self._supervise, workers), _SUPERVISOR_STACK_BYTES)
        except RuntimeError as error:
            raise NoWorkersError(str(error)) from error

    def _supervise(self, workers: int) -> None:
        """Hands jobs to one worker, and replaces it if it dies."""
        retired: SimpleQueue[None] = SimpleQueue()
        with _lock:
            if len(self._supervisors) >= workers:
                return
            self._supervisors.add(retired)
        worker = None
        try:
            with suppress(Exception):  # The first job tries again, and takes the error to its caller.
                worker = self._new_worker()
            while job := self._next_job():
                worker = self._serve(job, worker)
        finally:
            if worker:
                worker.end()
            self._supervisors.discard(retired)
            retired.put(None)

    def _next_job(self) -> _Job | None:
        with suppress(Empty):
            while job := self._jobs.get(timeout=IDLE_SECONDS):
                if not job.is_cancelled:
                    return job
        return None

    def _serve(self, job: _Job, worker: _Worker | None) -> _Worker | None:
        """Gives the worker for the next job."""
        try:
            if worker and not worker.is_alive:
                worker.end()
                worker = None
            job.run_on(worker := worker or self._new_worker())
        except Exception as error:
            job.error = error
        # Half a message may be left in a pipe, or a kill be on its way.
        if worker and (job.error or job.is_cancelled):
            worker.end()
            worker = None
        job.finished.put(job)
        return worker

    def _forget_workers(self) -> None:
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        #: For each thread, where it says that it has retired.
        self._supervisors: set[SimpleQueue[None]] = set()


class Batch:
    """One caller's requests, which are served while it does other work."""

    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self._jobs: list[_Job] = []
        self._finished: SimpleQueue[_Job] = SimpleQueue()
        self._answered = 0

    def submit(self, arguments: tuple[object, ...]) -> None:
        self._jobs.append(_Job(arguments, self._finished))
        self._pool.enqueue(self._jobs[-1])

    def results(self) -> list[Any]:
        """Waits for all the requests so far. After an error the batch can only be closed."""
        while self._answered < len(self._jobs):
            if error := self._pool.wait(self._finished).error:
                raise error
            self._answered += 1
        return [job.result for job in self._jobs]

    def close(self) -> None:
        """Kills the processes that still work on these requests, as after an error or a KeyboardInterrupt."""
        for job in self._jobs:
            job.cancel()


@atexit.register
def stop_all() -> None:
    for pool in _pools:
        pool.stop()


def _disown_all() -> None:
    for worker in list(_workers):
        worker.disown()
    for pool in _pools:
        pool._forget_workers()


forks.hold_at_fork(_lock)
forks.in_child(_disown_all)
