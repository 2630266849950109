"""JAX behind the front-end protocol: a jitted function, which `jax.export` traces, or what it has exported."""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax import export, tree_util
from xxhash import xxh3_128

from tensorkiln.errors import InputError, ModelError
from tensorkiln.frontends.source import Frontend, Imported
from tensorkiln.frontends.stablehlo.convention import Arguments, Convention
from tensorkiln.frontends.stablehlo.exported import AbstractValue, Interface
from tensorkiln.frontends.stablehlo.module import functions_in, parse
from tensorkiln.frontends.stablehlo.names import distinct, dotted, input_names
from tensorkiln.options import CompileOptions
from tensorkiln.runtime import system
from tensorkiln.runtime.files.snapshots import Buffer, spilled
from tensorkiln.runtime.io import listed

#: JAX has no rules for this platform, so it takes its portable ones, which call no library.
_PLATFORM = "tensorkiln"


class JaxFrontend(Frontend):
    """It holds the exported module, in which the arrays that the function closes over are constants."""

    def __init__(self, model: Any, options: CompileOptions, example_inputs: Any, dynamic_shapes: Any) -> None:
        # An export may have been deserialised, and is then as little to be trusted as its file.
        self._is_traced = not isinstance(model, export.Exported)
        if self._is_traced:
            arguments, leaves = _bind(model, example_inputs)
            exported = _export(model, arguments, _abstract(arguments, leaves, dynamic_shapes))
            self._describe(exported, arguments, leaves)
        elif dynamic_shapes is not None:
            raise InputError("dynamic_shapes is for functions. An Exported has those that it was exported with.")
        else:
            self._describe(model, None, example_inputs)
        # Exporting and parsing have each left a copy of the weights behind.
        system.release_free_memory()

    def _describe(self, exported: Any, arguments: Arguments | None, examples: Any) -> None:
        """The examples are leaves if there are `arguments`, and otherwise as the caller gave them."""
        self._content: Buffer = exported.mlir_module_serialized
        self._interface = interface = Interface(
            inputs=[_abstract_value(x) for x in exported.in_avals],
            outputs=[_abstract_value(x) for x in exported.out_avals],
            kept=exported.module_kept_var_idx,
            platforms=exported.platforms,
            input_names=_leaf_names(arguments) if arguments else (),
            output_names=distinct([dotted(tree_util.keystr(path)) for path in _paths(exported.out_tree)], "output"),
        )
        functions = functions_in(parsed := self._parse())
        names = input_names(functions, functions["main"], interface)
        if arguments is None:
            arguments = Arguments.of_exported(exported.in_tree, names)
            examples = [] if examples is None else arguments.leaves(*_split(examples))
        self.convention = Convention(arguments, exported.out_tree, interface, names)
        shapes = (getattr(leaf, "shape", ()) for leaf in examples)
        self._guesses: dict[str | int, Sequence[int]] = {
            name: tuple(shape)
            for name, shape, value in zip(names, shapes, interface.inputs, strict=False)
            if all(isinstance(size, int) for size in shape) and not value.dtype.startswith(("key", "complex"))
        }
        # Lines of source are left out, so that moving the code keeps its place in the cache.
        self.fingerprint = _digest((parsed[:2], repr(interface), self._guesses))
        with suppress(OSError):
            self._content = spilled(exported.mlir_module_serialized)

    def _parse(self) -> Any:
        return parse(self._content, "what JAX has exported", is_trusted=self._is_traced)

    def read(self, options: CompileOptions) -> Imported:
        from tensorkiln.frontends.stablehlo.reader import read

        return read(functions_in(self._parse()), self._interface, replace(options, example_shapes=self._guesses))

    def retained(self) -> Frontend:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_content": bytes(self._content)}


def _digest(plain: Any) -> bytes:
    """A pickler hands over the weights with no copy. With no memo, it writes equal data alike."""
    digest = xxh3_128()
    pickler = pickle.Pickler(SimpleNamespace(write=digest.update), protocol=5)
    pickler.fast = True
    pickler.dump(plain)
    return digest.digest()


def _abstract_value(value: Any) -> AbstractValue:
    return AbstractValue(
        "float0" if value.dtype == jax.dtypes.float0 else str(value.dtype), tuple(map(str, value.shape))
    )


def _paths(structure: Any) -> list[Any]:
    return [path for path, _ in tree_util.tree_flatten_with_path(structure.unflatten(range(structure.num_leaves)))[0]]


def _leaf_names(arguments: Arguments) -> list[str]:
    paths = ((name, path) for name, structure in arguments.structures.items() for path in _paths(structure))
    return [dotted(name + tree_util.keystr(path)) for name, path in paths]


def _split(examples: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if not isinstance(examples, tuple | list | Mapping):
        raise InputError("a JAX function needs example_inputs: a tuple of its arguments, or a dict of them by name.")
    return ((), dict(examples)) if isinstance(examples, Mapping) else (tuple(examples), {})


def _bind(function: Any, examples: Any) -> tuple[Arguments, list[Any]]:
    """The arguments under their parameters' names, and the leaves of those that are not static."""
    positional, named = _split(examples)
    parameters = inspect.signature(function).parameters
    in_order = [name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    names = [*in_order[: len(positional)], *(f"input_{i}" for i in range(len(in_order), len(positional)))]
    values = dict(zip(names, positional, strict=True)) | {name: named[name] for name in parameters if name in named}
    values |= named
    # JAX has no public way to ask a jitted function for these.
    options = getattr(function, "_jit_info", None)
    static = {*getattr(options, "static_argnames", ())}
    static |= {names[i] for i in getattr(options, "static_argnums", ()) if -len(names) <= i < len(names)}
    dynamic = {name: value for name, value in values.items() if name not in static}
    structures = {name: tree_util.tree_structure(value) for name, value in dynamic.items()}
    fixed = {name: value for name, value in values.items() if name in static}
    return Arguments(list(values), len(positional), structures, fixed), tree_util.tree_leaves(list(dynamic.values()))


def _abstract(arguments: Arguments, leaves: list[Any], dynamic_shapes: Any) -> list[jax.ShapeDtypeStruct]:
    """The type that JAX gives each leaf, with the dynamic sizes as its symbols."""
    for name, leaf in zip(_leaf_names(arguments), leaves, strict=True):
        if not hasattr(leaf, "dtype") and not isinstance(leaf, int | float | complex):
            raise InputError(
                f"example input '{name}' is of type {type(leaf).__name__}, which is no array. "
                "Name it in `jax.jit`'s `static_argnames`."
            )
    plain = jax.eval_shape(lambda each: each, [np.asarray(x) if _is_foreign(x) else x for x in leaves])
    if dynamic_shapes is None:
        return list(plain)
    if isinstance(dynamic_shapes, tuple | list) and len(dynamic_shapes) == len(arguments.names):
        dynamic_shapes = dict(zip(arguments.names, dynamic_shapes, strict=True))
    if not isinstance(dynamic_shapes, Mapping) or not set(dynamic_shapes) <= set(arguments.names):
        raise InputError(
            f"dynamic_shapes must have an entry for each of the arguments {listed(arguments.names)}, or be a dict "
            f"by their names, but it is {dynamic_shapes!r}."
        )
    examples = arguments.unflatten(plain)
    specs = [spec for name, tree in examples.items() for spec in _specs(tree, dynamic_shapes.get(name), name)]
    # Dimensions from `jax.export.symbolic_shape` bring their constraints with them.
    scopes = (size.scope for size in tree_util.tree_leaves(specs) if export.is_symbolic_dim(size))
    scope = next(scopes, None) or export.SymbolicScope()
    return [
        jax.ShapeDtypeStruct(_symbolic_shape(name, x.shape, spec, scope), x.dtype, weak_type=x.weak_type)
        for name, x, spec in zip(_leaf_names(arguments), plain, specs, strict=True)
    ]


def _is_foreign(leaf: Any) -> bool:
    return hasattr(leaf, "__array__") and not isinstance(leaf, jax.Array | np.ndarray | np.generic)


def _specs(tree: Any, spec: Any, name: str) -> Iterator[Any]:
    """For each leaf. None or a string serves a whole subtree, and a dict may leave keys out."""
    if isinstance(tree, jax.ShapeDtypeStruct) or spec is None or isinstance(spec, str):
        yield from [spec] * len(tree_util.tree_leaves(tree))
        return
    structure: Any
    children, structure = tree_util.tree_flatten(tree, is_leaf=lambda node: node is not tree)
    if isinstance(tree, Mapping) and isinstance(spec, Mapping):
        spec = dict.fromkeys(tree) | dict(spec)
    try:
        parts = spec if isinstance(spec, tuple | list) and len(spec) == len(children) else structure.flatten_up_to(spec)
    except ValueError:
        raise InputError(f"dynamic_shapes gives {spec!r} in '{name}', where the example has {structure}.") from None
    for child, part in zip(children, parts, strict=True):
        yield from _specs(child, part, name)


def _symbolic_shape(name: str, shape: tuple[int, ...], spec: Any, scope: Any) -> Any:
    """From JAX's own "batch, ...", a size or None for each axis, or a dict by axis."""
    if spec is None:
        return shape
    text = spec
    if isinstance(spec, Mapping) and all(isinstance(axis, int) and -len(shape) <= axis < len(shape) for axis in spec):
        text = [spec.get(axis, spec.get(axis - len(shape))) for axis in range(len(shape))]
    if isinstance(text, tuple | list):
        text = ", ".join("_" if size is None else getattr(size, "__name__", str(size)) for size in text)
    try:
        if len(symbolic := export.symbolic_shape(text, scope=scope, like=shape)) != len(shape):
            raise ValueError(f"it has {len(symbolic)} axes")
    except (ValueError, IndexError) as error:
        raise InputError(f"dynamic_shapes gives {spec!r} for '{name}', whose shape is {shape}: {error}") from None
    return symbolic


def _export(function: Callable[..., Any], arguments: Arguments, leaves: Sequence[Any]) -> Any:
    """As a function of the leaves."""

    def flat(*inputs: Any) -> Any:
        values = arguments.unflatten(inputs) | arguments.static
        positional, named = arguments.names[: arguments.positional], arguments.names[arguments.positional :]
        return function(*(values[name] for name in positional), **{name: values[name] for name in named})

    try:
        return export.export(jax.jit(flat, keep_unused=True), platforms=[_PLATFORM])(*leaves)
    except Exception as error:
        raise ModelError(f"jax.export cannot trace '{getattr(function, '__name__', 'this')}': {error}") from error
