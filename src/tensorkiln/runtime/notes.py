"""Small facts that the cache remembers, so that a warm start need not work them out again."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest, xxh3_128_hexdigest

from tensorkiln.runtime import system
from tensorkiln.runtime.files import replacing

NOTE_SUFFIX = ".note"


class Notes:
    """JSON values by subject. Any note may be lost, damaged or unwritable: it is then simply not known."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def recall(self, subject: str) -> Any:
        try:
            with self._path(subject).open("rb") as file:
                if not system.is_private(os.fstat(file.fileno())):
                    return None
                checksum, _, text = file.read().partition(b"\n")
        except OSError:
            return None
        return json.loads(text) if checksum == _checksum(subject, text) else None

    def remember(self, subject: str, value: object) -> None:
        text = json.dumps(value).encode()
        with suppress(OSError), replacing(self._path(subject), private=True, durable=False) as file:
            file.write(_checksum(subject, text) + b"\n" + text)

    def _path(self, subject: str) -> Path:
        return self.folder / (xxh3_128_hexdigest(subject.encode()) + NOTE_SUFFIX)


def _checksum(subject: str, text: bytes) -> bytes:
    return xxh3_64_hexdigest(subject.encode() + text).encode()
