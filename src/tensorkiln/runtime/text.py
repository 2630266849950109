"""The functions on strings that run at a model's edges. Artifacts name them and their keywords, so both must stay.

Each takes lists of strings, and gives a tuple of such lists and of arrays.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import accumulate, chain, repeat
from operator import methodcaller
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array

Strings = list[str]

# RE2's bindings take microseconds for each token. The usual patterns are so plain that they need no such care.
_WORD_CHARACTER = r"(?:\\[wd]|\[(?:[A-Za-z0-9](?:-[A-Za-z0-9])?|[_']|\\[wd])+\])"
_WORD = rf"{_WORD_CHARACTER}{{1,3}}(?:\+|\{{[1-9],\}})"
#: A run of such characters, on which Python's own engine is linear, and finds what RE2 does.
_PLAIN_TOKEN = re.compile(rf"{_WORD}|\\b{_WORD}\\b", re.ASCII)
_ONE_CHARACTER = re.compile(r"([^\\.^$*+?()[\]{}|])|\\([!-/:-@])|\[([^\\^[\]])\]")


@lru_cache(64)
def compiled(pattern: str) -> Any:
    """With RE2, whose time is linear in the text whatever a file's pattern is. `ValueError` if it is none."""
    import re2

    options = re2.Options()
    options.longest_match, options.never_capture, options.log_errors = True, True, False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise ValueError(b"".join(error.args).decode(errors="replace")) from None


def _change_case(strings: Strings, *, to_upper: bool) -> tuple[Strings]:
    return (list(map(str.upper if to_upper else str.lower, strings)),)


def _is_among(strings: Strings, *, words: Sequence[str]) -> tuple[Array]:
    return (np.fromiter(map(set(words).__contains__, strings), bool, len(strings)),)


def _matches(strings: Strings, *, pattern: str) -> tuple[Array]:
    return (np.array([match is not None for match in map(compiled(pattern).fullmatch, strings)], bool),)


def _number_alike(strings: Strings) -> tuple[Array]:
    numbers = {string: number for number, string in enumerate(strings)}
    return (np.fromiter(map(numbers.__getitem__, strings), np.int32, len(strings)),)


def _parse(strings: Strings, *, dtype: str) -> tuple[Array, Array]:
    """The numbers, and which strings are one."""
    numbers, are_valid = np.zeros(len(strings), dtype), np.ones(len(strings), bool)
    with np.errstate(over="ignore"):
        for place, string in enumerate(strings):
            try:
                is_whole = numbers.dtype.kind in "iu" and string.strip().lstrip("+-").isdecimal()
                numbers[place] = int(string) if is_whole else float(string)
            except (ValueError, OverflowError):
                are_valid[place] = False
    return numbers, are_valid


def _encode(strings: Strings) -> tuple[Array, Array, Array]:
    """UTF-8 in little-endian words; and each string's first word and its bytes. Zeros fill up its last word."""
    encoded = list(map(str.encode, strings))
    lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
    words = np.frombuffer(b"".join(each + bytes(4 - len(each) % 4) for each in encoded), np.uint32)
    return words, np.cumsum(lengths // 4 + 1) - (lengths // 4 + 1), lengths


def _join(left: Strings, right: Strings) -> tuple[Strings]:
    """One string alone joins each of the others."""
    if len(left) == 1:
        return (list(map(str.__add__, repeat(left[0]), right)),)
    return (list(map(str.__add__, left, repeat(right[0]) if len(right) == 1 else right)),)


def _ragged(rows: Iterable[Sequence[str]], padding: str) -> tuple[Strings, Array]:
    """The padding and then all the rows, and where each row starts and the last ends."""
    rows = list(rows)
    return [padding, *chain.from_iterable(rows)], np.array(list(accumulate(map(len, rows), initial=1)), np.int64)


def _split(strings: Strings, *, delimiter: str, most: int) -> tuple[Strings, Array]:
    return _ragged((string.split(delimiter or None, most) if string else () for string in strings), "")


@lru_cache(64)
def _finder(pattern: str) -> Callable[[str], Strings]:
    if re.fullmatch(rf"{_WORD_CHARACTER}\+", pattern):  # skl2onnx's default. All other bytes become spaces.
        blanked = bytes(byte if re.fullmatch(pattern, chr(byte), re.ASCII) else ord(" ") for byte in range(256))
        return lambda string: string.encode().translate(blanked).decode().split()
    return (re.compile(pattern, re.ASCII) if _PLAIN_TOKEN.fullmatch(pattern) else compiled(pattern)).findall


def _splitter(separator: str) -> Callable[[str], Strings]:
    if plain := _ONE_CHARACTER.fullmatch(separator):
        return methodcaller("split", "".join(plain.groups("")))
    split: Callable[[str], Strings] = compiled(separator).split
    return split


def _tokenize(
    strings: Strings, *, pattern: str, separators: Sequence[str], shortest: int, marks: bool, padding: str
) -> tuple[Strings, Array]:
    """Tokens match the pattern; or lie between the separators; or, with neither, are characters."""
    rows: Iterable[Sequence[str]] = strings
    if pattern:
        rows = map(_finder(pattern), strings)
    elif separators:
        rows = ([string] for string in strings)
        for split in map(_splitter, separators):
            rows = [list(chain.from_iterable(map(split, row))) for row in rows]
    if shortest > 1 or not _PLAIN_TOKEN.fullmatch(pattern):
        rows = ([token for token in row if len(token) >= shortest] for row in rows)
    if marks and any(rows := list(rows)):
        rows = (["\x02", *row, "\x03"] for row in rows)
    return _ragged(rows, padding)


FUNCTIONS: dict[str, Callable[..., tuple[Strings | Array, ...]]] = {
    "change_case": _change_case,
    "encode": _encode,
    "is_among": _is_among,
    "join": _join,
    "matches": _matches,
    "number_alike": _number_alike,
    "parse": _parse,
    "split": _split,
    "tokenize": _tokenize,
}
