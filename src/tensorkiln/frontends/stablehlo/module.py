"""A StableHLO module as Python's own data: functions, blocks, operations, types and constants."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Iterator, Sequence
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensorkiln.dtypes import BOOL, MAX_AXES, Array, DType
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.runtime.files.snapshots import Buffer
from tensorkiln.sizes import LARGEST_AXIS

if TYPE_CHECKING:
    from tensorkiln.runtime.process.workers import WorkerPool

#: The operations of CHLO that have converters. jaxlib expands the others.
NATIVE_CHLO = tuple(
    f"chlo.{name}"
    for names in (
        "acos acosh asin asinh atan atanh conj constant constant_like cosh erf erfc sinh square tan top_k",
        "broadcast_add broadcast_and broadcast_compare broadcast_divide broadcast_maximum broadcast_minimum",
        "broadcast_multiply broadcast_or broadcast_power broadcast_select broadcast_subtract",
    )
    for name in names.split()
)

_PIECE_BYTES = 1 << 30
_ELEMENTS = {"i1": BOOL, "index": DType.INT64, "bf16": DType.BFLOAT16} | {
    dtype.label.replace("float", "f").replace("int", "i").replace("_", ""): dtype for dtype in DType
}


class Type(NamedTuple):
    """Of a tensor. A size is None if it is dynamic."""

    #: For a complex number, that of each part.
    dtype: DType
    shape: tuple[int | None, ...]
    is_complex: bool = False


@lru_cache(1 << 12)
def type_of(text: str) -> Type | None:
    """None for a token or a tuple."""
    if text == "!stablehlo.token" or text.startswith("tuple<"):
        return None
    found = re.fullmatch(r"tensor<((?:(?:\d+|\?)x)*)(complex<)?(\w+)>?(, .*)?>", text)
    if not found or (dtype := _ELEMENTS.get(found[3].lower().replace("si", "i"))) is None:
        raise UnsupportedError(f"has the type {text[:200]}, which is not supported")
    shape = tuple(None if size == "?" else int(size) for size in found[1].split("x")[:-1])
    if len(shape) >= MAX_AXES or any(size and size > LARGEST_AXIS for size in shape):
        raise UnsupportedError(f"has the type {text[:200]}. The limits are {MAX_AXES} axes, each of {LARGEST_AXIS:,}")
    return Type(dtype, shape, bool(found[2]))


class Dense:
    """The attribute that holds a tensor."""

    def __init__(self, type: str, elements: bytes | str) -> None:
        self._type, self._elements = type, elements

    @cached_property
    def array(self) -> Array:
        """With no axes if one number is repeated. The parts of complex numbers lie along a further, last axis."""
        type = type_of(self._type)
        assert type
        parts, dtype = (2,) if type.is_complex else (), type.dtype
        if isinstance(self._elements, bytes):
            flat = np.frombuffer(self._elements, dtype.numpy)
        else:
            flat = np.array([_number(word, dtype) for word in re.findall(r"[-+.\w]+", self._elements)], dtype.numpy)
        return flat.reshape(parts if flat.size == math.prod(parts) else (*type.shape, *parts))  # type: ignore[arg-type]

    def listed(self) -> Any:
        type = type_of(self._type)
        assert type
        return np.broadcast_to(self.array, type.shape).tolist()  # type: ignore[arg-type]


def _number(word: str, dtype: DType) -> Any:
    if not dtype.is_float:
        return word == "true" if dtype is BOOL else int(word)
    return np.array(int(word, 16), dtype.raw.numpy).view(dtype.numpy) if word.startswith("0x") else float(word)


class Operation(NamedTuple):
    """Values are numbers, each of which has one definition in the module."""

    #: Without "stablehlo.".
    name: str
    operands: Sequence[int]
    results: Sequence[int]
    types: Sequence[str]
    attributes: dict[str, Any]
    regions: Sequence[Block]
    #: The name stack of the source's operation, such as "jit(f)/Encoder/Dense_0/dot_general"; and its line of source.
    scope: str
    place: str


class Block(NamedTuple):
    arguments: Sequence[int]
    types: Sequence[str]
    operations: Sequence[Operation]
    returned: Sequence[int]

    def walk(self) -> Iterator[Operation]:
        for operation in self.operations:
            yield operation
            for region in operation.regions:
                yield from region.walk()


class Function(NamedTuple):
    body: Block
    #: What the source calls each argument, or "".
    names: Sequence[str]
    attributes: dict[str, Any]

    def attribute(self, side: str, position: int, name: str) -> Any:
        """Of an argument, on the side "arg", or of a result, on the side "res"."""
        listed = self.attributes.get(f"{side}_attrs")
        return listed[position].get(name) if listed else None


def functions_in(parsed: Any) -> dict[str, Function]:
    """From what `mlir.parse` gives."""
    functions, scopes, places = parsed

    def block(arguments: Any, types: Any, operations: Any, returned: Any) -> Block:
        return Block(arguments, types, [operation(*each) for each in operations], returned)

    def operation(name: str, operands: Any, results: Any, types: Any, plain: Any, regions: Any, at: int) -> Operation:
        attributes = {key: Dense(*value) if isinstance(value, tuple) else value for key, value in plain.items()}
        blocks = [block(*each) for each in regions]
        return Operation(
            name.removeprefix("stablehlo."), operands, results, types, attributes, blocks, scopes[at], places[at]
        )

    return {name: Function(block(*body), *rest) for name, (body, *rest) in functions.items()}


def parse(content: Buffer, what: str, *, is_trusted: bool) -> Any:
    """See `mlir.parse`. Only what JAX has written in this process `is_trusted` not to crash it."""
    import jaxlib  # noqa: F401  A worker could only say that it died.

    from tensorkiln.runtime.process.workers import NoWorkersError, WorkerError

    try:
        parsed = None if is_trusted else _pool().map([(_pieces(content), NATIVE_CHLO)], 1)[0]
    except NoWorkersError:
        parsed = None
    except (WorkerError, MemoryError) as error:
        how = (
            "ran out of memory" if isinstance(error, MemoryError) else "hung" if "Timeout" in str(error) else "crashed"
        )
        raise ModelError(f"{what} is not valid StableHLO: MLIR's parser {how} on it. It may be damaged.") from None
    if parsed is None:
        from tensorkiln.frontends.stablehlo import mlir

        parsed = mlir.parse(bytes(content), NATIVE_CHLO)
    if isinstance(parsed, str):
        if foreign := re.search(r"Dialect `(\w+)' not found|!(quant)\.", parsed):
            raise UnsupportedError(f"{what} uses MLIR's dialect '{foreign[1] or foreign[2]}', which is not supported.")
        raise ModelError(f"{what} is not valid StableHLO: {parsed[:400].rstrip('.')}.")
    return parsed


def _pieces(content: Buffer) -> list[bytes]:
    return [content[start : start + _PIECE_BYTES] for start in range(0, len(content), _PIECE_BYTES)]


@cache
def _pool() -> WorkerPool:
    from tensorkiln.runtime.process.workers import WorkerPool

    return WorkerPool("parses StableHLO", str(Path(__file__).with_name("mlir.py")), "parse_guarded", sys.path)
