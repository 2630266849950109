"""Memory on Windows and macOS, through psutil. It is slow to import, so only a question imports it."""

from __future__ import annotations


def memory_bytes() -> tuple[int, int]:
    import psutil

    memory = psutil.virtual_memory()
    return memory.total, memory.available


def resident_bytes() -> int:
    import psutil

    return int(psutil.Process().memory_info().rss)


def spare_bytes() -> int | None:
    """No estimate is needed: Windows refuses memory that it cannot give, and macOS adds swap."""
    return None


def untouched_bytes(address: int, nbytes: int) -> int:
    """Granted memory counts as taken at once."""
    return 0


def unload_library_pages(name: str) -> None:
    """These systems do not say which of a library's pages are unchanged."""


def copy_on_write_ranges() -> list[range]:
    """psutil gives no mapping's addresses here."""
    return []
