"""Runs StableHLO's operations through their converters, with every call inlined, and names what they build."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from tensorkiln import ops
from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.operands import check_growth, naming_errors
from tensorkiln.frontends.stablehlo.module import Block, Dense, Function, Operation, Type, type_of
from tensorkiln.frontends.stablehlo.registry import Converter, converters
from tensorkiln.graph import Tensor, building, current_graph, current_origins
from tensorkiln.ops.special.fft import Complex
from tensorkiln.sizes import Symbol

#: Inlining and unrolling can make a short file stand for any number of operations.
MAX_OPERATIONS = 1_000_000
_MAX_CALL_DEPTH = 48


@dataclass(frozen=True)
class Bundle:
    """A tuple, or with no members a token."""

    members: Sequence[Value] = ()


Value: TypeAlias = Tensor | Complex | Bundle


def tensors_in(values: Sequence[Value]) -> list[Tensor]:
    nested = ([x] if isinstance(x, Tensor) else x if isinstance(x, Complex) else tensors_in(x.members) for x in values)
    return [tensor for tensors in nested for tensor in tensors]


def with_tensors(values: Sequence[Value], tensors: Sequence[Tensor]) -> list[Value]:
    """The inverse of `tensors_in`: values of the same structure."""
    rest = iter(tensors)

    def rebuilt(x: Value) -> Value:
        if isinstance(x, Bundle):
            return Bundle([rebuilt(member) for member in x.members])
        return next(rest) if isinstance(x, Tensor) else Complex(next(rest), next(rest))

    return [rebuilt(x) for x in values]


class Translation:
    """The state of one import."""

    def __init__(self, functions: Mapping[str, Function]) -> None:
        self.functions = functions
        self.definitions = {
            result: operation
            for function in functions.values()
            for operation in function.body.walk()
            for result in operation.results
        }
        #: Each tensor by its name, for the diagnostics.
        self.tensors: dict[str, Tensor] = {}
        #: The symbols that count the iterations of loops.
        self.counters: set[Symbol] = set()
        #: For the functions that are named like JAX's random number generator, whether they are it.
        self.generators: dict[str, bool] = {}
        self.operations_left = MAX_OPERATIONS
        self._uses_of_names = Counter[str]()
        self._inlined_sizes: dict[str, int] = {}

    def unique(self, name: str) -> str:
        self._uses_of_names[name] += 1
        return name if (uses := self._uses_of_names[name]) == 1 else f"{name}_{uses - 1}"

    def inlined_size(self, block: Block, depth: int = 0) -> int:
        """How many operations a block has once its calls are inlined."""
        if depth > _MAX_CALL_DEPTH:
            raise UnsupportedError(f"has a function that calls itself, or calls more than {_MAX_CALL_DEPTH} deep")
        total = 0
        for operation in block.walk():
            callee: str = operation.attributes.get("callee") or operation.attributes.get("decomposition", "")
            if callee in self.functions and callee not in self._inlined_sizes:
                self._inlined_sizes[callee] = self.inlined_size(self.functions[callee].body, depth + 1)
            total += 1 + self._inlined_sizes.get(callee, 0)
        return total


@dataclass(frozen=True)
class Frame:
    """One call of a function."""

    translation: Translation
    #: The name stack of the call, in front of those inside.
    scope: tuple[str, ...] = ()
    #: The caller's line of source, for operations that have none.
    place: str = ""
    #: Whether a region for scalars is being run on whole tensors.
    is_mapped: bool = False
    values: dict[int, Value] = field(default_factory=dict)

    def run(self, block: Block, arguments: Sequence[Value]) -> list[Value]:
        self.values.update(zip(block.arguments, arguments, strict=True))
        self.run_operations(block.operations)
        return [self.values[value] for value in block.returned]

    def run_operations(self, operations: Sequence[Operation]) -> None:
        """Neighbours from one line and scope are one operation of the source, whose last result takes its name."""
        translation, name, last = self.translation, "", None
        for operation in operations:
            translation.operations_left -= 1
            if translation.operations_left < 0:
                raise UnsupportedError(f"has over {MAX_OPERATIONS:,} operations once its calls are inlined")
            scope = self._scope_of(operation)
            if operation.name in ("constant", "func.call") or self.is_mapped:
                call = Call(self, operation, scope, "/".join(scope) or operation.name)
                origins = current_origins()
            else:
                if not operation.scope or last != (operation.scope, operation.place):
                    name = translation.unique("/".join(scope if operation.scope else (*scope, operation.name)))
                last, call, origins = (operation.scope, operation.place), Call(self, operation, scope, name), (name,)
            with building(current_graph(), origins):
                results = call.convert([self.values[value] for value in operation.operands])
            self.values.update(zip(operation.results, results, strict=True))
            if origins == (call.label,):
                self._name(call.label, results)

    def _scope_of(self, operation: Operation) -> tuple[str, ...]:
        """Each `jit(f)` becomes `f`, or is left out if it is the model itself."""
        scope = list(self.scope)
        for part in filter(None, operation.scope.split("/")):
            if not (jitted := re.fullmatch(r"p?jit\((.*)\)", part)) or scope:
                scope.append(jitted[1] if jitted else part)
        return tuple(scope)

    def _name(self, name: str, results: Sequence[Value]) -> None:
        tensors = self.translation.tensors
        for position, x in enumerate(results):
            if isinstance(x, Tensor) and not x.name and not x.is_constant and not isinstance(x.operator, ops.Sizes):
                x.name = f"{name}:{position}" if position else name
                if earlier := tensors.get(x.name):
                    earlier.name = ""
                tensors[x.name] = x


@dataclass(frozen=True)
class Call:
    """An operation, as its converter sees it."""

    frame: Frame
    operation: Operation
    scope: tuple[str, ...]
    #: What errors and profiles call it.
    label: str

    @property
    def name(self) -> str:
        return self.operation.name

    def __getitem__(self, name: str) -> Any:
        return self.operation.attributes[name]

    def get(self, name: str, default: Any = None) -> Any:
        """An optional attribute. A tensor comes as lists."""
        value = self.operation.attributes.get(name, default)
        return value.listed() if isinstance(value, Dense) else value

    def type(self, position: int = 0) -> Type:
        """That of a result which is a tensor."""
        type = type_of(self.operation.types[position])
        assert type
        return type

    @property
    def dtype(self) -> DType:
        return self.type().dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The first result's, for an operation that needs it to be static."""
        if None in (shape := self.type().shape):
            raise ModelError(f"gives a {self.operation.types[0]}, but nothing says what its dynamic sizes are")
        return tuple(size or 0 for size in shape)

    def function(self, name: str) -> Block:
        if name not in (functions := self.frame.translation.functions):
            raise UnsupportedError(f"calls '{name}', whose body is not in the module")
        return functions[name].body

    def inline(self, function: str, arguments: Sequence[Value]) -> list[Value]:
        frame = replace(self.frame, scope=self.scope, place=self.operation.place or self.frame.place, values={})
        return frame.run(self.function(function), arguments)

    def mapped(self, region: Block, arguments: Sequence[Value]) -> list[Any]:
        """A region's results for each element of these tensors, which broadcast to one shape."""
        shape = ops.broadcast_shape(*(x.shape for x in tensors_in(arguments)))
        results = replace(self.frame, is_mapped=True).run(region, arguments)
        return with_tensors(results, [ops.broadcast_to(x, shape) for x in tensors_in(results)])

    def as_operation(self, name: str, attributes: Mapping[str, Any]) -> Call:
        return replace(self, operation=self.operation._replace(name=name, attributes=dict(attributes)))

    def convert(self, operands: Sequence[Value]) -> list[Value]:
        with naming_errors(self.label, self._kind(), operands):
            results = self.apply(operands)
            check_growth(operands, results)
            if self.frame.is_mapped:
                return results
            return [_conformed(x, type_of(type)) for x, type in zip(results, self.operation.types, strict=True)]

    def apply(self, operands: Sequence[Value]) -> list[Value]:
        if (found := converters().get(self.name)) is None:
            raise UnsupportedError(_refusal(self.name))
        if self.frame.is_mapped and not found.is_elementwise:
            if self.name in ("reshape", "broadcast_in_dim") and not self.shape:
                return [operands[0]]
            raise UnsupportedError("is not elementwise, as all must be in the region of a reduction, a sort or a map")
        results = self._choose(found, operands)(self, *operands)
        return results if isinstance(results, list) else [results]

    def _choose(self, found: Converter, operands: Sequence[Value]) -> Callable[..., Any]:
        if found.takes_any_value or all(isinstance(x, Tensor) for x in operands):
            return found.function
        if for_complex := converters().get(f"complex {self.name}"):
            return for_complex.function
        if not found.moves:
            raise UnsupportedError("is not supported for complex numbers")

        def by_parts(call: Call, *given: Any) -> Complex:
            moved, others = given[: found.moves], given[found.moves :]
            return Complex(*(found.function(call, *parts, *others) for parts in zip(*moved, strict=True)))

        return by_parts

    def _kind(self) -> str:
        kind = self.name if "." in self.name else f"stablehlo.{self.name}"
        target, place = self.operation.attributes.get("call_target_name"), self.operation.place or self.frame.place
        return kind + (f" @{target}" if target else "") + (f", at {place}" if place else "")


def _refusal(name: str) -> str:
    if re.match("all_|collective_|reduce_scatter|cross_replica|async_|send|recv|(in|out)feed", name):
        return "communicates with other devices or the host, which is not supported. Export the model for one device"
    if name.startswith("rng"):
        return "draws numbers that StableHLO leaves undefined, which is not supported. Use JAX's default, threefry2x32"
    if re.match("@.*(callback|debug)", name):
        return "calls back into Python, which a compiled model never does"
    if re.match("@(lapack|cu|hip)", name):
        return "calls a library of the platform that it was exported for. Compile the jitted function itself"
    return "is not supported"


def _conformed(value: Value, type: Type | None) -> Value:
    """With the static sizes of its declared type, which may say more than its operands did."""
    if type is None or isinstance(value, Bundle):
        return value
    if isinstance(value, Complex):
        return Complex(*(_with_type(part, type) for part in value))
    if type.is_complex:
        raise UnsupportedError("is not supported for complex numbers")
    return _with_type(value, type)


def _with_type(x: Tensor, type: Type) -> Tensor:
    if x.dtype is not type.dtype or x.rank != len(type.shape):
        raise ModelError(f"gives a {x.type}, but declares a tensor of {type.dtype} with {len(type.shape)} axes")
    if x.shape == type.shape:
        return x
    shape = tuple(own if declared is None else declared for own, declared in zip(x.shape, type.shape, strict=True))
    return x if x.shape == shape else ops.with_shape(x, shape)
