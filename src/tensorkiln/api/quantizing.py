"""`kiln.quantize`."""

from __future__ import annotations

import gc
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorkiln import passes, targets
from tensorkiln.api.building import Progress, log_progress, reading
from tensorkiln.api.compiling import compile_source
from tensorkiln.api.model import Model
from tensorkiln.api.options import Request, checked_threads
from tensorkiln.api.sources import Source
from tensorkiln.errors import SourceNeededError, UnsupportedError
from tensorkiln.frontends.onnx.file.source import LooseModel
from tensorkiln.quantization.accuracy import Budget
from tensorkiln.quantization.quantizer import Quantizer
from tensorkiln.quantization.result import Quantization
from tensorkiln.quantization.samples import Samples
from tensorkiln.runtime.randomness import FrozenRandomState

if TYPE_CHECKING:
    import onnx


def quantize(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto,
    calibration: Iterable[Mapping[str, Any]],
    *,
    max_error: float | None = None,
    metric: Callable[[Model], float] | None = None,
    max_drop: float | None = None,
    target: str | Sequence[str] | None = None,
    threads: int | None = None,
) -> Quantization:
    """Puts as many layers in int8 as gain by it and as the budget allows, and gives standard QDQ ONNX.

    The result has `save(path)` and `model`; `errors`, each output's on its worst sample; the metric's `drop`; and
    `layers`, each with a `name`, a `precision`, an `error`, and the `reason` if it is in float. If no layer can be in
    int8 there is a warning, `ok` is False, `message` says why, and the model is the float one.

    Args:
        model: An ONNX model in float32, as for `compile`.
        calibration: Real inputs, each as for `Model.run`. They are read once, and kept in a temporary file.
            Every fourth, from the second on, is set aside to judge by.
        max_error: The largest error of any output on any one of those, in relative norm. It is 0.1 unless there
            is a metric.
        metric: A function that scores a compiled model on data of your own. Higher is better.
        max_drop: How far that score may fall below the float model's.
        target: The CPUs that the file must be no slower on, as for `compile`. None is this machine.
        threads: How many threads calibration may use.
    """
    budget, request = Budget.checked(max_error, metric, max_drop), Request.checked(target=target)
    result = quantize_source(Source.of(model), lambda _: calibration, budget, request, threads)
    if not result.ok:
        warnings.warn(result.message, stacklevel=2)
    return result


def quantize_source(
    source: Source,
    calibration_for: Callable[[Model], object],
    budget: Budget,
    request: Request,
    threads: int | None,
    progress: Progress = log_progress,
) -> Quantization:
    threads, here = checked_threads(threads), replace(request, targets=(targets.host(),))
    if source.is_artifact():
        raise SourceNeededError(SourceNeededError.ARTIFACT)

    def repeatable(model: Model) -> Model:
        """Random operators must draw the same numbers in both models, or their noise counts as int8's error."""
        model._group.random = FrozenRandomState()
        return model

    def compile(trial: LooseModel) -> Model:
        # The trial before this one is full of cycles, and holds as many weights.
        gc.collect()
        return repeatable(compile_source(Source(trial), here, threads=threads, cache=False))

    original = repeatable(compile_source(source, here, threads=threads, cache=True, progress=progress))
    if containers := [port.name for port in (*original.inputs, *original.outputs) if port.is_container]:
        raise UnsupportedError(f"'{containers[0]}' is a sequence or an optional. To be quantised, all must be tensors.")
    with tempfile.TemporaryDirectory(prefix="tensorkiln-samples-") as folder, reading(source.files):
        progress("reading the samples")
        samples = Samples(calibration_for(original), Path(folder), original._arrays, original.run)
        quantizer = Quantizer(source.for_compiler(), samples, budget, compile, progress)
        result = quantizer.quantize(original, passes.Int8.for_targets(request.targets))
    return replace(result, sources=tuple(source.paths))
