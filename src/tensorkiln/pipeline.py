"""The way from a model to an artifact, phase by phase."""

from __future__ import annotations

import gc
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from tensorkiln import passes
from tensorkiln.dtypes import HALVES, Array
from tensorkiln.emit import llvm
from tensorkiln.emit.assembly import assemble, distinct_kernels, distinct_sources, manifest
from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.frontends import onnx
from tensorkiln.graph import Graph, Network, Node, Rewriter, Tensor, format_graph
from tensorkiln.host.program import Program
from tensorkiln.kernel.printer import format_function
from tensorkiln.runtime.artifact import Artifact
from tensorkiln.schedule import Context, Narrowing, new_context, schedule
from tensorkiln.targets import Target

if TYPE_CHECKING:
    from tensorkiln.frontends.onnx.files import OnnxSource

Source: TypeAlias = "OnnxSource | Network"

STAGES = ("graph", "kernels", "host", "llvm", "asm", "opencl")


@dataclass(frozen=True)
class Options:
    targets: Sequence[Target]
    #: Sizes to fix, by input or by dimension; and sizes to tune for, by an input's name or position.
    shapes: Mapping[str, int | Sequence[int]] = field(default_factory=dict)
    example_shapes: Mapping[str | int, Sequence[int]] = field(default_factory=dict)
    #: The values of the inputs that a rank or an axis depends on.
    fixed_values: Mapping[str, Array] = field(default_factory=dict)
    #: Likewise the sizes, by an input's name and a place in its shape.
    fixed_sizes: Mapping[tuple[str, int], int] = field(default_factory=dict)
    #: The initialisers among the inputs that a call gives, and the nodes in which a computed 0 or -1 is expected.
    fed: Sequence[str] = ()
    exact_reshapes: Sequence[str] = ()
    precision: str | None = None
    #: The activations that stay in fp32 under a precision of 16 bits, by name. None is all of them.
    wide: Sequence[str] | None = ()


@dataclass(frozen=True)
class Build:
    artifact: Artifact
    external_files: Sequence[Path]
    phase_seconds: dict[str, float]


class Compilation:
    """One model on its way through. Each phase is a method, so a tool can stop after any and look."""

    def __init__(self, progress: Callable[[str], None] | None = None, rewriter: Rewriter | None = None) -> None:
        self.rewriter = rewriter or Rewriter()
        self.phase_seconds: dict[str, float] = {}
        self.external_files: Sequence[Path] = ()
        self.source_tensors: Mapping[str, Tensor] = {}
        self._progress = progress
        self._int8: passes.Int8 | None = None
        self._halving: passes.Halving | None = None
        self._wide: Sequence[str] | None = ()
        self._remarks: Mapping[Node, str] = {}

    def read(self, source: Source, options: Options) -> Network:
        self._int8 = passes.Int8.for_targets(options.targets) if options.precision == "int8" else None
        self._halving = next((passes.Halving(each) for each in HALVES if HALVES[each] == options.precision), None)
        self._wide = options.wide
        if isinstance(source, Network):
            return source
        with self._phase("reading the model"):
            imported = onnx.read(
                source,
                shapes=options.shapes,
                example_shapes=options.example_shapes,
                fixed_values=options.fixed_values,
                fixed_sizes=options.fixed_sizes,
                fed=options.fed,
                exact_reshapes=options.exact_reshapes,
            )
        self.external_files, self.source_tensors = imported.external_files, imported.tensors
        return imported.network

    def optimize(self, network: Network) -> Network:
        with self._phase("rewriting the graph"):
            if self._halving:
                self._remarks = passes.optimize_halved(network.graph, self.rewriter, self._halving)
            else:
                self._remarks = passes.optimize(network.graph, self.rewriter, self._int8)
        return network

    def copy(self, network: Network) -> Network:
        return replace(network, graph=self._copy_graph(network.graph))

    def schedule(self, network: Network, context: Context) -> Program:
        with self._phase("building kernels"):
            context.remarks = self._remarks
            if self._halving and self._wide is not None:
                context.narrowing = Narrowing(self._halving.dtype, set(self._wide))
            return schedule(network, context)

    def emit(self, network: Network, programs: Mapping[Target, Program]) -> Build:
        with self._phase("generating machine code"):
            variants = [assemble(program, target) for target, program in programs.items()]
        described = manifest(next(iter(programs.values())), network.metadata)
        if self._halving:
            nodes = (node for graph in network.graph.walk() for node in graph.nodes if node.origins)
            makers = {tensor.name: node.origins[-1] for node in nodes for tensor in node.outputs}
            # Each with the source node that makes it, if it is no weight.
            kept_wide = dict.fromkeys(self._halving.wide_weights) | {x: makers.get(x) for x in self._wide or ()}
            described |= {"precision": HALVES[self._halving.dtype], "kept_wide": kept_wide}
        return Build(Artifact(described, variants), self.external_files, self.phase_seconds)

    def _copy_graph(self, graph: Graph) -> Graph:
        copy = Graph(Tensor(tensor.type, name=tensor.name) for tensor in graph.inputs)
        twins = dict(zip(graph.inputs, copy.inputs, strict=True))
        for node in graph.nodes:
            bodies = {name: self._copy_graph(x) for name, x in vars(node.operator).items() if isinstance(x, Graph)}
            operator = replace(node.operator, **bodies) if bodies else node.operator
            copy.nodes.append(twin := Node(operator, [twins[tensor] for tensor in node.inputs], node.origins))
            for old, new in zip(node.outputs, twin.outputs, strict=True):
                twins[old], new.type, new.name, new.known = new, old.type, old.name, old.known
            if node in self._remarks:
                self._remarks = {**self._remarks, twin: self._remarks[node]}
        copy.outputs, copy.exports = [twins[tensor] for tensor in graph.outputs], graph.exports
        return copy

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        if self._progress:
            self._progress(name)
        start, was_collecting = time.perf_counter(), gc.isenabled()
        # A phase makes a great many objects and frees few, so searching them for cycles would only cost time.
        gc.disable()
        try:
            yield
        except RecursionError as error:
            raise UnsupportedError(
                f"the model nests too deeply, as when hundreds of sizes each follow from the last: {name} went past "
                f"Python's limit of {sys.getrecursionlimit():,} nested calls.\n"
                "Fix its dynamic sizes with shapes=, or raise the limit with `sys.setrecursionlimit`."
            ) from error
        finally:
            if was_collecting:
                gc.enable()
            self.phase_seconds[name] = self.phase_seconds.get(name, 0.0) + time.perf_counter() - start


def build(source: Source, options: Options, progress: Callable[[str], None] | None = None) -> Build:
    compilation = Compilation(progress)
    network = compilation.optimize(compilation.read(source, options))
    # A schedule expands the composites that its kernels do not take, and those differ between devices.
    copies = {target: compilation.copy(network) for target in options.targets[1:] if target.gpu}
    programs = {each: compilation.schedule(copies.get(each, network), new_context(each)) for each in options.targets}
    return compilation.emit(network, programs)


def stage_text(source: Source, options: Options, stage: str) -> str:
    """What the model looks like at one of the `STAGES`, for the first target."""
    if stage not in STAGES:
        raise InputError(f"there is no stage {stage!r}. The stages are {', '.join(STAGES)}.")
    compilation, target = Compilation(), options.targets[0]
    if stage in (("llvm", "asm") if target.gpu else ("opencl",)):
        code = "OpenCL C, in the stage 'opencl'" if target.gpu else "in the stages 'llvm' and 'asm'"
        raise InputError(f"the target '{target.name}' has no stage {stage!r}. Its code is {code}.")
    network = compilation.optimize(compilation.read(source, options))
    if stage == "graph":
        return format_graph(network.graph)
    program = compilation.schedule(network, new_context(target))
    if stage == "host":
        from tensorkiln.host.printer import format_program

        return format_program(program)
    if target.gpu:
        sources, symbols = distinct_sources(program, target)
        if stage == "opencl":
            return "\n\n".join(f"// {symbol}\n{source.text}" for symbol, source in sources.items())
        kernels = {symbol: launch.kernel.function for launch, symbol in symbols.items()}
    else:
        kernels, _ = distinct_kernels(program, target)
    if stage == "kernels":
        return "\n\n".join(f"# {symbol}\n{format_function(function)}" for symbol, function in kernels.items())
    return (llvm.module_text if stage == "llvm" else llvm.assembly)(kernels, target)
