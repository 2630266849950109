"""Eager operators on "ocl": each is compiled for dynamic shapes, and cached by its call signature.

A call like an earlier one costs one look-up, and no tracing.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorkiln.dtypes import FLOAT64
from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tensorkiln.frontends.torch.builder import new_seed
from tensorkiln.frontends.torch.checks import as_in_eager
from tensorkiln.frontends.torch.registry import converters
from tensorkiln.frontends.torch.translation import UnsupportedNodesError, operator_name
from tensorkiln.runtime.opencl.runner import Launcher
from tensorkiln.runtime.torch_tensors import as_array, check_tensor, dtype_of
from tensorkiln.torch.eager import backlog, decompositions, fallback, memory, specialization
from tensorkiln.torch.eager.memory import Layout, Order, Shape, Wrapping
from tensorkiln.torch.eager.programs import Notebook, Program, Recalled
from tensorkiln.torch.eager.strided import sizes_as_tensor
from tensorkiln.torch.eager.tracing import AbstractCall, AbstractInput, Interface, trace
from tensorkiln.torch.hooks import compiling, execute, hooks
from tensorkiln.torch_internals.dispatcher import OpOverload, schema_of
from tensorkiln.torch_internals.tracing import get_decompositions

#: The integer arguments that repeat some tensor's sizes, and so vary with them.
_SIZES = frozenset({"N", "HxW", "input_size", "input_sizes", "self_sizes"})
_NUMBERS = (torch.NumberType.get(), torch.TensorType.get())
_MAX_CACHE_ENTRIES = 4096
_SEED_TYPE = np.dtype(np.int64)


class _Source(NamedTuple):
    """Where an input of a program comes from."""

    #: Among the call's operands.
    place: int
    load: Callable[[Any], Any]
    #: The same, if only the address need be right.
    locate: Callable[[Any], Any]

    @staticmethod
    def of(place: int, load: Callable[[Any], Any]) -> _Source:
        return _Source(place, load, load)


@dataclass(slots=True)
class _Binding:
    """A program, and how to feed it the calls of one signature."""

    operator: OpOverload
    program: Program
    interface: Interface
    #: The numbers that are constants in it, by their indices among the call's operands.
    constants: dict[int, Any]
    sources: list[_Source]
    #: For each mutated tensor, its index among the operands and its layout.
    destinations: list[tuple[int, Layout]]
    #: The metadata of the fresh results, unless it depends on elements.
    results: list[Wrapping] | None
    #: Set after the first launch, if the operator does no more than give one fresh tensor.
    launcher: Launcher | None = None

    def run(self, operands: list[Any]) -> Any:
        # On a fast GPU, a model of many small operators waits for nothing but this path.
        if self.launcher and self.results and not (backlog.waiting or hooks):
            try:
                (value,) = self.launcher([locate(operands[place]) for place, _, locate in self.sources])
            except InputError as error:
                raise as_in_eager(error) from None
            return self.results[0].tensor(value)
        if self.interface.is_random:
            operands.append(new_seed())
        if (backlog.waiting or not self.program.is_built) and self._may_wait():
            fresh = [each.tensor(None) for each in self.results or ()]
            backlog.defer(partial(self._fill, [x.untyped_storage() for x in fresh]), *operands)
        else:
            backlog.drain()
            values = self._launch(operands)
            if self.results is None:
                fresh = [memory.wrap(x, tuple(y[0])) for x, y in zip(values, self.interface.results, strict=True)]
            else:
                fresh = list(map(Wrapping.tensor, self.results, values))
        return self._returned(self.interface.returned, operands, fresh)

    def _may_wait(self) -> bool:
        """A bad index must be reported by the call that has it, and a hook looks for the module on the stack."""
        may_fail = self.interface.checks_elements or (self.interface.has_integers and self.program.can_fault)
        return not (self.results is None or may_fail or hooks)

    def _launch(self, operands: Sequence[Any]) -> list[Any]:
        """Gives the fresh results."""
        model, inputs = self.program.model, [load(operands[place]) for place, load, _ in self.sources]
        if self.interface.is_random:
            inputs.append(memory.scalar(operands[-1], _SEED_TYPE))
        outputs = execute(model, inputs, keep=True, operator=self.operator)
        if self.interface.returned == len(inputs) and len(outputs) == 1 and not self.interface.is_random:
            self.launcher = self.program.launcher(inputs)
        for index, layout in self.destinations:
            layout.store(operands[index], outputs.pop(0))
        return outputs

    def _fill(self, storages: Sequence[Any], *operands: Any) -> None:
        for storage, value in zip(storages, self._launch(operands), strict=True):
            if value.nbytes:  # An empty storage may have grown meanwhile.
                storage.memory = value

    def _returned(self, part: Any, operands: Sequence[Any], fresh: Sequence[torch.Tensor]) -> Any:
        if type(part) is not int:
            return part and [self._returned(each, operands, fresh) for each in part]
        return operands[self.sources[part].place] if part < len(self.sources) else fresh[part - len(self.sources)]


class EagerOperator:
    """A scalar such as `alpha` is specialised until a call brings another value. From then on it is an input.

    Given a `function`, that is what is called, in the overload's name. It must be elementwise, and either return fresh
    tensors or return nothing and change its arguments.
    """

    def __init__(self, overload: OpOverload, function: Callable[..., Any] | None = None) -> None:
        self._overload, self._function = overload, function
        if function:
            parameters = inspect.signature(function).parameters.values()
            self._takes_number = {x.name: "float" in x.annotation for x in parameters}
        else:
            self._takes_number = {x.name: _takes_number(x.type) for x in schema_of(overload).arguments}
        self._bindings: dict[Hashable, list[_Binding]] = {}
        #: By an abstract call.
        self._programs: dict[str, list[tuple[Interface, Program]]] = {}
        self._first_numbers: dict[str, dict[int, Any]] = {}
        #: The signatures that run on the CPU, or all of them if there is no way to compile the operator.
        self._on_host: set[Hashable] = set()
        self._why_missing: str | None = None

    def __call__(self, *positional: Any, **named: Any) -> Any:
        # Arithmetic on integers that gives floats gives the default type.
        signature: list[Hashable] = [torch.get_default_dtype(), *named]
        operands: list[Any] = []
        _describe(positional, self._takes_number.values(), signature, operands)
        if named:
            _describe(named.values(), map(self._takes_number.__getitem__, named), signature, operands)
        key = tuple(signature)
        for binding in self._bindings.get(key, ()):
            if not binding.constants or all(_is_same(operands[x], value) for x, value in binding.constants.items()):
                return binding.run(operands)
        if key in self._on_host:
            return fallback.run_on_host(self._overload, positional, named, self._function)
        if len(self._bindings) + len(self._on_host) >= _MAX_CACHE_ENTRIES:
            self._bindings.clear()
            self._on_host.clear()
        self._check_devices(operands)
        with compiling():
            found = self._why_missing or self._find(positional, named, operands)
        if isinstance(found, _Binding):
            for _, layout in found.destinations:
                layout.check_writable()
            self._bindings.setdefault(key, []).append(found)
            return found.run(operands)
        # If it is the arguments that are wrong, the CPU's kernel says how.
        result = fallback.run_on_host(self._overload, positional, named, self._function)
        fallback.warn_once(self._overload, found)
        self._on_host.add(key)
        return result

    def _find(self, positional: Sequence[Any], named: dict[str, Any], operands: Sequence[Any]) -> _Binding | str:
        """A binding, or why there is none. A trace may need to know the numbers, or even the sizes."""
        numbers = {index: x for index, x in enumerate(operands) if not isinstance(x, torch.Tensor)}
        first = self._first_numbers.setdefault(repr([getattr(x, "dtype", type(x)) for x in operands]), numbers)
        unchanged = {index: x for index, x in numbers.items() if _is_same(first[index], x)}
        attempts = [(unchanged, False)] * (len(unchanged) < len(numbers)) + [(numbers, False), (numbers, True)]
        for constants, is_static in attempts:
            try:
                return self._bind(positional, named, operands, constants, is_static)
            except UnsupportedNodesError as error:
                node, why = next(iter(error.reasons.items()))
                subject = "it" if node.target is self._overload else f"it needs {operator_name(node)}, which"
                reason = f"{subject} {why}"
                if node.target not in converters():
                    self._why_missing = reason if node.target is self._overload else None
                    break
            except (UnsupportedError, ModelError) as error:
                reason = str(error).rstrip(".")
        return reason

    def _bind(
        self,
        positional: Sequence[Any],
        named: dict[str, Any],
        operands: Sequence[Any],
        constants: dict[int, Any],
        is_static: bool,
    ) -> _Binding:
        given = [x for x in operands if isinstance(x, torch.Tensor)]
        _check_types(given)
        is_elementwise = bool(self._function) or torch.Tag.pointwise in self._overload.tags
        flattened = _common_layout(given) if is_elementwise else None
        sources: list[_Source] = []
        layouts: dict[int, Layout] = {}
        shapes: list[Shape] = []
        indices = iter(range(len(operands)))

        def abstract(name: str, value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [abstract(name, each) for each in value]
            if isinstance(value, torch.Tensor):
                order = memory.order_of(value)
                layout = Layout.of(value, order, is_flat=(is_flat := bool(flattened and order)))
                if value.is_cpu:
                    sources.append(_Source.of(next(indices), partial(_from_host, order, layout)))
                else:
                    layouts[len(sources)] = layout
                    layout.prepare()
                    sources.append(_Source(next(indices), layout.load, layout.locate))
                shapes.append(shape := layout.seen)
                if is_elementwise or is_static:
                    sizes = shape if is_static else (None,) * len(shape)
                    return AbstractInput(value.dtype, (0,) if is_flat else order, sizes)
                fixed = specialization.fixed_sizes(self._overload, name, shape, order)
                return AbstractInput(value.dtype, order, fixed, specialization.magnitude(shape))
            if name in _SIZES and type(value) is int and not is_static:
                sources.append(_Source.of(0, lambda _: sizes_as_tensor(value)))
                shapes.append((value, 0))
                return AbstractInput(torch.uint8, None, (None, 0))
            if _is_number(value, self._takes_number[name]) and (index := next(indices)) not in constants:
                dtype = _number_type(value, given)
                sources.append(_Source.of(index, partial(memory.scalar, dtype=dtype_of(dtype).numpy)))
                shapes.append(())
                return AbstractInput(dtype, None, ())
            return torch.device("cpu") if isinstance(value, torch.device) else value

        arguments = (
            [abstract(name, value) for name, value in zip(self._takes_number, positional, strict=False)],
            {name: abstract(name, value) for name, value in named.items()},
        )
        interface, program = self._program_for(arguments, shapes)
        if not layouts.keys() >= set(interface.changed):
            raise UnsupportedError("it changes a tensor that is on the CPU")
        destinations = [(sources[index].place, layouts[index]) for index in interface.changed]
        results = _wrappings(interface, shapes, flattened)
        return _Binding(self._overload, program, interface, constants, sources, destinations, results)

    def _program_for(self, arguments: Any, shapes: Sequence[Shape]) -> tuple[Interface, Program]:
        """From this process, from the cache, or from a new trace."""
        overload = self._overload
        subject = f"{overload} {self._function and self._function.__name__} {torch.get_default_dtype()} {arguments}"
        known = self._programs.setdefault(subject, [])
        if found := next((each for each in known if each[0].accepts(shapes)), None):
            return found
        call = AbstractCall(
            self._function or decompositions.traced().get(overload, overload),
            arguments,
            not self._function and schema_of(overload).is_mutable,
            {} if overload in converters() else get_decompositions([overload]),
        )
        notebook = Notebook(subject)
        for fingerprint, fields in notebook.entries():
            if (interface := Interface(**fields)).accepts(shapes):
                program = Program(Recalled(bytes.fromhex(fingerprint), lambda: trace(call, interface.examples)[0]))
                break
        else:
            network, interface = trace(call, shapes)
            ports = (*network.inputs, *network.outputs)
            # Its kernel would join the common build, and spoil its bundle.
            if not memory.ocl_device().gpu.has_fp64 and any(port.type.dtype is FLOAT64 for port in ports):
                raise UnsupportedError("the device has no float64")
            program = Program(frontend := Recalled.of(network, lambda: trace(call, shapes)[0]))
            notebook.add(frontend, interface)
        known.append((interface, program))
        return known[-1]

    def _check_devices(self, operands: Iterable[Any]) -> None:
        for x in filter(torch.is_tensor, operands):
            is_index = "index" in self._overload.name() and not x.is_floating_point()
            if not memory.is_on_device(x) and not (x.is_cpu and (is_index or not x.dim())):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {self._overload} got tensors on ocl:0 and on "
                    f"{x.device}."
                )


def _check_types(given: Iterable[torch.Tensor]) -> None:
    try:
        for tensor in given:
            check_tensor(tensor)
    except UnsupportedError as error:
        raise UnsupportedError(f"it {error}") from None


def _wrappings(
    interface: Interface, shapes: Sequence[Shape], flattened: tuple[Order, Shape] | None
) -> list[Wrapping] | None:
    if (stored := interface.result_shapes(shapes)) is None:
        return None
    return [
        Wrapping.of(*(flattened or (tuple(order), shape)), getattr(torch, dtype))
        for (order, dtype), shape in zip(interface.results, stored, strict=True)
    ]


def _from_host(order: Order, layout: Layout, tensor: torch.Tensor) -> Any:
    array = np.asarray(as_array(tensor).transpose(order), order="C")
    return array.reshape(layout.seen) if order else memory.scalar(array, array.dtype)


def _describe(values: Iterable[Any], take_numbers: Iterable[bool], signature: list[Any], operands: list[Any]) -> None:
    """The operands are the tensors and the numbers. All else about the call goes into its signature."""
    for value, takes_number in zip(values, take_numbers):  # noqa: B905
        kind = type(value)
        if kind is int or kind is float:
            signature.append(kind if takes_number else value)
            if takes_number:
                operands.append(value)
        elif kind is list:
            signature.append(len(value))
            if takes_number:
                _describe(value, [True] * len(value), signature, operands)
            else:
                signature += value
        elif isinstance(value, torch.Tensor):
            signature += value.dtype, value.shape, value.stride(), value.is_cpu
            operands.append(value)
        else:
            signature.append(value)


def _takes_number(kind: Any) -> bool:
    """Whether an argument is a value to compute with, as against a setting such as an axis."""
    return kind in _NUMBERS or any(map(_takes_number, kind.containedTypes()))


def _is_number(value: Any, takes_number: bool) -> bool:
    return takes_number and type(value) in (int, float)


def _is_same(number: float, other: float) -> bool:
    """Zeros have signs, and NaN is NaN."""
    if number == other:
        return bool(number) or math.copysign(1, number) == math.copysign(1, other)
    return number != number and other != other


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
