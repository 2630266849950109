"""Checks on a source node's operands, and errors that name the node. They serve every format of file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tensorkiln import ops, sizes
from tensorkiln.errors import InputError, ModelError, NeedsValues, UnsupportedError
from tensorkiln.graph import Tensor
from tensorkiln.ops.checks import is_from_data
from tensorkiln.sizes import Size

NODE_PREFIX = "Node '"
#: In bytes. A few bytes of a file can ask for a constant of any size.
LARGEST_MADE_CONSTANT = 2**32
#: Far beyond any axis, and yet so small that the sum of a few such numbers cannot overflow.
_SIZE_BOUND = 2**40


def checked_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"names the axis {axis} of a tensor of rank {rank}")
    return axis % rank


def checked_axes(axes: Iterable[int], rank: int) -> list[int]:
    checked = [checked_axis(axis, rank) for axis in axes]
    if len(set(checked)) != len(checked):
        raise ModelError(f"names an axis twice in {checked}")
    return checked


def require_rank(x: Tensor, what: str, *ranks: int) -> None:
    if x.rank not in ranks:
        raise ModelError(f"needs {what} of rank {' or '.join(map(str, ranks))}, but got {x.type}")


def as_scalar(x: Tensor, what: str) -> Tensor:
    ops.require(sizes.equals(x.count, 1), f"needs one number for '{what}', but got {{0}}", x.count)
    return ops.reshape(x, [])


def clamped(size: Size) -> Size:
    return sizes.clamp(size, -_SIZE_BOUND, _SIZE_BOUND) if isinstance(size, int) or is_from_data(size) else size


def check_made_constant(length: int) -> None:
    if length > LARGEST_MADE_CONSTANT:
        raise UnsupportedError(f"makes a constant of {length:,} bytes. The limit is {LARGEST_MADE_CONSTANT:,}")


def check_growth(inputs: Sequence[Any], results: Sequence[Any]) -> None:
    for result in results:
        if isinstance(result, Tensor) and result.is_constant and isinstance(count := result.count, int):
            given = sum(x.count for x in inputs if isinstance(x, Tensor) and isinstance(x.count, int))
            if count > given and not isinstance(result.operator, ops.Constant):
                check_made_constant(count * result.dtype.itemsize)


@contextmanager
def naming_errors(
    name: str, type: str, inputs: Sequence[Any], attributes: Iterable[str] | None = None
) -> Iterator[None]:
    """Whatever goes wrong in a converter becomes an error that names the node, unless it names an inner one."""
    place = f"{NODE_PREFIX}{name}' ({type})"
    try:
        yield
    except (NeedsValues, MemoryError, RecursionError):
        raise
    except (ModelError, UnsupportedError, InputError) as error:
        if str(error).startswith(NODE_PREFIX):
            raise
        # An `InputError` here is about a constant, such as an index, and so is the model's fault.
        kind = UnsupportedError if isinstance(error, UnsupportedError) else ModelError
        raise kind(f"{place} {str(error).rstrip('.')}.") from error.__cause__
    except Exception as error:
        got = ", ".join(
            repr(x.type) if isinstance(x, Tensor) else "nothing" if x is None else "a value" for x in inputs
        )
        rest = "options" if attributes is None else f"attributes ({', '.join(attributes)})"
        raise ModelError(f"{place} has inputs ({got}) and {rest} that do not fit the operator: {error}.") from error
