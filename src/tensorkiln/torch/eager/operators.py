"""Calling an operator on "ocl". A call like an earlier one costs one look-up, and no tracing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from tensorkiln.errors import UnsupportedError
from tensorkiln.frontends.torch.builder import new_seed
from tensorkiln.runtime.opencl.tensors import DeviceTensor
from tensorkiln.runtime.torch_tensors import dtype_of
from tensorkiln.torch.eager import memory
from tensorkiln.torch.eager.memory import Layout, Order, Shape
from tensorkiln.torch.eager.programs import Input, Program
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
    #: For each input, the place of the operand that it comes from, and the way from that to the input.
    sources: list[tuple[int, Callable[[Any], Any]]]
    #: For each tensor that is changed, its place among the operands and the way into it.
    destinations: list[tuple[int, Callable[[Any, Any], None]]]
    #: The order of each fresh result's axes, and its shape in that order if the program gives a vector.
    results: list[tuple[Order, Shape | None]]

    def run(self, overload: OpOverload, operands: list[Any]) -> Any:
        program, inputs = self.program, [load(operands[place]) for place, load in self.sources]
        if program.is_random:
            inputs.append(memory.scalar(new_seed(), _SEED))
        outputs = iter(execute(program.model, inputs, keep=True, operator=overload))
        for place, store in self.destinations:
            store(operands[place], next(outputs))
        fresh = [memory.wrap(next(outputs), *result) for result in self.results]

        def returned(place: int) -> Any:
            return fresh[place - len(self.sources)] if place >= len(self.sources) else operands[self.sources[place][0]]

        if type(program.returned) is int:
            return returned(program.returned)
        return pytree.tree_map_only(int, returned, program.returned)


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
        # Arithmetic on integers that gives floats gives the default type.
        signature: list[Hashable] = [torch.get_default_dtype(), *named]
        operands: list[Any] = []
        for name, value in (*zip(self._parameters, positional, strict=False), *named.items()):
            _describe(value, self._takes_number[name], signature, operands)
        key = tuple(signature)
        for binding in self._bindings.get(key, ()):
            if not binding.constants or all(_is_same(operands[x], value) for x, value in binding.constants.items()):
                return binding.run(self._overload, operands)
        with compiling():
            try:
                binding = self._bind(positional, named, operands, may_vary=True)
            except UnsupportedError:
                # The operator may need to know a number in order to be traced or translated.
                binding = self._bind(positional, named, operands, may_vary=False)
        if len(self._bindings) >= _MOST_BINDINGS:
            self._bindings.clear()
        self._bindings.setdefault(key, []).append(binding)
        return binding.run(self._overload, operands)

    def _bind(
        self, positional: Sequence[Any], named: dict[str, Any], operands: Sequence[Any], may_vary: bool
    ) -> _Binding:
        given = [x for x in operands if isinstance(x, torch.Tensor)]
        self._check(given)
        flattened = _common_layout(given) if torch.Tag.pointwise in self._overload.tags else None
        numbers = {place: x for place, x in enumerate(operands) if not isinstance(x, torch.Tensor)}
        first = self._first_numbers.setdefault(repr([getattr(x, "dtype", type(x)) for x in operands]), numbers)
        constants = {at: x for at, x in numbers.items() if not may_vary or type(x) is bool or _is_same(x, first[at])}
        sources: list[tuple[int, Callable[[Any], Any]]] = []
        stores: dict[int, Callable[[Any, Any], None]] = {}
        shapes: list[Shape] = []
        places = iter(range(len(operands)))

        def abstract(name: str, value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [abstract(name, each) for each in value]
            if isinstance(value, torch.Tensor):
                order = memory.order_of(value)
                layout = Layout.of(value, order, is_flat=(is_flat := bool(flattened and order)))
                stores[len(sources)] = partial(_store_on_host, order) if value.is_cpu else layout.store
                sources.append((next(places), partial(_from_host, order, layout) if value.is_cpu else layout.load))
                shapes.append(layout.seen)
                # The tuned convolutions are built around their filters' sizes.
                is_fixed = name == "weight" and "conv" in self._overload.name()
                return Input(value.dtype, (0,) if is_flat else order, len(shapes[-1]), is_fixed)
            if name in _SIZES and type(value) is int:
                sources.append((0, lambda _: memory.sizes_as_tensor(value)))
                shapes.append((value, 0))
                return Input(torch.uint8, None, 2)
            if _is_number(value, self._takes_number[name]) and (place := next(places)) not in constants:
                dtype = _number_type(value, given)
                sources.append((place, partial(memory.scalar, dtype=dtype_of(dtype).numpy)))
                shapes.append(())
                return Input(dtype, None, 0)
            return torch.device("cpu") if isinstance(value, torch.device) else value

        arguments = (
            [abstract(name, value) for name, value in zip(self._parameters, positional, strict=False)],
            {name: abstract(name, value) for name, value in named.items()},
        )
        programs = self._programs[repr((torch.get_default_dtype(), arguments))]
        if (program := next((each for each in programs if each.serves(shapes)), None)) is None:
            programs.append(program := Program(self._overload, arguments, shapes))
        destinations = [(sources[place][0], stores[place]) for place in program.changed]
        return _Binding(program, constants, sources, destinations, [flattened or (x, None) for x in program.orders])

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


def _from_host(order: Order, layout: Layout, tensor: torch.Tensor) -> Any:
    array = np.asarray(memory.load(tensor, order))
    return array.reshape(layout.seen) if order else memory.scalar(array, array.dtype)


def _store_on_host(order: Order, tensor: torch.Tensor, value: DeviceTensor) -> None:
    memory.store(tensor, order, value)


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
        signature.append(type(value).__name__)
        operands.append(value)
    else:
        signature.append(value)


def _takes_number(kind: Any) -> bool:
    """Whether an argument is a value to compute with, as against a setting such as an axis."""
    return kind in _NUMBERS or any(map(_takes_number, kind.containedTypes()))


def _is_number(value: Any, takes_number: bool) -> bool:
    return takes_number and type(value) in (bool, int, float)


def _is_same(number: Any, other: Any) -> bool:
    """Zeros have signs, and NaN is NaN."""
    return bool(number == other and (number or str(number) == str(other))) or (number != number and other != other)


def _number_type(number: float, given: Sequence[torch.Tensor]) -> torch.dtype:
    if type(number) is int and not all(x.is_floating_point() for x in given):
        return torch.int64
    floats = [x.dtype for x in given if x.is_floating_point()] or [torch.get_default_dtype()]
    return torch.float64 if torch.float64 in floats else torch.float32


def _common_layout(given: Sequence[torch.Tensor]) -> tuple[Order, Shape] | None:
    layouts = {(x.shape, memory.order_of(x)) for x in given if x.dim()}
    if len(layouts) != 1:
        return None
    shape, order = layouts.pop()
    return order, tuple(shape[axis] for axis in order)
