"""The thread pool's native code. `runtime.abi` lays out its memory.

A job's tasks are grouped into units, and each thread gets a run of them as its share: one word that holds the job's
generation, the run's end and its next unit. A thread takes units from the front of its own share. When that is empty it
makes the back half of another's its own, so it still goes in ascending order and others can steal from it in turn.

Only a thread that has claimed a unit reads the job, and the job cannot end before that unit does. So the caller never
waits for a worker that is late, asleep or missing, and such a worker can do no harm.
"""

from __future__ import annotations

from tensorkiln.dtypes import BOOL
from tensorkiln.host.words import Words, count, leave_if, now, until_cleared, use_default_floats
from tensorkiln.kernel import Builder, Function, Opcode, Value, lesser, where
from tensorkiln.runtime import abi
from tensorkiln.runtime.abi import Job, Pool, Seat
from tensorkiln.targets import Target

_END_SHIFT = 16
_GENERATION_SHIFT = 32
_MOST_UNITS = (1 << _END_SHIFT) - 1
_UNITS_IN_A_SHARE = 64

#: Waking a thread is a system call, so each thread wakes only this many, which wake the next.
_FAN_OUT = 4
_SPINS_BETWEEN_CLOCKS = 64
#: After this long a waiting thread offers its core to whatever else could run there.
_YIELD_AFTER_NANOSECONDS = 50_000
#: Long enough to bridge a serial dispatch, or the Python between two calls.
_SLEEP_AFTER_NANOSECONDS = 600_000


def pool_functions(target: Target) -> dict[str, Function]:
    take_part = _take_part(target)
    return {abi.POOL_SHARE: _share(target, take_part), abi.POOL_WORK: _work(target, take_part)}


def run_tasks(job: Words, thread: Value | int, first: Value | int, stop: Value) -> None:
    kernel, arguments = Words(job[Job.KERNEL]), Words(job[Job.ARGUMENTS])
    scratch = Words(job[Job.SCRATCH] + job[Job.SCRATCH_STRIDE] * thread)
    for task in count(job.k, first, stop):
        job.k.call(kernel.pointer.address, arguments.pointer, task, scratch.pointer)


def _share(target: Target, take_part: Function) -> Function:
    """Run a job to its end. If another caller has the pool, the cores are busy anyway, and this one works alone."""
    k = Builder(target, "share")
    pool, job = Words.parameter(k), Words.parameter(k)
    tasks, threads = job[Job.TASKS], job[Job.THREADS]
    with k.when(pool.shared(Pool.TAKEN).atomic("compare_exchange", 0, 1).differs(0)):
        job[Job.THREADS] = 1
        run_tasks(job, 0, 0, tasks)
        k.leave()

    grain = (tasks - 1) / lesser(threads * _UNITS_IN_A_SHARE, _MOST_UNITS) + 1
    units = (tasks - 1) / grain + 1
    job[Job.GRAIN] = grain
    generation = pool[Pool.GENERATION] + (1 << _GENERATION_SHIFT)
    pool[Pool.GENERATION] = generation
    pool[Pool.UNFINISHED] = units
    for turn in count(k, 0, threads):
        # From the last seat down, so that a thread's share is there before anyone comes to wake it.
        thread = threads - 1 - turn
        seat = _seat(pool, thread)
        seat[Seat.JOB], seat[Seat.THREADS] = job.pointer.integer, threads
        share = _pack(generation, units * thread / threads, units * (thread + 1) / threads)
        seat.shared(Seat.SHARE).atomic("store", share)

    k.call(take_part, pool.pointer, 0)
    patience = _Patience(pool, _seat(pool, 0))
    with k.repeat(lambda: _is_unfinished(pool)):
        patience.spin()
    pool.shared(Pool.TAKEN).atomic("store", 0)
    return k.function


def _work(target: Target, take_part: Function) -> Function:
    k = Builder(target, "work")
    seat = Words.parameter(k)
    pool, thread = Words(seat[Seat.POOL]), seat[Seat.NUMBER]
    use_default_floats(seat + Seat.FLOAT_MODE)
    seen = k.variable(0)

    def generation() -> Value:
        return _generation(seat.shared(Seat.SHARE).atomic("load"))

    with until_cleared(k):
        patience = _Patience(pool, seat)
        with k.repeat(lambda: generation().equals(seen.get())):
            with k.when(patience.spin() > _SLEEP_AFTER_NANOSECONDS):
                asleep = seat.shared(Seat.ASLEEP)
                asleep.atomic("store", 1)
                # Whoever clears the flag owes one wake-up, so with work at hand this thread tries to clear it first.
                must_wait = k.variable(True, BOOL)
                with k.when(generation().differs(seen.get())):
                    must_wait.set(asleep.atomic("exchange", 0).equals(0))
                with k.when(must_wait.get()):
                    pool.call(Pool.WAIT, seat[Seat.SEMAPHORE], 1)
        seen.set(generation())
        k.call(take_part, pool.pointer, thread)
    return k.function


def _take_part(target: Target) -> Function:
    k = Builder(target, "take_part")
    pool, thread = Words.parameter(k), k.parameter()
    threads = _seat(pool, thread)[Seat.THREADS]
    for other in count(k, thread * _FAN_OUT + 1, lesser((thread + 1) * _FAN_OUT + 1, threads)):
        seat = _seat(pool, other)
        asleep = seat.shared(Seat.ASLEEP)
        with k.when(asleep.atomic("load").differs(0)), k.when(asleep.atomic("exchange", 0).differs(0)):
            pool.call(Pool.WAKE, seat[Seat.SEMAPHORE], 1)

    steal = _steal(target)
    with until_cleared(k) as going:
        _run_own_share(pool, thread)
        going.set(k.call(steal, pool.pointer, thread, threads).differs(0))
    return k.function


def _run_own_share(pool: Words, thread: Value) -> None:
    k, seat = pool.k, _seat(pool, thread)
    done, started = k.variable(0), k.variable(0)
    with until_cleared(k) as going:
        share = seat.shared(Seat.SHARE).atomic("load")
        unit, end = _unpack(share)
        going.set(unit < end)
        with k.when(unit < end):
            with k.when(seat.shared(Seat.SHARE).atomic("compare_exchange", share, share + 1).equals(share)):
                job = Words(seat[Seat.JOB])
                with k.when(job[Job.BUSY].differs(0) & done.get().equals(0)):
                    started.set(now(pool, Pool.CLOCK, seat + Seat.TIME))
                grain = job[Job.GRAIN]
                run_tasks(job, thread, unit * grain, lesser((unit + 1) * grain, job[Job.TASKS]))
                done.set(done.get() + 1)

    with k.when(done.get() > 0):
        busy = Words(seat[Seat.JOB])[Job.BUSY]
        with k.when(busy.differs(0)):
            Words(busy)[thread] += now(pool, Pool.CLOCK, seat + Seat.TIME) - started.get()
        pool.shared(Pool.UNFINISHED).atomic("add", -done.get())


def _steal(target: Target) -> Function:
    """Refill a thread's share from another's. Gives 0 if there is nothing left to take."""
    k = Builder(target, "steal")
    pool, thread, threads = Words.parameter(k), k.parameter(), k.parameter()
    own = _seat(pool, thread).shared(Seat.SHARE)
    mine = own.atomic("load")
    first, end = _unpack(mine)
    leave_if(first < end, 0)  # The next job has begun.
    generation = _generation(mine)
    for turn in count(k, thread + 1, thread + threads):
        leave_if(~_is_unfinished(pool), 0)
        victim = _seat(pool, where(turn < threads, turn, turn - threads)).shared(Seat.SHARE)
        share = victim.atomic("load")
        first, end = _unpack(share)
        with k.when(_generation(share).equals(generation) & (first < end)):
            middle = (first + end) >> 1
            with k.when(victim.atomic("compare_exchange", share, _pack(generation, first, middle)).equals(share)):
                own.atomic("store", _pack(generation, middle, end))
            k.leave(1)
    k.leave(0)
    return k.function


class _Patience:
    """The body of a spin loop. It reads the clock only once the wait has proved not to be short."""

    def __init__(self, pool: Words, seat: Words) -> None:
        self._pool, self._seat = pool, seat
        self._spins, self._since = pool.k.variable(0), pool.k.variable(0)

    def spin(self) -> Value:
        """Wait a moment. Gives the nanoseconds waited so far now and then, and otherwise 0."""
        k, pool = self._pool.k, self._pool
        k.effect(Opcode.PAUSE, None)
        spins = self._spins.get() + 1
        self._spins.set(spins)
        waited = k.variable(0)
        with k.when((spins % _SPINS_BETWEEN_CLOCKS).equals(0)):
            time = now(pool, Pool.CLOCK, self._seat + Seat.TIME)
            self._since.set(where(spins.equals(_SPINS_BETWEEN_CLOCKS), time, self._since.get()))
            waited.set(abs(time - self._since.get()))  # The clock may be set back.
            with k.when(waited.get() > _YIELD_AFTER_NANOSECONDS):
                pool.call(Pool.YIELD)
        return waited.get()


def _seat(pool: Words, thread: Value | int) -> Words:
    return pool + (thread * int(Seat.END) + int(Pool.SEATS))


def _is_unfinished(pool: Words) -> Value:
    return pool.shared(Pool.UNFINISHED).atomic("load").differs(0)


def _pack(generation: Value, first: Value, end: Value) -> Value:
    return generation | end << _END_SHIFT | first


def _unpack(share: Value) -> tuple[Value, Value]:
    return share & _MOST_UNITS, share >> _END_SHIFT & _MOST_UNITS


def _generation(share: Value) -> Value:
    return share & -(1 << _GENERATION_SHIFT)
