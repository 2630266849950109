"""OpenCL C for types, literals and single instructions.

A work-item has no vector arithmetic, so each lane is a variable of its own, and moving lanes about costs no text. Only
aligned loads and stores, and intrinsics, use OpenCL's vectors. Lanes of 8 or 16 bits that are loaded together stay
packed in 32-bit words until one is used, since a driver would give each a register, even to move them all again.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from typing import ClassVar

import numpy as np

from tensorkiln.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, UINT32, DType
from tensorkiln.emit.opencl.intrinsics import INTRINSICS, Intrinsic
from tensorkiln.errors import CompilerError
from tensorkiln.kernel import MAX_ACCESS_BYTES, Opcode, Value

Lanes = list[str]

_ANY_TYPE = {
    Opcode.ADD: "{} + {}",
    Opcode.SUBTRACT: "{} - {}",
    Opcode.MULTIPLY: "{} * {}",
    Opcode.DIVIDE: "{} / {}",
    Opcode.REMAINDER: "{} % {}",
    Opcode.MULTIPLY_ADD: "fma({}, {}, {})",
    Opcode.NEGATE: "-{}",
    Opcode.SQUARE_ROOT: "sqrt({})",
    Opcode.MINIMUM: "{0} < {1} ? {0} : {1}",
    Opcode.MAXIMUM: "{0} > {1} ? {0} : {1}",
    Opcode.AND: "{} & {}",
    Opcode.OR: "{} | {}",
    Opcode.XOR: "{} ^ {}",
    Opcode.SHIFT_LEFT: "{} << {}",
    Opcode.SHIFT_RIGHT: "{} >> {}",
    Opcode.SELECT: "{} ? {} : {}",
}
#: C leaves these undefined when a signed integer overflows.
_WRAPPING = frozenset((Opcode.ADD, Opcode.SUBTRACT, Opcode.MULTIPLY, Opcode.NEGATE, Opcode.SHIFT_LEFT))
_ATOMICS = {"add": "atomic_add", "exchange": "atomic_xchg", "compare_exchange": "atomic_cmpxchg"}
_VECTOR_LANES = (2, 4, 8, 16)


class _Names(dict[Value, Lanes]):
    def __missing__(self, value: Value) -> Lanes:
        if value.opcode is not Opcode.CONSTANT:
            raise CompilerError(f"a {value.opcode.name} of type {value.type} is used where it is not defined")
        numbers = value.detail if isinstance(value.detail, tuple) else [value.detail] * value.lanes
        self[value] = lanes = [literal(number, value.dtype) for number in numbers]
        return lanes


class InstructionWriter:
    """Each of its methods for an opcode writes the lines that it needs, and gives the name of each lane."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.indent = ""
        self.names = _Names()
        #: The address space that each address points into.
        self.spaces: dict[Value, str] = {}
        #: The expression for each argument that is an address, by its number.
        self.addresses: dict[int, str] = {}
        self.intrinsics: dict[Intrinsic, None] = {}
        self._numbers = itertools.count()
        #: For lanes that are packed, the vector of words that holds just them.
        self._words: dict[tuple[str, ...], str] = {}

    def instruction(self, value: Value) -> None:
        if (write := self._WRITERS.get(value.opcode)) is None:
            raise CompilerError(f"a GPU has no {value.opcode.name}")
        self.names[value] = write(self, value)

    def line(self, text: str) -> None:
        self.lines.append(self.indent + text)

    def fresh(self) -> str:
        return f"v{next(self._numbers)}"

    def define(self, type: str, expressions: Iterable[str]) -> Lanes:
        named = {f"v{next(self._numbers)}": expression for expression in expressions}
        self.line(f"{type} {', '.join(map(' = '.join, named.items()))};")
        return list(named)

    def _each_lane(self, value: Value, form: str) -> Lanes:
        if value.lanes == 1:
            name, expression = self.fresh(), form.format(*[self.names[operand][0] for operand in value.operands])
            self.line(f"{type_name(value.dtype)} {name} = {expression};")
            return [name]
        operands = [self.names[operand] * (value.lanes // operand.lanes) for operand in value.operands]
        return self.define(type_name(value.dtype), map(form.format, *operands))

    def _use(self, name: str) -> str:
        if name not in INTRINSICS:
            raise CompilerError(f"a GPU has no function '{name}'")
        self.intrinsics[INTRINSICS[name]] = None
        return INTRINSICS[name].call

    # Arithmetic

    def _arithmetic(self, value: Value) -> Lanes:
        form, dtype = _ANY_TYPE[value.opcode], value.dtype
        if value.opcode in _WRAPPING and dtype.is_integer:
            form = form.replace("{}", "(ulong){}" if dtype.bits == 64 else "(uint){}")
        return self._each_lane(value, form)

    def _convert(self, value: Value) -> Lanes:
        old, new = value.operands[0].dtype, value.dtype
        if FLOAT16 in (old, new):
            return self._each_lane(value, self._use("widen_half" if old is FLOAT16 else "round_to_half"))
        if old.is_float and not new.is_float:
            # Small integers wrap, as they do in NumPy. A plain cast is undefined beyond the range.
            return self._each_lane(value, f"convert_{type_name(INT32 if new.bits < 32 else new)}_sat({{}})")
        return self._each_lane(value, "{}")

    def _bitcast(self, value: Value) -> Lanes:
        (x,) = value.operands
        if x.type.is_address or value.type.is_address:
            raise CompilerError("a GPU cannot turn addresses into integers")
        old, new, lanes = type_name(x.dtype), type_name(value.dtype), self.names[x]
        if x.lanes == value.lanes:
            return lanes if old == new else self._each_lane(value, f"as_{new}(({old}){{}})")
        return self._unpack(value.dtype, value.lanes, f"as_{_vector_name(value.dtype, value.lanes)}({self._packed(x)})")

    def _packed(self, value: Value) -> str:
        return vector(value.dtype, self.names[value])

    def _as_words(self, dtype: DType, lanes: Lanes) -> str:
        """The operand for a vector of `_moved_type`."""
        if not _is_packable(dtype, len(lanes)):
            return vector(dtype, lanes)
        return self._words.get(tuple(lanes)) or f"as_{_moved_type(dtype, len(lanes))}({vector(dtype, lanes)})"

    def _from_words(self, dtype: DType, lanes: int, expression: str) -> Lanes:
        """The lanes of a vector of `_moved_type`."""
        if not _is_packable(dtype, lanes):
            return self._unpack(dtype, lanes, expression)
        (name,) = self.define(_moved_type(dtype, lanes), [expression])
        parts = [f"as_{_vector_name(dtype, lanes)}({name}).s{lane:x}" for lane in range(lanes)]
        self._words[tuple(parts)] = name
        return parts

    def _unpack(self, dtype: DType, lanes: int, expression: str) -> Lanes:
        (name,) = self.define(_vector_name(dtype, lanes), [expression])
        return [f"{name}.s{lane:x}" for lane in range(lanes)] if lanes > 1 else [name]

    def _call(self, value: Value) -> Lanes:
        call = self._use(value.detail).format(*map(self._packed, value.operands))
        if value.lanes:
            return self._unpack(value.dtype, value.lanes, call)
        self.line(f"{call};")
        return []

    # Memory. A mask has a lane set, so one of a single lane means nothing.

    def _address(self, value: Value, space: str, expression: str) -> Lanes:
        self.spaces[value] = space
        (name,) = names = [self.fresh()]
        self.line(f"{space} char *{name} = {expression};")
        return names

    def _argument(self, value: Value) -> Lanes:
        number = value.detail
        return self._address(value, "__global", self.addresses[number]) if value.type.is_address else [f"a{number}"]

    def _offset(self, value: Value) -> Lanes:
        (address,), (steps,) = map(self.names.__getitem__, value.operands)
        space = self.spaces[value.operands[0]]
        return self._address(value, space, f"{address} + {'(long)' * (space == '__global')}{steps} * {value.detail}")

    def _pointer(self, address: Value, dtype: DType, lanes: int = 1) -> str:
        return f"(({self.spaces[address]} {_moved_type(dtype, lanes)} *){self.names[address][0]})"

    def _load(self, value: Value) -> Lanes:
        address, *mask = value.operands
        if mask or (width := _access_lanes(value, value)) == 1:
            return self._read(value, map(str, range(value.lanes)), mask)
        pointer = self._pointer(address, value.dtype, width)
        parts = (self._from_words(value.dtype, width, f"{pointer}[{part}]") for part in range(value.lanes // width))
        return [lane for part in parts for lane in part]

    def _read(self, value: Value, offsets: Iterable[str], mask: list[Value]) -> Lanes:
        pointer = self._pointer(value.operands[0], value.dtype)
        reads = [f"{pointer}[{offset}]" for offset in offsets]
        if mask and value.lanes > 1:
            reads = [f"{is_set} ? {read} : 0" for is_set, read in zip(self.names[mask[0]], reads, strict=True)]
        return self.define(type_name(value.dtype), reads)

    def _store(self, value: Value) -> Lanes:
        address, stored, *mask = value.operands
        if mask or (width := _access_lanes(value, stored)) == 1:
            return self._write(address, map(str, range(stored.lanes)), stored, mask)
        pointer, lanes = self._pointer(address, stored.dtype, width), self.names[stored]
        for part in range(stored.lanes // width):
            self.line(f"{pointer}[{part}] = {self._as_words(stored.dtype, lanes[part * width :][:width])};")
        return []

    def _scatter(self, value: Value) -> Lanes:
        address, offsets, stored, *mask = value.operands
        return self._write(address, self.names[offsets], stored, mask)

    def _write(self, address: Value, offsets: Iterable[str], stored: Value, mask: list[Value]) -> Lanes:
        pointer = self._pointer(address, stored.dtype)
        for lane, (offset, element) in enumerate(zip(offsets, self.names[stored], strict=True)):
            guard = f"if ({self.names[mask[0]][lane]}) " if mask and stored.lanes > 1 else ""
            self.line(f"{guard}{pointer}[{offset}] = {element};")
        return []

    def _prefetch(self, value: Value) -> Lanes:
        self.line(f"{self._use('prefetch').format(self._packed(value.operands[0]))};")
        return []

    def _atomic(self, value: Value) -> Lanes:
        address, *operands = value.operands
        if value.detail not in _ATOMICS or not (value.dtype.is_integer and value.dtype.bits == 32):
            raise CompilerError(f"a GPU has no atomic {value.detail} of {value.type}")
        arguments = ", ".join([self._pointer(address, value.dtype), *map(self._packed, operands)])
        return self.define(type_name(value.dtype), [f"{_ATOMICS[value.detail]}({arguments})"])

    # Variables

    def _variable(self, value: Value) -> Lanes:
        if _is_packable(value.dtype, value.lanes):
            return self._from_words(value.dtype, value.lanes, "0")
        return self.define(type_name(value.dtype), "0" * value.lanes)

    def _contents(self, value: Value) -> Lanes:
        if _is_packable(value.dtype, value.lanes):
            return self._from_words(value.dtype, value.lanes, self._words[tuple(self.names[value.operands[0]])])
        return self._each_lane(value, "{}")

    def _assign(self, value: Value) -> Lanes:
        cells, lanes = map(self.names.__getitem__, value.operands)
        if words := self._words.get(tuple(cells)):
            cells, lanes = [words], [self._as_words(value.operands[0].dtype, lanes)]
        self.line(" ".join(f"{cell} = {lane};" for cell, lane in zip(cells, lanes, strict=True)))
        return []

    def _shuffle(self, value: Value) -> Lanes:
        lanes = [lane for operand in value.operands for lane in self.names[operand]]
        return [lanes[lane_number] for lane_number in value.detail]

    _WRITERS: ClassVar[dict[Opcode, Callable[[InstructionWriter, Value], Lanes]]] = {
        **dict.fromkeys(_ANY_TYPE, _arithmetic),
        Opcode.ARGUMENT: _argument,
        Opcode.ABSOLUTE: lambda self, value: self._each_lane(value, "fabs({})" if value.dtype.is_float else "abs({})"),
        Opcode.ROUND: lambda self, value: self._each_lane(value, value.detail.replace("even", "rint") + "({})"),
        Opcode.COMPARE: lambda self, value: self._each_lane(value, f"{{}} {value.detail} {{}}"),
        Opcode.CONVERT: _convert,
        Opcode.BITCAST: _bitcast,
        Opcode.SPLAT: lambda self, value: self.names[value.operands[0]] * value.lanes,
        Opcode.EXTRACT: lambda self, value: [self.names[value.operands[0]][value.detail]],
        Opcode.SHUFFLE: _shuffle,
        Opcode.ANY: lambda self, value: self.define(type_name(BOOL), [" | ".join(self.names[value.operands[0]])]),
        Opcode.OFFSET: _offset,
        Opcode.INTRINSIC: _call,
        Opcode.LOAD: _load,
        Opcode.STORE: _store,
        Opcode.GATHER: lambda self, value: self._read(value, self.names[value.operands[1]], [*value.operands[2:]]),
        Opcode.SCATTER: _scatter,
        Opcode.PREFETCH: _prefetch,
        Opcode.VARIABLE: _variable,
        Opcode.READ: _contents,
        Opcode.WRITE: _assign,
        Opcode.CALL: _call,
        Opcode.ATOMIC: _atomic,
    }


def _vector_name(dtype: DType, lanes: int) -> str:
    return type_name(dtype) + (str(lanes) if lanes > 1 else "")


def _is_packable(dtype: DType, lanes: int) -> bool:
    """Not into a single word: C lets vectors alias any type, but not scalars."""
    return dtype is not BOOL and dtype.bits < 32 and lanes * dtype.itemsize in (8, 16)


def _moved_type(dtype: DType, lanes: int) -> str:
    return (
        _vector_name(UINT32, lanes * dtype.itemsize // 4) if _is_packable(dtype, lanes) else _vector_name(dtype, lanes)
    )


def _access_lanes(access: Value, moved: Value) -> int:
    """How many lanes one load or store can move."""
    is_whole = access.detail and moved.lanes in _VECTOR_LANES
    return min(moved.lanes, MAX_ACCESS_BYTES // moved.dtype.itemsize) if is_whole else 1


_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}
# Few devices compute with `half`, so its bits travel as an integer.
_OTHERS = {BOOL: "bool", FLOAT16: "ushort", FLOAT32: "float", FLOAT64: "double"}


def type_name(dtype: DType) -> str:
    return _OTHERS.get(dtype) or "u" * (dtype.kind == "unsigned") + _INTEGERS[dtype.bits]


def literal(number: float, dtype: DType) -> str:
    if dtype is BOOL:
        return "true" if number else "false"
    if dtype.is_float:
        with np.errstate(over="ignore"):
            rounded = float(dtype.numpy.type(number))
        if math.isfinite(rounded):
            return f"({rounded!r}{'f' * (dtype is FLOAT32)})"
        return f"({'NAN' if math.isnan(rounded) else '-' * (rounded < 0) + 'INFINITY'})"
    wrapped = int((number - dtype.lowest) % (1 << dtype.bits) + dtype.lowest)
    suffix = "" if dtype.bits < 32 else "u" * (dtype.kind == "unsigned") + "l" * (dtype.bits == 64)
    # The lowest number is no literal: its magnitude does not fit the type.
    text = f"{wrapped + 1}{suffix} - 1" if wrapped == dtype.lowest < 0 else f"{wrapped}{suffix}"
    return f"({text})" if wrapped < 0 else text


def vector(dtype: DType, lanes: list[str]) -> str:
    return lanes[0] if len(lanes) == 1 else f"({type_name(dtype)}{len(lanes)})({', '.join(lanes)})"
