"""One object for each distinct compound atom, so that polynomials can compare their factors by identity."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

if TYPE_CHECKING:
    from tensorkiln.sizes.polynomial import Atom, Size

_atoms: WeakValueDictionary[Hashable, Atom] = WeakValueDictionary()
_lock = threading.RLock()

#: For costly functions of sizes. A kernel asks the same questions many times, and so does the next layer's.
remembered = lru_cache(maxsize=4096, typed=True)


def _renew_lock() -> None:
    """A child would wait for ever on a lock that another thread held at the fork."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def intern(kind: Callable[..., Atom], *operands: Size, commutative: bool = False) -> Size:
    key = (kind, frozenset(operands) if commutative else operands)
    with _lock:
        atom = _atoms.get(key)
        if atom is None:
            atom = _atoms[key] = kind(*operands)
    return atom.size
