"""Strings and maps, which are handled in Python at a model's edges, by dictionary encoding.

Compiled code knows only numbers. Strings stay in *pools*, which are lists: the model's constants, each input's
elements, and what the functions of `runtime.text` make of those. A tensor of strings is a tensor of places in pools, so
the code can gather, select and reshape it as any other. What it needs to know of the strings, such as their numbers
in the model's vocabulary, is worked out before the call, and fed as tables with an entry for each place.

A map comes in as a vector of keys and one of values. A sequence of maps goes out from a matrix.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.runtime.artifact.program import EdgeInfo, part_name
from tensorkiln.runtime.io import Port, arrays_by_name, as_input
from tensorkiln.runtime.text import FUNCTIONS, Strings

if TYPE_CHECKING:
    from tensorkiln.runtime.opencl.device import Device
    from tensorkiln.runtime.runner import Runner

#: By name. That of an input's strings is the name of its tensor.
Pools = Mapping[str, Strings]

#: From here on it is faster, and soon twice as fast, to copy one dict for each row and fill those in.
_ROWS_FILLED_BY_COLUMN = 16


class Edges:
    """Its ports are those that users see. The executable's own are all tensors of numbers."""

    def __init__(self, described: EdgeInfo) -> None:
        self.inputs, self.outputs = (tuple(map(Port.of, described[kind])) for kind in ("inputs", "outputs"))
        self._input_names = {port.name for port in self.inputs}
        self._encoded = [port for port in self.inputs if not port.holds_numbers]
        self._constants, self._keys = described["pools"], described["keys"]
        self._number_of = {word: number for number, word in enumerate(described["vocabulary"])}.get
        functions = FUNCTIONS | {"look_up": lambda strings: (self._look_up(strings),)}
        self._steps = [
            (partial(functions[step["function"]], **step["keywords"]), step["reads"], step["gives"])
            for step in described["steps"]
        ]
        #: For each output of strings, its pools; or their strings, if those are the same in every call.
        self._sources = {
            name: _as_array(self._constants, pools) if self._constants.keys() >= set(pools) else pools
            for name, pools in described["strings"].items()
        }

    def try_run(self, runner: Runner, feeds: Any) -> dict[str, Any] | None:
        """As `Runner.try_run`, by name."""
        if not runner.has_python_entry or type(feeds) is not dict or feeds.keys() != self._input_names:
            return None
        feeds, pools = self.encode(feeds, None)
        results = runner.try_run(feeds)
        return None if results is None else self.decode(results, pools)

    def encode(self, feeds: Mapping[str, Any], device: Device | None) -> tuple[Mapping[str, Any], Pools]:
        """What to feed the executable, and the pools of this call."""
        if not self._encoded:
            return feeds, self._constants
        tensors = arrays_by_name(self.inputs, feeds, device)
        pools: dict[str, Any] = dict(self._constants)
        for port in self._encoded:
            given = tensors.pop(port.name)
            for name, array in _split_map(port, given.item()) if port.key_dtype is not None else [(port.name, given)]:
                if array.dtype.hasobject:
                    pools[name] = strings = _strings_in(port, array)
                    array = self._look_up(strings).reshape(array.shape)
                tensors[name] = array
        try:
            for function, reads, gives in self._steps:
                for name, result in zip(gives, function(*[_joined(pools, read) for read in reads]), strict=True):
                    (pools if type(result) is list else tensors)[name] = result
        except UnicodeEncodeError as error:
            raise InputError(f"a string among the inputs is not Unicode text: {error}.") from None
        return tensors, pools

    def decode(self, results: dict[str, Any], pools: Pools) -> dict[str, Any]:
        """In place. Strings and maps are on the host, wherever the other results are."""
        for name, source in self._sources.items():
            if name in results:
                places = _on_host(results[name])
                strings = _as_array(pools, source) if isinstance(source, list) else source
                results[name] = strings[places] if places.ndim else np.array(strings[places], object)
        for name, keys in self._keys.items():
            if name in results:
                results[name] = _as_maps(keys, _on_host(results[name]))
        return results

    def check_out(self, out: object) -> None:
        for port in self.outputs:
            if not port.holds_numbers and isinstance(out, Mapping) and port.name in out:
                raise InputError(f"out has '{port.name}', but only an output of numbers can be written in place.")

    def _look_up(self, strings: Strings) -> Array:
        """Each one's number in the vocabulary, or -1."""
        return np.fromiter(map(self._number_of, strings, repeat(-1)), np.int32, len(strings))


def _joined(pools: Pools, names: Sequence[str]) -> Strings:
    return pools[names[0]] if len(names) == 1 else list(chain.from_iterable(map(pools.__getitem__, names)))


def _as_array(pools: Pools, names: Sequence[str]) -> Array:
    return np.array(_joined(pools, names), object)


def _on_host(result: Any) -> Any:
    return result if type(result) is np.ndarray else result.numpy()


def _as_maps(keys: Sequence[int | str], rows: Array) -> list[dict[int | str, float]]:
    if len(rows) < _ROWS_FILLED_BY_COLUMN:
        return list(map(dict, map(zip, repeat(keys), rows.tolist())))
    maps: list[dict[int | str, Any]] = list(map(dict.copy, repeat(dict.fromkeys(keys), len(rows))))
    for key, column in zip(keys, rows.T.tolist(), strict=True):
        for row, value in zip(maps, column, strict=True):
            row[key] = value
    return maps


def _strings_in(port: Port, array: Array) -> Strings:
    """Bytes are UTF-8. Other objects, such as pandas' missing values, are spelt by `str`, as in ONNX Runtime."""
    items: list[Any] = array.ravel().tolist()
    if set(map(type, items)) <= {str}:
        return items
    try:
        return [item.decode() if isinstance(item, bytes) else str(item) for item in items]
    except UnicodeDecodeError as error:
        raise InputError(f"input '{port.name}' holds bytes that are not UTF-8: {error}.") from None


def _split_map(port: Port, given: Mapping[Any, Any]) -> list[tuple[str, Array]]:
    """Numbers as keys come in ascending order."""
    assert port.key_dtype is not None
    keys = as_input(Port(part_name(port.name, "keys"), port.key_dtype, ()), list(given))
    values = as_input(Port(part_name(port.name, "values"), port.dtype, ()), list(given.values()))
    order = slice(None) if keys.dtype.hasobject else np.argsort(keys)
    return [(part_name(port.name, "keys"), keys[order]), (part_name(port.name, "values"), values[order])]
