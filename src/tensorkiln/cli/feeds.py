"""A model's inputs from the command line, and reading and writing files of arrays. Nothing is ever unpickled."""

from __future__ import annotations

import json
import zipfile
import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tensorkiln.cli import prompts
from tensorkiln.cli.arguments import parse_shape
from tensorkiln.cli.output import note, shape_text
from tensorkiln.dtypes import FLOAT16, Array, DType
from tensorkiln.errors import InputError
from tensorkiln.runtime.files.atomic import replacing

if TYPE_CHECKING:
    from tensorkiln.api.model import Model
    from tensorkiln.runtime.io import Port

_DEFAULT_BATCH_SIZE = 1
_DEFAULT_SIZE = 64


def given_feeds(model: Model, arguments: Sequence[str] | None, file: Path | None) -> dict[str, Array]:
    """The inputs that `--inputs` and `--input` give. The latter wins."""
    declared = {port.name: port for port in model.inputs}
    feeds = _read_named_arrays(file) if file else {}
    for argument in arguments or []:
        name, value = _split(argument, declared)
        feeds[name] = _array(name, value, declared[name])
    return feeds


def check_complete(model: Model, feeds: Mapping[str, Array]) -> None:
    """For a command that makes up no input."""
    if missing := [port for port in model.inputs if port.name not in feeds and not port.is_optional]:
        first, subject = missing[0], "input {} is" if len(missing) == 1 else "inputs {} are"
        ways = f"--input {first.name}=FILE.{'npy' if first.holds_numbers else 'json'}"
        if first.holds_numbers and first.shape:
            sizes = (_made_up_size(axis) if isinstance(size, str) else size for axis, size in enumerate(first.shape))
            ways += f", or --input {first.name}={'x'.join(map(str, sizes))} for random values"
        raise InputError(
            f"{subject.format(', '.join(map(str, missing)))} missing.\n"
            f"Give each as in {ways}. --inputs FILE.npz gives them all."
        )


def input_files(model: Model, arguments: Sequence[str] | None, file: Path | None) -> list[Path]:
    """What `given_feeds` may read."""
    names = [port.name for port in model.inputs]
    return [*([file] if file else []), *(Path(_split(argument, names)[1]) for argument in arguments or [])]


def with_made_up_inputs(model: Model, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """Adds random values for each input that is missing, and says so. Sizes of one name are made equal."""
    if decoder := prompts.decoder_of(model):
        return prompts.prompt_feeds(decoder, prompts.prompt_tokens(decoder, feeds, None, None, prompts.SHOWN_LENGTH))
    sizes = {
        name: size
        for port in model.inputs
        if port.name in feeds
        for name, size in zip(port.shape, feeds[port.name].shape, strict=False)
        if isinstance(name, str)
    }
    complete = dict(feeds)
    for port in model.inputs:
        if port.name not in feeds:
            shape = tuple(
                sizes.setdefault(size, _made_up_size(axis)) if isinstance(size, str) else size
                for axis, size in enumerate(port.shape)
            )
            if not port.holds_numbers:
                complete[port.name] = np.full(shape, "" if port.key_dtype is None else {}, object)
                note(f"Made up input {port}: empty")
                continue
            complete[port.name] = random_array(port.name, shape, DType.of(port.dtype))
            note(f"Made up input '{port.name}': random {np.dtype(port.dtype)} {shape_text(shape)}")
    return complete


def _made_up_size(axis: int) -> int:
    return _DEFAULT_SIZE if axis else _DEFAULT_BATCH_SIZE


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


def _array(name: str, value: str, port: Port) -> Array:
    if value.endswith(".json"):
        return _read_json(Path(value), port)
    if not port.holds_numbers:
        if not value.endswith(".npy"):
            raise InputError(f"input {port} needs a .json or .npy file, but is given as {value!r}.")
        return _read_array(Path(value))
    declared = DType.of(port.dtype)
    sizes, _, last = value.rpartition("x")
    shape, dtype = (parse_shape(sizes), _TYPE_NAMES[last]) if last in _TYPE_NAMES else (parse_shape(value), declared)
    if value and shape is not None:
        return random_array(name, shape, dtype)
    path = Path(value)
    if value and (path.suffix or path.parent != Path() or path.exists()):
        return _read_array(path)
    raise InputError(
        f"input '{name}' is given as {value!r}, which is neither a file nor a shape such as 1x3x224x224 or 1x4xf16."
    )


_NPY_MAGIC = b"\x93NUMPY"
_ZIP_MAGIC = b"PK"


def _short_name(dtype: DType) -> str:
    return dtype.label.replace("uint", "u").replace("int", "i").replace("float", "f")


#: As the command line and safetensors spell them.
_TYPE_NAMES = {name: dtype for dtype in DType for name in (dtype.label, _short_name(dtype))}


def _read_array(path: Path) -> Array:
    arrays = read_arrays(path)
    if isinstance(arrays, dict):
        raise InputError(f"'{path}' holds arrays by name. Give it as --inputs {path}.")
    return arrays


def _read_json(path: Path, port: Port) -> Array:
    from tensorkiln.runtime.io import as_input

    try:
        content = json.loads(path.read_bytes())
        if isinstance(content, dict) and port.key_dtype is not None and not port.key_dtype.hasobject:
            content = {int(key): value for key, value in content.items()}
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read '{path}': {getattr(error, 'strerror', error)}.") from error
    return as_input(port, content)


def _read_named_arrays(path: Path) -> dict[str, Array]:
    arrays = read_arrays(path)
    if not isinstance(arrays, dict):
        raise InputError(f"'{path}' holds one array, with no name. Give it as --input NAME={path}.")
    return arrays


def read_arrays(path: Path) -> Array | dict[str, Array]:
    try:
        if path.suffix == ".safetensors":
            return _read_safetensors(path)
        with path.open("rb") as file:
            start = file.read(len(_NPY_MAGIC))
            file.seek(0)
            if start == _NPY_MAGIC:
                return np.lib.format.read_array(file, allow_pickle=False)
            if start.startswith(_ZIP_MAGIC):
                with zipfile.ZipFile(file) as archive:
                    return {
                        name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name), allow_pickle=False)
                        for name in archive.namelist()
                    }
    # On a damaged file, NumPy, zipfile, zlib and safetensors raise errors with no narrower base.
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error)
        if "allow_pickle" in reason:
            reason = "it holds pickled Python objects, which are never loaded. Save an array of numbers"
        raise InputError(f"cannot read '{path}': {reason.rstrip('.')}.") from error
    raise InputError(f"'{path}' is not a .npy, .npz or .safetensors file.")


def _read_safetensors(path: Path) -> dict[str, Array]:
    """From bytes: the library's own reader maps the file, and so dies of SIGBUS if that is cut short meanwhile."""
    from safetensors import deserialize

    arrays = {}
    for name, tensor in deserialize(path.read_bytes()):  # type: ignore[no-untyped-call]
        if (dtype := _TYPE_NAMES.get(tensor["dtype"].lower())) is None:
            raise ValueError(f"'{name}' has the type {tensor['dtype']}, which is not supported")
        arrays[name] = np.frombuffer(tensor["data"], dtype.numpy).reshape(tensor["shape"])
    return arrays


def check_writable_kind(path: Path, count: int) -> None:
    if path.suffix not in (".npz", ".npy", ".safetensors"):
        raise InputError(f"the name of the output file must end in .npz, .npy or .safetensors, but it is '{path}'.")
    if path.suffix == ".npy" and count != 1:
        raise InputError(f"a .npy file holds one array, but the model has {count} outputs. Name a .npz file.")


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    check_writable_kind(path, len(arrays))
    if path.suffix == ".safetensors" and any(array.dtype.hasobject for array in arrays.values()):
        raise InputError("a .safetensors file cannot hold the model's strings. Name a .npz file.")
    arrays = {name: _in_standard_type(array) for name, array in arrays.items()}
    try:
        with replacing(path, durable=False) as file:
            if path.suffix == ".safetensors":
                from safetensors.numpy import save

                file.write(save(arrays))
            elif path.suffix == ".npy":
                np.save(file, next(iter(arrays.values())), allow_pickle=False)
            else:
                # `np.savez` takes names as keywords, so it cannot write an output that is called "file".
                with zipfile.ZipFile(file, "w") as archive:
                    for name, array in arrays.items():
                        with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                            np.lib.format.write_array(member, array, allow_pickle=False)
    except OSError as error:
        raise InputError(f"cannot write '{path}': {error.strerror}.") from error


def _in_standard_type(array: Array) -> Array:
    """NumPy's files cannot name bfloat16 and its like, which are upcast with no loss."""
    if array.dtype.hasobject:
        return array.astype(str)
    dtype = DType.of(array.dtype)
    return array if dtype is FLOAT16 else array.astype(dtype.computed.numpy, copy=False)
