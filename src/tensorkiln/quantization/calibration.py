"""Runs the float model over the samples twice: for each tensor's extremes, and then for its histogram within them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tensorkiln.dtypes import Array
from tensorkiln.frontends.onnx.file.source import LooseModel
from tensorkiln.quantization.draft import Draft
from tensorkiln.quantization.layers import Layer
from tensorkiln.quantization.placement import narrow_tensors
from tensorkiln.quantization.samples import Arrays, Run
from tensorkiln.quantization.smoothquant import Smoothing, choose_smoothing
from tensorkiln.quantization.statistics import Grid, Histogram, Moments


@dataclass
class Calibration:
    #: For a smoothed tensor, the grid is that of its smoothed values.
    grids: dict[str, Grid] = field(default_factory=dict)
    smoothings: dict[str, Smoothing] = field(default_factory=dict)
    #: What is wrong with each tensor that has no grid.
    faults: dict[str, str] = field(default_factory=dict)
    #: What each layer's bias needs added, to undo the mean error of its rounding.
    corrections: dict[Layer, Array] = field(default_factory=dict)
    #: As in `passes.Int8`: whether neighbouring weights must stay within what x86 can sum in 16 bits.
    avoids_saturation: bool = False


def calibrate(
    draft: Draft, layers: Sequence[Layer], samples: Iterable[Arrays], compile: Callable[[LooseModel], Run]
) -> Calibration:
    narrow = narrow_tensors(draft, layers)
    readers: dict[str, list[Layer]] = defaultdict(list)
    for layer in layers:
        readers[layer.input].append(layer)
    moments = {name: Moments(None if name in narrow else _axis(readers[name])) for name in (*narrow, *readers)}
    run = compile(draft.assemble(draft.nodes, {}, outputs=moments))
    for tensors in map(run, samples):
        for name, seen in moments.items():
            seen.add(tensors[name])

    calibration, histograms = Calibration(), {}
    for name, seen in moments.items():
        if seen.fault:
            calibration.faults[name] = seen.fault
        elif seen.axis is not None and (smoothing := choose_smoothing(readers[name], seen)):
            calibration.smoothings[name] = smoothing
            histograms[name] = Histogram(smoothing.apply(seen.low).min(), smoothing.apply(seen.high).max())
        else:
            histograms[name] = Histogram(seen.low.min(), seen.high.max())
    for tensors in map(run, samples):
        for name, histogram in histograms.items():
            histogram.add(_smoothed(tensors[name], name, calibration.smoothings, moments[name].axis))
    calibration.grids = {name: histogram.grid(moments[name].headroom) for name, histogram in histograms.items()}
    return calibration


def _axis(readers: Sequence[Layer]) -> int | None:
    """Layers that disagree on which axis holds the channels cannot share a smoothing."""
    axes = {layer.axis for layer in readers}
    return axes.pop() if len(axes) == 1 else None


def _smoothed(x: Array, name: str, smoothings: Mapping[str, Smoothing], axis: int | None) -> Array:
    return smoothings[name].apply(x, axis) if axis is not None and name in smoothings else x
