"""Signatures: the types of a model's inputs and outputs, from its declarations and the options."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.dtypes import MAX_AXES
from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tensorkiln.frontends.onnx.file.protos import TypeProto, ValueInfoProto
from tensorkiln.frontends.onnx.file.tensors import dtype_of
from tensorkiln.frontends.onnx.node import as_text
from tensorkiln.graph import Signature, Tensor, TensorType
from tensorkiln.options import CompileOptions
from tensorkiln.runtime.artifact.program import ANY_RANK
from tensorkiln.sizes import LARGEST_AXIS, Size, Symbol

Labels = tuple[int | str, ...]

#: What exporters write for "any size". It names nothing.
_ANY = ("", "?", "-1", "None", *ANY_RANK)
_GUESSED_LENGTH = 128


def input_signatures(inputs: Sequence[ValueInfoProto], options: CompileOptions) -> list[Signature]:
    names = [as_text(declared.name) for declared in inputs]
    if len(set(names)) != len(names):
        raise ModelError(f"the model has two inputs of one name among {_listed(names)}.")
    labels = [labels_of(name, declared.type) for name, declared in zip(names, inputs, strict=True)]
    dimensions = list(dict.fromkeys(label for own in labels for label in own or () if isinstance(label, str)))
    _check_names(options, names, dimensions)
    examples = {names[key] if isinstance(key, int) else key: shape for key, shape in options.example_shapes.items()}
    return [
        input_signature(name, declared.type, options, examples.get(name))
        for name, declared in zip(names, inputs, strict=True)
    ]


def input_signature(name: str, type: TypeProto, options: CompileOptions, example: Sequence[int] | None) -> Signature:
    if (kind := type.WhichOneof("value")) is None:
        raise ModelError(f"the model's input '{name}' has no type.")
    if kind != "tensor_type":
        raise UnsupportedError(f"the model's input '{name}' is of {kind.replace('_', ' ')}, which is not supported.")
    try:
        dtype = dtype_of(type.tensor_type.elem_type)
    except (ModelError, UnsupportedError) as error:
        raise error.__class__(f"the model's input '{name}' {error}.") from None

    fixed = options.fixed_values[name].shape if name in options.fixed_values else options.shapes.get(name)
    fixed = None if isinstance(fixed, int) else fixed
    labels = labels_of(name, type)
    if labels is None:
        if (shape := example if fixed is None else fixed) is None:
            return Signature(name, TensorType(dtype, ()), ANY_RANK)
        labels = tuple(_own_label(name, axis) for axis in range(len(shape)))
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


def output_signature(declared: ValueInfoProto, value: object) -> Signature:
    """The type is what the graph computes. Of the declaration, only names for dynamic sizes are kept."""
    name = as_text(declared.name)
    if not isinstance(value, Tensor):
        raise UnsupportedError(f"the model's output '{name}' is a sequence or an optional, but is not declared so.")
    hints = labels_of(name, declared.type)
    if hints is None or len(hints) != value.rank:
        hints = (0,) * value.rank
    labels = (
        size if isinstance(size, int) else hint if isinstance(hint, str) else _own_label(name, axis)
        for axis, (size, hint) in enumerate(zip(value.shape, hints, strict=True))
    )
    return Signature(name, value.type, tuple(labels))


def labels_of(name: str, type: TypeProto) -> Labels | None:
    """None if even the rank is not declared."""
    if not type.tensor_type.HasField("shape"):
        return None
    labels: list[int | str] = []
    for axis, dimension in enumerate(type.tensor_type.shape.dim):
        if dimension.HasField("dim_value") and dimension.dim_value >= 0:
            labels.append(dimension.dim_value)
        else:
            labels.append(_own_label(name, axis) if dimension.dim_param in _ANY else as_text(dimension.dim_param))
    return tuple(labels)


def _own_label(name: str, axis: int) -> str:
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
