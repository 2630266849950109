"""An operator form: one node with its attributes, and the types and sizes of its inputs."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray
from onnx import helper, numpy_helper

from benchmarks.workloads import Feeds

Draw = Callable[[np.random.Generator, tuple[int, ...]], NDArray[Any]]

_DOMAINS = {"": "", "ml": "ai.onnx.ml", "ms": "com.microsoft"}
_OPSETS = {"ai.onnx.ml": 5, "com.microsoft": 1}
_MAX_LISTED = 8


@dataclass(frozen=True)
class Input:
    """A tensor that is drawn when it is needed. In `sizes`, such as "1? 64 56? 56?", a "?" makes an axis dynamic."""

    sizes: str
    dtype: np.dtype[Any]
    draw: Draw
    is_weight: bool = False

    @property
    def declared(self) -> list[int | None]:
        return [None if size.endswith("?") else int(size) for size in self.sizes.split()]

    def array(self, generator: np.random.Generator) -> NDArray[Any]:
        shape = tuple(int(size.rstrip("?")) for size in self.sizes.split())
        return np.asarray(self.draw(generator, shape)).astype(self.dtype)

    def __str__(self) -> str:
        kind = "bool" if self.dtype == bool else f"{self.dtype.kind}{8 * self.dtype.itemsize}"
        return f"{'const ' * self.is_weight}{kind}[{self.sizes.replace(' ', ',')}]"


def drawn(sizes: str, draw: Draw, dtype: DTypeLike = np.float32) -> Input:
    return Input(sizes, np.dtype(dtype), draw)


def normal(sizes: str, dtype: DTypeLike = np.float32, scale: float = 1) -> Input:
    return drawn(sizes, lambda generator, shape: scale * generator.standard_normal(shape, np.float32), dtype)


def uniform(sizes: str, low: float = 0.1, high: float = 0.9, dtype: DTypeLike = np.float32) -> Input:
    return drawn(sizes, lambda generator, shape: low + (high - low) * generator.random(shape, np.float32), dtype)


def integers(sizes: str, high: int, dtype: DTypeLike = np.int64, low: int = 0) -> Input:
    return drawn(sizes, lambda generator, shape: generator.integers(low, high, shape), dtype)


def distinct(sizes: str, high: int) -> Input:
    """Indices that never repeat, so that the order of a scatter's updates does not matter."""
    return drawn(sizes, lambda generator, shape: generator.choice(high, shape, replace=False), np.int64)


def pixels(sizes: str) -> Input:
    return integers(sizes, 256, np.uint8)


def bools(sizes: str, share: float = 0.5) -> Input:
    return drawn(sizes, lambda generator, shape: generator.random(shape, np.float32) < share, bool)


def const(tensor: Input) -> Input:
    return replace(tensor, is_weight=True)


def weight(sizes: str, dtype: DTypeLike = np.float32) -> Input:
    return const(normal(sizes, dtype, scale=0.1))


class Form:
    """The operator may start with "ml." or "ms." for its domain. An input that is no `Input` is a constant."""

    def __init__(
        self, operator: str, *inputs: Any, outputs: int = 1, opset: int = 21, tolerance: float = 1e-4, **attributes: Any
    ) -> None:
        """`tolerance` is in relative norm. Shapes must agree in any case."""
        self.operator, self.inputs, self.attributes = operator, inputs, attributes
        self.outputs, self.opset, self.tolerance = outputs, opset, tolerance

    @property
    def name(self) -> str:
        texts = (str(x) if isinstance(x, Input) else _brief(x) for x in self.inputs if x is not None)
        runs = ((text, len(list(run))) for text, run in itertools.groupby(texts))
        inputs = (f"{count}×{text}" if count > 2 else " ".join([text] * count) for text, count in runs)
        attributes = (f"{name}={text}" for name, value in self.attributes.items() if (text := _brief(value)))
        return " ".join(filter(None, [self.operator, *inputs, *attributes]))

    def build(self) -> tuple[onnx.ModelProto, Feeds]:
        generator = np.random.default_rng(0)
        names = ["" if x is None else f"x{place}" for place, x in enumerate(self.inputs)]
        feeds, declared, weights = {}, [], []
        for name, x in zip(names, self.inputs, strict=True):
            if isinstance(x, Input) and not x.is_weight:
                feeds[name] = x.array(generator)
                element = helper.np_dtype_to_tensor_dtype(x.dtype)
                declared.append(helper.make_tensor_value_info(name, element, x.declared))
            elif name:
                weights.append(numpy_helper.from_array(x.array(generator) if isinstance(x, Input) else _array(x), name))
        prefix, _, operator = self.operator.rpartition(".")
        results = [f"y{place}" for place in range(self.outputs)]
        node = helper.make_node(operator, names, results, domain=_DOMAINS[prefix], **self.attributes)
        graph = helper.make_graph(
            [node], "form", declared, [*map(helper.make_empty_tensor_value_info, results)], weights
        )
        opsets = [helper.make_opsetid(*pair) for pair in ({"": self.opset} | _OPSETS).items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def _array(value: Any) -> NDArray[Any]:
    """Python's floats stand for float32."""
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype == np.float64 else array


def _brief(value: Any) -> str:
    """Nothing for a table."""
    if isinstance(value, str | int | float | np.generic):
        return str(value)
    return ",".join(map(str, value)) if isinstance(value, Sequence) and len(value) <= _MAX_LISTED else ""
