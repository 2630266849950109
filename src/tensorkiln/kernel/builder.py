"""The kernel language: Python that runs once and leaves a function of the loop IR behind.

    for row in k.loop(rows):
        for column in k.vectors(columns):
            out[row * columns + column] = source[row * columns + column] * scale[row]

Indices are symbolic sizes. Inside `vectors`, an index holds the symbol `k.lane`, and each access becomes a scalar
load, a vector load or a gather by how its address depends on that symbol. So code that is written for one element
serves any vector width, tails included.

The builder optimises as it goes. Equal pure instructions are shared (CSE), and each is placed in the outermost block
that has its operands (LICM). The emitters leave out what nothing uses (DCE).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tensorkiln.dtypes import BOOL, INT32, INT64, UINT8, DType
from tensorkiln.errors import CompilerError
from tensorkiln.kernel.indices import Indices
from tensorkiln.kernel.ir import ADDRESS, INDEX, Block, Function, If, Loop, Opcode, Type, While
from tensorkiln.kernel.memory import Pointer, Variable
from tensorkiln.kernel.values import Operand, Value, lesser, where
from tensorkiln.sizes import Expression, Size, Symbol, bounds, ceil_divide, less, product, proves_at_most, within
from tensorkiln.targets import Target

_VOID = Type(BOOL, 0)


class Builder:
    """Builds one function."""

    def __init__(self, target: Target, name: str) -> None:
        self.target = target
        self.function = Function(name, [], Block())
        self.indices = Indices(self)
        #: The symbol that stands for a lane's number, and how many lanes there are.
        self.lane: Symbol | None = None
        self.lanes = 1
        #: The lanes that loads, stores and variables act on, or None for all. At least one is always set.
        self.mask: Value | None = None
        self._prefix: tuple[Value, Size] | None = None
        self._blocks = [self.function.body]
        #: The block that pure instructions are hoisted no further than.
        self.outermost = self.function.body
        self._constants: dict[object, Value] = {}
        self._closed: list[Block] = []

    def forget(self) -> None:
        """Free the tables that only building needs. Values refer to their builder, so those would outlive it."""
        for block in (*self._blocks, *self._closed):
            block.known.clear()
        self.indices, self._constants, self._closed = Indices(self), {}, []

    @property
    def width(self) -> int:
        """How many 32-bit lanes a register of the target has."""
        return self.target.vector_bytes // 4

    # Instructions

    def constant(self, number: Any, dtype: DType, lanes: int = 1) -> Value:
        """One number in every lane, or a tuple with a number for each."""
        kind = float if dtype.is_float else int
        if isinstance(number, tuple):
            number, lanes = tuple(map(kind, number)) if len(number) > 1 else kind(number[0]), len(number)
        else:
            number = kind(number)
        # The two zeros are equal, but their spellings are not.
        key = (number if number and not isinstance(number, tuple) else repr(number), dtype, lanes)
        value = self._constants.get(key)
        if value is None:
            value = Value(self, self.function.body, Opcode.CONSTANT, Type(dtype, lanes), (), number)
            self._constants[key] = value
        return value

    def pure(self, opcode: Opcode, type: Type, *operands: Value, detail: Any = None) -> Value:
        """Add an instruction with no effect, after CSE and LICM."""
        block = self.outermost
        for operand in operands:
            if operand.block.depth > block.depth:
                block = operand.block
        key = (opcode, type, operands, detail)
        value = block.known.get(key)
        if value is None:
            value = block.known[key] = Value(self, block, opcode, type, operands, detail)
            block.statements.append(value)
        return value

    def effect(self, opcode: Opcode, type: Type | None, *operands: Value, detail: Any = None) -> Value:
        """Add an instruction that keeps its place. One with no result has a type of no lanes."""
        value = Value(self, self.block, opcode, type or _VOID, operands, detail)
        self.block.statements.append(value)
        return value

    def value(self, operand: Operand, dtype: DType = INT64) -> Value:
        """A value as it is, or a number or a size as a value of that type."""
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, Expression):
            return self.indices.condition(operand) if dtype is BOOL else self._computed(operand, dtype)
        return self.constant(operand, dtype)

    def _computed(self, size: Size, dtype: DType) -> Value:
        return self.indices.compute(size, dtype if dtype is INT32 else INT64).to(dtype)

    def parameter(self, type: Type = INDEX) -> Value:
        parameters = self.function.parameters
        parameters.append(Value(self, self.function.body, Opcode.PARAMETER, type, (), len(parameters)))
        return parameters[-1]

    def variable(self, initial: Operand, dtype: DType = INT64, *, lanes: int | None = None) -> Variable:
        """A mutable value, with as many lanes as there are now unless told otherwise."""
        value = self.value(initial, dtype)
        return Variable(value.splat(lanes or max(self.lanes, value.lanes)))

    def call(
        self, function: Function | str | Value, *arguments: Operand | Pointer, result: Type | None = None
    ) -> Value:
        """Call a function that is given, named, or found at an address."""
        values = [argument.address if isinstance(argument, Pointer) else self.value(argument) for argument in arguments]
        if isinstance(function, Value):
            return self.effect(Opcode.CALL_ADDRESS, result, function, *values)
        result = function.result if isinstance(function, Function) else result
        return self.effect(Opcode.CALL, result, *values, detail=function)

    def leave(self, result: Operand | None = None) -> None:
        """Return from the function."""
        values = () if result is None else (self.value(result),)
        self.function.result = values[0].type if values else None
        self.effect(Opcode.RETURN, None, *values)

    def pointer(self, address: Value, dtype: DType) -> Pointer:
        """Elements of that type, from an address or from an int64 that holds one."""
        return Pointer(address if address.type.is_address else self.pure(Opcode.BITCAST, ADDRESS, address), dtype)

    # Indices

    def size(self, value: Value, *, lowest: int = 0, below: Size = 1 << 62) -> Size:
        """A run-time integer as a size. The bounds are the caller's promise, for every lane that will be used."""
        symbol = Symbol("value", lowest=lowest, below=below)
        self.indices.bind(symbol, value)
        return symbol.size

    def size_near(self, value: Value, neighbour: Size, *, below: Size) -> Size:
        """Like `size`, for a value that tends to move with another index. That guides the order of loops."""
        return self.size(value, below=below)

    def let(self, index: Size, *, below: Size) -> Size:
        """Promise that `0 <= index < below` wherever the result is used, which lets addresses simplify."""
        return index if isinstance(index, int) else 0 if below == 1 else self.indices.define(index, below)

    def outer(self, size: Size) -> Value:
        """The value of a size that depends on nothing that this function computes."""
        raise CompilerError(f"{size} has no value in {self.function.name}")

    # Control flow

    @property
    def block(self) -> Block:
        return self._blocks[-1]

    @contextmanager
    def _nested(self, block: Block | None = None) -> Iterator[Block]:
        """Build a block. Its statement is added afterwards, behind whatever was hoisted out of it."""
        self._blocks.append(block or Block(depth=len(self._blocks)))
        yield self.block
        self._closed.append(self._blocks.pop())

    def loop(self, extent: Size, *, start: Size = 0, unroll: int | None = None) -> Iterator[Size]:
        """`for index in range(start, extent)`, at run time. The Python body runs at most once."""
        if isinstance(count := extent - start, int) and count <= 1:
            yield from [start] * count
            return
        dtype = self.indices.type_to_count(start, extent)
        first, stop = self.value(start, dtype), self.value(extent, dtype)
        with self._nested() as body:
            counter = Value(self, body, Opcode.COUNTER, first.type, (), None)
            yield self.size(counter, lowest=0 if proves_at_most(0, start) else bounds(start)[0], below=extent)
        self.block.statements.append(Loop(counter, first, stop, body, proves_at_most(start + 1, extent), unroll))

    def loops(self, shape: Sequence[Size]) -> Iterator[tuple[Size, ...]]:
        """A nest of loops, one for each axis."""
        if not shape:
            yield ()
            return
        for first in self.loop(shape[0]):
            for rest in self.loops(shape[1:]):
                yield (first, *rest)

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """`while condition():`, for as long as it holds in any lane of the mask. The body acts on all of those."""
        with self._nested() as head:
            holds = condition()
            holds = (holds if self.mask is None or holds.lanes == 1 else holds & self.mask).any()
            with self._nested() as body:
                yield
        self.block.statements.append(While(head, holds, body))

    @contextmanager
    def when(self, condition: Value | Size) -> Iterator[None]:
        """Act only where the condition holds: by a branch, and by a mask too if it differs from lane to lane."""
        holds = self.value(condition, BOOL)
        outer_mask = self.mask
        if holds.lanes > 1:
            self.mask = holds if outer_mask is None else holds & outer_mask
            holds = self.mask.any()
        with self._nested() as then:
            yield
        self.mask = outer_mask
        self.block.statements.append(If(holds, then))

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other side of the `when` just before, whose condition was a scalar."""
        branch = self._take_branch()
        with self._nested() as branch.otherwise:
            yield
        self.block.statements.append(branch)

    def choose(self, condition: Value | Size, if_true: Callable[[], Operand], if_false: Callable[[], Operand]) -> Value:
        """Like `where`, but each side loads only where it is chosen."""
        if isinstance(condition, int):
            return self.value(if_true() if condition else if_false())
        holds = self.value(condition, BOOL)
        outer_mask = self.mask
        results, masks, branches = [], [], []
        for guard, side in ((holds, if_true), (~holds, if_false)):
            with self.when(guard):
                results.append(side())
                masks.append(self.mask)
            branches.append(self._take_branch())

        # Only now is the result's type known, so the writes join blocks that are already built.
        values = [result for result in results if isinstance(result, Value)]
        chosen = self.variable(
            0, values[0].dtype if values else INT64, lanes=max(value.lanes for value in (holds, *values))
        )
        for result, mask, branch in zip(results, masks, branches, strict=True):
            with self._nested(branch.then):
                self.mask = mask
                chosen.set(result)
        self.mask = outer_mask
        self.block.statements += branches if holds.lanes > 1 else [If(holds, branches[0].then, branches[1].then)]
        return chosen.get()

    def where_rarely(
        self, condition: Value, if_true: Callable[[], Sequence[Value]], if_false: tuple[Value, ...]
    ) -> tuple[Value, ...]:
        """Like `where`, but the first side is computed only if some lane takes it.

        That side must be pure and follow from what the other operands do. Then the whole is subject to CSE and LICM.
        """
        block = max((self.outermost, condition.block, *(x.block for x in if_false)), key=lambda block: block.depth)
        keys = [(condition, if_false, number) for number in range(len(if_false))]
        if keys[0] not in block.known:
            outer = self._blocks, self.mask
            self._blocks, self.mask = [*self._blocks[: block.depth], block], None
            results = [Variable(usual) for usual in if_false]
            with self.when(condition.any()), self.confined():
                for result, rare, usual in zip(results, if_true(), if_false, strict=True):
                    result.set(where(condition, rare, usual))
            block.known.update(zip(keys, map(Variable.get, results), strict=True))
            self._blocks, self.mask = outer
        return tuple(block.known[key] for key in keys)

    def _take_branch(self) -> If:
        branch = self.block.statements.pop()
        if not isinstance(branch, If):
            raise CompilerError("the last statement is no `when`")
        return branch

    @contextmanager
    def confined(self) -> Iterator[None]:
        """Keep LICM from hoisting pure instructions out of the current block."""
        outer, self.outermost = self.outermost, self.block
        yield
        self.outermost = outer

    # Vectors

    @contextmanager
    def vector(self, lanes: int | None = None, *, active: Size | None = None) -> Iterator[Size]:
        """Work on several lanes at once, or on only the first `active`, at least one. Gives the lane's number."""
        outer = self.lane, self.lanes, self.mask, self._prefix
        self.lanes = lanes or self.width
        self.lane, self.mask = self.indices.lane(self.lanes), None
        if active is not None and not proves_at_most(self.lanes, active):
            self.mask = self.below(range(self.lanes), active)
            self._prefix = self.mask, active
        yield self.lane.size if self.lanes > 1 else 0
        self.lane, self.lanes, self.mask, self._prefix = outer

    def below(self, numbers: Sequence[int], count: Size) -> Value:
        """Which of these lane numbers are among the first `count`. Bytes let one comparison serve many lanes."""
        is_wide = self.target.has_masks and len(numbers) > self.width and self.lanes <= UINT8.highest
        dtype = UINT8 if is_wide else INT32
        limit = count if isinstance(count, int) else lesser(self.value(count), self.lanes).to(dtype)
        return self.constant(tuple(numbers), dtype) < limit

    @property
    def active(self) -> Size | None:
        """How many lanes the mask keeps, if it is one that keeps the first."""
        return self._prefix[1] if self._prefix and self._prefix[0] is self.mask else None

    def lanes_for(self, extent: Size, lanes: int | None = None) -> int:
        """How many lanes `vectors` uses: no more than a short extent needs."""
        lanes = lanes or self.width
        return min(lanes, 1 << max(extent - 1, 0).bit_length()) if isinstance(extent, int) else lanes

    def vectors(self, extent: Size, *, lanes: int | None = None) -> Iterator[Size]:
        """`for index in range(extent)`, a vector at a time. The Python body runs again for a tail that needs it."""
        lanes = self.lanes_for(extent, lanes)
        if lanes == 1:
            yield from self.loop(extent)
            return
        if not isinstance(extent, int) and bounds(extent)[1] <= lanes:
            # With no counter, what depends on the lane alone is hoisted.
            with self.when(less(0, extent)), self.vector(lanes, active=extent) as lane:
                yield self.let(lane, below=extent)
            return
        whole, left = extent // lanes, extent % lanes
        # With predicate registers a mask costs so little that one masked body beats compiling two.
        is_always_masked = self.target.has_masks and left != 0
        for block in self.loop(ceil_divide(extent, lanes) if is_always_masked else whole):
            with self.vector(lanes, active=extent - block * lanes if is_always_masked else None) as lane:
                yield self.let(block * lanes + lane, below=extent)
        if left != 0 and not is_always_masked:
            with self.when(left), self.vector(lanes, active=left) as lane:
                yield self.let(whole * lanes + lane, below=extent)

    def peeled_vectors(self, extent: Size, lanes: int) -> Iterator[Size]:
        """Like `vectors`, but whole vectors never pay for a mask. It suits a short body, which is built once more."""
        whole, left = extent // lanes, extent % lanes
        for block in self.loop(whole):
            with self.vector(lanes) as lane:
                yield self.let(block * lanes + lane, below=extent)
        if left == 0:
            return
        if self.target.has_masks or lanes <= self.width:
            with self.when(left), self.vector(self.lanes_for(left, lanes), active=left) as lane:
                yield self.let(whole * lanes + lane, below=extent)
        else:
            yield from (self.let(whole * lanes + step, below=extent) for step in self.vectors(left))

    def inside(self, index: Sequence[Size], shape: Sequence[Size], load: Callable[..., Value], fill: Value) -> Value:
        """`load(index)` where the index lies inside the shape, and `fill` elsewhere."""
        conditions = [within(position, extent) for position, extent in zip(index, shape, strict=True)]
        checked = tuple(
            position if holds == 1 else self.let(position, below=extent)
            for position, extent, holds in zip(index, shape, conditions, strict=True)
        )
        return self.choose(product(conditions), lambda: load(checked), lambda: fill)
