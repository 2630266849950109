"""Refuses a node if its converter passed over an attribute or an optional input, which could change the result."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from tensorkiln import ops
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontends.onnx.node import SourceNode, as_text
from tensorkiln.frontends.onnx.registry import Converter
from tensorkiln.graph import Tensor

#: A hint for working in place, which every operator could have until opset 6.
_IN_PLACE_HINT = "consumed_inputs"
#: The standard leaves attributes whose names start like this to tools.
_PRIVATE = "__"


def convert(converter: Converter, node: SourceNode, inputs: Sequence[Any]) -> Sequence[Any]:
    """The converter's results, if it has taken the whole node into account."""
    optional = [
        (place, parameter.name, x, len(x.uses))
        for place, (parameter, x) in enumerate(zip(converter.inputs, inputs, strict=False))
        if isinstance(x, Tensor) and "None" in str(parameter.annotation) and parameter.name not in converter.harmless
    ]
    results = converter.function(node, *inputs)
    results = results if isinstance(results, tuple | list) else [results]
    refuse_attributes(node, node.attributes.keys() - node.read_attributes - converter.harmless)
    for place, name, x, uses in optional:
        if len(x.uses) == uses and x not in results and not _may_be_read_when_compiling(x):
            raise UnsupportedError(f"has an input number {place} ({name}), which would be ignored")
    return results


def refuse_attributes(node: SourceNode, ignored: Iterable[str]) -> None:
    names = sorted(name for name in map(as_text, ignored) if name != _IN_PLACE_HINT and not name.startswith(_PRIVATE))
    if names:
        raise UnsupportedError(
            f"sets {', '.join(map(repr, names))}, which would be ignored in opset {node.opset} with these inputs. "
            "Remove an attribute if it is meant to have no effect"
        )


def _may_be_read_when_compiling(x: Tensor) -> bool:
    """Sizes and single numbers may be used with no new node to show for it."""
    return x.count in (0, 1) or x.read_as is not None or ops.sizes_in(x) is not None
