"""Translation of graphs and functions node by node, with a lexical scope of names for each."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn

from tensorkiln import ops
from tensorkiln.dtypes import Array
from tensorkiln.errors import DynamicSizeError, ModelError, NeedsValues, UnsupportedError
from tensorkiln.frontends.onnx.control.branches import ControlContext, PendingIf
from tensorkiln.frontends.onnx.control.string_operators import convert_on_strings
from tensorkiln.frontends.onnx.control.strings import EdgeBuilder, MapValue, Text, is_edge_value
from tensorkiln.frontends.onnx.disputes import Readings
from tensorkiln.frontends.onnx.file.protos import AttributeProto, FunctionProto, GraphProto, NodeProto
from tensorkiln.frontends.onnx.file.tensors import Storage
from tensorkiln.frontends.onnx.functions import Functions, default_attributes, opsets_of
from tensorkiln.frontends.onnx.graph_utils import MAX_NESTING, domain_of, name_of, sorted_nodes
from tensorkiln.frontends.onnx.node import SourceNode, as_text, naming_node
from tensorkiln.frontends.onnx.registry import Converter, convert, converters
from tensorkiln.frontends.operands import check_growth
from tensorkiln.graph import Tensor, building, current_graph
from tensorkiln.ops.control.if_loop import LoopVariance
from tensorkiln.sizes import Size, Symbol, differs, guess, symbols_of

#: A function in one of these stands for an operator of the standard, whose attributes have defaults.
_STANDARD_DOMAINS = ("", "ai.onnx.ml", "ai.onnx.preview.training")
_KINDS = {Tensor: "numbers", Text: "strings", MapValue: "a map"}
_CONTAINER = "a sequence or an optional"


@dataclass
class ImportState:
    """What all the scopes of one file share."""

    storage: Storage
    functions: Functions
    edges: EdgeBuilder
    #: The names of the model's own inputs.
    inputs: dict[Tensor, str] = field(default_factory=dict)
    #: The names of the `Reshape` nodes whose computed entries have been seen to be 0 or -1.
    exact_reshapes: Collection[str] = ()
    #: For the diagnostics: each tensor by every name that the file has for it.
    tensors: dict[str, Tensor] = field(default_factory=dict)
    #: For each dynamic size of those inputs, whether its guess comes from an example.
    has_example: dict[Symbol, bool] = field(default_factory=dict)
    control: ControlContext = field(default_factory=ControlContext)
    #: The results of Fourier transforms.
    spectra: set[Tensor] = field(default_factory=set)
    readings: Readings = field(default_factory=Readings)
    metadata: dict[str, str] = field(default_factory=dict)
    #: What has been learnt of each loop, by its node's name and its role there.
    loop_variance: dict[tuple[str, str], LoopVariance] = field(default_factory=dict)

    def is_one(self, size: Size) -> bool:
        """For a rank that depends on it. The answer follows the examples, and the caller checks it at run time."""
        if not (symbols := symbols_of(size)) <= self.has_example.keys():
            return False
        if not isinstance(differs(size, 1), int) and not all(self.has_example[symbol] for symbol in symbols):
            raise NeedsValues(())
        return guess(size) == 1

    def axes_behind(self, *sizes: Size) -> list[tuple[str, int]]:
        """The axes of the model's inputs that decide these sizes. None, if anything else has a part in them."""
        axes = {
            symbol: (name, axis)
            for x, name in self.inputs.items()
            for axis, size in enumerate(x.shape)
            for symbol in symbols_of(size)
        }
        symbols = symbols_of(*sizes)
        return sorted(axes[symbol] for symbol in symbols) if symbols <= axes.keys() else []

    def specialize_on_value(self, x: Tensor) -> NoReturn:
        """Say which inputs must be fixed for the tensor to be a constant, or that none would do."""
        names: dict[str, None] = {}
        waiting, seen = [x], {x}
        while waiting:
            tensor = waiting.pop()
            sources = tensor.node.inputs if tensor.node else []
            if tensor in self.inputs:
                names[self.inputs[tensor]] = None
            waiting += (source for source in dict.fromkeys(sources) if source not in seen)
            seen.update(sources)
        if names:
            raise NeedsValues(names)
        symbols = {symbol for tensor in seen if tensor.node for symbol in tensor.node.operator.symbols}
        raise DynamicSizeError(
            f"needs the value of {repr(x.name) if x.name else 'an input'} when the model is compiled, but that "
            "depends on a loop or on sizes that come from data",
            *(symbol.size for symbol in symbols),
        )


@dataclass
class Scope:
    """The names of one graph or function. A value is a `Tensor`, or whatever a converter has made, like a sequence."""

    context: ImportState
    opsets: Mapping[str, int]
    values: dict[str, Any] = field(default_factory=dict)
    parent: Scope | None = None
    depth: int = 0
    #: Inside a function: the attributes of the call, and the name of the calling node.
    arguments: Mapping[str, AttributeProto] | None = None
    caller: str = ""
    #: Whether the function is ONNX's definition of an operator, whose nodes and names mean nothing to the user.
    is_builtin: bool = False
    #: The ranks that the file declares for a graph's outputs. They are hints.
    ranks: Mapping[str, int] = field(default_factory=dict)

    def nested(self) -> Scope:
        return replace(self, values={}, parent=self, depth=self.depth + 1)

    def __getitem__(self, name: str) -> Any:
        if name not in self.values:
            if self.parent is None:
                raise ModelError(f"reads '{as_text(name)}', which no node, input or initialiser gives")
            return self.parent[name]
        return self.values[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor) and not self.is_builtin:
            qualified = self._qualified(as_text(name))
            value.name, self.context.tensors[qualified] = value.name or qualified, value
        self.values[name] = value

    def constant(self, array: Array) -> Tensor | Text:
        return self.context.edges.constant(array) if array.dtype.hasobject else ops.constant(array)

    def attributes_of(self, node: NodeProto) -> dict[str, AttributeProto]:
        passed = self.arguments or {}
        found = {own.name: passed.get(own.ref_attr_name) if own.ref_attr_name else own for own in node.attribute}
        return {name: attribute for name, attribute in found.items() if attribute is not None}

    def run_graph(self, graph: GraphProto, inputs: Sequence[Any], fed: Collection[str] = ()) -> list[Any]:
        """The inputs are those that no initialiser gives and then those in `fed`, or else all that the graph lists."""
        weights = self.context.storage.weights_of(graph)
        names = [declared.name for declared in graph.input]
        if fed or len(names) != len(inputs):
            names = [name for name in names if name not in weights] + [name for name in names if name in fed]
        if len(names) != len(inputs):
            raise ModelError(f"gives {len(inputs)} values to a body that takes {len(names)}")
        for name, array in weights.items():
            self[name] = self.constant(array)
        for name, value in zip(names, inputs, strict=True):
            self[name] = value
        types = {declared.name: declared.type.tensor_type for declared in graph.output}
        self.ranks = {name: len(type.shape.dim) for name, type in types.items() if type.HasField("shape")}
        return self._run_nodes(graph.node, [declared.name for declared in graph.output])

    def _run_nodes(self, nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[Any]:
        if self.depth > MAX_NESTING:
            raise UnsupportedError(f"nests bodies and functions more than {MAX_NESTING} deep, which is the limit")
        return self._run_in_order(sorted_nodes(nodes, outputs, self.values), outputs)

    def _run_in_order(self, nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[Any]:
        for done, proto in enumerate(nodes, 1):
            with self._entering(proto) as (node, inputs):
                results = self._translate(node, inputs)
                if results and isinstance(pending := results[0], PendingIf):
                    rest = partial(self._resume, proto, nodes[done:], outputs)
                    return list(pending.duplicate_tail(rest, [self.ranks.get(name) for name in outputs]))
                self._name(proto, results)
        for name in outputs:
            if name not in self.values and self.parent is None:
                raise ModelError(f"has the output '{as_text(name)}', which no node, input or initialiser gives")
        return [self[name] for name in outputs]

    def _resume(
        self, last: NodeProto, rest: Sequence[NodeProto], outputs: Sequence[str], results: Sequence[Any]
    ) -> list[Any]:
        scope = replace(self, values=dict(self.values))
        scope._name(last, results)
        return scope._run_in_order(rest, outputs)

    def _name(self, proto: NodeProto, results: Sequence[Any]) -> None:
        for index, name in enumerate(proto.output):
            if name and (index >= len(results) or results[index] is None):
                raise ModelError(f"has no output number {index}, but the file calls it '{as_text(name)}'")
            if name:
                self[name] = results[index]

    @contextmanager
    def _entering(self, proto: NodeProto) -> Iterator[tuple[SourceNode, list[Any]]]:
        name = self.caller if self.is_builtin else self._qualified(name_of(proto))
        node = SourceNode(proto, name, self.opsets.get(domain_of(proto), 1), self)
        inputs: list[Any] = []
        with naming_node(node, inputs), building(current_graph(), (name,)):
            inputs += (self[name] if name else None for name in proto.input)
            while inputs and inputs[-1] is None:
                inputs.pop()
            yield node, inputs

    def _translate(self, node: SourceNode, inputs: list[Any]) -> Sequence[Any]:
        functions = self.context.functions
        if (function := functions.local(node.proto)) is not None:
            return self._call(function, node, inputs, is_builtin=False)
        if (converter := converters().get((domain_of(node.proto), node.op_type))) is None:
            return self._call(functions.builtin(node, inputs), node, inputs, is_builtin=True)
        if not converter.takes_strings and any(map(is_edge_value, inputs)):
            return convert_on_strings(node, list(inputs), partial(_checked_conversion, converter, node))
        return _checked_conversion(converter, node, inputs)

    def _call(self, function: FunctionProto, node: SourceNode, inputs: list[Any], *, is_builtin: bool) -> list[Any]:
        if len(inputs) > len(function.input):
            raise ModelError(f"gives {len(inputs)} inputs to a function that takes {len(function.input)}")
        defaults = {default.name: default for default in function.attribute_proto}
        if is_builtin or domain_of(node.proto) in _STANDARD_DOMAINS:
            defaults = default_attributes(node) | defaults
        scope = Scope(
            self.context,
            {**self.opsets, **opsets_of(function)},
            dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False)),
            depth=self.depth + 1,
            arguments=defaults | node.attributes,
            caller=node.name,
            is_builtin=is_builtin,
        )
        wanted = {index: name for index, name in enumerate(function.output) if node.wants(index)}
        results = dict(zip(wanted, scope._run_nodes(function.node, list(wanted.values())), strict=True))
        for result in results.values():
            if isinstance(result, Tensor) and result.name.startswith(f"{node.name}/") and result not in inputs:
                result.name = ""
        return [results.get(index) for index in range(len(function.output))]

    def _qualified(self, name: str) -> str:
        return f"{self.caller}/{name}" if self.caller else name


def _checked_conversion(converter: Converter, node: SourceNode, inputs: list[Any]) -> Sequence[Any]:
    _check_inputs(converter, inputs)
    results = convert(converter, node, inputs)
    check_growth(inputs, results)
    return results


def _check_inputs(converter: Converter, inputs: Sequence[Any]) -> None:
    named = [parameter for parameter in converter.inputs if parameter.kind is not parameter.VAR_POSITIONAL]
    if len(inputs) > len(named) == len(converter.inputs):
        raise ModelError(f"takes at most {len(named)} inputs, but got {len(inputs)}")
    for index, parameter in enumerate(named):
        is_lacking = index >= len(inputs) or (inputs[index] is None and "None" not in str(parameter.annotation))
        if is_lacking and parameter.default is parameter.empty:
            raise ModelError(f"lacks its input number {index} ({parameter.name})")
    if converter.takes_strings:
        for parameter, value in zip(named, inputs, strict=False):
            if type(value).__name__ not in (taken := str(parameter.annotation).split(" | ")):
                needed = " or ".join(text for kind, text in _KINDS.items() if kind.__name__ in taken)
                raise ModelError(f"needs {needed}, but got {_KINDS.get(type(value), _CONTAINER)}")
    elif not converter.takes_any_value:
        for index, value in enumerate(inputs):
            if value is not None and not isinstance(value, Tensor):
                raise ModelError(
                    f"needs a tensor as its input number {index}, but got {_KINDS.get(type(value), _CONTAINER)}"
                )
