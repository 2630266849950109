"""Translation of subgraphs, operator by operator. A quantised tensor is held as the real numbers of its codes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.operands import check_growth, naming_errors
from tensorkiln.frontends.tflite.file import Declaration, ModelFile, Operation, Subgraph
from tensorkiln.frontends.tflite.node import SourceNode, Value, Variable
from tensorkiln.frontends.tflite.registry import Converter, converters
from tensorkiln.frontends.tflite.tensors import are_alike, constant, is_quantized, to_codes, to_real
from tensorkiln.graph import Graph, Tensor, building, current_graph
from tensorkiln.ops.control.if_loop import LoopVariance
from tensorkiln.ops.special.fft import Complex

_MAX_NESTING = 32
#: Subgraphs that each call the next one twice would never end. No model's calls add up to this many operators.
_MAX_NESTED_OPERATIONS = 100_000
_FLEX_PREFIX = "Flex"


@dataclass
class ImportState:
    """What all the scopes of one file share."""

    file: ModelFile
    #: The model's own graph, outside all branches and loops.
    graph: Graph
    #: For the diagnostics: each tensor by the file's name for it.
    tensors: dict[str, Tensor] = field(default_factory=dict)
    variables: dict[Variable, Value] = field(default_factory=dict)
    #: The variables that have been read, and so would carry state from call to call if they were assigned.
    read_variables: set[Variable] = field(default_factory=set)
    #: What has been learnt of each loop, by the indices of its body and of what it carries.
    loop_variance: dict[tuple[int, ...], LoopVariance] = field(default_factory=dict)
    nested_operations: int = 0


@dataclass
class Scope:
    """One run through a subgraph."""

    context: ImportState
    subgraph: Subgraph
    depth: int = 0
    #: Inside a composite's decomposition, whose own names mean nothing to the user: the composite's name.
    caller: str | None = None
    values: dict[Declaration, Value] = field(default_factory=dict)

    def nested(self, subgraph: Subgraph, caller: str | None) -> Scope:
        if self.depth >= _MAX_NESTING:
            raise ModelError(f"nests subgraphs over {_MAX_NESTING} deep, as one that calls itself does")
        self.context.nested_operations += 1 + len(subgraph.operations)
        if self.context.nested_operations > _MAX_NESTED_OPERATIONS:
            raise UnsupportedError(f"calls subgraphs of over {_MAX_NESTED_OPERATIONS:,} operators in all")
        check_supported(subgraph)
        return Scope(self.context, subgraph, self.depth + 1, self.caller or caller)

    def run(self, inputs: Sequence[Value]) -> list[Value]:
        subgraph = self.subgraph
        if len(inputs) != len(subgraph.inputs):
            raise ModelError(f"gives {len(inputs)} values to a subgraph that takes {len(subgraph.inputs)}")
        self.values.update(zip(subgraph.inputs, inputs, strict=True))
        for operation, name in zip(subgraph.operations, _layer_names(subgraph), strict=True):
            node = SourceNode(operation, self.caller or name, self)
            operands: list[Value | None] = []
            with naming_errors(node.name, node.type, operands), building(current_graph(), (node.name,)):
                operands += (self[declared] if declared else None for declared in operation.inputs)
                self._translate(node, operands)
        return [self[declared] for declared in subgraph.outputs]

    def __getitem__(self, declared: Declaration) -> Value:
        if declared not in self.values:
            if declared.data is None and not declared.is_variable and 0 not in declared.shape:
                raise ModelError(f"reads '{declared.name}', which no earlier operator, input or constant gives")
            self[declared] = constant(declared, self.subgraph.tensors)
        return self.values[declared]

    def __setitem__(self, declared: Declaration, value: Value) -> None:
        if isinstance(value, Tensor) and self.caller is None:
            value.name, self.context.tensors[declared.name] = value.name or declared.name, value
        self.values[declared] = value

    def _translate(self, node: SourceNode, operands: Sequence[Value | None]) -> None:
        converter, outputs = converters()[node.type], node.operation.outputs
        results = _convert(converter, node, operands)
        if len(results) != len(outputs):
            raise ModelError(f"gives {len(results)} results, but the file lists {len(outputs)}")
        check_growth(operands, results)
        sources = [declared for declared in node.operation.inputs if declared and is_quantized(declared)]
        for declared, result in zip(outputs, results, strict=True):
            if not isinstance(result, Tensor):
                self[declared] = result
            elif is_quantized(declared):
                is_exact = converter.only_moves and sources and all(are_alike(x, declared) for x in sources)
                self[declared] = result if is_exact else self.rounded(result, declared)
            elif result.dtype is declared.dtype:
                self[declared] = result
            else:
                raise ModelError(f"gives {result.dtype}, but '{declared.name}' is declared as {declared.dtype}")

    def rounded(self, x: Tensor, declared: Declaration) -> Tensor:
        return to_real(to_codes(x, declared), declared, self.subgraph.tensors)


def _convert(converter: Converter, node: SourceNode, operands: Sequence[Value | None]) -> Sequence[Value]:
    if converter.only_moves and operands and isinstance(operands[0], Complex):
        parts = ([x[part] if isinstance(x, Complex) else x for x in operands] for part in range(2))
        return list(map(Complex, *(_convert(converter, node, each) for each in parts)))
    if not converter.takes_any_value and any(isinstance(x, Complex | Variable) for x in operands):
        raise UnsupportedError("got complex numbers or a variable, but takes only real tensors")
    _check_operands(converter, node, operands)
    results = converter.function(node, *operands)
    return results if isinstance(results, list) else [results]


def _check_operands(converter: Converter, node: SourceNode, operands: Sequence[Value | None]) -> None:
    signature = converter.signature
    try:
        given = signature.bind(node, *operands).arguments
    except TypeError:
        raise ModelError(f"cannot take {len(operands)} inputs") from None
    for name, value in given.items():
        if value is None and "None" not in signature.parameters[name].annotation:
            raise ModelError(f"lacks its input '{name}'")


def _layer_names(subgraph: Subgraph) -> list[str]:
    """An operator has no name. Its result has those of all the layers that were fused into it, the last one first."""
    names: dict[str, None] = {}
    for index, operation in enumerate(subgraph.operations):
        name = operation.outputs[0].name.partition(";")[0] if operation.outputs else ""
        names[f"{name or operation.type}#{index}" if not name or name in names else name] = None
    return list(names)


def check_supported(subgraph: Subgraph) -> None:
    """Names every operator that is missing, so that one error shows all that it would take."""
    missing = {each.type: each for each in reversed(subgraph.operations) if each.type not in converters()}
    if missing:
        operations = [missing[type] for type in sorted(missing)]
        raise UnsupportedError(
            f"has operators that are not supported: {', '.join(map(_described, operations))}.{_remedy(operations)}"
        )


def _described(operation: Operation) -> str:
    kind = "TensorFlow's " if operation.type.startswith(_FLEX_PREFIX) else "the custom " if operation.is_custom else ""
    return f"{kind}{operation.type}" + (f" (at '{operation.outputs[0].name}')" if operation.outputs else "")


def _remedy(operations: Sequence[Operation]) -> str:
    if any(operation.type.startswith(_FLEX_PREFIX) for operation in operations):
        return " A Flex operator runs in TensorFlow itself: convert without SELECT_TF_OPS, or compile the SavedModel"
    if any(operation.type == "edgetpu-custom-op" for operation in operations):
        return " It was compiled for the Edge TPU: give the file that it was compiled from"
    return " A custom operator's code is not in the file" if any(each.is_custom for each in operations) else ""
