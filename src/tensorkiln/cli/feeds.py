"""A model's inputs, from the command line's arguments."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tensorkiln.cli.arguments import parse_shape
from tensorkiln.cli.arrays import TYPE_NAMES, read_array, read_named_arrays
from tensorkiln.cli.output import note, shape_text
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InputError

if TYPE_CHECKING:
    from tensorkiln.api.model import Model

_MADE_UP_FIRST_SIZE = 1
_MADE_UP_OTHER_SIZE = 64


def given_feeds(model: Model, arguments: Sequence[str] | None, file: Path | None) -> dict[str, Array]:
    """The inputs that `--inputs` and `--input` give. The latter wins."""
    declared = {spec.name: DType.of(spec.dtype) for spec in model.inputs}
    feeds = read_named_arrays(file) if file else {}
    for argument in arguments or []:
        name, value = _split(argument, declared)
        feeds[name] = _array(name, value, declared[name])
    return feeds


def input_files(model: Model, arguments: Sequence[str] | None, file: Path | None) -> list[Path]:
    """What `given_feeds` may read."""
    names = [spec.name for spec in model.inputs]
    return [*([file] if file else []), *(Path(_split(argument, names)[1]) for argument in arguments or [])]


def with_made_up_inputs(model: Model, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """Adds random values for each input that is missing, and says so. Sizes of one name are made equal."""
    sizes = {
        name: size
        for spec in model.inputs
        if spec.name in feeds
        for name, size in zip(spec.shape, feeds[spec.name].shape, strict=False)
        if isinstance(name, str)
    }
    complete = dict(feeds)
    for spec in model.inputs:
        if spec.name not in feeds:
            shape = tuple(
                sizes.setdefault(size, _MADE_UP_OTHER_SIZE if axis else _MADE_UP_FIRST_SIZE)
                if isinstance(size, str)
                else size
                for axis, size in enumerate(spec.shape)
            )
            complete[spec.name] = random_array(spec.name, shape, DType.of(spec.dtype))
            note(f"Made up input '{spec.name}': random {np.dtype(spec.dtype)} {shape_text(shape)}")
    return complete


def random_array(name: str, shape: tuple[int, ...], dtype: DType) -> Array:
    """The same for the same name. Whole numbers are 0 or 1, which suits token ids, indices and masks alike."""
    generator = np.random.default_rng(zlib.crc32(name.encode(errors="replace")))
    try:
        if dtype.is_float:
            return generator.standard_normal(shape, np.float32).astype(dtype.numpy, copy=False)
        return generator.integers(0, 2, shape, np.uint8).astype(dtype.numpy, copy=False)
    except (MemoryError, ValueError):
        raise InputError(f"input '{name}' of shape {shape_text(shape)} is too large for this machine.") from None


def _split(argument: str, declared: Collection[str]) -> tuple[str, str]:
    """Both a name and a path may hold an equals sign, so the model's names decide where the one ends."""
    for name in sorted(declared, key=len, reverse=True):
        if argument.startswith(f"{name}="):
            return name, argument[len(name) + 1 :]
    name, equals, _ = argument.partition("=")
    inputs = f"The model's inputs are {', '.join(map(repr, declared))}." if declared else "The model takes no inputs."
    if not equals:
        raise InputError(f"--input takes NAME=file.npy or NAME=1x3x224x224, but it was given {argument!r}. {inputs}")
    raise InputError(f"there is no input {name!r}. {inputs}")


def _array(name: str, value: str, declared: DType) -> Array:
    sizes, _, last = value.rpartition("x")
    shape, dtype = (parse_shape(sizes), TYPE_NAMES[last]) if last in TYPE_NAMES else (parse_shape(value), declared)
    if value and shape is not None:
        return random_array(name, shape, dtype)
    path = Path(value)
    if value and (path.suffix or path.parent != Path() or path.exists()):
        return read_array(path)
    raise InputError(
        f"input '{name}' is given as {value!r}, which is neither a file nor a shape such as 1x3x224x224 or 1x4xf16."
    )
