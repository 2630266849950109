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
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property
from types import FrameType

#: An import may itself be waiting for the thread that forks.
_PATIENCE_SECONDS = 30
_PACKAGE = __name__.partition(".")[0]

_locks: list[AbstractContextManager[object]] = []
_repairs: list[Callable[[], object]] = []
_fork = threading.local()


def hold_at_fork(lock: AbstractContextManager[object]) -> None:
    """Has each fork wait for this lock. Whoever holds it must import nothing."""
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
    _fork.held = held = ExitStack()
    _fork.is_mid_call = bool(_calls_of_other_threads())
    if _fork.is_mid_call:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            # No import can begin while this is held, and none can end.
            with ExitStack() as attempt:
                _imp.acquire_lock()
                attempt.callback(_imp.release_lock)
                is_importing = any("importlib._bootstrap" in modules for modules in _calls_of_other_threads())
                if not is_importing or time.monotonic() > deadline:
                    held.push(attempt.pop_all())
                    break
            time.sleep(0.002)
    for lock in _locks:
        held.enter_context(lock)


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
