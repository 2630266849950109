"""The work-stealing thread pool, in native code. Idle workers spin-wait, yield, and then sleep.

Each caller runs its jobs with a team (`host.teams`), and each of the team's places has a share of a job's chunks
(`host.shares`). A thread takes chunks from the front of its own share. When that is empty it steals the back half of
another's, so it still goes in ascending order and others can steal from it in turn. Each place counts the chunks that
it has finished, and only the caller adds them up, so no word is written by every thread.

Only a thread that has claimed a chunk reads the job, and the job cannot end before that chunk does. So the caller never
waits for a worker that is late, asleep or missing, and such a worker can do no harm.
"""

from __future__ import annotations

from tensorkiln.dtypes import BOOL
from tensorkiln.host import teams
from tensorkiln.host.primitives import WordPointer, count, do_while, now, use_default_floats
from tensorkiln.host.shares import MAX_CHUNKS, Ticket, is_empty, unpack
from tensorkiln.kernel import INDEX, Builder, Function, Opcode, Value, lesser, where
from tensorkiln.runtime import abi
from tensorkiln.runtime.abi import Job, Place, PoolHeader, Team, Worker
from tensorkiln.targets import Target

#: `(pool)`: gives a team, or 0.
ENTER = "kiln_pool_enter"
#: `(team or 0, job)`: runs a job to its end.
RUN_JOB = "kiln_pool_run_job"

_CHUNKS_IN_A_SHARE = 64
_SPINS_BETWEEN_CLOCKS = 64
#: After this long a waiting worker goes to any team that has work for it.
_MOVE_AFTER_NANOSECONDS = 5_000
#: After this long a waiting thread offers its core to whatever else could run there.
_YIELD_AFTER_NANOSECONDS = 50_000
#: Long enough to bridge a serial dispatch, or the Python between two calls.
_SLEEP_AFTER_NANOSECONDS = 600_000


def pool_functions(target: Target) -> dict[str, Function]:
    vacancy = teams.vacancy_function(target)
    recruit = teams.recruit_function(target, vacancy)
    join_job = _join_job(target, recruit)
    return {
        ENTER: teams.enter_function(target),
        RUN_JOB: _run_job(target, join_job),
        abi.POOL_SHARE: _share(target),
        abi.POOL_WORK: _work(target, join_job, recruit, teams.rebalance_function(target, vacancy)),
    }


def _run_tasks(job: WordPointer, thread: Value | int, first: Value | int, stop: Value) -> None:
    kernel, arguments = WordPointer(job[Job.KERNEL]), WordPointer(job[Job.ARGUMENTS])
    scratch = WordPointer(job[Job.SCRATCH] + job[Job.SCRATCH_STRIDE] * thread)
    for task in count(job.k, first, stop):
        job.k.call(kernel.pointer.address, arguments.pointer, task, scratch.pointer)


def _share(target: Target) -> Function:
    """For the code of earlier revisions, which knows no teams: it holds one for a single job."""
    k = Builder(target, "share")
    pool, job = WordPointer.parameter(k), WordPointer.parameter(k)
    team = k.call(ENTER, pool.pointer.integer, result=INDEX)
    k.call(RUN_JOB, team, job.pointer)
    with k.when(team.differs(0)):
        teams.give_back(WordPointer(team))
    return k.function


def _run_job(target: Target, join_job: Function) -> Function:
    k = Builder(target, "run_job")
    address, job = k.parameter(), WordPointer.parameter(k)
    team, tasks, threads = WordPointer(address), job[Job.TASKS], job[Job.THREADS]
    with k.when(address.equals(0) | threads.equals(1)):
        job[Job.THREADS] = 1
        _run_tasks(job, 0, 0, tasks)
        k.leave()

    job[Job.GRAIN] = grain = (tasks - 1) / lesser(threads * _CHUNKS_IN_A_SHARE, MAX_CHUNKS) + 1
    chunks = (tasks - 1) / grain + 1
    team[Team.JOB], team[Team.ARGUMENTS] = job.pointer.integer, job[Job.ARGUMENTS]
    ticket, pool = Ticket.of(team).publish_next(threads, chunks), WordPointer(team[Team.POOL])
    k.call(join_job, pool.pointer, team.pointer, ticket.word, 0)

    def is_unfinished() -> Value:
        left = k.variable(chunks)
        for place in count(k, 0, threads):
            left.set(left.get() - _finished_at(ticket, place))
        return left.get().differs(0)

    wait = _SpinWait(pool, team + Team.TIME)
    with k.repeat(is_unfinished):
        wait.spin()
    return k.function


def _work(target: Target, join_job: Function, recruit: Function, rebalance: Function) -> Function:
    k = Builder(target, "work")
    worker = WordPointer.parameter(k)
    pool = WordPointer(worker[Worker.POOL])
    use_default_floats(worker + Worker.FLOAT_MODE)
    with do_while(k):
        teams.sleep(worker, recruit)
        wait, seen = _SpinWait(pool, worker + Worker.TIME), k.variable(0)
        with do_while(k) as is_member:
            address, place = worker[Worker.TEAM], worker[Worker.PLACE]
            ticket = Ticket.of(team := WordPointer(address))
            waited, is_due = k.variable(0), k.variable(True, BOOL)
            with k.when(ticket.word.differs(seen.get()) & (place < ticket.threads)):
                seen.set(ticket.word)
                # These misses then overlap with that of the claim, which must come before any read.
                for word in (Team.JOB, Team.ARGUMENTS):
                    WordPointer(team.load(word)).pointer.prefetch(0, 1)
                k.call(join_job, pool.pointer, team.pointer, ticket.word, place)
                wait.restart()
            with k.otherwise():
                waited.set(wait.spin())
                is_due.set(waited.get() > 0)
            with k.when(is_due.get()):
                moods = (waited.get() > limit for limit in (_MOVE_AFTER_NANOSECONDS, _SLEEP_AFTER_NANOSECONDS))
                is_member.set(k.call(rebalance, worker.pointer, *(x.to(place.dtype) for x in moods)).differs(0))
                seen.set(where(worker[Worker.TEAM].equals(address), seen.get(), 0))
    return k.function


def _join_job(target: Target, recruit: Function) -> Function:
    """Run chunks at one place, until there are none left to take."""
    k = Builder(target, "join_job")
    pool, ticket, place = WordPointer.parameter(k), Ticket(WordPointer.parameter(k), k.parameter()), k.parameter()
    with do_while(k) as again:
        _run_own_share(pool, ticket, place, recruit)
        again.set(k.call(_steal(target), ticket.team.pointer, ticket.word, place).differs(0))
    return k.function


def _run_own_share(pool: WordPointer, ticket: Ticket, place: Value, recruit: Function) -> None:
    k, team, own = pool.k, ticket.team, ticket.place(place)
    done, started = k.variable(0), k.variable(0)
    with do_while(k) as again:
        held, share = ticket.read_share(place)
        again.set(~is_empty(share))
        with k.when(again.get()):
            # Before each chunk, so that a core which falls free joins a long job.
            with k.when(team.load(Team.MEMBERS) + 1 < ticket.threads):
                k.call(recruit, pool.pointer, team.pointer, (own + Place.TIME).pointer)
            with k.when(own.swap(Place.SHARE, held, share + 1)):
                job, (chunk, _) = WordPointer(team[Team.JOB]), unpack(share)
                with k.when(job[Job.BUSY].differs(0) & done.get().equals(0)):
                    started.set(now(pool, PoolHeader.CLOCK, own + Place.TIME))
                grain = job[Job.GRAIN]
                _run_tasks(job, place, chunk * grain, lesser((chunk + 1) * grain, job[Job.TASKS]))
                done.set(done.get() + 1)

    with k.when(done.get() > 0):
        busy = WordPointer(team[Team.JOB])[Job.BUSY]
        with k.when(busy.differs(0)):
            WordPointer(busy)[place] += now(pool, PoolHeader.CLOCK, own + Place.TIME) - started.get()
        # Another worker may have had this place earlier in the job.
        own.store(Place.FINISHED, ticket.pack(_finished_at(ticket, place) + done.get(), 0))


def _steal(target: Target) -> Function:
    """Refill a place's share from another's. Gives 0 if there is nothing left to take."""
    k = Builder(target, "steal")
    ticket, place = Ticket(WordPointer.parameter(k), k.parameter()), k.parameter()
    for step in count(k, place + 1, place + ticket.threads):
        victim = where(step < ticket.threads, step, step - ticket.threads)
        held, share = ticket.read_share(victim)
        with k.when(~is_empty(share)):
            first, end = unpack(share)
            middle = (first + end) >> 1
            with k.when(ticket.place(victim).swap(Place.SHARE, held, ticket.pack(first, middle))):
                ticket.place(place).store(Place.SHARE, ticket.pack(middle, end))
            k.leave(1)
    k.leave(0)
    return k.function


def _finished_at(ticket: Ticket, place: Value) -> Value:
    word = ticket.place(place).load(Place.FINISHED)
    return where(ticket.owns(word), unpack(word)[0], 0)


class _SpinWait:
    """The body of a spin-wait. It reads the clock only once the wait has proved not to be short."""

    def __init__(self, pool: WordPointer, time: WordPointer) -> None:
        self._pool, self._time = pool, time
        self._spins, self._since = pool.k.variable(0), pool.k.variable(0)

    def restart(self) -> None:
        self._spins.set(0)

    def spin(self) -> Value:
        """Wait a moment. Gives the nanoseconds waited so far now and then, and otherwise 0."""
        k, pool = self._pool.k, self._pool
        k.effect(Opcode.PAUSE, None)
        spins = self._spins.get() + 1
        self._spins.set(spins)
        waited = k.variable(0)
        with k.when((spins % _SPINS_BETWEEN_CLOCKS).equals(0)):
            time = now(pool, PoolHeader.CLOCK, self._time)
            self._since.set(where(spins.equals(_SPINS_BETWEEN_CLOCKS), time, self._since.get()))
            waited.set(abs(time - self._since.get()))  # The clock may be set back.
            with k.when(waited.get() > _YIELD_AFTER_NANOSECONDS):
                pool.call(PoolHeader.YIELD)
        return waited.get()
