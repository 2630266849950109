"""Sizes and axes that a node takes from an attribute in old opsets, and from an input in new ones."""

from __future__ import annotations

from tensorkiln import ops, sizes
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.node import SourceNode, checked_axes
from tensorkiln.graph import Tensor
from tensorkiln.ops.checks import is_from_data
from tensorkiln.sizes import Size

#: Far beyond any axis, and yet so small that the sum of a few such numbers cannot overflow.
_FAR = 2**40


def sizes_from(node: SourceNode, name: str, given: Tensor | None) -> list[Size] | None:
    """The elements of the input if there is one, or else those of the attribute of that name."""
    if given is None:
        return list(node.integers(name)) if node.has(name) else None
    if not given.dtype.is_integer and ops.sizes_in(given) is None:
        raise ModelError(f"needs integers for '{name}', but got {given.type}")
    return [_tamed(size) for size in ops.as_sizes(given)]


def required_sizes(node: SourceNode, name: str, given: Tensor | None) -> list[Size]:
    if (found := sizes_from(node, name, given)) is None:
        raise ModelError(f"lacks '{name}'")
    return found


def one_size(node: SourceNode, name: str, given: Tensor) -> Size:
    return required_sizes(node, name, as_scalar(given, name))[0]


def axes_from(node: SourceNode, given: Tensor | None, rank: int) -> list[int] | None:
    if given is None and not node.has("axes"):
        return None
    return checked_axes(node.integers("axes") if given is None else node.known_integers(given), rank)


def as_scalar(x: Tensor, what: str) -> Tensor:
    ops.require(sizes.equals(x.count, 1), f"needs one number for '{what}', but got {{0}}", x.count)
    return ops.reshape(x, [])


def _tamed(size: Size) -> Size:
    return sizes.clamp(size, -_FAR, _FAR) if isinstance(size, int) or is_from_data(size) else size
