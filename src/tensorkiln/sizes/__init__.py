"""Symbolic integers, for the sizes of tensors and for the indices and addresses inside kernels.

A `Size` is an `int` or an `Expression`, and both take `+`, `-`, `*`, `//` and `%`.
"""

from tensorkiln.sizes.polynomial import (  # isort: skip
    LARGEST_AXIS,
    Atom,
    Expression,
    Index,
    Shape,
    Size,
    Symbol,
    as_atom,
    bounds,
    product,
    symbols_of,
    total,
)
from tensorkiln.sizes.choices import (
    all_of,
    any_of,
    at_most,
    broadcast,
    clamp,
    differs,
    equals,
    less,
    maximum,
    minimum,
    select,
    within,
)
from tensorkiln.sizes.division import ceil_divide, divide_exactly, recombine, round_up
from tensorkiln.sizes.indexing import flatten, offset_of, reshape_groups, reshape_index, strides_of, unflatten
from tensorkiln.sizes.polynomial import evaluate, guess, substitute
from tensorkiln.sizes.prover import proves_at_most, proves_nonnegative, proves_within, split_linear

__all__ = [
    "LARGEST_AXIS",
    "Atom",
    "Expression",
    "Index",
    "Shape",
    "Size",
    "Symbol",
    "all_of",
    "any_of",
    "as_atom",
    "at_most",
    "bounds",
    "broadcast",
    "ceil_divide",
    "clamp",
    "differs",
    "divide_exactly",
    "equals",
    "evaluate",
    "flatten",
    "guess",
    "less",
    "maximum",
    "minimum",
    "offset_of",
    "product",
    "proves_at_most",
    "proves_nonnegative",
    "proves_within",
    "recombine",
    "reshape_groups",
    "reshape_index",
    "round_up",
    "select",
    "split_linear",
    "strides_of",
    "substitute",
    "symbols_of",
    "total",
    "unflatten",
    "within",
]
