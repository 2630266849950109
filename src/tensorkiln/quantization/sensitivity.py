"""Per-layer sensitivity analysis, and empirical bias correction (Nagel et al., ICCV 2019).

One instrumented model holds every layer twice, in float and in int8, with a switch between the two, so it is compiled
once. With all switches off, each int8 twin gets the float model's own input, and one run shows every layer's own error
and its mean. With one switch on, the error of the outputs is that layer's sensitivity.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper

from tensorkiln.dtypes import Array
from tensorkiln.frontends.onnx.file.source import LooseModel
from tensorkiln.frontends.onnx.graph_utils import names_read_by
from tensorkiln.quantization.accuracy import OutputErrors
from tensorkiln.quantization.calibration import Calibration
from tensorkiln.quantization.float_model import FloatModel
from tensorkiln.quantization.layers import LinearLayer
from tensorkiln.quantization.placement import after_clamp, quantized_activations
from tensorkiln.quantization.qdq import QdqWriter
from tensorkiln.quantization.samples import Arrays, Run
from tensorkiln.sizes import Symbol, symbols_of

#: Shrinkage towards zero: a mean over this many rows counts half, since over fewer it is mostly noise.
_SHRINKAGE_ROWS = 16


class _Ports(NamedTuple):
    """The names of one layer's inputs and outputs in the instrumented model."""

    switch: str
    correction: str
    #: For each channel: the number of rows, and the sums of the error, of its square and of the output's square.
    sums: str


class InstrumentedModel:
    def __init__(
        self,
        float_model: FloatModel,
        layers: Sequence[LinearLayer],
        calibration: Calibration,
        compile: Callable[[LooseModel], Run],
    ) -> None:
        quantized, by_output = (
            quantized_activations(float_model, layers, calibration.faults),
            {x.output: x for x in layers},
        )
        self._writer, self._outputs = QdqWriter(float_model, calibration, quantized), float_model.outputs
        self._ports: dict[LinearLayer, _Ports] = {}
        for node in float_model.nodes:
            if layer := by_output.get(node.output[0]):
                output = after_clamp(float_model, layer.output)
                self._ports[layer] = self._add_twins(layer, output if output in quantized else None)
            else:
                self._writer.nodes.append(node)
        inputs = []
        for layer, ports in self._ports.items():
            inputs.append(helper.make_tensor_value_info(ports.switch, TensorProto.BOOL, []))
            inputs.append(helper.make_tensor_value_info(ports.correction, TensorProto.FLOAT, _zeros(layer).shape))
        sums = [ports.sums for ports in self._ports.values()]
        self._run = compile(float_model.assemble(self._writer.nodes, self._writer.weights, inputs, sums))
        self._off: Arrays = {ports.switch: np.array(False) for ports in self._ports.values()}
        self._off |= {ports.correction: _zeros(layer) for layer, ports in self._ports.items()}

    def errors(self, samples: Iterable[Arrays]) -> tuple[dict[LinearLayer, float], dict[LinearLayer, Array]]:
        """Each layer's error in relative norm once its bias is corrected, and that correction."""
        totals = {layer: np.zeros((4, len(layer.bias))) for layer in self._ports}
        for feeds in samples:
            results = self._run(feeds | self._off)
            for layer, ports in self._ports.items():
                totals[layer] += results[ports.sums].reshape(4, -1)
        errors, corrections = {}, {}
        for layer, total in totals.items():
            rows, sums, squares, energies = total if np.isfinite(total).all() else np.zeros_like(total)
            corrections[layer] = correction = sums / (rows + _SHRINKAGE_ROWS)
            remaining = max((squares - 2 * correction * sums + rows * correction**2).sum(), 0)
            errors[layer] = float(np.sqrt(remaining / energies.sum())) if remaining and energies.any() else 0.0
        return errors, corrections

    def sensitivities(
        self, samples: Iterable[Arrays], corrections: Mapping[LinearLayer, Array]
    ) -> Iterable[tuple[LinearLayer, float]]:
        """The error of the model's outputs with each layer alone in int8."""
        cases = [(feeds | self._off, self._own_outputs(feeds | self._off)) for feeds in samples]
        for layer, ports in self._ports.items():
            on = {ports.switch: np.array(True), ports.correction: layer.by_channel(corrections[layer].astype("f4"))}
            distance = OutputErrors()
            for feeds, expected in cases:
                distance.add(self._own_outputs(feeds | on), expected)
            yield layer, distance.worst

    def _own_outputs(self, feeds: Arrays) -> Arrays:
        results = self._run(feeds)
        return {name: results[name] for name in self._outputs}

    def _add_twins(self, layer: LinearLayer, output: str | None) -> _Ports:
        writer, stem = self._writer, layer.output
        exact, twin = writer.fresh(f"{stem}_float"), writer.fresh(f"{stem}_int8")
        last = NodeProto()
        last.CopyFrom(layer.nodes[-1])
        last.output[0] = exact
        writer.nodes.append(last)
        writer.layer(layer, twin, twin)

        switch, correction = writer.fresh(f"{stem}_switch"), writer.fresh(f"{stem}_correction")
        corrected = writer.add("Add", [twin, correction], f"{stem}_corrected")
        chosen = [switch, writer.qdq(output, corrected) if output else corrected, exact]
        writer.nodes.append(helper.make_node("Where", chosen, [stem]))

        error = writer.add("Sub", [exact, twin], f"{stem}_error")
        ones = writer.add("Cast", [writer.add("Equal", [exact, exact], f"{stem}_all")], f"{stem}_ones", to=1)
        terms = [ones, error, *(writer.add("Mul", [x, x], f"{x}_squared") for x in (error, exact))]
        axes = writer.weight(f"{stem}_rows", np.delete(np.arange(layer.rank, dtype=np.int64), layer.axis))
        sums = [writer.add("ReduceSum", [x, axes], f"{x}_sum", keepdims=0, noop_with_empty_axes=1) for x in terms]
        return _Ports(switch, correction, writer.add("Concat", sums, f"{stem}_sums", axis=0))


def _zeros(layer: LinearLayer) -> Array:
    return layer.by_channel(np.zeros(len(layer.bias), np.float32))


def shape_deciders(float_model: FloatModel, outputs: Iterable[str]) -> set[str]:
    """The tensors on whose values the shapes of these outputs depend, as a voice's durations set its length.

    Such a size is rounded, so the sensitivity of a layer behind it is zero on most samples and infinite on a few. No
    ranking can tell which of those layers are safe.
    """

    def symbols_in(names: Iterable[str]) -> set[Symbol]:
        return {
            symbol
            for name in names
            if name in float_model.tensors
            for symbol in symbols_of(*float_model.tensors[name].shape)
        }

    known, found = symbols_in(float_model.inputs), []
    for node in float_model.nodes:
        found.append(symbols_in(node.output) - known)
        known |= found[-1]

    wanted, deciding = symbols_in(outputs), set[str]()
    for node, symbols in zip(reversed(float_model.nodes), reversed(found), strict=True):
        if symbols & wanted or not deciding.isdisjoint(node.output):
            if node.op_type in ("Shape", "Size"):
                wanted |= symbols_in(node.input)
            else:
                deciding.update(names_read_by(node))
    return deciding
