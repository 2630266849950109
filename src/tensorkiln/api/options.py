"""Checks the keywords of `compile` and `load`, and reduces them to what decides the compiled code."""

from __future__ import annotations

import hashlib
import json
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln import targets
from tensorkiln.errors import DeviceError, InputError, UnsupportedError

if TYPE_CHECKING:
    from tensorkiln import pipeline

Shape = tuple[int, ...]

_PRECISIONS = ("fp16", "bf16", "int8")
_MOST_THREADS = 4096


@dataclass(frozen=True)
class Request:
    """`pipeline.Options`, in a form that can be had without importing the compiler."""

    targets: tuple[targets.Target, ...]
    shapes: Mapping[str, int | Shape] = field(default_factory=dict)
    example_shapes: Mapping[str | int, Shape] = field(default_factory=dict)
    """By an input's name, or by its position."""
    fixed_values: Mapping[str, np.ndarray] = field(default_factory=dict)
    precision: str | None = None
    wide: tuple[str, ...] | None = ()
    fixed_sizes: Mapping[tuple[str, int], int] = field(default_factory=dict)
    fed: tuple[str, ...] = ()
    exact_reshapes: tuple[str, ...] = ()

    @staticmethod
    def checked(
        *, target: object = None, shapes: object = None, example_inputs: object = None, precision: object = None
    ) -> Request:
        request = Request(_checked_targets(target), _checked_shapes(shapes), _example_shapes(example_inputs))
        return replace(request, precision=_checked_precision(precision))

    def key(self) -> str:
        """Text that is equal for two requests only if they give the same artifact."""
        values = {
            name: (value.dtype.name, value.shape, hashlib.sha256(value.tobytes()).hexdigest())
            for name, value in self.fixed_values.items()
        }
        names = [target.name for target in self.targets]
        shapes = [dict(self.shapes), dict(self.example_shapes), sorted(self.fixed_sizes.items())]
        choices = [self.precision, self.wide, self.fed, self.exact_reshapes]
        return json.dumps([names, *shapes, values, *choices], sort_keys=True)

    def for_pipeline(self) -> pipeline.Options:
        from tensorkiln import pipeline

        return pipeline.Options(
            targets=self.targets,
            shapes=self.shapes,
            example_shapes=self.example_shapes,
            fixed_values=self.fixed_values,
            fixed_sizes=self.fixed_sizes,
            fed=self.fed,
            exact_reshapes=self.exact_reshapes,
            precision=self.precision,
            wide=self.wide,
        )


def check_device(device: object) -> None:
    if isinstance(device, str) and device.partition(":")[0] == "opencl":
        raise DeviceError(f"the device {device!r} is not available: this Tensorkiln runs models on 'cpu' only.")
    if device != "cpu":
        raise DeviceError(f"there is no device {device!r}. The device is 'cpu'.")


def checked_threads(threads: object) -> int | None:
    if threads is None:
        return None
    count = _whole_number(threads)
    if count is None or not 1 <= count <= _MOST_THREADS:
        raise InputError(f"threads must be a whole number from 1 to {_MOST_THREADS}, or None, but it is {threads!r}.")
    return count


def _checked_precision(precision: object) -> str | None:
    if precision is None or (isinstance(precision, str) and precision in _PRECISIONS):
        return precision
    choices = ", ".join(map(repr, _PRECISIONS))
    raise InputError(f"there is no precision {precision!r}. Give one of {choices}, or none to keep the model's types.")


def _checked_targets(target: object) -> tuple[targets.Target, ...]:
    if target is None:
        return (targets.host(),)
    names = [target] if isinstance(target, str) else target
    if not isinstance(names, list | tuple | set) or not names or not all(isinstance(name, str) for name in names):
        raise InputError(f"target must be a name such as 'avx2', or a list of names, but it is {target!r}.")
    for name in names:
        if name.partition(":")[0] == "opencl":
            raise UnsupportedError(f"the target {name!r} is not supported: this Tensorkiln compiles for CPUs only.")
    return tuple(sorted({targets.named(name) for name in names}, key=targets.preference))


def _checked_shapes(shapes: object) -> dict[str, int | Shape]:
    if shapes is None:
        return {}
    if not isinstance(shapes, Mapping) or not all(isinstance(name, str) for name in shapes):
        raise InputError(f"shapes must be a dict such as {{'x': (1, 3)}} or {{'batch': 1}}, but it is {shapes!r}.")
    return {name: _checked_sizes(name, sizes) for name, sizes in shapes.items()}


def _checked_sizes(name: str, given: Any) -> int | Shape:
    is_shape = isinstance(given, Sequence) or np.ndim(given) > 0
    sizes = []
    for element in given if is_shape else [given]:
        size = _whole_number(element)
        if size is None or not 0 <= size < 2**63:
            raise InputError(f"shapes gives {given!r} for '{name}', but each size must be a whole number, 0 or more.")
        sizes.append(size)
    return tuple(sizes) if is_shape else sizes[0]


def _example_shapes(examples: object) -> dict[str | int, Shape]:
    if examples is None:
        return {}
    if isinstance(examples, Mapping) and all(isinstance(name, str) for name in examples):
        return {name: _shape_of(name, value) for name, value in examples.items()}
    if isinstance(examples, tuple | list):
        return {position: _shape_of(position, value) for position, value in enumerate(examples)}
    raise InputError(
        f"example_inputs must be a tuple, or a dict by input name, but it is of type {type(examples).__name__}."
    )


def _shape_of(name: str | int, value: Any) -> Shape:
    try:
        return tuple(map(int, np.shape(value)))
    except (TypeError, ValueError) as error:
        raise InputError(f"example input {name!r} is not an array: {error}") from None


def _whole_number(value: Any) -> int | None:
    try:
        return None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        return None
