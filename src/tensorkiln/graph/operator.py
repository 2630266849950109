"""The operator protocol: type inference, the NumPy reference, and symbolic attributes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import CompilerError
from tensorkiln.sizes import Expression, Shape, Size, Symbol, product, symbols_of

if TYPE_CHECKING:
    from tensorkiln.graph.interpreter import Interpreter
    from tensorkiln.graph.structure import Graph


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Size:  # type: ignore[override]
        return product(self.shape)

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(repr, self.shape))}]"


@dataclass(frozen=True)
class Operator:
    """An operation with its attributes, which are the fields of a frozen dataclass.

    Operators never broadcast or convert their inputs: the functions of `ops` add views and casts for that.
    """

    #: Whether a node stays even if nothing uses its results.
    has_effect: ClassVar[bool] = False
    #: Whether `reference` only moves elements about, so that it serves storage types and symbolic sizes as they are.
    moves_only: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def kind(self) -> type[Operator] | str:
        """What rules are looked up by. A class that stands for a table of operations gives the row's name."""
        return type(self)

    def infer(self, *inputs: Any, **unused: Any) -> TensorType | Sequence[TensorType]:
        """The types of the results, given a `TensorType` for each input."""
        raise NotImplementedError

    def reference(self, *inputs: Any, **unused: Any) -> Array | Sequence[Array]:
        """The results in NumPy, given an array for each input. All sizes among the attributes are numbers by now.

        Floats arrive at least 32 bits wide, or all as float64, and the interpreter rounds what comes back.
        """
        raise NotImplementedError

    def interpret(self, interpreter: Interpreter, *inputs: Array) -> Array | Sequence[Array]:
        """Overridden by operators that run graphs or give symbols their values."""
        return self.map_sizes(interpreter.evaluate).reference(*inputs)

    @property
    def defines(self) -> tuple[Symbol, ...]:
        """The symbols that get their values when this runs."""
        return ()

    @property
    def graphs(self) -> tuple[Graph, ...]:
        """The bodies that it runs. A body sees the symbols around it, but gets every tensor as an input."""
        return ()

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        """The symbols that its attributes and bodies need from outside."""
        return self.find_symbols()

    def find_symbols(self) -> frozenset[Symbol]:
        found = symbols_of(*_sizes_in([getattr(self, name) for name in self._field_names()]))
        for graph in self.graphs:
            found |= graph.free_symbols()
        return found.difference(self.defines) if self.defines else found

    def forget_symbols(self) -> None:
        """To be called when one of its bodies has been rewritten."""
        vars(self).pop("symbols", None)

    def map_sizes(self, change: Callable[[Size], Size]) -> Self:
        """The same operator with each symbolic attribute changed."""
        if not self.symbols:
            return self
        fields = {name: _map_sizes(getattr(self, name), change) for name in self._field_names()}
        is_same = all(getattr(self, name) == value for name, value in fields.items())
        return self if is_same else dataclasses.replace(self, **fields)

    @classmethod
    @cache
    def _field_names(cls) -> tuple[str, ...]:
        return tuple(field.name for field in dataclasses.fields(cls))

    def expect(self, holds: bool, what: str, *inputs: TensorType) -> None:
        """For type rules. Front ends check what users can get wrong, so a failure here is Tensorkiln's own."""
        if not holds:
            raise CompilerError(f"{self} expects {what}, but got {', '.join(map(repr, inputs))}")


def _sizes_in(attributes: Iterable[object]) -> Iterator[Size]:
    for attribute in attributes:
        if isinstance(attribute, Expression):
            yield attribute
        elif isinstance(attribute, tuple):
            yield from _sizes_in(attribute)


def _map_sizes(attribute: Any, change: Callable[[Size], Size]) -> Any:
    if isinstance(attribute, Expression):
        return change(attribute)
    if isinstance(attribute, tuple):
        elements = [_map_sizes(element, change) for element in attribute]
        return attribute._make(elements) if hasattr(attribute, "_make") else tuple(elements)
    return attribute
