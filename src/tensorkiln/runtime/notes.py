"""Small facts that the cache remembers, so that a warm start need not work them out again."""

from __future__ import annotations

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest, xxh3_128_hexdigest

from tensorkiln.runtime import system
from tensorkiln.runtime.files import Identity, replacing

NOTE_SUFFIX = ".note"

# A smaller file is read again each time, which costs about as much as a note does.
_WORTH_A_NOTE = 1 << 20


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

    def file_digest(self, path: Path) -> str:
        """The SHA-256 of a file, which is read only if it has changed since it was last read."""
        with path.open("rb") as file:
            identity = Identity.of(os.fstat(file.fileno()))
            subject = f"digest of {os.fsencode(path.absolute())!r}"
            worth_a_note = identity.size >= _WORTH_A_NOTE and identity.is_settled()
            if worth_a_note and (note := self.recall(subject)) and Identity(*note["identity"]) == identity:
                return str(note["digest"])
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if worth_a_note:
            self.remember(subject, {"identity": identity, "digest": digest})
        return digest

    def _path(self, subject: str) -> Path:
        return self.folder / (xxh3_128_hexdigest(subject.encode()) + NOTE_SUFFIX)


def _checksum(subject: str, text: bytes) -> bytes:
    return xxh3_64_hexdigest(subject.encode() + text).encode()
