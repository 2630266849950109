"""Names for what tf2onnx writes, which say what each thing belongs to, and are the same in every conversion."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from onnx import NodeProto

from tensorkiln.frontends.onnx.graph_utils import ORIGIN, bodies_of, name_of, names_read_by


def name_after_owners(nodes: Sequence[NodeProto], owners: Mapping[str, str], kept: Collection[str]) -> None:
    """`owners` has TensorFlow's node for each one that tf2onnx has added. The tensors in `kept` keep their names."""
    names, counts = dict[str, str](), Counter[str]()
    for node in nodes:
        if (owner := owners.get(node.name)) is not None:
            node.metadata_props.add(key=ORIGIN, value=owner)
            counts[stem := f"{owner}/{node.op_type}"] += 1
            node.name = f"{stem}#{counts[stem]}"
        names |= {old: f"{node.name}.{index}" for index, old in enumerate(node.output) if old and old not in kept}
    _rename(nodes, names)


def name_after_layers(nodes: Sequence[NodeProto], taken: Collection[str]) -> None:
    """The one tensor that leaves a name scope is a layer's output, and is called after the layer."""
    scopes = {name: _scopes_of(node) for node in nodes for name in node.output}
    leaving = defaultdict[str, set[str]](set)
    for node in nodes:
        own = _scopes_of(node)
        for name in names_read_by(node):
            for scope in scopes.get(name, set()) - own:
                leaving[scope].add(name)
    # Of several scopes that end together, the outermost comes last, and wins.
    chosen = [scope for scope in sorted(leaving, key=len, reverse=True) if len(leaving[scope]) == 1]
    _rename(nodes, {leaving[scope].pop(): scope for scope in chosen if scope not in taken and scope not in scopes})


def _scopes_of(node: NodeProto) -> set[str]:
    parts = name_of(node).split("/")
    return {"/".join(parts[:length]) for length in range(1, len(parts))}


def _rename(nodes: Iterable[NodeProto], names: Mapping[str, str]) -> None:
    for node in nodes:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for body in bodies_of(node):
            _rename(body.node, names)
