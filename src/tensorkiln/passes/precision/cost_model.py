"""The cost model of reduced precision: a roofline that says which layers gain, from the microkernels' rates.

It serves every `precision=`, and `kiln.quantize`. Time is counted in fp32 multiply-adds of single elements.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BFLOAT16, INT8, INT16, DType
from tensorkiln.graph import Node
from tensorkiln.library.cpu.conv import winograd_cost
from tensorkiln.library.cpu.gemm.microkernels import MULTIPLY_ADD, Microkernel, can_saturate, microkernels_for
from tensorkiln.ops.constants import SMALL
from tensorkiln.sizes import Shape
from tensorkiln.targets import Gpu, Target

#: A smaller saving is lost in what this model leaves out, such as the fusions that converting breaks.
MIN_SAVING = 0.03
#: Fetching a byte of weights from memory. Fewer weights than the second number stay in a cache.
_FETCH_COST, _MIN_FETCHED_WEIGHTS = 4, 1 << 16
#: Storing a result, with a typical epilogue.
_STORE_COST = 10
_LAUNCH_CYCLES = 4000
#: Stands for a dynamic size. Its guess will not do, since no result may depend on one beyond rounding.
_LARGE_SIZE = 1 << 16


@dataclass(frozen=True)
class Layer:
    """A matmul or a convolution, as a GEMM for each group."""

    rows: int
    filters: int
    #: Of one group, at one tap.
    channels: int
    taps: int = 1
    groups: int = 1
    #: How many times as fast as a direct product Winograd's algorithm is, in float.
    winograd_gain: float = 1

    @staticmethod
    def of(product: Node) -> Layer:
        weights, result = product.inputs[1].shape, product.output.shape
        if isinstance(conv := product.operator, ops.Conv):
            return Layer.of_conv(result, weights, conv.windows, conv.groups)
        return Layer(_at_large_size(result[:-1]), _at_large_size(weights[-1:]), _at_large_size(weights[-2:-1]))

    @staticmethod
    def of_conv(result: Shape, weights: Shape, windows: Sequence[ops.Window], groups: int) -> Layer:
        filters, channels, taps = map(_at_large_size, (weights[:1], weights[1:2], weights[2:]))
        gain = winograd_cost.gain(result, weights, windows, groups)
        return Layer(_at_large_size((result[0], *result[2:])), filters, channels, taps, groups, gain)

    @property
    def weights(self) -> int:
        return self.filters * self.channels * self.taps

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.channels == 1


@dataclass(frozen=True)
class Arithmetic:
    """A way to multiply: a microkernel, and what it costs to convert for it."""

    name: str
    microkernel: Microkernel
    #: For each row, for each of its inputs, and for each of its results.
    row_cost: int = 0
    input_cost: float = 0
    output_cost: int = 0
    #: Whether an input is converted for each window that sees it, and not just once.
    converts_windows: bool = False
    #: Fewer weights than this take less time than one more dispatch.
    min_weights: int = 0
    #: Whether weights give up about half a bit, so that x86 can add pairs of products in 16 bits without saturating.
    avoids_saturation: bool = False
    #: On a GPU, what a dispatch costs. Floats have no Winograd's algorithm there.
    launch_cost: int = 0

    def time(self, layer: Layer) -> float:
        family = self.microkernel
        depth = layer.taps * -(-layer.channels // family.word) * family.word
        depth += -depth % (family.span * family.word) if family.packs_rows else 0
        rate = layer.winograd_gain if family is MULTIPLY_ADD else family.rate
        fetching = _FETCH_COST * family.right.itemsize * layer.weights * (layer.weights >= _MIN_FETCHED_WEIGHTS)
        inputs = layer.channels * (layer.taps if self.converts_windows else 1)
        converting = layer.groups * (self.row_cost + self.input_cost * inputs)
        storing = (_STORE_COST + self.output_cost) * layer.filters
        return max(layer.rows * layer.filters * depth / rate, fetching) + layer.rows * (converting + storing)

    def reason_for_float(self, layer: Layer) -> str | None:
        """Why the layer would be no faster so, if it would not."""
        layer = replace(layer, winograd_gain=1) if self.launch_cost else layer
        time = self.time(layer)
        if time < (1 - MIN_SAVING) * FLOAT.time(layer) and layer.weights >= self.min_weights and not layer.is_depthwise:
            return None
        if self.microkernel.rate <= 1:
            return f"this target multiplies {self.name} no faster than floats"
        if layer.weights < self.min_weights:
            return "it is too small to gain"
        if layer.is_depthwise or time >= (1 - MIN_SAVING) * FLOAT.time(replace(layer, winograd_gain=1)):
            return "it sums too little to pay for converting"
        return "Winograd's algorithm in float is as fast"

    def saving(self, layers: Iterable[Layer], chosen: Iterable[Layer]) -> float:
        """The share of all the layers' time that is saved if the chosen ones are multiplied so."""
        whole = sum(map(FLOAT.time, layers))
        return sum(max(FLOAT.time(layer) - self.time(layer), 0) for layer in chosen) / whole if whole else 0


FLOAT = Arithmetic("fp32", MULTIPLY_ADD)


def bf16(targets: Sequence[Target]) -> Arithmetic | None:
    """Activations are rounded as they are stored. A target with no such products ignores the choice."""
    microkernel = _slowest([each for each in targets if microkernels_for(each, BFLOAT16)], BFLOAT16)
    if not microkernel:
        return None
    return Arithmetic("bf16", microkernel, 0, 4 * microkernel.packs_rows, converts_windows=True, min_weights=SMALL + 1)


def int16(targets: Sequence[Target]) -> Arithmetic | None:
    if not (microkernel := _slowest(targets, INT16)):
        return None
    return Arithmetic("int16", microkernel, 1500, 8, 3, converts_windows=True, min_weights=1 << 13)


def dynamic_int8(targets: Sequence[Target]) -> Arithmetic:
    """Each row finds its own range."""
    int8 = replace(static_int8(targets), converts_windows=True, min_weights=1 << 15)
    return replace(int8, row_cost=4000, input_cost=40, output_cost=12)


def static_int8(targets: Sequence[Target]) -> Arithmetic:
    """Scales are constants, and converting is part of epilogues that run anyway."""
    if targets and len(gpus := [target.gpu for target in targets if target.gpu]) == len(targets):
        slowest = replace(MULTIPLY_ADD, right=INT8, rate=min(map(_int8_rate, gpus)))
        return Arithmetic("int8", slowest, 0, 4, 10, launch_cost=_LAUNCH_CYCLES * max(gpu.lanes for gpu in gpus))
    microkernel = _slowest(targets, INT8) or replace(MULTIPLY_ADD, right=INT8)
    avoids_saturation = any(map(can_saturate, _fastest(targets, INT8)))
    return Arithmetic("int8", microkernel, 0, 4, 10, avoids_saturation=avoids_saturation)


def _int8_rate(gpu: Gpu) -> int:
    """Every GPU of the three makers that lacks a matrix unit and is still in use has packed dot products."""
    return 8 if gpu.matrix_unit else 1 if gpu.vendor == "other" else 3


def _fastest(targets: Sequence[Target], weights: DType) -> list[Microkernel]:
    return [each for target in targets for each in microkernels_for(target, weights)[:1]]


def _slowest(targets: Sequence[Target], weights: DType) -> Microkernel | None:
    """One graph serves all the targets, so the slowest decides. None if one has no microkernel at all."""
    choices = _fastest(targets, weights)
    return min(choices, key=lambda each: each.rate, default=None) if len(choices) == len(targets) else None


def _at_large_size(shape: Shape) -> int:
    return math.prod(sizes.evaluate(size, dict.fromkeys(sizes.symbols_of(size), _LARGE_SIZE)) for size in shape)
