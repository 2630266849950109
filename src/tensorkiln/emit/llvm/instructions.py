"""LLVM IR for types, literals and single instructions. LLVM declares an intrinsic itself when it meets a call."""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Callable
from functools import cache
from typing import ClassVar

from tensorkiln.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, DType
from tensorkiln.emit.llvm.intrinsics import check_intrinsic
from tensorkiln.errors import CompilerError
from tensorkiln.kernel import ADDRESS, Function, Opcode, Type, Value
from tensorkiln.targets import Target

# The columns of these tables: floats, signed integers, and all else.
_COLUMNS = {"float": 0, "signed": 1, "unsigned": 2, "bool": 2}
_ARITHMETIC = {
    Opcode.ADD: ("fadd", "add", "add"),
    Opcode.SUBTRACT: ("fsub", "sub", "sub"),
    Opcode.MULTIPLY: ("fmul", "mul", "mul"),
    Opcode.DIVIDE: ("fdiv", "sdiv", "udiv"),
    Opcode.REMAINDER: (None, "srem", "urem"),
    Opcode.AND: (None, "and", "and"),
    Opcode.OR: (None, "or", "or"),
    Opcode.XOR: (None, "xor", "xor"),
    Opcode.SHIFT_LEFT: (None, "shl", "shl"),
    Opcode.SHIFT_RIGHT: (None, "ashr", "lshr"),
}
_RELATIONS = {
    "<": ("fcmp olt", "icmp slt", "icmp ult"),
    "<=": ("fcmp ole", "icmp sle", "icmp ule"),
    "==": ("fcmp oeq", "icmp eq", "icmp eq"),
    "!=": ("fcmp une", "icmp ne", "icmp ne"),
}
_EXTREMES = {Opcode.MINIMUM: ("olt", "smin", "umin"), Opcode.MAXIMUM: ("ogt", "smax", "umax")}
_READ_MODIFY_WRITE = {"add": "add", "exchange": "xchg"}


class _Names(dict[Value, str]):
    def __missing__(self, value: Value) -> str:
        if value.opcode is not Opcode.CONSTANT:
            raise CompilerError(f"a {value.opcode.name} of type {value.type} is used where it is not defined")
        self[value] = text = literal(value)
        return text


class InstructionWriter:
    """Each of its methods for an opcode gives what stands right of the `=`, after writing any lines that it needs."""

    def __init__(self, target: Target, symbol_of: Callable[[Function | str], str]) -> None:
        self.lines: list[str] = []
        self.names = _Names()
        self._target = target
        self._symbol_of = symbol_of
        self._numbers = itertools.count()

    def instruction(self, value: Value) -> None:
        text = self._WRITERS[value.opcode](self, value)
        if value.type.lanes:
            self.names[value] = name = f"%v{next(self._numbers)}"
            text = f"{name} = {text}"
        self.lines.append(text)

    def fresh(self) -> str:
        return f"%v{next(self._numbers)}"

    def assign(self, text: str) -> str:
        name = self.fresh()
        self.lines.append(f"{name} = {text}")
        return name

    def typed(self, value: Value) -> str:
        return f"{type_name(value.type)} {self.names[value]}"

    def _call(self, value: Value, callee: str, operands: tuple[Value, ...]) -> str:
        return f"call {type_name(value.type)} {callee}({', '.join(map(self.typed, operands))})"

    def _overloaded(self, value: Value, name: str) -> str:
        return self._call(value, f"@llvm.{name}.{suffix(value.type)}", value.operands)

    # Arithmetic

    def _arithmetic(self, value: Value) -> str:
        a, b = value.operands
        mnemonic = _ARITHMETIC[value.opcode][_COLUMNS[value.type.dtype.kind]]
        if mnemonic is None:
            raise CompilerError(f"there is no {value.opcode.name} of {value.type}")
        return f"{mnemonic} {type_name(a.type)} {self.names[a]}, {self.names[b]}"

    def _compare(self, value: Value) -> str:
        a, b = value.operands
        return f"{_RELATIONS[value.detail][_COLUMNS[a.dtype.kind]]} {self.typed(a)}, {self.names[b]}"

    def _extreme(self, value: Value) -> str:
        a, b = value.operands
        mnemonic = _EXTREMES[value.opcode][_COLUMNS[a.dtype.kind]]
        if not a.dtype.is_float:
            return self._overloaded(value, mnemonic)
        wins = self.assign(f"fcmp {mnemonic} {self.typed(a)}, {self.names[b]}")
        return f"select {type_name(Type(BOOL, a.lanes))} {wins}, {self.typed(a)}, {self.typed(b)}"

    def _multiply_add(self, value: Value) -> str:
        return self._overloaded(value, "fma" if self._target.has_fma else "fmuladd")

    def _negate(self, value: Value) -> str:
        (x,) = value.operands
        return (
            f"fneg {self.typed(x)}" if x.dtype.is_float else f"sub {type_name(x.type)} zeroinitializer, {self.names[x]}"
        )

    def _absolute(self, value: Value) -> str:
        if value.dtype.is_float:
            return self._overloaded(value, "fabs")
        return f"call {type_name(value.type)} @llvm.abs.{suffix(value.type)}({self.typed(value.operands[0])}, i1 false)"

    def _round(self, value: Value) -> str:
        if not self._target.has_rounding:
            raise CompilerError(f"the target {self._target.name} has no ROUND; `round_to` does without it")
        # Unlike `roundeven`, `rint` joins a conversion behind it into one instruction.
        return self._overloaded(value, "rint" if value.detail == "even" else value.detail)

    def _convert(self, value: Value) -> str:
        (x,) = value.operands
        old, new, result = x.dtype, value.dtype, type_name(value.type)
        is_native = self._target.has_bf16_conversion if BFLOAT16 in (old, new) else self._target.has_f16_conversion
        if (old.is_storage or new.is_storage) and not (is_native and 32 in (old.bits, new.bits)):
            raise CompilerError(f"{self._target.name} cannot convert {old} to {new}; `kernel.conversions` can")
        if old.is_float and not new.is_float:
            # Small integers wrap, as they do in NumPy. Out of range LLVM's result is poison, until it is frozen.
            integer = Type(INT32, value.lanes) if new.bits < 32 else value.type
            mnemonic = "fptosi" if integer.dtype.kind == "signed" else "fptoui"
            whole = f"{type_name(integer)} {self.assign(f'{mnemonic} {self.typed(x)} to {type_name(integer)}')}"
            if new.bits >= 32:
                return f"freeze {whole}"
            return f"trunc {type_name(integer)} {self.assign(f'freeze {whole}')} to {result}"
        if old.is_float:
            mnemonic = "fpext" if new.bits > old.bits else "fptrunc"
        elif new.is_float:
            mnemonic = "sitofp" if old.kind == "signed" else "uitofp"
        elif new.bits > old.bits:
            mnemonic = "sext" if old.kind == "signed" else "zext"
        else:
            mnemonic = "trunc" if new.bits < old.bits else "bitcast"
        return f"{mnemonic} {self.typed(x)} to {result}"

    def _bitcast(self, value: Value) -> str:
        (x,) = value.operands
        mnemonic = "ptrtoint" if x.type.is_address else "inttoptr" if value.type.is_address else "bitcast"
        return f"{mnemonic} {self.typed(x)} to {type_name(value.type)}"

    def _intrinsic(self, value: Value) -> str:
        check_intrinsic(value.detail, self._target)
        return self._call(value, f"@{value.detail}", value.operands)

    # Lanes

    def _splat(self, value: Value) -> str:
        vector = type_name(value.type)
        first = self.assign(f"insertelement {vector} poison, {self.typed(value.operands[0])}, i32 0")
        return f"shufflevector {vector} {first}, {vector} poison, <{value.lanes} x i32> zeroinitializer"

    def _shuffle(self, value: Value) -> str:
        a, b = value.operands
        lanes = ", i32 ".join(map(str, value.detail))
        if a.lanes > 1:
            return f"shufflevector {self.typed(a)}, {self.typed(b)}, <{value.lanes} x i32> <i32 {lanes}>"
        pair = type_name(Type(a.dtype, 2))
        both = self.assign(f"insertelement {pair} poison, {self.typed(a)}, i32 0")
        both = self.assign(f"insertelement {pair} {both}, {self.typed(b)}, i32 1")
        return f"shufflevector {pair} {both}, {pair} poison, <{value.lanes} x i32> <i32 {lanes}>"

    def _any(self, value: Value) -> str:
        (x,) = value.operands
        return f"icmp ne i{x.lanes} {self.assign(f'bitcast {self.typed(x)} to i{x.lanes}')}, 0"

    # Memory. A mask has a lane set, so one of a single lane means nothing.

    def _argument(self, value: Value) -> str:
        address = self.assign(f"getelementptr i64, {self.typed(value.operands[0])}, i64 {value.detail}")
        return f"load {type_name(value.type)}, ptr {address}, align 8, !invariant.load !0"

    def _offset(self, value: Value) -> str:
        address, steps = value.operands
        return f"getelementptr [{value.detail} x i8], ptr {self.names[address]}, i64 {self.names[steps]}"

    def _load(self, value: Value) -> str:
        address, *mask = value.operands
        return self._read(value.type, self.names[address], mask)

    def _store(self, value: Value) -> str:
        address, stored, *mask = value.operands
        return self._write(stored, self.names[address], mask)

    def _gather(self, value: Value) -> str:
        address, offsets, *mask = value.operands
        return self._read(value.type, self._addresses(address, offsets, value.type), mask, is_scattered=True)

    def _scatter(self, value: Value) -> str:
        address, offsets, stored, *mask = value.operands
        return self._write(stored, self._addresses(address, offsets, stored.type), mask, is_scattered=True)

    def _addresses(self, base: Value, offsets: Value, type: Type) -> str:
        return self.assign(f"getelementptr {type_name(Type(type.dtype))}, {self.typed(base)}, {self.typed(offsets)}")

    def _read(self, type: Type, address: str, mask: list[Value], *, is_scattered: bool = False) -> str:
        name = type_name(type)
        if type.lanes == 1 or not (mask or is_scattered):
            return f"load {name}, ptr {address}, align {type.dtype.itemsize}"
        overload, arguments = self._masked(type, address, mask, is_scattered)
        action = "gather" if is_scattered else "load"
        return f"call {name} @llvm.masked.{action}.{overload}({arguments}, {name} zeroinitializer)"

    def _write(self, stored: Value, address: str, mask: list[Value], *, is_scattered: bool = False) -> str:
        if stored.lanes == 1 or not (mask or is_scattered):
            return f"store {self.typed(stored)}, ptr {address}, align {stored.dtype.itemsize}"
        overload, arguments = self._masked(stored.type, address, mask, is_scattered)
        action = "scatter" if is_scattered else "store"
        return f"call void @llvm.masked.{action}.{overload}({self.typed(stored)}, {arguments})"

    def _masked(self, type: Type, address: str, mask: list[Value], is_scattered: bool) -> tuple[str, str]:
        """The end of a masked intrinsic's name, and its arguments for the address and the mask."""
        pointer = ADDRESS._replace(lanes=type.lanes) if is_scattered else ADDRESS
        lanes = self.typed(mask[0]) if mask else f"<{type.lanes} x i1> splat (i1 true)"
        return (
            f"{suffix(type)}.{suffix(pointer)}",
            f"{type_name(pointer)} align {type.dtype.itemsize} {address}, {lanes}",
        )

    def _prefetch(self, value: Value) -> str:
        return f"call void @llvm.prefetch.p0({self.typed(value.operands[0])}, i32 0, i32 {4 - value.detail}, i32 1)"

    def _atomic(self, value: Value) -> str:
        address, *values = map(self.typed, value.operands)
        type = value.operands[-1].type if values else value.type
        order = f"seq_cst, align {8 if type.is_address else type.dtype.itemsize}"
        if value.detail == "load":
            return f"load atomic {type_name(type)}, {address} {order}"
        if value.detail == "store":
            return f"store atomic {values[0]}, {address} {order}"
        if value.detail == "compare_exchange":
            outcome = self.assign(f"cmpxchg {address}, {', '.join(values)} seq_cst {order}")
            return f"extractvalue {{{type_name(type)}, i1}} {outcome}, 0"
        action = "fadd" if value.detail == "add" and type.dtype.is_float else _READ_MODIFY_WRITE[value.detail]
        return f"atomicrmw {action} {address}, {values[0]} {order}"

    def _pause(self, value: Value) -> str:
        is_x86 = self._target.architecture == "x86-64"
        # AArch64's own hint for spinning does nothing on most cores; a barrier on the instruction stream does wait.
        return "call void @llvm.x86.sse2.pause()" if is_x86 else "call void @llvm.aarch64.isb(i32 15)"

    _WRITERS: ClassVar[dict[Opcode, Callable[[InstructionWriter, Value], str]]] = {
        **dict.fromkeys(_ARITHMETIC, _arithmetic),
        **dict.fromkeys(_EXTREMES, _extreme),
        Opcode.ARGUMENT: _argument,
        Opcode.MULTIPLY_ADD: _multiply_add,
        Opcode.NEGATE: _negate,
        Opcode.ABSOLUTE: _absolute,
        Opcode.SQUARE_ROOT: lambda self, value: self._overloaded(value, "sqrt"),
        Opcode.ROUND: _round,
        Opcode.COMPARE: _compare,
        Opcode.SELECT: lambda self, value: f"select {', '.join(map(self.typed, value.operands))}",
        Opcode.CONVERT: _convert,
        Opcode.BITCAST: _bitcast,
        Opcode.SPLAT: _splat,
        Opcode.EXTRACT: lambda self, value: f"extractelement {self.typed(value.operands[0])}, i32 {value.detail}",
        Opcode.SHUFFLE: _shuffle,
        Opcode.ANY: _any,
        Opcode.OFFSET: _offset,
        Opcode.INTRINSIC: _intrinsic,
        Opcode.FUNCTION_ADDRESS: lambda self, value: f"bitcast ptr {self._symbol_of(value.detail)} to ptr",
        Opcode.LOAD: _load,
        Opcode.STORE: _store,
        Opcode.GATHER: _gather,
        Opcode.SCATTER: _scatter,
        Opcode.PREFETCH: _prefetch,
        Opcode.CALL: lambda self, value: self._call(value, self._symbol_of(value.detail), value.operands),
        Opcode.CALL_ADDRESS: lambda self, value: self._call(value, self.names[value.operands[0]], value.operands[1:]),
        Opcode.ATOMIC: _atomic,
        Opcode.PAUSE: _pause,
    }


_FLOATS = {BFLOAT16: "bfloat", FLOAT16: "half", FLOAT32: "float", FLOAT64: "double"}


@cache
def type_name(type: Type) -> str:
    dtype, lanes, is_address = type
    if lanes == 0:
        return "void"
    if dtype.is_storage and dtype not in _FLOATS:
        raise CompilerError(f"a value has the type {dtype}, which only memory can hold")
    element = "ptr" if is_address else _FLOATS.get(dtype) or f"i{dtype.bits}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def result_name(type: Type | None) -> str:
    return "void" if type is None else type_name(type)


@cache
def suffix(type: Type) -> str:
    """What the name of an overloaded intrinsic ends in, for this type."""
    element = "p0" if type.is_address else f"{'f' if type.dtype.is_float else 'i'}{type.dtype.bits}"
    return element if type.lanes == 1 else f"v{type.lanes}{element}"


def literal(constant: Value) -> str:
    dtype, lanes, _ = constant.type
    element = type_name(Type(dtype))
    if isinstance(constant.detail, tuple):
        return f"<{', '.join([f'{element} {_number(number, dtype)}' for number in constant.detail])}>"
    number = _number(constant.detail, dtype)
    return number if lanes == 1 else f"splat ({element} {number})"


def _number(number: float, dtype: DType) -> str:
    if dtype.is_float:
        # LLVM spells every float as a double, and refuses one that the narrower type cannot hold exactly.
        return "0x" + struct.pack(">d", number if dtype is FLOAT64 else ctypes.c_float(number).value).hex()
    if dtype is BOOL:
        return "true" if number else "false"
    half = 1 << (dtype.bits - 1)
    return str((number + half) % (2 * half) - half)


def global_name(name: str) -> str:
    escaped = "".join(
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}" for byte in name.encode()
    )
    return f'@"{escaped}"'
