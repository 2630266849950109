"""The words through which a team divides a job: its ticket, and a work-stealing range for each place.

A job's tasks are grouped into chunks, and each place has a run of them as its share. The caller publishes only the
ticket, with one store however large the team. A share's word that still has an earlier job's generation stands for the
even share of this one, which its owner and any thief work out alike.
"""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.host.primitives import WordPointer
from tensorkiln.kernel import Value
from tensorkiln.runtime.abi import Place, Team

#: A word is a generation and two numbers: a ticket's threads and chunks, or a share's end and first chunk.
_MIDDLE_SHIFT = 16
_GENERATION_SHIFT = 32
MAX_CHUNKS = (1 << _MIDDLE_SHIFT) - 1


@dataclass(frozen=True)
class Ticket:
    """A job of a team, which may have ended by now."""

    team: WordPointer
    word: Value

    @staticmethod
    def of(team: WordPointer) -> Ticket:
        return Ticket(team, team.load(Team.TICKET))

    @property
    def threads(self) -> Value:
        return unpack(self.word)[1]

    @property
    def chunks(self) -> Value:
        return unpack(self.word)[0]

    def publish_next(self, threads: Value, chunks: Value) -> Ticket:
        word = self.pack(chunks, threads) + (1 << _GENERATION_SHIFT)
        self.team.store(Team.TICKET, word)
        return Ticket(self.team, word)

    def pack(self, first: Value | int, end: Value | int) -> Value:
        """A word of this job's generation."""
        return self.word & -(1 << _GENERATION_SHIFT) | self.team.k.value(end) << _MIDDLE_SHIFT | first

    def owns(self, word: Value) -> Value:
        return ((word ^ self.word) >> _GENERATION_SHIFT).equals(0)

    def place(self, number: Value | int) -> WordPointer:
        return self.team + (number * int(Place.END) + int(Team.PLACES))

    def read_share(self, number: Value) -> tuple[Value, Value]:
        """The word that a place holds, and the share of this job that it stands for."""
        k = self.team.k
        held = self.place(number).load(Place.SHARE)
        share = k.variable(held)
        with k.when(~self.owns(held)):
            share.set(self.pack(0, 0))
            # The word is an earlier job's, and not a later one's, if the ticket has not changed by now.
            with k.when(self.team.load(Team.TICKET).equals(self.word)), k.confined():
                share.set(self.pack(self.chunks * number / self.threads, self.chunks * (number + 1) / self.threads))
        return held, share.get()


def unpack(word: Value) -> tuple[Value, Value]:
    return word & MAX_CHUNKS, word >> _MIDDLE_SHIFT & MAX_CHUNKS


def is_empty(share: Value) -> Value:
    first, end = unpack(share)
    return first >= end
