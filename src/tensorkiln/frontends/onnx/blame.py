"""Error context: whatever goes wrong in a converter becomes an error that names the node."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tensorkiln.errors import DynamicSizeError, InputError, ModelError, NeedsValues, UnsupportedError
from tensorkiln.frontends.onnx.node import SourceNode, as_text
from tensorkiln.graph import Tensor

PREFIX = "Node '"


@contextmanager
def naming_node(node: SourceNode, inputs: Sequence[Any]) -> Iterator[None]:
    try:
        yield
    except (NeedsValues, MemoryError, RecursionError):
        raise
    except (ModelError, UnsupportedError, InputError) as error:
        if isinstance(error, DynamicSizeError) and (axes := node.scope.context.axes_behind(*error.sizes)):
            raise NeedsValues(axes=axes) from None
        if str(error).startswith(PREFIX) or node.scope.is_builtin:
            raise
        # An `InputError` here is about a constant, such as an index, and so is the model's fault.
        kind = UnsupportedError if isinstance(error, UnsupportedError) else ModelError
        raise kind(f"{_place(node)} {str(error).rstrip('.')}.") from error.__cause__
    except Exception as error:
        if node.scope.is_builtin:
            raise
        got = ", ".join(
            repr(x.type) if isinstance(x, Tensor) else "nothing" if x is None else "a value" for x in inputs
        )
        raise ModelError(
            f"{_place(node)} has inputs ({got}) and attributes ({', '.join(map(as_text, node.attributes))}) "
            f"that do not fit the operator: {error}."
        ) from error


def _place(node: SourceNode) -> str:
    return f"{PREFIX}{node.name}' ({as_text(node.op_type)})"
