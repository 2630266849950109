"""An ONNX decoder's graph in a normal form that is easy to match, and its constant matrices as block weights.

Casts between floats and reshapes are dropped, and a fused residual add and norm is two steps.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import BFLOAT16, FLOAT16, FLOAT32, UINT8, Array, DType
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.decoder.description import Stored
from tensorkiln.frontends.decoder.encoding import quantize_blocks
from tensorkiln.frontends.decoder.fields import Fields
from tensorkiln.frontends.onnx.file.protos import AttributeProto, GraphProto, TensorProto
from tensorkiln.frontends.onnx.file.tensors import Storage
from tensorkiln.graph import Tensor
from tensorkiln.ops.quantized.blocks import BlockWeight
from tensorkiln.ops.quantized.formats import FORMATS
from tensorkiln.ops.quantized.weight_only import integer_weight, pack_codes

NORM = "SimplifiedLayerNormalization"
_FLOATS = {FLOAT32: "f32", FLOAT16: "f16", BFLOAT16: "bf16"}
_FLOAT_TYPES = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16
_VALUES = {AttributeProto.FLOAT: "f", AttributeProto.INT: "i", AttributeProto.TENSOR: "t", AttributeProto.GRAPH: "g"}
_MIN_BLOCK = 16


@dataclass(frozen=True, eq=False)
class Step:
    """One result of a node. Its kind is the operator, or "Input", or "" for an operand that is left out."""

    kind: str
    name: str
    operands: tuple[Step, ...] = field(default=(), repr=False)
    attributes: dict[str, Any] = field(default_factory=dict, repr=False)
    output: int = 0

    def __getitem__(self, place: int) -> Step:
        return self.operands[place] if place < len(self.operands) else _NOTHING

    def __bool__(self) -> bool:
        return bool(self.kind)


_NOTHING = Step("", "")


def outputs_of(graph: GraphProto) -> dict[str, Step]:
    steps = {each.name: Step("Input", each.name) for each in graph.input}
    steps |= {each.name: Step("Constant", each.name, (), {"value": each}) for each in graph.initializer}
    for node in graph.node:
        operands = tuple(steps.get(name, Step("Undefined", name)) if name else _NOTHING for name in node.input)
        attributes = {each.name: _value_of(each) for each in node.attribute}
        results = [Step(node.op_type, node.name, operands, attributes, n) for n in range(len(node.output))]
        if operands and (node.op_type in ("Identity", "Reshape") or attributes.get("to") in _FLOAT_TYPES):
            results = [operands[0]]
        elif node.op_type == f"Skip{NORM}" and len(operands) == 3:
            total = Step("Add", node.name, operands[:2])
            results = [Step(NORM, node.name, (total, operands[2]), attributes), _NOTHING, _NOTHING, total]
        steps |= zip(node.output, results, strict=False)
    return {each.name: steps.get(each.name, _NOTHING) for each in graph.output}


def _value_of(attribute: AttributeProto) -> Any:
    if attribute.type in _VALUES:
        return getattr(attribute, _VALUES[attribute.type])
    return list(attribute.ints) if attribute.type == AttributeProto.INTS else attribute.s.decode(errors="replace")


@dataclass(frozen=True)
class _Rearranged(Stored):
    """A matrix that the file does not hold as rows of blocks."""

    make: Callable[[], BlockWeight]

    @property
    def is_supported(self) -> bool:
        return True

    def matrix(self) -> BlockWeight:
        return self.make()


class Constants:
    """Reads the steps that are constants, and says what is wrong with those that are not as expected."""

    def __init__(self, what: str, storage: Storage) -> None:
        self.what, self._storage = what, storage

    def expect(self, step: Step, *kinds: str) -> Step:
        if step.kind not in kinds:
            raise self.unexpected(step, " or ".join(each or "nothing" for each in kinds))
        return step

    def unexpected(self, step: Step, wanted: str) -> UnsupportedError:
        found = f"the {step.kind} {step.name!r}" if step else "nothing"
        return UnsupportedError(
            f"{self.what} has {found} where a supported decoder has {wanted}. "
            "`kiln.compile` may take the file as a plain ONNX model."
        )

    def attributes(self, step: Step) -> Fields:
        return Fields(step.attributes, f"the node {step.name!r} of {self.what}")

    def array(self, step: Step) -> Array:
        if not isinstance(tensor := self.expect(step, "Constant").attributes.get("value"), TensorProto):
            raise self.unexpected(step, "a tensor")
        try:
            return self._storage.array(tensor)
        except (ModelError, UnsupportedError) as error:
            raise type(error)(f"{self.what} has the tensor {step.name!r}, which {error}.") from None

    def floats(self, step: Step, rank: int | None = None) -> Array:
        array = self.array(step)
        if (
            array.dtype.hasobject
            or DType.of(array.dtype) not in _FLOATS
            or not array.size
            or rank not in (None, array.ndim)
        ):
            raise self.unexpected(step, f"floats of rank {rank}" if rank else "floats")
        return array

    def number(self, step: Step) -> float:
        array = self.array(step)
        if array.size != 1 or array.dtype.hasobject or not 0 < (number := float(array.flat[0])) < math.inf:
            raise self.unexpected(step, "one positive number")
        return number

    def dense(self, step: Step) -> Stored:
        array = self.floats(step)
        return Stored(step.name, _FLOATS[DType.of(array.dtype)], array.shape, array.reshape(-1).view(np.uint8))

    def transposed(self, step: Step) -> Stored:
        """From the right operand of a MatMul."""
        if step.kind == "DequantizeLinear":
            self.attributes(step).refuse({"axis": 0})
            return self.from_codes(step, step[0], step[1], step[2], is_transposed=True)
        array = self.floats(step, 2).T
        format = FORMATS[_FLOATS[DType.of(array.dtype)]]
        return _Rearranged(step.name, "", array.shape, array, lambda: quantize_blocks(ops.constant(array), format))

    def from_packed(self, node: Step, packed: Step, scales: Step, zeros: Step, columns: int) -> Stored:
        """As MatMulNBits has it: each row's codes fill whole blocks, and its zero points whole bytes."""
        settings = self.attributes(node)
        bits, block = settings.count("bits", 4), settings.count("block_size")
        if bits not in (2, 4, 8) or block % _MIN_BLOCK:
            raise self.unexpected(node, f"codes of 2, 4 or 8 bits, in blocks that are multiples of {_MIN_BLOCK}")
        codes, factors, runs = self.array(packed), self.floats(scales), -(-columns // block)
        rows, per_byte = factors.size // runs, 8 // bits
        if codes.dtype != np.uint8 or (codes.size * per_byte, factors.size) != (rows * runs * block, rows * runs):
            raise self.unexpected(packed, f"bytes and scales for rows of {columns}")
        points: Array = np.broadcast_to(np.uint8(1 << bits - 1), (rows, runs))
        if zeros:
            if (points := self.array(zeros)).dtype != np.uint8 or points.size != rows * -(-runs // per_byte):
                raise self.unexpected(zeros, "packed zero points, one for each block")
            points = (points.reshape(rows, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1).reshape(
                rows, -1
            )
        make = partial(ops.constant, codes.reshape(rows, -1))
        return self._joined(packed, make, factors.reshape(rows, runs), points, bits, block, columns)

    def from_codes(self, node: Step, codes: Step, scales: Step, zeros: Step, *, is_transposed: bool = False) -> Stored:
        """From a matrix of integers, with a scale and a zero point for each block."""
        block, matrix, factors = self.attributes(node).count("block_size"), self.array(codes), self.floats(scales, 2)
        points = self.array(zeros) if zeros else np.zeros(factors.shape, matrix.dtype)
        if is_transposed:
            matrix, factors, points = matrix.T, factors.T, points.T
        if (
            matrix.ndim != 2
            or matrix.dtype.name.removeprefix("u") not in ("int4", "int8")
            or points.dtype != matrix.dtype
        ):
            raise self.unexpected(codes, "a matrix of 4-bit or 8-bit integers")
        (rows, columns), dtype = matrix.shape, DType.of(matrix.dtype)
        if not factors.shape == points.shape == (rows, -(-columns // block)):
            raise self.unexpected(scales, "a scale and a zero point for each block")
        points = (points.astype(np.int16) - dtype.lowest).astype(np.uint8)
        return self._joined(
            codes, lambda: pack_codes(ops.constant(matrix))[0], factors, points, dtype.bits, block, columns
        )

    def _joined(
        self, step: Step, packed: Callable[[], Tensor], scales: Array, zeros: Array, bits: int, block: int, columns: int
    ) -> Stored:
        """Where the last block of a row is not full, all are cut into equal parts, so that none needs padding."""
        if (run := math.gcd(block, columns)) % _MIN_BLOCK:
            raise self.unexpected(step, f"rows and blocks whose lengths are multiples of {_MIN_BLOCK}")
        rows, owners = len(scales), np.arange(0, columns, run) // block

        def make() -> BlockWeight:
            codes = ops.reshape(ops.narrow(packed(), 1, 0, columns * bits // 8), (rows, len(owners), run * bits // 8))
            factors, points = (each if run == block else each[:, owners] for each in (scales, zeros))
            return integer_weight(codes, ops.constant(factors), ops.constant(points[:, : len(owners)], UINT8), bits)

        return _Rearranged(step.name, "", (rows, columns), scales, make)
