"""The loop IR: what the kernel language builds and the emitters read.

Every instruction is a `Value`. Operands of one instruction have equally many lanes unless its entry says otherwise.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

from tensorkiln.dtypes import INT64, UINT8, DType
from tensorkiln.sizes import Size, Symbol

if TYPE_CHECKING:
    from tensorkiln.kernel.values import Value


class Type(NamedTuple):
    """A scalar, a vector, or an address. Storage types exist only in memory, where they are unsigned integers."""

    dtype: DType
    lanes: int = 1
    is_address: bool = False

    def __repr__(self) -> str:
        return "address" if self.is_address else f"{self.dtype}x{self.lanes}" if self.lanes > 1 else f"{self.dtype}"


ADDRESS = Type(UINT8, is_address=True)
INDEX = Type(INT64)


class Opcode(Enum):
    """What an instruction does. "Detail" is its compile-time attribute."""

    # These stand in no block.
    CONSTANT = auto()  # detail: a number for every lane, or a tuple with one for each
    PARAMETER = auto()  # detail: its position among the function's parameters
    COUNTER = auto()  # the index of the `Loop` that holds it

    # These are pure, so the builder applies CSE and LICM to them.
    ARGUMENT = auto()  # the address of the arguments; detail: a position in `Kernel.arguments`
    ADD = auto()  # integers wrap
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()  # integers round to zero; the divisor must be neither 0 nor, for the lowest dividend, -1
    REMAINDER = auto()  # of integers only, with the dividend's sign; the same conditions hold
    MULTIPLY_ADD = auto()  # floats: a * b + c, with one rounding or two, as the target does it fastest
    NEGATE = auto()
    ABSOLUTE = auto()
    SQUARE_ROOT = auto()
    ROUND = auto()  # detail: "floor", "ceil", "trunc" or "even"
    MINIMUM = auto()  # a < b ? a : b, so a NaN on either side gives b
    MAXIMUM = auto()  # a > b ? a : b
    AND = auto()
    OR = auto()
    XOR = auto()
    SHIFT_LEFT = auto()  # the count must be below the width
    SHIFT_RIGHT = auto()  # arithmetic for signed types
    COMPARE = auto()  # detail: "<", "<=", "==" or "!="; only the last holds for a NaN
    SELECT = auto()  # condition, if true, if false; the condition may be a scalar
    CONVERT = auto()  # as a C cast; a float beyond the integer's range gives some value, and never traps
    BITCAST = auto()  # to a type of the same total width; also between an address and an int64
    SPLAT = auto()  # a scalar in every lane
    EXTRACT = auto()  # detail: a lane
    SHUFFLE = auto()  # two vectors; detail: for each lane of the result, a lane of the two laid end to end
    ANY = auto()  # whether any lane of a bool vector is set
    OFFSET = auto()  # an address and an index; detail: the bytes that one step takes. It may point anywhere
    INTRINSIC = auto()  # detail: the name of a pure function that the target offers
    FUNCTION_ADDRESS = auto()  # detail: a `Function`, or the name of one in another object

    # These keep their place. A mask is a last, optional operand; lanes outside it touch no memory and read as zero.
    LOAD = auto()  # address [, mask]; detail: True if aligned to all its lanes, and not just to one
    STORE = auto()  # address, value [, mask]; detail: the same
    GATHER = auto()  # address, signed offsets in elements [, mask]
    SCATTER = auto()  # address, offsets, value [, mask]; of equal offsets the last lane wins
    PREFETCH = auto()  # address; detail: the cache level to fill, 1 or 2
    VARIABLE = auto()  # a mutable cell of the instruction's type, with no value yet
    READ = auto()  # variable
    WRITE = auto()  # variable, value
    CALL = auto()  # arguments; detail: a `Function`, or the name of one in another object or of an impure intrinsic
    CALL_ADDRESS = auto()  # address, arguments; by the C convention
    ATOMIC = auto()  # sequentially consistent; detail: "load", "store", "add", "exchange" or "compare_exchange"
    PAUSE = auto()  # tells the core that this is a spin loop
    RETURN = auto()  # [value]

    __hash__ = object.__hash__


@dataclass(eq=False)
class Block:
    statements: list[Value | Loop | While | If] = field(default_factory=list)
    depth: int = 0
    #: For CSE: the pure instructions of this block, by what they compute.
    known: dict[object, Value] = field(default_factory=dict, repr=False)


@dataclass(eq=False)
class Loop:
    """`for counter in range(start, stop)`."""

    counter: Value
    start: Value
    stop: Value
    body: Block
    #: Whether the body is known to run at least once.
    is_entered: bool = False
    #: How many iterations a GPU's compiler should unroll. None leaves it to choose.
    unroll: int | None = None


@dataclass(eq=False)
class While:
    """Run `head`; leave unless `condition`, which `head` computes, holds; run `body`; repeat."""

    head: Block
    condition: Value
    body: Block


@dataclass(eq=False)
class If:
    condition: Value
    then: Block
    otherwise: Block | None = None


@dataclass(eq=False)
class Function:
    name: str
    parameters: list[Value]
    body: Block
    result: Type | None = None
    #: For a hot loop that spills vectors. Else one may straddle two pages, by the luck of where the stack starts.
    aligns_stack: bool = False


@dataclass(eq=False)
class Buffer:
    """A run of elements. The host program says where it lies."""

    name: str
    dtype: DType
    count: Size

    @property
    def nbytes(self) -> Size:
        return self.count * self.dtype.itemsize


#: Where a kernel reports a fault: its number in `Kernel.faults`, from 1, and then the bad value.
STATUS = Buffer("status", INT64, 2)

#: A counter that outlives a run and starts anywhere. Each fresh key for random numbers takes its next value.
ENTROPY = Buffer("entropy", INT64, 1)

#: How many threads share a dispatch. A kernel may cut its work by this, but its results must not depend on it.
THREADS = Symbol("threads", lowest=1, below=1 << 16, guess=4)

#: The most bytes that a GPU's work-item moves in one load or store.
MAX_ACCESS_BYTES = 16


class Fault(NamedTuple):
    """An error that a kernel can report. In the message, `{0}` is the bad value and the rest are `sizes`."""

    message: str
    sizes: tuple[Size, ...] = ()
    origins: tuple[str, ...] = ()
    #: The name of a tensor, if keeping that in fp32 is all that is needed.
    overflowed: str | None = None


@dataclass(eq=False)
class Kernel:
    """The code of one dispatch, and what it must be given.

    On a CPU, `function(arguments, task, scratch)` is called once for each task below `tasks`, in any order, on any
    threads. `arguments` points to one 64-bit word for each entry of that list: a buffer's address or a size's value.
    `scratch` points to `scratch_bytes` that no other running task uses, and that hold anything.

    On a GPU, each task is a work-group of `items` work-items, in one dimension. The OpenCL kernel takes a `long` for
    each size among `arguments`, and for each buffer a memory object and then a `long` offset in bytes, which is a
    multiple of `ALIGNMENT`. Scratch memory is one more buffer there, so `scratch_bytes` is 0, and the function's third
    parameter points to the group's `local_bytes`.
    """

    function: Function
    arguments: list[Buffer | Size]
    tasks: Size
    scratch_bytes: Size
    faults: list[Fault]
    items: int = 1
    local_bytes: int = 0
