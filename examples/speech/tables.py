"""Kaldi's tables, such as `wav.scp` and `text`, as editors and spreadsheets on any system save them."""

import codecs
import os
import unicodedata
from pathlib import Path

import webencodings

from examples.speech import SpeechError

_BYTE_ORDER_MARK = "\N{ZERO WIDTH NO-BREAK SPACE}"
_END_OF_FILE = "\x1a"


def read_table(file: Path, encoding: str = "utf-8") -> dict[str, str]:
    """From the first word of each line to the rest of it. A byte-order mark overrules `encoding`."""
    table, first_lines = {}, {}
    for number, line in enumerate(_text_of(file, encoding).rstrip().removesuffix(_END_OF_FILE).splitlines(), start=1):
        # Files that were joined have a mark in the middle too.
        if words := line.replace(_BYTE_ORDER_MARK, "").split(maxsplit=1):
            if (earlier := first_lines.setdefault(words[0], number)) != number:
                raise SpeechError(f"'{file}', line {number}: '{words[0]}' is on line {earlier} already. Rename one.")
            table[words[0]] = "".join(words[1:]).strip()
    return table


def read_recordings(file: Path, encoding: str = "utf-8") -> dict[str, Path]:
    """A `wav.scp`. A relative path is looked for in the working folder, as Kaldi does, and then beside the list."""
    recordings = {}
    for key, location in read_table(file, encoding).items():
        if not location:
            raise SpeechError(f"'{file}': '{key}' has no recording. A line is a name, a space or a tab, and a path.")
        if location.endswith("|"):
            raise SpeechError(f"'{file}': '{key}' is a command, and none is ever run. Give the path of a recording.")
        paths = [folder / candidate for candidate in _path_candidates(location) for folder in (Path(), file.parent)]
        if not (found := next(filter(os.path.isfile, paths), None)):
            raise SpeechError(f"'{file}': the recording of '{key}', '{location}', does not exist.")
        recordings[key] = found
    if not recordings:
        raise SpeechError(f"'{file}' lists no recordings.")
    return recordings


def _path_candidates(location: str) -> list[str]:
    """As it is; then without quotes, with Windows' separators turned, and with accents composed either way."""
    bare = location[1:-1] if len(location) > 1 and location[0] == location[-1] and location[0] in "\"'" else location
    plain = os.path.expanduser(bare.replace("\\", "/"))  # noqa: PTH111  `Path` would raise for an unknown user.
    # Files are named in UTF-8 even where the locale knows only ASCII.
    return [location, bare, *(os.fsdecode(unicodedata.normalize(form, plain).encode()) for form in ("NFC", "NFD"))]


def _text_of(file: Path, encoding: str) -> str:
    remedy = "Save it as UTF-8, or name its encoding with --encoding."
    try:
        text, _ = webencodings.decode(
            file.read_bytes(), webencodings.Encoding(encoding, codecs.lookup(encoding)), "strict"
        )
    except OSError as error:
        raise SpeechError(f"cannot read '{file}': {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SpeechError(f"'{file}', line {line}, is not text in {error.encoding}: {error.reason}. {remedy}") from None
    if "\0" in text:
        raise SpeechError(f"'{file}' is not text in {encoding}: it has NUL bytes, as unmarked UTF-16 does. {remedy}")
    return text
