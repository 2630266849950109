"""What the runners of one model share. It has one for each specialisation."""

from __future__ import annotations

import itertools
import weakref
from contextlib import suppress
from typing import Protocol

from tensorkiln.runtime.abi import Field
from tensorkiln.runtime.context import Context
from tensorkiln.runtime.randomness import RandomState


class Member(Protocol):
    def age_idle_contexts(self, calls: int) -> None: ...


class RunnerGroup:
    """Contexts refer to it, so it keeps no runner alive."""

    def __init__(self) -> None:
        self.random = RandomState()
        self._members: weakref.WeakValueDictionary[int, Member] = weakref.WeakValueDictionary()
        self._count = itertools.count()
        self._waiting: list[weakref.ref[Context]] = []

    def add(self, member: Member, context: Context) -> None:
        """Have a new context's calls age the others. As long as it is the only one, its calls are spared that."""
        self._members[id(member)] = member
        self._waiting.append(weakref.ref(context))
        if next(self._count):
            with suppress(IndexError):
                while True:
                    if (each := self._waiting.pop()()) and not each.words[Field.AGE_OTHERS]:
                        each.serve(Field.AGE_OTHERS, self.age)

    def age(self, calls: int) -> int:
        """One context has had so many calls, for which those that are idle were not needed."""
        for reference in self._members.valuerefs():
            if member := reference():
                member.age_idle_contexts(calls)
        return 1
