"""The signatures of a model's inputs and outputs, from what a file of any format declares and from the options."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln.dtypes import MAX_AXES, DType
from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tensorkiln.graph import Signature, Tensor, TensorType
from tensorkiln.options import CompileOptions
from tensorkiln.runtime.artifact.program import ANY_RANK
from tensorkiln.sizes import LARGEST_AXIS, Size, Symbol

#: For each axis, its size or the name of a dynamic one.
Labels = tuple[int | str, ...]

_GUESSED_LENGTH = 128


class DeclaredInput(NamedTuple):
    name: str
    dtype: DType
    #: None if even the rank is not declared.
    labels: Labels | None


def input_signatures(inputs: Sequence[DeclaredInput], options: CompileOptions) -> list[Signature]:
    names = [declared.name for declared in inputs]
    if len(set(names)) != len(names):
        raise ModelError(f"the model has two inputs of one name among {_listed(names)}.")
    dimensions = list(dict.fromkeys(label for each in inputs for label in each.labels or () if isinstance(label, str)))
    _check_names(options, names, dimensions)
    examples = {names[key] if isinstance(key, int) else key: shape for key, shape in options.example_shapes.items()}
    return [_input_signature(declared, options, examples.get(declared.name)) for declared in inputs]


def _input_signature(declared: DeclaredInput, options: CompileOptions, example: Sequence[int] | None) -> Signature:
    name, dtype, labels = declared
    fixed = options.fixed_values[name].shape if name in options.fixed_values else options.shapes.get(name)
    fixed = None if isinstance(fixed, int) else fixed
    if labels is None:
        if (shape := example if fixed is None else fixed) is None:
            return Signature(name, TensorType(dtype, ()), ANY_RANK)
        labels = tuple(own_label(name, axis) for axis in range(len(shape)))
    labels = tuple(
        _fixed_label(label, options.fixed_sizes.get((name, axis)), options) for axis, label in enumerate(labels)
    )
    for keyword, shape in (("shapes", fixed), ("example_inputs", example)):
        if shape is not None and not _fits(shape, labels):
            raise InputError(f"{keyword} gives {tuple(shape)} for input '{name}', but the model needs {labels}.")
    labels = labels if fixed is None else tuple(fixed)
    if any(isinstance(label, int) and label > LARGEST_AXIS for label in labels):
        raise UnsupportedError(f"input '{name}' has the shape {labels}. The limit for an axis is {LARGEST_AXIS:,}.")
    if len(labels) > MAX_AXES:
        raise UnsupportedError(f"input '{name}' has {len(labels)} axes. The limit is {MAX_AXES}.")
    sizes = (
        label if isinstance(label, int) else _symbol(label, axis, len(labels), example)
        for axis, label in enumerate(labels)
    )
    return Signature(name, TensorType(dtype, tuple(sizes)), labels)


def output_signature(name: str, value: Tensor, hints: Labels | None = None) -> Signature:
    """The type is what the graph computes. Of the declared labels, only names for dynamic sizes are kept."""
    if hints is None or len(hints) != value.rank:
        hints = (0,) * value.rank
    labels = (
        size if isinstance(size, int) else hint if isinstance(hint, str) else own_label(name, axis)
        for axis, (size, hint) in enumerate(zip(value.shape, hints, strict=True))
    )
    return Signature(name, value.type, tuple(labels))


def own_label(name: str, axis: int) -> str:
    """For a dynamic size that has no name."""
    return f"{name}[{axis}]"


def _fixed_label(label: int | str, seen: int | None, options: CompileOptions) -> int | str:
    size = options.shapes.get(label, seen) if isinstance(label, str) else None
    return size if isinstance(size, int) else label


def _fits(shape: Sequence[int], labels: Labels) -> bool:
    return len(shape) == len(labels) and all(isinstance(b, str) or a == b for a, b in zip(shape, labels, strict=True))


def _symbol(label: str, axis: int, rank: int, example: Sequence[int] | None) -> Size:
    is_batch = "batch" in label.lower() or (axis == 0 and rank > 1)
    return Symbol(label, guess=example[axis] if example else 1 if is_batch else _GUESSED_LENGTH).size


def _check_names(options: CompileOptions, inputs: Sequence[str], dimensions: Sequence[str]) -> None:
    for name, sizes in options.shapes.items():
        if name in (dimensions if isinstance(sizes, int) else inputs):
            continue
        if name in inputs:
            raise InputError(f"shapes gives one number for the input '{name}', which needs a whole shape.")
        if name in dimensions:
            raise InputError(f"shapes gives {sizes} for the dimension '{name}', which needs one number.")
        raise InputError(
            f"shapes names '{name}', which the model does not have. Its inputs are {_listed(inputs)}, "
            f"and its dynamic dimensions are {_listed(dimensions)}."
        )
    for key in (*options.example_shapes, *options.fixed_values):
        if key not in (range(len(inputs)) if isinstance(key, int) else inputs):
            given = f"{key + 1} values" if isinstance(key, int) else f"'{key}'"
            raise InputError(f"example_inputs gives {given}, but the model's inputs are {_listed(inputs)}.")


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"'{name}'" for name in names) or "none"
