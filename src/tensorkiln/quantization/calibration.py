"""Calibration: two runs of the float model over the samples, for each tensor's range and then for its histogram."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tensorkiln.dtypes import Array
from tensorkiln.frontends.onnx.file.source import LooseModel
from tensorkiln.quantization.float_model import FloatModel
from tensorkiln.quantization.layers import LinearLayer
from tensorkiln.quantization.observers import ChannelObserver, HistogramObserver, QuantParams
from tensorkiln.quantization.placement import quantized_activations
from tensorkiln.quantization.samples import Arrays, Run
from tensorkiln.quantization.smoothquant import Smoothing, choose_smoothing


@dataclass
class Calibration:
    #: For a smoothed tensor, they are those of its smoothed values.
    params: dict[str, QuantParams] = field(default_factory=dict)
    smoothings: dict[str, Smoothing] = field(default_factory=dict)
    #: Why a tensor has no quantisation parameters.
    faults: dict[str, str] = field(default_factory=dict)
    #: Bias correction: what is added to each layer's bias to cancel its mean quantisation error.
    corrections: dict[LinearLayer, Array] = field(default_factory=dict)
    #: As in `passes.Int8`: whether neighbouring weights must stay within what x86 can sum in 16 bits.
    avoids_saturation: bool = False


def calibrate(
    float_model: FloatModel,
    layers: Sequence[LinearLayer],
    samples: Iterable[Arrays],
    compile: Callable[[LooseModel], Run],
) -> Calibration:
    quantized = quantized_activations(float_model, layers)
    readers: dict[str, list[LinearLayer]] = defaultdict(list)
    for layer in layers:
        readers[layer.input].append(layer)
    observers = {
        name: ChannelObserver(None if name in quantized else _axis(readers[name])) for name in (*quantized, *readers)
    }
    run = compile(float_model.assemble(float_model.nodes, {}, outputs=observers))
    for tensors in map(run, samples):
        for name, observer in observers.items():
            observer.add(tensors[name])

    calibration, histograms = Calibration(), {}
    for name, observer in observers.items():
        if observer.fault:
            calibration.faults[name] = observer.fault
        elif observer.axis is not None and (smoothing := choose_smoothing(readers[name], observer)):
            calibration.smoothings[name] = smoothing
            histograms[name] = HistogramObserver(
                smoothing.apply(observer.low).min(), smoothing.apply(observer.high).max()
            )
        else:
            histograms[name] = HistogramObserver(observer.low.min(), observer.high.max())
    for tensors in map(run, samples):
        for name, histogram in histograms.items():
            histogram.add(_smoothed(tensors[name], name, calibration.smoothings, observers[name].axis))
    calibration.params = {
        name: histogram.best_params(observers[name].headroom) for name, histogram in histograms.items()
    }
    return calibration


def _axis(readers: Sequence[LinearLayer]) -> int | None:
    """Layers that disagree on which axis holds the channels cannot share a smoothing."""
    axes = {layer.axis for layer in readers}
    return axes.pop() if len(axes) == 1 else None


def _smoothed(x: Array, name: str, smoothings: Mapping[str, Smoothing], axis: int | None) -> Array:
    return smoothings[name].apply(x, axis) if axis is not None and name in smoothings else x
