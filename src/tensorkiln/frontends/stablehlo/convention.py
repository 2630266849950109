"""Lets a compiled model take a JAX function's arguments, and give its results, as pytrees."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import jax
import numpy as np
from jax import tree_util

from tensorkiln.errors import InputError
from tensorkiln.frontends.stablehlo.exported import Interface
from tensorkiln.runtime.io import listed

_GENERATORS = {"key<fry>": "threefry2x32", "key<rbg>": "rbg", "key<urbg>": "unsafe_rbg"}
#: Unless 64 bits are enabled, JAX takes NumPy's default types for these.
_NARROWED = {("float64", "float32"), ("int64", "int32"), ("uint64", "uint32")}


@dataclass(frozen=True)
class Arguments:
    """Those that a function was traced with."""

    names: list[str]
    #: How many of them it was given by position.
    positional: int
    #: Of those that are not static.
    structures: dict[str, Any]
    static: dict[str, Any]

    @staticmethod
    def of_exported(structure: Any, leaf_names: Sequence[str]) -> Arguments:
        """An export keeps no names for positional arguments, but the names of their leaves start with them."""
        positional, named = structure.unflatten(leaf_names)
        roots = [next(iter(tree_util.tree_leaves(tree)), "").partition(".")[0] for tree in positional]
        if not all(roots) or len({*roots, *named}) < len(roots) + len(named):
            roots = [f"input_{i}" for i in range(len(roots))]
        trees = dict(zip(roots, positional, strict=True)) | dict(sorted(named.items()))
        return Arguments(list(trees), len(roots), {name: tree_util.tree_structure(x) for name, x in trees.items()}, {})

    def leaves(self, positional: tuple[Any, ...], named: dict[str, Any]) -> list[Any]:
        given = dict(zip(self.names, positional, strict=False)) | named
        if len(positional) + len(named) != len(self.names) or given.keys() != set(self.names):
            raise InputError(
                f"the function was compiled for the arguments {listed(self.names) or '()'}, but the call gave "
                f"{len(positional)} by position and {listed(named) or 'none'} by name."
            )
        for name, fixed in self.static.items():
            if type(given[name]) is not type(fixed) or given[name] != fixed:
                raise InputError(f"'{name}' is {given[name]!r}, but is static, and was compiled for {fixed!r}.")
        leaves = []
        for name, structure in self.structures.items():
            try:
                leaves += structure.flatten_up_to(given[name])
            except (TypeError, ValueError):
                found = tree_util.tree_structure(given[name])
                raise InputError(f"'{name}' has the structure {found}, but was compiled for {structure}.") from None
        return leaves

    def unflatten(self, leaves: Sequence[Any]) -> dict[str, Any]:
        rest = iter(leaves)
        return {name: each.unflatten(islice(rest, each.num_leaves)) for name, each in self.structures.items()}


class Convention:
    """The results are JAX's arrays if an input is one, and otherwise NumPy's."""

    def __init__(self, arguments: Arguments, results: Any, interface: Interface, inputs: Sequence[str]) -> None:
        self._arguments, self._results = arguments, results
        self._inputs = dict(zip(inputs, (value.dtype for value in interface.inputs), strict=True))
        self._outputs = dict(zip(interface.output_names, (value.dtype for value in interface.outputs), strict=True))

    def feeds(self, positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        leaves = self._arguments.leaves(positional, named)
        return {name: _to_port(x, dtype) for (name, dtype), x in zip(self._inputs.items(), leaves, strict=True)}

    def call(self, run: Callable[[dict[str, Any]], dict[str, Any]], feeds: dict[str, Any]) -> Any:
        arrays = {name: np.asarray(x) for name, x in feeds.items() if isinstance(x, jax.Array)}
        outputs = run(feeds | arrays)
        leaves = [_from_port(outputs[name], dtype) for name, dtype in self._outputs.items()]
        return self._results.unflatten(jax.device_put(leaves, may_alias=True) if arrays else leaves)


def _to_port(x: Any, dtype: str) -> Any:
    """A key is its data, and the parts of a complex number lie along a further axis."""
    if dtype in _GENERATORS:
        return jax.random.key_data(x) if str(getattr(x, "dtype", "")) == dtype else x
    if dtype.startswith("complex"):
        stack: Any = jax.numpy.stack if isinstance(x, jax.Array) else np.stack
        x = x if isinstance(x, jax.Array) else np.asarray(x, dtype)
        return stack([x.real, x.imag], -1)
    return x.astype(dtype) if type(x) is np.ndarray and x.itemsize == 8 and (x.dtype.name, dtype) in _NARROWED else x


def _from_port(x: Any, dtype: str) -> Any:
    if dtype in _GENERATORS:
        return jax.random.wrap_key_data(x, impl=_GENERATORS[dtype])
    return np.ascontiguousarray(x).view(dtype)[..., 0] if dtype.startswith("complex") else x
