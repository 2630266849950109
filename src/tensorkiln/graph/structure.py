"""The graph IR: tensors, nodes and graphs, with their builder, verifier and printer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from tensorkiln.dtypes import MAX_AXES, DType
from tensorkiln.errors import CompilerError, UnsupportedError
from tensorkiln.graph.operator import Operator, TensorType
from tensorkiln.runtime.artifact.program import EdgeInfo
from tensorkiln.sizes import Shape, Size, Symbol, symbols_of


class Tensor:
    """A graph's input, or one result of a node."""

    __slots__ = ("is_constant", "known", "name", "node", "read_as", "type", "uses")

    def __init__(self, type: TensorType, node: Node | None = None, name: str = "") -> None:
        self.type = type
        self.node = node
        #: What the source calls it, if the source has it.
        self.name = name
        #: The nodes that read it, once for each time that they do. A graph's outputs are read by its `sink`.
        self.uses: list[Node] = []
        #: Whether it depends on no input and no symbol. It is computed only when somebody asks.
        self.is_constant = False
        #: Its value, if it is a small constant that somebody asked for.
        self.known: Any = None
        #: While a model is imported: the sizes that its elements have been read into.
        self.read_as: tuple[Size, ...] | None = None

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def count(self) -> Size:
        return self.type.count

    @property
    def operator(self) -> Operator | None:
        return self.node.operator if self.node else None

    def replace_with(self, new: Tensor) -> None:
        """Make every reader read `new` instead, except the node that makes `new`."""
        moved = [user for user in self.uses if user is not new.node]
        self.uses = [user for user in self.uses if user is new.node]
        for user in moved:
            user.inputs[user.inputs.index(self)] = new
        new.uses += moved
        new.name = new.name or self.name

    def __repr__(self) -> str:
        return f"<{self.name or (self.node.operator.name if self.node else 'input')}: {self.type}>"


class Node:
    __slots__ = ("inputs", "is_removed", "operator", "origins", "outputs")

    def __init__(self, operator: Operator, inputs: Sequence[Tensor], origins: tuple[str, ...] = ()) -> None:
        self.operator = operator
        self.inputs = list(inputs)
        #: The source's nodes or modules that this one came from.
        self.origins = origins
        self.is_removed = False
        self.outputs = [Tensor(type, self) for type in self.infer()]
        for tensor in self.outputs:
            if len(tensor.type.shape) > MAX_AXES:
                raise UnsupportedError(f"makes a tensor of {tensor.rank} axes. The limit is {MAX_AXES}")
        for tensor in inputs:
            tensor.uses.append(self)
        self.refresh_constancy()

    @property
    def output(self) -> Tensor:
        (only,) = self.outputs
        return only

    def infer(self) -> list[TensorType]:
        types = self.operator.infer(*[tensor.type for tensor in self.inputs])
        return [types] if isinstance(types, TensorType) else list(types)

    def refresh_constancy(self) -> None:
        operator = self.operator
        is_constant = False
        for tensor in self.inputs:
            if not tensor.is_constant:
                break
        else:
            is_constant = not (operator.has_effect or operator.graphs or operator.defines or operator.symbols)
        for tensor in self.outputs:
            tensor.is_constant = is_constant

    def remove(self) -> None:
        if self.is_removed:
            return
        self.is_removed = True
        for tensor in self.inputs:
            tensor.uses.remove(self)

    def __repr__(self) -> str:
        return f"<{self.operator} of {', '.join(self.origins) or 'no source node'}>"


@dataclass(frozen=True)
class Return(Operator):
    """Reads a graph's outputs, so that they count as used."""

    has_effect = True

    exports: tuple[Size, ...] = ()

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        return ()


class Graph:
    """Pure nodes, each after those whose results and symbols it needs."""

    def __init__(self, inputs: Iterable[Tensor] = ()) -> None:
        self.inputs = list(inputs)
        self.nodes: list[Node] = []
        self.sink = Node(Return(), ())

    @property
    def outputs(self) -> list[Tensor]:
        return self.sink.inputs

    @outputs.setter
    def outputs(self, tensors: Sequence[Tensor]) -> None:
        self.sink.remove()
        self.sink = Node(self.sink.operator, tensors)

    @property
    def exports(self) -> tuple[Size, ...]:
        """The sizes that a body hands to its operator, beside its outputs."""
        assert isinstance(self.sink.operator, Return)
        return self.sink.operator.exports

    @exports.setter
    def exports(self, sizes: Sequence[Size]) -> None:
        self.sink.operator = Return(tuple(sizes))

    def walk(self) -> Iterator[Graph]:
        """This graph and every body inside it."""
        yield self
        for node in self.nodes:
            for body in node.operator.graphs:
                yield from body.walk()

    def free_symbols(self) -> frozenset[Symbol]:
        used = symbols_of(*(size for tensor in self.inputs for size in tensor.shape))
        used = used.union(*(node.operator.symbols for node in (*self.nodes, self.sink)))
        return used.difference(*(node.operator.defines for node in self.nodes))

    def tidy(self) -> None:
        """DCE and a topological sort: drop the nodes that nothing needs, and put each before those that need it."""
        nodes = [node for node in self.nodes if not node.is_removed]
        positions = {node: position for position, node in enumerate(nodes)}
        definers = {symbol: node for node in nodes for symbol in node.operator.defines}

        def needs(node: Node) -> list[Node]:
            needed = [tensor.node for tensor in node.inputs if tensor.node]
            if definers and (symbols := node.operator.symbols):
                needed += sorted((definers[symbol] for symbol in symbols & definers.keys()), key=positions.__getitem__)
            return needed

        ordered = list(in_order(nodes, needs))
        live = {self.sink, *needs(self.sink)}
        for node in reversed(ordered):
            if node in live or node.operator.has_effect:
                live.update([node, *needs(node)])
            else:
                node.remove()
        self.nodes = [node for node in ordered if not node.is_removed]
        for node in self.nodes:
            node.refresh_constancy()


def in_order(roots: Iterable[Node], needs: Callable[[Node], Sequence[Node]]) -> Iterator[Node]:
    """The roots and all that `needs(node)` leads to, in topological order. Graphs are too deep to recurse on."""
    seen: set[Node] = set()
    for root in roots:
        if root not in seen and seen.issuperset(needs(root)):
            seen.add(root)
            yield root
            continue
        stack = [(root, False)]
        while stack:
            node, is_ready = stack.pop()
            if is_ready:
                yield node
            elif node not in seen:
                seen.add(node)
                stack.append((node, True))
                stack += ((needed, False) for needed in reversed(needs(node)) if needed not in seen)


class Signature(NamedTuple):
    """An input or an output as users see it."""

    name: str
    #: An input's sizes are constants or symbols of its own, even after passes have found that some must be equal.
    type: TensorType
    #: For each axis, its constant size or the name that users know it by.
    labels: tuple[int | str, ...]


@dataclass(eq=False)
class Network:
    """What a front end makes of a model."""

    graph: Graph
    inputs: list[Signature]
    outputs: list[Signature]
    metadata: dict[str, str] = field(default_factory=dict)
    #: If it has strings or maps, how those become the tensors above.
    edges: EdgeInfo | None = None
    #: From the name of each donated input to that of the output which is its new value. The compiled model writes that
    #: into the input's own memory, and does not have it as an output.
    donated: dict[str, str] = field(default_factory=dict)
    #: What its artifact is to carry that is too large for `metadata`, by name.
    attachments: dict[str, bytes] = field(default_factory=dict)


_insertion_point: ContextVar[tuple[Graph, tuple[str, ...]]] = ContextVar("insertion_point")


@contextmanager
def building(graph: Graph, origins: tuple[str, ...] = ()) -> Iterator[Graph]:
    """The functions of `ops` add their nodes to whichever graph is being built in this thread."""
    token = _insertion_point.set((graph, origins))
    try:
        yield graph
    finally:
        _insertion_point.reset(token)


def current_graph() -> Graph:
    return _insertion_point.get()[0]


def current_origins() -> tuple[str, ...]:
    return _insertion_point.get()[1]


def add_node(operator: Operator, *inputs: Tensor) -> Node:
    graph, origins = _insertion_point.get()
    graph.nodes.append(Node(operator, inputs, origins))
    return graph.nodes[-1]


def merge_origins(*origins: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for names in origins for name in names))


def verify(graph: Graph) -> None:
    """Raise `CompilerError` unless the nodes are in order, their uses are listed, and their types are as inferred."""
    defined = set(graph.inputs)
    undefined = {symbol for node in graph.nodes for symbol in node.operator.defines}
    for node in (*graph.nodes, graph.sink):
        if node.is_removed:
            raise CompilerError(f"{node} was removed, but is still in its graph")
        for tensor in node.inputs:
            if tensor not in defined:
                raise CompilerError(f"{node} reads {tensor} before it is made")
            if tensor.uses.count(node) != node.inputs.count(tensor):
                raise CompilerError(f"the uses of {tensor} do not list {node} rightly")
        if early := node.operator.symbols & undefined:
            raise CompilerError(f"{node} needs {set(early)} before it has a value")
        if (types := node.infer()) != [tensor.type for tensor in node.outputs]:
            raise CompilerError(f"{node} gives {types}, but its results are {node.outputs}")
        for body in node.operator.graphs:
            verify(body)
        defined.update(node.outputs)
        undefined.difference_update(node.operator.defines)


def format_graph(graph: Graph) -> str:
    return "\n".join(_lines(graph, {}, ""))


def _lines(graph: Graph, numbers: dict[Tensor, int], indent: str) -> Iterator[str]:
    def name(tensor: Tensor) -> str:
        return f"%{numbers.setdefault(tensor, len(numbers))}"

    def declared(tensors: list[Tensor]) -> str:
        return ", ".join(f"{name(tensor)}: {tensor.type}" for tensor in tensors)

    yield f"{indent}graph({declared(graph.inputs)}):"
    for node in graph.nodes:
        results = f"{declared(node.outputs)} = " if node.outputs else ""
        operands = ", ".join([*map(name, node.inputs), *_attributes(node)])
        source = f"  # {', '.join(node.origins)}" if node.origins else ""
        yield f"{indent}  {results}{node.operator.name}({operands}){source}"
        for body in node.operator.graphs:
            yield from _lines(body, numbers, indent + "    ")
    yield f"{indent}  return {', '.join(map(name, graph.outputs))}"


def _attributes(node: Node) -> Iterator[str]:
    for each in fields(node.operator):
        attribute = getattr(node.operator, each.name)
        if each.repr and not isinstance(attribute, Graph | None) and attribute is not node.operator.name:
            yield f"{each.name}={attribute!r}"
