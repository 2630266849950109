"""From what a caller gives for the inputs to arrays that compiled code can read."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InputError
from tensorkiln.runtime.artifact.format import Json
from tensorkiln.runtime.failures import format_shape
from tensorkiln.runtime.opencl.tensors import DeviceTensor

if TYPE_CHECKING:
    from tensorkiln.runtime.opencl.device import Device

#: NumPy's flags for "row-major" and "aligned to its elements".
_PLAIN = 0x0101


@dataclass(frozen=True)
class Port:
    """An input or an output of a model. A size that varies is given by its name."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]
    #: Whether it is a list of such arrays, and whether it may be None.
    is_sequence: bool = field(default=False, repr=False)
    is_optional: bool = field(default=False, repr=False)

    @property
    def is_container(self) -> bool:
        return self.is_sequence or self.is_optional

    @staticmethod
    def of(described: Json) -> Port:
        kinds = described.get("is_sequence", False), described.get("is_optional", False)
        return Port(described["name"], DType.of(described["dtype"]).numpy, tuple(described["shape"]), *kinds)

    def __str__(self) -> str:
        return f"'{self.name}' ({self.dtype}, {format_shape(self.shape)})"


def arrays_for(ports: Sequence[Port], feeds: Mapping[str, Any], device: Device | None = None) -> list[Any]:
    """The inputs in the model's order. Their shapes are for the runner to check. Tensors on `device` stay there."""
    if type(feeds) is not dict and not isinstance(feeds, Mapping):
        raise InputError(
            f"the inputs must be a dict by name, but they are of type {type(feeds).__name__}. "
            "To give them by position, call the model itself."
        )
    if len(feeds) != len(ports):
        raise _wrong_names(ports, feeds)
    arrays = []
    for port in ports:
        if port.name not in feeds:
            raise _wrong_names(ports, feeds)
        value = feeds[port.name]
        if type(value) is np.ndarray:
            is_ready = value.dtype is port.dtype and value.flags.num & _PLAIN == _PLAIN
        else:
            is_ready = type(value) is DeviceTensor and value._device is device and value.dtype == port.dtype
        arrays.append(value if is_ready else as_input(port, value))
    return arrays


def as_input(port: Port, value: Any) -> Array:
    """An array keeps its type, which must be the port's. Python's numbers and lists take the port's."""
    is_python = isinstance(value, int | float | list | tuple | range | np.generic)
    array = _from_python(port, value) if is_python else from_foreign(port, value)
    if array.dtype != port.dtype and array.dtype.newbyteorder() != port.dtype:
        raise InputError(
            f"input '{port.name}' has type {array.dtype.name}, but the model takes {port.dtype.name}.\n"
            f"Convert it, as with `.astype('{port.dtype.name}')`."
        )
    return np.require(array, port.dtype, ["C", "A", "E"])


def checked_outputs(ports: Sequence[Port], names: Iterable[str]) -> list[tuple[str, int]]:
    """Each name, with that output's number."""
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise InputError(f"outputs must be a list of names, but it is {names!r}.")
    numbers, chosen = {port.name: number for number, port in enumerate(ports)}, []
    for name in names:
        if not isinstance(name, str) or name not in numbers:
            raise InputError(unknown_name(name, "output", ports))
        chosen.append((name, numbers[name]))
    return chosen


def is_plain(array: Array) -> bool:
    return array.flags.num & _PLAIN == _PLAIN


def unknown_name(name: object, kind: str, ports: Sequence[Port]) -> str:
    import difflib

    names = [port.name for port in ports]
    nearest = difflib.get_close_matches(str(name), names, n=1)
    suggestion = f" Did you mean '{nearest[0]}'?" if nearest else ""
    known = f"Its {kind}s are {listed(names)}." if names else f"It has no {kind}s."
    return f"the model has no {kind} {name!r}.{suggestion}\n{known}"


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"'{name}'" for name in names)


def _wrong_names(ports: Sequence[Port], feeds: Mapping[str, Any]) -> InputError:
    names = {port.name for port in ports}
    for name in feeds:
        if name not in names:
            return InputError(unknown_name(name, "input", ports))
    missing = [str(port) for port in ports if port.name not in feeds]
    subject = f"input {missing[0]} is" if len(missing) == 1 else f"inputs {', '.join(missing)} are"
    return InputError(f"{subject} missing. The call gave {listed(feeds) or 'no inputs'}.")


def _from_python(port: Port, value: Any) -> Array:
    wanted = DType.of(port.dtype)
    try:
        given = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"input '{port.name}' cannot be made into an array: {error}") from None
    if given.dtype == port.dtype:
        return given
    if given.dtype.kind not in "biuf":
        raise InputError(f"input '{port.name}' must hold numbers that fit {wanted}, but it holds {given.dtype.name}.")
    with np.errstate(all="ignore"):
        array = given.astype(port.dtype)
        # A float may be rounded to another float. Nothing else may change.
        kept = np.isfinite(array) | ~np.isfinite(given) if wanted.is_float else array.astype(np.float64) == given
    if not kept.all():
        raise InputError(f"input '{port.name}' holds {given[~kept].flat[0]}, which its type {wanted} cannot hold.")
    return array


def is_torch_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def has_masked_elements(array: Array) -> bool:
    return type(array) is not np.ndarray and bool(np.ma.is_masked(array))


def from_foreign(port: Port, value: Any) -> Array:
    if isinstance(value, np.ndarray):
        if has_masked_elements(value):
            raise InputError(f"input '{port.name}' has masked elements. Give them values, as with `.filled(0)`.")
        return value
    ways: dict[str, Callable[[Any], Array]]
    ways = {"__dlpack__": np.from_dlpack, "__array__": np.asarray, "__array_interface__": np.asarray}
    if is_torch_tensor(value):
        # Its DLPack export drops a pending negation, and points at nothing for a zero tensor or a wrapper subclass.
        from tensorkiln.frontends.torch.tensors import as_array

        ways = {"numpy": as_array}
    reasons = []
    for protocol, convert in ways.items():
        if hasattr(value, protocol):
            try:
                return convert(value)
            except (BufferError, RuntimeError, TypeError, ValueError) as error:
                reasons.append(str(error))
    if reasons:
        raise InputError(f"input '{port.name}', a {type(value).__name__}, cannot be read as an array: {reasons[0]}")
    if not isinstance(value, bytes | bytearray):
        with suppress(TypeError):
            return np.asarray(memoryview(value))
    raise InputError(f"input {port} must be an array, a list or a number, but it is of type {type(value).__name__}.")
