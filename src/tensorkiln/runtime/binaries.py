"""The cache's binaries of OpenCL kernels, each under a key that covers its source, the device and the driver."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64_digest

from tensorkiln.runtime import system
from tensorkiln.runtime.files import replacing

BINARY_SUFFIX = ".binary"
_CHECKSUM_BYTES = 8


class Binaries:
    """A driver may crash on a damaged binary, so each has a checksum in front. One that fails it is not there."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def read(self, key: str) -> bytes | None:
        path = self.folder / (key + BINARY_SUFFIX)
        try:
            with path.open("rb") as file:
                if not system.is_private(os.fstat(file.fileno())):
                    return None
                checksum, binary = file.read(_CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        with suppress(OSError):
            os.utime(path)
        return binary if checksum == xxh3_64_digest(key.encode() + binary) else None

    def write(self, key: str, binary: bytes) -> None:
        with suppress(OSError), replacing(self.folder / (key + BINARY_SUFFIX), private=True, durable=False) as file:
            file.write(xxh3_64_digest(key.encode() + binary) + binary)
