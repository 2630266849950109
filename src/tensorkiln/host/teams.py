"""How the thread pool divides its workers among callers, in native code. `host.pool` runs each team's jobs.

A caller holds a team for a whole call. Workers are its members, at the places 1 to `MEMBERS`: they join and leave in
stack order, so one compare-and-swap hands out a place, and a job of few tasks finds its places filled.

The pool's load counts the callers and the workers that are awake. A worker is woken only while that is under the
number of cores, and sleeps again once it is over. No job needs a worker, so a missed wake-up would cost only time.
"""

from __future__ import annotations

from collections.abc import Iterator

from tensorkiln.host.primitives import WordPointer, count, leave_if, now
from tensorkiln.host.shares import Ticket, is_empty
from tensorkiln.kernel import Builder, Function
from tensorkiln.runtime.abi import Field, PoolHeader, Team, Worker
from tensorkiln.targets import Target

#: `Team.STATE`. A caller that has left lingers in the load for a while, since it is likely to be back.
_FREE, _LINGERING, _HELD = range(3)
_LINGER_NANOSECONDS = 200_000
#: Waking a thread is a system call, so each thread wakes only this many at a time, which wake the next.
_FAN_OUT = 4


def teams_of(pool: WordPointer) -> Iterator[WordPointer]:
    cursor = pool.k.variable(pool.load(PoolHeader.TEAMS))
    with pool.k.repeat(lambda: cursor.get().differs(0)):
        team = WordPointer(cursor.get())
        cursor.set(team.load(Team.NEXT))
        yield team


def enter_function(target: Target) -> Function:
    """Gives a caller a team, or 0 if there are callers for every core.

    It is always the first that is free, so that callers who take turns count as one, and keep their workers.
    """
    k = Builder(target, "enter_pool")
    pool = WordPointer(k.parameter())
    for team in teams_of(pool):
        state = team.load(Team.STATE)
        with k.when(state.differs(_HELD)), k.when(team.swap(Team.STATE, state, _HELD)):
            with k.when(state.equals(_FREE)):
                pool.add(PoolHeader.LOAD, 1)
            team[Team.POOL] = pool.pointer.integer
            k.leave(team.pointer.integer)
    k.leave(0)
    return k.function


def give_back(team: WordPointer) -> None:
    pool = WordPointer(team[Team.POOL])
    team[Team.LEFT_AT] = now(pool, PoolHeader.CLOCK, team + Team.TIME)
    team.store(Team.STATE, _LINGERING)


def leave_pool(context: WordPointer) -> None:
    """At the end of a call, however it ended."""
    with context.k.when(context[Field.TEAM].differs(0)):
        give_back(WordPointer(context[Field.TEAM]))
        context[Field.TEAM] = 0


def vacancy_function(target: Target) -> Function:
    """Gives a team's next place, if chunks are waiting there, and otherwise 0."""
    k = Builder(target, "vacancy")
    team = WordPointer.parameter(k)
    place, ticket = team.load(Team.MEMBERS) + 1, Ticket.of(team)
    leave_if(place >= ticket.threads, 0)
    leave_if(is_empty(ticket.read_share(place)[1]), 0)
    k.leave(place)
    return k.function


def recruit_function(target: Target, vacancy: Function) -> Function:
    """Wake workers for a team's vacancies, as far as there are cores. `time` is two words to work in."""
    k = Builder(target, "recruit")
    pool, team, time = (WordPointer.parameter(k) for _ in range(3))
    woken = k.variable(0)
    for number in count(k, 1, pool.load(PoolHeader.THREADS)):
        place = k.call(vacancy, team.pointer)
        leave_if(place.equals(0) | woken.get().equals(_FAN_OUT))
        with k.when(pool.load(PoolHeader.LOAD) >= pool.load(PoolHeader.CORES)):
            _expire_callers(pool, time)
            leave_if(pool.load(PoolHeader.LOAD) >= pool.load(PoolHeader.CORES))
        worker = pool + (number * int(Worker.END) + int(PoolHeader.WORKERS))
        with k.when(worker.load(Worker.ASLEEP).differs(0)), k.when(worker.swap(Worker.ASLEEP, 1, 0)):
            with k.when(team.swap(Team.MEMBERS, place - 1, place)):
                pool.add(PoolHeader.LOAD, 1)
                worker[Worker.TEAM], worker[Worker.PLACE] = team.pointer.integer, place
                pool.call(PoolHeader.WAKE, worker[Worker.SEMAPHORE], 1)
                woken.set(woken.get() + 1)
            with k.otherwise():
                worker.store(Worker.ASLEEP, 1)
    return k.function


def _expire_callers(pool: WordPointer, time: WordPointer) -> None:
    k = pool.k
    for team in teams_of(pool):
        with k.when(team.load(Team.STATE).equals(_LINGERING)):
            away = abs(now(pool, PoolHeader.CLOCK, time) - team.load(Team.LEFT_AT))  # The clock may be set back.
            with k.when(away > _LINGER_NANOSECONDS), k.when(team.swap(Team.STATE, _LINGERING, _FREE)):
                pool.add(PoolHeader.LOAD, -1)


def sleep(worker: WordPointer, recruit: Function) -> None:
    """Until the worker has been given a place."""
    pool = WordPointer(worker[Worker.POOL])
    worker.store(Worker.ASLEEP, 1)
    # A job that began just now has found this worker neither in its team nor asleep.
    for team in teams_of(pool):
        worker.k.call(recruit, pool.pointer, team.pointer, (worker + Worker.TIME).pointer)
    pool.call(PoolHeader.WAIT, worker[Worker.SEMAPHORE], 1)


def rebalance_function(target: Target, vacancy: Function) -> Function:
    """Move a worker that is between jobs to a team that needs it more. Gives 0 if it has left them all, to sleep."""
    k = Builder(target, "rebalance")
    worker, is_idle, is_tired = WordPointer.parameter(k), k.parameter().differs(0), k.parameter().differs(0)
    pool, team, place = WordPointer(worker[Worker.POOL]), WordPointer(worker[Worker.TEAM]), worker[Worker.PLACE]

    def resign() -> None:
        leave_if(~team.swap(Team.MEMBERS, place, place - 1), 1)

    def retire() -> None:
        pool.add(PoolHeader.LOAD, -1)
        k.leave(0)

    cores = pool.load(PoolHeader.CORES)
    leave_if(cores.equals(0), 0)  # The pool is closing, and the members above this one may have ended.
    leave_if(team.load(Team.MEMBERS).differs(place), 1)
    with k.when(is_tired | (pool.load(PoolHeader.LOAD) > cores)):
        resign()
        retire()
    for other in teams_of(pool):
        with k.when(other.pointer.integer.differs(team.pointer.integer)):
            offered = k.call(vacancy, other.pointer)
            with k.when(offered.differs(0) & (is_idle | (offered < place))):
                resign()
                with k.when(other.swap(Team.MEMBERS, offered - 1, offered)):
                    worker[Worker.TEAM], worker[Worker.PLACE] = other.pointer.integer, offered
                    k.leave(1)
                retire()
    k.leave(1)
    return k.function
