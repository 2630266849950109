"""A model's inputs and outputs: ports, feeds, tensors on a device, and sequences and optionals."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count, takewhile
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import Error, InputError
from tensorkiln.runtime.artifact.program import ABSENT, STRING, PortInfo, part_name
from tensorkiln.runtime.failures import format_shape
from tensorkiln.runtime.opencl.tensors import DeviceTensor, upload

if TYPE_CHECKING:
    from tensorkiln.runtime.opencl.device import Device

#: NumPy's flags for "row-major" and "aligned to its elements".
_CONTIGUOUS = 0x0101


@dataclass(frozen=True)
class Port:
    """An input or an output of a model. A size that varies is given by its name, and strings have the type `object`."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]
    #: Whether it is a list of such arrays, and whether it may be None.
    is_sequence: bool = field(default=False, repr=False)
    is_optional: bool = field(default=False, repr=False)
    #: If it is a dict, or a list of them, the type of the keys.
    key_dtype: np.dtype[Any] | None = field(default=None, repr=False)
    #: Whether it is an input that each call updates in place.
    is_donated: bool = field(default=False, repr=False)

    @property
    def is_container(self) -> bool:
        """Whether it is a sequence or an optional of tensors."""
        return (self.is_sequence or self.is_optional) and self.key_dtype is None

    @property
    def holds_numbers(self) -> bool:
        """Whether it has neither strings nor maps."""
        return self.key_dtype is None and not self.dtype.hasobject

    @staticmethod
    def of(described: PortInfo) -> Port:
        kinds = described.get("is_sequence", False), described.get("is_optional", False)
        keys = _numpy_type(described["key_dtype"]) if "key_dtype" in described else None
        dtype, shape = _numpy_type(described["dtype"]), tuple(described["shape"])
        return Port(described["name"], dtype, shape, *kinds, keys, described.get("is_donated", False))

    @property
    def type_name(self) -> str:
        keys, values = (STRING if x is not None and x.hasobject else str(x) for x in (self.key_dtype, self.dtype))
        return values if self.key_dtype is None else f"{'maps' if self.is_sequence else 'map'} of {keys} to {values}"

    def __str__(self) -> str:
        shape = f", {format_shape(self.shape)}" if self.key_dtype is None else ""
        return f"'{self.name}' ({self.type_name}{shape})"


def _numpy_type(name: str) -> np.dtype[Any]:
    return np.dtype(object) if name == STRING else DType.of(name).numpy


class HostTensor:
    """A tensor on the device "cpu"."""

    __slots__ = ("_array", "dtype", "nbytes", "ndim", "shape")

    def __init__(self, array: Array) -> None:
        self._array, self.shape, self.dtype = array, array.shape, array.dtype
        self.ndim, self.nbytes = array.ndim, array.nbytes

    def numpy(self) -> Array:
        """A copy, as from any device."""
        return self._array.copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)

    def __repr__(self) -> str:
        return f"<tensorkiln tensor on cpu: {self.dtype}, {self.shape}>"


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
        if type(value) is np.ndarray and port.key_dtype is None:
            is_ready = value.dtype is port.dtype and value.flags.num & _CONTIGUOUS == _CONTIGUOUS
            is_ready = is_ready and not port.is_donated
        else:
            is_ready = type(value) is DeviceTensor and value.device is device and value.dtype == port.dtype
        arrays.append(value if is_ready else as_input(port, value))
    return arrays


def arrays_by_name(ports: Sequence[Port], feeds: Mapping[str, Any], device: Device | None = None) -> dict[str, Any]:
    return {port.name: array for port, array in zip(ports, arrays_for(ports, feeds, device), strict=True)}


def bind_arguments(ports: Sequence[Port], positional: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
    """Adds the positional inputs to the named ones."""
    if len(positional) > len(ports):
        names = listed(port.name for port in ports) or "none"
        raise InputError(f"the call gave {len(positional)} inputs, but the model takes {len(ports)}: {names}.")
    for port, value in zip(ports, positional):  # noqa: B905
        if port.name in named:
            raise InputError(f"input '{port.name}' was given both by position and by name.")
        named[port.name] = value
    return named


def as_input(port: Port, value: Any) -> Array:
    """An array keeps its type, which must be the port's. Python's numbers and lists take the port's."""
    if not port.holds_numbers:
        return _as_strings(port, value) if port.key_dtype is None else _as_map(port, value)
    is_python = isinstance(value, int | float | list | tuple | range | np.generic)
    array = _from_python(port, value) if is_python else _from_foreign(port, value)
    if array.dtype != port.dtype and array.dtype.newbyteorder() != port.dtype:
        raise InputError(
            f"input '{port.name}' has type {array.dtype.name}, but the model takes {port.dtype.name}.\n"
            f"Convert it, as with `.astype('{port.dtype.name}')`."
        )
    if port.is_donated and not (array is value and array.flags.carray and array.dtype == port.dtype):
        raise InputError(f"input '{port.name}' is updated in place, so it must be a row-major, writable NumPy array.")
    return np.require(array, port.dtype, ["C", "A", "E"])


def _as_strings(port: Port, value: Any) -> Array:
    """An array of objects, since NumPy's own strings drop the zeros at their ends."""
    is_python = isinstance(value, str | bytes | list | tuple)
    array = np.array(value, object) if is_python else np.asarray(value)
    is_ragged = is_python and any(issubclass(kind, list | tuple | np.ndarray) for kind in set(map(type, array.flat)))
    if is_ragged or array.dtype.kind not in "OSUT" or not (is_python or hasattr(value, "__array__")):
        given = (
            "has rows of several lengths"
            if is_ragged
            else f"is of type {getattr(value, 'dtype', type(value).__name__)}"
        )
        raise InputError(f"input '{port.name}' must be an array or a list of strings, but it {given}.")
    return array.astype(object, copy=False)


def _as_map(port: Port, value: Any) -> Array:
    """An array of no axes, which holds the map. As in ONNX Runtime, that may come alone in a list."""
    if isinstance(value, np.ndarray) and value.shape == ():
        value = value.item()
    elif isinstance(value, list) and len(value) == 1:
        (value,) = value
    if not isinstance(value, Mapping):
        raise InputError(f"input {port} must be one dict, but it is of type {type(value).__name__}.")
    return np.array(dict(value), object)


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


def is_contiguous(array: Array) -> bool:
    return array.flags.num & _CONTIGUOUS == _CONTIGUOUS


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


def has_masked_elements(array: Array) -> bool:
    return type(array) is not np.ndarray and bool(np.ma.is_masked(array))


def _from_foreign(port: Port, value: Any) -> Array:
    if isinstance(value, np.ndarray):
        if has_masked_elements(value):
            raise InputError(f"input '{port.name}' has masked elements. Give them values, as with `.filled(0)`.")
        return value
    ways: dict[str, Callable[[Any], Array]]
    ways = {"__dlpack__": np.from_dlpack, "__array__": np.asarray, "__array_interface__": np.asarray}
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        # Its DLPack export drops a pending negation, and points at nothing for a zero tensor or a wrapper subclass.
        from tensorkiln.runtime.torch_tensors import as_array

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


def to_device(value: Any, device: Device | None) -> DeviceTensor | HostTensor:
    if type(value) is DeviceTensor and value.device is device:
        return value
    if isinstance(value, int | float | list | tuple):
        raise InputError(f"to_device needs an array, whose type is known, but it was given a {type(value).__name__}.")
    array = _from_foreign(Port("to_device", np.dtype(object), ()), value)
    native = array.dtype.newbyteorder("=") if not array.dtype.isnative else array.dtype
    try:
        dtype = DType.of(native).numpy
    except (Error, KeyError):
        raise InputError(f"to_device needs an array of numbers, but this one has type {array.dtype}.") from None
    return upload(device, np.asarray(array, dtype)) if device else HostTensor(np.array(array, dtype, order="C"))


def as_device_tensor(result: Any) -> Any:
    """An output of either kind of runner."""
    return HostTensor(result) if type(result) is np.ndarray else result


def flatten_containers(
    inputs: Sequence[Port], outputs: Sequence[Port], feeds: Mapping[str, Any]
) -> tuple[dict[str, Array], dict[str, Array]]:
    """The tensors in the feeds, and the structure of each container, both as `part_name` describes."""
    if not isinstance(feeds, Mapping):
        raise InputError(f"the inputs must be a dict by name, but they are of type {type(feeds).__name__}.")
    if unknown := feeds.keys() - {port.name for port in inputs}:
        raise InputError(unknown_name(unknown.pop(), "input", inputs))
    plain = [port for port in inputs if not port.is_container]
    tensors = arrays_by_name(plain, {port.name: feeds[port.name] for port in plain if port.name in feeds})
    structures = {port.name: np.array(ABSENT) for port in outputs if port.is_container}
    for port in inputs:
        if port.is_container:
            items = _items(port, feeds.get(port.name))
            structures[port.name] = np.array(ABSENT if items is None else [x.ndim for x in items.values()], int)
            tensors |= items or {}
    return tensors, structures


def _items(port: Port, value: Any) -> dict[str, Array] | None:
    if value is None and port.is_optional:
        return None
    if value is None or (port.is_sequence and not isinstance(value, list | tuple)):
        given = "missing" if value is None else f"of type {type(value).__name__}"
        raise InputError(f"input '{port.name}' is a sequence, which takes a list of arrays, but it is {given}.")
    named = {part_name(port.name, place): item for place, item in enumerate(value if port.is_sequence else [value])}
    return {name: as_input(replace(port, name=name), item) for name, item in named.items()}


def assemble_container(name: str, results: Mapping[str, Array]) -> Array | list[Array] | None:
    def part(which: str | int) -> Array | None:
        return results.get(part_name(name, which))

    if not part("present"):
        return None
    if (tensor := part("tensor")) is not None:
        return tensor
    if (joined := part("joined")) is None:
        return [results[item] for item in takewhile(results.__contains__, (part_name(name, n) for n in count()))]
    if (lengths := part("lengths")) is None:
        return [joined[place, ...] for place in range(len(joined))]
    pieces = np.split(joined, np.cumsum(lengths), int(results[part_name(name, "axis")]))
    return [np.ascontiguousarray(piece) for piece in pieces[:-1]]
