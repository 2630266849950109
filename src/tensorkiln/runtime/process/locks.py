"""A lock that a child of `fork` finds free, and an attribute that is made once under it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from tensorkiln.runtime import system

_Value = TypeVar("_Value")

_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


class Lock:
    """Re-entrant. The thread that held it at a fork does not exist in the child, and would never let go."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def run_if_free(self, function: Callable[[], object]) -> bool:
        """Calls the function under the lock, unless another thread holds that."""
        lock = self._lock
        try:
            if is_free := lock.acquire(blocking=False):
                function()
        finally:
            # A KeyboardInterrupt may come before `is_free` is set, but the lock knows its owner.
            try:  # noqa: SIM105 (`suppress` runs Python, in which one could come too.)
                lock.release()
            except RuntimeError:
                pass
        return is_free

    if TYPE_CHECKING:

        def __enter__(self) -> None: ...

        def __exit__(self, *_: object) -> None: ...

    else:
        # No Python runs in either, so a KeyboardInterrupt cannot leave the lock held.
        __enter__ = property(attrgetter("_lock.__enter__"))
        __exit__ = property(attrgetter("_lock.__exit__"))


class made_once(Generic[_Value]):  # noqa: N801
    """`cached_property`, under its owner's `_lock`. Python 3.11's has one lock for a whole class, and later none."""

    def __init__(self, make: Callable[[Any], _Value]) -> None:
        self._make, self._name = make, make.__name__

    def __get__(self, owner: Any, _: type | None = None) -> _Value:
        if owner is None:
            return self  # type: ignore[return-value]
        with owner._lock:
            if self._name not in vars(owner):
                setattr(owner, self._name, self._make(owner))
            value: _Value = vars(owner)[self._name]
            return value


def _free_all() -> None:
    for lock in _locks:
        lock._lock = threading.RLock()


system.around_fork(in_child=_free_all)
