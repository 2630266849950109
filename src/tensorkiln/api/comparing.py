"""`kiln.compare`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from tensorkiln.api.compiling import compile_source
from tensorkiln.api.model import Model
from tensorkiln.api.options import Request, checked_threads
from tensorkiln.api.sources import Source
from tensorkiln.diagnostics.comparing import comparison
from tensorkiln.diagnostics.comparing.report import Report
from tensorkiln.diagnostics.debug_build import DebugBuild
from tensorkiln.errors import InputError, NeedsValues, SourceNeededError

if TYPE_CHECKING:
    import onnx


def compare(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto,
    feeds: Mapping[str, Any],
    *,
    device: str = "cpu",
    precision: str | None = None,
    threads: int | None = None,
    shapes: Mapping[str, int | Sequence[int]] | None = None,
    target: str | None = None,
    tolerance: float | None = None,
    bisect: bool = False,
) -> Report:
    """Compiles a model, and holds each dispatch against the source, run in float64.

    The result has `ok`; `first_divergence`, which is None or has a `node`, a `cause` and a `message`; the error of each
    of the `outputs`; and `dispatches`, each with its `error`, and how much of that it `added` and `inherited`.

    Args:
        model: As for `compile`, as are the keywords that the two share.
        feeds: The inputs, as for `Model.run`.
        tolerance: The largest error that passes, in relative norm. None is 1e-4, or more for narrow floats.
        bisect: Whether to look for the rewrite that changed the outputs. The result's `bisection` names its `rule`.
    """
    request = Request.checked(device=device, target=target, shapes=shapes, precision=precision)
    return compare_source(Source.of(model), request, lambda _: feeds, threads, tolerance, bisect)


def compare_source(
    source: Source,
    request: Request,
    feeds_for: Callable[[Model], Mapping[str, Any]],
    threads: int | None,
    tolerance: float | None,
    bisects: bool,
) -> Report:
    threads = checked_threads(threads)
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance > 0):
        raise InputError(f"tolerance must be a number above 0, or None, but it is {tolerance!r}.")
    if source.is_artifact():
        raise SourceNeededError(SourceNeededError.ARTIFACT)
    specimen = None
    # Which tensors are narrow in fp16 depends on the inputs, as does all of a model that needs values.
    if request.precision != "fp16":
        with suppress(NeedsValues):
            specimen = DebugBuild(source.for_compiler(), request.for_pipeline(), device=request.device)
    if specimen is None:
        general = compile_source(source, request, threads=threads, cache=False)
        model, feeds = general._prepared(feeds_for(general))
        specimen = DebugBuild(*model._provenance.recall(), device=request.device)
    else:
        model = Model(specimen.artifact, device=request.device)
        feeds = feeds_for(model)
    return comparison.compare(specimen, model._arrays(feeds), threads=threads, tolerance=tolerance, bisects=bisects)
