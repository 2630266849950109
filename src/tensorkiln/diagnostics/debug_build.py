"""A model that is compiled afresh, with all that the compiler knew of it kept at hand."""

from __future__ import annotations

from tensorkiln import pipeline
from tensorkiln.frontends.source import Source
from tensorkiln.graph import Rewriter, Tensor
from tensorkiln.host.program import Launch
from tensorkiln.host.segments import walk
from tensorkiln.options import CompileOptions, RuntimeConfig
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.runtime.executable import Executable
from tensorkiln.runtime.runner import Runner
from tensorkiln.schedule import new_context
from tensorkiln.targets import best_runnable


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
        self.writes: list[list[Tensor | None]] = [
            list(map(context.tensors.get, step.writes)) for step in walk(program.steps) if isinstance(step, Launch)
        ]

    def runner(self, threads: int | None) -> Runner:
        return Executable(self.artifact, RuntimeConfig(self.device, threads, uses_cache=True)).runner
