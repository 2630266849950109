"""The calibration and validation samples. They are read once and spooled to disk, so memory holds one at a time."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.diagnostics.statistics import is_float
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError

Arrays = dict[str, Array]
Shapes = dict[str | int, tuple[int, ...]]
Run = Callable[[Mapping[str, Any]], Arrays]

#: One sample in so many is set aside for validation, starting with the second.
_VALIDATION_INTERVAL = 4


class SampleFile:
    """A list of dicts of arrays, in one file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._layouts: list[dict[str, tuple[np.dtype[Any], tuple[int, ...]]]] = []
        path.touch()

    def append(self, arrays: Arrays) -> None:
        try:
            with self._path.open("ab") as file:
                file.writelines(array.tobytes() for array in arrays.values())
        except OSError as error:
            raise InputError(
                f"cannot keep the samples in '{self._path.parent}': {error.strerror}. Give fewer, or set TMPDIR."
            ) from None
        self._layouts.append({name: (array.dtype, array.shape) for name, array in arrays.items()})

    def shapes(self) -> list[Shapes]:
        return [{name: shape for name, (_, shape) in layout.items()} for layout in self._layouts]

    def __len__(self) -> int:
        return len(self._layouts)

    def __iter__(self) -> Iterator[Arrays]:
        with self._path.open("rb") as file:
            for layout in self._layouts:
                arrays = {name: np.empty(shape, dtype) for name, (dtype, shape) in layout.items()}
                for array in arrays.values():
                    file.readinto(array.reshape(-1).view(np.uint8).data)
                yield arrays


class Samples:
    """The calibration set, and the validation set with the float model's outputs for it."""

    def __init__(self, given: object, folder: Path, check: Callable[[Any], Arrays], run: Run) -> None:
        self.calibration, self.validation, self.expected = (SampleFile(folder / name) for name in "abc")
        #: The index of each validation sample among all that were given.
        self.numbers: list[int] = []
        for number, feeds in enumerate(_checked(given)):
            try:
                arrays = check(feeds)
                if arrays and not any(array.size for array in arrays.values()):
                    continue
                _refuse_nan(arrays, "input '{}' holds a NaN. Fix the sample, or leave it out.")
                outputs = run(arrays)
                _refuse_nan(outputs, "the float model gives a NaN in '{}'. `kiln trace` finds where it comes from.")
            except InputError as error:
                raise InputError(f"calibration sample {number} (counting from 0): {error}") from None
            if (len(self.calibration) + len(self.validation)) % _VALIDATION_INTERVAL == 1:
                self.validation.append(arrays)
                self.expected.append(outputs)
                self.numbers.append(number)
            else:
                self.calibration.append(arrays)
                latest = number
        if not self.calibration:
            raise InputError("the calibration data is empty. Give real inputs: some dozens are usually enough.")
        if not self.validation:
            warnings.warn(
                "with one calibration sample none can be set aside, so the error is measured on that one, "
                "and will be larger on other inputs.",
                stacklevel=4,
            )
            self.validation, self.numbers = self.calibration, [latest]
            self.expected.append(outputs)

    def smallest(self, count: int) -> Iterator[Arrays]:
        """Of the calibration set."""
        sizes = list(map(_size, self.calibration.shapes()))
        chosen = sorted(range(len(sizes)), key=sizes.__getitem__)[:count]
        return (arrays for number, arrays in enumerate(self.calibration) if number in chosen)

    def validation_sample(self, number: int) -> Arrays:
        return next(islice(self.validation, self.numbers.index(number), None))

    def largest_shapes(self) -> Shapes:
        return max([*self.calibration.shapes(), *self.validation.shapes()], key=_size)


def _size(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def _checked(given: object) -> Iterable[Any]:
    if isinstance(given, Mapping):
        raise InputError("calibration takes an iterable of input dicts, but this is one dict. Put it in a list.")
    if isinstance(given, str | bytes | np.ndarray) or not isinstance(given, Iterable):
        raise InputError(f"calibration takes an iterable of input dicts, but this is of type {type(given).__name__}.")
    return given


def _refuse_nan(arrays: Arrays, message: str) -> None:
    for name, array in arrays.items():
        if is_float(array) and np.isnan(array).any():
            raise InputError(message.format(name))
