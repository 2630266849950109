"""`kiln.compile` as a session calls it: with the process's settings, and ONNX Runtime's reading of the standard."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from tensorkiln import settings
from tensorkiln.api.compile import compile_source
from tensorkiln.api.model import Model
from tensorkiln.api.options import checked_config, checked_options
from tensorkiln.frontends.source import Source
from tensorkiln.ort.environment import current_seed
from tensorkiln.runtime.process.threads import on_large_stack
from tensorkiln.runtime.system import usable_cores

if TYPE_CHECKING:
    from tensorkiln.runtime.process.openmp import PauseOpenMP


@on_large_stack
def compile_for_session(model: object, threads: int | None, shapes: Mapping[str, int]) -> Model:
    config = checked_config(settings.drop_in_device(), threads)
    options = checked_options(config, precision=settings.drop_in_precision(), shapes=shapes)
    compiled = compile_source(Source.of(model), replace(options, follows_onnxruntime=True), config)
    compiled.specializer.group.random.seed = current_seed()
    return compiled


def openmp_pause_for(model: Model) -> PauseOpenMP | None:
    """Libraries such as optimum run PyTorch's operators between a session's runs."""
    if "torch" not in sys.modules or (config := model.specializer.config).device != "cpu":
        return None
    from tensorkiln.runtime.process.openmp import PauseOpenMP

    return PauseOpenMP(config.threads or usable_cores())
