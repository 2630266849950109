"""Building an `If`, and conditions from tensors."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import sizes
from tensorkiln.dtypes import BOOL, UINT64
from tensorkiln.errors import ModelError
from tensorkiln.graph import Graph, Tensor, TensorType, add_node
from tensorkiln.ops.arithmetic import Cast, Elementwise
from tensorkiln.ops.bodies import close, defined_in, discard
from tensorkiln.ops.checks import require_equal
from tensorkiln.ops.constants import from_sizes, sizes_in
from tensorkiln.ops.control import If
from tensorkiln.ops.forms import View
from tensorkiln.ops.measuring import as_sizes, read_size
from tensorkiln.ops.scalars import SCALARS
from tensorkiln.ops.views import Slice, reshape
from tensorkiln.sizes import Size, Symbol, symbols_of

#: Operations whose arithmetic on sizes cannot overflow into a wrong answer, whatever the data.
_EXACT_TESTS = ("equal", "not", "and", "or", "xor")
_DEEPEST_TEST = 6


def as_condition(x: Tensor) -> Size:
    """1 if the one element of a bool tensor is true, and 0 if not."""
    if x.dtype is not BOOL or (isinstance(x.count, int) and x.count != 1):
        raise ModelError(f"needs a condition of one bool, but got {x.type}")
    require_equal(x.count, 1, "needs a condition of one element, but got {0}")
    if _tests_inputs(x, _DEEPEST_TEST):
        return _as_size(x)
    return _read_flag(x)


def _read_flag(x: Tensor) -> Size:
    x.read_as = x.read_as or (read_size(reshape(x, ()), Symbol(x.name or "condition", below=2, guess=1)),)
    return x.read_as[0]


def _tests_inputs(x: Tensor, depth: int) -> bool:
    """Whether it only compares sizes and a graph's own integers, which the host program does with no dispatch."""
    if sizes_in(x) is not None:
        return True
    if x.count != 1 or x.dtype.is_float or x.dtype is UINT64 or not depth:
        return False
    if x.node is None:
        return True
    operator = x.operator
    is_exact = isinstance(operator, Elementwise) and operator.operation in _EXACT_TESTS and x.dtype is BOOL
    is_same = (isinstance(operator, View) and not isinstance(operator, Slice)) or operator == Cast(BOOL)
    return (is_exact or is_same) and all(_tests_inputs(source, depth - 1) for source in x.node.inputs)


def _as_size(x: Tensor) -> Size:
    if x.node is None or sizes_in(x) is not None:
        return _read_flag(x) if x.node is None and x.dtype is BOOL else as_sizes(x)[0]
    operands = [_as_size(source) for source in x.node.inputs]
    if isinstance(x.operator, Elementwise):
        combine = SCALARS[x.operator.operation].on_sizes
        result = combine(*operands) if combine else None
        return _read_flag(x) if result is None else result
    return sizes.differs(operands[0], 0) if x.operator == Cast(BOOL) else operands[0]


def branch(condition: Size, then: Graph, otherwise: Graph, pairs: Sequence[tuple[Tensor, Tensor]]) -> list[Tensor]:
    """Of each pair, the first if the condition is 1 and the second if it is 0. The open bodies compute them.

    The tensors of a pair have one type and one rank, and may differ in size.
    """
    inner = defined_in(then, otherwise)
    own = {tensor for body in (then, otherwise) for node in body.nodes for tensor in node.outputs}
    merged: dict[tuple[Size, Size], Symbol] = {}

    def merge(a: Size, b: Size) -> Size:
        if a == b:
            return a
        if (a, b) not in merged:
            merged[a, b] = Symbol(f"merged{len(merged)}", guess=max(sizes.guess(a), sizes.guess(b)))
        return merged[a, b].size

    def outside(a: Tensor, b: Tensor) -> Tensor | None:
        """The result, if it needs no branch. Sizes that a model picks in a branch so stay sizes."""
        if a is b and a not in own:
            return a
        if a.shape != b.shape or a.dtype.is_float or (first := sizes_in(a)) is None or (second := sizes_in(b)) is None:
            return None
        if symbols_of(*first.flat, *second.flat) & inner or a.dtype.is_narrow or a.dtype is UINT64:
            return None
        chosen = (sizes.select(condition, *pair) for pair in zip(first.flat, second.flat, strict=True))
        return from_sizes(chosen, a.shape, a.dtype)

    results = [outside(a, b) for a, b in pairs]
    needed = [pair for pair, result in zip(pairs, results, strict=True) if result is None]
    if not needed and not any(node.operator.has_effect for node in (*then.nodes, *otherwise.nodes)):
        discard(then)
        discard(otherwise)
        return [result for result in results if result]

    types = tuple(TensorType(a.dtype, tuple(map(merge, a.shape, b.shape))) for a, b in needed)
    for side, body in enumerate((then, otherwise)):
        body.outputs = [pair[side] for pair in needed]
        body.exports = [pair[side] for pair in merged]
    captures = close(then, otherwise)
    computed = iter(add_node(If(types, condition, then, otherwise, tuple(merged.values())), *captures).outputs)
    return [result or next(computed) for result in results]
