"""Typed access to a model's hyperparameters, which may be anything in a damaged file."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.runtime.files.snapshots import Buffer, FileChangedError
from tensorkiln.runtime.files.sources import SourceFiles

_MAX_COUNT = 2**31 - 1
_MAX_JSON_BYTES = 64 << 20
_LFS_POINTER = b"version https://git-lfs"


class Fields:
    """A JSON object or GGUF metadata. A null counts as missing, and a field with no default is required."""

    def __init__(self, values: Mapping[str, Any], what: str, prefix: str = "") -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self._given = values
        #: The file, as the subject of an error's sentence.
        self.what = what
        self._prefix = prefix

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = _MAX_COUNT) -> int:
        value = self._get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self.invalid(key, f"a whole number from {least} to {most:,}", value)
        return value

    def number(self, key: str, default: float | None = None) -> float:
        if not _is_positive(value := self._get(key, default)):
            raise self.invalid(key, "a positive number", value)
        return float(value)

    def base(self, key: str, default: float) -> float:
        """Of a geometric series that must grow."""
        if (value := self.number(key, default)) <= 1:
            raise self.invalid(key, "a number above 1", value)
        return value

    def numbers(self, key: str, length: int) -> tuple[float, ...]:
        values = self._get(key, None)
        if not isinstance(values, list) or len(values) != length or not all(map(_is_positive, values)):
            raise self.invalid(key, f"a list of {length} positive numbers", values)
        return tuple(map(float, values))

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self._get(key, default), bool):
            raise self.invalid(key, "true or false", value)
        return value

    def text(self, key: str, default: str | None = None) -> str:
        if not isinstance(value := self._get(key, default), str):
            raise self.invalid(key, "a string", value)
        return value

    def choice(self, key: str, known: Collection[str], noun: str, default: str | None = None) -> str:
        """One of the names that are supported. Any other is refused as the model's `noun`."""
        if (name := self.text(key, default)) not in known:
            raise UnsupportedError(
                f"{self.what} has the {noun} {reprlib.repr(name)}, which is not supported. "
                f"Those that are: {', '.join(known)}."
            )
        return name

    def each(self, key: str, length: int, allowed: Collection[object]) -> list[Any]:
        values = self._get(key, None)
        if not isinstance(values, list) or len(values) != length or any(x not in tuple(allowed) for x in values):
            raise self.invalid(key, f"a list of {length}, each {' or '.join(map(repr, allowed))}", values)
        return values

    def section(self, key: str) -> Fields:
        """A nested object. One that is missing is empty."""
        if not isinstance(value := self._get(key, {}), dict):
            raise self.invalid(key, "an object", value)
        return Fields(value, self.what, f"{self._prefix}{key}.")

    def with_defaults(self, defaults: Mapping[str, Any]) -> Fields:
        """A null overrides its default."""
        return Fields({**defaults, **self._given}, self.what, self._prefix)

    def under(self, prefix: str) -> Fields:
        """The keys that start with `prefix`, without it."""
        found = {key.removeprefix(prefix): value for key, value in self.values.items() if key.startswith(prefix)}
        return Fields(found, self.what, self._prefix + prefix)

    def refuse(self, neutral: Mapping[str, object]) -> None:
        """Each of these keys changes the arithmetic in a way that is not supported, unless it has the given value."""
        for key, value in neutral.items():
            if self.values.get(key, value) != value:
                shown = reprlib.repr(self.values[key])
                raise UnsupportedError(f"{self.what} sets '{self._prefix}{key}' to {shown}, which is not supported.")

    def invalid(self, key: str, needed: str, value: object) -> ModelError:
        return ModelError(f"{self.what} gives '{self._prefix}{key}' as {reprlib.repr(value)}, but it must be {needed}.")

    def _get(self, key: str, default: object) -> Any:
        if (value := self.values.get(key, default)) is None:
            raise ModelError(f"{self.what} does not give '{self._prefix}{key}'.")
        return value


def read_file(files: SourceFiles, path: Path) -> Buffer:
    try:
        if path.exists() and not path.is_file():
            raise ModelError(f"'{path}' is not a regular file.")
        content = files.read(path)
    except FileChangedError:
        raise
    except FileNotFoundError:
        raise ModelError(f"'{path}' is missing, and the model needs it. Download it again.") from None
    except OSError as error:
        raise ModelError(f"cannot read '{path}': {error.strerror}.") from None
    if content[: len(_LFS_POINTER)] == _LFS_POINTER:
        raise ModelError(f"'{path}' is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")
    return content


def read_json(files: SourceFiles, path: Path) -> Fields:
    return parse_json(memoryview(read_file(files, path)), f"'{path}'")


def parse_json(content: memoryview, what: str) -> Fields:
    if len(content) > _MAX_JSON_BYTES:
        raise ModelError(f"{what} has {len(content):,} bytes of JSON. The limit is {_MAX_JSON_BYTES:,}.")
    try:
        values = json.loads(bytes(content))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{what} is not valid JSON: {error}.") from None
    if not isinstance(values, dict):
        raise ModelError(f"{what} must hold a JSON object, but holds {reprlib.repr(values)}.")
    return Fields(values, what)


def file_beside(main: Path, name: object) -> Path:
    """A file that `main` names. It may not name one in another folder."""
    if not isinstance(name, str) or name in ("", ".", "..") or set(name) & set("/\\:\0") or not name.isprintable():
        raise ModelError(f"'{main}' names {reprlib.repr(name)}, which is not the name of a file in its own folder.")
    return main.parent / name


def _is_positive(value: object) -> bool:
    """Within fp32's range, too."""
    return isinstance(value, int | float) and not isinstance(value, bool) and 1e-37 < value < 1e38
