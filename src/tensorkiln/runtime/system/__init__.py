"""The operating system, behind one set of functions. `linux` and `posix` document them."""

from __future__ import annotations

import ctypes
import sys
from contextlib import suppress

if sys.platform == "win32":
    from tensorkiln.runtime.system import portable as _memory
    from tensorkiln.runtime.system import windows as _family
    from tensorkiln.runtime.system import windows as _system
elif sys.platform == "darwin":
    from tensorkiln.runtime.system import macos as _system
    from tensorkiln.runtime.system import portable as _memory
    from tensorkiln.runtime.system import posix as _family
else:
    from tensorkiln.runtime.system import linux as _memory
    from tensorkiln.runtime.system import linux as _system
    from tensorkiln.runtime.system import posix as _family

    cgroup_quota = _system.cgroup_quota
    physical_cores_among = _system.physical_cores_among

usable_cores = _system.usable_cores
release_free_memory = _system.release_free_memory

copy_on_write_ranges = _memory.copy_on_write_ranges
memory_bytes = _memory.memory_bytes
resident_bytes = _memory.resident_bytes
spare_bytes = _memory.spare_bytes
untouched_bytes = _memory.untouched_bytes
unload_library_pages = _memory.unload_library_pages

ANONYMOUS_ACCESS = _family.ANONYMOUS_ACCESS
around_fork = _family.around_fork
is_private = _family.is_private
open_for_mapping = _family.open_for_mapping
remove_file = _family.remove_file
replace_file = _family.replace_file
unload_file_pages = _family.unload_file_pages


def c_symbol(name: str) -> int | None:
    """The address of a function of the system's C library."""
    for library in _family.C_LIBRARIES:
        with suppress(AttributeError):
            return ctypes.cast(library[name], ctypes.c_void_p).value
    return None
