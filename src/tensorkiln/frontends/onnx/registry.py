"""The table of ONNX operators. A new operator is one function in any module of `operators/`:

    @converter("Gather")
    def gather(node: SourceNode, data: Tensor, indices: Tensor) -> Tensor:
        return ops.take(data, indices, node.axis(data.rank, default=0))

The function gets the node's inputs in order. An optional input has the default None, and the importer checks the
node against the signature. Several outputs are returned as a tuple or a list, in which one that the node does not
ask for may be None. The message of an error continues the words "Node 'name' (Type) ".

A node is refused if it has an attribute that the function did not read, or an optional input that it did not use.
`ignorable=` names those that cannot change the result whenever the function leaves them unread.

`python -m tests.frontends.onnx.node_suite [--interpreter] [PATTERN...]` runs ONNX's own cases for an operator.
"""

from __future__ import annotations

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, TypeVar

from tensorkiln import ops
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontends.onnx import operators
from tensorkiln.frontends.onnx.node import SourceNode, as_text
from tensorkiln.graph import Tensor

MICROSOFT = "com.microsoft"

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    #: Whether inputs may be other things than tensors, such as sequences.
    takes_any_value: bool
    #: Whether they may be strings and maps, as its parameters' annotations say.
    takes_strings: bool
    #: What it refuses, as a sentence for the page of operators.
    limits: str
    #: The attributes, and the parameters for optional inputs, that it may leave unread.
    ignorable: frozenset[str]

    @cached_property
    def inputs(self) -> list[inspect.Parameter]:
        parameters = list(inspect.signature(self.function).parameters.values())[1:]
        return [parameter for parameter in parameters if parameter.kind is not parameter.KEYWORD_ONLY]


_converters: dict[tuple[str, str], Converter] = {}


def converter(
    *op_types: str,
    domain: str = "",
    takes_any_value: bool = False,
    takes_strings: bool = False,
    limits: str = "",
    ignorable: Iterable[str] = (),
) -> Callable[[Function], Function]:
    """Register a function for these operators, in every opset. It finds the model's in `node.opset`."""

    def register(function: Function) -> Function:
        for op_type in op_types:
            # A module runs a second time if Ctrl-C has cut its import short.
            earlier = _converters.get((domain, op_type))
            assert not earlier or earlier.function.__code__ == function.__code__, f"{op_type} has two converters"
            _converters[domain, op_type] = Converter(
                function, takes_any_value, takes_strings, limits, frozenset(ignorable)
            )
        return function

    return register


@cache
def converters() -> Mapping[tuple[str, str], Converter]:
    """By domain and operator. The standard domain is the empty string."""
    for module in pkgutil.iter_modules(operators.__path__):
        importlib.import_module(f"{operators.__name__}.{module.name}")
    return _converters


#: A hint for working in place, which every operator could have until opset 6.
_IN_PLACE_HINT = "consumed_inputs"
#: The standard leaves attributes whose names start like this to tools.
_PRIVATE = "__"


def convert(converter: Converter, node: SourceNode, inputs: Sequence[Any]) -> Sequence[Any]:
    """The converter's results, if it has taken the whole node into account."""
    optional = [
        (index, parameter.name, x, len(x.uses))
        for index, (parameter, x) in enumerate(zip(converter.inputs, inputs, strict=False))
        if isinstance(x, Tensor) and "None" in str(parameter.annotation) and parameter.name not in converter.ignorable
    ]
    results = converter.function(node, *inputs)
    results = results if isinstance(results, tuple | list) else [results]
    refuse_attributes(node, node.attributes.keys() - node.read_attributes - converter.ignorable)
    for index, name, x, uses in optional:
        if len(x.uses) == uses and x not in results and not _may_be_read_when_compiling(x):
            raise UnsupportedError(f"has an input number {index} ({name}), which would be ignored")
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
