"""A model that holds every layer twice, in float and in int8, with a switch between the two.

It is compiled once. With all switches off, each int8 twin gets the float model's own input, so one run shows every
layer's own error and its mean. With one switch on, the outputs show what harm that layer does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper

from tensorkiln.dtypes import Array
from tensorkiln.frontends.onnx.file.source import LooseModel
from tensorkiln.quantization.accuracy import Distance
from tensorkiln.quantization.calibration import Calibration
from tensorkiln.quantization.draft import Draft
from tensorkiln.quantization.layers import Layer
from tensorkiln.quantization.placement import after_clamp, narrow_tensors
from tensorkiln.quantization.samples import Arrays, Run
from tensorkiln.quantization.writing import Writer

#: A mean over this many rows is half believed. Over fewer, it is mostly their own noise.
_ROWS_OF_DOUBT = 16


class _Ports(NamedTuple):
    """The names of one layer's inputs and outputs in the probe."""

    switch: str
    correction: str
    #: For each channel: the number of rows, and the sums of the error, of its square and of the output's square.
    sums: str


class Probe:
    def __init__(
        self, draft: Draft, layers: Sequence[Layer], calibration: Calibration, compile: Callable[[LooseModel], Run]
    ) -> None:
        narrow, by_output = narrow_tensors(draft, layers, calibration.faults), {x.output: x for x in layers}
        self._writer, self._outputs = Writer(draft, calibration, narrow), draft.outputs
        self._ports: dict[Layer, _Ports] = {}
        for node in draft.nodes:
            if layer := by_output.get(node.output[0]):
                grid = after_clamp(draft, layer.output)
                self._ports[layer] = self._add_twins(layer, grid if grid in narrow else None)
            else:
                self._writer.nodes.append(node)
        inputs = []
        for layer, ports in self._ports.items():
            inputs.append(helper.make_tensor_value_info(ports.switch, TensorProto.BOOL, []))
            inputs.append(helper.make_tensor_value_info(ports.correction, TensorProto.FLOAT, _zeros(layer).shape))
        sums = [ports.sums for ports in self._ports.values()]
        self._run = compile(draft.assemble(self._writer.nodes, self._writer.weights, inputs, sums))
        self._off: Arrays = {ports.switch: np.array(False) for ports in self._ports.values()}
        self._off |= {ports.correction: _zeros(layer) for layer, ports in self._ports.items()}

    def errors(self, samples: Iterable[Arrays]) -> tuple[dict[Layer, float], dict[Layer, Array]]:
        """Each layer's error in relative norm once its bias is corrected, and that correction."""
        totals = {layer: np.zeros((4, len(layer.bias))) for layer in self._ports}
        for feeds in samples:
            results = self._run(feeds | self._off)
            for layer, ports in self._ports.items():
                totals[layer] += results[ports.sums].reshape(4, -1)
        errors, corrections = {}, {}
        for layer, total in totals.items():
            rows, sums, squares, energies = total if np.isfinite(total).all() else np.zeros_like(total)
            corrections[layer] = correction = sums / (rows + _ROWS_OF_DOUBT)
            remaining = max((squares - 2 * correction * sums + rows * correction**2).sum(), 0)
            errors[layer] = float(np.sqrt(remaining / energies.sum())) if remaining and energies.any() else 0.0
        return errors, corrections

    def harms(self, samples: Iterable[Arrays], corrections: Mapping[Layer, Array]) -> Iterable[tuple[Layer, float]]:
        """The error of the model's outputs with each layer alone in int8."""
        cases = [(feeds | self._off, self._own_outputs(feeds | self._off)) for feeds in samples]
        for layer, ports in self._ports.items():
            on = {ports.switch: np.array(True), ports.correction: layer.by_channel(corrections[layer].astype("f4"))}
            distance = Distance()
            for feeds, expected in cases:
                distance.add(self._own_outputs(feeds | on), expected)
            yield layer, distance.worst

    def _own_outputs(self, feeds: Arrays) -> Arrays:
        results = self._run(feeds)
        return {name: results[name] for name in self._outputs}

    def _add_twins(self, layer: Layer, grid: str | None) -> _Ports:
        writer, stem = self._writer, layer.output
        exact, twin = writer.fresh(f"{stem}_float"), writer.fresh(f"{stem}_int8")
        last = NodeProto()
        last.CopyFrom(layer.nodes[-1])
        last.output[0] = exact
        writer.nodes.append(last)
        writer.layer(layer, twin, twin)

        switch, correction = writer.fresh(f"{stem}_switch"), writer.fresh(f"{stem}_correction")
        corrected = writer.add("Add", [twin, correction], f"{stem}_corrected")
        chosen = [switch, writer.rounded(grid, corrected) if grid else corrected, exact]
        writer.nodes.append(helper.make_node("Where", chosen, [stem]))

        error = writer.add("Sub", [exact, twin], f"{stem}_error")
        ones = writer.add("Cast", [writer.add("Equal", [exact, exact], f"{stem}_all")], f"{stem}_ones", to=1)
        terms = [ones, error, *(writer.add("Mul", [x, x], f"{x}_squared") for x in (error, exact))]
        axes = writer.weight(f"{stem}_rows", np.delete(np.arange(layer.rank, dtype=np.int64), layer.axis))
        sums = [writer.add("ReduceSum", [x, axes], f"{x}_sum", keepdims=0, noop_with_empty_axes=1) for x in terms]
        return _Ports(switch, correction, writer.add("Concat", sums, f"{stem}_sums", axis=0))


def _zeros(layer: Layer) -> Array:
    return layer.by_channel(np.zeros(len(layer.bias), np.float32))
