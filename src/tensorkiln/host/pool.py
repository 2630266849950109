"""The work-stealing thread pool, in native code. Idle workers spin-wait, yield, and then sleep.

A job's tasks are grouped into chunks, and each thread gets a run of them as its share: one word that holds the job's
generation, the run's end and its next chunk. A thread takes chunks from the front of its own share. When that is empty
it steals the back half of another's, so it still goes in ascending order and others can steal from it in turn.

Only a thread that has claimed a chunk reads the job, and the job cannot end before that chunk does. So the caller never
waits for a worker that is late, asleep or missing, and such a worker can do no harm.
"""

from __future__ import annotations

from tensorkiln.dtypes import BOOL
from tensorkiln.host.primitives import WordPointer, count, do_while, leave_if, now, use_default_floats
from tensorkiln.kernel import Builder, Function, Opcode, Value, lesser, where
from tensorkiln.runtime import abi
from tensorkiln.runtime.abi import Job, PoolHeader, Worker
from tensorkiln.targets import Target

_END_SHIFT = 16
_GENERATION_SHIFT = 32
_MAX_CHUNKS = (1 << _END_SHIFT) - 1
_CHUNKS_IN_A_SHARE = 64

#: Waking a thread is a system call, so each thread wakes only this many, which wake the next.
_FAN_OUT = 4
_SPINS_BETWEEN_CLOCKS = 64
#: After this long a waiting thread offers its core to whatever else could run there.
_YIELD_AFTER_NANOSECONDS = 50_000
#: Long enough to bridge a serial dispatch, or the Python between two calls.
_SLEEP_AFTER_NANOSECONDS = 600_000


def pool_functions(target: Target) -> dict[str, Function]:
    join_job = _join_job(target)
    return {abi.POOL_SHARE: _share(target, join_job), abi.POOL_WORK: _work(target, join_job)}


def run_tasks(job: WordPointer, thread: Value | int, first: Value | int, stop: Value) -> None:
    kernel, arguments = WordPointer(job[Job.KERNEL]), WordPointer(job[Job.ARGUMENTS])
    scratch = WordPointer(job[Job.SCRATCH] + job[Job.SCRATCH_STRIDE] * thread)
    for task in count(job.k, first, stop):
        job.k.call(kernel.pointer.address, arguments.pointer, task, scratch.pointer)


def _share(target: Target, join_job: Function) -> Function:
    """Run a job to its end. If another caller has the pool, the cores are busy anyway, and this one works alone."""
    k = Builder(target, "share")
    pool, job = WordPointer.parameter(k), WordPointer.parameter(k)
    tasks, threads = job[Job.TASKS], job[Job.THREADS]
    with k.when(pool.shared(PoolHeader.TAKEN).atomic("compare_exchange", 0, 1).differs(0)):
        job[Job.THREADS] = 1
        run_tasks(job, 0, 0, tasks)
        k.leave()

    grain = (tasks - 1) / lesser(threads * _CHUNKS_IN_A_SHARE, _MAX_CHUNKS) + 1
    chunks = (tasks - 1) / grain + 1
    job[Job.GRAIN] = grain
    generation = pool[PoolHeader.GENERATION] + (1 << _GENERATION_SHIFT)
    pool[PoolHeader.GENERATION] = generation
    pool[PoolHeader.UNFINISHED] = chunks
    for step in count(k, 0, threads):
        # From the last worker down, so that a thread's share is there before anyone comes to wake it.
        thread = threads - 1 - step
        worker = _worker(pool, thread)
        worker[Worker.JOB], worker[Worker.THREADS] = job.pointer.integer, threads
        share = _pack(generation, chunks * thread / threads, chunks * (thread + 1) / threads)
        worker.shared(Worker.SHARE).atomic("store", share)

    k.call(join_job, pool.pointer, 0)
    wait = _SpinWait(pool, _worker(pool, 0))
    with k.repeat(lambda: _is_unfinished(pool)):
        wait.spin()
    pool.shared(PoolHeader.TAKEN).atomic("store", 0)
    return k.function


def _work(target: Target, join_job: Function) -> Function:
    k = Builder(target, "work")
    worker = WordPointer.parameter(k)
    pool, thread = WordPointer(worker[Worker.POOL]), worker[Worker.NUMBER]
    use_default_floats(worker + Worker.FLOAT_MODE)
    seen = k.variable(0)

    def generation() -> Value:
        return _generation(worker.shared(Worker.SHARE).atomic("load"))

    with do_while(k):
        wait = _SpinWait(pool, worker)
        with k.repeat(lambda: generation().equals(seen.get())):
            with k.when(wait.spin() > _SLEEP_AFTER_NANOSECONDS):
                asleep = worker.shared(Worker.ASLEEP)
                asleep.atomic("store", 1)
                # Whoever clears the flag owes one wake-up, so with work at hand this thread tries to clear it first.
                must_wait = k.variable(True, BOOL)
                with k.when(generation().differs(seen.get())):
                    must_wait.set(asleep.atomic("exchange", 0).equals(0))
                with k.when(must_wait.get()):
                    pool.call(PoolHeader.WAIT, worker[Worker.SEMAPHORE], 1)
        seen.set(generation())
        k.call(join_job, pool.pointer, thread)
    return k.function


def _join_job(target: Target) -> Function:
    k = Builder(target, "join_job")
    pool, thread = WordPointer.parameter(k), k.parameter()
    threads = _worker(pool, thread)[Worker.THREADS]
    for other in count(k, thread * _FAN_OUT + 1, lesser((thread + 1) * _FAN_OUT + 1, threads)):
        worker = _worker(pool, other)
        asleep = worker.shared(Worker.ASLEEP)
        with k.when(asleep.atomic("load").differs(0)), k.when(asleep.atomic("exchange", 0).differs(0)):
            pool.call(PoolHeader.WAKE, worker[Worker.SEMAPHORE], 1)

    steal = _steal(target)
    with do_while(k) as again:
        _run_own_share(pool, thread)
        again.set(k.call(steal, pool.pointer, thread, threads).differs(0))
    return k.function


def _run_own_share(pool: WordPointer, thread: Value) -> None:
    k, worker = pool.k, _worker(pool, thread)
    done, started = k.variable(0), k.variable(0)
    with do_while(k) as again:
        share = worker.shared(Worker.SHARE).atomic("load")
        chunk, end = _unpack(share)
        again.set(chunk < end)
        with k.when(chunk < end):
            with k.when(worker.shared(Worker.SHARE).atomic("compare_exchange", share, share + 1).equals(share)):
                job = WordPointer(worker[Worker.JOB])
                with k.when(job[Job.BUSY].differs(0) & done.get().equals(0)):
                    started.set(now(pool, PoolHeader.CLOCK, worker + Worker.TIME))
                grain = job[Job.GRAIN]
                run_tasks(job, thread, chunk * grain, lesser((chunk + 1) * grain, job[Job.TASKS]))
                done.set(done.get() + 1)

    with k.when(done.get() > 0):
        busy = WordPointer(worker[Worker.JOB])[Job.BUSY]
        with k.when(busy.differs(0)):
            WordPointer(busy)[thread] += now(pool, PoolHeader.CLOCK, worker + Worker.TIME) - started.get()
        pool.shared(PoolHeader.UNFINISHED).atomic("add", -done.get())


def _steal(target: Target) -> Function:
    """Refill a thread's share from another's. Gives 0 if there is nothing left to take."""
    k = Builder(target, "steal")
    pool, thread, threads = WordPointer.parameter(k), k.parameter(), k.parameter()
    own = _worker(pool, thread).shared(Worker.SHARE)
    mine = own.atomic("load")
    first, end = _unpack(mine)
    leave_if(first < end, 0)  # The next job has begun.
    generation = _generation(mine)
    for other in count(k, thread + 1, thread + threads):
        leave_if(~_is_unfinished(pool), 0)
        victim = _worker(pool, where(other < threads, other, other - threads)).shared(Worker.SHARE)
        share = victim.atomic("load")
        first, end = _unpack(share)
        with k.when(_generation(share).equals(generation) & (first < end)):
            middle = (first + end) >> 1
            with k.when(victim.atomic("compare_exchange", share, _pack(generation, first, middle)).equals(share)):
                own.atomic("store", _pack(generation, middle, end))
            k.leave(1)
    k.leave(0)
    return k.function


class _SpinWait:
    """The body of a spin-wait. It reads the clock only once the wait has proved not to be short."""

    def __init__(self, pool: WordPointer, worker: WordPointer) -> None:
        self._pool, self._worker = pool, worker
        self._spins, self._since = pool.k.variable(0), pool.k.variable(0)

    def spin(self) -> Value:
        """Wait a moment. Gives the nanoseconds waited so far now and then, and otherwise 0."""
        k, pool = self._pool.k, self._pool
        k.effect(Opcode.PAUSE, None)
        spins = self._spins.get() + 1
        self._spins.set(spins)
        waited = k.variable(0)
        with k.when((spins % _SPINS_BETWEEN_CLOCKS).equals(0)):
            time = now(pool, PoolHeader.CLOCK, self._worker + Worker.TIME)
            self._since.set(where(spins.equals(_SPINS_BETWEEN_CLOCKS), time, self._since.get()))
            waited.set(abs(time - self._since.get()))  # The clock may be set back.
            with k.when(waited.get() > _YIELD_AFTER_NANOSECONDS):
                pool.call(PoolHeader.YIELD)
        return waited.get()


def _worker(pool: WordPointer, thread: Value | int) -> WordPointer:
    return pool + (thread * int(Worker.END) + int(PoolHeader.WORKERS))


def _is_unfinished(pool: WordPointer) -> Value:
    return pool.shared(PoolHeader.UNFINISHED).atomic("load").differs(0)


def _pack(generation: Value, first: Value, end: Value) -> Value:
    return generation | end << _END_SHIFT | first


def _unpack(share: Value) -> tuple[Value, Value]:
    return share & _MAX_CHUNKS, share >> _END_SHIFT & _MAX_CHUNKS


def _generation(share: Value) -> Value:
    return share & -(1 << _GENERATION_SHIFT)
