"""Kernel memoisation: a dispatch that is alike an earlier one takes that one's code, with its own buffers.

Most of a network's layers repeat, and building a kernel is the largest part of a compile. A kernel is built by a
function from its arguments, so two are alike if those are. Closures are compared by their code and by all that they
capture, which is why a planner declares nothing. Its `build` must only be pure, and ask of a captured `Tensor` nothing
but its type and constancy, and of a `Node` nothing but its operator and those of its tensors.

Under `TENSORKILN_DEBUG` each kernel is built anyway, and held against the one that is reused.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from enum import Enum
from functools import cache, partial
from types import CellType, FunctionType, MethodType, NoneType
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from tensorkiln import ops, settings
from tensorkiln.errors import CompilerError
from tensorkiln.graph import Node, Tensor, TensorType
from tensorkiln.host.program import CALL, Stored
from tensorkiln.kernel import ENTROPY, STATUS, THREADS, Buffer, Kernel
from tensorkiln.kernel.ir import Fault
from tensorkiln.schedule.epilogue import FusedEpilogue
from tensorkiln.schedule.layout import name_of, new_stored
from tensorkiln.schedule.operands import FusedAccessor, FusedKernel
from tensorkiln.sizes import Atom, Expression, Size, Symbol, substitute, symbols_of
from tensorkiln.sizes.polynomial import ordered_terms
from tensorkiln.targets import Target

#: The tensors for which a kernel has chosen memory as it was built.
Writes: TypeAlias = dict[Tensor, Stored]
_Thing = TypeVar("_Thing")

_PLAIN_VALUES = (int, str, NoneType, Enum, Target, bytes, range)
#: Equality would confuse 1 with 1.0 and True, and the two zeros.
_SPELT_VALUES = (bool, float, np.generic)
_MAX_ARRAY_BYTES = 1 << 16
#: A size that is nested more deeply, or has more symbols, is not worth comparing up to renaming.
_MAX_DEPTH, _MAX_SYMBOLS = 8, 16


class Built(NamedTuple):
    """A kernel, with the nodes that it has inlined and the memory that it touches."""

    kernel: Kernel
    nodes: list[Node]
    reads: list[Stored]
    writes: Writes


class KernelCache:
    def __init__(self) -> None:
        self._known: dict[object, tuple[_Signature, Built]] = {}

    def build(self, fused: FusedKernel, function: Callable[..., Writes], *arguments: object) -> Built:
        """The outcome of `function(fused, *arguments)`, which runs only if no call like it has."""
        signature = _Signature(fused)
        key = fused.k.function.name, signature.of((function, *arguments)), signature.fixed_symbols()
        if (known := self._known.get(key)) and (built := _rebound(*known, signature)):
            # With other symbols the algebra may spell the same code differently.
            if settings.debug() and known[0].symbols == signature.symbols:
                _verify(built, _built(fused, function, arguments))
        elif _is_reusable(built := _built(fused, function, arguments), signature):
            self._known[key] = signature, built
        if fused.starts:
            known_sizes = [x if isinstance(x, Buffer) else substitute(x, fused.starts) for x in built.kernel.arguments]
            built = built._replace(kernel=replace(built.kernel, arguments=known_sizes))
        return built._replace(nodes=list(dict.fromkeys([*fused.nodes, *built.nodes])))


def _built(fused: FusedKernel, function: Callable[..., Writes], arguments: Iterable[object]) -> Built:
    before, fused.nodes = fused.nodes, {}
    writes = function(fused, *arguments)
    inlined, fused.nodes = fused.nodes, before
    return Built(fused.k.finish(), list(inlined), list(fused.reads), writes)


def _is_reusable(built: Built, signature: _Signature) -> bool:
    return all(x in signature for x in (*built.nodes, *built.reads, *built.writes))


def _rebound(old: _Signature, built: Built, new: _Signature) -> Built | None:
    """The same code, on the counterparts of all that it touches. None if its faults have no clear counterparts."""

    def counterpart(thing: _Thing) -> _Thing:
        found: _Thing = new.things[old.number(thing)]
        return found

    renamed = {before: now.size for before, now in zip(old.symbols, new.symbols, strict=True) if before is not now}

    def respelled(size: Size) -> Size:
        return size if renamed.keys().isdisjoint(symbols_of(size)) else substitute(size, renamed)

    # A fault names the nodes and the tensors of its own dispatch.
    blamed = [(old.origins, new.origins), *((node.origins, counterpart(node).origins) for node in built.nodes)]
    names = [(stored.name, counterpart(tensor)) for tensor, stored in built.writes.items()]
    faults: list[Fault] = []
    for fault in built.kernel.faults:
        fault = fault._replace(sizes=tuple(map(respelled, fault.sizes)))
        if fault.overflowed is None:
            candidates = {fault._replace(origins=now) for before, now in blamed if before == fault.origins}
        else:
            candidates = {_overflow_of(tensor, fault) for name, tensor in names if name == fault.overflowed}
        if len(candidates) != 1 or not candidates.isdisjoint(faults):
            return None
        faults += candidates

    writes, buffers = {}, {STATUS: STATUS, ENTROPY: ENTROPY}
    for tensor, stored in built.writes.items():
        writes[counterpart(tensor)] = own = new_stored(counterpart(tensor), stored.order, stored.buffer.dtype)
        buffers[stored.buffer] = own.buffer

    def rebound(argument: Buffer | Size) -> Buffer | Size:
        if not isinstance(argument, Buffer):
            return respelled(argument)
        if argument in old:
            return counterpart(argument)
        # A buffer that the kernel has made for itself, as a GPU's scratch memory is, is made again.
        return buffers.get(argument) or replace(argument, count=respelled(argument.count))

    tasks, scratch_bytes = map(respelled, (built.kernel.tasks, built.kernel.scratch_bytes))
    arguments = list(map(rebound, built.kernel.arguments))
    kernel = replace(built.kernel, arguments=arguments, tasks=tasks, scratch_bytes=scratch_bytes, faults=faults)
    return Built(kernel, list(map(counterpart, built.nodes)), list(map(counterpart, built.reads)), writes)


def _overflow_of(tensor: Tensor, other: Fault) -> Fault:
    """The fault that reports this tensor's overflow, as `other` does another's."""
    name, origins = name_of(tensor), tensor.node.origins[-1:] if tensor.node else ()
    before, now = (f"'{each}'".replace("{", "{{").replace("}", "}}") for each in (other.overflowed, name))
    return Fault(other.message.replace(before, now, 1), other.sizes, origins, name)


def _verify(reused: Built, fresh: Built) -> None:
    from tensorkiln.kernel.printer import format_function

    def outline(built: Built) -> list[object]:
        kernel, read = built.kernel, {stored.buffer for stored in built.reads}
        names: dict[object, object] = {stored.buffer: tensor for tensor, stored in built.writes.items()}
        arguments = [
            names.get(x, (x.dtype, x.count)) if isinstance(x, Buffer) and x not in read else x for x in kernel.arguments
        ]
        layouts = {tensor: (stored.order, stored.buffer.dtype) for tensor, stored in built.writes.items()}
        geometry = kernel.tasks, kernel.scratch_bytes, kernel.items, kernel.local_bytes
        return [format_function(kernel.function), arguments, geometry, kernel.faults, built.nodes, built.reads, layouts]

    if outline(reused) != outline(fresh):
        raise CompilerError(
            f"the kernel '{fresh.kernel.function.name}' of {fresh.nodes} differs from one that was built from equal "
            "arguments. Does its `build` look into the graph, or keep state?"
        )


class _Signature:
    """Describes a kernel's arguments. Things that have an identity are numbered, so the description is of a shape.

    Things at the same number in two equal signatures are counterparts.
    """

    def __init__(self, fused: FusedKernel) -> None:
        self._memory, self._operator_of, self.origins = fused.memory, fused.operator_of, fused.k.origins
        self.things: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._described: set[Tensor] = set()
        #: Sizes are compared up to a renaming of these, for each layer of a decoder has its own.
        self.symbols: list[Symbol] = []
        self._sizes: dict[Size, int] = {}
        self._may_rename = True

    def __contains__(self, thing: object) -> bool:
        return id(thing) in self._numbers

    def number(self, thing: object) -> int:
        number = self._numbers.setdefault(id(thing), len(self.things))
        if number == len(self.things):
            self.things.append(thing)
        return number

    def fixed_symbols(self) -> object:
        """To complete a description. A size that was not looked into might hold any of them."""
        return None if self._may_rename else tuple(self.symbols)

    def of(self, value: Any) -> object:
        """A hashable that is equal only for values that a kernel cannot tell apart."""
        kind: Any = type(value)
        if kind is Expression:
            return self._size(value, 0)
        if kind is TensorType:
            return self._type(value)
        if isinstance(value, _SPELT_VALUES):
            return kind, repr(value)
        if isinstance(value, _PLAIN_VALUES):
            return value
        if isinstance(value, tuple | list | set | frozenset):
            return kind, *map(self.of, value)
        if isinstance(value, dict):
            return kind, *map(self.of, value.items())
        if (names := _compared_fields(kind)) is not None:
            return kind, *(self.of(getattr(value, name)) for name in names)
        if isinstance(value, np.ndarray) and value.nbytes <= _MAX_ARRAY_BYTES and not value.dtype.hasobject:
            return kind, value.dtype, value.shape, value.tobytes()
        # A function may capture itself.
        is_new, number = value not in self, self.number(value)
        return kind, number, self._content(value) if is_new else None

    def _content(self, value: Any) -> object:
        match value:
            case Tensor():
                return self._type(value.type), value.is_constant
            case Node():
                return self.of((value.operator, value.inputs, value.outputs))
            case Stored():
                return self.of((value.buffer, value.shape, value.alias)), value.order
            case Buffer():
                return value.dtype
            case Atom():
                return self._atom(value, 0)
            case FusedAccessor():
                return self._accessor(value)
            case FusedEpilogue():
                return self._epilogue(value)
            case FunctionType():
                captured = [_held_by(cell) for cell in value.__closure__ or ()]
                return id(value.__code__), self.of((captured, value.__defaults__, value.__kwdefaults__))
            case MethodType():
                return self.of((value.__func__, value.__self__))
            case partial():
                return self.of((value.func, value.args, value.keywords))
        return id(value)  # What is of no known kind equals only itself.

    def _type(self, type: TensorType) -> object:
        return type.dtype, *[self._size(size, 0) for size in type.shape]

    def _size(self, size: Size, depth: int) -> object:
        if not isinstance(size, Expression):
            return size
        if size in self._sizes:
            return Expression, self._sizes[size]
        self._sizes[size] = len(self._sizes)
        if depth > _MAX_DEPTH or len(symbols_of(size)) > _MAX_SYMBOLS:
            self._may_rename = False
            return size
        terms: list[object] = []
        for monomial, coefficient in ordered_terms(size):
            terms.append((coefficient, *[self.number(x) if x in self else self._atom(x, depth) for x in monomial]))
        return tuple(terms)

    def _atom(self, atom: Atom, depth: int) -> object:
        self.number(atom)
        if not isinstance(atom, Symbol):
            return type(atom), *[self._size(operand, depth + 1) for operand in atom.operands]
        if atom is THREADS or atom is CALL:  # A kernel may use these without being given them.
            return atom
        self.symbols.append(atom)
        return atom.lowest, atom.guess, self._size(atom.below, depth + 1)

    def _accessor(self, accessor: FusedAccessor) -> object:
        tensor = accessor.tensor
        if accessor.copy:
            return self._type(tensor.type), repr(ops.number_in(tensor)), self.of(accessor.copy)
        return self._computed(tensor) if accessor.is_made_here else self._operand(tensor)

    def _epilogue(self, epilogue: FusedEpilogue) -> object:
        anchor, *others = epilogue.members
        self._described.update(epilogue.members)
        members = self.number(anchor.node), self.of(anchor), *map(self._computed, others)
        return members, *map(epilogue.placement, epilogue.members)

    def _operand(self, tensor: Tensor) -> object:
        """How `FusedKernel.element` comes by it."""
        if tensor in self._described:
            return self.number(tensor)
        self._described.add(tensor)
        if (number := ops.number_in(tensor)) is not None:
            return self.number(tensor), self._type(tensor.type), repr(number)
        if stored := self._memory.find(tensor):
            return self.number(tensor), self._type(tensor.type), self.of(stored)
        return self._computed(tensor)

    def _computed(self, tensor: Tensor) -> object:
        node = tensor.node
        assert node
        own = self.number(tensor), self.number(node), self._type(tensor.type), self.of(self._operator_of(node))
        return own, *map(self._operand, node.inputs)


@cache
def _compared_fields(kind: Any) -> tuple[str, ...] | None:
    """Of a dataclass that is a value, and has no identity."""
    is_value = hasattr(kind, "__dataclass_params__") and kind.__dataclass_params__.eq
    return tuple(field.name for field in fields(kind)) if is_value else None


def _held_by(cell: CellType) -> tuple[object, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:  # The variable has not been assigned.
        return ()
