"""Environment variables. Each is read when it is needed, so a change takes effect at once."""

from __future__ import annotations

import os
import re
import sys
import warnings
from pathlib import Path

API_KEY_VARIABLE = "TENSORKILN_API_KEY"
CACHE_FOLDER_VARIABLE = "TENSORKILN_CACHE_DIR"
CACHE_LIMIT_VARIABLE = "TENSORKILN_CACHE_LIMIT"
DEBUG_VARIABLE = "TENSORKILN_DEBUG"
DEVICE_VARIABLE = "TENSORKILN_DEVICE"
OPENCL_LIMITS_VARIABLE = "TENSORKILN_OPENCL_LIMITS"
PERF_MAP_VARIABLE = "TENSORKILN_PERF_MAP"
PRECISION_VARIABLE = "TENSORKILN_PRECISION"

DEFAULT_CACHE_LIMIT = 20 * 1000**3


def debug() -> bool:
    """Whether to verify each phase of a compile, and to run models with poisoned memory and guard bytes."""
    return _is_on(DEBUG_VARIABLE)


def perf_map() -> bool:
    """Whether to name kernels for Linux `perf`. By default they are named if `perf` started this process."""
    is_wanted = _is_on(PERF_MAP_VARIABLE) if PERF_MAP_VARIABLE in os.environ else "PERF_BUILDID_DIR" in os.environ
    return is_wanted and sys.platform == "linux"


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def drop_in_device() -> str:
    """For `tensorkiln.ort`, whose programs have no way to say."""
    return os.environ.get(DEVICE_VARIABLE, "").strip() or "cpu"


def drop_in_precision() -> str | None:
    return os.environ.get(PRECISION_VARIABLE, "").strip() or None


def opencl_limits() -> str:
    """What to hold an OpenCL device to, as in `buffer=256MiB,local=32KiB,fp64=0`."""
    return os.environ.get(OPENCL_LIMITS_VARIABLE, "").strip()


def cache_folder() -> Path:
    """Where compiled models are kept. The folder may not exist yet."""
    if chosen := os.environ.get(CACHE_FOLDER_VARIABLE):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("tensorkiln", appauthor=False)


def cache_limit() -> int:
    """The most bytes that the cache may hold, set as in `500M`, `20GB` or `1.5GiB`."""
    text = os.environ.get(CACHE_LIMIT_VARIABLE, "").strip()
    if not text:
        return DEFAULT_CACHE_LIMIT
    if (limit := parse_size(text)) is None:
        warnings.warn(
            f"{CACHE_LIMIT_VARIABLE} is {text!r}, which is not a size such as 500MB or 20GB; the default is used.",
            stacklevel=2,
        )
        return DEFAULT_CACHE_LIMIT
    return limit


def parse_size(text: str) -> int | None:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I)?)?B?", text.upper())
    if match is None:
        return None
    number, prefix, binary = match.groups()
    power = "KMGT".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)
