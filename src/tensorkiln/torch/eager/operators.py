"""Calling an operator on "ocl". A call like an earlier one costs one look-up, and no tracing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from tensorkiln.errors import UnsupportedError
from tensorkiln.frontends.torch.tensors import dtype_of
from tensorkiln.runtime.opencl import tensors
from tensorkiln.torch.eager import memory
from tensorkiln.torch.eager.memory import Order, Shape
from tensorkiln.torch.eager.programs import Input, Program
from tensorkiln.torch.networks import new_seed
from tensorkiln.torch.observing import compiling, execute

#: The integer arguments that repeat some tensor's sizes, and so vary with them.
_SIZES = frozenset({"N", "HxW", "input_size", "input_sizes", "self_sizes"})
_NUMBERS = (torch.NumberType.get(), torch.TensorType.get())
_MOST_BINDINGS = 4096
_SEED = np.dtype(np.int64)


@dataclass(frozen=True)
class _Binding:
    """A program, and how to feed it the calls of one signature."""

    program: Program
    #: The numbers that are constants in it, by their places among the call's operands.
    constants: dict[int, Any]
    #: For each input: an operand's place and a tensor's order or a number's type, or else a size, ready to give.
    sources: list[tuple[int | None, Any]]
    #: Set if the operands all have one shape and layout, and are given as vectors.
    flattened: tuple[Shape, Order] | None

    def run(self, overload: OpOverload, operands: Sequence[Any]) -> Any:
        program, inputs, given = self.program, [], []
        for place, how in self.sources:
            given.append(operand := None if place is None else operands[place])
            if type(how) is not tuple:
                inputs.append(how if place is None else memory.scalar(operand, how))
                continue
            value: Any = memory.load(operand, how)  # type: ignore[arg-type]
            if self.flattened and how:
                value = tensors.view(value, (operand.numel(),))  # type: ignore[union-attr]
            inputs.append(memory.scalar(value, value.dtype) if type(value) is np.ndarray and not how else value)
        if program.is_random:
            inputs.append(memory.scalar(new_seed(), _SEED))
        outputs = execute(program.model, inputs, keep=True, operator=overload)
        if self.flattened:
            outputs = [tensors.view(output, self.flattened[0]) for output in outputs]
        for place, output in zip(program.changed, outputs, strict=False):
            memory.store(given[place], self.sources[place][1], output)  # type: ignore[arg-type]
        for order, output in zip(program.orders, outputs[len(program.changed) :], strict=True):
            given.append(memory.wrap(output, self.flattened[1] if self.flattened else order))
        if type(program.returned) is int:
            return given[program.returned]
        return pytree.tree_map_only(int, given.__getitem__, program.returned)


class Operator:
    """A number such as `alpha` is compiled in until a call brings another value. From then on it is an input."""

    def __init__(self, overload: OpOverload) -> None:
        self._overload = overload
        self._parameters = {each.name: each for each in overload._schema.arguments}
        self._takes_number = {name: _takes_number(each.type) for name, each in self._parameters.items()}
        self._bindings: dict[Hashable, list[_Binding]] = {}
        self._programs: defaultdict[str, list[Program]] = defaultdict(list)
        self._first_numbers: dict[str, dict[int, Any]] = {}

    def __call__(self, *positional: Any, **named: Any) -> Any:
        signature: list[Hashable] = [*named]
        operands: list[Any] = []
        for name, value in (*zip(self._parameters, positional, strict=False), *named.items()):
            _describe(value, self._takes_number[name], signature, operands)
        key = tuple(signature)
        for binding in self._bindings.get(key, ()):
            if not binding.constants or all(_is_same(operands[x], value) for x, value in binding.constants.items()):
                return binding.run(self._overload, operands)
        with compiling():
            binding = self._bind(positional, named, operands)
        if len(self._bindings) >= _MOST_BINDINGS:
            self._bindings.clear()
        self._bindings.setdefault(key, []).append(binding)
        return binding.run(self._overload, operands)

    def _bind(self, positional: Sequence[Any], named: dict[str, Any], operands: Sequence[Any]) -> _Binding:
        given = [x for x in operands if isinstance(x, torch.Tensor)]
        self._check(given)
        flattened = _common_layout(given) if torch.Tag.pointwise in self._overload.tags else None
        numbers = {place: x for place, x in enumerate(operands) if not isinstance(x, torch.Tensor)}
        first = self._first_numbers.setdefault(repr([getattr(x, "dtype", type(x)) for x in operands]), numbers)
        constants = {place: x for place, x in numbers.items() if type(x) is bool or _is_same(x, first[place])}
        sources: list[tuple[int | None, Any]] = []
        shapes: list[Shape] = []
        places = iter(range(len(operands)))

        def abstract(name: str, value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [abstract(name, each) for each in value]
            if isinstance(value, torch.Tensor):
                sources.append((next(places), order := memory.order_of(value)))
                is_flat = bool(flattened and order)
                shapes.append((value.numel(),) if is_flat else tuple(value.shape[axis] for axis in order))
                # The tuned convolutions are built around their filters' sizes.
                is_fixed = name == "weight" and "conv" in self._overload.name()
                return Input(value.dtype, (0,) if is_flat else order, len(shapes[-1]), is_fixed)
            if name in _SIZES and type(value) is int:
                sources.append((None, memory.sizes_as_tensor(value)))
                shapes.append((value, 0))
                return Input(torch.uint8, None, 2)
            if _is_number(value, self._takes_number[name]) and (place := next(places)) not in constants:
                dtype = _number_type(value, given)
                sources.append((place, dtype_of(dtype).numpy))
                shapes.append(())
                return Input(dtype, None, 0)
            return torch.device("cpu") if isinstance(value, torch.device) else value

        arguments = (
            [abstract(name, value) for name, value in zip(self._parameters, positional, strict=False)],
            {name: abstract(name, value) for name, value in named.items()},
        )
        programs = self._programs[repr(arguments)]
        if (program := next((each for each in programs if each.serves(shapes)), None)) is None:
            programs.append(program := Program(self._overload, arguments, shapes))
        return _Binding(program, constants, sources, flattened)

    def _check(self, given: Iterable[torch.Tensor]) -> None:
        for tensor in given:
            is_index = "index" in self._overload.name() and not tensor.is_floating_point()
            if not memory.is_on_device(tensor) and not (tensor.is_cpu and (is_index or not tensor.dim())):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {self._overload} got tensors on ocl:0 and on "
                    f"{tensor.device}."
                )
            try:
                dtype_of(tensor.dtype)
            except UnsupportedError as error:
                raise UnsupportedError(f"{self._overload} cannot run on 'ocl': it {error}.") from None


def _describe(value: Any, takes_number: bool, signature: list[Hashable], operands: list[Any]) -> None:
    """The operands are the tensors and the numbers. All else about the call goes into its signature."""
    if isinstance(value, torch.Tensor):
        signature += value.dtype, value.shape, value.stride(), value.is_cpu
        operands.append(value)
    elif type(value) is list:
        signature.append(len(value))
        for each in value:
            _describe(each, takes_number, signature, operands)
    elif _is_number(value, takes_number):
        signature.append(type(value))
        operands.append(value)
    else:
        signature.append(value)


def _takes_number(kind: Any) -> bool:
    """Whether an argument is a value to compute with, as against a setting such as an axis."""
    inner: Iterator[Any] = iter(kind.containedTypes())
    return kind in _NUMBERS or any(map(_takes_number, inner))


def _is_number(value: Any, takes_number: bool) -> bool:
    return takes_number and type(value) in (bool, int, float)


def _is_same(number: Any, other: Any) -> bool:
    """Zeros have signs, and NaN is NaN."""
    return bool(number == other and (number or str(number) == str(other))) or (number != number and other != other)


def _number_type(number: float, given: Sequence[torch.Tensor]) -> torch.dtype:
    if type(number) is int and not all(x.is_floating_point() for x in given):
        return torch.int64
    return torch.float64 if any(x.dtype is torch.float64 for x in given) else torch.float32


def _common_layout(given: Sequence[torch.Tensor]) -> tuple[Shape, Order] | None:
    layouts = {(x.shape, memory.order_of(x)) for x in given if x.dim()}
    if len(layouts) != 1:
        return None
    shape, order = layouts.pop()
    return tuple(shape[axis] for axis in order), order
