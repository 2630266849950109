"""Reading and writing files of arrays. Nothing is ever unpickled."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tensorkiln.dtypes import FLOAT16, Array, DType
from tensorkiln.errors import InputError
from tensorkiln.runtime.files.atomic import replacing

_NPY_MAGIC = b"\x93NUMPY"
_ZIP_MAGIC = b"PK"


def _short_name(dtype: DType) -> str:
    return dtype.label.replace("uint", "u").replace("int", "i").replace("float", "f")


#: As the command line and safetensors spell them.
TYPE_NAMES = {name: dtype for dtype in DType for name in (dtype.label, _short_name(dtype))}


def read_array(path: Path) -> Array:
    arrays = read_arrays(path)
    if isinstance(arrays, dict):
        raise InputError(f"'{path}' holds arrays by name. Give it as --inputs {path}.")
    return arrays


def read_named_arrays(path: Path) -> dict[str, Array]:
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
        if (dtype := TYPE_NAMES.get(tensor["dtype"].lower())) is None:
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
    """NumPy's files cannot name bfloat16 and its like, which widen with no loss."""
    dtype = DType.of(array.dtype)
    return array if dtype is FLOAT16 else array.astype(dtype.computed.numpy, copy=False)
