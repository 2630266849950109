"""Jinja's sandbox, with limits on time and memory, since a chat template comes with a downloaded model.

Jinja's own keeps a template away from Python, but lets it loop or grow without end. Here every iteration, and every
value that a template makes, is charged to a budget. The few operations whose result can be far larger than their
operands are charged before they run.
"""

from __future__ import annotations

import functools
import re
import time
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, ValuesView
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

from jinja2 import nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

_SECONDS = 3
_LARGEST_BITS = 4096
#: No chat template needs these, and an argument of each sets the size of its result.
_REFUSED = {
    *("batch", "center", "pprint", "round", "slice", "sum", "urlize", "wordwrap"),
    *("expandtabs", "format_map", "fromkeys", "ljust", "rjust", "to_bytes", "translate", "zfill", "lipsum"),
}


class _Budget:
    def __init__(self, characters: int) -> None:
        self.left, self._deadline = characters, time.thread_time() + _SECONDS

    def charge(self, characters: int) -> None:
        self.left -= characters
        if self.left < 0:
            raise SecurityError("it makes far more text than its messages hold")
        if time.thread_time() > self._deadline:
            raise SecurityError(f"it has not finished after {_SECONDS} seconds")


_budget: ContextVar[_Budget] = ContextVar("budget")


@contextmanager
def limited(characters: int) -> Iterator[None]:
    """Templates are compiled and rendered in such a block."""
    token = _budget.set(_Budget(characters))
    try:
        yield
    finally:
        _budget.reset(token)


def size_of(value: object) -> int:
    """About as many characters as it prints as. A part that stands in it twice counts twice."""
    if isinstance(value, str | bytes):
        return len(value) + 1
    if isinstance(value, int):
        if value.bit_length() > _LARGEST_BITS:
            raise SecurityError("it makes a huge number")
        return 1 + value.bit_length() // 3
    if isinstance(value, dict):
        value = value.items()
    if isinstance(value, list | tuple | set | ItemsView | ValuesView):
        return sum(8 + size_of(item) for item in value)
    return 8 * len(value) if isinstance(value, range) else 8


def _charged(value: Any) -> Any:
    _budget.get().charge(size_of(value))
    return value


def _counted(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _budget.get().charge(8)
        yield item


def _growth(name: str, operands: list[Any]) -> int:
    """A bound on what a filter, a method or an operator adds, if that can be a product of its operands' sizes."""
    numbers = [abs(operand) for operand in operands if isinstance(operand, int)]
    first, second = (*operands, None, None)[:2]
    match name:
        case "*" if len(numbers) == 1:
            return numbers[0] * size_of(second if isinstance(first, int) else first)
        case "**" if len(numbers) == 2:
            return 1 << 62 if numbers[0].bit_length() * numbers[1] > _LARGEST_BITS else 0
        case "replace":
            texts = [str(operand) for operand in operands]
            # The filter takes its arguments by name too, in any order.
            return max((texts[0].count(old) * len(new) for old in texts[1:] for new in texts[1:]), default=0)
        case "join":
            counts = [len(operand) for operand in operands if hasattr(operand, "__len__")]
            return sorted(counts)[-1] * sorted(counts)[-2] if len(counts) > 1 else 0
        case "indent" | "tojson":
            width = max([4, *numbers, *map(size_of, (operand for operand in operands[1:] if operand))])
            return width * (str(first).count("\n") + 1 if name == "indent" else size_of(first) // 8 * _depth(first))
        case "format" | "%" | "strftime_now" if isinstance(first, str | bytes):
            if re.search(r"[%:][^%{}\s]*(\d{4}|\*)|:[^{}]*\{|:.?[<>=^]? ?\d{4}|% +\d{4}", str(first)):
                raise SecurityError("it formats a value to a huge or a computed width")
            return len(re.findall("[%{]", str(first))) * (1000 + size_of(operands[1:]))
    return 0


def _depth(value: object) -> int:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return 1 + max(map(_depth, items), default=0)


def _run(
    name: str, function: Callable[..., Any], subject: Any, arguments: Iterable[Any], named: Mapping[str, Any]
) -> Any:
    """Calls a function within the budget. `subject` is the string whose method it is, if any."""
    # A join must know how many items there are.
    arguments = [list(_counted(item)) if name == "join" and isinstance(item, Iterator) else item for item in arguments]
    values = [value for key, value in named.items() if key not in ("_loop_vars", "_block_vars")]
    operands = [*([subject] if isinstance(subject, str | bytes) else []), *arguments, *values]
    _budget.get().charge(_growth(name, operands))
    return _charged(function(*arguments, **named))


class _Namespace(Namespace):
    def __repr__(self) -> str:
        """Without the contents, which can change after the namespace has been charged for."""
        return "<Namespace>"


class _Charging(NodeTransformer):
    """Sends what a template builds without calling anything through the filters that charge for it."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("_counted", cast(nodes.Expr, node.iter))
        elif isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [_through("_charged", part) for part in node.nodes]
        match node:
            case (
                nodes.List()
                | nodes.Dict()
                | nodes.Tuple(ctx="load")
                | nodes.Name(ctx="load", name="varargs" | "kwargs")
            ):
                return _through("_charged", node)
        return node


def _through(name: str, node: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(optimized=False, **options)
        self.filters = {
            name: _limited_filter(name, function)
            for name, function in {**self.filters, **filters}.items()
            if name not in _REFUSED
        }
        # Jinja would run a filter that needs no context while it compiles.
        self.filters["_charged"] = pass_context(lambda _, value: _charged(value))
        self.filters["_counted"] = pass_context(lambda _, items: _counted(items))
        self.globals = {name: value for name, value in self.globals.items() if name not in _REFUSED}
        self.globals["namespace"] = _Namespace

    def compiled(self, source: str) -> Callable[..., str]:
        tree = _Charging().visit(self.parse(source))
        return self.from_string(tree.set_environment(self)).render

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_refused = attr in _REFUSED and callable(value)
        return not is_refused and super().is_safe_attribute(obj, attr, value)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        return _run(operator, self.binop_table[operator], None, (left, right), {})

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # Jinja wraps `str.format`.
        name, subject = getattr(method, "__name__", ""), getattr(method, "__self__", None)
        return _run(str(name), functools.partial(super().call, context, function), subject, args, kwargs)


def _limited_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    #: Jinja passes some filters a context of its own first.
    skipped = int(hasattr(function, "jinja_pass_arg"))

    @functools.wraps(function)
    def run(*arguments: Any, **named: Any) -> Any:
        return _run(name, functools.partial(function, *arguments[:skipped]), None, arguments[skipped:], named)

    return run
