"""`kiln.compile` as a session calls it: with the process's settings, and ONNX Runtime's reading of the standard."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tensorkiln import settings
from tensorkiln.api.compile import compile_source
from tensorkiln.api.model import Model
from tensorkiln.api.options import checked_config, checked_options
from tensorkiln.frontends.source import Source
from tensorkiln.ort.environment import current_seed
from tensorkiln.runtime.process.threads import on_large_stack


@on_large_stack
def compile_for_session(model: object, threads: int | None, shapes: Mapping[str, int]) -> Model:
    config = checked_config(settings.drop_in_device(), threads)
    options = checked_options(config, precision=settings.drop_in_precision(), shapes=shapes)
    compiled = compile_source(Source.of(model), replace(options, follows_onnxruntime=True), config)
    compiled.specializer.group.random.seed = current_seed()
    return compiled
