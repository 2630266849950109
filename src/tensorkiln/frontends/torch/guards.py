"""The shape guards of an exported program: the conditions on sizes under which its graph is valid.

A program that was traced in this process has them as expressions. A `.pt2` file has only their Python source, as in
`L['x'].size()[0] % 8 == 0`, which is interpreted here on the program's symbolic sizes.
"""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import torch
from torch.export import ExportedProgram

from tensorkiln.errors import UnsupportedError
from tensorkiln.frontends.torch.symbols import expression_of
from tensorkiln.torch_internals.tracing import detect_fake_mode, guards_source_of, sym_log2

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.Not: torch.sym_not,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "round": round,
    "max": lambda *numbers: reduce(torch.sym_max, numbers),
    "min": lambda *numbers: reduce(torch.sym_min, numbers),
    "math.ceil": math.ceil,
    "math.floor": math.floor,
    "math.trunc": math.trunc,
    "math.log2": sym_log2,
    "torch._sym_sqrt": torch.sym_sqrt,
    "torch.sym_float": torch.sym_float,
    "torch.sym_max": torch.sym_max,
    "torch.sym_min": torch.sym_min,
}


def guards_of(program: ExportedProgram, inputs: Mapping[str, Any]) -> list[Any]:
    """As SymPy expressions. `inputs` holds what tracing saw for each leaf of the arguments, by its flat name."""
    mode = detect_fake_mode(list(inputs.values()))
    numbers = (x for x in inputs.values() if isinstance(x, torch.SymInt))
    environment = mode.shape_env if mode else next((number.node.shape_env for number in numbers), None)
    if environment is None:
        return []
    guards = [environment.replace(guard.expr) for guard in environment.guards]
    if any(source.name.startswith("L[") for sources in environment.var_to_sources.values() for source in sources):
        return guards
    return guards + [_parsed(code, inputs) for code in guards_source_of(program)]


def _parsed(code: str, inputs: Mapping[str, Any]) -> Any:
    try:
        return expression_of(_evaluate(ast.parse(code, mode="eval").body, inputs))
    except (SyntaxError, LookupError, AttributeError, TypeError):
        raise UnsupportedError(
            f"the program is right only for inputs that pass the test `{code}`, which Tensorkiln cannot check. "
            "Compile the module itself, or export it with fixed sizes."
        ) from None


def _evaluate(node: ast.expr, inputs: Mapping[str, Any]) -> Any:
    def values(*nodes: ast.expr) -> list[Any]:
        return [_evaluate(each, inputs) for each in nodes]

    match node:
        case ast.Constant(number):
            return number
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](*values(operand))
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return _OPERATORS[type(op)](*values(left, right))
        case ast.BoolOp(op, operands):
            return reduce(_OPERATORS[type(op)], values(*operands))
        case ast.IfExp(condition, then, otherwise):
            return torch.sym_ite(*values(condition, then, otherwise))
        case ast.Subscript(ast.Call(ast.Attribute(tensor, "size" | "stride" as query)), ast.Constant(axis)):
            return getattr(_evaluate(tensor, inputs), query)()[axis]
        case ast.Call(ast.Attribute(tensor, "storage_offset")):
            return _evaluate(tensor, inputs).storage_offset()
        case ast.Call(function, arguments):
            return _FUNCTIONS[ast.unparse(function)](*values(*arguments))
    return _input_at(_path(node), inputs)


def _path(node: ast.expr) -> list[Any]:
    """`L['past'][0].key` gives `["past", 0, "key"]`."""
    match node:
        case ast.Name("L"):
            return []
        case ast.Subscript(owner, ast.Constant(key)) | ast.Attribute(owner, key):
            return [*_path(owner), key]
    raise LookupError(ast.unparse(node))


def _input_at(path: list[Any], inputs: Mapping[str, Any]) -> Any:
    """A strict export numbers the leaves. An element of `*rest` is named `rest_0`, and one of `**named` by its key."""
    argument, inner = path[0], ".".join(map(str, path[1:]))
    if argument == "flat_args":
        return list(inputs.values())[path[1]]
    names = (f"{argument}.{inner}", f"{argument}_{inner}", inner) if inner else (argument,)
    return inputs[next(filter(inputs.__contains__, names), names[0])]
