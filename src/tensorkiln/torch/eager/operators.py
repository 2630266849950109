"""Eager operators on "ocl": each is traced and compiled for dynamic shapes, and cached by its call signature.

A call like an earlier one costs one look-up, and no tracing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.torch.builder import SEED, NetworkBuilder, new_seed
from tensorkiln.frontends.torch.checks import OperatorError
from tensorkiln.frontends.torch.registry import converters
from tensorkiln.frontends.torch.strides import memory_order
from tensorkiln.frontends.torch.translation import UnsupportedNodesError, operator_name
from tensorkiln.graph import Network, building
from tensorkiln.runtime.opencl.tensors import DeviceTensor
from tensorkiln.runtime.torch_tensors import dtype_of
from tensorkiln.torch.eager import decompositions, memory
from tensorkiln.torch.eager.memory import Layout, Order, Shape, ocl_options
from tensorkiln.torch.hooks import compiling, execute
from tensorkiln.torch.tracing import NEEDS_VALUES, FakeTracer, inputs_and_outputs, prune_to
from tensorkiln.torch_internals.dispatcher import OpOverload, pytree, schema_of
from tensorkiln.torch_internals.tracing import UnsupportedOperatorException, get_decompositions

#: The integer arguments that repeat some tensor's sizes, and so vary with them.
_SIZES = frozenset({"N", "HxW", "input_size", "input_sizes", "self_sizes"})
_NUMBERS = (torch.NumberType.get(), torch.TensorType.get())
_MAX_CACHE_ENTRIES = 4096
_SEED_TYPE = np.dtype(np.int64)
_UNTRACEABLE = (NotImplementedError, UnsupportedOperatorException, *NEEDS_VALUES)


@dataclass(frozen=True)
class _CacheEntry:
    """A program, and how to feed it the calls of one signature."""

    program: CompiledOperator
    #: The numbers that are constants in it, by their indices among the call's operands.
    constants: dict[int, Any]
    #: For each input, the index of the operand that it comes from, and the function that loads it.
    sources: list[tuple[int, Callable[[Any], Any]]]
    #: For each mutated tensor, its index among the operands and the function that stores it.
    destinations: list[tuple[int, Callable[[Any, Any], None]]]
    #: The order of each fresh result's axes, and its shape in that order if the program gives a vector.
    results: list[tuple[Order, Shape | None]]

    def run(self, overload: OpOverload, operands: list[Any]) -> Any:
        program, inputs = self.program, [load(operands[index]) for index, load in self.sources]
        if program.is_random:
            inputs.append(memory.scalar(new_seed(), _SEED_TYPE))
        outputs = iter(execute(program.model, inputs, keep=True, operator=overload))
        for index, store in self.destinations:
            store(operands[index], next(outputs))
        fresh = [memory.wrap(next(outputs), *result) for result in self.results]

        def returned(index: int) -> Any:
            return fresh[index - len(self.sources)] if index >= len(self.sources) else operands[self.sources[index][0]]

        if type(program.returned) is int:
            return returned(program.returned)
        return pytree.tree_map_only(int, returned, program.returned)


class EagerOperator:
    """A scalar such as `alpha` is specialised until a call brings another value. From then on it is an input."""

    def __init__(self, overload: OpOverload) -> None:
        self._overload = overload
        self._schema_arguments = {each.name: each for each in schema_of(overload).arguments}
        self._takes_number = {name: _takes_number(each.type) for name, each in self._schema_arguments.items()}
        self._entries: dict[Hashable, list[_CacheEntry]] = {}
        self._programs: defaultdict[str, list[CompiledOperator]] = defaultdict(list)
        self._first_numbers: dict[str, dict[int, Any]] = {}

    def __call__(self, *positional: Any, **named: Any) -> Any:
        # Arithmetic on integers that gives floats gives the default type.
        signature: list[Hashable] = [torch.get_default_dtype(), *named]
        operands: list[Any] = []
        for name, value in (*zip(self._schema_arguments, positional, strict=False), *named.items()):
            _describe(value, self._takes_number[name], signature, operands)
        key = tuple(signature)
        for entry in self._entries.get(key, ()):
            if not entry.constants or all(_is_same(operands[x], value) for x, value in entry.constants.items()):
                return entry.run(self._overload, operands)
        with compiling():
            try:
                entry = self._bind(positional, named, operands, may_vary=True)
            except UnsupportedError:
                # The operator may need to know a number in order to be traced or translated.
                entry = self._bind(positional, named, operands, may_vary=False)
        if len(self._entries) >= _MAX_CACHE_ENTRIES:
            self._entries.clear()
        self._entries.setdefault(key, []).append(entry)
        return entry.run(self._overload, operands)

    def _bind(
        self, positional: Sequence[Any], named: dict[str, Any], operands: Sequence[Any], may_vary: bool
    ) -> _CacheEntry:
        given = [x for x in operands if isinstance(x, torch.Tensor)]
        self._check(given)
        flattened = _common_layout(given) if torch.Tag.pointwise in self._overload.tags else None
        numbers = {index: x for index, x in enumerate(operands) if not isinstance(x, torch.Tensor)}
        first = self._first_numbers.setdefault(repr([getattr(x, "dtype", type(x)) for x in operands]), numbers)
        constants = {at: x for at, x in numbers.items() if not may_vary or type(x) is bool or _is_same(x, first[at])}
        sources: list[tuple[int, Callable[[Any], Any]]] = []
        stores: dict[int, Callable[[Any, Any], None]] = {}
        shapes: list[Shape] = []
        indices = iter(range(len(operands)))

        def abstract(name: str, value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [abstract(name, each) for each in value]
            if isinstance(value, torch.Tensor):
                order = memory.order_of(value)
                layout = Layout.of(value, order, is_flat=(is_flat := bool(flattened and order)))
                stores[len(sources)] = partial(_to_host, order) if value.is_cpu else layout.store
                sources.append((next(indices), partial(_from_host, order, layout) if value.is_cpu else layout.load))
                shapes.append(layout.seen)
                # The tuned convolutions are built around their filters' sizes.
                is_fixed = name == "weight" and "conv" in self._overload.name()
                return AbstractInput(value.dtype, (0,) if is_flat else order, len(shapes[-1]), is_fixed)
            if name in _SIZES and type(value) is int:
                sources.append((0, lambda _: memory.sizes_as_tensor(value)))
                shapes.append((value, 0))
                return AbstractInput(torch.uint8, None, 2)
            if _is_number(value, self._takes_number[name]) and (index := next(indices)) not in constants:
                dtype = _number_type(value, given)
                sources.append((index, partial(memory.scalar, dtype=dtype_of(dtype).numpy)))
                shapes.append(())
                return AbstractInput(dtype, None, 0)
            return torch.device("cpu") if isinstance(value, torch.device) else value

        arguments = (
            [abstract(name, value) for name, value in zip(self._schema_arguments, positional, strict=False)],
            {name: abstract(name, value) for name, value in named.items()},
        )
        programs = self._programs[repr((torch.get_default_dtype(), arguments))]
        if (program := next((each for each in programs if each.guards_hold(shapes)), None)) is None:
            programs.append(program := CompiledOperator(self._overload, arguments, shapes))
        destinations = [(sources[index][0], stores[index]) for index in program.changed]
        return _CacheEntry(program, constants, sources, destinations, [flattened or (x, None) for x in program.orders])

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


def _to_host(order: Order, tensor: torch.Tensor, value: DeviceTensor) -> None:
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


class AbstractInput(NamedTuple):
    """The abstract value of an argument that is an input of the compiled code."""

    dtype: torch.dtype
    #: A tensor's axes as they lie in memory. None is for a number, and for a size, whose shape is `(size, 0)`.
    order: Order | None
    rank: int
    is_fixed: bool = False


def _is_input(leaf: object) -> bool:
    return isinstance(leaf, AbstractInput)


class CompiledOperator:
    """One overload, for all calls that differ only in sizes and in scalar inputs.

    Its outputs are the new values of the inputs in `changed`, and then the fresh results.
    """

    def __init__(self, overload: OpOverload, arguments: Any, shapes: Sequence[Shape]) -> None:
        self._overload = overload
        self._leaves, self._structure = pytree.tree_flatten(arguments, _is_input)
        self._inputs: list[AbstractInput] = list(filter(_is_input, self._leaves))
        self.changed: list[int] = []
        #: The order of each fresh result's axes.
        self.orders: list[Order] = []
        #: What the operator returns, in which a tensor is its index among the inputs and then the fresh results.
        self.returned: Any = None
        # We are inside a kernel, where the thread has most of the dispatcher turned off.
        with ThreadPoolExecutor(1) as fresh_thread:
            fresh_thread.submit(self._compile, shapes).result()
        self.is_random = self.model.inputs[-1].name == SEED

    def _compile(self, shapes: Sequence[Shape]) -> None:
        tracer, overload = FakeTracer(), self._overload
        examples = [
            tracer.dynamic_tensor(shape, () if each.is_fixed else range(len(shape)), each.dtype)
            for each, shape in zip(self._inputs, shapes, strict=True)
        ]
        extras = {} if overload in converters() else get_decompositions([overload])
        try:
            self._module = tracer.graph_of(self._run, examples, extras)
        except _UNTRACEABLE:
            raise self._unsupported("it is not supported") from None
        graph = self._module.graph
        placeholders, outputs = inputs_and_outputs(graph)
        self.changed = [index for index, node in enumerate(placeholders) if outputs[index] is not node]
        self._outputs = [*(outputs[index] for index in self.changed), *outputs[len(placeholders) :]]
        try:
            prune_to(graph, self._outputs)
            self.model = ocl_options().compile(self._network(), self._network)
        except UnsupportedNodesError as error:
            node, reason = next(iter(error.reasons.items()))
            subject = "it" if node.target is overload else f"it needs {operator_name(node)}, which"
            raise self._unsupported(f"{subject} {reason}") from None
        except ModelError as error:
            raise OperatorError(*error.args) from None
        self.guards_hold = tracer.guard(examples)

    def _run(self, *given: torch.Tensor) -> list[torch.Tensor]:
        values = list(map(_as_argument, self._inputs, given))
        rest = iter(values)
        leaves = [next(rest) if _is_input(leaf) else leaf for leaf in self._leaves]
        positional, named = pytree.tree_unflatten(leaves, self._structure)
        results = decompositions.traced().get(self._overload, self._overload)(*positional, **named)
        aliases = (
            {id(value): index for index, value in enumerate(values)} if schema_of(self._overload).is_mutable else {}
        )
        fresh: list[torch.Tensor] = []

        def numbered(result: torch.Tensor) -> int:
            if id(result) in aliases:
                return aliases[id(result)]
            self.orders.append(tuple(memory_order(result)))
            fresh.append(result.permute(self.orders[-1]))
            return len(given) + len(fresh) - 1

        if not all(leaf is None or torch.is_tensor(leaf) for leaf in pytree.tree_leaves(results)):
            raise self._unsupported("it gives more than tensors")
        self.returned = pytree.tree_map_only(torch.Tensor, numbered, results)
        return [*given, *fresh]

    def _unsupported(self, reason: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self._overload} cannot run on 'ocl': {reason}. Move its tensors to the CPU for this call."
        )

    def _network(self) -> Network:
        placeholders = self._module.graph.find_nodes(op="placeholder")
        builder = NetworkBuilder(is_seeded=True)
        builder.add_placeholders({f"argument {index}": node for index, node in enumerate(placeholders)})
        with building(builder.graph):
            builder.run(self._module.graph.nodes)
            outputs = {f"result {index}": builder.value(node) for index, node in enumerate(self._outputs)}
        return builder.finish(outputs)


def _as_argument(kind: AbstractInput, stored: torch.Tensor) -> Any:
    if kind.order is None:
        return stored.shape[0] if kind.rank else stored.item()
    is_in_order = list(kind.order) == sorted(kind.order)
    return stored if is_in_order else stored.permute([kind.order.index(axis) for axis in range(kind.rank)])
