"""Run-time errors, translated to the exception types that eager PyTorch raises."""

from __future__ import annotations

from tensorkiln.errors import InputError
from tensorkiln.ops.indexing import BAD_INDEX


class OperatorError(InputError, RuntimeError):
    """An operator of PyTorch's refuses its arguments."""


class OutOfBoundsError(OperatorError, IndexError):
    """PyTorch raises `IndexError` for a bad index in some operators, and `RuntimeError` in others."""


def as_in_eager(error: InputError) -> InputError:
    if type(error) is not InputError:
        return error
    return (OutOfBoundsError if BAD_INDEX.partition("{")[0] in str(error) else OperatorError)(*error.args)
