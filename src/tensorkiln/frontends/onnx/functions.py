"""ONNX functions: a file's local ones, and the function bodies in ONNX's operator schemas."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.onnx.file.protos import AttributeProto, FunctionProto, ModelProto, NodeProto, TypeProto
from tensorkiln.frontends.onnx.file.tensors import element_type_of
from tensorkiln.frontends.onnx.graph_utils import MAX_NESTING, bodies_of, domain_of, name_of, sorted_nodes
from tensorkiln.frontends.onnx.node import SourceNode, as_text
from tensorkiln.frontends.onnx.registry import converters, refuse_attributes
from tensorkiln.graph import Tensor

#: Functions that call functions can make a small file stand for any number of nodes.
MAX_NODES = 1_000_000
#: For a model that has no standard operator, and so names no opset for them.
_OPSET_OF_OUTLINES = 21


def opsets_of(owner: ModelProto | FunctionProto) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in owner.opset_import}


class Functions:
    def __init__(self, model: ModelProto) -> None:
        self._local = {
            (domain_of(function), function.name, function.overload): function for function in model.functions
        }

    def local(self, node: NodeProto) -> FunctionProto | None:
        return self._local.get((domain_of(node), node.op_type, node.overload)) if self._local else None

    def builtin(self, node: SourceNode, inputs: Sequence[Any]) -> FunctionProto:
        """The body by which the standard defines the node's operator."""
        schema = _schema_with_body(node.proto, node.opset)
        if schema is None:
            raise UnsupportedError(f"needs the operator {as_text(node.op_type)}, which is not supported")
        refuse_attributes(node, node.attributes.keys() - schema.attributes.keys())
        if schema.has_function:
            encoded = schema.get_function_with_opset_version(_nearest(schema.function_opset_versions, node.opset))
        else:
            resolved = NodeProto(op_type=node.op_type, input=node.proto.input, output=node.proto.output)
            for name, attribute in node.attributes.items():
                resolved.attribute.append(attribute)
                resolved.attribute[-1].name = name
            given = [*inputs, *[None] * (len(resolved.input) - len(inputs))]
            encoded = schema.get_context_dependent_function_with_opset_version(
                _nearest(schema.context_dependent_function_opset_versions, node.opset),
                resolved.SerializeToString(),
                [_type_of(value).SerializeToString() for value in given],
            )
        function: FunctionProto = FunctionProto.FromString(encoded)
        if not function.node:
            raise UnsupportedError("is not supported with these inputs and attributes")
        return function

    def check_supported(self, model: ModelProto, opsets: Mapping[str, int]) -> None:
        """Refuse the model if it needs operators that we lack, naming all of them, or if it is past a limit."""
        uses: Counter[str] = Counter()
        first_users: dict[str, NodeProto] = {}
        sizes: dict[tuple[str, str, str], int | None] = {}

        def visit(nodes: Iterable[NodeProto], opsets: Mapping[str, int], depth: int) -> int:
            if depth > MAX_NESTING:
                raise UnsupportedError(f"the model nests bodies and functions past the limit of {MAX_NESTING}.")
            count = 0
            for node in nodes:
                domain, key = domain_of(node), (domain_of(node), node.op_type, node.overload)
                if not domain and domain not in opsets and model.opset_import:
                    raise ModelError(
                        f"Node '{name_of(node)}' is a standard operator, but the model names no opset for those."
                    )
                if (function := self._local.get(key)) is not None:
                    if key not in sizes:
                        sizes[key] = None
                        sizes[key] = visit(function.node, {**opsets, **opsets_of(function)}, depth + 1)
                    if (size := sizes[key]) is None:
                        raise ModelError(f"the function '{as_text(node.op_type)}' calls itself, which ONNX forbids.")
                    count += size
                elif (domain, node.op_type) not in converters() and not _schema_with_body(node, opsets.get(domain, 1)):
                    operator = f"{domain}.{as_text(node.op_type)}".removeprefix(".")
                    uses[operator] += 1
                    first_users.setdefault(operator, node)
                count += 1 + sum(visit(body.node, opsets, depth + 1) for body in bodies_of(node))
            return count

        count = visit(sorted_nodes(model.graph.node, [output.name for output in model.graph.output]), opsets, 0)
        if uses:
            listed = "".join(
                f"\n  {operator}, in node '{name_of(first_users[operator])}'"
                + (f" and {times - 1} more" if times > 1 else "")
                for operator, times in sorted(uses.items())
            )
            raise UnsupportedError(
                f"the model uses operators that Tensorkiln does not support:{listed}\n"
                "Supply each as an ONNX function of other operators, as docs/operators.md shows:\n"
                f"{_outline(first_users[min(uses)], opsets.get('', _OPSET_OF_OUTLINES))}"
            )
        if count > MAX_NODES:
            raise UnsupportedError(
                f"the model has {count:,} nodes with its functions inlined. The limit is {MAX_NODES:,}."
            )


def _outline(node: NodeProto, opset: int) -> str:
    """The code that adds a function for the node's operator, all but its body."""
    inputs, outputs = (
        ", ".join(f"{letter}{place}" for place in range(len(names)))
        for letter, names in (("x", node.input), ("y", node.output))
    )
    attributes = ", ".join(as_text(attribute.name) for attribute in node.attribute)
    return (
        f"  model.functions.append(onnx.parser.parse_function('''\n"
        f'      <domain: "{domain_of(node)}", opset_import: ["": {opset}]>\n'
        f"      {as_text(node.op_type)} {attributes and f'<{attributes}> '}({inputs}) => ({outputs}) {{ ... }}'''))"
    )


def default_attributes(node: SourceNode) -> dict[str, AttributeProto]:
    """Those of the standard's schema for the node's operator, if it has one."""
    schema = _find_schema(node.proto, node.opset)
    defaults = (attribute.default_value for attribute in schema.attributes.values()) if schema else ()
    return {default.name: default for default in defaults if default.name}


def _find_schema(node: NodeProto, opset: int) -> Any:
    from onnx import defs

    try:
        return defs.get_schema(node.op_type, opset, domain_of(node))
    except (defs.SchemaError, TypeError):
        return None


def _schema_with_body(node: NodeProto, opset: int) -> Any:
    schema = _find_schema(node, opset)
    return schema if schema and (schema.has_function or schema.has_context_dependent_function) else None


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _type_of(value: Any) -> TypeProto:
    from onnx import helper

    if not isinstance(value, Tensor):
        return TypeProto()
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return helper.make_tensor_type_proto(element_type_of(value.dtype), shape)
