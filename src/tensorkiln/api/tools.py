"""`kiln.compare` and `kiln.quantize`. Only the second imports the quantiser, and with it ONNX's tools."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorkiln import targets
from tensorkiln.api.build import Progress, log_progress, reading
from tensorkiln.api.compile import compile_source
from tensorkiln.api.model import Model
from tensorkiln.api.options import checked_config, checked_options
from tensorkiln.api.specialize import Specializer
from tensorkiln.diagnostics import comparison
from tensorkiln.diagnostics.comparison import Report
from tensorkiln.diagnostics.replay import DebugBuild
from tensorkiln.errors import InputError, NeedsValues, SourceNeededError, UnsupportedError
from tensorkiln.frontends.source import Source, needs_tracing
from tensorkiln.options import CompileOptions, RuntimeConfig
from tensorkiln.passes.precision.cost_model import static_int8
from tensorkiln.runtime.io import arrays_by_name
from tensorkiln.runtime.randomness import FrozenRandomState

if TYPE_CHECKING:
    from tensorkiln.api.compile import ModelLike
    from tensorkiln.quantization.accuracy import Budget
    from tensorkiln.quantization.result import Quantization


def compare(
    model: ModelLike,
    feeds: Mapping[str, Any],
    *,
    device: str = "cpu",
    precision: str | None = None,
    threads: int | None = None,
    shapes: Mapping[str, int | Sequence[int]] | None = None,
    target: str | None = None,
    signature: str | None = None,
    tolerance: float | None = None,
    bisect: bool = False,
) -> Report:
    """Compiles a model, and holds each dispatch against the source, run in float64.

    The result has `ok`; `first_divergence`, which is None or has a `node`, a `cause` and a `message`; the error of each
    of the `outputs`; and `dispatches`, each with its `error`, and how much of that it `added` and `inherited`.

    Args:
        model: As for `compile`, as are the keywords that the two share.
        feeds: The inputs, as for `Model.run`.
        tolerance: The largest error that passes, in relative norm. None is 1e-4, or more for half precision.
        bisect: Whether to look for the rewrite that changed the outputs. The result's `bisection` names its `rule`.
    """
    config = checked_config(device, threads, cache=False)
    options = checked_options(config, target=target, shapes=shapes, precision=precision, signature=signature)
    source = Source.traced(model, options, feeds, None) if needs_tracing(model) else Source.of(model)
    return compare_source(source, options, config, lambda _: feeds, tolerance, bisect)


def compare_source(
    source: Source,
    options: CompileOptions,
    config: RuntimeConfig,
    feeds_for: Callable[[Model], Mapping[str, Any]],
    tolerance: float | None,
    bisects: bool,
) -> Report:
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance > 0):
        raise InputError(f"tolerance must be a number above 0, or None, but it is {tolerance!r}.")
    if source.is_artifact():
        raise SourceNeededError(SourceNeededError.ARTIFACT)
    build = None
    # Which tensors stay in fp32 depends on the inputs, as does all of a model that needs values.
    if options.precision != "fp16":
        with suppress(NeedsValues):
            build = DebugBuild(source, options, device=config.device)
    if build is None:
        model = compile_source(source, options, config)
        specialization, feeds = model.specializer.resolve(feeds_for(model))
        build = DebugBuild(source, specialization.options, device=config.device)
        inputs = specialization.executable.inputs
    else:
        model = Model(Specializer(build.artifact, config))
        inputs, feeds = model.specializer.executable.inputs, model.specializer.resolve(feeds_for(model))[1]
    arrays = arrays_by_name(inputs, feeds)
    return comparison.compare(build, arrays, threads=config.threads, tolerance=tolerance, bisects=bisects)


def quantize(
    model: ModelLike,
    calibration: Iterable[Mapping[str, Any]],
    *,
    max_error: float | None = None,
    metric: Callable[[Model], float] | None = None,
    max_drop: float | None = None,
    target: str | Sequence[str] | None = None,
    threads: int | None = None,
    signature: str | None = None,
) -> Quantization:
    """Puts as many layers in int8 as gain by it and as the budget allows, and gives standard QDQ ONNX.

    The result has `save(path)` and `model`; `errors`, each output's on its worst sample; the metric's `drop`; and
    `layers`, each with a `name`, a `precision`, an `error`, and the `reason` if it is in float. If no layer can be in
    int8 there is a warning, `ok` is False, `message` says why, and the model is the float one.

    Args:
        model: A model in float32, as for `compile`: ONNX, or one of TensorFlow, Keras or Paddle.
        calibration: Real inputs, each as for `Model.run`. They are read once, and kept in a temporary file.
            Every fourth, from the second on, is set aside for validation.
        max_error: The largest error of any output on any one of those, in relative norm. It is 0.1 unless there
            is a metric.
        metric: A function that scores a compiled model on data of your own. Higher is better.
        max_drop: How far that score may fall below the float model's.
        target: The CPUs that the file must be no slower on, as for `compile`. None is this machine.
        threads: How many threads calibration may use.
        signature: As for `compile`.
    """
    from tensorkiln.quantization.accuracy import Budget

    budget, config = Budget.checked(max_error, metric, max_drop), checked_config(threads=threads)
    options = checked_options(config, target=target, signature=signature)
    result = quantize_source(Source.of(model), options, config, lambda _: calibration, budget)
    if not result.ok:
        warnings.warn(result.message, stacklevel=2)
    return result


def quantize_source(
    source: Source,
    options: CompileOptions,
    config: RuntimeConfig,
    calibration_for: Callable[[Model], object],
    budget: Budget,
    progress: Progress = log_progress,
) -> Quantization:
    from tensorkiln.quantization.quantizer import Quantizer
    from tensorkiln.quantization.samples import Samples

    for_host = replace(options, targets=(targets.host(),))
    if source.is_artifact():
        raise SourceNeededError(SourceNeededError.ARTIFACT)

    def repeatable(model: Model) -> Model:
        """Random operators must draw the same numbers in both models, or their noise counts as int8's error."""
        model.specializer.group.random = FrozenRandomState()
        return model

    def compile(trial: Source) -> Model:
        return repeatable(compile_source(trial, replace(for_host, signature=None), config._replace(uses_cache=False)))

    original = repeatable(compile_source(source, for_host, config, progress=progress))
    if containers := [port.name for port in (*original.inputs, *original.outputs) if port.is_container]:
        raise UnsupportedError(f"'{containers[0]}' is a sequence or an optional. To be quantised, all must be tensors.")
    if others := [port for port in (*original.inputs, *original.outputs) if not port.holds_numbers]:
        raise UnsupportedError(f"the model has {others[0]}. To be quantised, all must be tensors of numbers.")
    with tempfile.TemporaryDirectory(prefix="tensorkiln-samples-") as folder, reading(source.files):
        if (in_onnx := source.frontend.as_onnx(options)) is None:
            raise UnsupportedError("the result is an ONNX file, and this model's format has no converter to ONNX.")
        progress("reading the samples")
        samples = Samples(
            calibration_for(original), Path(folder), partial(arrays_by_name, original.inputs), original.run
        )
        quantizer = Quantizer(Source(in_onnx), samples, budget, compile, progress)
        result = quantizer.quantize(original, static_int8(options.targets))
    return replace(result, sources=tuple(source.paths))
