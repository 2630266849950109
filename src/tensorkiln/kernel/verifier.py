"""The verifier of the loop IR: dominance and types."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tensorkiln.dtypes import BOOL, HALF_TYPES, INT32
from tensorkiln.errors import CompilerError
from tensorkiln.kernel.ir import ADDRESS, INDEX, Block, Function, If, Loop, Opcode, Type
from tensorkiln.kernel.printer import Printer
from tensorkiln.kernel.values import Value

_CONDITION = Type(BOOL)
_ATOMIC_VALUES = {"load": 0, "store": 1, "add": 1, "exchange": 1, "compare_exchange": 2}


def verify(function: Function) -> None:
    """Raise `CompilerError` at the first fault in the function, or in any that it holds."""
    reached = [function]
    for each in reached:
        reached += [callee for callee in _Verifier(each).run() if callee not in reached]


class _Verifier:
    def __init__(self, function: Function) -> None:
        self._function = function
        self._visible = dict.fromkeys(function.parameters)
        self._callees: dict[Function, None] = {}

    def run(self) -> list[Function]:
        self._block(self._function.body)
        return list(self._callees)

    @contextmanager
    def _scope(self) -> Iterator[None]:
        count = len(self._visible)
        yield
        while len(self._visible) > count:
            self._visible.popitem()

    def _block(self, block: Block) -> None:
        for statement in block.statements:
            if isinstance(statement, Value):
                self._instruction(statement)
            elif isinstance(statement, Loop):
                for bound in (statement.start, statement.stop):
                    self._control(bound, statement.counter.type, "a loop's bound")
                with self._scope():
                    self._visible[statement.counter] = None
                    self._block(statement.body)
            elif isinstance(statement, If):
                self._control(statement.condition, _CONDITION, "a branch's condition")
                for side in filter(None, (statement.then, statement.otherwise)):
                    with self._scope():
                        self._block(side)
            else:
                with self._scope():
                    self._block(statement.head)
                    self._control(statement.condition, _CONDITION, "a loop's condition")
                    self._block(statement.body)

    def _control(self, value: Value, type: Type, role: str) -> None:
        if not self._is_visible(value):
            raise self._error(value, f"it is {role} outside the block that defines it")
        if value.type != type:
            raise self._error(value, f"it is {role}, which must be of type {type}")

    def _instruction(self, value: Value) -> None:
        for position, operand in enumerate(value.operands):
            if not self._is_visible(operand):
                raise self._error(value, f"operand {position} is not defined before it, in an enclosing block")
            wants_variable = position == 0 and value.opcode in (Opcode.READ, Opcode.WRITE)
            if (operand.opcode is Opcode.VARIABLE) != wants_variable:
                raise self._error(value, f"operand {position} must {'' if wants_variable else 'not '}be a variable")
        if value.dtype.is_storage and not (
            value.dtype in HALF_TYPES and value.opcode in (Opcode.BITCAST, Opcode.CONVERT)
        ):
            raise self._error(value, f"only memory can hold {value.dtype}")
        types = [operand.type for operand in value.operands]
        if not _is_well_typed(value, types, self._function.result):
            raise self._error(value, f"it cannot make {value.type} from ({', '.join(map(repr, types))})")
        if isinstance(value.detail, Function):
            self._callees[value.detail] = None
        self._visible[value] = None

    def _is_visible(self, value: Value) -> bool:
        return value in self._visible or value.opcode is Opcode.CONSTANT

    def _error(self, value: Value, complaint: str) -> CompilerError:
        line = Printer(self._function).instruction(value)
        return CompilerError(f"in {self._function.name}, `{line}` is wrong: {complaint}")


def _is_well_typed(value: Value, operands: list[Type], returned: Type | None) -> bool:
    result, detail = value.type, value.detail
    dtype, lanes, is_address = result
    mask = Type(BOOL, lanes)
    match value.opcode, operands:
        case Opcode.ADD | Opcode.SUBTRACT | Opcode.MULTIPLY | Opcode.DIVIDE | Opcode.MINIMUM | Opcode.MAXIMUM, [a, b]:
            return a == b == result and not is_address
        case Opcode.REMAINDER | Opcode.AND | Opcode.OR | Opcode.XOR | Opcode.SHIFT_LEFT | Opcode.SHIFT_RIGHT, [a, b]:
            return a == b == result and not is_address and not dtype.is_float
        case Opcode.MULTIPLY_ADD, [a, b, c]:
            return a == b == c == result and dtype.is_float
        case Opcode.NEGATE | Opcode.ABSOLUTE, [x]:
            return x == result and not is_address
        case Opcode.SQUARE_ROOT | Opcode.ROUND, [x]:
            return x == result and dtype.is_float
        case Opcode.COMPARE, [a, b]:
            return a == b and result == Type(BOOL, a.lanes) and detail in ("<", "<=", "==", "!=")
        case Opcode.SELECT, [condition, a, b]:
            return a == b == result and condition in (_CONDITION, mask)
        case Opcode.CONVERT, [x]:
            return x.lanes == lanes and not (x.is_address or is_address)
        case Opcode.BITCAST, [x]:
            if x.is_address or is_address:
                return {x, result} == {ADDRESS, INDEX}
            return x.dtype.bits * x.lanes == dtype.bits * lanes
        case Opcode.SPLAT, [x]:
            return x == Type(dtype) and lanes > 1
        case Opcode.EXTRACT, [x]:
            return result == Type(x.dtype) and x.lanes > 1 and bool(0 <= detail < x.lanes)
        case Opcode.SHUFFLE, [a, b]:
            is_inside = all(0 <= lane < 2 * a.lanes for lane in detail)
            return a == b and result == Type(a.dtype, len(detail)) and lanes > 1 and is_inside
        case Opcode.ANY, [x]:
            return x.dtype is BOOL and result == _CONDITION
        case Opcode.OFFSET, _:
            return operands in ([ADDRESS, INDEX], [ADDRESS, Type(INT32)]) and result == ADDRESS
        case Opcode.ARGUMENT, _:
            return operands == [ADDRESS] and result in (ADDRESS, INDEX)
        case Opcode.FUNCTION_ADDRESS, []:
            return result == ADDRESS
        case Opcode.LOAD, [address, *masks]:
            return _is_access(address, result, masks)
        case Opcode.STORE, [address, stored, *masks]:
            return _is_access(address, stored, masks)
        case Opcode.GATHER, [address, offsets, *masks]:
            return _is_access(address, result, masks) and offsets.dtype.kind == "signed" and offsets.lanes == lanes
        case Opcode.SCATTER, [address, offsets, stored, *masks]:
            return (
                _is_access(address, stored, masks) and offsets.dtype.kind == "signed" and offsets.lanes == stored.lanes
            )
        case Opcode.PREFETCH, _:
            return operands == [ADDRESS] and detail in (1, 2)
        case Opcode.READ, [variable]:
            return variable == result
        case Opcode.WRITE, [variable, written]:
            return variable == written
        case Opcode.CALL, _ if isinstance(detail, Function):
            return operands == [each.type for each in detail.parameters] and detail.result == (
                result if lanes else None
            )
        case Opcode.CALL_ADDRESS, [address, *_]:
            return address == ADDRESS
        case Opcode.ATOMIC, [address, *values]:
            is_scalar = len({*values, *([result] if lanes else [])}) == 1 and all(each.lanes == 1 for each in values)
            return address == ADDRESS and len(values) == _ATOMIC_VALUES.get(detail) and is_scalar
        case Opcode.RETURN, _:
            return operands == ([] if returned is None else [returned])
        case (Opcode.CALL | Opcode.INTRINSIC, _) | (Opcode.VARIABLE | Opcode.PAUSE, []):
            return True
    return False


def _is_access(address: Type, held: Type, masks: Sequence[Type]) -> bool:
    return address == ADDRESS and held.dtype is not BOOL and list(masks) in ([], [Type(BOOL, held.lanes)])
