"""Fork safety. A child has only the thread that forked, so it must inherit no lock that another one held.

Python does not see to that for imports: a child that needs a module which another thread was importing waits for ever.
Most of Tensorkiln is imported on first use, so a fork first lets those imports finish.
"""

from __future__ import annotations

import _imp
import logging  # noqa: F401 (Its hook must be older than ours, and so run later: imports need the lock that it takes.)
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cached_property
from types import FrameType

#: An import may itself be waiting for the thread that forks.
_TIMEOUT_SECONDS = 30
_RETRY_SECONDS = 0.002
_PACKAGE = __name__.partition(".")[0]

_locks: list[threading.RLock] = []
_repairs: list[Callable[[], object]] = []
_fork = threading.local()


def hold_at_fork(lock: threading.RLock) -> None:
    """Has each fork wait for this lock. Its holder must need none that other libraries take at a fork."""
    _locks.append(lock)


def in_child(repair: Callable[[], object]) -> None:
    """Has this called in the child after each fork."""
    _repairs.append(repair)


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == _PACKAGE


def _modules_on_stack(frame: FrameType | None) -> Iterator[str]:
    while frame:
        yield str(frame.f_globals.get("__name__"))
        frame = frame.f_back


def _calls_of_other_threads() -> list[list[str]]:
    """For each that is inside Tensorkiln, the modules of its frames from the outermost of ours inwards."""
    calls = []
    for thread, frame in sys._current_frames().items():
        modules = list(_modules_on_stack(frame))
        while modules and not _is_ours(modules[-1]):
            modules.pop()
        if modules and thread != threading.get_ident():
            calls.append(modules)
    return calls


def _before() -> None:
    _fork.is_mid_call = bool(_calls_of_other_threads())
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while True:
        # All or none, since other threads take these in any order: a finaliser can run anywhere.
        with ExitStack() as held:
            are_imports_settled = not _fork.is_mid_call or time.monotonic() > deadline or _hold_imports(held)
            if are_imports_settled and all(_hold(lock, held) for lock in _locks):
                _fork.held = held.pop_all()
                return
        time.sleep(_RETRY_SECONDS)


def _hold_imports(held: ExitStack) -> bool:
    """Keeps imports from beginning, and says whether Tensorkiln has none under way."""
    _imp.acquire_lock()
    held.callback(_imp.release_lock)
    return not any("importlib._bootstrap" in modules for modules in _calls_of_other_threads())


def _hold(lock: threading.RLock, held: ExitStack) -> bool:
    if is_held := lock.acquire(timeout=_RETRY_SECONDS):
        held.callback(lock.release)
    return is_held


def _in_parent() -> None:
    if held := vars(_fork).get("held"):
        held.close()


def _in_child() -> None:
    _in_parent()
    if sys.version_info < (3, 12) and vars(_fork).get("is_mid_call"):
        _free_cached_properties()
    for repair in _repairs:
        repair()


def _free_cached_properties() -> None:
    """Before Python 3.12 each has one lock for all instances."""
    modules = [module for name, module in sys.modules.items() if _is_ours(name) and module]
    for owner in {value for module in modules for value in vars(module).values() if issubclass(type(value), type)}:
        for attribute in vars(owner).values():
            if type(attribute) is cached_property:
                vars(attribute)["lock"] = threading.RLock()


if sys.platform != "win32":
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
