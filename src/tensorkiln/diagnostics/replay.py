"""Replaying parts of the source model on the interpreter, and debug builds that keep the compiler's state."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tensorkiln import pipeline
from tensorkiln.dtypes import Array
from tensorkiln.errors import Code, code_of
from tensorkiln.frontends.source import Source
from tensorkiln.graph import Graph, Interpreter, Node, Rewriter, Tensor, in_order
from tensorkiln.host.memory_plan import walk
from tensorkiln.host.program import Launch
from tensorkiln.options import CompileOptions, RuntimeConfig
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.runtime.executable import Executable
from tensorkiln.runtime.runner import Runner
from tensorkiln.schedule import new_context
from tensorkiln.sizes import symbols_of
from tensorkiln.targets import best_runnable


class Subgraph(NamedTuple):
    """Nodes of the outermost graph, in order, and the results of other nodes that they must be given."""

    nodes: list[Node]
    given: list[Tensor]


class SourceGraph:
    """The model as its file has it, before any rewrite: each node comes from just one of the file's."""

    def __init__(self, source: Source, options: CompileOptions) -> None:
        compilation = pipeline.Compilation()
        self.source, self.options = source, options
        self.network = compilation.read(source, options)
        nodes = self.network.graph.nodes
        #: By every name that the file has for them. A network that comes from no file has their own names.
        self.tensors = compilation.source_tensors or {x.name: x for node in nodes for x in node.outputs if x.name}
        self._definers = {symbol: node for node in nodes for symbol in node.operator.defines}
        self._outermost = {inner: node for node in nodes for inner in _with_bodies(node)}

    def nodes_from(self, origins: Collection[str]) -> list[Node]:
        """Those that come from these source nodes. A branch or a loop stands for all that is inside it."""
        wanted = set(origins)
        found = (outer for node, outer in self._outermost.items() if not wanted.isdisjoint(node.origins))
        return list(dict.fromkeys(found))

    def producer_of(self, tensor: Tensor) -> Node | None:
        """The node of the outermost graph during which a tensor comes to be. An input has none."""
        if tensor.node:
            return self._outermost.get(tensor.node, tensor.node)
        bodies = ((body, outer) for node, outer in self._outermost.items() for body in node.operator.graphs)
        return next((outer for body, outer in bodies if tensor in body.inputs), None)

    def part(self, roots: Iterable[Node], known: Container[str]) -> Subgraph:
        """The roots and all that they need, back to the tensors whose names are known."""

        def is_known(tensor: Tensor) -> bool:
            return tensor.name in known and self.tensors.get(tensor.name) is tensor and not tensor.is_constant

        def needs(node: Node) -> list[Node]:
            symbols = node.operator.symbols | symbols_of(*(size for x in node.outputs for size in x.shape))
            definers = [self._definers[each] for each in symbols - {*node.operator.defines} if each in self._definers]
            return [tensor.node for tensor in node.inputs if tensor.node and not is_known(tensor)] + definers

        unknown = (node for node in roots if not node.outputs or not all(map(is_known, node.outputs)))
        nodes = list(in_order(unknown, needs))
        members = set(nodes)
        given = (tensor for node in nodes for tensor in node.inputs if tensor.node and tensor.node not in members)
        return Subgraph(nodes, list(dict.fromkeys(given)))

    def replay(self, interpreter: Interpreter, part: Subgraph, values: Mapping[str, Array]) -> None:
        """`values` holds the model's inputs, and what the part must be given, by name."""
        given = {tensor: values[tensor.name] for tensor in part.given}
        for signature, tensor in zip(self.network.inputs, self.network.graph.inputs, strict=True):
            given[tensor] = values[signature.name]
            interpreter.bind(signature.type, given[tensor])
        interpreter.run_nodes(part.nodes, given, ())


class Recorder(Interpreter):
    """Keeps the last value of some tensors, at any depth."""

    def __init__(self, tensors: Iterable[Tensor], *, in_fp64: bool = False) -> None:
        super().__init__(in_fp64=in_fp64, hook=self._keep)
        self._wanted = set(tensors)
        self.arrays: dict[Tensor, Array] = {}

    def run(self, graph: Graph, inputs: Sequence[Array]) -> list[Array]:
        for tensor, array in zip(graph.inputs, inputs, strict=True):
            self._keep(tensor, array)
        return super().run(graph, inputs)

    def _keep(self, tensor: Tensor, array: Array) -> None:
        if tensor in self._wanted:
            self.arrays[tensor] = array


def _with_bodies(node: Node) -> Iterator[Node]:
    yield node
    for body in node.operator.graphs:
        for inner in body.nodes:
            yield from _with_bodies(inner)


class DebugBuild:
    """With no limit on the rewrites, its code is that of `pipeline.build`."""

    def __init__(self, source: Source, options: CompileOptions, limit: int | None = None, device: str = "cpu") -> None:
        self.source, self.options, self.device = source, options, device
        suited = [target for target in options.targets if bool(target.gpu) == (device != "cpu")] or options.targets
        target = best_runnable(each for each in suited if not each.gpu) or suited[0]
        compilation, context = pipeline.Compilation(rewriter=Rewriter(limit)), new_context(target)
        self.network = compilation.optimize(compilation.read(source, options))
        self.rewrites = compilation.rewriter.history
        program = compilation.schedule(self.network, context)
        self.artifact = MappedArtifact.in_memory(compilation.emit(self.network, {target: program}))
        #: For each dispatch, the tensor of `network` in each place that it writes.
        #: The copy that a scatter starts from shares its place with the result, and is not that yet.
        self.writes: list[list[Tensor | None]] = [
            [
                None if Code.STORED_FOR_UPDATE in map(code_of, step.remarks) else context.tensors.get(x)
                for x in step.writes
            ]
            for step in walk(program.steps)
            if isinstance(step, Launch)
        ]

    def runner(self, threads: int | None) -> Runner:
        return Executable(self.artifact, RuntimeConfig(self.device, threads, uses_cache=True)).runner
